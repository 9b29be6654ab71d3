//! When runs start, wait, stop and start again.

use std::time::Duration;

use itertools::Itertools;
use serde_json::{Value, json};

use super::site::{Shop, Site, TestStore, time};
use crate::support::{Database, Place, Postgres, Proxy};

fn has_succeeded(runs: &[Value]) -> bool {
    !runs.is_empty() && runs.iter().all(|run| run["status"] == "succeeded")
}

#[test]
fn a_job_never_overlaps_itself_and_due_times_do_not_pile_up() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let (engine, blocked) = (site.serve(&[]), shop.block());
    engine.apply(&shop.job("shop", json!({ "schedule": { "every": "1s" } }))).exits(0);
    engine.until_newest("shop", "waiting", "an earlier run of this job is still running");
    std::thread::sleep(Duration::from_millis(2500));
    assert_eq!(engine.runs("shop").iter().map(|run| &run["status"]).collect_vec(), ["queued", "running"]);

    assert_eq!(engine.json(&["job", "pause", "shop"])["next_run_at"], Value::Null);
    drop(blocked);
    engine.until("shop", |runs| runs.iter().map(|run| &run["status"]).eq(&["cancelled", "succeeded"]));
    std::thread::sleep(Duration::from_secs(2));
    let resumed = time(&engine.json(&["job", "resume", "shop"]), "updated_at");
    let runs = engine.until("shop", |runs| runs.len() > 2);
    assert!(runs[..runs.len() - 2].iter().all(|run| time(run, "scheduled_at") > resumed), "the pause was made up for");
}

#[test]
fn after_downtime_one_run_catches_up() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&[]);
    engine.apply(&shop.job("shop", json!({ "schedule": { "every": "2s" } }))).exits(0);
    engine.stop();
    let stopped = chrono::Utc::now();
    std::thread::sleep(Duration::from_secs(6));
    let (restarted, engine) = (chrono::Utc::now(), site.serve(&[]));
    let runs = engine.until("shop", |runs| runs.first().is_some_and(|run| time(run, "scheduled_at") > restarted));
    let since = runs.iter().filter(|run| time(run, "scheduled_at") > stopped).collect_vec();
    let first = since.last().unwrap();
    assert!(time(first, "scheduled_at") > restarted - Duration::from_secs(2), "{runs:?}");
    engine.dice(&["job", "logs", first["id"].as_str().unwrap()]).exits(0).says("catching up");
}

#[test]
fn a_follower_runs_once_all_of_its_jobs_have_succeeded() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&[]);
    for job in [
        shop.job("a", json!({})),
        shop.job("b", json!({})),
        shop.job("c", json!({ "schedule": { "after": ["a", "b"] } })),
    ] {
        engine.apply(&job).exits(0);
    }
    engine.wait("a").exits(0);
    engine.wait("a").exits(0);
    engine.dice(&["job", "trigger", "b", "--wait", "--table", "t"]).exits(0);
    engine.dice(&["job", "trigger", "b", "--wait", "--table", "missing"]).exits(2);
    assert_eq!((&engine.json(&["job", "show", "c"])["next_run_at"], engine.runs("c").len()), (&Value::Null, 0));
    engine.wait("b").exits(0);
    assert_eq!(engine.until("c", has_succeeded)[0]["trigger"], "after");
    engine.wait("b").exits(0);
    assert_eq!((&engine.json(&["job", "show", "c"])["next_run_at"], engine.runs("c").len()), (&Value::Null, 1));
}

