//! BigQuery as a source. Rows come through the Storage Read API or from exported files, never from the query API.

mod conform;
mod export;
mod relation;
mod snapshot;
mod storage;

use std::sync::Arc;

use async_trait::async_trait;
use dice_core::{Catalog, Error, ReadRequest, Result, Snapshot, Source, SourceTable};
use dice_job_spec::{ReadMethod, TableSelection, glob_matches, is_glob};
use dice_sql::{Listing, selection};
use itertools::Itertools;

use self::relation::Relation;
use self::snapshot::TableSnapshot;
use self::storage::Storage;
use crate::BigQuery;

pub struct BigQuerySource {
    reader: Arc<Reader>,
    selection: TableSelection,
}

/// What all tables of a source share.
struct Reader {
    api: BigQuery,
    method: ReadMethod,
    allow_row_security: bool,
    storage: Storage,
}

impl BigQuerySource {
    pub fn new(api: BigQuery, selection: TableSelection, method: ReadMethod, allow_row_security: bool) -> Result<Self> {
        if method == ReadMethod::Export && api.staging.is_none() {
            return Err(Error::config("\"read\": \"export\" needs \"staging\", a gs:// folder for the files"));
        }
        Ok(Self {
            reader: Arc::new(Reader { api, method, allow_row_security, storage: Storage::default() }),
            selection,
        })
    }

    /// The default dataset, and those that `tables` names or matches.
    async fn datasets(&self) -> Result<Vec<String>> {
        let TableSelection { tables, schemas, .. } = &self.selection;
        let named = tables.iter().flatten().filter_map(|pattern| Some(pattern.split_once('.')?.0)).collect_vec();
        let mut datasets = Vec::from_iter(self.reader.api.options.dataset.clone());
        datasets.extend(named.iter().filter(|name| dice_job_spec::is_dataset(name)).map(|name| name.to_string()));
        if named.iter().any(|name| is_glob(name)) {
            let all = if schemas.is_empty() { self.reader.api.datasets().await? } else { schemas.clone() };
            datasets.extend(all.into_iter().filter(|dataset| named.iter().any(|glob| glob_matches(glob, dataset))));
        }
        Ok(datasets.into_iter().unique().filter(|dataset| schemas.is_empty() || schemas.contains(dataset)).collect())
    }
}

#[async_trait]
impl Source for BigQuerySource {
    async fn discover(&self) -> Result<Catalog> {
        let (api, mut tables) = (&self.reader.api, Vec::new());
        if api.options.dataset.is_none() {
            // Nothing else would show that the project can be reached.
            api.dry_run(api.query("SELECT 1")).await?;
        }
        for dataset in self.datasets().await?.into_iter().filter(|_| self.selection.query.is_none()) {
            let table = |(name, kind): (String, String)| (dataset.clone(), name, kind != "TABLE");
            tables.extend(api.tables(&dataset).await?.into_iter().map(table));
        }
        let default_schema = api.options.dataset.clone().unwrap_or_default();
        selection::catalog(&self.selection, Listing { identity: api.identity(), default_schema, tables })
    }

    fn selects(&self, table: &SourceTable) -> bool {
        selection::selects(&self.selection, table)
    }

    fn can_read_again(&self) -> bool {
        true
    }

    async fn open(&self, request: &ReadRequest) -> Result<Box<dyn Snapshot>> {
        let relation = Relation::describe(&self.reader, request).await?;
        Ok(Box::new(TableSnapshot::new(self.reader.clone(), relation, request)?))
    }
}
