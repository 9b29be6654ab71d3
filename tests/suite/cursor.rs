//! Cursor mode.

use serde_json::{Value, json};

use crate::support::{Database, Place, Postgres, Project, Sqlite};

fn follow<S: Database>(script: &str, settings: Value) -> (S, Sqlite, Project) {
    let (source, target) = (S::new(), Sqlite::new());
    source.sql(script);
    let mut project = Project::new(source.config(), &[target.config()]);
    project.job["defaults"] = json!({ "changes": "cursor", "cursor": "at" });
    project.job["defaults"].as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    project.sync();
    (source, target, project)
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_late_commit_is_caught_by_default() {
    for (kind, [early, late]) in [
        ("int", ["10", "11"]),
        ("timestamptz", ["now() - interval '10 minutes'", "now()"]),
        ("date", ["'2020-01-01'", "'2020-01-02'"]),
    ] {
        let (source, target, project) =
            follow::<Postgres>(&format!("CREATE TABLE t (id int PRIMARY KEY, at {kind})"), json!({}));
        let slow = Postgres::connect(&source.name);
        slow.sql(&format!("BEGIN; INSERT INTO t VALUES (1, {early})"));
        source.sql(&format!("INSERT INTO t VALUES (2, {late})"));
        project.sync();
        slow.sql("COMMIT");
        assert_eq!(project.sync().says("the rows with at from").counts(), [1, 0, 0], "{kind}");
        assert_eq!(target.query("SELECT id FROM t"), ["1", "2"]);
    }
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn no_zone_shifts_a_watermark_and_no_digit_is_lost() {
    for (kind, zone) in
        [("timestamp", "Asia/Kolkata"), ("timestamp", "America/Los_Angeles"), ("timestamptz", "America/Los_Angeles")]
    {
        let script = format!(
            "CREATE TABLE t (id int PRIMARY KEY, at {kind}); INSERT INTO t VALUES (1, '2020-01-01 07:00'), (2, '2020-01-01 08:00:00.000001')"
        );
        let (source, _target, project) = follow::<Postgres>(&script, json!({ "lookback": "0s" }));
        source.sql(&format!(
            "ALTER DATABASE {} SET timezone = '{zone}'; INSERT INTO t VALUES (3, '2020-01-01 08:00:00.000002')",
            source.name
        ));
        let run = || {
            crate::support::Outcome::from(
                project.command(&["run", "job.json", "--json"]).env("TZ", zone).output().unwrap(),
            )
            .exits(0)
        };
        let [first, second] = [run(), run()].map(|run| (run.counts(), run.report["tables"][0]["rows_read"].clone()));
        assert_eq!([first, second], [([1, 0, 0], json!(2)), ([0; 3], json!(1))], "{kind} in {zone}");
    }
}

const DAYS: &str = "CREATE TABLE t (id integer PRIMARY KEY, at DATETIME, v text);
    INSERT INTO t VALUES (1, '2020-01-01 00:00:00', 'a'), (2, '2020-01-02 00:00:00', 'a'), (3, '2020-01-03 00:00:00', 'a'), (4, '2020-01-04 00:00:00', 'a')";

#[test]
fn a_row_from_the_future_hides_no_later_one() {
    let (source, _target, project) = follow::<Sqlite>(&format!("{DAYS}, (5, '9999-12-31 00:00:00', 'a')"), json!({}));
    project.sync();
    source.sql("INSERT INTO t VALUES (6, '2020-02-01 00:00:00', 'a')");
    assert_eq!(project.sync().counts(), [1, 0, 0]);
}

#[test]
fn a_range_is_backfilled_and_reconciling_finds_the_rest() {
    let (source, target, mut project) = follow::<Sqlite>(DAYS, json!({}));
    source.sql("UPDATE t SET v = 'b' WHERE id < 4; DELETE FROM t WHERE id = 3");
    assert_eq!(project.sync().counts(), [0; 3]);
    assert_eq!(project.run(&["--backfill", "2020-01-02..2020-01-03"]).exits(0).counts(), [0, 1, 0]);
    project.run(&["--backfill", "soon.."]).exits(1).says("is not a value of at");
    assert_eq!(project.sync().report["tables"][0]["rows_read"], 1, "the watermark stayed");

    project.job["defaults"]["reconcile_every"] = json!("2s");
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(project.sync().says("reconcile_every").counts(), [0, 1, 1]);
    assert_eq!(target.table("t"), source.table("t"));
}

#[test]
fn a_new_column_is_filled_below_the_watermark_too() {
    let (source, target, project) = follow::<Sqlite>(DAYS, json!({}));
    source.sql("ALTER TABLE t ADD c integer DEFAULT 5");
    assert_eq!(project.sync().counts(), [0, 4, 0]);
    assert_eq!(target.table("t"), source.table("t"));
    source.sql("ALTER TABLE t DROP at");
    project.run(&[]).exits(1).says("the cursor at is gone");
}

#[test]
fn a_keyless_table_gains_each_copy_once() {
    let (source, target, project) =
        follow::<Sqlite>("CREATE TABLE t (at integer); INSERT INTO t VALUES (1), (2), (2)", json!({ "lookback": 0 }));
    source.sql("INSERT INTO t VALUES (2), (3)");
    assert_eq!([project.sync().counts(), project.sync().counts()], [[2, 0, 0], [0; 3]]);
    assert_eq!(target.table("t"), source.table("t"));
}

#[test]
fn a_cursor_that_cannot_work_is_refused() {
    let (_source, _target, mut project) = follow::<Sqlite>(DAYS, json!({}));
    for (settings, status, why) in [
        (json!({ "cursor": "v" }), 1, "must be a timestamp"),
        (json!({ "cursor": "att" }), 1, r#"did you mean \"at\""#),
        (json!({ "cursor": "id", "lookback": "1h" }), 1, "a number of its values"),
        (json!({ "cursor": "at", "lookback": 5 }), 1, "a duration"),
        (json!({}), 2, "needs `cursor`"),
    ] {
        project.job["defaults"] = settings;
        project.job["defaults"]["changes"] = json!("cursor");
        project.run(&[]).exits(status).says(why);
    }
    project.job["defaults"] = json!({});
    project.run(&["--backfill", "1..2"]).exits(2).says("this run has none");
}

#[test]
fn rows_that_come_and_go_under_one_cursor_value_end_as_they_are() {
    let (source, target, project) = follow::<Sqlite>(DAYS, json!({}));
    let insert = |id| format!("INSERT INTO t VALUES ({id}, '2020-01-04 00:00:00', 'a')");
    let (five, six) = (insert(5), insert(6));
    source.sql(&format!(
        "BEGIN; {five}; UPDATE t SET v = 'b' WHERE id = 5; DELETE FROM t WHERE id = 5;
         {six}; DELETE FROM t WHERE id = 6; {six}; COMMIT"
    ));
    assert_eq!(project.sync().counts(), [1, 0, 0]);
    assert_eq!(target.query("SELECT id FROM t WHERE id > 4"), ["6"]);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_cursor_that_moves_during_the_read_hides_no_row() {
    let (source, target, mut project) = follow::<Postgres>(
        "CREATE TABLE t (id int PRIMARY KEY, at int); INSERT INTO t VALUES (0, 0);
         CREATE VIEW slow AS SELECT * FROM t WHERE id <> 2 OR pg_advisory_xact_lock_shared(1)::text = ''",
        json!({ "key": ["id"], "lookback": 0 }),
    );
    project.job["source"]["tables"] = json!(["slow"]);
    project.job["source"]["exclude"] = json!(["t"]);
    project.sync();
    source.sql("INSERT INTO t VALUES (1, 1), (2, 2), (3, 3); SELECT pg_advisory_lock(1)");
    let run = project.command(&["run", "job.json"]).spawn().unwrap();
    let waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'";
    crate::support::eventually("the read is past row 1", || !source.query(waiting).is_empty());
    source.sql("UPDATE t SET at = 9 WHERE id = 1");
    source.sql("SELECT pg_advisory_unlock(1)");
    assert!(run.wait_with_output().unwrap().status.success());
    assert_eq!(target.table("slow"), ["0|0", "1|1", "2|2", "3|3"]);
    assert_eq!(project.sync().counts(), [0, 1, 0]);
}
