//! The job file: its types, their validation without I/O, and the JSON Schema generated from them.

mod connection;
mod document;
mod endpoint;
mod job;
mod logical_type;
mod problem;
mod reference;
mod settings;
mod template;
mod validate;

pub use connection::{Connection, Connections};
pub use document::{MAX_FILE_BYTES, Variables};
pub use endpoint::*;
pub use job::Job;
pub use logical_type::LogicalType;
pub use problem::{Problem, Problems, nearest};
pub use reference::{json_schema, reference_page};
pub use settings::{ChangeDetection, MaxDeletes, OutOfRange, TableSettings, glob_matches, is_glob};
pub use template::{Piece, Template, redact, replace_password};

#[cfg(test)]
mod tests;
