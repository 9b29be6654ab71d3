//! Notes of the parts that an unfinished load has stored, from which the next attempt carries on.

use dice_core::{DataFile, Error, ErrorKind, Result, Tracking, Version, fingerprint};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::store::FORMAT;
use crate::{Draft, Members, Table, TableVersion};

const FOLDER: &str = "checkpoints";

#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    format: u32,
    /// The table's last change when the load began. Once there is a later one, the files may be in a commit.
    after: u64,
    definition: String,
    pub epoch: u64,
    pub tracking: Tracking,
    pub files: Vec<DataFile>,
    /// All of the rows of some buckets.
    pub members: Vec<Members>,
}

impl Table {
    async fn checkpoints(&self) -> Result<Vec<(String, Option<Checkpoint>)>> {
        let (folder, mut found) = (self.folder.child(FOLDER), Vec::new());
        for name in folder.list().await? {
            match folder.get_versioned(&name).await {
                Err(Error { kind: ErrorKind::Damaged, .. }) => found.push((name, None)),
                checkpoint => found.push((name, checkpoint?)),
            }
        }
        Ok(found)
    }

    /// Removes the notes, and given the load that has ended them, those of their files that it does not hold.
    pub async fn clear_checkpoints(&self, ended_by: Option<(u64, &TableVersion)>) -> Result<()> {
        for (name, checkpoint) in self.checkpoints().await? {
            self.folder.child(FOLDER).delete(&name).await?;
            let Some((checkpoint, (_, load))) =
                checkpoint.zip(ended_by).filter(|(found, (after, _))| found.after == *after)
            else {
                continue;
            };
            for file in
                checkpoint.files.iter().filter(|file| load.files().iter().all(|held| held.segment != file.segment))
            {
                self.folder.delete(&file.segment.path).await?;
            }
        }
        Ok(())
    }
}

impl Draft {
    /// Notes files of this load, which then outlive it if it is given up.
    pub async fn checkpoint(&self, tracking: Tracking, files: Vec<DataFile>, members: Vec<Members>) -> Result<()> {
        if !self.spare(&files) {
            return Ok(());
        }
        let (after, definition, epoch) = (self.last_change(), fingerprint(self.definition()), self.epoch());
        let checkpoint = Checkpoint { format: FORMAT, after, definition, epoch, tracking, files, members };
        self.folder().child(FOLDER).create(&format!("{}.json", Uuid::new_v4().simple()), &checkpoint).await.map(drop)
    }

    /// The notes of earlier attempts at this very load, whose buckets mean the same.
    pub async fn checkpoints(&self, tracking: &Tracking) -> Result<Vec<Checkpoint>> {
        let (after, definition) = (self.last_change(), fingerprint(self.definition()));
        let all = self.table().checkpoints().await?.into_iter().filter_map(|(_, checkpoint)| checkpoint);
        Ok(all
            .filter(|found| {
                found.after == after && found.definition == definition && found.tracking.basis == tracking.basis
            })
            .collect())
    }
}
