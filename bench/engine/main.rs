//! Measures the metadata engine: `cargo bench --bench engine`. It takes about five minutes and 3 GB of disk.

#[allow(dead_code)]
#[path = "../../tests/suite/server/fake_firestore.rs"]
mod fake_firestore;
mod site;

use std::time::{Duration, Instant};

use chrono::{DateTime, TimeDelta, Timelike, Utc};
use dice_metadata_engine::records::{Batch, Db, JobRecord, RunRecord, Trigger};
use dice_proto::*;
use futures::TryStreamExt;
use serde_json::json;
use tokio::time::sleep;

use self::site::{Engine, Site};

const JOBS: usize = 30_000;
const RUNS: usize = 1_000_000;
const CALLS: usize = 1000;
const WINDOW: Duration = Duration::from_secs(30);

#[tokio::main]
async fn main() {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let site = Site::new();
    let store = site.path("metadata.db").display().to_string();
    applying(&site, &site.serve(&store).await);
    let run_ids = seed_runs(&store).await;

    let engine = site.serve(&store).await;
    calls(&engine, &run_ids).await;
    let before = engine.cpu_seconds();
    sleep(WINDOW).await;
    println!(
        "idle: {:.2}% of a core, {} MB",
        (engine.cpu_seconds() - before) / WINDOW.as_secs_f64() * 100.0,
        engine.resident_mb()
    );
    start_delay(&site, &engine).await;
    throughput(&site, &engine).await;
    drop(engine);
    firestore().await;
}

fn percentiles(what: &str, mut millis: Vec<f64>) {
    millis.sort_by(f64::total_cmp);
    let at = |percent: usize| millis[(millis.len() * percent).div_ceil(100) - 1];
    println!("{what}: p50 {:.1} ms, p99 {:.1} ms, of {}", at(50), at(99), millis.len());
}

fn applying(site: &Site, engine: &Engine) {
    let cron = format!("0 {} * * *", (Utc::now().hour() + 12) % 24);
    let write = |folder: &str, numbers: std::ops::Range<usize>, retries: u8| {
        for i in numbers {
            let more = json!({ "team": format!("team{}", i % 100), "labels": { "system": format!("s{}", i % 997) }, "retries": retries, "schedule": { "cron": cron } });
            site.write_job(folder, &format!("job{i:05}"), more);
        }
    };
    let timed = |what: &str, folder: &str| {
        let started = Instant::now();
        engine.dice(&["job", "apply", folder]);
        println!("apply {what}: {:.2} s", started.elapsed().as_secs_f64());
    };
    write("first", 0..3000, 1);
    timed("3,000 new jobs", "first");
    timed("3,000 unchanged jobs", "first");
    write("first", 0..3000, 2);
    timed("3,000 changed jobs", "first");
    write("rest", 3000..JOBS, 1);
    timed("27,000 more", "rest");
}

/// Stores runs of the last three weeks, one in fifty of them failed, and returns some of their ids.
async fn seed_runs(store: &str) -> Vec<String> {
    let db = Db::new(dice_metadata_engine::store::open(store).await.unwrap());
    let (jobs, mut ids) = (db.scan_all::<JobRecord>("by_name", "").await.unwrap(), Vec::new());
    let start = Utc::now() - TimeDelta::days(21);
    for first in (0..RUNS).step_by(20_000) {
        let mut batch = Batch::default();
        for i in first..first + 20_000 {
            let time = start + TimeDelta::milliseconds(1800 * i as i64);
            let mut run = RunRecord::new(&jobs[i % JOBS], Trigger::Schedule, &i.to_string(), time);
            run.status = if fastrand::u8(..50) == 0 { Status::Failed } else { Status::Succeeded };
            (run.started_at, run.finished_at, run.waiting, run.attempts) = (Some(time), Some(time), None, 1);
            run.log("info", "attempt 1 started, at revision 1");
            run.log("info", run.status.word());
            ids.extend((i % 97 == 0).then(|| run.id.clone()));
            batch.create(&run);
        }
        db.commit(batch).await.unwrap().unwrap();
    }
    ids
}

async fn time<T>(what: &str, call: impl AsyncFn() -> tonic::Result<T>) {
    let mut millis = Vec::new();
    for _ in 0..CALLS {
        let started = Instant::now();
        call().await.unwrap();
        millis.push(started.elapsed().as_secs_f64() * 1000.0);
    }
    percentiles(what, millis);
}

