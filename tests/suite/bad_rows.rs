//! The quarantine.

use serde_json::{Value, json};

use crate::support::{Database, Folder, Place, Postgres, Project, Sqlite};

fn quarantining(source: &impl Place, targets: &[Value]) -> Project {
    let mut project = Project::new(source.config(), targets);
    project.job["defaults"] = json!({ "on_bad_row": "quarantine" });
    project
}

fn rejects(project: &Project) -> Vec<Value> {
    project.dice(&["rejects", "job.json", "--json"]).exits(0).report.as_array().unwrap().clone()
}

#[test]
fn a_bad_row_is_set_aside_and_keeps_its_last_good_version() {
    for changes in ["diff", "cursor", "full"] {
        let (source, target) = (Sqlite::new(), Folder::new());
        source.sql("CREATE TABLE t (id integer, at integer, n integer); INSERT INTO t VALUES (1, 1, 1), (2, 2, 2), (3, 3, 'three'), (NULL, 4, 4)");
        let mut project = quarantining(&source, &[target.config()]);
        project.job["overrides"] = json!({ "t": { "key": ["id"], "changes": changes, "cursor": "at", "lookback": 0 } });
        let first = project.sync().report["tables"][0].clone();
        assert_eq!([&first["rows_read"], &first["inserted"], &first["rejected"]], [4, 2, 2]);

        source.sql("UPDATE t SET n = 'two', at = 5 WHERE id = 2; INSERT INTO t VALUES (5, 6, 5)");
        assert_eq!(project.sync().counts(), [1, 0, 0], "{changes}");
        assert_eq!(project.sync().report["tables"][0]["rejected"], 3, "{changes}");
        project.run(&["--full"]).exits(0);
        assert_eq!(target.table("t"), ["1|1|1", "2|2|2", "5|6|5"]);
        let found = rejects(&project);
        let two = found.iter().find(|reject| reject["row"]["id"] == "2").unwrap();
        assert_eq!((found.len(), &two["row"]["n"]), (3, &json!("two")));
        assert!(two["reason"].as_str().unwrap().contains("key (id=2): column n"));
        project.dice(&["rejects", "job.json", "--export", "bad.jsonl"]).exits(0);
        assert_eq!(std::fs::read_to_string(project.path("bad.jsonl")).unwrap().lines().count(), 3);

        source.sql("UPDATE t SET n = 0 WHERE id IN (2, 3); DELETE FROM t WHERE id IS NULL");
        assert_eq!(project.dice(&["rejects", "job.json", "--retry", "--json"]).exits(0).counts(), [1, 1, 0]);
        assert_eq!((target.table("t"), rejects(&project).len()), (source.table("t"), 0));
    }
}

#[test]
fn too_many_bad_rows_fail_the_table() {
    let (source, target) = (Sqlite::new(), Folder::new());
    source.sql("CREATE TABLE t (id integer PRIMARY KEY, n integer); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 3)");
    let mut project = quarantining(&source, &[target.config()]);
    project.job["defaults"]["max_bad_rows"] = json!(1);
    project.run(&[]).exits(1).says("more than 1 rows are bad, such as key (id=");
    assert!(!target.0.path().join("t").exists());
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_page_with_a_bad_row_is_read_until_it_is_mended() {
    let (source, target) = (Postgres::new(), Folder::new());
    source.sql("CREATE TABLE t AS SELECT i AS id, i::text AS n FROM generate_series(1, 3000) i; ALTER TABLE t ADD PRIMARY KEY (id)");
    let mut project = quarantining(&source, &[target.config()]);
    project.job["overrides"] = json!({ "t": { "types": { "n": "int32" }, "diff_in_source": "always" } });
    project.sync();
    for (change, counts, rejected) in [
        ("UPDATE t SET n = 'x' WHERE id IN (5, 6, 2000)", [0, 0, 0], 3),
        ("DELETE FROM t WHERE id = 2999", [0, 0, 1], 3),
        ("DELETE FROM t WHERE id = 5", [0, 0, 1], 2),
        ("UPDATE t SET n = '0' WHERE n = 'x'", [0, 2, 0], 0),
    ] {
        source.sql(change);
        let run = project.sync().says("the pages that changed");
        assert_eq!((run.counts(), &run.report["tables"][0]["rejected"]), (counts, &json!(rejected)), "{change}");
    }
    assert!(target.table("t") == source.table("t"));
}

/// Each target is then compared with a model: the last value of each key that it was offered and could take.
#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_target_goes_without_just_the_rows_that_it_refuses() {
    let (source, strict, folder, lenient) = (Sqlite::new(), Postgres::new(), Folder::new(), Sqlite::new());
    source.sql("CREATE TABLE t (id integer PRIMARY KEY, v text, d text); INSERT INTO t VALUES (0, 'first', NULL)");
    let mut project = quarantining(&source, &[strict.config(), folder.config(), lenient.config()]);
    project.job["overrides"] = json!({ "t": { "types": { "d": "date" }, "max_deletes": "100%" } });
    project.sync();
    strict.sql("ALTER TABLE t ADD CONSTRAINT polite CHECK (v <> 'rude')");
    let (mut random, mut models) =
        (fastrand::Rng::with_seed(5), [(); 2].map(|()| std::collections::BTreeMap::from([(0, "first".to_owned())])));
    for round in 0..20 {
        let mut ids: Vec<u8> = (1..10).collect();
        random.shuffle(&mut ids);
        for id in ids.into_iter().take(4) {
            let (good, kind) = (format!("v{round}"), random.usize(..6));
            let (v, d, refused_by) = [
                ("rude", "NULL", Some(0)),
                ("a\0b", "NULL", Some(0)),
                (&good, "'infinity'", Some(1)),
                (&good, "NULL", None),
            ][kind.min(3)];
            source.sql(&format!(
                "REPLACE INTO t VALUES ({id}, '{}', {d}); DELETE FROM t WHERE id = {id} AND {kind} = 5",
                v.replace('\0', "' || char(0) || '")
            ));
            for (i, model) in models.iter_mut().enumerate() {
                match kind {
                    5 => _ = model.remove(&id),
                    _ if refused_by != Some(i) => _ = model.insert(id, v.to_owned()),
                    _ => {}
                }
            }
        }
        let run = project.run(if round % 7 == 6 { &["--full"] } else { &[] }).exits(0);
        assert!(round % 7 == 6 || !run.text.contains("reload"), "{}", run.text);
        let expected =
            models.each_ref().map(|model| model.iter().map(|(id, v)| format!("{id}|{v}")).collect::<Vec<_>>());
        let in_folder = folder.table("t").iter().map(|row| row.trim_end_matches("|~").to_owned()).collect();
        assert_eq!([strict.query("SELECT id, v FROM t"), in_folder], expected, "round {round}");
        assert_eq!(lenient.table("t"), source.table("t"));
    }

    source.sql("DELETE FROM t WHERE id > 0; INSERT INTO t VALUES (1, 'rude', NULL)");
    assert_eq!(project.sync().report["tables"][0]["targets"][0]["rejected"], 1);
    let found = rejects(&project);
    assert!(
        found.len() == 1 && found[0]["target"] == "postgres" && found[0]["reason"].as_str().unwrap().contains("polite"),
        "{found:?}"
    );
    project.job["defaults"] = json!({});
    project.run(&[]).exits(1).says("polite");
    project.job["defaults"] = json!({ "on_bad_row": "quarantine" });
    strict.sql("ALTER TABLE t DROP CONSTRAINT polite");
    project.run(&["--retry-rejects"]).exits(0);
    assert_eq!((strict.table("t"), rejects(&project).len()), (source.table("t"), 0));
}
