use serde_json::json;

use crate::support::{Database, Folder, Place, Project, Sqlite};

suite! {
    [
        finds_inserts_updates_and_deletes,
        keeps_similar_keys_apart,
        counts_the_duplicates_of_a_keyless_table,
        refuses_repeated_and_null_keys_by_name,
        selects_tables_by_name_and_glob,
        shapes_rows_by_its_settings,
        reads_a_query,
        runs_nothing_but_one_select,
        holds_mass_deletes_until_they_are_approved,
        holds_a_job_that_points_elsewhere,
        follows_safe_schema_changes_and_stops_at_others,
        a_cursor_misses_neither_ties_nor_nulls,
        a_new_table_joins_and_a_vanished_one_is_reported,
        misspelt_settings_let_nothing_through,
        an_excluded_column_stays_out,
        delivers_pending_commits_while_it_is_down,
    ]
    sqlite: crate::support::Sqlite,
    #[ignore = "needs Postgres: use tests/run"]
    postgres: crate::support::Postgres,
    #[ignore = "needs BigQuery: use tests/run"]
    bigquery: crate::bigquery::BigQuery,
    #[ignore = "needs BigQuery: use tests/run"]
    bigquery_export: crate::bigquery::BigQuery<true>,
}

fn mirror<S: Database>(script: &str) -> (S, Folder, Project) {
    let (source, target) = (S::new(), Folder::new());
    source.sql(script);
    let project = Project::new(source.config(), &[target.config()]);
    (source, target, project)
}

const THREE_ROWS: &str =
    "CREATE TABLE t (id integer PRIMARY KEY, v text); INSERT INTO t VALUES (1,'a'), (2,'b'), (7,'c');";

fn finds_inserts_updates_and_deletes<S: Database>() {
    let (source, target, project) = mirror::<S>(THREE_ROWS);
    assert_eq!(project.sync().counts(), [3, 0, 0]);
    assert_eq!(project.sync().counts(), [0, 0, 0]);
    source
        .sql("UPDATE t SET v = NULL WHERE id = 1; UPDATE t SET v = 'b' WHERE id = 2; UPDATE t SET id = 8 WHERE id = 7");
    assert_eq!(project.sync().counts(), [1, 1, 1]);
    assert_eq!(target.table("t"), ["1|~", "2|b", "8|c"]);
    source.sql("UPDATE t SET v = '' WHERE id = 1");
    assert_eq!(project.sync().counts(), [0, 1, 0]);
}

fn keeps_similar_keys_apart<S: Database>() {
    let (source, target, mut project) = mirror::<S>(
        "CREATE TABLE t (a text, b text, x text, y text);
         INSERT INTO t VALUES ('x','yz','1','2'), ('xy','z','1','2'), ('yz','x','1','2'), ('q','','1','2'), ('Q','','1','2')",
    );
    project.job["defaults"] = json!({ "key": ["a", "b"] });
    assert_eq!(project.sync().counts(), [5, 0, 0]);
    project.job["defaults"] = json!({ "key": ["b", "a"] });
    source.sql("UPDATE t SET x = y, y = x WHERE a = 'q'");
    assert_eq!(project.sync().counts(), [0, 1, 0]);
    assert_eq!(target.table("t"), source.table("t"));
}

fn counts_the_duplicates_of_a_keyless_table<S: Database>() {
    let (source, target, project) =
        mirror::<S>("CREATE TABLE t (a text, b text); INSERT INTO t VALUES ('',NULL), (NULL,''), ('d','d'), ('d','d')");
    project.sync();
    source.sql("INSERT INTO t VALUES ('d','d'), (NULL,NULL); UPDATE t SET a = NULL, b = '' WHERE a = ''");
    assert_eq!(project.sync().counts(), [3, 0, 1]);
    source.sql("DELETE FROM t WHERE a = 'd'; INSERT INTO t VALUES ('d','d')");
    assert_eq!(project.sync().counts(), [0, 0, 2]);
    assert_eq!(target.table("t"), source.table("t"));
}

fn refuses_repeated_and_null_keys_by_name<S: Database>() {
    let (source, target, mut project) =
        mirror::<S>("CREATE TABLE t (k text, v text); INSERT INTO t VALUES ('a','1'), ('a','2')");
    project.job["defaults"] = json!({ "key": ["k"] });
    project.run(&[]).exits(1).says("key (k=\"a\") belongs to more than one row");
    source.sql("DELETE FROM t WHERE v = '2'");
    project.sync();
    for (row, message) in
        [("('a','1')", "key (k=\"a\") belongs"), ("('a','3')", "key (k=\"a\")"), ("(NULL,'1')", "k is NULL")]
    {
        source.sql(&format!("DELETE FROM t; INSERT INTO t VALUES ('a','1'), {row}"));
        project.run(&[]).exits(1).says(message);
        assert_eq!(target.table("t"), ["a|1"]);
    }
}

