//! The file layer: for each job and table, immutable Parquet files and numbered commits on an
//! object store. `docs/layer.md` describes the format.

mod bookmark;
mod checkpoint;
mod draft;
mod epoch;
mod hash;
pub mod index;
mod job;
mod manifest;
mod store;
mod table;
mod version;
mod withheld;

pub use bookmark::{Bookmark, Buckets, Members, Pace, Reject, Watermark};
pub use checkpoint::Checkpoint;
pub use draft::{Draft, Outcome, PartWriter};
pub use epoch::Claim;
pub use hash::RowHasher;
pub use job::{JobLayer, Layer, Lease};
pub use manifest::{Counts, Definition, Manifest, Operation};
pub use table::Table;
pub use version::TableVersion;
pub use withheld::{Withheld, WithheldRow};

#[cfg(test)]
mod tests;
