//! The tables that dice makes, and what it keeps of them.

use serde_json::json;

use super::proxy::{Fate, HttpProxy, error};
use super::{BigQuery, MANY, daily};
use crate::support::{Database, Place};

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn the_dataset_and_table_are_made_as_the_job_says() {
    let target = BigQuery::emulated();
    target.call("DELETE", "~", json!(null));
    let key = "projects/p/locations/eu/keyRings/r/cryptoKeys/k";
    let settings =
        json!({ "location": "EU", "labels": { "team": "data" }, "kms_key": key, "require_partition_filter": true });
    let (source, mut project) = daily(target.with(settings), 3, "i");
    source.sql("CREATE TABLE plain (a text, b real, c integer, PRIMARY KEY (c, b, a))");
    project.job["overrides"] = json!({ "t": { "partition_unit": "month", "cluster_by": ["v", "id"] } });
    project.sync();

    let (dataset, table, plain) = (target.get("~"), target.get("~/tables/t"), target.get("~/tables/plain"));
    assert_eq!(json!([dataset["location"], dataset["labels"]]), json!(["EU", { "team": "data" }]));
    assert_eq!(dataset["defaultEncryptionConfiguration"]["kmsKeyName"], key);
    assert_eq!(table["timePartitioning"], json!({ "field": "d", "type": "MONTH" }));
    assert_eq!(json!([table["clustering"]["fields"], table["requirePartitionFilter"]]), json!([["v", "id"], true]));
    assert_eq!(json!([table["labels"]["team"], table["encryptionConfiguration"]["kmsKeyName"]]), json!(["data", key]));
    assert_eq!(json!([plain["clustering"]["fields"], plain["timePartitioning"]]), json!([["c", "a"], null]));

    for (settings, message) in [
        (json!({ "partition_unit": "day" }), "BigQuery cannot change that"),
        (json!({ "partition_by": "v" }), "cannot partition by the text column v"),
        (json!({ "partition_by": "dd" }), "has no such column"),
    ] {
        project.job["overrides"]["t"] = settings;
        project.run(&[]).exits(1).says(message);
    }
    project.job["targets"][0]["location"] = json!("US");
    project.run(&[]).exits(1).says("is in EU, not in US");
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_reload_keeps_descriptions_policies_and_other_peoples_columns() {
    let target: BigQuery = Place::new();
    let (source, mut project) = daily(target.config(), MANY, "i % 5");
    project.sync();
    target.execute(
        "ALTER TABLE t SET OPTIONS (description = 'orders'); ALTER TABLE t ALTER COLUMN v SET OPTIONS (description = 'a note')",
    );
    target.call("PATCH", "~/tables/t", json!({ "labels": { "owner": "ann" } }));
    let kept = || {
        let table = target.get("~/tables/t");
        json!([
            table["description"],
            table["schema"]["fields"][2]["description"],
            table["labels"]["owner"],
            table["expirationTime"]
        ])
    };
    let reload = |project: &crate::support::Project, kinds: &[&str]| {
        assert_eq!(target.job_kinds(&project.run(&["--full"]).exits(0)), kinds);
        assert_eq!(kept(), json!(["orders", "a note", "ann", null]));
        assert_eq!(target.query("SELECT id, d FROM t"), source.query("SELECT id, d FROM t"));
    };
    reload(&project, &["LOAD"]);

    target.execute("ALTER TABLE t ADD COLUMN theirs STRING");
    assert_eq!(project.sync().actions(), ["none"]);
    source.sql("ALTER TABLE t ADD COLUMN extra text");
    project.job["defaults"]["types"] = json!({ "v": "bytes" });
    reload(&project, &["LOAD", "INSERT", "COPY"]);
    source.sql("ALTER TABLE t DROP COLUMN extra");
    reload(&project, &["LOAD", "INSERT", "COPY"]);
    let fields = target.get("~/tables/t")["schema"]["fields"].as_array().unwrap().clone();
    assert_eq!(fields.iter().map(|field| &field["name"]).collect::<Vec<_>>(), ["id", "d", "v", "theirs"]);
    assert_eq!(fields[2]["type"], "BYTES");

    target.execute("CREATE ROW ACCESS POLICY everything ON t GRANT TO ('allAuthenticatedUsers') FILTER USING (TRUE)");
    project.run(&["--full"]).exits(1).says("a staging table beside it would show what they hide");
    let private: BigQuery = Place::new();
    project.job["targets"][0]["temp_dataset"] = json!(private.dataset);
    reload(&project, &["LOAD", "BEGIN"]);
    project.job["defaults"]["types"] = json!({});
    project.run(&[]).exits(1).says("would remove the table's row access policies");
    assert_eq!(target.get("~/tables/t/rowAccessPolicies")["rowAccessPolicies"].as_array().unwrap().len(), 1);
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn policies_that_cannot_be_listed_are_found_by_a_dry_run() {
    let target = BigQuery::emulated();
    let proxy = HttpProxy::to(target.service);
    let (source, project) =
        daily(target.with(json!({ "endpoint": proxy.url, "require_partition_filter": true })), MANY, "0");
    project.sync();
    for applies in [false, true] {
        proxy.set(move |request| match request.body["configuration"]["dryRun"].as_bool() {
            Some(_) if applies => Fate::Edit(|job| {
                job["statistics"]["rowLevelSecurityStatistics"] = json!({ "rowLevelSecurityApplied": true })
            }),
            _ if request.path.ends_with("/rowAccessPolicies") => Fate::Answer(403, error("accessDenied")),
            _ => Fate::Pass,
        });
        source.sql("UPDATE t SET v = v || '!'");
        assert_eq!(project.run(&[]).exits(applies.into()).text.contains("temp_dataset"), applies);
    }
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_row_that_someone_moved_is_not_left_as_a_duplicate() {
    let target: BigQuery = Place::new();
    let (source, project) = daily(target.config(), 5, "i");
    project.sync();
    target.execute("UPDATE t SET d = '2020-01-01' WHERE id = 2");
    source.sql("UPDATE t SET v = 'new' WHERE id = 2");
    assert_eq!(project.sync().says("someone else altered it").actions(), ["reload"]);
    assert_eq!(target.table("t"), source.table("t"));
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn names_are_respelled_only_where_they_must_be() {
    let target = BigQuery::unmade();
    let (source, project) = daily(target.config(), MANY, "0");
    source.sql(r#"ALTER TABLE t RENAME v TO "größe in cm"; ALTER TABLE t ADD "a.b" text DEFAULT 'x'; ALTER TABLE t ADD t text"#);
    project.sync();
    source.sql("UPDATE t SET t = 'same name' WHERE id = 1");
    project.sync();
    assert_eq!(target.query("SELECT id, d, `größe in cm`, a_b, x.t FROM t AS x"), source.table("t"));
    source.sql("ALTER TABLE t ADD a_B text");
    project.run(&[]).exits(1).says(r#"cannot tell apart the columns "a.b" and "a_B""#);
}
