use serde_json::json;

use super::{LARGE, mirror};
use crate::support::{Database, Folder, Outcome, Place, Postgres, Sqlite, eventually};

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn splits_share_one_snapshot_while_rows_move() {
    let (source, target, mut project) = mirror::<Postgres>(LARGE);
    project.job["defaults"] = json!({ "diff_in_source": "never" });
    assert_eq!(project.plan().report["tables"][0]["splits"], 2);
    // A row that moved between splits with snapshots of their own would be seen twice or never.
    for round in 0..2 {
        let mut run = project.start();
        for a in (round * 10_000..).take_while(|_| run.try_wait().unwrap().is_none()) {
            source.sql(&format!("UPDATE t SET v = repeat(md5(v), 60) WHERE a = {} AND b = 1", a % 20_000));
        }
        assert_eq!(Outcome::of(run).exits(0).report["tables"][0]["rows_read"], 60_000);
    }
    project.sync();
    assert!(target.table("t") == source.table("t"));
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn one_connection_and_the_least_memory_are_enough() {
    let (source, target, mut project) = mirror::<Postgres>(&format!("{LARGE} CREATE TABLE u AS TABLE t; ANALYZE u"));
    project.job["source"]["max_connections"] = json!(1);
    project.job["targets"][0]["max_connections"] = json!(1);
    project.run(&["--memory", "128MB"]).exits(0);
    source.sql("UPDATE t SET v = 'new' WHERE b = 0");
    assert_eq!(project.run(&["--memory", "128MB"]).exits(0).counts(), [0, 20_000, 0]);
    assert!(target.table("t") == source.table("t") && target.table("u") == source.table("u"));
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_truncate_and_refill_is_never_read_as_empty() {
    let (source, target, mut project) =
        mirror::<Folder>("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    project.job["defaults"] = json!({ "max_deletes": "100%" });
    project.sync();
    source.sql("BEGIN; TRUNCATE t; INSERT INTO t VALUES (1), (2)");
    let run = project.start();
    eventually("the read waits for the lock", || source.dice_sessions("wait_event_type = 'Lock'") == 1);
    source.sql("COMMIT");
    assert_eq!(Outcome::of(run).exits(0).counts(), [1, 0, 0]);
    assert_eq!(target.table("t"), ["1", "2"]);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_partitioned_table_counts_as_one_and_schemas_keep_apart() {
    let (source, target, mut project) = mirror::<Postgres>(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (9);
         CREATE TABLE high PARTITION OF t DEFAULT; INSERT INTO t VALUES (1), (10);
         CREATE SCHEMA sales; CREATE TABLE sales.t (id int PRIMARY KEY); CREATE TABLE sales.heir () INHERITS (sales.t);
         INSERT INTO sales.t VALUES (5); INSERT INTO sales.heir VALUES (5)",
    );
    assert_eq!(project.sync().table_names(), ["t"]);
    project.job["source"]["tables"] = json!(["*", "sales.*"]);
    project.run(&[]).exits(1).says("would both be called t");
    project.job["targets"][0]["table_name"] = json!("erp_{schema}_{table}");
    project.job["targets"][0]["schema"] = json!("New Schema");
    assert_eq!(project.sync().table_names(), ["sales.heir", "sales.t", "t"]);
    assert_eq!(target.query("TABLE \"New Schema\".erp_public_t"), source.table("t"));
    assert_eq!(target.query("TABLE \"New Schema\".erp_sales_t"), ["5", "5"]);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn columns_that_a_target_cannot_tell_apart_are_refused() {
    let (_source, _target, project) = mirror::<Sqlite>("CREATE TABLE t (\"Id\" int, id int)");
    project.run(&[]).exits(1).says("cannot tell apart the columns \"Id\" and \"id\"");
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_reload_keeps_grants_indexes_views_and_referring_rows() {
    let (source, target, project) =
        mirror::<Postgres>("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1,'a'), (2,'b')");
    project.sync();
    target.sql("GRANT SELECT ON t TO PUBLIC; CREATE INDEX by_v ON t (v); CREATE VIEW w AS SELECT v FROM t");
    project.run(&["--full"]).exits(0);
    target.sql("CREATE TABLE notes (id int REFERENCES t ON DELETE CASCADE); INSERT INTO notes VALUES (1)");
    source.sql("UPDATE t SET v = 'c'; UPDATE t SET id = 3 WHERE id = 2");
    project.run(&["--full"]).exits(0);
    assert_eq!(
        (target.table("t"), target.table("w"), target.table("notes")),
        (source.table("t"), vec!["c".into(); 2], vec!["1".into()])
    );
    assert_eq!(target.query("SELECT has_table_privilege('public', 't', 'SELECT'), to_regclass('by_v')"), ["t|by_v"]);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_merge_that_finds_other_rows_than_expected_reloads() {
    let (source, target, project) =
        mirror::<Postgres>("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1,'a'), (2,'b')");
    project.sync();
    for (tampering, change) in [
        ("DELETE FROM t WHERE id = 1", "UPDATE t SET v = 'c' WHERE id = 1"),
        ("INSERT INTO t VALUES (3, 'theirs')", "INSERT INTO t VALUES (3, 'ours')"),
        ("ALTER TABLE t DROP v", "SELECT"),
    ] {
        target.sql(tampering);
        source.sql(change);
        assert_eq!(project.sync().actions(), ["reload"]);
        assert_eq!(target.table("t"), source.table("t"));
    }
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_keyless_table_never_cascades_into_others() {
    let (source, target, mut project) =
        mirror::<Postgres>("CREATE TABLE t (code int, v text); INSERT INTO t VALUES (1, 'a')");
    project.sync();
    target.sql("ALTER TABLE t ADD UNIQUE (code); CREATE TABLE mine (code int REFERENCES t (code) ON DELETE CASCADE); INSERT INTO mine VALUES (1)");
    source.sql("UPDATE t SET v = 'b'");
    for flags in [&[][..], &["--full"]] {
        project.run(flags).exits(1).says("foreign keys point at this table");
    }
    project.job["defaults"] = json!({ "key": ["code"] });
    project.sync();
    assert_eq!((target.table("t"), target.table("mine")), (source.table("t"), vec!["1".into()]));
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn tables_with_long_similar_names_all_load() {
    let script: String = (0..8).map(|i| format!("CREATE TABLE {}{i} (id int PRIMARY KEY);", "n".repeat(62))).collect();
    let (_source, _target, project) = mirror::<Postgres>(&script);
    assert_eq!(project.sync().table_names().len(), 8);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_view_that_blocks_a_wider_type_is_named() {
    let (source, target, project) = mirror::<Postgres>("CREATE TABLE t (s varchar(2))");
    project.sync();
    target.sql("CREATE VIEW mine AS TABLE t");
    source.sql("ALTER TABLE t ALTER s TYPE varchar(9)");
    project.run(&[]).exits(1).says("view mine").says("drop that object");
}
