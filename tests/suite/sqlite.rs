//! What only SQLite does: its columns may hold anything.

use serde_json::json;

use crate::support::{Database, Place, Project, Sqlite};

fn mirror(script: &str) -> (Sqlite, Sqlite, Project) {
    let (source, target) = (Sqlite::new(), Sqlite::new());
    source.sql(script);
    let project = Project::new(source.config(), &[target.config()]);
    (source, target, project)
}

fn types(project: &Project) -> String {
    let plan = project.plan().exits(0).report;
    let types: Vec<_> =
        plan["tables"][0]["columns"].as_array().unwrap().iter().map(|c| c["type"].as_str().unwrap()).collect();
    types.join(" ")
}

#[test]
fn values_arrive_as_they_are_stored() {
    let (source, target, project) = mirror(
        "CREATE TABLE t (i BIGINT, r REAL, d DECIMAL(10,2), n NUMERIC, b BOOLEAN, x BLOB, s VARCHAR(2), day DATE,
                         at DATETIME, iso DATETIME, epoch TIMESTAMP, odd DATE, loose);
         INSERT INTO t VALUES (-9223372036854775808, 0.1 + 0.2, 12.5, 1e45, 1, x'00ff', 'a' || char(0) || 'bc', '0001-01-01',
                               '9999-12-31 23:59:59.999999', '2030-01-01T10:00Z', 1700000000, '2030-02-30', 7),
                              (NULL, 9e999, 3, 7, 0, x'', '', NULL, '2030-01-01 10:00:00', NULL, NULL, NULL, NULL);
         INSERT INTO t SELECT * FROM t",
    );
    assert_eq!(
        types(&project),
        "int64 float64 decimal(10,2) numeric bool bytes text date timestamp text int64 text int64"
    );
    project.sync();
    source.sql("DELETE FROM t WHERE rowid IN (1, 2)");
    assert_eq!(project.sync().actions(), ["merge"]);
    assert_eq!(target.table("t"), source.table("t"));
}

#[test]
fn a_value_against_its_declared_type_is_refused_by_name() {
    let (_source, target, mut project) =
        mirror("CREATE TABLE t (id integer PRIMARY KEY, n integer); INSERT INTO t VALUES (1, 4), (2, 4.6), (3, 'n/a')");
    project.run(&[]).exits(1).says("key (id=2): column n: \"4.6\" does not fit the type int64").says("\"types\"");
    project.job["defaults"] = json!({ "types": { "n": "text" } });
    project.sync();
    assert_eq!(target.table("t"), ["1|4", "2|4.6", "3|n/a"]);
}

#[test]
fn an_undeclared_column_widens_to_text() {
    let (source, target, project) = mirror("CREATE TABLE t (v); INSERT INTO t VALUES (4)");
    project.sync();
    source.sql("INSERT INTO t VALUES ('0042')");
    project.sync();
    assert_eq!(target.table("t"), ["0042", "4"]);
    assert_eq!(project.sync().actions(), ["none"]);
}

#[test]
fn a_reload_keeps_indexes_and_views() {
    let (source, target, project) =
        mirror("CREATE TABLE t (id integer PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a')");
    project.sync();
    target.sql("CREATE INDEX by_v ON t (v); CREATE VIEW w AS SELECT v FROM t");
    source.sql("ALTER TABLE t ADD COLUMN c text");
    assert_eq!(project.run(&["--full"]).exits(0).actions(), ["reload"]);
    assert_eq!(target.query("SELECT v FROM w UNION SELECT name FROM sqlite_schema WHERE name = 'by_v'"), ["a", "by_v"]);
}

#[test]
fn a_job_never_reads_its_output_or_writes_its_input() {
    let (source, _, mut project) = mirror("CREATE TABLE t (id integer PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
    project.job["targets"][0] = source.config();
    project.job["targets"][0]["adopt"] = json!(true);
    project.job["defaults"] = json!({ "where": "id = 1" });
    project.run(&[]).exits(1).says("is a table that this job reads");
    assert_eq!(source.table("t"), ["1", "2"]);
    project.job["targets"][0]["table_name"] = json!("copy_{table}");
    project.sync();
    assert_eq!(project.sync().table_names(), ["t"]);
}

#[test]
fn an_oversized_row_is_refused() {
    let (_source, _, project) =
        mirror("CREATE TABLE t (id integer PRIMARY KEY, v blob); INSERT INTO t VALUES (5, zeroblob(33000000))");
    project.run(&[]).exits(1).says("key (id=5): the row's").says("limit of 32000000");
    project.run(&["--memory", "1GB"]).exits(0);
}

#[test]
fn a_later_spelling_of_a_time_is_kept() {
    let (source, target, project) =
        mirror("CREATE TABLE t (at DATETIME); INSERT INTO t VALUES ('2020-01-01 00:00:00')");
    project.sync();
    source.sql("UPDATE t SET at = '2020-01-01'");
    project.sync();
    assert_eq!(target.table("t"), ["2020-01-01"]);
}

#[test]
fn a_glob_takes_a_virtual_table_without_its_shadows() {
    let (_source, _target, project) =
        mirror("CREATE VIRTUAL TABLE notes USING fts5(body); INSERT INTO notes VALUES ('a')");
    assert_eq!(project.sync().table_names(), ["notes"]);
}

#[test]
fn a_query_cannot_adopt_the_table_that_it_reads() {
    let (source, _, mut project) = mirror("CREATE TABLE t (id integer); INSERT INTO t VALUES (1), (2)");
    project.job["targets"][0] = source.config();
    project.job["targets"][0]["adopt"] = json!(true);
    project.job["source"]["query"] = json!("SELECT * FROM t WHERE id = 1");
    project.job["source"]["table"] = json!("t");
    project.run(&[]).exits(1).says("the job may be reading it");
    assert_eq!(source.table("t"), ["1", "2"]);
}

#[test]
fn rows_missing_from_a_small_target_are_noticed() {
    let (source, target, project) = mirror("CREATE TABLE t (id integer); INSERT INTO t VALUES (1), (2)");
    project.sync();
    target.sql("DELETE FROM t WHERE id = 1");
    assert_eq!(project.sync().actions(), ["reload"]);
    assert_eq!(target.table("t"), source.table("t"));
}

#[test]
fn keys_that_a_collation_calls_equal_stay_apart() {
    let (source, target, project) =
        mirror("CREATE TABLE t (k text COLLATE NOCASE PRIMARY KEY); INSERT INTO t VALUES ('a'), ('B'), ('c')");
    project.sync();
    source.sql("UPDATE t SET k = 'A' WHERE k = 'a'");
    assert_eq!(project.sync().counts(), [1, 0, 1]);
    assert_eq!(target.table("t"), ["A", "B", "c"]);

    let (_source, target, mut project) =
        mirror("CREATE TABLE t (k text PRIMARY KEY); INSERT INTO t VALUES ('q'), ('Q')");
    target.sql("CREATE TABLE t (k text COLLATE NOCASE PRIMARY KEY)");
    project.job["targets"][0]["adopt"] = json!(true);
    project.sync();
    assert_eq!(target.table("t"), ["Q", "q"]);
}
