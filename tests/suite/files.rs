//! What only the Parquet target does.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::{Database, Folder, Place, Project, Sqlite, parquet_files};

fn mirror(script: &str) -> (Sqlite, Folder, Project) {
    let (source, target) = (Sqlite::new(), Folder::new());
    source.sql(script);
    let project = Project::new(source.config(), &[target.config()]);
    (source, target, project)
}

#[test]
fn a_small_change_rewrites_only_the_files_it_touches() {
    let (source, target, project) = mirror("CREATE TABLE t (id integer PRIMARY KEY, v blob)");
    let files = || parquet_files(target.0.path());
    for first in [0, 10, 20] {
        source.sql(&format!("INSERT INTO t SELECT {first} + value, randomblob(400000) FROM json_each('[1,2,3,4]')"));
        project.sync();
    }
    let before = files();
    std::fs::write(target.0.path().join("t/README"), "mine").unwrap();
    source.sql("DELETE FROM t WHERE id = 12");
    project.sync();
    assert_eq!((before.len(), files().len(), files().iter().filter(|file| before.contains(file)).count()), (3, 3, 2));
    assert_eq!(target.table("t").len(), 11);
    assert!(target.0.path().join("t/README").exists());
}

#[test]
fn small_files_are_folded_and_the_folder_is_never_missing() {
    let (source, target, project) = mirror("CREATE TABLE t (id integer PRIMARY KEY)");
    project.sync();
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for id in 0..40 {
                source.sql(&format!("INSERT INTO t VALUES ({id})"));
                project.run(&[]);
            }
            done.store(true, Ordering::SeqCst);
        });
        while !done.load(Ordering::SeqCst) {
            assert!(target.0.path().join("t").is_dir());
            std::thread::yield_now();
        }
    });
    assert!(parquet_files(target.0.path()).len() <= 16);
    assert_eq!(target.table("t"), source.table("t"));
}

#[test]
fn a_table_name_cannot_leave_the_folder() {
    let (_source, target, project) = mirror(r#"CREATE TABLE "../up" (a text); CREATE TABLE ".." (a text)"#);
    project.sync();
    let mut names: Vec<_> =
        std::fs::read_dir(target.0.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["%2E.", "%2E.%2Fup"]);
}

#[test]
fn stray_parquet_files_never_pass_for_rows() {
    let (source, target, mut project) =
        mirror("CREATE TABLE t (id integer PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
    project.sync();
    let old = parquet_files(target.0.path()).remove(0);
    let bytes = std::fs::read(&old).unwrap();
    source.sql("DELETE FROM t WHERE id = 1");
    project.sync();
    std::fs::write(&old, &bytes).unwrap();
    assert_eq!(project.sync().actions(), ["reload"]);
    assert_eq!(target.table("t"), ["2"]);

    let [theirs, other] = ["t/theirs.parquet", "t/shop.db"].map(|name| target.0.path().join(name));
    [&theirs, &other].iter().for_each(|path| std::fs::write(path, &bytes).unwrap());
    project.run(&[]).exits(1).says("theirs.parquet");
    project.job["targets"][0]["adopt"] = true.into();
    project.sync();
    assert!(!theirs.exists() && other.exists(), "adopting removes only Parquet files");
}

#[test]
fn a_linked_folder_stays_linked() {
    let (source, target, project) = mirror("CREATE TABLE t (id integer PRIMARY KEY)");
    let elsewhere = Folder::new();
    std::fs::create_dir(elsewhere.0.path().join("t")).unwrap();
    std::os::unix::fs::symlink(elsewhere.0.path().join("t"), target.0.path().join("t")).unwrap();
    project.sync();
    source.sql("INSERT INTO t VALUES (1)");
    project.sync();
    assert!(target.0.path().join("t").is_symlink());
    assert_eq!(elsewhere.table("t"), ["1"]);
}

#[test]
fn no_table_is_put_inside_another() {
    let (source, target) = (Sqlite::new(), Folder::new());
    source.sql("CREATE TABLE t (id integer); INSERT INTO t VALUES (1)");
    Project::new(source.config(), &[target.config()]).sync();
    let inside = serde_json::json!({ "type": "files", "url": target.0.path().join("t/more") });
    Project::new(source.config(), &[inside]).run(&[]).exits(1).says("is the folder of another table");
    assert_eq!(target.table("t"), ["1"]);
}