async fn calls(engine: &Engine, run_ids: &[String]) {
    let job = || format!("jobs/job{:05}", fastrand::usize(..JOBS));
    let jobs = async |filter: String| engine.jobs().list_jobs(ListJobsRequest { filter, ..Default::default() }).await;
    let runs = async |parent: String, filter: String| {
        engine.runs().list_runs(ListRunsRequest { parent, filter, ..Default::default() }).await
    };
    let team = || format!("team = team{}", fastrand::u8(..100));
    time("get a job", async || engine.jobs().get_job(GetJobRequest { name: job() }).await).await;
    time("list 100 jobs", async || jobs(String::new()).await).await;
    time("list a team's jobs", async || jobs(team()).await).await;
    time("list jobs by a rare label", async || jobs(format!("labels.system = s{}", fastrand::u16(..997))).await).await;
    let run = || format!("jobs/-/runs/{}", fastrand::choice(run_ids).unwrap());
    time("get a run", async || engine.runs().get_run(GetRunRequest { name: run() }).await).await;
    time("list a job's runs", async || runs(job(), String::new()).await).await;
    let before = || format!("schedule_time < {}", json!(Utc::now() - TimeDelta::minutes(fastrand::i64(0..30_000))));
    time("list 100 runs before a time", async || runs("jobs/-".into(), before()).await).await;
    time("list a team's failed runs", async || {
        runs("jobs/-".into(), format!("status = failed AND {} AND {}", team(), before())).await
    })
    .await;
    for command in
        [&["job", "list"][..], &["job", "list", "--filter", "labels.system = s5"], &["job", "runs", "job00007"]]
    {
        let started = Instant::now();
        engine.dice(command);
        println!("dice {}: {:.2} s", command.join(" "), started.elapsed().as_secs_f64());
    }
}

/// Applies jobs that are due every second, and lets them run while their source changes. Returns their runs.
async fn let_run(site: &Site, engine: &Engine, team: &str, count: usize) -> Vec<Run> {
    (0..count).for_each(|i| {
        site.write_job(team, &format!("{team}{i}"), json!({ "team": team, "schedule": { "every": "1s" } }))
    });
    engine.dice(&["job", "apply", team]);
    let started = Instant::now();
    while started.elapsed() < WINDOW {
        site.change_source();
        sleep(Duration::from_millis(250)).await;
    }
    let (mut runs, mut request) = (
        Vec::new(),
        ListRunsRequest {
            parent: "jobs/-".into(),
            filter: format!("team = {team}"),
            page_size: 1000,
            ..Default::default()
        },
    );
    loop {
        let page = engine.runs().list_runs(request.clone()).await.unwrap().into_inner();
        runs.extend(page.runs.into_iter().filter(|run| run.status().has_ended()));
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    for i in 0..count {
        engine
            .jobs()
            .pause_job(PauseJobRequest { name: format!("jobs/{team}{i}"), ..Default::default() })
            .await
            .unwrap();
    }
    assert!(runs.iter().all(|run| run.status() == Status::Succeeded));
    runs
}

async fn start_delay(site: &Site, engine: &Engine) {
    let mut millis = Vec::new();
    for run in let_run(site, engine, "prompt", 4).await {
        let entries = engine.runs().read_logs(ReadLogsRequest { name: run.name, follow: false }).await.unwrap();
        let entries: Vec<LogEntry> = entries.into_inner().try_collect().await.unwrap();
        let reading = entries.iter().find(|entry| entry.message.contains("reading")).unwrap();
        let [due, began] = [run.schedule_time, reading.time].map(|time| DateTime::<Utc>::from(time.unwrap()));
        millis.push((began - due).as_seconds_f64() * 1000.0);
    }
    percentiles("from due until the worker reads", millis);
}

async fn throughput(site: &Site, engine: &Engine) {
    let before = engine.cpu_seconds();
    let runs = let_run(site, engine, "busy", 100).await;
    let changed =
        runs.iter().filter_map(|run| run.totals).filter(|totals| totals.inserted + totals.updated > 0).count();
    let cpu = (engine.cpu_seconds() - before) * 1000.0 / runs.len() as f64;
    let rate = runs.len() as f64 / WINDOW.as_secs_f64();
    println!("{rate:.1} runs a second; {changed} of {} had changes; {cpu:.1} ms of the engine's CPU each", runs.len());
}

async fn firestore() {
    let (site, fake) = (Site::new(), fake_firestore::FakeFirestore::start());
    let engine = site.serve(&fake.url).await;
    let billed = || {
        let mut state = fake.state.lock().unwrap();
        [std::mem::take(&mut state.reads), std::mem::take(&mut state.writes)].map(|count| count as f64)
    };
    (0..100).for_each(|i| site.write_job("idle", &format!("idle{i}"), json!({ "schedule": { "every": "1d" } })));
    engine.dice(&["job", "apply", "idle"]);
    billed();
    sleep(WINDOW).await;
    let idle = billed();
    let [reads, writes] = idle.map(|count| count * 3600.0 / WINDOW.as_secs_f64());
    println!("Firestore, an idle hour: {reads:.0} reads, {writes:.0} writes");

    site.write_job("one", "one", json!({ "schedule": { "every": "2s" } }));
    engine.dice(&["job", "apply", "one"]);
    billed();
    sleep(WINDOW).await;
    let busy = billed();
    let runs = engine
        .runs()
        .list_runs(ListRunsRequest { parent: "jobs/one".into(), ..Default::default() })
        .await
        .unwrap()
        .into_inner()
        .runs;
    let [reads, writes] = [0, 1].map(|i| (busy[i] - idle[i]) / runs.len() as f64);
    println!("Firestore, a short run: {reads:.1} reads, {writes:.1} writes");
}
