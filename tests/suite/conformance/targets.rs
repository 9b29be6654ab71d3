use serde_json::json;

use crate::faults;
use crate::support::{Database, Folder, Place, Project, Sqlite, parquet_files};

suite! {
    [
        equals_the_source_after_any_series_of_changes,
        survives_a_fault_before_and_after_each_side_effect,
        is_not_written_when_nothing_changed,
        catches_up_after_being_down,
        is_rebuilt_when_dropped_or_emptied,
        refuses_what_is_not_its_own,
        distrusts_its_marker_when_the_layer_is_lost,
        distrusts_its_marker_when_the_layer_is_restored,
        keeps_awkward_names_and_text,
        is_replaced_in_full_mode,
        follows_a_change_of_columns_and_key,
        never_gets_a_damaged_file,
    ]
    files: crate::support::Folder,
    sqlite: crate::support::Sqlite,
    #[ignore = "needs Postgres: use tests/run"]
    postgres: crate::support::Postgres,
    #[ignore = "needs BigQuery: use tests/run"]
    bigquery: crate::bigquery::BigQuery,
}

fn mirror<T: Place>() -> (Sqlite, T, Project) {
    let (source, target) = (Sqlite::new(), T::new());
    source.sql("CREATE TABLE t (id integer PRIMARY KEY, v text); INSERT INTO t VALUES (1,'a'), (2,'b'), (3,'c')");
    let project = Project::new(source.config(), &[target.config()]);
    (source, target, project)
}

fn equals_the_source_after_any_series_of_changes<T: Place>() {
    for seed in 0..2 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (source, target, mut project) = mirror::<T>();
        source.sql(
            "CREATE TABLE pairs (a text, b integer, v text, PRIMARY KEY (b, a)); CREATE TABLE bag (a text, v text)",
        );
        project.job["defaults"] = json!({ "max_deletes": "100%" });
        for round in 0..16 {
            let mut script = String::from("BEGIN;");
            for _ in 0..random.usize(0..40) {
                let [a, v] = [(); 2].map(|()| ["''", "'x'", "'X'", "'x '", "'NULL'", "NULL"][random.usize(0..6)]);
                let (a_key, n) = (a.replace("NULL", "'n'").replace("''n''", "'N'"), random.u8(0..12));
                script += &match random.u8(0..60) {
                    0 => "DELETE FROM t; DELETE FROM pairs; DELETE FROM bag;".to_owned(),
                    1..=12 => format!("REPLACE INTO t VALUES ({n}, {v});"),
                    13..=24 => format!("REPLACE INTO pairs VALUES ({a_key}, {n}, {v});"),
                    25..=42 => format!("INSERT INTO bag VALUES ({a}, {v});"),
                    43..=50 => format!("DELETE FROM t WHERE id = {n}; DELETE FROM pairs WHERE b = {n};"),
                    51..=54 => format!("UPDATE bag SET v = {v} WHERE rowid % 12 = {n};"),
                    _ => format!("DELETE FROM bag WHERE rowid % 12 = {n};"),
                };
            }
            source.sql(&(script + "COMMIT"));
            // A target that is down now has several commits to merge later.
            let is_down = round > 0 && random.u8(0..3) == 0;
            project.job["targets"][0] = if is_down { target.unreachable() } else { target.config() };
            let outcome = project.run(&[]).exits(is_down.into());
            assert!(!outcome.text.contains("reload"), "a merge was given up: {}", outcome.text);
            for table in ["t", "pairs", "bag"].into_iter().filter(|_| !is_down) {
                assert_eq!(target.table(table), source.table(table), "seed {seed}, round {round}, table {table}");
            }
        }
    }
}

fn survives_a_fault_before_and_after_each_side_effect<T: Place>() {
    faults::each_side_effect::<T>();
}

fn is_not_written_when_nothing_changed<T: Place>() {
    let (source, target, project) = mirror::<T>();
    project.sync();
    let stored = parquet_files(&project.path("home"));
    for _ in 0..2 {
        let outcome = project.sync();
        assert_eq!((outcome.actions(), &outcome.report["tables"][0]["commit"]), (vec!["none"], &json!(1)));
    }
    assert_eq!(parquet_files(&project.path("home")), stored);
    assert_eq!(target.table("t"), source.table("t"));
}

fn catches_up_after_being_down<T: Place>() {
    let (source, target, mut project) = mirror::<T>();
    let other = Folder::new();
    project.sync();
    project.job["targets"] = json!([target.unreachable(), other.config()]);
    for change in [
        "DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (4, 'brief'); UPDATE t SET v = 'for now' WHERE id = 3",
        "INSERT INTO t VALUES (1, 'back'); DELETE FROM t WHERE id IN (2, 4); UPDATE t SET v = 'c' WHERE id = 3",
    ] {
        source.sql(change);
        project.run(&[]).exits(1);
        assert_eq!(other.table("t"), source.table("t"));
    }
    project.job["targets"][0] = target.config();
    assert_eq!(project.sync().actions(), ["merge", "none"]);
    assert_eq!(target.table("t"), ["1|back", "3|c"]);
}

fn is_rebuilt_when_dropped_or_emptied<T: Place>() {
    let (source, target, project) = mirror::<T>();
    project.sync();
    target.drop_table("t");
    assert_eq!(project.sync().actions(), ["create"]);
    target.empty("t");
    assert_eq!(project.sync().actions(), ["reload"]);
    assert_eq!(target.table("t"), source.table("t"));
}

