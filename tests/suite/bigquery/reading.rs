//! BigQuery as a source.

use serde_json::{Value, json};

use super::fixture::EMULATORS;
use super::proxy::{Fate, HttpProxy};
use super::{BigQuery, MANY};
use crate::support::{Database, Folder, Outcome, Place, Postgres, Project, Proxy};

const NESTED: &str = r#"
    CREATE TABLE t (id INT64, PRIMARY KEY (id) NOT ENFORCED, f FLOAT64, n NUMERIC, big BIGNUMERIC, s STRING, b BYTES, d DATE,
        tm TIME, dt DATETIME, ts TIMESTAMP, j JSON, tags ARRAY<STRING>, who STRUCT<name STRING, born DATE, scores ARRAY<INT64>>,
        items ARRAY<STRUCT<sku STRING, price NUMERIC, extra JSON>>);
    INSERT INTO t VALUES (1, 0.1, NUMERIC '-1234567890.123456789', BIGNUMERIC '12345678901234567890.000000000000000001', 'é\\', b'ab',
        '0001-01-01', '23:59:59.999999', '9999-12-31 23:59:59.999999', '2030-05-06 04:32:03.5+00', JSON '{"n":9007199254740993}',
        ['a', ''], STRUCT('ann', DATE '2000-02-29', [1, 2]), [STRUCT('x', NUMERIC '1.5', JSON '[1]'), STRUCT(NULL, NULL, NULL)]);
    INSERT INTO t (id) VALUES (2);
    INSERT INTO t (id, who) VALUES (3, STRUCT(NULL, NULL, []))"#;

