//! What every part of the data engine shares: types and their Arrow encoding, errors, and the
//! traits that connectors implement.

mod builder;
mod conform;
mod error;
mod format;
mod parse;
mod partial;
mod row_ids;
mod schema;
mod secret;
pub mod short_text;
mod source;
pub mod special;
mod target;
mod value;

pub use arrow_array::RecordBatch;
pub use builder::{BATCH_BYTES, BATCH_ROWS, BatchBuilder, ColumnBuilder, Unfit, Values, recast};
pub use conform::{conform, constant};
pub use dice_job_spec::{LogicalType, OutOfRange, WriteMode};
pub use error::{BadRow, Error, ErrorKind, Result};
pub use parse::significant_digits;
pub use partial::{MAX_BUCKETS, Summary, Tracking, TrackingWish, Window};
pub use row_ids::RowIds;
pub use schema::{Column, NativeType, Schema, fingerprint};
pub use secret::{Secret, resolve, resolve_path, resolve_with};
pub use source::*;
pub use target::*;
pub use value::{Cells, Storage, Value, batch_bytes};

/// Rows in the Arrow encoding of a [`Schema`]. An error ends the stream, but see
/// [`Snapshot::outlasts_bad_rows`]; a stream that ends without one is complete.
pub type BatchStream<'a> = futures::stream::BoxStream<'a, Result<RecordBatch>>;

/// Runs blocking work off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

#[cfg(test)]
mod tests;
