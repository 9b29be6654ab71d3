//! The rows of a commit that one target refused, and the earlier versions that it keeps in their place.

use dice_core::{DataFile, Result, RowIds, Schema, Segment, Version};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::index::Entry;
use crate::store::json;
use crate::{Table, TableVersion};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Withheld {
    pub rows: Vec<WithheldRow>,
    /// The files that hold the kept versions, which the commit may no longer have, and how each was written.
    pub(crate) files: Vec<(DataFile, Schema)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WithheldRow {
    pub id: u64,
    pub reason: String,
    pub kept: Option<Entry>,
}

impl Withheld {
    pub fn ids(&self) -> RowIds {
        self.rows.iter().map(|row| row.id).collect()
    }

    pub(crate) fn kept(&self) -> impl Iterator<Item = Entry> {
        self.rows.iter().filter_map(|row| row.kept)
    }

    /// The given rows, whose kept versions are among those that the target has now.
    pub fn new(rows: Vec<WithheldRow>, in_target: Option<&TableVersion>) -> Self {
        let kept: RowIds = rows.iter().filter_map(|row| row.kept).map(|entry| entry.id()).collect();
        let files = in_target.iter().flat_map(|version| version.files().iter().zip(&version.written_as));
        let files = files.filter(|(file, _)| !file.rows.is_disjoint(&kept));
        Self { files: files.map(|(file, schema)| (file.clone(), Schema::clone(schema))).collect(), rows }
    }
}

impl Table {
    pub async fn put_withheld(&self, withheld: &Withheld) -> Result<Segment> {
        self.folder.put_segment(format!("{}.withheld", Uuid::new_v4().simple()), json(withheld)).await
    }

    pub async fn withheld(&self, segment: &Segment) -> Result<Withheld> {
        self.folder.parse(&segment.path, &self.folder.get_segment(segment).await?)
    }
}
