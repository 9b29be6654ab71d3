//! The end-to-end and conformance suites, in one binary because each takes a while to link.
//! Tests that need a server are `#[ignore]`d, and `tests/run` includes them.

mod bad_rows;
mod bigquery;
mod cli;
mod conformance;
mod cursor;
mod faults;
mod files;
mod postgres;
mod server;
mod sqlite;
mod support;
