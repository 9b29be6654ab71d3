//! The rows of a delivery, as the layer has them.

use std::sync::Arc;

use dice_core::{DataFile, RecordBatch, Result, RowIds, TargetTable, Version, special};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::limits::without_unfit;

/// Some rows of one version of a table.
#[derive(Clone)]
pub struct Part {
    pub version: Arc<dyn Version>,
    pub rows: RowIds,
}

impl Part {
    pub fn new(version: &Arc<dyn Version>, rows: RowIds) -> Self {
        Self { version: version.clone(), rows }
    }

    /// The given columns as BigQuery is to hold them, with how many values `out_of_range` changed.
    pub fn read(&self, table: &TargetTable, columns: &[usize]) -> BoxStream<'static, Result<(RecordBatch, u64)>> {
        let (schema, policy) = (table.schema.project(columns), table.out_of_range);
        let admit = move |batch: Result<RecordBatch>| special::admit_by(without_unfit, &schema, batch?, policy);
        self.version.read(&self.rows, columns).map(admit).boxed()
    }

    /// The URLs of the layer's files, if they hold just these rows, with the names and values that the table
    /// is to have. Finding that out also checks them against their checksums.
    pub async fn cloud_files(&self, table: &TargetTable) -> Result<Option<Vec<String>>> {
        const MAX_URIS: usize = 10_000;
        let url = |file: &DataFile| {
            self.version.file_url(file).filter(|url| url.starts_with("gs://") && file.rows.is_subset(&self.rows))
        };
        let files = self.version.files().iter().filter(|file| !file.rows.is_disjoint(&self.rows));
        let Some(urls) = files.map(url).collect::<Option<Vec<_>>>().filter(|urls| urls.len() <= MAX_URIS) else {
            return Ok(None);
        };
        let names = || table.schema.columns.iter().map(|column| &column.name);
        let is_as_it_is = |(batch, changed): (RecordBatch, u64)| {
            std::future::ready(changed == 0 && batch.schema().fields().iter().map(|field| field.name()).eq(names()))
        };
        Ok(self.read(table, &table.schema.positions()).try_all(is_as_it_is).await?.then_some(urls))
    }
}

/// What a statement or a load takes in.
pub struct Rows {
    /// The versions to remove.
    pub old: Part,
    /// The columns by which those are found. Their others are sent as NULL.
    pub old_columns: Vec<usize>,
    pub new: Part,
}

/// A batch of [`Rows`].
pub struct Piece {
    pub batch: RecordBatch,
    pub is_old: bool,
}

impl Rows {
    pub fn count(&self) -> u64 {
        self.old.rows.len() + self.new.rows.len()
    }

    /// Batches with all of the table's columns. Adds the new values that `out_of_range` changed to `changed`.
    pub fn read<'a>(&'a self, table: &'a TargetTable, changed: &'a mut u64) -> BoxStream<'a, Result<Piece>> {
        let arrow = table.schema.arrow();
        let old = self.old.read(table, &self.old_columns).map(move |read| {
            let (found, _) = read?;
            let column = |(i, field): (usize, &arrow_schema::FieldRef)| match self.old_columns.binary_search(&i) {
                Ok(at) => found.column(at).clone(),
                Err(_) => arrow_array::new_null_array(field.data_type(), found.num_rows()),
            };
            let columns = arrow.fields().iter().enumerate().map(column).collect();
            Ok(Piece { batch: RecordBatch::try_new(arrow.clone(), columns)?, is_old: true })
        });
        let new = self.new.read(table, &table.schema.positions()).map_ok(move |(batch, count)| {
            *changed += count;
            Piece { batch, is_old: false }
        });
        old.chain(new).boxed()
    }
}