fn selects_tables_by_name_and_glob<S: Database>() {
    let (_source, target, mut project) = mirror::<S>(&format!(
        "{THREE_ROWS} CREATE TABLE tmp_1 (a text); CREATE TABLE u (a text); CREATE VIEW w AS SELECT v FROM t"
    ));
    project.job["source"]["exclude"] = json!(["tmp_*"]);
    assert_eq!(project.sync().table_names(), ["t", "u"]);
    assert_eq!(project.run(&["--table", "u"]).exits(0).table_names(), ["u"]);
    project.run(&["--table", "uu"]).exits(2).says("did you mean");
    project.job["source"]["tables"] = json!(["w", "tt", "u"]);
    project.run(&[]).exits(1).says("no table of the source matches \"tt\"");
    assert_eq!(target.table("w"), ["a", "b", "c"]);
}

fn shapes_rows_by_its_settings<S: Database>() {
    let (source, target, mut project) = mirror::<S>(
        "CREATE TABLE t (id integer PRIMARY KEY, price text, ssn_1 text); INSERT INTO t VALUES (1,'1.5','x'), (2,'2','y')",
    );
    project.job["overrides"] = json!({ "t": {
        "where": "id > 1 -- a comment", "exclude_columns": ["ssn_*"], "rename": "prices", "types": { "price": "decimal(5,2)" } } });
    assert_eq!(project.sync().table_names(), ["prices"]);
    assert_eq!(target.table("prices"), ["2|2.00"]);
    source.sql("INSERT INTO t VALUES (3,'0.125','z')");
    project.run(&[]).exits(1).says("key (id=3): column price: \"0.125\" does not fit the type decimal(5,2)");

    project.job["overrides"]["t"]["types"]["price"] = json!("decimal(6,3)");
    project.plan().exits(0).says("types or query changed");
    project.sync();
    assert_eq!(target.table("prices"), ["2|2.000", "3|0.125"]);
}

fn reads_a_query<S: Database>() {
    let (source, target, mut project) = mirror::<S>(THREE_ROWS);
    project.job["source"]["query"] = json!("WITH x AS (SELECT * FROM t) SELECT id * 2 AS n, upper(v) AS V FROM x;\n");
    project.job["source"]["table"] = json!("doubled");
    project.job["defaults"] = json!({ "key": ["n"] });
    project.sync();
    source.sql("UPDATE t SET v = 'z' WHERE id = 2");
    assert_eq!(project.sync().counts(), [0, 1, 0]);
    assert_eq!(target.table("doubled"), ["14|C", "2|A", "4|Z"]);
}

fn runs_nothing_but_one_select<S: Database>() {
    let (source, _target, mut project) = mirror::<S>(THREE_ROWS);
    for condition in ["1 = 1; DELETE FROM t", "id = 1) OR (id = 2", "1 = 1 UNION SELECT 9, 'x'"] {
        project.job["defaults"] = json!({ "where": condition });
        project.run(&[]).exits(1).says("must be one condition");
    }
    project.job["defaults"] = json!({});
    project.job["source"]["table"] = json!("q");
    for query in ["SELECT 1; DELETE FROM t", "DELETE FROM t RETURNING id", "SELECT 1) AS a, (SELECT 2"] {
        project.job["source"]["query"] = json!(query);
        project.run(&[]).exits(1).says("must be one SELECT");
    }
    assert_eq!(source.table("t").len(), 3);
}

fn holds_mass_deletes_until_they_are_approved<S: Database>() {
    let rows: Vec<_> = (1..=1000).map(|id| format!("({id})")).collect();
    let (source, target, mut project) =
        mirror::<S>(&format!("CREATE TABLE t (id integer PRIMARY KEY); INSERT INTO t VALUES {}", rows.join(",")));
    project.sync();
    // As many rows as before, under other keys.
    source.sql("UPDATE t SET id = -id WHERE id <= 600");
    for flags in [&[][..], &["--full"]] {
        assert_eq!(project.run(flags).exits(3).says("600 of 1000 rows would be deleted").report["status"], "held");
    }
    source.sql("DELETE FROM t WHERE id > 0");
    project.run(&["--allow-deletes"]).exits(3).says("more rows are gone than when the table was held");
    assert_eq!(target.table("t").len(), 1000);
    assert_eq!(project.run(&["--allow-deletes"]).exits(0).counts(), [600, 0, 1000]);

    source.sql("DELETE FROM t");
    project.run(&[]).exits(3);
    project.job["defaults"] = json!({ "max_deletes": "100%" });
    project.sync();
    assert!(target.table("t").is_empty());
}

