//! Tokens, teams and grants.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::site::{Engine, Shop, Site, TestStore};
use crate::support::{Database, Outcome, Place, Postgres};

pub fn http_get(engine: &Engine, path: &str) -> String {
    let (mut stream, mut response) = (std::net::TcpStream::connect(engine.address()).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

/// Grants the shop's two places to the team `sales`, and returns a job of theirs.
fn granted_job(engine: &Engine, shop: &Shop) -> Value {
    engine.dice(&["connection", "add", "erp", shop.source.path.to_str().unwrap(), "--team", "sales"]).exits(0);
    engine
        .dice(&[
            "connection",
            "add",
            "lake",
            shop.target.0.path().to_str().unwrap(),
            "--team",
            "sales,hr",
            "--writable",
        ])
        .exits(0);
    json!({ "name": "shop", "team": "sales", "source": { "type": "sqlite", "connection": "erp" },
            "targets": [{ "type": "files", "connection": "lake", "path": "sales" }] })
}

#[test]
fn every_call_but_health_needs_a_token_that_is_still_good() {
    let site = Site::new(TestStore::sqlite());
    let engine = site.serve(&[]);
    assert!(http_get(&engine, "/healthz").contains(" 200 ") && http_get(&engine, "/").contains(" 401 "));
    for file in [site.path("home/admin.token"), site.store.url.clone().into()] {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    let token = engine.token("sales", "viewer");
    engine.dice_as(&token, &["job", "list"]).exits(0);
    for wrong in ["", "nonsense", &format!("{token}0")] {
        engine.dice_as(wrong, &["job", "list"]).exits(1).says("token");
    }
    assert!(!engine.json(&["token", "list"]).to_string().contains(token.rsplit('_').next().unwrap()));
    engine.dice(&["token", "revoke", &token]).exits(0);
    engine.dice_as(&token, &["job", "list"]).exits(1).says("revoked");

    let brief = engine.dice(&["token", "create", "--role", "admin", "--expires", "3s"]).exits(0).text;
    let heir = engine.dice_as(&brief, &["token", "create", "--role", "admin"]).exits(0).text;
    crate::support::eventually("it expires", || engine.dice_as(&heir, &["job", "list"]).text.contains("expired"));

    engine.dice(&["token", "revoke", &site.admin_token()]).exits(0);
    engine.stop();
    site.serve(&[]).dice(&["job", "list"]).exits(1).says("revoked");
    std::fs::remove_file(site.path("home/admin.token")).unwrap();
    site.serve(&[]).dice(&["job", "list"]).exits(0);
}

#[test]
fn a_mistyped_store_is_not_taken_for_a_file() {
    let site = Site::new(TestStore::sqlite());
    for store in ["firestore:project", "postgres:/ann:canary@db/meta", "host=db password=canary", "mysql://db"] {
        let refused = site.command(&["serve", "--listen", "127.0.0.1:0", "--store", store]).output().unwrap();
        assert!(!Outcome::from(refused).exits(2).says("a store is").text.contains("canary"));
    }
}

#[test]
fn another_address_needs_tls_or_a_proxy() {
    let site = Site::new(TestStore::sqlite());
    Outcome::from(site.command(&["serve", "--listen", "0.0.0.0:0"]).output().unwrap()).exits(2).says("--behind-proxy");
    assert!(!site.path("home").exists());
}

#[test]
#[ignore = "needs the certificates that tests/run makes"]
fn runs_work_over_tls() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let folder = std::path::PathBuf::from(std::env::var("DICE_TEST_CERTIFICATES").unwrap());
    let file = |name: &str| folder.join(name).display().to_string();
    let engine = site.serve(&["--tls-cert", &file("engine.crt"), "--tls-key", &file("engine.key")]);
    let job = site.write(&shop.job("shop", json!({})));
    engine.dice(&["job", "apply", &job, "--ca-cert", &file("other-ca.crt")]).exits(1).says("certificate");
    engine.dice(&["job", "apply", &job, "--ca-cert", &file("ca.crt")]).exits(0);
    engine.dice(&["job", "trigger", "shop", "--wait", "--ca-cert", &file("ca.crt")]).exits(0);
}

#[test]
fn a_role_and_a_team_bound_what_a_token_sees_and_does() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&[]);
    let file = site.write(&granted_job(&engine, &shop));
    let [viewer, editor, outsider] =
        [("sales", "viewer"), ("sales", "editor"), ("hr", "admin")].map(|(team, role)| engine.token(team, role));
    engine.dice_as(&outsider, &["job", "apply", &file]).exits(1).says("must be one of the token's: hr");
    engine.dice_as(&editor, &["job", "apply", &file]).exits(0);
    let run = engine.dice_as(&editor, &["job", "trigger", "shop", "--wait", "--json"]).exits(0).report["id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert_eq!(shop.target.table("sales/t"), ["1", "2"]);

    for verb in ["show", "history", "runs", "logs"] {
        engine.dice_as(&viewer, &["job", verb, "shop"]).exits(0);
        engine.dice_as(&outsider, &["job", verb, "shop"]).exits(2).says("there is no job shop");
    }
    for verb in ["trigger", "pause", "resume", "rollback", "delete", "plan", "approve"] {
        engine.dice_as(&viewer, &["job", verb, "shop"]).exits(1).says("needs the role editor");
        engine.dice_as(&outsider, &["job", verb, "shop"]).exits(2).says("there is no job shop");
    }
    for verb in ["runs", "logs", "cancel", "approve"] {
        engine.dice_as(&outsider, &["job", verb, "shop", &run]).exits(2).says("there is no run");
    }
    for list in [
        &["job", "list"][..],
        &["job", "runs"],
        &["job", "runs", "--filter", "team = sales"],
        &["audit", "--filter", "team = s*"],
    ] {
        assert_eq!(engine.dice_as(&outsider, &[list, &["--json"]].concat()).exits(0).report, json!([]), "{list:?}");
    }
    let connections = engine.dice_as(&outsider, &["connection", "list", "--json"]).exits(0).report;
    assert!(
        connections.as_array().unwrap().len() == 1
            && connections[0]["teams"] == json!(["hr"])
            && connections[0]["config"].is_null()
    );
    engine.dice_as(&outsider, &["connection", "preview", "erp", "t"]).exits(2).says("there is no connection erp");

    for command in [
        &["token", "list"][..],
        &["audit"],
        &["connection", "remove", "erp"],
        &["token", "create", "--role", "viewer", "--team", "sales"],
    ] {
        engine.dice_as(&editor, command).exits(1).says("needs the role admin");
    }
    engine.dice_as(&outsider, &["connection", "add", "root", "/", "--team", "hr"]).exits(1).says("admin of all teams");
    engine.dice_as(&outsider, &["token", "create", "--role", "admin", "--team", "*"]).exits(1).says("own teams");
    engine.dice_as(&outsider, &["token", "revoke", &editor]).exits(2);
    engine.dice_as(&outsider, &["token", "create", "--role", "editor", "--team", "hr"]).exits(0);
}

#[test]
fn an_editors_job_reaches_only_what_is_granted() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&[]);
    let (job, editor) = (granted_job(&engine, &shop), engine.token("sales", "editor"));
    engine.dice(&["connection", "add", "payroll", "payroll.db", "--team", "hr"]).exits(0);
    let with = |key: &str, value: Value| {
        let mut job = job.clone();
        job[key] = value;
        site.write(&job)
    };
    let query = json!({ "type": "sqlite", "connection": "erp", "query": "SELECT 1 AS a", "table": "q" });
    for (key, value, why) in [
        ("source", shop.source.config(), "source.url: only an admin"),
        ("source", json!({ "type": "sqlite", "url": "${env:SERVERS_OWN}" }), "source.url: only an admin"),
        ("targets", json!([{ "type": "files", "url": "out" }]), "targets.0.url: only an admin"),
        (
            "targets",
            json!([{ "type": "files", "connection": "lake", "adopt": true }]),
            "targets.0.adopt: only an admin",
        ),
        (
            "source",
            json!({ "type": "sqlite", "connection": "payroll" }),
            "no connection `payroll` is granted to team sales",
        ),
        ("source", json!({ "type": "sqlite", "connection": "none" }), "no connection `none` is granted to team sales"),
        ("targets", json!([{ "type": "sqlite", "connection": "erp" }]), "may only be read"),
        ("source", query.clone(), "grant of raw SQL"),
        ("overrides", json!({ "t": { "where": "1 = 1" } }), "grant of raw SQL"),
    ] {
        engine.dice_as(&editor, &["job", "apply", &with(key, value)]).exits(1).says(why);
    }

    // An admin's revision may be run by the team, but not brought back by it.
    engine.dice(&["job", "apply", &with("source", shop.source.config())]).exits(0);
    engine.dice_as(&editor, &["job", "trigger", "shop", "--wait"]).exits(0);
    let path = shop.source.path.to_str().unwrap();
    engine.dice(&["connection", "add", "erp", path, "--sql-team", "sales", "--replace"]).exits(0);
    engine.dice_as(&editor, &["job", "apply", &with("source", query)]).exits(0);
    engine.dice_as(&editor, &["job", "rollback", "shop"]).exits(1).says("only an admin");
    engine.wait("shop").exits(0);

    // A grant that is taken back stops the job, even if an admin applied it, and no rollback gets round that.
    engine.dice(&["job", "apply", &with("retries", json!(1))]).exits(0);
    engine.dice(&["connection", "add", "erp", path, "--replace"]).exits(0);
    engine.wait("shop").exits(1).says("no connection `erp` is granted to team sales");
    engine.dice(&["job", "rollback", "shop"]).exits(1).says("is granted to team sales");
}

