//! Has the database summarise its rows bucket by bucket, so that only the buckets that differ need be read.

use dice_core::{Summary, Tracking, fingerprint};
use itertools::Itertools;

use crate::{Relation, SourceDialect};

/// The SQL of one way to sort a relation's rows into buckets. `C` is the dialect's codec.
pub trait Summariser<C>: Send + Sync {
    fn tracking(&self) -> Tracking;

    /// What is selected after a row's own values: its bucket, and perhaps its checksum.
    fn columns(&self) -> Vec<(String, C)>;

    /// Queries that together give three integers for each bucket that has rows: its number and its [`Summary`].
    /// `None` if that could not be compared with a summary as of the mark `since`.
    fn summaries(&self, since: u64) -> Option<Vec<String>>;

    /// Queries that together give `values` for each row of the buckets, which are in order. No bucket is in two.
    fn fetch(&self, values: &str, buckets: &[u32]) -> Vec<String>;
}

/// Buckets by a hash of the key, so that no order or collation matters. Works on anything that can be selected.
pub struct Checksums<C> {
    tracking: Tracking,
    rows: String,
    bucket: String,
    checksum: String,
    integer: C,
}

impl<C> Checksums<C> {
    /// `None` if the dialect has no checksum.
    pub fn new<D: SourceDialect<Codec = C>>(
        relation: &Relation,
        values: &[String],
        identity: &[usize],
        (buckets, seed): (u32, u64),
    ) -> Option<Self> {
        let key = identity.iter().map(|&i| values[i].clone()).collect_vec();
        let (bucket, checksum) = (format!("MOD({}, {buckets})", D::checksum(&key, 0)?), D::checksum(values, seed)?);
        Some(Self {
            tracking: Tracking { basis: fingerprint(&(&bucket, &checksum)), mark: seed, has_checksums: true },
            rows: format!("{} WHERE {}", relation.from, relation.filter),
            bucket,
            checksum,
            integer: D::INTEGER,
        })
    }
}

impl<C: Clone + Send + Sync> Summariser<C> for Checksums<C> {
    fn tracking(&self) -> Tracking {
        self.tracking.clone()
    }

    /// With each row, so that what is recorded is the checksum of the very values that were read.
    fn columns(&self) -> Vec<(String, C)> {
        vec![(self.bucket.clone(), self.integer.clone()), (self.checksum.clone(), self.integer.clone())]
    }

    /// A sum, because changes to two equal rows would cancel out under XOR.
    fn summaries(&self, _since: u64) -> Option<Vec<String>> {
        let Self { rows, bucket, checksum, .. } = self;
        let sum = format!("CAST(MOD(SUM({checksum}), {}) AS BIGINT)", Summary::MODULUS);
        Some(vec![format!("SELECT {bucket}, COUNT(*), {sum} FROM {rows} GROUP BY {bucket}")])
    }

    fn fetch(&self, values: &str, buckets: &[u32]) -> Vec<String> {
        let select =
            format!("SELECT {values} FROM {} AND {} IN ({})", self.rows, self.bucket, buckets.iter().join(", "));
        Vec::from_iter((!buckets.is_empty()).then_some(select))
    }
}
