//! BigQuery beyond the conformance suites. `docs/connectors/bigquery.md` says how to point these tests at a real
//! project in place of the emulator.

mod access;
mod fixture;
mod interruptions;
mod jobs;
mod proxy;
mod reading;
mod tables;
mod types;

pub use fixture::BigQuery;
use serde_json::{Value, json};

use crate::support::{Database, Outcome, Place, Project, Sqlite};

/// More than go as a query parameter.
const MANY: u32 = 6000;

/// SQLite's spelling of a table `n` with the numbers `i` in a range.
fn numbers(first: u32, last: u32) -> String {
    format!("WITH RECURSIVE n(i) AS (SELECT {first} UNION ALL SELECT i + 1 FROM n WHERE i < {last})")
}

/// A table `t` of an id, a day and some text, mirrored to BigQuery in daily partitions. `day` is SQL over `i`.
fn daily(target: Value, rows: u32, day: &str) -> (Sqlite, Project) {
    let source = Sqlite::new();
    source.sql("CREATE TABLE t (id integer PRIMARY KEY, d date, v text)");
    add_days(&source, 1, rows, day);
    let mut project = Project::new(source.config(), &[target]);
    project.job["defaults"] = json!({ "partition_by": "d" });
    (source, project)
}

fn add_days(source: &Sqlite, first: u32, last: u32, day: &str) {
    let row = format!("i, date('2000-01-01', ({day}) || ' days'), 'row ' || i");
    source.sql(&format!("{} INSERT INTO t SELECT {row} FROM n", numbers(first, last)));
}

/// What the first target of the first table reported.
fn delivery(outcome: &Outcome) -> &Value {
    &outcome.report["tables"][0]["targets"][0]
}
