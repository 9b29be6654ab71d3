//! Jobs and their runs, through the command line.

use std::path::Path;

use itertools::Itertools;
use serde_json::{Value, json};

use super::on_each_store;
use super::site::{Shop, Site, TestStore, time};
use crate::support::{Database, Outcome, Place, parquet_files};

on_each_store!(a_job_lives_from_apply_to_delete);

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap()).collect()
}

fn a_job_lives_from_apply_to_delete(store: TestStore) {
    let (site, shop) = (Site::new(store), Shop::new());
    let engine = site.serve(&[]);
    engine
        .apply(&shop.job("shop", json!({ "schedule": { "every": "1s" } })))
        .exits(0)
        .says("shop: created (revision 1)");
    let runs = engine.until("shop", |runs| runs.last().is_some_and(|run| run["status"] == "succeeded"));
    let first = runs.last().unwrap();
    assert_eq!(
        (&first["trigger"], &first["revision"], &first["totals"]["inserted"]),
        (&json!("schedule"), &json!(1), &json!(2))
    );
    assert!(
        time(first, "scheduled_at") <= time(first, "started_at")
            && time(first, "started_at") < time(first, "finished_at")
    );
    assert_eq!(shop.target.table("shop_t"), ["1", "2"]);

    engine
        .apply(&shop.job("shop", json!({ "labels": { "tier": "gold" } })))
        .exits(0)
        .says("shop: updated (revision 2)");
    engine.until("shop", |runs| runs.iter().all(|run| run["status"] == "succeeded"));
    shop.source.sql("INSERT INTO t VALUES (3)");
    let run = engine.wait("shop").exits(0);
    assert_eq!((run.counts(), &run.report["revision"]), ([1, 0, 0], &json!(2)));
    let target = &run.report["tables"][0]["targets"][0];
    assert!(
        target["rows"] == 1 && target["bytes"].as_u64() > Some(0) && target["seconds"].as_f64() > Some(0.0),
        "{target}"
    );
    assert_eq!(run.report["tables"][0]["bytes_read"], 24);
    engine.dice(&["job", "logs", "shop"]).exits(0).says("table t: 3 rows read, 1 inserted").says("succeeded");
    assert_eq!(
        names(&engine.json(&["job", "list", "--filter", "labels.tier = gold AND last_status = succeeded"])),
        ["shop"]
    );

    engine.dice(&["job", "pause", "shop"]).exits(0);
    assert_eq!(engine.json(&["job", "rollback", "shop"])["config"]["schedule"]["every"], "1s");
    let history = engine.json(&["job", "history", "shop"]);
    assert_eq!((&history[0]["revision"], &history[0]["restores"]), (&json!(3), &json!(1)));
    assert!(history[2]["author"].as_str().unwrap().starts_with("admin.token"));

    engine.stop();
    let engine = site.serve(&[]);
    assert_eq!(engine.json(&["job", "show", "shop"])["paused"], true);
    engine.dice(&["job", "delete", "shop"]).exits(0);
    engine.dice(&["job", "runs", "shop"]).exits(2).says("there is no job shop");
    let audit = engine.json(&["audit", "--filter", "resource = jobs/*"]);
    let actions = audit.as_array().unwrap().iter().rev().map(|event| &event["action"]).collect_vec();
    assert_eq!(actions, ["job.create", "job.update", "run.trigger", "job.pause", "job.rollback", "job.delete"]);
}

#[test]
fn the_readmes_scheduled_job_lands_rows_beside_its_file() {
    let (site, examples) =
        (Site::new(TestStore::sqlite()), Path::new(env!("CARGO_MANIFEST_DIR")).join("../job-configs"));
    std::fs::create_dir_all(site.path("jobs/data")).unwrap();
    for file in ["scheduled.json", "data/shop.db"] {
        std::fs::copy(examples.join(file), site.path("jobs").join(file)).unwrap();
    }
    let engine = site.serve(&[]);
    engine.dice(&["job", "apply", "."]).exits(0).says("1 created");
    engine.dice(&["job", "trigger", "scheduled", "--wait"]).exits(0).says("scheduled succeeded");
    assert_eq!(parquet_files(&site.path("jobs/out/scheduled")).len(), 4);
    engine.dice(&["job", "apply", "."]).exits(0).says("0 created, 0 updated, 1 unchanged");
}

/// Drops what differs from run to run.
fn without_times(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(without_times).collect(),
        Value::Object(members) => {
            let kept = members.iter().filter(|(key, value)| *key != "seconds" && **value != json!([]));
            kept.map(|(key, value)| (key.clone(), without_times(value))).collect()
        }
        other => other.clone(),
    }
}

#[test]
fn a_waited_run_reports_as_a_local_one_and_shares_its_layer() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&[]);
    let job = shop.job("shop", json!({ "targets": [shop.target.config(), shop.target.unreachable()] }));
    engine.apply(&job).exits(0);
    engine.dice(&["run", "jobs/shop.json"]).exits(1);
    let (local, served) = (engine.dice(&["run", "jobs/shop.json", "--json"]).exits(1), engine.wait("shop").exits(1));
    for (key, value) in without_times(&local.report).as_object().unwrap() {
        assert_eq!(&without_times(&served.report[key]), value, "{key}");
    }
    assert_eq!(served.report["attempts"], 1, "a refusal is not tried again");
    assert_eq!(engine.dice(&["job", "plan", "shop"]).exits(1).text, engine.dice(&["plan", "jobs/shop.json"]).text);
    engine.dice(&["job", "trigger", "shop", "--wait", "--table", "tt"]).exits(2).says("did you mean \"t\"");
    assert_eq!(
        engine.dice(&["job", "trigger", "shop", "--wait", "--full", "--json"]).report["tables"][0]["load"],
        "--full"
    );
}

