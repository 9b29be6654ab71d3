use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use dice_job_spec::{PartitionRange, PartitionUnit};
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{BatchStream, Error, ErrorKind, OutOfRange, RecordBatch, Result, RowIds, Schema, WriteMode};

/// A system that is kept up to date from the layer.
///
/// Each write is atomic: readers see the rows and the marker change together or not at all. It fails with
/// [`ErrorKind::Conflict`] unless the table is still as [`Delivery::found`] says. After any other error it may
/// or may not have happened, and `inspect` tells which.
#[async_trait]
pub trait Target: Send + Sync {
    fn naming(&self) -> Naming;

    /// Whether it partitions and clusters tables, and so gets [`TargetTable::layout`].
    fn has_layout(&self) -> bool {
        false
    }

    /// Connects, and returns where tables go, in the terms of [`crate::Catalog::identity`]: the database's
    /// identity and the schema. `None` where no source could be the same place.
    async fn locate(&self) -> Result<Option<(String, String)>>;

    /// Ends whatever an earlier epoch of this layer still has open, so that a stalled writer blocks nobody.
    async fn evict(&self, _writer: Writer) -> Result<()> {
        Ok(())
    }

    /// Says what is in a table's place now. Changes nothing.
    async fn inspect(&self, table: &str) -> Result<Found>;

    /// Makes the table hold exactly the rows of `version`.
    async fn replace(&self, delivery: Delivery, version: Arc<dyn Version>) -> Result<Receipt>;

    /// Applies the net changes since the marker. The table may have gained or widened columns since. Fails with
    /// [`ErrorKind::Drift`] if the rows are not as the marker says, or it cannot change its columns in place.
    async fn merge(&self, delivery: Delivery, net: Net) -> Result<Receipt>;

    /// Fails with [`ErrorKind::Data`] if a delivery would refuse any of these rows. Changes nothing.
    async fn try_rows(&self, table: &TargetTable, rows: RecordBatch) -> Result<()>;

    /// The SQL that would deliver what is due, or later changes, from a target whose statements cost money.
    /// Changes nothing.
    async fn statements(&self, _table: &TargetTable, _due: Option<Work>) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Offered by targets that gain from loading a new table while the source is still being read.
    fn early_loader(&self) -> Option<&dyn EarlyLoader> {
        None
    }
}

#[async_trait]
pub trait EarlyLoader: Send + Sync {
    /// Creates a missing table from rows that are not committed yet. The permit comes once they are.
    async fn create(&self, delivery: Delivery, rows: BatchStream<'static>) -> Result<Receipt>;
}

/// The rules that a target has for names.
#[derive(Debug, Clone, Copy)]
pub struct Naming {
    /// Longer names are shortened, and end in a hash of the whole name.
    pub max_bytes: usize,
    pub tables_ignore_case: bool,
    pub columns_ignore_case: bool,
    /// These replace what the target refuses in a name.
    pub respell_table: fn(&str) -> String,
    pub respell_column: fn(&str) -> String,
}

impl Naming {
    /// Any name, as it is.
    pub const FREE: Self = Self {
        max_bytes: usize::MAX,
        tables_ignore_case: false,
        columns_ignore_case: false,
        respell_table: str::to_owned,
        respell_column: str::to_owned,
    };
}

/// The rows for [`Target::replace`] or [`Target::merge`].
pub enum Work {
    Replace(Arc<dyn Version>),
    Merge(Net),
}

/// One run's claim on a job's layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Writer {
    pub layer: Uuid,
    pub epoch: u64,
}

/// What is in a table's place.
#[derive(Debug, Clone, PartialEq)]
pub enum Found {
    Missing,
    /// Something that dice did not make, with its size in words, such as "12 rows".
    Foreign(String),
    /// `intact` is false where the table has plainly been altered since: emptied, or missing a column or file.
    Marked {
        marker: Box<Marker>,
        intact: bool,
    },
}

/// A target table's position, stored beside its rows.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    pub format: u32,
    pub job: String,
    /// The table's name in the job.
    pub table: String,
    /// The fingerprint of the source.
    pub source: String,
    pub layer: Uuid,
    pub generation: u64,
    pub commit: u64,
    /// Tells this commit from another with the same number, in a layer that was restored.
    pub commit_id: Uuid,
    /// A fingerprint of the [`TargetTable`] as it was written.
    pub shape: String,
    pub rows: u64,
    #[serde(default)]
    pub write: WriteMode,
    /// How many of the commit's rows the target refused, and the layer's note of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub withheld: Option<(u64, Segment)>,
}

impl Marker {
    pub const FORMAT: u32 = 1;

