use std::collections::BTreeSet;
use std::path::PathBuf;

use async_trait::async_trait;
use dice_job_spec::TableSettings;
use serde::{Deserialize, Serialize};

use crate::{BatchStream, Billing, Error, Result, Schema, Summary, Tracking, TrackingWish, Window};

/// A system that rows are read from. It is never written to.
#[async_trait]
pub trait Source: Send + Sync {
    /// Connects, and lists the tables that the job selects.
    async fn discover(&self) -> Result<Catalog>;

    /// Whether the job selects a table seen in an earlier run. Needs no connection.
    fn selects(&self, table: &SourceTable) -> bool;

    /// Whether all rows can be read again, so that a target can be rebuilt if the layer is lost.
    fn can_read_again(&self) -> bool;

    /// Fixes the moment at which a table is read, and plans its splits.
    async fn open(&self, request: &ReadRequest) -> Result<Box<dyn Snapshot>>;
}

/// A table at one moment. Its splits together hold each row once.
#[async_trait]
pub trait Snapshot: Send + Sync {
    fn schema(&self) -> &Schema;

    /// The columns that `exclude_columns` left out.
    fn excluded(&self) -> &[String];

    fn estimated_rows(&self) -> Option<u64>;

    /// Equal to an earlier snapshot's stamp only if the same request is sure to give the same rows, which are
    /// then not read again.
    fn stamp(&self) -> Option<String> {
        None
    }

    /// Which of several ways of reading is taken, and why.
    fn method(&self) -> Option<String> {
        None
    }

    /// How it sorts rows into buckets, if [`ReadRequest::tracking`] asked for that and it can.
    fn tracking(&self) -> Option<Tracking> {
        None
    }

    /// Each bucket's summary, by its number. `None` if it could not be compared with one as of the mark `since`.
    async fn summarise(&self, _since: u64) -> Result<Option<Vec<Summary>>> {
        Ok(None)
    }

    /// After [`Self::summarise`]: makes the splits hold only these buckets, which are in order.
    fn narrow(&mut self, _buckets: &[u32]) {}

    /// Makes the splits hold only the window's rows, and says whether it could.
    fn restrict(&mut self, _window: &Window) -> bool {
        false
    }

    /// Whether a split's stream goes on after an error that has [`Error::bad_rows`].
    fn outlasts_bad_rows(&self) -> bool {
        false
    }

    /// Does whatever must come before the splits and costs time or money. A plan does not call it.
    async fn start(&mut self) -> Result<()> {
        Ok(())
    }

    /// What [`Self::start`] was charged.
    fn billing(&self) -> Option<Billing> {
        None
    }

    fn splits(&self) -> &[Split];

    /// Streams one split. Several may be read at once; the source makes them wait if it must.
    async fn read<'a>(&'a self, split: &Split) -> Result<BatchStream<'a>>;

    /// Proves that nothing was hidden from the splits that were read. Until this succeeds, a row
    /// that was not seen must not be taken for deleted.
    async fn finish(&self) -> Result<()>;
}

/// A part of a table, in terms that only its source understands.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Split(pub serde_json::Value);

#[derive(Debug, Clone)]
pub struct Catalog {
    /// Tells this source from any other, whatever address or login reaches it. Holds no secret.
    pub identity: String,
    pub tables: Vec<SourceTable>,
    /// The tables that exist and that the job does not select.
    pub others: Vec<SourceTable>,
    /// Entries of the job's `tables` that match nothing, each with its error.
    pub unmatched: Vec<(String, Error)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceTable {
    /// What the job calls it: `orders` in the default schema, otherwise `sales.orders`.
    pub name: String,
    pub schema: String,
    pub table: String,
    /// The SQL that makes the table, where it is a query.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub query: Option<String>,
    /// A view or a single partition, which no glob matches.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_name_only: bool,
}

impl SourceTable {
    /// The names by which `overrides` may refer to it.
    pub fn names(&self) -> [String; 2] {
        [self.name.clone(), format!("{}.{}", self.schema, self.table)]
    }
}

#[derive(Debug, Clone)]
pub struct ReadRequest {
    pub table: SourceTable,
    /// The source applies `key`, `where`, `exclude_columns` and `types`.
    pub settings: TableSettings,
    /// The schema of the last commit. A source that chooses types by looking at values keeps to it.
    pub known: Option<Schema>,
    /// Columns that the settings name for this table alone, so that a missing one is a mistake.
    pub required: Vec<String>,
    /// Columns for which an earlier attempt ended with [`Error::needs_text`].
    pub as_text: BTreeSet<String>,
    pub tracking: TrackingWish,
    /// A folder for files that have no name.
    pub scratch: PathBuf,
}

impl ReadRequest {
    pub fn new(table: SourceTable, settings: TableSettings) -> Self {
        Self {
            table,
            settings,
            known: None,
            required: Vec::new(),
            as_text: BTreeSet::new(),
            tracking: TrackingWish::default(),
            scratch: std::env::temp_dir(),
        }
    }
}
