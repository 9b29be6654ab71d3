//! Epochs: of two runs of a job, only the one that started later may commit or deliver.

use dice_core::{Error, ErrorKind, Result, Writer};
use futures::{StreamExt, TryStreamExt, stream};
use uuid::Uuid;

use crate::store::Folder;
use crate::{JobLayer, Lease, Table};

/// The right to write a job's layer, until a newer claim is made.
#[derive(Clone)]
pub struct Claim {
    epochs: Folder,
    writer: Writer,
    lease: Lease,
}

impl Claim {
    pub(crate) async fn take(job: &JobLayer, layer: Uuid) -> Result<Self> {
        let epochs = job.folder.child("epochs");
        let (older, previous) = loop {
            let older = epochs.list().await?;
            let previous = newest(&older);
            (job.lease)()?;
            if epochs.create(&format!("{}.claimed", previous + 1), &Uuid::new_v4()).await? {
                break (older, previous);
            }
        };
        let claim = Self { epochs, writer: Writer { layer, epoch: previous + 1 }, lease: job.lease.clone() };

        // A writer that never released may be stalled between its last check and its commit. Taking the
        // next commit number of every table makes that commit fail.
        if previous > 0 && !older.contains(&format!("{previous}.released")) {
            let fences = stream::iter(job.tables_except(&[]).await?).map(|table| claim.clone().fence(table));
            fences.buffer_unordered(16).try_collect::<()>().await?;
        }
        for name in older {
            claim.epochs.delete(&name).await?;
        }
        Ok(claim)
    }

    async fn fence(self, table: Table) -> Result<()> {
        loop {
            let head = match table.head().await {
                Ok(Some(head)) => head,
                // Nobody can commit to a damaged table, and it must not stop the others.
                Ok(None) | Err(Error { kind: ErrorKind::Damaged, .. }) => return Ok(()),
                Err(error) => return Err(error),
            };
            self.check().await?;
            if table.publish(&head.successor(self.writer.epoch)).await? {
                return Ok(());
            }
        }
    }

    pub fn writer(&self) -> Writer {
        self.writer
    }

    /// Fails if a newer claim has been made, or the lease has ended.
    pub async fn check(&self) -> Result<()> {
        if newest(&self.epochs.list().await?) == self.writer.epoch {
            return (self.lease)();
        }
        Err(Error::new(ErrorKind::Superseded, "a newer run of this job has started, so this one stops"))
    }

    /// Promises that this writer has no commit under way and will start none.
    pub async fn release(self) -> Result<()> {
        self.epochs.put(&format!("{}.released", self.writer.epoch), Default::default()).await
    }
}

fn newest(names: &[String]) -> u64 {
    names.iter().filter_map(|name| name.strip_suffix(".claimed")?.parse().ok()).max().unwrap_or(0)
}