fn refuses_what_is_not_its_own<T: Place>() {
    let (source, target, mut project) = mirror::<T>();
    project.sync();
    let mut rival = Project::new(source.config(), &[target.config()]);
    rival.job["name"] = json!("rival");
    rival.run(&[]).exits(1).says("belongs to the job test");

    target.drop_table("t");
    target.occupy("t");
    project.run(&["--full"]).exits(1).says("dice did not make it");
    project.job["targets"][0]["adopt"] = json!(true);
    assert!(project.plan().exits(0).report["tables"][0]["targets"][0]["deletes"].as_str().unwrap().starts_with("1 "));
    assert_eq!(project.sync().actions(), ["adopt"]);
    assert_eq!(target.table("t"), source.table("t"));
    assert_eq!(project.sync().actions(), ["none"]);
}

fn distrusts_its_marker_when_the_layer_is_lost<T: Place>() {
    let (source, target, mut project) = mirror::<T>();
    project.sync();
    project.lose_layer();
    source.sql("DELETE FROM t WHERE id = 1");
    assert_eq!(project.sync().actions(), ["reload"]);

    project.lose_layer();
    source.sql("DELETE FROM t");
    project.run(&[]).exits(3).says("2 of 2 rows would be deleted");

    project.lose_layer();
    let other = mirror::<Folder>().0;
    project.job["source"] = other.config();
    project.run(&[]).exits(3).says("--full");
    assert_eq!(target.table("t"), ["2|b", "3|c"]);
    project.run(&["--full"]).exits(0);
    assert_eq!(target.table("t"), other.table("t"));
}

fn distrusts_its_marker_when_the_layer_is_restored<T: Place>() {
    let (source, target, project) = mirror::<T>();
    project.sync();
    let copy = std::process::Command::new("cp").arg("-R").args([project.path("home"), project.path("backup")]).status();
    assert!(copy.unwrap().success());
    source.sql("UPDATE t SET v = 'first' WHERE id = 1");
    project.sync();
    project.lose_layer();
    std::fs::rename(project.path("backup"), project.path("home")).unwrap();
    // This commit gets the number that the marker has.
    source.sql("UPDATE t SET v = 'second' WHERE id = 2");
    assert_eq!(project.sync().actions(), ["reload"]);
    assert_eq!(target.table("t"), source.table("t"));
}

fn keeps_awkward_names_and_text<T: Place>() {
    let (source, target, project) = mirror::<T>();
    let long = "l".repeat(70);
    source.sql(&format!(
        r#"CREATE TABLE "select ""x""; --" ("order" text PRIMARY KEY, "from" text, "a""b" text, "名前" text, "a b" text,
                                          "a-b" text, "{long}1" text, "{long}2" text);
           INSERT INTO "select ""x""; --" ("order", "from") VALUES ('', ''), ('NULL', NULL), ('\N', '\N'), ('\.', 'NULL'),
               ('a' || char(9, 10, 13) || '\', 'größe''); DROP TABLE t; --'), ('gone', 'x')"#
    ));
    project.sync();
    source.sql(&format!(
        r#"UPDATE "select ""x""; --" SET "a""b" = "order", "{long}2" = '2'; DELETE FROM "select ""x""; --" WHERE "order" = 'gone'"#
    ));
    assert_eq!(project.sync().actions(), ["merge"]);
    assert_eq!(target.table("select \"x\"; --"), source.table("select \"x\"; --"));
}

fn is_replaced_in_full_mode<T: Place>() {
    let (source, target, mut project) = mirror::<T>();
    project.job["defaults"] = json!({ "changes": "full" });
    project.sync();
    assert_eq!(project.sync().actions(), ["none"]);
    source.sql("DELETE FROM t WHERE id = 2");
    assert_eq!(project.sync().actions(), ["reload"]);
    assert_eq!(target.table("t"), source.table("t"));
}

fn follows_a_change_of_columns_and_key<T: Place>() {
    let (source, target, mut project) = mirror::<T>();
    project.sync();
    source.sql("ALTER TABLE t ADD COLUMN n text DEFAULT '05'");
    project.sync();
    assert_eq!(target.table("t")[0], "1|a|05");
    project.job["defaults"] = json!({ "exclude_columns": ["id"], "key": ["v"], "types": { "n": "int32" } });
    project.sync();
    source.sql("UPDATE t SET n = '6' WHERE v = 'b'");
    assert_eq!(project.sync().actions(), ["merge"]);
    assert_eq!(target.table("t"), ["a|5", "b|6", "c|5"]);
}

fn never_gets_a_damaged_file<T: Place>() {
    let (source, target, project) = mirror::<T>();
    project.sync();
    let file = parquet_files(&project.path("home")).remove(0);
    let mut bytes = std::fs::read(&file).unwrap();
    bytes[30] ^= 1;
    std::fs::write(&file, bytes).unwrap();
    target.drop_table("t");
    project.run(&[]).exits(1).says(file.file_name().unwrap().to_str().unwrap()).says("--full");
    project.run(&["--full"]).exits(0);
    assert_eq!(target.table("t"), source.table("t"));
}
