//! Changes of a source's columns.

use serde_json::json;

use super::mirror;
use crate::support::{Database, Folder, Place, Postgres};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, s varchar(2), f real, d numeric(4,1), l int[], gone text);
                     INSERT INTO t VALUES (1, 'ab', 0.1, 1.5, '{1,NULL}', 'x'), (2, NULL, NULL, 'NaN', NULL, NULL)";

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn columns_are_added_widened_and_dropped_in_place() {
    let (source, target, mut project) = mirror::<Postgres>(TABLE);
    let (folder, late) = (Folder::new(), Postgres::new());
    project.job["targets"] = json!([target.config(), folder.config()]);
    project.job["defaults"] = json!({ "out_of_range": "null" });
    project.sync();
    for (change, counts) in [
        ("ADD empty int", [0, 0, 0]),
        ("ADD filled int DEFAULT 5", [0, 2, 0]),
        ("ALTER s TYPE varchar(9); INSERT INTO t (id, s) VALUES (3, 'abcdefg')", [1, 0, 0]),
        ("ALTER id TYPE bigint, ALTER f TYPE float8, ALTER d TYPE numeric(30,4), ALTER l TYPE bigint[]", [0, 0, 0]),
        ("ALTER filled TYPE text", [0, 3, 0]),
    ] {
        source.sql(&format!("ALTER TABLE t {change}"));
        project.plan().exits(0).says("evolution");
        let run = project.sync();
        assert_eq!((run.counts(), run.actions()), (counts, vec!["merge"; 2]), "{change}");
        assert_eq!(target.table("t"), source.table("t"), "{change}");
    }
    assert!(folder.table("t").iter().all(|row| row.split('|').count() == 8 && row.ends_with("|~|5")));

    source.sql("ALTER TABLE t DROP gone");
    assert_eq!(project.sync().says("column gone was dropped, and stays as NULL").counts(), [0, 1, 0]);
    assert!(project.sync().report["tables"][0]["evolution"].is_null());
    project.job["targets"] = json!([late.config()]);
    project.sync();
    let expected = source.query("SELECT id, s, f, d, l, NULL, empty, filled FROM t");
    assert_eq!([target.table("t"), late.table("t")], [expected.clone(), expected]);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_change_that_could_lose_something_stops_that_table_only() {
    for (change, why) in [
        ("ALTER s TYPE varchar(1) USING left(s, 1)", "column s went from character varying(2) to character varying(1)"),
        ("ALTER gone TYPE varchar(5)", "column gone went from text to character varying(5)"),
        ("ALTER d TYPE numeric(4,0)", "column d went from numeric(4,1) to numeric(4,0)"),
        ("ALTER gone TYPE inet USING NULL", "column gone went from text to inet"),
        ("DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, d)", "the key went from (id) to (id, d)"),
    ] {
        let (source, target, project) = mirror::<Postgres>(TABLE);
        project.sync();
        let before = target.table("t");
        source.sql(&format!("ALTER TABLE t {change}; CREATE TABLE joins AS SELECT 1 AS id"));
        project.run(&[]).exits(1).says(why).says("--full");
        assert_eq!((target.table("t"), target.table("joins")), (before, vec!["1".to_owned()]));
        project.run(&["--full", "--table", "t"]).exits(0);
        assert_eq!(target.table("t"), source.table("t"));
    }
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn the_job_can_refuse_or_ignore_new_columns() {
    let (source, target, mut project) = mirror::<Postgres>(TABLE);
    project.sync();
    source.sql("ALTER TABLE t ADD secret text DEFAULT 'canary'; UPDATE t SET s = 'z'");
    project.job["defaults"] = json!({ "on_schema_change": "fail" });
    project.run(&[]).exits(1).says("column secret was added");
    project.job["defaults"] = json!({ "on_schema_change": "ignore_new_columns" });
    assert_eq!(project.sync().counts(), [0, 2, 0]);
    project.job["defaults"]["where"] = json!("true");
    project.sync();
    assert_eq!(target.table("t"), source.query("SELECT id, s, f, d, l, gone FROM t"));
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn history_outlives_a_narrowing_and_a_dropped_column() {
    let (source, target, mut project) = mirror::<Postgres>(TABLE);
    project.job["targets"][0]["write"] = json!("history");
    project.sync();
    source.sql("ALTER TABLE t ALTER s TYPE varchar(1) USING left(s, 1), ALTER f TYPE bool USING f > 0, DROP gone");
    project.run(&["--full"]).exits(0);
    assert_eq!(target.query("SELECT s, f, gone, _dice_current FROM t WHERE id = 1"), ["ab|0.1|x|f", "a|true|~|t"]);
}
