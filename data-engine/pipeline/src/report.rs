use dice_core::{Billing, DataFile, Error, ErrorKind, RowIds, Version};
use dice_layer::Counts;
use serde::{Deserialize, Serialize};

/// In rising order of what a whole takes from its parts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Succeeded,
    Held,
    Failed,
    Cancelled,
}

impl Status {
    pub(crate) fn of(error: &Option<Error>) -> Self {
        match error.as_ref().map(|error| error.kind) {
            None => Self::Succeeded,
            Some(ErrorKind::Held) => Self::Held,
            Some(ErrorKind::Cancelled) => Self::Cancelled,
            Some(_) => Self::Failed,
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunReport {
    pub job: String,
    pub status: Status,
    pub seconds: f64,
    /// What stopped the whole run, or kept it from reading the source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    pub tables: Vec<TableReport>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TableReport {
    pub name: String,
    pub status: Status,
    /// The last commit that changed the table's rows, whether in this run or before.
    pub commit: Option<u64>,
    pub rows_read: u64,
    /// The size of the values read.
    pub bytes_read: u64,
    #[serde(flatten)]
    pub counts: Counts,
    /// The rows in quarantine: from the source, and for the target that has the most.
    pub rejected: u64,
    /// Why all rows were loaded afresh, if they were.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<String>,
    /// How its columns changed, if they did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evolution: Option<String>,
    /// How the source was read and why, where it has a choice; or why it was not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read: Option<String>,
    /// What reading the source was charged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub billing: Option<Billing>,
    pub seconds: f64,
    /// What kept the table from being read and committed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    pub targets: Vec<TargetReport>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TargetReport {
    pub name: String,
    /// The table's name in this target.
    pub table: String,
    pub status: Status,
    #[serde(flatten)]
    pub action: Option<TargetAction>,
    #[serde(flatten)]
    pub volume: Volume,
    /// The values that `out_of_range` changed.
    pub out_of_range: u64,
    /// The rows that it refused, which are in quarantine.
    pub rejected: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub billing: Option<Billing>,
    pub seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

/// How much a delivery moved.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Volume {
    /// The rows written or deleted.
    pub rows: u64,
    /// The written rows' share of the layer's Parquet files.
    pub bytes: u64,
}

impl Volume {
    pub(crate) fn of(version: &dyn Version, rows: &RowIds) -> Self {
        let share = |file: &DataFile| file.segment.bytes * file.rows.intersection_len(rows) / file.rows.len().max(1);
        Self { rows: rows.len(), bytes: version.files().iter().map(share).sum() }
    }
}

/// What brings a target's table up to date.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum TargetAction {
    None,
    Create,
    Merge {
        since: u64,
    },
    Reload {
        reason: String,
    },
    /// Takes over someone else's table, whose content is deleted.
    Adopt {
        deletes: String,
    },
}

/// A step in a table's run.
#[derive(Debug, Clone, Copy)]
pub enum Event<'a> {
    Reading { estimated_rows: Option<u64> },
    RowsRead(u64),
    Committing,
    Delivering,
    Done(&'a TableReport),
}