#[test]
fn a_source_that_is_no_longer_reached_feeds_no_new_target() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&[]);
    let mut job = granted_job(&engine, &shop);
    let editor = engine.token("sales", "editor");
    engine.dice_as(&editor, &["job", "apply", &site.write(&job)]).exits(0);
    engine.wait("shop").exits(0);
    assert_eq!(engine.dice_as(&editor, &["rejects", "shop", "--json"]).exits(0).report, json!([]));

    engine.dice(&["connection", "add", "down", "missing.db", "--team", "sales"]).exits(0);
    (job["source"]["connection"], job["targets"][0]["path"]) = (json!("down"), json!("other"));
    engine.dice_as(&editor, &["job", "apply", &site.write(&job)]).exits(0);
    engine.wait("shop").exits(1).says("only once the source can be read");
    assert!(!shop.target.0.path().join("other").exists());
}

#[test]
fn a_deleted_jobs_name_does_not_hand_its_rows_to_another_team() {
    let (site, shop) = (Site::new(TestStore::sqlite()), Shop::new());
    let engine = site.serve(&[]);
    let mut job = granted_job(&engine, &shop);
    engine.apply(&job).exits(0);
    engine.wait("shop").exits(0);
    engine.dice(&["job", "delete", "shop"]).exits(0);

    // With the source down, pending commits would be delivered from the layer.
    engine.dice(&["connection", "add", "down", "missing.db", "--team", "hr"]).exits(0);
    (job["team"], job["source"]["connection"], job["targets"][0]["path"]) = (json!("hr"), json!("down"), json!("hr"));
    let editor = engine.token("hr", "editor");
    engine.dice_as(&editor, &["job", "apply", &site.write(&job)]).exits(0);
    assert_eq!(engine.dice_as(&editor, &["job", "runs", "shop", "--json"]).report, json!([]));
    engine.dice_as(&editor, &["job", "trigger", "shop", "--wait"]).exits(1).says("another team's job of this name");
    engine.dice_as(&editor, &["job", "plan", "shop"]).exits(2).says("another team's job of this name");
    assert!(!shop.target.0.path().join("hr").exists());
}