#[test]
fn apply_stores_all_of_a_folder_or_none() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&[]);
    // More than one request, with each file before the one that it runs after.
    for i in 0..520 {
        let schedule =
            if i % 260 == 0 { json!({ "schedule": { "after": [format!("j{:03}", i + 259)] } }) } else { json!({}) };
        site.write(&shop.job(&format!("j{i:03}"), schedule));
    }
    site.write(&shop.job("z", json!({ "source": { "type": "sqlite", "connection": "nope" } })));
    engine
        .dice(&["job", "apply", "jobs"])
        .exits(2)
        .says("jobs/z.json: there is no connection `nope`")
        .says("no job was stored");
    std::fs::remove_file(site.path("jobs/z.json")).unwrap();
    engine.dice(&["job", "apply", "jobs", "--dry-run"]).exits(0).says("520 would be created");
    assert_eq!(engine.json(&["job", "list"]), json!([]));
    engine.dice(&["job", "apply", "jobs"]).exits(0).says("520 created");

    site.write(&shop.job("j007", json!({ "retries": 5 })));
    engine
        .dice(&["job", "apply", "jobs", "--dry-run"])
        .exits(0)
        .says("+  \"retries\": 5")
        .says("1 would be updated, 519 unchanged");
    assert_eq!(engine.json(&["job", "show", "j007"])["revision"], 1);
    std::fs::copy(site.path("jobs/j007.json"), site.path("jobs/twin.json")).unwrap();
    engine.dice(&["job", "apply", "jobs"]).exits(2).says("are both the job j007");
}

#[test]
fn what_cannot_change_or_be_stored_is_refused_by_name() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&[]);
    let apply = |name: &str, more: Value| engine.apply(&shop.job(name, more));
    let after = |name: &str| json!({ "schedule": { "after": [name] } });
    apply("a", json!({})).exits(0);
    apply("a", json!({ "team": "x" })).exits(2).says("`team` is immutable");
    apply("a", json!({ "source": { "type": "postgres", "url": "${env:URL}" } }))
        .exits(2)
        .says("`source.type` is immutable");
    apply("b", after("nobody")).exits(2).says("there is no job nobody");
    apply("b", after("a")).exits(0);
    apply("c", after("b")).exits(0);
    apply("a", after("c")).exits(2).says("cycle: a after c after b after a");
    engine.dice(&["job", "apply", "jobs"]).exits(2).says("cycle");
    engine.dice(&["job", "delete", "b"]).exits(2).says("first change or delete c");
    engine.dice(&["job", "delete", "c"]).exits(0);
    engine.dice(&["job", "delete", "b"]).exits(0);

    let secret = |source: Value| apply("p", json!({ "source": source })).exits(2).says("${env:DB_PASSWORD}");
    let refusals: [Outcome; 4] = [
        secret(json!({ "type": "postgres", "url": "postgres://ann:canary@127.0.0.1:1/shop" })),
        secret(json!({ "type": "postgres", "url": "postgres://127.0.0.1:1/shop?password=canary" })),
        secret(json!({ "type": "postgres", "url": "${env:URL}", "password": "canary" })),
        engine.dice(&["connection", "add", "erp", "postgres://ann:canary@127.0.0.1:1/shop"]).exits(2),
    ];
    engine.stop();
    let stored = ["", "-wal"].map(|end| std::fs::read(format!("{}{end}", site.store.url)).unwrap_or_default()).concat();
    let everything = refusals.map(|refusal| refusal.text).concat() + &site.log() + &String::from_utf8_lossy(&stored);
    assert!(
        everything.contains("job.delete")
            && !everything.contains("canary")
            && !everything.contains(&site.admin_token())
    );
}

#[test]
fn an_approval_covers_only_the_deletes_that_its_run_showed() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&[]);
    shop.source.sql("INSERT INTO t VALUES (3), (4), (5), (6)");
    engine.apply(&shop.job("shop", json!({ "defaults": { "max_deletes": 1 } }))).exits(0);
    engine.wait("shop").exits(0);
    engine.dice(&["job", "approve", "shop"]).exits(2).says("holds no deletes");
    shop.source.sql("DELETE FROM t WHERE id > 4");
    let earlier = engine.wait("shop").exits(3).report["id"].as_str().unwrap().to_owned();
    shop.source.sql("DELETE FROM t WHERE id > 1");
    engine.wait("shop").exits(3);

    engine.dice(&["job", "approve", "shop", &earlier, "--wait"]).exits(3).says("5 of 6 rows");
    assert_eq!(shop.target.table("shop_t").len(), 6);
    assert_eq!(engine.dice(&["job", "approve", "shop", "--wait", "--json"]).exits(0).counts(), [0, 0, 5]);
    assert_eq!(shop.target.table("shop_t"), ["1"]);
}

#[test]
fn a_run_of_more_tables_than_a_document_holds_is_kept_whole() {
    let (site, shop) = (Site::new(TestStore::firestore()), Shop::new());
    let engine = site.serve(&[]);
    let mut job = shop.job("shop", json!({}));
    job["source"]["tables"] = (0..500).map(|i| format!("{i:03}{}", "x".repeat(450))).collect();
    engine.apply(&job).exits(0);
    let run = engine.wait("shop").exits(1);
    assert_eq!((run.table_names().len(), &run.report["totals"]["tables"]), (500, &json!(500)));
    assert_eq!(engine.json(&["job", "logs", "shop"]).as_array().unwrap().len(), 1002);
}
