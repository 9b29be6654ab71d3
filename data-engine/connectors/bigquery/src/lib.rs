//! BigQuery as source and target. `docs/connectors/bigquery.md` describes what both do, and what that costs.

mod api;
mod source;
mod sql;
mod target;
mod types;

pub use api::BigQuery;
pub use source::BigQuerySource;
pub use target::BigQueryTarget;
