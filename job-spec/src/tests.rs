use std::path::Path;

use crate::*;

const JOB: &str = r#"{
  "name": "shop",
  "source": { "type": "postgres",
              "url": "postgres://ann:canary@db/shop",
              "tables": ["*"] },
  "defaults": { "max_deletes": "10%" },
  "targets": [{ "type": "files",
                "url": "out" }]
}"#;

fn parse(text: &str) -> Result<Job, Problems> {
    Job::parse(text, &Variables::from([("env".to_owned(), "te\"st".to_owned())]))
}

#[test]
fn each_mistake_is_reported_at_its_line_without_the_password() {
    for (from, to, line, message) in [
        ("\"tables\"", "\"tabels\"", 5, "unknown key `tabels`; did you mean `tables`?"),
        ("\"url\": \"postgres", "\"urll\": \"postgres", 4, "did you mean `url`?"),
        ("\"postgres\"", "\"postgress\"", 3, "unknown value `postgress`; did you mean `postgres`?"),
        ("\"defaults\"", "\"default\"", 6, "did you mean `defaults`?"),
        ("[\"*\"]", "\"postgres://a:canary@b\"", 5, "expected a list"),
        ("\"10%\"", "\"110%\"", 6, "expected a share"),
        ("\"max_deletes\": \"10%\"", "\"types\": {\"a\": \"decimal(2,5)\"}", 6, "is not a type"),
        ("\"max_deletes\": \"10%\"", "\"changes\": \"dif\"", 6, "did you mean `diff`?"),
        ("\"max_deletes\": \"10%\"", "\"rename\": \"x\"", 6, "names one table"),
        ("\"out\"", "\"out\", \"url\": \"again\"", 8, "given twice"),
        ("\"out\"", "\"${var:folder}\"", 8, "pass --var folder=VALUE"),
        ("\"out\"", "\"${HOME}/out\"", 8, "a reference must be"),
        ("\"out\"", "\"out\", \"table_name\": \"{tabel}\"", 8, "a pattern is"),
        ("\"url\": \"out\"", "\"connection\": \"lake\", \"path\": \"a/../..\"", 8, "below the connection's root"),
        ("\"shop\",", "\"../shop\",", 2, "up to 100 letters"),
        ("\"name\": \"shop\",", "", 1, "missing key `name`"),
        ("\"tables\": [\"*\"]", "\"query\": \"SELECT 1\"", 5, "needs `table`"),
        ("\"defaults\"", r#""schedule": {"cron": "0 0 6 * * *"}, "defaults""#, 6, "expected five fields"),
        ("\"defaults\"", r#""schedule": {"cron": "61 * * * *"}, "defaults""#, 6, "not a cron expression"),
        ("\"defaults\"", r#""schedule": {"cron": "0 0 30 2 *"}, "defaults""#, 6, "no such day"),
        (
            "\"defaults\"",
            r#""schedule": {"cron": "@daily", "timezone": "europe/berlin"}, "defaults""#,
            6,
            "`Europe/Berlin`?",
        ),
        ("\"defaults\"", r#""schedule": {"cron": "@daily", "every": "1h"}, "defaults""#, 6, "give one of"),
        ("\"defaults\"", r#""schedule": {"every": "15M"}, "defaults""#, 6, "expected whole seconds"),
        ("\"defaults\"", r#""schedule": {"every": "0s"}, "defaults""#, 6, "expected whole seconds"),
        ("\"defaults\"", r#""schedule": {"after": ["shop"]}, "defaults""#, 6, "a cycle"),
        ("db/shop\"", "db/shop", 5, "not valid JSON"),
        ("canary@", "canary\\q@", 4, "not valid JSON"),
    ] {
        let problems = parse(&JOB.replacen(from, to, 1)).expect_err(to);
        let shown = problems.to_string();
        assert!(shown.contains(message) && problems.0[0].line == line, "{to}: {shown}");
        assert!(!shown.contains("canary"), "{shown}");
    }
}

#[test]
fn oversized_and_deeply_nested_files_are_refused() {
    assert!(parse(&" ".repeat(MAX_FILE_BYTES + 1)).unwrap_err().to_string().contains("limit of 4 MiB"));
    assert!(parse(&"[".repeat(100_000)).unwrap_err().to_string().contains("recursion limit"));
}

#[test]
fn a_variable_stays_text() {
    let job = parse(&format!("\u{feff}{}", JOB.replace("\"out\"", "\"out/${var:env}\""))).unwrap();
    assert_eq!(serde_json::to_value(&job).unwrap()["targets"][0]["url"], "out/te\"st");
    assert!(!format!("{job:?}").contains("canary"));
}

#[test]
fn the_most_specific_override_wins_setting_by_setting() {
    let overrides = r#""overrides": {
        "orders": { "where": "exact" },
        "ord*": { "where": "long", "key": ["long"] },
        "*": { "where": "any", "key": ["any"], "changes": "full" } }, "defaults""#;
    let job = parse(&JOB.replace("\"defaults\"", overrides)).unwrap();
    let settings = job.settings(&["orders".into(), "public.orders".into()]);
    assert_eq!(settings.filter.as_deref(), Some("exact"));
    assert_eq!(settings.key, Some(vec!["long".into()]));
    assert_eq!(settings.changes, Some(ChangeDetection::Full));
    assert_eq!(settings.max_deletes, Some(MaxDeletes::Percent(10.0)));
}

#[test]
fn a_connection_supplies_the_url() {
    let connections = r#"{ "lake": { "type": "files", "url": "/data/" }, "erp": { "type": "sqlite", "url": "a" } }"#;
    let connections = Connections::parse(connections, &Variables::new()).unwrap();
    let using = |name: &str| {
        let mut job = parse(&JOB.replace("\"url\": \"out\"", &format!(r#""connection": "{name}", "path": "shop""#)))
            .expect("the job is valid");
        connections.apply(&mut job).map(|()| serde_json::to_value(&job).unwrap()["targets"][0]["url"].clone())
    };
    assert_eq!(using("lake").unwrap(), "/data/shop");
    assert!(using("lakes").unwrap_err().contains("did you mean `lake`"));
    assert!(using("erp").unwrap_err().contains("has type `sqlite`"));
}

#[test]
fn reach_finds_passwords_paths_and_privileges() {
    let reach = parse(JOB).unwrap().reach();
    assert!(reach.passwords[0].starts_with("source.url holds a password") && !reach.passwords[0].contains("canary"));
    for (url, holds) in [
        (r#"u:pa\"ss@h/db"#, true),
        (r"u:pass\\@h/db", true),
        ("my user:pa/ss@h/db", true),
        ("u:${env:A}x@h/db", true),
        ("u@h/db?pass%77ord=x", true),
        ("${env:U}:${env:A}@h:5432/db?password=${file:/a}", false),
        ("u@h:5432/db?sslmode=require", false),
    ] {
        assert_eq!(
            parse(&JOB.replace("ann:canary@db/shop", url)).unwrap().reach().passwords.len(),
            usize::from(holds),
            "{url}"
        );
    }
    assert_eq!(reach.privileged, ["source.url", "targets.0.url"]);
    assert_eq!((reach.relative, reach.raw_sql), (vec!["targets.0.url".to_owned()], false));

    let login = |login: &str| parse(&JOB.replace(":canary@db/shop\"", login)).unwrap().reach();
    assert_eq!(login(r#"@db/shop", "password": "x${env:A}""#).passwords.len(), 1);
    assert!(login(r#"@db/shop", "password": "${env:A}""#).passwords.is_empty());
    assert_eq!(login(r#"@db/shop?sslrootcert=ca.crt", "password": "${file:pw}""#).relative.len(), 3);
    assert!(parse(&JOB.replace("\"max_deletes\"", "\"where\"")).unwrap().reach().raw_sql);
}

#[test]
fn generated_files_match_the_types() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    for (file, generated) in [
        ("job-configs/schema/job.schema.json", format!("{:#}\n", json_schema())),
        ("docs/job-reference.md", reference_page()),
    ] {
        if std::env::var_os("UPDATE_GENERATED").is_some() {
            std::fs::write(root.join(file), &generated).unwrap();
        }
        let current = std::fs::read_to_string(root.join(file)).unwrap() == generated;
        assert!(current, "{file} is out of date; run UPDATE_GENERATED=1 cargo test -p dice-job-spec");
    }
}

fn with_bigquery(keys: &str) -> Result<Job, Problems> {
    parse(&JOB.replace("\"files\"", "\"bigquery\"").replace("\"url\": \"out\"", keys))
}

#[test]
fn bigquery_keys_are_checked_before_they_reach_a_url() {
    for (keys, message) in [
        (r#""dataset": "d""#, "missing key `project`"),
        (r#""project": "p""#, "missing key `dataset`"),
        (r#""project": "p/../q", "dataset": "d""#, "expected a project's id"),
        (r#""project": "p", "dataset": "d`x""#, "use letters"),
        (r#""project": "p", "dataset": "d", "endpoint": "http://example.com""#, "expected an https:// URL"),
        (r#""project": "p", "dataset": "d", "endpoint": "http://127.0.0.1:1@example.com""#, "expected an https:// URL"),
        (r#""project": "p", "dataset": "d", "staging": "gs://b/*""#, "expected gs://BUCKET/FOLDER"),
        (r#""project": "p", "dataset": "d", "credentials": "{\"private_key\": \"canary\"}""#, "expected a reference"),
        (r#""project": "p", "dataset": "d", "labels": {"dice-commit": "9"}"#, "reserved"),
        (r#""connection": "c", "project": "p""#, "give `project` or `connection`"),
        (r#""connection": "c", "endpoint": "https://example.com""#, "brings its own endpoint"),
        (r#""connection": "c", "staging": "gs://b""#, "brings its own staging"),
        (r#""connection": "c", "billing_project": "p""#, "brings its own billing_project"),
        (r#""connection": "c", "impersonate": "a@b""#, "brings its own impersonate"),
        (r#""connection": "c", "credentials": "${env:KEY}""#, "brings its own credentials"),
    ] {
        let shown = with_bigquery(keys).expect_err(keys).to_string();
        assert!(shown.contains(message) && !shown.contains("canary"), "{keys}: {shown}");
    }
}

#[test]
fn bigquery_is_privileged_unless_a_connection_confines_it() {
    let reach = with_bigquery(r#""project": "p", "dataset": "d", "credentials": "${file:key.json}""#).unwrap().reach();
    assert_eq!(
        (&reach.privileged[1], reach.relative),
        (&"targets.0.project".into(), vec!["targets.0.credentials".into()])
    );

    let mut job = with_bigquery(r#""connection": "c""#).unwrap();
    assert_eq!(job.reach().privileged, ["source.url"]);
    let text =
        r#"{"type": "bigquery", "project": "p", "credentials": "${file:k}", "staging": "gs://b", "schemas": ["d"]}"#;
    let connection = Connection::parse(text).unwrap();
    assert_eq!(connection.reach().relative, ["credentials"]);
    Connections([("c".into(), connection)].into()).apply(&mut job).unwrap();
    let filled = serde_json::json!({ "type": "bigquery", "project": "p", "dataset": "d", "credentials": "${file:k}", "staging": "gs://b", "connection": "c" });
    assert_eq!(serde_json::to_value(&job.targets[0]).unwrap(), filled);

    for wrong in
        [r#"{"type": "bigquery"}"#, r#"{"type": "files", "url": "a", "project": "p"}"#, &text.replace("staging", "url")]
    {
        assert!(Connection::parse(wrong).is_err(), "{wrong}");
    }
}