fn holds_a_job_that_points_elsewhere<S: Database>() {
    let (_source, target, mut project) = mirror::<S>(THREE_ROWS);
    project.sync();
    let other = S::new();
    other.sql(&format!("{THREE_ROWS} UPDATE t SET v = 'other'"));
    project.job["source"] = other.config();
    project.run(&[]).exits(3).says("different source");
    assert_eq!(target.table("t"), ["1|a", "2|b", "7|c"]);
    project.run(&["--full"]).exits(0);
    assert_eq!(target.table("t"), other.table("t"));
}

fn follows_safe_schema_changes_and_stops_at_others<S: Database>() {
    let (source, target, project) = mirror::<S>(THREE_ROWS);
    project.sync();
    source.sql("ALTER TABLE t ADD COLUMN c integer; INSERT INTO t VALUES (9, 'd', 5)");
    project.sync().says("column c was added");
    assert_eq!(target.table("t"), ["1|a|~", "2|b|~", "7|c|~", "9|d|5"]);
    source.sql("ALTER TABLE t DROP COLUMN v");
    project.sync().says("column v was dropped");
    assert_eq!(target.table("t"), ["1|~|~", "2|~|~", "7|~|~", "9|~|5"]);
    source.sql("DROP TABLE t; CREATE TABLE t (id integer PRIMARY KEY, c date); INSERT INTO t VALUES (1, '2020-01-01')");
    project.run(&[]).exits(1).says("column c").says("--full");
    assert_eq!(target.table("t").len(), 4);
    project.run(&["--full"]).exits(0);
    assert_eq!(target.table("t"), source.table("t"));
}

fn a_new_table_joins_and_a_vanished_one_is_reported<S: Database>() {
    let (source, target, project) = mirror::<S>(THREE_ROWS);
    project.sync();
    source.sql("DROP TABLE t; CREATE TABLE u (id integer PRIMARY KEY); INSERT INTO u VALUES (1)");
    project.run(&[]).exits(1).says("table t: the table is gone").says("exclude");
    assert_eq!((target.table("t").len(), target.table("u").len()), (3, 1));
}

fn a_cursor_misses_neither_ties_nor_nulls<S: Database>() {
    let (source, target, mut project) = mirror::<S>(
        "CREATE TABLE t (id integer PRIMARY KEY, seen date); INSERT INTO t VALUES (0, '2010-01-01'), (1, '2020-01-01')",
    );
    project.job["defaults"] = json!({ "changes": "cursor", "cursor": "seen", "lookback": "0s" });
    project.sync();
    source.sql("INSERT INTO t VALUES (2, '2020-01-01'), (3, NULL)");
    let run = project.sync().says("the rows with seen from");
    assert_eq!((run.counts(), &run.report["tables"][0]["rows_read"]), ([2, 0, 0], &json!(3)));
    assert_eq!(project.sync().actions(), ["none"]);
    assert_eq!(target.table("t"), source.table("t"));
}

fn misspelt_settings_let_nothing_through<S: Database>() {
    let (_source, target, mut project) = mirror::<S>(THREE_ROWS);
    project.job["overrides"] = json!({ "tt": { "exclude_columns": ["v"] } });
    project.run(&[]).exits(2).says("did you mean \"t\"");
    project.job["overrides"] = json!({ "t": { "exclude_columns": ["V"] } });
    project.run(&[]).exits(1).says("did you mean \"v\"");
    project.job["overrides"] = json!({ "*": { "exclude_columns": ["V*"] } });
    project.run(&[]).exits(1).says("case matters");
    project.job["source"]["exclude"] = json!(["T"]);
    project.run(&[]).exits(2).says("case matters");
    assert!(!target.0.path().join("t").exists());
}

fn delivers_pending_commits_while_it_is_down<S: Database>() {
    let (source, target, mut project) = mirror::<S>(THREE_ROWS);
    project.sync();
    let added = Sqlite::new();
    project.job["targets"] = json!([target.config(), added.config()]);
    project.job["source"] = source.unreachable();
    assert_eq!(project.run(&[]).exits(1).actions(), ["none", "create"]);
    assert_eq!(added.table("t"), source.table("t"));
}

fn an_excluded_column_stays_out<S: Database>() {
    let (source, _target, mut project) = mirror::<S>(THREE_ROWS);
    project.sync();
    // The layer has the column, and the run that should remove it is held.
    let added = Folder::new();
    project.job["targets"][0] = added.config();
    project.job["defaults"] = json!({ "exclude_columns": ["v"], "where": "id < 0" });
    project.run(&[]).exits(3);
    assert!(!added.0.path().join("t").exists());

    project.job["defaults"] = json!({ "exclude_columns": ["v"] });
    project.sync();
    source.sql("ALTER TABLE t RENAME COLUMN v TO v_old");
    project.run(&[]).exits(1).says("may have been renamed to v_old");
    assert_eq!(added.table("t"), ["1", "2", "7"]);
}
