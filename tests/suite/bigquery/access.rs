//! Connections, endpoints and secrets.

use serde_json::json;

use super::proxy::HttpProxy;
use super::{BigQuery, daily};
use crate::support::{Database, Folder, Outcome, Place, Postgres, Project};

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_connection_fixes_the_project_and_confines_the_datasets() {
    let (allowed, other): (BigQuery, BigQuery) = (Place::new(), Place::new());
    other.execute("CREATE TABLE secret AS SELECT 1 AS id");
    let mut connection = allowed.with(json!({ "schemas": [allowed.dataset] }));
    connection.as_object_mut().unwrap().remove("dataset");
    let named = json!({ "type": "bigquery", "connection": "warehouse" });
    let run = |project: &Project| {
        std::fs::write(project.path("connections.json"), json!({ "warehouse": connection }).to_string()).unwrap();
        project.run(&["--connections", "connections.json"])
    };
    let (source, mut writing) = daily(named.clone(), 2, "i");
    run(&writing).exits(0);
    assert_eq!(allowed.table("t"), source.table("t"));
    writing.job["targets"][0]["dataset"] = json!(other.dataset);
    run(&writing).exits(2).says("allows only");

    let folder = Folder::new();
    let mut reading = Project::new(named, &[folder.config()]);
    assert_eq!(run(&reading).exits(0).table_names(), ["t"]);
    reading.job["source"]["tables"] = json!(["*.*", format!("{}.secret", other.dataset)]);
    run(&reading).exits(1).says("no table of the source matches");
    assert!(!folder.0.path().join("secret").exists());
}

#[test]
#[ignore = "needs BigQuery: use tests/run"]
fn a_job_for_an_emulator_never_falls_back_to_google() {
    let (source, target) = (BigQuery::emulated(), Folder::new());
    source.execute("CREATE TABLE t AS SELECT 1 AS id");
    let mut project = Project::new(source.with(json!({ "storage_endpoint": null })), &[target.config()]);
    project.run(&[]).exits(1).says("\"storage_endpoint\" must be set too");
    project.job["source"]["staging"] = json!("gs://bucket");
    project.run(&[]).exits(2).says("\"gcs_endpoint\" must be set too");
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_password_comes_from_secret_manager_and_is_never_shown() {
    let secrets = HttpProxy::answering(|request| match request.path.as_str() {
        // "c@nary/1" and a line break.
        "/v1/projects/acme/secrets/db/versions/latest:access" => {
            (200, json!({ "payload": { "data": "Y0BuYXJ5LzEK" } }))
        }
        "/v1/projects/other/secrets/db/versions/2:access" => (200, json!({ "payload": { "data": "Y0BuYXJ5LzI=" } })),
        _ => (404, json!({ "error": { "message": "no such secret" } })),
    });
    let (source, target) = (Postgres::new(), Folder::new());
    let user = format!("reader_{}", fastrand::u64(..));
    source.sql(&format!("CREATE ROLE \"{user}c@nary/1\" SUPERUSER LOGIN; CREATE TABLE t AS SELECT 1 AS id"));
    let run = |login: &str| {
        let project = Project::new(source.config_as(login, Postgres::port()), &[target.config()]);
        std::fs::write(project.path("job.json"), project.job.to_string()).unwrap();
        let mut command = project.command(&["run", "job.json"]);
        command.env("DICE_SECRET_MANAGER_ENDPOINT", &secrets.url).env("GOOGLE_CLOUD_PROJECT", "acme");
        Outcome::from(command.output().unwrap())
    };
    run(&format!("{user}${{gcp-secret:db}}")).exits(0);
    let refused = run("by_password:${gcp-secret:projects/other/secrets/db/versions/2}").exits(1);
    assert!(!refused.text.contains("nary"), "{}", refused.text);
    run("by_password:${gcp-secret:gone}").says("secret gone: no such secret");
    run("by_password:${gcp-secret:../db}").exits(2).says("a secret's name is");
    assert_eq!(secrets.take().len(), 3);
}
