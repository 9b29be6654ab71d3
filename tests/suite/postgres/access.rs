use serde_json::json;

use super::mirror;
use crate::support::{Database, Folder, Outcome, Place, Postgres};

const ONE_ROW: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1); GRANT SELECT ON t TO PUBLIC;";

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn sslmode_means_what_it_means_to_libpq() {
    let roles = ["tls_only", "plain_only", "by_certificate"].map(|role| format!("CREATE ROLE {role} LOGIN;")).concat();
    let (source, _target, mut project) = mirror::<Folder>(&format!("{ONE_ROW} {roles}"));
    let certificates = std::env::var("DICE_TEST_CERTIFICATES").unwrap();
    // The server's certificate has `localhost` as its common name, and no other name.
    for (login, settings, status) in [
        ("tls_only@127.0.0.1", "", 0),
        ("tls_only@127.0.0.1", "sslmode=disable", 1),
        ("tls_only@127.0.0.1", "sslmode=allow", 0),
        ("tls_only@127.0.0.1", "sslmode=require", 0),
        ("plain_only@127.0.0.1", "sslmode=prefer", 0),
        ("plain_only@127.0.0.1", "sslmode=require", 1),
        ("tls_only@127.0.0.1", "sslmode=require&sslrootcert=*/other-ca.crt", 1),
        ("tls_only@127.0.0.1", "sslmode=verify-ca", 2),
        ("tls_only@127.0.0.1", "sslmode=verify-ca&sslrootcert=*/ca.crt", 0),
        ("tls_only@127.0.0.1", "sslmode=verify-ca&sslrootcert=*/server.crt", 0),
        ("tls_only@127.0.0.1", "sslmode=verify-full&sslrootcert=*/ca.crt", 1),
        ("tls_only@localhost", "sslmode=verify-full&sslrootcert=*/ca.crt", 0),
        ("tls_only@localhost", "sslmode=verify-full&sslrootcert=*/other-ca.crt", 1),
        ("tls_only@localhost", "sslrootcert=system", 1),
        ("tls_only@localhost", "sslmode=verify", 2),
        ("by_certificate@localhost", "sslmode=require", 1),
        ("by_certificate@localhost", "sslmode=require&sslcert=*/client.crt&sslkey=*/client.key", 0),
    ] {
        let url =
            format!("postgres://{login}:{}/{}?{}", Postgres::port(), source.name, settings.replace('*', &certificates));
        project.job["source"]["url"] = json!(url);
        let outcome = project.run(&[]);
        assert_eq!(outcome.status, Some(status), "{login} {settings}: {}", outcome.text);
    }
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_password_reaches_no_output_or_state() {
    let (source, target, mut project) =
        mirror::<Folder>(&format!("{ONE_ROW} CREATE ROLE by_password LOGIN PASSWORD 'canary@/%'"));
    let url =
        |password: &str| format!("postgres://by_password:{password}@127.0.0.1:{}/{}", Postgres::port(), source.name);
    let mut seen = String::new();
    std::fs::write(project.path("secret"), "canary@/%\n").unwrap();
    for (password, status) in [("${file:secret}", 0), ("canary%40%2F%25", 0), ("canary-wrong", 1), ("x@canary", 2)] {
        project.job["source"]["url"] = json!(url(password));
        seen += &(project.run(&[]).exits(status).text + &project.plan().text);
    }
    let right = url("canary%40%2F%25");
    seen += &project.dice(&["copy", &right, "copied"]).exits(0).text;
    seen += &project.dice(&["init", &right]).exits(0).says("${env:SOURCE_PASSWORD}").text;
    seen += &project.dice(&["run", &right]).exits(2).text;
    seen += &project.dice(&["copy", "a", "b", &right]).exits(2).text;
    seen += &project.dice(&["copy", "host=127.0.0.1 password=canary", "out"]).exits(2).text;
    seen += &project.dice(&["copy", "postgres://127.0.0.1/db?password=x@canary", "out"]).exits(2).text;
    assert!(!seen.contains("canary"), "{seen}");
    let mut grep = std::process::Command::new("grep");
    grep.args(["-r", "canary"]).args([project.path("home"), project.path("copied"), target.0.path().into()]);
    Outcome::from(grep.output().unwrap()).exits(1);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn select_is_enough_and_hidden_rows_are_not_deletes() {
    let (source, target, mut project) =
        mirror::<Folder>(&format!("{ONE_ROW} INSERT INTO t VALUES (2); CREATE ROLE reader LOGIN"));
    project.job["source"] = source.config_as("reader", Postgres::port());
    project.sync();
    source.sql("ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY some_rows ON t USING (id = 1)");
    project.run(&[]).exits(1).says("row-level security").says("allow_row_security");
    assert_eq!(target.table("t"), ["1", "2"]);
    project.job["source"]["allow_row_security"] = json!(true);
    project.sync();
    assert_eq!(target.table("t"), ["1"]);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_query_cannot_write() {
    let (source, _target, mut project) = mirror::<Folder>(&format!(
        "{ONE_ROW} CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM t RETURNING id'"
    ));
    project.job["source"]["query"] = json!("SELECT wipe()");
    project.job["source"]["table"] = json!("q");
    project.run(&[]).exits(1).says("read-only transaction");
    assert_eq!(source.table("t"), ["1"]);
}

#[test]
#[ignore = "needs Postgres: use tests/run"]
fn a_role_with_one_connection_is_enough() {
    let tables: String =
        (0..12).map(|i| format!("CREATE TABLE t{i} AS SELECT 1; GRANT SELECT ON t{i} TO PUBLIC;")).collect();
    let (source, _target, mut project) =
        mirror::<Folder>(&format!("{tables} CREATE ROLE frugal LOGIN CONNECTION LIMIT 1"));
    project.job["source"] = source.config_as("frugal", Postgres::port());
    assert_eq!(project.sync().table_names().len(), 12);
}
