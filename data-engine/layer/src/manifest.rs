use chrono::{DateTime, Utc};
use dice_core::{Changes, DataFile, RowIds, Schema, Segment, SourceTable};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Bookmark;
use crate::index::Index;
use crate::store::FORMAT;

/// One commit of one table. It stays small whatever the table's rows or history.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    /// Counts from 1, without gaps.
    pub commit: u64,
    pub id: Uuid,
    pub parent: Option<Uuid>,
    pub epoch: u64,
    pub time: DateTime<Utc>,
    pub operation: Operation,
    pub counts: Counts,
    /// The commit of the last load. Changes are defined only within a generation.
    pub generation: u64,
    /// The last commit that changed rows. A target at or past it is up to date.
    pub last_change: u64,
    pub definition: Definition,
    pub rows: u64,
    pub(crate) next_row_id: u64,
    /// Seeds the table's hashes, so that nobody can craft rows that collide.
    pub(crate) salt: u64,
    pub(crate) contents: StoredContents,
    /// What the source needs to carry on from this commit. Opaque to the layer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) source_state: Option<Segment>,
    #[serde(default)]
    pub bookmark: Bookmark,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// Starts a generation: these rows take the place of all before.
    Load,
    /// Inserts, updates and deletes rows, and may add or widen columns.
    Change,
    /// Leaves the rows as they are, and delivers nothing.
    State,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
}

impl From<&Changes> for Counts {
    fn from(changes: &Changes) -> Self {
        Self { inserted: changes.inserted.len(), updated: changes.updated.len(), deleted: changes.deleted.len() }
    }
}

/// What a table's rows are rows of.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    /// The table's name in the job.
    pub name: String,
    /// The fingerprint of the source.
    pub source: String,
    pub origin: SourceTable,
    /// The fingerprint of the settings that shape rows.
    pub settings: String,
    pub schema: Schema,
    /// The source's columns that were left out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub excluded: Vec<String>,
    /// The columns that the source no longer has, which are NULL.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dropped: Vec<String>,
}

/// Small contents stay in the manifest, which saves a small table a file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StoredContents {
    Inline(Box<Contents>),
    Segment(Segment),
}

pub(crate) const MAX_INLINE_BYTES: usize = 4096;

/// The part of a commit that grows with the table.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Contents {
    pub live: RowIds,
    pub files: Vec<DataFile>,
    /// The generation's schemas before the current one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub schemas: Vec<Schema>,
    pub index: Index,
    /// What the commit that wrote this segment did.
    pub changes: Changes,
}

impl Manifest {
    /// The next commit, changing nothing yet.
    pub(crate) fn successor(&self, epoch: u64) -> Self {
        Self {
            format: FORMAT,
            commit: self.commit + 1,
            id: Uuid::new_v4(),
            parent: Some(self.id),
            epoch,
            time: Utc::now(),
            operation: Operation::State,
            counts: Counts::default(),
            ..self.clone()
        }
    }
}
