use std::process::{Child, Command};
use std::time::Instant;

use serde_json::json;

use super::{LARGE, mirror};
use crate::support::{Database, Folder, Outcome, Place, Postgres, Proxy, eventually};

/// A keyless table too, in which a change applied twice would show.
const TWO_TABLES: &str = "
    CREATE TABLE t AS SELECT i AS id, md5(i::text) AS v FROM generate_series(1, 3000) i; ALTER TABLE t ADD PRIMARY KEY (id);
    CREATE TABLE bag AS SELECT i % 50 AS n FROM generate_series(1, 3000) i;";

fn change(source: &Postgres, round: u32) {
    source.sql(&format!(
        "UPDATE t SET v = md5(v) WHERE id % 7 = {round} % 7; DELETE FROM t WHERE id % 97 = {round};
         INSERT INTO t VALUES (10000 + {round}, 'new'); DELETE FROM bag WHERE n = {round}; INSERT INTO bag VALUES (49), (49)"
    ));
}

fn signal(child: &Child, name: &str) {
    assert!(Command::new("kill").args([name, &child.id().to_string()]).status().unwrap().success());
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn kills_and_overlapping_runs_never_lose_or_double_a_row() {
    let (source, target, mut project) = mirror::<Postgres>(TWO_TABLES);
    let folder = Folder::new();
    project.job["targets"] = json!([target.config(), folder.config()]);
    let (mut random, started) = (fastrand::Rng::with_seed(3), Instant::now());
    project.sync();
    let duration = started.elapsed();
    for round in 0..24 {
        change(&source, round);
        if round % 6 == 5 {
            project.lose_layer();
        }
        let mut first = project.start();
        std::thread::sleep(duration.mul_f64(random.f64()));
        if round % 2 == 1 {
            first.kill().unwrap();
        }
        change(&source, round + 24);
        // Either may claim the layer last, and that one must succeed.
        let (second, first) = (project.run(&[]), Outcome::of(first));
        assert!(second.status == Some(0) || first.status == Some(0), "{}\n{}", first.text, second.text);
        for table in ["t", "bag"] {
            assert!(target.table(table) == source.table(table), "round {round}: {table} in Postgres");
            assert!(folder.table(table) == source.table(table), "round {round}: {table} in Parquet");
        }
    }
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_stalled_run_blocks_nobody_and_cannot_deliver() {
    let (source, target, project) = mirror::<Postgres>(TWO_TABLES);
    project.sync();
    change(&source, 1);
    target.sql("BEGIN; LOCK t IN SHARE MODE");
    let stalled = project.start();
    eventually("the merge waits", || target.dice_sessions("wait_event_type = 'Lock'") == 1);
    signal(&stalled, "-STOP");
    target.sql("COMMIT");
    change(&source, 2);
    let newer = project.run(&[]);
    signal(&stalled, "-CONT");
    newer.exits(0);
    Outcome::of(stalled).exits(1).says("a newer run of this job has started");
    assert!(target.table("t") == source.table("t"));
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_connection_cut_anywhere_loses_nothing() {
    let (source, target, mut project) = mirror::<Postgres>(TWO_TABLES);
    let proxy = Proxy::start();
    project.job["defaults"] = json!({ "max_deletes": "100%" });
    project.sync();
    for (side, database, first_round) in [("/source", &source, 0), ("/targets/0", &target, 20)] {
        *project.job.pointer_mut(side).unwrap() = database.config_as("postgres", proxy.port);
        change(&source, first_round);
        proxy.allow(i64::MAX);
        project.sync();
        let whole = i64::MAX - proxy.allow(i64::MAX);
        for tenth in 0..9 {
            let before = target.table("t");
            change(&source, first_round + 1 + tenth);
            proxy.allow(whole * i64::from(tenth) / 10);
            project.run(&[]).exits(1).says("\"kind\": \"transient\"");
            assert!([before, source.table("t")].contains(&target.table("t")), "{side} cut at {tenth}/10");
            proxy.allow(i64::MAX);
            project.sync();
            assert!(target.table("t") == source.table("t") && target.table("bag") == source.table("bag"));
        }
        *project.job.pointer_mut(side).unwrap() = database.config();
    }
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn an_early_load_is_not_published_unless_the_layer_commits() {
    let (source, target, mut project) = mirror::<Postgres>(LARGE);
    project.job["defaults"] = json!({ "key": ["a"] });
    project.run(&[]).exits(1).says("belongs to more than one row");
    let proxy = Proxy::start();
    proxy.allow(4_000_000);
    project.job["defaults"] = json!({ "key": [] });
    project.job["source"] = source.config_as("postgres", proxy.port);
    project.run(&[]).exits(1);
    assert_eq!(target.query("SELECT to_regclass('t')"), ["~"]);
    let abandoned = crate::support::parquet_files(&project.path("home"));
    project.job["source"] = source.config();
    project.job["defaults"] = json!({});
    project.sync();
    assert!(abandoned.iter().all(|file| !file.exists()));
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn ctrl_c_stops_the_run_and_its_query() {
    let (source, _target, mut project) = mirror::<Folder>("");
    project.job["source"]["query"] = json!("SELECT pg_sleep(600)::text AS v");
    project.job["source"]["table"] = json!("slow");
    let run = project.start();
    eventually("the query runs", || source.dice_sessions("wait_event = 'PgSleep'") == 1);
    signal(&run, "-INT");
    assert_eq!(Outcome::of(run).exits(1).report["status"], "cancelled");
    eventually("the query is cancelled", || source.dice_sessions("true") == 0);
}
