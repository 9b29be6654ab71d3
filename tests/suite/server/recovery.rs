//! Engines and workers that die or stall.

use std::time::{Duration, Instant};

use itertools::Itertools;
use rustix::process::Signal;
use serde_json::json;

use super::on_each_store;
use super::site::{Engine, Shop, Site, TestStore, send, time};
use crate::support::{Database, Place, eventually};

on_each_store!(two_engines_killed_at_random_run_each_due_time_once);

/// Starts a run that cannot get at its source, and returns its worker once that has its job.
fn stuck_worker(engine: &Engine, shop: &Shop) -> u32 {
    engine.apply(&shop.job("shop", json!({}))).exits(0);
    engine.trigger("shop");
    let has_source = |pid: &u32| {
        let files = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        files.filter_map(|file| file.path().read_link().ok()).any(|path| path == shop.source.path)
    };
    eventually("a worker opens the source", || engine.workers().iter().any(has_source));
    engine.workers()[0]
}

#[test]
fn a_killed_workers_run_is_tried_again() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let (engine, blocked) = (site.serve(&[]), shop.block());
    let worker = stuck_worker(&engine, &shop);
    let arguments = std::fs::read_to_string(format!("/proc/{worker}/cmdline")).unwrap();
    assert!(
        arguments.starts_with("dice-data-engine\0run\0jobs/shop/runs/") && !arguments.contains("dicerun"),
        "{arguments}"
    );
    send(worker, Signal::KILL);
    drop(blocked);
    assert_eq!(engine.until_newest("shop", "status", "succeeded")["attempts"], 2);
    engine.dice(&["job", "logs", "shop"]).exits(0).says("attempt 1 failed: the worker was killed");
}

#[test]
fn a_run_outlives_a_killed_engine_and_is_queued_again_by_one_that_stops() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let (mut engine, blocked) = (site.serve(&[]), shop.block());
    stuck_worker(&engine, &shop);
    engine.kill();
    drop(blocked);
    let engine = site.serve_at(&engine.address(), &[]);
    assert_eq!(engine.until_newest("shop", "status", "succeeded")["attempts"], 1);

    let blocked = shop.block();
    stuck_worker(&engine, &shop);
    engine.apply(&shop.job("shop", json!({ "retries": 0 }))).exits(0);
    let waiting = engine.command(&["job", "trigger", "shop", "--wait"]).spawn().unwrap();
    engine.until("shop", |runs| runs.len() == 3);
    let address = engine.address();
    engine.stop();
    drop(blocked);
    let engine = site.serve_at(&address, &[]);
    crate::support::Outcome::of(waiting).exits(0).says("shop succeeded");
    assert_eq!(
        engine.runs("shop").iter().map(|run| (&run["status"], &run["attempts"])).nth(1),
        Some((&json!("succeeded"), &json!(2)))
    );
}

#[test]
fn a_stalled_worker_cannot_commit_once_its_lease_has_ended() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let (mut engine, blocked) = (site.serve(&["--lease", "2s"]), shop.block());
    let worker = stuck_worker(&engine, &shop);
    send(worker, Signal::STOP);
    // No engine can now signal it, and no later run fences it off in the layer.
    engine.kill();
    let other = site.serve(&["--lease", "2s"]);
    other.dice(&["job", "cancel", "shop"]).exits(0);
    other.until_newest("shop", "status", "cancelled");
    drop(blocked);
    send(worker, Signal::CONT);
    let is_gone =
        || std::fs::read_to_string(format!("/proc/{worker}/status")).map_or(true, |status| status.contains("zombie"));
    eventually("the worker ends", is_gone);
    assert!(!site.path("home/layer/jobs/shop/tables").exists() && !shop.target.0.path().join("shop_t").exists());
}

#[test]
fn a_stalled_engine_starts_nothing_when_it_wakes() {
    let (site, shop) = (Site::new(TestStore::firestore()), Shop::new());
    let first = site.serve(&["--lease", "4s"]);
    first.apply(&shop.job("shop", json!({}))).exits(0);
    first.wait("shop").exits(0);
    first.signal(Signal::STOP);
    let (second, blocked) = (site.serve(&["--lease", "4s", "--max-runs", "1"]), shop.block());
    second.trigger("shop");
    second.until_newest("shop", "status", "running");
    second.apply(&shop.job("other", json!({}))).exits(0);
    second.trigger("other");
    first.signal(Signal::CONT);
    eventually("it learns that it was replaced", || site.log().contains("another engine has taken over"));
    assert_eq!((&first.runs("other")[0]["status"], first.workers().len()), (&json!("queued"), 0));
    drop(blocked);
    first.until_newest("other", "status", "succeeded");
}

