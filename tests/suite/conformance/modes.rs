//! The write modes, which every target has.

use serde_json::json;

use crate::support::{Database, Place, Project, Sqlite};

suite! {
    [soft_delete_marks_rows, history_keeps_every_version, append_keeps_every_change, no_other_copy_is_ever_replaced,]
    files: crate::support::Folder,
    sqlite: crate::support::Sqlite,
    #[ignore = "needs Postgres: use tests/run"]
    postgres: crate::support::Postgres,
    #[ignore = "needs BigQuery: use tests/run"]
    bigquery: crate::bigquery::BigQuery,
}

/// Five commits, of which the target misses two while it is down, one is a reload and one adds a column.
fn story<T: Place>(mode: &str) -> (Sqlite, T, Project) {
    let (source, target) = (Sqlite::new(), T::new());
    source.sql("CREATE TABLE t (id integer PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'a'), (3, 'a')");
    let mut project = Project::new(source.config(), &[]);
    for (change, is_down, flags) in [
        ("", false, &[][..]),
        ("UPDATE t SET v = 'b' WHERE id = 1; DELETE FROM t WHERE id = 2", true, &[]),
        ("UPDATE t SET v = 'c' WHERE id = 1; INSERT INTO t VALUES (2, 'back')", true, &[]),
        ("DELETE FROM t WHERE id = 3", false, &["--full"]),
        ("ALTER TABLE t ADD c text; UPDATE t SET c = 'new' WHERE id = 2", false, &[]),
    ] {
        source.sql(change);
        project.job["targets"] = json!([if is_down { target.unreachable() } else { target.config() }]);
        project.job["targets"][0]["write"] = json!(mode);
        project.run(flags).exits(is_down.into());
    }
    assert_eq!(project.sync().actions(), ["none"]);
    (source, target, project)
}

/// Some of each row's values, with `1` and `0` for true and false.
fn columns(target: &impl Place, wanted: &[usize]) -> Vec<String> {
    let plain = |value: &str| match value {
        "t" | "true" => "1".to_owned(),
        "f" | "false" => "0".to_owned(),
        other => other.to_owned(),
    };
    let pick =
        |row: &String| wanted.iter().map(|&i| plain(row.split('|').nth(i).unwrap())).collect::<Vec<_>>().join("|");
    let mut rows: Vec<_> = target.table("t").iter().map(pick).collect();
    rows.sort();
    rows
}

fn soft_delete_marks_rows<T: Place>() {
    let (_source, target, _project) = story::<T>("soft_delete");
    assert_eq!(columns(&target, &[0, 1, 2, 4]), ["1|c|0|~", "2|back|0|new", "3|a|1|~"]);
    assert_eq!(columns(&target, &[3]).iter().filter(|time| *time != "~").count(), 1);
}

fn history_keeps_every_version<T: Place>() {
    let (_source, target, project) = story::<T>("history");
    let expected = ["1|a|0|~", "1|b|0|~", "1|c|1|~", "2|a|0|~", "2|back|0|~", "2|back|1|new", "3|a|0|~"];
    assert_eq!(columns(&target, &[0, 1, 4, 5]), expected);
    let [starts, ends] = [2, 3].map(|time| columns(&target, &[0, 1, time]));
    let time = |row: &String| row.rsplit('|').next().unwrap().to_owned();
    assert_eq!(
        [time(&ends[0]), time(&ends[1])],
        [time(&starts[1]), time(&starts[2])],
        "a version starts as the last one ends"
    );

    let before = target.table("t");
    target.drop_table("t");
    assert_eq!(project.sync().actions(), ["create"]);
    assert_eq!(target.table("t"), before);
}

fn append_keeps_every_change<T: Place>() {
    let (_source, target, _project) = story::<T>("append");
    let expected = [
        "1|insert|1|a|~",
        "1|insert|2|a|~",
        "1|insert|3|a|~",
        "2|delete|2|a|~",
        "2|update|1|b|~",
        "3|insert|2|back|~",
        "3|update|1|c|~",
        "4|delete|3|a|~",
        "5|update|2|back|new",
    ];
    assert_eq!(columns(&target, &[3, 2, 0, 1, 5]), expected);
}

fn no_other_copy_is_ever_replaced<T: Place>() {
    let (_source, target, mut project) = story::<T>("history");
    let (before, job) = (target.table("t"), project.job.clone());
    project.job["targets"][0]["write"] = json!("mirror");
    project.run(&["--full", "--allow-deletes"]).exits(3).says("no other copy");
    project.job = job.clone();
    project.job["defaults"] = json!({ "key": ["v"] });
    project.run(&[]).exits(3).says("no other copy");
    project.job["defaults"] = json!({ "key": [] });
    project.run(&[]).exits(1).says("needs a key");
    project.job = job;
    project.lose_layer();
    project.run(&["--full"]).exits(3).says("no other copy");
    assert_eq!(target.table("t"), before);
}
