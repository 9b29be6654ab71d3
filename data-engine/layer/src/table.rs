use std::sync::Arc;

use dice_core::{Net, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::manifest::StoredContents;
use crate::store::{Folder, json};
use crate::{Manifest, TableVersion};

/// Names a recent commit, from which the search for the last one starts. It may lag or be lost.
const HINT: &str = "head";

/// One table's log of commits.
#[derive(Clone)]
pub struct Table {
    pub(crate) folder: Folder,
}

impl Table {
    pub(crate) fn new(folder: Folder) -> Self {
        Self { folder }
    }

    /// The last commit. Takes three reads, however long the log.
    pub async fn head(&self) -> Result<Option<Manifest>> {
        let hint = self.folder.get(HINT).await?.and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let mut head = match hint {
            Some(commit) => self.manifest(commit).await?,
            None => None,
        };
        if head.is_none() {
            let names = self.folder.child("log").list().await?;
            let Some(last) = names.iter().filter_map(|name| name.strip_suffix(".json")?.parse().ok()).max() else {
                return Ok(None);
            };
            head = self.manifest(last).await?;
        }
        while let Some(next) = self.manifest(head.as_ref().map_or(1, |head| head.commit + 1)).await? {
            head = Some(next);
        }
        Ok(head)
    }

    pub async fn manifest(&self, commit: u64) -> Result<Option<Manifest>> {
        self.folder.get_versioned(&log_entry(commit)).await
    }

    /// A commit that is known to have been made.
    pub async fn require(&self, commit: u64) -> Result<Manifest> {
        self.manifest(commit).await?.ok_or_else(|| self.folder.damaged(&log_entry(commit), "is missing"))
    }

    /// Appends a commit, unless another has taken its number.
    pub(crate) async fn publish(&self, manifest: &Manifest) -> Result<bool> {
        let published = self.folder.create(&log_entry(manifest.commit), manifest).await?;
        if published && manifest.commit > 1 {
            // The commit stands whether or not the hint follows it.
            let _ = self.folder.put(HINT, json(&manifest.commit)).await;
        }
        Ok(published)
    }

    /// The rows as of a commit.
    pub async fn version(&self, manifest: &Manifest) -> Result<Arc<TableVersion>> {
        let contents = match &manifest.contents {
            StoredContents::Inline(contents) => (**contents).clone(),
            StoredContents::Segment(segment) => {
                self.folder.parse(&segment.path, &self.folder.get_segment(segment).await?)?
            }
        };
        Ok(Arc::new(TableVersion::new(self.folder.clone(), manifest.clone(), contents)))
    }

    /// One change for each key that differs between two commits of one generation.
    pub async fn net(&self, from: &Manifest, to: &Manifest) -> Result<Net> {
        assert!(from.generation == to.generation && from.commit <= to.commit, "changes stay within a generation");
        let after = self.version(to).await?;
        self.version(from).await?.seen_as(after.schema()).net_to(&after).await
    }

    /// What a held run would have done. It is a note beside the log, and no part of any commit.
    pub async fn hold<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        Ok(self.folder.get("hold").await?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    pub async fn set_hold(&self, hold: Option<&impl Serialize>) -> Result<()> {
        match hold {
            Some(hold) => self.folder.put("hold", json(hold)).await,
            None => self.folder.delete("hold").await,
        }
    }
}

fn log_entry(commit: u64) -> String {
    format!("log/{commit:020}.json")
}
