//! The terms in which a source is asked for only a part of a table.

use serde::{Deserialize, Serialize};

use crate::Column;

/// The most buckets that a source may sort a table's rows into.
pub const MAX_BUCKETS: u32 = 1 << 20;

/// Whether rows are to be sorted into buckets, so that a later run can fetch only the buckets that differ.
#[derive(Debug, Clone, Copy, Default)]
pub struct TrackingWish {
    /// By the database's own record of row versions, which costs little.
    pub by_versions: bool,
    /// However small the table.
    pub at_any_size: bool,
    /// Otherwise by checksums of values: in this many buckets, with this seed.
    pub by_checksums: Option<(u32, u64)>,
}

/// How a snapshot sorts rows into buckets. Each of its batches then ends in further Int64 columns: the row's bucket
/// and, with checksums, the row's checksum.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tracking {
    /// Summaries can be compared only while this stays the same.
    pub basis: String,
    /// Row versions from this one on may be missing from the snapshot. With checksums, their seed.
    pub mark: u64,
    pub has_checksums: bool,
}

/// What a bucket holds. It is unchanged if this is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub rows: u32,
    /// The sum of its rows' checksums. Without those, 1 if it has a version from the earlier mark on, and else 0.
    pub checksum: u64,
}

impl Summary {
    /// Checksums and their sums stay below this, so that they fit a signed integer.
    pub const MODULUS: u64 = 1 << 62;
    /// Equals no bucket's, so that the bucket is fetched again.
    pub const UNKNOWN: Self = Self { rows: u32::MAX, checksum: u64::MAX };
}

/// The rows whose cursor lies between two values, both included, or is NULL.
#[derive(Debug, Clone)]
pub struct Window {
    pub column: Column,
    /// In the canonical text of the column's type, so never with a quote in them.
    pub from: Option<String>,
    pub to: Option<String>,
}

impl Window {
    /// As SQL, given the column's and a way to write a value.
    pub fn condition(&self, column: &str, literal: impl Fn(&str) -> String) -> String {
        let bounds = [(">=", &self.from), ("<=", &self.to)].into_iter();
        let tests = bounds
            .filter_map(|(operator, bound)| Some(format!("{column} {operator} {} AND ", literal(bound.as_ref()?))));
        format!("({}1 = 1 OR {column} IS NULL)", tests.collect::<String>())
    }
}
