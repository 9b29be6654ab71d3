//! Which jobs a delivery takes, and what its statements name.

use dice_connectors::{Registry, open_layer};
use dice_job_spec::Job;
use dice_pipeline::Pipeline;
use serde_json::{Value, json};

use super::fixture::EMULATORS;
use super::proxy::{Fate, HttpProxy};
use super::{BigQuery, MANY, add_days, daily, delivery};
use crate::support::{Database, Outcome, Place, Project, RUNTIME, Sqlite};

fn sql(job: &Value) -> &str {
    job["query"]["query"].as_str().unwrap()
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn each_delivery_takes_the_fewest_jobs() {
    let target: BigQuery = Place::new();
    let proxy = HttpProxy::to(target.service);
    let (source, project) = daily(target.with(json!({ "endpoint": proxy.url })), MANY, "i % 5");
    let step = |change: &str, kinds: &[&str]| {
        source.sql(change);
        assert_eq!(target.job_kinds(&project.sync()), kinds, "{change}");
        assert_eq!(target.table("t"), source.table("t"));
    };
    step("", &["LOAD"]);
    proxy.take();
    step("", &[]);
    assert!(proxy.take().iter().all(|request| request.method == "GET"));
    step("INSERT INTO t VALUES (0, NULL, 'few')", &["INSERT"]);
    step("UPDATE t SET v = NULL WHERE id < 9; DELETE FROM t WHERE id = 9; INSERT INTO t (id) VALUES (-1)", &["MERGE"]);
    add_days(&source, MANY + 1, 2 * MANY, "7");
    step("", &["LOAD"]);
    proxy.take();
    step("UPDATE t SET v = 'many' WHERE id % 2 = 0; DELETE FROM t WHERE id % 10 = 1", &["LOAD", "MERGE"]);

    let made: Vec<_> = proxy.take().into_iter().filter(|request| request.path.ends_with("/tables")).collect();
    let [stage] = &made[..] else { panic!("not one staging table") };
    assert!(stage.body["tableReference"]["tableId"].as_str().unwrap().starts_with("_dice_stage_"));
    assert!(stage.body["expirationTime"].is_string());
    assert_eq!(target.table_names(), ["t"]);
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_merge_names_the_partitions_of_old_and_new_versions() {
    let target: BigQuery = Place::new();
    let (source, mut project) = daily(target.with(json!({ "require_partition_filter": true })), 40, "i");
    source.sql("UPDATE t SET d = NULL WHERE id = 30");
    project.sync();
    // The target misses a commit, in which the row was somewhere else again.
    let config = std::mem::replace(&mut project.job["targets"][0], target.unreachable());
    source.sql("UPDATE t SET d = '2015-01-01' WHERE id = 3");
    project.run(&[]).exits(1);
    source.sql(
        "UPDATE t SET d = '2030-06-01' WHERE id = 3; UPDATE t SET d = '2000-01-11' WHERE id = 30;
         DELETE FROM t WHERE id = 20; INSERT INTO t VALUES (41, '2000-01-11', 'new')",
    );
    project.run(&[]).exits(1);
    project.job["targets"][0] = config;
    let planned = delivery(&project.plan().exits(0))["statements"].clone();

    let outcome = project.sync();
    let jobs = target.jobs(&outcome);
    let pruning = "(_target.`d` IN (DATE '2000-01-04', DATE '2000-01-11', DATE '2000-01-21', DATE '2030-06-01') \
                   OR _target.`d` IS NULL)\n  AND (_target.`id` BETWEEN 3 AND 30)";
    assert!(sql(&jobs[0]).contains(pruning), "{}", sql(&jobs[0]));
    assert_eq!(planned, json!([sql(&jobs[0])]));
    assert_eq!(delivery(&outcome)["billing"]["partitions"], 5);
    assert_eq!(target.table("t"), source.table("t"));

    source.sql("UPDATE t SET d = NULL WHERE id = 3");
    assert_eq!(project.sync().actions(), ["merge"]);
    project.run(&["--full"]).exits(0);
    assert_eq!(target.table("t"), source.table("t"));
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn every_kind_of_partition_and_key_finds_its_rows() {
    for (settings, condition) in [
        (
            json!({ "partition_by": "at", "partition_unit": "hour" }),
            "BETWEEN DATETIME '2020-02-29 23:00:00' AND DATETIME '2020-02-29 23:59:59.999999'",
        ),
        (
            json!({ "partition_by": "at", "partition_unit": "year", "key": [] }),
            "BETWEEN DATETIME '0001-01-01 00:00:00' AND DATETIME '1959-12-31",
        ),
        (
            json!({ "partition_by": "n", "partition_range": { "start": 0, "end": 100, "interval": 10 } }),
            "`n` BETWEEN 10 AND 19",
        ),
        (json!({ "cluster_by": ["n", "k"] }), r"`n` BETWEEN -5 AND 15 OR _target.`n` IS NULL)"),
    ] {
        let (source, target): (Sqlite, BigQuery) = (Place::new(), Place::new());
        source.sql(
            "CREATE TABLE t (k text PRIMARY KEY, at datetime, n integer);
             INSERT INTO t VALUES ('it''s \\' || char(10), '2020-02-29 23:59:59.999999', 15), ('é', '1900-01-01 00:00:00', -5),
                 ('z', NULL, NULL), ('stays', '2020-03-01 00:00:00', 1000)",
        );
        let mut project = Project::new(source.config(), &[target.config()]);
        project.job["defaults"] = settings;
        project.sync();
        source.sql("UPDATE t SET at = '2200-01-01 00:00:00', n = 200 WHERE k <> 'stays'");
        let outcome = project.sync();
        assert_eq!(outcome.actions(), ["merge"]);
        let merge = &target.jobs(&outcome)[0];
        assert!(sql(merge).contains(condition), "{}", sql(merge));
        assert_eq!(target.query("SELECT k, n FROM t"), source.query("SELECT k, n FROM t"));
    }
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn over_4000_partitions_go_in_one_transaction() {
    let target: BigQuery = Place::new();
    let (source, project) = daily(target.with(json!({ "require_partition_filter": true })), MANY, "i");
    source.sql("UPDATE t SET d = NULL WHERE id = 1");
    let statements = |outcome: Outcome, word: &str| {
        assert_eq!(target.job_kinds(&outcome), ["LOAD", "BEGIN"]);
        assert_eq!(target.table("t"), source.table("t"));
        let script = sql(&target.jobs(&outcome)[1]).to_owned();
        assert!(script.split(";\n").all(|statement| statement.matches("DATE '").count() <= 2 * 4000 + 2));
        script.split(";\n").filter(|statement| statement.starts_with(word)).count()
    };
    assert_eq!(statements(project.sync(), "INSERT"), 2);
    source
        .sql(&format!("UPDATE t SET d = date('2000-01-01', ({MANY} - id) || ' days'); DELETE FROM t WHERE id % 9 = 0"));
    assert_eq!(statements(project.sync(), "MERGE"), 2);
    assert_eq!(statements(project.run(&["--full"]).exits(0), "DELETE"), 2);

    add_days(&source, MANY + 1, 2 * MANY, "i");
    project.run(&["--full"]).exits(1).says("a table may have 10000").says("partition_unit");
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_staging_bucket_takes_the_place_of_the_upload() {
    let target = BigQuery::emulated();
    let (source, project) = daily(target.with_staging(json!({})), MANY, "i % 5");
    let jobs = target.jobs(&project.sync());
    let uri = jobs[0]["load"]["sourceUris"][0].as_str().unwrap();
    assert!(uri.starts_with(&format!("gs://staging/{}/_dice_load_", target.dataset)), "{uri}");
    assert_eq!((jobs.len(), target.staged_files(), target.table("t")), (1, 0, source.table("t")));
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_layer_in_a_bucket_is_loaded_from_its_own_files() {
    let target = BigQuery::emulated();
    let proxy = HttpProxy::to(target.service);
    let (source, project) = daily(target.with(json!({ "endpoint": proxy.url })), MANY, "i % 5");
    let (job, registry) = (Job::parse(&project.job.to_string(), &Default::default()).unwrap(), Registry::default());
    let layer = format!("gs://layers/{}", target.dataset);
    // A layer's endpoint comes from the environment, which `tests/run` has set.
    assert_eq!(std::env::var("STORAGE_EMULATOR_HOST").as_ref(), Ok(&EMULATORS.gcs_endpoint));
    let loads_own_files = |change: &str| -> Vec<bool> {
        source.sql(change);
        let pipeline = Pipeline {
            job: job.clone(),
            source: registry.source(&job.source).unwrap(),
            targets: vec![registry.target(&job.targets[0]).unwrap()],
            layer: open_layer(&layer).unwrap(),
            options: Default::default(),
        };
        let outcome = Outcome { status: None, report: json!(RUNTIME.block_on(pipeline.run())), text: String::new() };
        assert_eq!(outcome.report["status"], "succeeded", "{}", outcome.report);
        assert_eq!(target.table("t"), source.table("t"));
        let loads = target.jobs(&outcome).into_iter().filter(|job| job["load"].is_object());
        loads.map(|job| job["load"]["sourceUris"][0].as_str().is_some_and(|uri| uri.starts_with(&layer))).collect()
    };
    assert_eq!(loads_own_files(""), [true]);
    assert_eq!(loads_own_files("UPDATE t SET v = 'first'"), [true]);
    // Keys to delete are in no file of the layer.
    assert_eq!(loads_own_files("UPDATE t SET v = 'second'; DELETE FROM t WHERE id = 1"), [false]);

    // BigQuery cannot read the bucket.
    proxy.set(|request| match request.body["configuration"]["load"]["sourceUris"].is_array() {
        true => Fate::Rewrite(serde_json::from_str(&request.body.to_string().replace(".parquet", ".gone")).unwrap()),
        false => Fate::Pass,
    });
    add_days(&source, MANY + 1, 2 * MANY, "7");
    assert_eq!(loads_own_files(""), [true, false]);
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn settings_reach_the_jobs_and_their_bill_is_reported() {
    let target = BigQuery::emulated();
    let proxy = HttpProxy::to(target.service);
    let settings = json!({ "endpoint": proxy.url, "billing_project": "payer", "max_bytes_billed": 5_000_000_000_u64,
                           "priority": "batch", "labels": { "team": "data" } });
    let (_source, project) = daily(target.with(settings), 3, "i");
    let plan = project.plan().exits(0).says("PARTITION BY `d`\\nCLUSTER BY `id`").says("MERGE INTO");
    assert!(proxy.take().iter().all(|request| request.method == "GET"), "{}", plan.text);

    // The job is still running when it has been submitted.
    proxy.set(|request| match request.path.contains("/jobs") {
        true if request.method == "POST" => Fate::Edit(|job| job["status"]["state"] = json!("RUNNING")),
        true => Fate::Edit(|job| job["statistics"]["query"]["totalBytesBilled"] = json!("10485760")),
        false => Fate::Pass,
    });
    let outcome = project.sync();
    let job = proxy.take().into_iter().find(|request| request.submits("query")).unwrap();
    let (query, id) = (&job.body["configuration"]["query"], &job.body["jobReference"]["jobId"]);
    assert!(job.path.ends_with("/projects/payer/jobs"));
    assert_eq!(json!([query["priority"], query["maximumBytesBilled"]]), json!(["BATCH", "5000000000"]));
    assert_eq!(job.body["configuration"]["labels"], json!({ "team": "data" }));
    assert_eq!(delivery(&outcome)["billing"], json!({ "job_ids": [id], "bytes_billed": 10_485_760, "partitions": 3 }));
}