#[test]
fn an_outage_of_the_store_shows_in_health_and_loses_nothing() {
    let (site, shop) = (Site::new(TestStore::fake_firestore()), Shop::new());
    let engine = site.serve(&["--lease", "4s"]);
    engine.apply(&shop.job("shop", json!({ "schedule": { "every": "2s" } }))).exits(0);
    site.store.fake().unwrap().is_down = true;
    eventually("it is unhealthy", || super::access::http_get(&engine, "/healthz").contains(" 503 "));
    engine.dice(&["job", "list"]).exits(1).says("the metadata store failed");
    site.store.fake().unwrap().is_down = false;
    engine.until("shop", |runs| runs.iter().any(|run| run["status"] == "succeeded"));
    assert!(super::access::http_get(&engine, "/healthz").contains(" 200 "));
}

fn two_engines_killed_at_random_run_each_due_time_once(store: TestStore) {
    const JOBS: [&str; 3] = ["a", "b", "c"];
    const FLAGS: &[&str] = &["--lease", "3s"];
    let (site, shop, mut random) = (Site::new(store), Shop::new(), fastrand::Rng::with_seed(7));
    shop.source.sql("PRAGMA journal_mode = WAL");
    let mut engines = [site.serve(FLAGS), site.serve(FLAGS)];
    for name in JOBS {
        site.write(&shop.job(name, json!({ "schedule": { "every": "2s" }, "retries": 99 })));
    }
    engines[0].dice(&["job", "apply", "jobs"]).exits(0);

    let (started, mut killed) = (Instant::now(), [0, 0]);
    while started.elapsed() < Duration::from_secs(12) || killed.contains(&0) {
        site.store.fake().iter_mut().for_each(|fake| (fake.aborts, fake.lost_replies) = (10, 3));
        shop.source.sql("INSERT INTO t SELECT max(id) + 1 FROM t");
        let engine = &mut engines[random.usize(..2)];
        for worker in engine.workers().into_iter().filter(|_| random.u8(..12) == 0) {
            send(worker, Signal::KILL);
            killed[0] += 1;
        }
        if random.u8(..if engine.workers().is_empty() { 80 } else { 12 }) == 0 {
            engine.kill();
            site.store.fake().iter_mut().for_each(|fake| fake.lost_replies = 0);
            *engine = site.serve(FLAGS);
            killed[1] += 1;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    site.store.fake().iter_mut().for_each(|fake| (fake.aborts, fake.lost_replies) = (0, 0));

    let calm = chrono::Utc::now();
    for name in JOBS {
        let is_later = |run: &serde_json::Value| time(run, "scheduled_at") > calm;
        let is_settled = |runs: &[serde_json::Value]| {
            let done = runs.iter().skip_while(|run| run["status"] != "succeeded").collect_vec();
            done.first().is_some_and(|run| is_later(run)) && done.iter().all(|run| !run["finished_at"].is_null())
        };
        let runs =
            engines[0].until(name, is_settled).into_iter().skip_while(|run| run["status"] != "succeeded").collect_vec();
        assert!(runs.iter().all(|run| run["status"] == "succeeded"), "{runs:?}");
        for (later, earlier) in runs.iter().tuple_windows() {
            let gap = (time(later, "scheduled_at") - time(earlier, "scheduled_at")).num_milliseconds();
            assert!(gap > 0 && gap % 2000 == 0, "{later} {earlier}");
            // A time has no run of its own only if an earlier run was still to start, or no engine was scheduling.
            let last_missed = time(later, "scheduled_at") - Duration::from_secs(2);
            let covers = |run: &serde_json::Value| {
                time(run, "scheduled_at") <= last_missed && time(run, "finished_at") > last_missed
            };
            if !runs.iter().any(covers) {
                engines[1].dice(&["job", "logs", later["id"].as_str().unwrap()]).says("catching up");
            }
        }
        assert_eq!(shop.target.table(&format!("{name}_t")), shop.source.table("t"));
    }
}