    /// Reads a stored record that holds a marker in its `marker` member.
    pub fn parse_record<T: serde::de::DeserializeOwned>(json: &[u8]) -> Result<T> {
        let damaged = |error| Error::new(ErrorKind::Damaged, format!("the table's marker is unreadable: {error}"));
        let remedy = "remove the table from the target, and it is loaded again";
        let record: serde_json::Value = serde_json::from_slice(json).map_err(|e| damaged(e).remedy(remedy))?;
        if record["marker"]["format"].as_u64() > Some(Self::FORMAT.into()) {
            return Err(Error::new(ErrorKind::Refused, "a newer dice wrote this table").remedy("upgrade dice"));
        }
        serde_json::from_value(record).map_err(|error| damaged(error).remedy(remedy))
    }
}

/// A table as a target is to hold it, under names that the target allows.
#[derive(Debug, Clone, Serialize)]
pub struct TargetTable {
    pub name: String,
    pub schema: Schema,
    pub out_of_range: OutOfRange,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<Layout>,
}

/// How the job wants a table's rows arranged. Columns are given by position.
#[derive(Debug, Clone, Serialize)]
pub struct Layout {
    pub partition_by: Option<usize>,
    pub partition_unit: PartitionUnit,
    pub partition_range: Option<PartitionRange>,
    pub cluster_by: Option<Vec<usize>>,
}

pub struct Delivery {
    pub table: TargetTable,
    /// What `inspect` said when the delivery was planned.
    pub found: Found,
    pub writer: Writer,
    /// A folder for files that have no name.
    pub scratch: PathBuf,
    /// Await this last, just before publishing. It gives the new marker once the rows are committed to the
    /// layer, and fails if this writer has been superseded.
    pub permit: BoxFuture<'static, Result<Marker>>,
}

impl Found {
    /// The compare of compare-and-swap: call it with what is there now, while holding the table's lock.
    pub fn expect(&self, now: &Found) -> Result<()> {
        let same = match (self, now) {
            (Found::Foreign(_), Found::Foreign(_)) => true,
            _ => self == now,
        };
        if same { Ok(()) } else { Err(Error::new(ErrorKind::Conflict, "another writer changed the table meanwhile")) }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Receipt {
    /// The values that `out_of_range` changed.
    pub out_of_range: u64,
    pub billing: Option<Billing>,
}

/// What a system that charges by the job did.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Billing {
    pub job_ids: Vec<String>,
    pub bytes_billed: u64,
    /// The partitions that a delivery wrote to or searched.
    pub partitions: u64,
}

/// A table as of one commit.
#[async_trait]
pub trait Version: Send + Sync {
    /// The rows that the table holds.
    fn live(&self) -> &RowIds;

    /// The Parquet files that hold them, and perhaps rows that have gone since.
    fn files(&self) -> &[DataFile];

    /// Streams the given columns of the given live rows: file by file, and by id within each.
    fn read(&self, rows: &RowIds, columns: &[usize]) -> BatchStream<'static>;

    /// The checked bytes of one of [`Self::files`].
    async fn file_bytes(&self, file: &DataFile) -> Result<Bytes>;

    /// Where other systems can read that file, if the layer is in a bucket.
    fn file_url(&self, file: &DataFile) -> Option<String>;
}

/// An immutable object of the layer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    /// Relative to the table's folder.
    pub path: String,
    pub bytes: u64,
    /// XXH3-64 of the content, in hex.
    pub checksum: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DataFile {
    pub segment: Segment,
    /// The ids of the file's rows, which it holds in ascending order.
    pub rows: RowIds,
    /// The mean size of a row where they are largest, by which readers size their batches.
    pub row_bytes: u64,
    /// Whether it cannot go to a target as it is: it holds a [`crate::special`] value, or the table has other columns now.
    pub needs_rewrite: bool,
    /// Which of its generation's schemas it was written with, counting from 0.
    pub schema: usize,
}

/// How one version of a table differs from an earlier one, with one change for each key.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    /// Rows of the later version whose key is new.
    pub inserted: RowIds,
    /// Rows of the later version whose key had other values.
    pub updated: RowIds,
    /// Rows of the earlier version that `updated` replaced.
    pub replaced: RowIds,
    /// Rows of the earlier version whose key is gone.
    pub deleted: RowIds,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.inserted.is_empty() && self.updated.is_empty() && self.deleted.is_empty()
    }
}

/// Changes, with the two versions from which their rows and previous values are read.
#[derive(Clone)]
pub struct Net {
    pub from: Arc<dyn Version>,
    pub to: Arc<dyn Version>,
    pub changes: Changes,
}