fn table(outcome: &Outcome) -> &Value {
    &outcome.report["tables"][0]
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn both_ways_bring_the_same_values_to_postgres() {
    let source: BigQuery = Place::new();
    source.execute(NESTED);
    for read in ["storage", "export"] {
        let target = Postgres::new();
        let project = Project::new(source.with_staging(json!({ "read": read })), &[target.config()]);
        assert_eq!(table(&project.sync())["read"], format!("{read}, because \"read\" says so"));
        target.sql("SET TimeZone = 'UTC'");
        let expected = [
            concat!(
                r#"1|0.1|-1234567890.123456789|12345678901234567890.000000000000000001|é\|\x6162|0001-01-01|23:59:59.999999|"#,
                r#"9999-12-31 23:59:59.999999|2030-05-06 04:32:03.5+00|{"n":9007199254740993}|{a,""}|"#,
                r#"{"name":"ann","born":"2000-02-29","scores":[1,2]}|"#,
                r#"[{"sku":"x","price":1.500000000,"extra":"[1]"},{"sku":null,"price":null,"extra":null}]"#
            ),
            "2|~|~|~|~|~|~|~|~|~|~|{}|~|[]",
            r#"3|~|~|~|~|~|~|~|~|~|~|{}|{"name":null,"born":null,"scores":[]}|[]"#,
        ];
        assert_eq!(target.table("t"), expected, "{read}");
    }
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn nested_columns_stay_nested_in_bigquery() {
    let (source, target): (BigQuery, BigQuery) = (Place::new(), Place::new());
    source.execute(NESTED);
    let project = Project::new(source.config(), &[target.config()]);
    let sync = |change: &str, counts, kinds: &[&str]| {
        source.execute(change);
        let outcome = project.sync();
        assert_eq!(
            (outcome.counts(), target.job_kinds(&outcome)),
            (counts, kinds.iter().map(|k| k.to_string()).collect())
        );
        assert_eq!(target.table("t"), source.table("t"));
    };
    sync("SELECT 1", [3, 0, 0], &["INSERT"]);
    sync("UPDATE t SET who = IF(id = 2, STRUCT(NULL, NULL, []), NULL) WHERE id > 1", [0, 2, 0], &["MERGE"]);
    let copies = format!(
        "INSERT INTO t SELECT t.* REPLACE (id + 3 * i AS id) FROM t, UNNEST(GENERATE_ARRAY(1, {})) AS i",
        MANY / 3
    );
    sync(&copies, [MANY.into(), 0, 0], &["LOAD", "INSERT"]);
    sync("UPDATE t SET who = STRUCT('ann', DATE '2000-02-29', [2, 1]) WHERE id = 3001", [0, 1, 0], &["MERGE"]);
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn an_unmodified_table_is_not_read_again() {
    let (source, target): (BigQuery, Folder) = (Place::new(), Folder::new());
    source.execute("CREATE TABLE t AS SELECT 1 AS id, DATE '2020-01-01' AS d");
    let proxy = HttpProxy::to(source.service);
    let mut project = Project::new(source.with(json!({ "endpoint": proxy.url })), &[target.config()]);
    let rows_read = |project: &Project| [(); 2].map(|()| table(&project.sync())["rows_read"].as_u64().unwrap());
    assert_eq!(rows_read(&project), [1, 0]);
    target.drop_table("t");
    assert_eq!(project.sync().says("the table is unmodified").actions(), ["create"]);

    source.call("PATCH", "~/tables/t", json!({ "description": "modified, with the same rows" }));
    assert_eq!(rows_read(&project), [1, 0]);
    source.execute("UPDATE t SET id = 2 WHERE TRUE");
    assert_eq!(rows_read(&project), [1, 0]);
    assert_eq!(table(&project.run(&["--full"]).exits(0))["rows_read"], 1);

    proxy.set(|_| Fate::Edit(|table| table["streamingBuffer"] = json!({ "estimatedRows": "1" })));
    assert_eq!(rows_read(&project), [1, 1]);
    proxy.set(|_| Fate::Pass);
    project.job["defaults"] = json!({ "where": "d < CURRENT_DATE()" });
    assert_eq!(rows_read(&project), [1, 1]);
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn auto_chooses_by_size_and_bucket_and_says_why() {
    let (source, target) = (BigQuery::emulated(), Folder::new());
    source.execute("CREATE TABLE t AS SELECT 1 AS id, 'a' AS v");
    let proxy = HttpProxy::to(source.service);
    let through = json!({ "endpoint": proxy.url });
    let chosen = |config: Value, settings: Value, why: &str| {
        let mut project = Project::new(config, &[target.config()]);
        project.job["defaults"] = settings;
        project.plan().exits(0).says(why);
        assert!(proxy.take().iter().all(|request| !request.submits("query") && !request.submits("extract")));
        let outcome = project.sync().says(why);
        target.drop_table("t");
        let jobs = proxy.take().iter().filter(|request| request.submits("query") || request.submits("extract")).count();
        assert_eq!(table(&outcome)["billing"]["job_ids"].as_array().map_or(0, Vec::len), jobs);
        jobs
    };
    assert_eq!(chosen(source.with_staging(through.clone()), json!({}), "storage, because its 0 MiB are less than"), 0);
    proxy.set(|_| Fate::Edit(|table| table["numBytes"] = json!("5368709120")));
    assert_eq!(chosen(source.with(through.clone()), json!({}), "bucket is set"), 0);
    assert_eq!(chosen(source.with_staging(through.clone()), json!({}), "export, because its 5120 MiB are"), 1);
    for partial in [json!({ "where": "id > 0" }), json!({ "exclude_columns": ["v"] })] {
        assert_eq!(chosen(source.with_staging(through.clone()), partial, "storage, because it leaves out"), 0);
    }
    assert_eq!(source.staged_files(), 0);
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_view_goes_through_a_table_that_expires() {
    let (source, other, target): (BigQuery, BigQuery, Folder) = (Place::new(), Place::new(), Folder::new());
    other.execute("CREATE TABLE u AS SELECT 1 AS id, 'a' AS v UNION ALL SELECT 2, 'b'");
    source.execute(&format!("CREATE VIEW w AS SELECT * FROM {}.u", other.dataset));
    let proxy = HttpProxy::to(source.service);
    let tables = json!(["w", format!("{}*.u", other.dataset)]);
    let config = source.with(json!({ "endpoint": proxy.url, "temp_dataset": other.dataset, "tables": tables }));
    let mut project = Project::new(config, &[target.config()]);
    project.job["defaults"] = json!({ "where": format!("id IN (SELECT MAX(id) FROM {}.u)", other.dataset) });
    project.sync();
    assert_eq!([target.table("w"), target.table("u")], [["2|b"]; 2]);

    let requests = proxy.take();
    let made: Vec<_> =
        requests.iter().filter(|request| request.method == "POST" && request.path.ends_with("/tables")).collect();
    assert!(made.len() == 2 && made.iter().all(|request| request.body["expirationTime"].is_string()));
    assert!(requests.iter().all(|request| !request.path.contains("/queries")));
    assert_eq!(other.table_names(), ["u"]);
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn rows_that_a_policy_may_hide_are_not_taken_for_deleted() {
    let (source, target) = (BigQuery::emulated(), Folder::new());
    let proxy = HttpProxy::to(source.service);
    proxy.set(|_| {
        Fate::Edit(|job| job["statistics"]["rowLevelSecurityStatistics"] = json!({ "rowLevelSecurityApplied": true }))
    });
    let config = source.with(json!({ "endpoint": proxy.url, "query": "SELECT 1 AS id", "table": "q" }));
    let mut project = Project::new(config, &[target.config()]);
    project.run(&[]).exits(1).says("row access policies may hide rows");
    project.job["source"]["allow_row_security"] = json!(true);
    assert_eq!(project.sync().counts(), [1, 0, 0]);

    source.execute("CREATE TABLE t AS SELECT 1 AS id");
    proxy.set(|_| Fate::Edit(|table| (table["numRows"], table["totalRows"]) = (json!("2"), json!("2"))));
    let project = Project::new(source.with(json!({ "endpoint": proxy.url })), &[target.config()]);
    project.run(&[]).exits(1).says("only 1 of the table's 2 rows arrived");
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_stream_that_breaks_goes_on_from_its_offset() {
    let (source, target) = (BigQuery::emulated(), Folder::new());
    source.execute("CREATE TABLE t AS SELECT i AS id FROM UNNEST(GENERATE_ARRAY(1, 300000)) AS i");
    let proxy = Proxy::to(EMULATORS.storage_port);
    let config = source.with(json!({ "storage_endpoint": format!("http://127.0.0.1:{}", proxy.port) }));
    let mut project = Project::new(config, &[target.config()]);
    project.job["defaults"] = json!({ "key": ["id"] });
    // The ids take 2.4 MB, and each connection is cut after 1 MB: starting over would never get to the end.
    proxy.allow(1_000_000);
    let (mut run, mut cuts) = (project.start(), 0);
    while run.try_wait().unwrap().is_none() {
        std::thread::sleep(std::time::Duration::from_millis(20));
        cuts += u32::from(proxy.renew(1_000_000));
    }
    assert_eq!(Outcome::of(run).exits(0).counts(), [300_000, 0, 0]);
    assert!(cuts >= 2);
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn an_export_that_lacks_a_file_fails() {
    let (source, target) = (BigQuery::emulated(), Folder::new());
    source.execute("CREATE TABLE t AS SELECT 1 AS id");
    let proxy = HttpProxy::to(source.service);
    proxy.set(|_| Fate::Edit(|job| job["statistics"]["extract"] = json!({ "destinationUriFileCounts": ["2"] })));
    let config = source.with_staging(json!({ "endpoint": proxy.url, "read": "export" }));
    Project::new(config, &[target.config()]).run(&[]).exits(1).says("exported 2 files, and the bucket has 1");
    assert_eq!(source.staged_files(), 0);
}
