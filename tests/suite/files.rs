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
