//! The commands, as a user meets them.

use std::path::Path;

use serde_json::json;

use crate::support::{Database, Folder, Outcome, Place, Project, Sqlite, parquet_files};

fn shop() -> (Sqlite, Folder, Project) {
    let (source, target) = (Sqlite::new(), Folder::new());
    source.sql("CREATE TABLE a (id integer PRIMARY KEY); CREATE TABLE b (v text); INSERT INTO a VALUES (1), (2)");
    let project = Project::new(source.config(), &[target.config()]);
    (source, target, project)
}

#[test]
fn the_examples_are_valid_and_the_quick_start_runs() {
    let (project, examples) = (shop().2, Path::new(env!("CARGO_MANIFEST_DIR")).join("../job-configs"));
    let connections = examples.join("connections/example.json");
    let mut checked = 0;
    for path in std::fs::read_dir(&examples).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
        let flags = ["--var", "env=test", "--connections", connections.to_str().unwrap()];
        project.dice(&[&["validate", path.to_str().unwrap()], &flags[..]].concat()).exits(0);
        checked += 1;
    }
    assert!(checked >= 3);

    std::fs::create_dir_all(project.path("jobs/data")).unwrap();
    for file in ["quickstart.json", "data/shop.db"] {
        std::fs::copy(examples.join(file), project.path("jobs").join(file)).unwrap();
    }
    project.dice(&["run", "jobs/quickstart.json"]).exits(0).says("quickstart succeeded");
    assert_eq!(parquet_files(&project.path("jobs/out/shop")).len(), 4);
}

#[test]
fn run_reports_the_agreed_fields_on_standard_output() {
    let report = shop().2.sync().report;
    assert_eq!((&report["job"], &report["status"]), (&json!("test"), &json!("succeeded")));
    let expected = json!({ "name": "a", "status": "succeeded", "commit": 1, "rows_read": 2, "inserted": 2, "updated": 0,
                           "deleted": 0, "rejected": 0 });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&report["tables"][0][field], value, "{field}");
    }
}

#[test]
fn bad_config_exits_with_2_and_points_at_the_line() {
    let mut project = shop().2;
    project.job["source"]["tabels"] = json!(["a"]);
    project.run(&[]).exits(2).says("job.json:6:5: source.tabels: unknown key `tabels`; did you mean `tables`?");
    assert_eq!(project.dice(&["validate", "job.json", "--json"]).exits(2).report[0]["problems"][0]["line"], 6);
    project.job["source"] = json!({ "type": "postgres", "url": "${env:SHOP_URL}" });
    project.run(&[]).exits(2).says("SHOP_URL is not set");
    project.dice(&["validate", "job.json"]).exits(0);
    project.dice(&["run", "missing.json"]).exits(2).says("missing.json");
}

#[test]
fn plan_changes_nothing() {
    let (_source, target, mut project) = shop();
    let database = Sqlite::new();
    project.job["targets"] = json!([target.config(), database.config()]);
    assert_eq!(project.plan().exits(0).actions(), ["create", "create"]);
    project.dice(&["plan", "job.json"]).exits(0).says("a: load all rows (first load)");
    assert!(!database.path.exists() && !project.path("home/layer/jobs").exists());
    assert!(parquet_files(target.0.path()).is_empty());
}

#[test]
fn copy_needs_no_job_and_moves_only_changes() {
    let (source, _, project) = shop();
    let copy = |flags: &[&str]| {
        project.dice(&[&["copy", source.path.to_str().unwrap(), "new/copy.db", "--json"], flags].concat())
    };
    assert_eq!(copy(&["--table", "a"]).exits(0).table_names(), ["a"]);
    source.sql("INSERT INTO a VALUES (3)");
    assert_eq!(copy(&[]).exits(0).counts(), [1, 0, 0]);
    project.dice(&["copy", "new/copy.db", "lake"]).exits(0);
    assert_eq!(parquet_files(&project.path("lake")).len(), 2);
}

#[test]
fn init_writes_a_job_that_runs() {
    let (source, _, project) = shop();
    let init = || project.dice(&["init", source.path.to_str().unwrap(), "-o", "made.json"]);
    init().exits(0);
    init().exits(2).says("made.json");
    assert_eq!(project.dice(&["run", "made.json", "--json"]).exits(0).table_names(), ["a", "b"]);
}

#[test]
fn connections_variables_and_secrets_fill_in_a_job() {
    let (source, target, mut project) = shop();
    let connections = json!({ "erp": { "type": "sqlite", "url": "${env:ERP}" }, "lake": target.config() });
    std::fs::write(project.path("connections.json"), connections.to_string()).unwrap();
    project.job["source"] = json!({ "type": "sqlite", "connection": "erp" });
    project.job["targets"][0] = json!({ "type": "files", "connection": "lake", "path": "${var:env}" });
    project.run(&["--var", "env=test"]).exits(2).says("no connection `erp`");
    let mut command = project.command(&["run", "job.json", "--var", "env=test", "--connections", "connections.json"]);
    Outcome::from(command.env("ERP", &source.path).output().unwrap()).exits(0);
    assert_eq!(target.table("test/a"), ["1", "2"]);
}

#[test]
fn all_state_is_in_the_layer() {
    let (_source, _target, project) = shop();
    project.run(&["--layer", "elsewhere"]).exits(0);
    project.lose_layer();
    assert_eq!(project.run(&["--layer", "elsewhere"]).exits(0).actions(), ["none"]);
}

#[test]
fn completions_name_the_commands() {
    shop().2.dice(&["completions", "bash"]).exits(0).says("--allow-deletes");
}