#[test]
fn each_queued_run_says_which_limit_it_waits_for() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let (engine, blocked) = (site.serve(&["--max-runs", "3", "--max-team-runs", "small=1"]), shop.block());
    let path = shop.source.path.to_str().unwrap();
    engine.dice(&["connection", "add", "erp", path, "--budget", "1"]).exits(0);
    engine.dice(&["connection", "add", "busy", path, "--blackout", "* * * * * for 1h in Europe/Berlin"]).exits(0);
    let through = |connection: &str| json!({ "source": { "type": "sqlite", "connection": connection } });
    let cases = [
        (json!({ "team": "small" }), ("status", "running")),
        (json!({ "team": "small" }), ("waiting", "team small is at its limit of 1 running")),
        (through("erp"), ("status", "running")),
        (through("erp"), ("waiting", "connection erp's budget of 1 is in use")),
        (through("busy"), ("waiting", "connection busy is in a blackout until")),
        (json!({}), ("status", "running")),
        (json!({}), ("waiting", "the server is at its limit of 3 running")),
    ];
    for (i, (more, (member, text))) in cases.iter().enumerate() {
        let name = format!("j{i}");
        engine.apply(&shop.job(&name, more.clone())).exits(0);
        engine.trigger(&name);
        engine.until_newest(&name, member, text);
    }
    engine.dice(&["connection", "remove", "erp"]).exits(2).says("such as j2, j3");
    drop(blocked);
    engine.until("-", |runs| runs.iter().filter(|run| run["status"] == "succeeded").count() == 6);
    assert_eq!(engine.runs("j4")[0]["status"], "queued");
    engine.dice(&["connection", "tables", "busy"]).exits(2).says("blackout");
    engine.dice(&["connection", "add", "busy", path, "--replace"]).exits(0);
    engine.until("j4", has_succeeded);
}

#[test]
fn a_run_waits_only_for_what_it_still_needs_and_can_have() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let (engine, path) = (site.serve(&[]), shop.source.path.to_str().unwrap());
    let (other, lake) = (Shop::new(), shop.target.0.path().to_str().unwrap());
    engine.dice(&["connection", "add", "erp", path, "--blackout", "* * * * * for 1h"]).exits(0);
    let source = json!({ "type": "sqlite", "connection": "erp" });
    let twice = shop.job("twice", json!({ "source": source, "targets": [source] }));
    for job in [shop.job("moved", json!({ "source": source })), twice] {
        engine.apply(&job).exits(0);
        engine.trigger(job["name"].as_str().unwrap());
        engine.until_newest(job["name"].as_str().unwrap(), "waiting", "blackout");
    }
    engine.apply(&shop.job("moved", json!({}))).exits(0);
    engine.until("moved", has_succeeded);
    engine.dice(&["connection", "add", "erp", path, "--budget", "1", "--replace"]).exits(0);
    engine.until_newest("twice", "cause", "its budget is 1");

    // A cancelled run gives up the place that it kept.
    engine.dice(&["connection", "add", "lake", lake, "--budget", "1"]).exits(0);
    let (_blocked, targets) = (shop.block(), json!([{ "type": "files", "connection": "lake" }]));
    for (job, member, text) in [
        (shop.job("long", json!({ "source": source })), "status", "running"),
        (shop.job("both", json!({ "source": source, "targets": targets })), "waiting", "connection erp"),
        (other.job("last", json!({ "targets": targets })), "waiting", "connection lake"),
    ] {
        engine.apply(&job).exits(0);
        engine.trigger(job["name"].as_str().unwrap());
        engine.until_newest(job["name"].as_str().unwrap(), member, text);
    }
    engine.dice(&["job", "cancel", "both"]).exits(0);
    engine.until("last", has_succeeded);
    assert_eq!(engine.runs("long")[0]["status"], "running");
}

#[test]
fn a_damaged_job_stops_no_other_and_can_be_deleted() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&[]);
    engine.apply(&shop.job("bad", json!({ "schedule": { "every": "1s" } }))).exits(0);
    let store = rusqlite::Connection::open(&site.store.url).unwrap();
    store.execute("UPDATE dice_jobs SET body = replace(body, 'every', 'never')", []).unwrap();
    engine.apply(&shop.job("good", json!({ "schedule": { "every": "2s" } }))).exits(0);
    engine.until("good", has_succeeded);
    assert!(site.log().contains("dice_jobs/bad in the metadata store is damaged"));
    engine.dice(&["job", "delete", "bad"]).exits(0);
    engine.dice(&["job", "list"]).exits(0);
}

