//! What all SQL databases share: choosing tables and columns, reading splits over pooled connections,
//! and staging, merging and marking deliveries. A database supplies a dialect and a codec.

mod pool;
pub mod selection;
mod snapshot;
mod source;
mod summary;
mod target;

use async_trait::async_trait;
use dice_core::Result;

pub use source::{Described, Listing, Relation, SourceDialect, SqlSource};
pub use summary::Summariser;
pub use target::{Existing, MARKER_TABLE, SqlTarget, TableName, TargetDialect, TypedColumn};

/// A database that can be connected to.
#[async_trait]
pub trait Database: Send + Sync + 'static {
    /// One connection. Dropping it stops what it is doing and rolls back.
    type Session: Send + 'static;

    fn max_connections(&self) -> usize;

    async fn connect(&self) -> Result<Self::Session>;

    /// Runs statements that take no values, and returns the rows that the last one changed.
    async fn execute(&self, session: &mut Self::Session, sql: &str) -> Result<u64>;

    /// The first value of a query's one row.
    async fn integer(&self, session: &mut Self::Session, sql: &str) -> Result<i64>;

    /// Whether an idle connection has been closed from the other end.
    fn is_closed(_session: &Self::Session) -> bool {
        false
    }

    fn quote(name: &str) -> String {
        format!("\"{}\"", name.replace('"', "\"\""))
    }
}