#[test]
#[ignore = "needs Postgres"]
fn a_connection_confines_schemas() {
    let (site, database) = (Site::new(TestStore::sqlite()), Postgres::new());
    database.sql(
        "CREATE SCHEMA sales; CREATE TABLE sales.orders AS SELECT 1 AS id; CREATE TABLE salaries AS SELECT 2 AS id",
    );
    let engine = site.serve(&[]);
    for (name, schema) in [("erp", "sales"), ("dwh", "marts")] {
        engine
            .dice(&[
                "connection",
                "add",
                name,
                database.config()["url"].as_str().unwrap(),
                "--team",
                "sales",
                "--schema",
                schema,
                "--writable",
            ])
            .exits(0);
    }
    let editor = engine.token("sales", "editor");
    let mut job = json!({ "name": "shop", "team": "sales", "source": { "type": "postgres", "connection": "erp", "tables": ["*.*", "salaries"] },
                          "targets": [{ "type": "postgres", "connection": "dwh", "schema": "public" }] });
    engine.dice_as(&editor, &["job", "apply", &site.write(&job)]).exits(2).says("allows only the schemas marts");
    job["targets"][0]["schema"].take();
    engine.dice_as(&editor, &["job", "apply", &site.write(&job)]).exits(0);
    engine.wait("shop").exits(1).says(r#"no table of the source matches \"salaries\""#);
    assert_eq!(
        database.query("SELECT tablename FROM pg_tables WHERE schemaname = 'marts'"),
        ["_dice_commits", "orders"]
    );
    assert!(
        !engine
            .dice_as(&editor, &["connection", "tables", "erp"])
            .exits(0)
            .says("sales.orders")
            .text
            .contains("salaries")
    );
    for table in ["salaries", "pg_catalog.pg_authid"] {
        engine.dice_as(&editor, &["connection", "preview", "erp", table]).exits(2).says("has no table");
    }
}
