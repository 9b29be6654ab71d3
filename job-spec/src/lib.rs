//! The job file: its types, their validation without I/O, and the JSON Schema generated from them.

mod bigquery;
mod connection;
mod document;
mod endpoint;
mod job;
mod logical_type;
mod policies;
mod problem;
mod reach;
mod reference;
mod schedule;
mod settings;
mod span;
mod template;
mod validate;

pub use bigquery::{
    BigQueryOptions, BigQuerySource, BigQueryTarget, Priority, ReadMethod, is_dataset, is_emulator, split_gcs_url,
};
pub use connection::{Connection, Connections};
pub use document::{MAX_FILE_BYTES, Variables};
pub use endpoint::*;
pub use job::Job;
pub use logical_type::LogicalType;
pub use policies::{DiffInSource, Lookback, OnBadRow, OnSchemaChange, Reconcile};
pub use problem::{Problem, Problems, nearest};
pub use reach::{ConnectionUse, DEFAULT_MAX_CONNECTIONS, Reach};
pub use reference::{json_schema, reference_page};
pub use schedule::{Calendar, Schedule, time_zone};
pub use settings::{
    ChangeDetection, MaxDeletes, OutOfRange, PartitionRange, PartitionUnit, TableSettings, glob_matches, is_glob,
};
pub use span::Span;
pub use template::{Piece, Template, redact, replace_password};
pub use validate::{NAME_RULE, is_name};

#[cfg(test)]
mod tests;