#[test]
#[ignore = "needs Postgres"]
fn jobs_together_keep_within_a_connections_budget() {
    let (site, shop, source) = (Site::new(TestStore::sqlite()), Shop::new(), Postgres::new());
    source.sql(&(0..6).map(|i| format!("CREATE VIEW v{i} AS SELECT 1 AS id FROM pg_sleep(0.1);")).join(""));
    let engine = site.serve(&["--max-runs", "6"]);
    engine.dice(&["connection", "add", "erp", source.config()["url"].as_str().unwrap(), "--budget", "3"]).exits(0);
    let tables = (0..6).map(|i| format!("v{i}")).collect_vec();
    for i in 0..5 {
        site.write(&shop.job(&format!("j{i}"), json!({ "source": { "type": "postgres", "connection": "erp", "tables": tables }, "schedule": { "every": "2s" } })));
    }
    engine.dice(&["job", "apply", "jobs"]).exits(0);
    let most = std::cell::Cell::new(0);
    engine.until("-", |runs| {
        (0..10).for_each(|_| most.set(most.get().max(source.dice_sessions("state = 'active'"))));
        runs.iter().filter(|run| run["status"] == "succeeded").count() >= 8
    });
    assert!((2..=3).contains(&most.get()), "{}", most.get());
}

#[test]
#[ignore = "needs Postgres"]
fn a_transient_error_is_tried_again_up_to_the_limit() {
    let (site, shop, target, proxy) = (Site::new(TestStore::sqlite()), Shop::new(), Postgres::new(), Proxy::start());
    let engine = site.serve(&[]);
    let job = |retries: u8| {
        shop.job(
            "shop",
            json!({ "retries": retries, "targets": [shop.target.config(), target.config_as("postgres", proxy.port)] }),
        )
    };
    proxy.allow(0);
    engine.apply(&job(1)).exits(0);
    let failed = engine.wait("shop").exits(1).report;
    assert_eq!(
        (&failed["attempts"], &failed["tables"][0]["targets"][1]["error"]["kind"]),
        (&json!(2), &json!("transient"))
    );
    assert!(time(&failed, "finished_at") - time(&failed, "started_at") >= chrono::TimeDelta::seconds(2));

    shop.source.sql("INSERT INTO t VALUES (3)");
    engine.apply(&job(9)).exits(0);
    let id = engine.trigger("shop");
    engine.until_newest("shop", "waiting", "did not finish, and the next is at");
    proxy.allow(i64::MAX);
    assert_eq!(
        engine.until_newest("shop", "status", "succeeded")["totals"]["inserted"],
        1,
        "what the first attempt did counts"
    );
    let table = &engine.json(&["job", "runs", "shop", &id])["tables"][0];
    assert_eq!((&table["targets"][0]["action"], &table["targets"][1]["action"]), (&json!("merge"), &json!("create")));
    assert_eq!(target.table("t"), ["1", "2", "3"]);
}

#[test]
fn a_run_stops_when_cancelled_timed_out_or_deleted() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let (engine, _blocked) = (site.serve(&[]), shop.block());
    engine.apply(&shop.job("slow", json!({ "timeout": "1s" }))).exits(0);
    let timed_out = engine.wait("slow").exits(1).says("took longer than 1s").report;
    assert_eq!((&timed_out["error"]["kind"], &timed_out["attempts"]), (&json!("timeout"), &json!(1)));

    engine.apply(&shop.job("shop", json!({}))).exits(0);
    for stop in ["cancel", "delete"] {
        let ids = [engine.trigger("shop"), engine.trigger("shop")];
        engine.until("shop", |runs| runs[1]["status"] == "running");
        engine.dice(&["job", stop, "shop"]).exits(0);
        let runs = engine.until("-", |runs| runs[..2].iter().all(|run| run["status"] == "cancelled"));
        assert_eq!((&runs[0]["id"], &runs[0]["attempts"], &runs[1]["id"]), (&json!(ids[1]), &json!(0), &json!(ids[0])));
    }
    crate::support::eventually("the workers have gone", || engine.workers().is_empty());
}

#[test]
fn old_runs_expire_with_their_logs() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&["--keep-runs", "3s"]);
    engine.apply(&shop.job("shop", json!({}))).exits(0);
    engine.wait("shop").exits(0);
    let _blocked = shop.block();
    let running = engine.trigger("shop");
    engine.until("shop", |runs| runs.len() == 1);
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(engine.runs("shop")[0]["id"], running);
    let count = |row: &rusqlite::Row| row.get::<_, u32>(0);
    let store = rusqlite::Connection::open(&site.store.url).unwrap();
    assert_eq!(
        store.query_row("SELECT count(*) FROM dice_run_parts WHERE id NOT LIKE ?1 || '%'", [running], count),
        Ok(0)
    );
}
