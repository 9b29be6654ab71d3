//! A folder of Parquet files as a target.
//!
//! A table's manifest records the ids of the rows in each file. So any delivery is the same work: keep
//! the files whose rows are all still live, and take the other live rows from the layer.

mod disk;
mod folder;
mod parts;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use dice_core::{
    Delivery, Found, Naming, Net, Receipt, RecordBatch, Result, Target, TargetTable, Version, blocking, fingerprint,
    special,
};

use self::folder::{Manifest, TableFolder};

pub struct FilesTarget {
    root: PathBuf,
}

impl FilesTarget {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    async fn deliver(&self, delivery: Delivery, version: Arc<dyn Version>, keeps_files: bool) -> Result<Receipt> {
        let Delivery { table, found, permit, .. } = delivery;
        let folder = TableFolder::new(&self.root, &table.name);
        let (staging, present) = blocking({
            let (folder, found) = (folder.clone(), found.clone());
            move || folder.stage(&found)
        })
        .await?;
        let present = if keeps_files { present } else { Vec::new() };
        let (files, receipt) = parts::write(&staging, Arc::new(table), version, present).await?;
        let manifest = Manifest { marker: permit.await?, files };
        blocking(move || folder.publish(staging, &found, &manifest)).await?;
        Ok(receipt)
    }
}

#[async_trait]
impl Target for FilesTarget {
    /// Many file systems, and many of the programs that read Parquet, ignore case in tables' names.
    fn naming(&self) -> Naming {
        Naming { tables_ignore_case: true, ..Naming::FREE }
    }

    async fn locate(&self) -> Result<Option<(String, String)>> {
        Ok(None)
    }

    async fn inspect(&self, table: &str) -> Result<Found> {
        let folder = TableFolder::new(&self.root, table);
        blocking(move || Ok(folder.inspect()?.0)).await
    }

    async fn replace(&self, delivery: Delivery, version: Arc<dyn Version>) -> Result<Receipt> {
        self.deliver(delivery, version, false).await
    }

    async fn merge(&self, delivery: Delivery, net: Net) -> Result<Receipt> {
        // All of a table's files have the same columns, which not every reader could do without.
        let is_same =
            matches!(&delivery.found, Found::Marked { marker, .. } if marker.shape == fingerprint(&delivery.table));
        self.deliver(delivery, net.to, is_same).await
    }

    async fn try_rows(&self, table: &TargetTable, rows: RecordBatch) -> Result<()> {
        special::admit(&table.schema, rows, table.out_of_range).map(drop)
    }
}
