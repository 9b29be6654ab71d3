//! Datasets and tables.

use dice_core::{Error, ErrorKind, Result};
use dice_google::{Backoff, Failure};
use google_cloud_bigquery_v2::model::{Dataset, DatasetList, TableList};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{BigQuery, Table, TableId};

/// Longer than a job may queue and run.
const TEMPORARY_TABLE_LIFETIME: chrono::TimeDelta = chrono::TimeDelta::hours(36);

impl BigQuery {
    pub(crate) async fn dataset(&self, dataset: &str) -> Result<Option<Dataset>> {
        Ok(self.get(&["projects", &self.project, "datasets", dataset], &[]).await?)
    }

    pub(crate) async fn create_dataset(&self, dataset: &str) -> Result<Dataset> {
        let definition = json!({
            "datasetReference": { "projectId": self.project, "datasetId": dataset },
            "location": self.options.location,
            "labels": self.options.labels,
            "defaultEncryptionConfiguration": self.encryption(),
        });
        self.create(&["projects", &self.project, "datasets", dataset], &definition).await
    }

    pub(crate) async fn datasets(&self) -> Result<Vec<String>> {
        let path = ["projects", &self.project, "datasets"];
        let pages = self.pages(&path, |page: &DatasetList| &page.next_page_token).await?;
        let datasets = pages.into_iter().flat_map(|page| page.datasets);
        Ok(datasets.filter_map(|dataset| Some(dataset.dataset_reference?.dataset_id)).collect())
    }

    /// The name and type of each table of a dataset. A missing dataset has none.
    pub(crate) async fn tables(&self, dataset: &str) -> Result<Vec<(String, String)>> {
        let path = ["projects", &self.project, "datasets", dataset, "tables"];
        let pages = self.pages(&path, |page: &TableList| &page.next_page_token).await?;
        let tables = pages.into_iter().flat_map(|page| page.tables);
        Ok(tables.filter_map(|table| Some((table.table_reference?.table_id, table.r#type))).collect())
    }

    pub(crate) async fn table(&self, id: &TableId) -> Result<Option<Table>> {
        Ok(self.get(&id.path(), &[]).await?)
    }

    /// Returns the table that has the name now, which may be one that someone else made meanwhile.
    pub(crate) async fn create_table(&self, id: &TableId, mut definition: Value) -> Result<Table> {
        definition["tableReference"] = json!(id);
        // A dataset's default collation could make keys equal that the source tells apart.
        definition["defaultCollation"] = json!("");
        if definition["encryptionConfiguration"].is_null() {
            definition["encryptionConfiguration"] = self.encryption();
        }
        self.create(&id.path(), &definition).await
    }

    /// Makes a table that expires, in `temp_dataset` or else in `dataset`. Quotas follow a table's name, so
    /// each has a new one.
    pub(crate) async fn temporary_table(&self, dataset: &str, mut definition: Value) -> Result<TableId> {
        let name = format!("_dice_stage_{}", uuid::Uuid::new_v4().simple());
        let id = self.table_id(self.options.temp_dataset.as_deref().unwrap_or(dataset), &name);
        let expiry = chrono::Utc::now() + TEMPORARY_TABLE_LIFETIME;
        definition["expirationTime"] = json!(expiry.timestamp_millis().to_string());
        self.create_table(&id, definition).await.and(Ok(id))
    }

    /// Changes a table, unless it has changed since `seen`. A member that is null is removed.
    pub(crate) async fn patch_table(&self, id: &TableId, seen: &Table, changes: &Value) -> Result<Option<Table>> {
        match self.rest.call(|http| http.patch(self.url(&id.path())).header("If-Match", &seen.etag).json(changes)).await
        {
            Err(Failure { status: Some(409 | 412), .. }) => Ok(None),
            reply => Ok(Some(reply?.json()?)),
        }
    }

    /// Tries once, since a temporary table also expires.
    pub(crate) async fn drop_temporary(&self, id: &TableId) {
        let _ = self.rest.call_once(|http| http.delete(self.url(&id.path()))).await;
    }

    /// Counts a table's rows, without a job and without reading any.
    pub(crate) async fn count_rows(&self, id: &TableId) -> Result<Option<u64>> {
        let page: Option<Value> = self.get(&[&id.path()[..], &["data"]].concat(), &[("maxResults", "0")]).await?;
        Ok(page.and_then(|page| page["totalRows"].as_str()?.parse().ok()))
    }

    pub(crate) async fn has_row_policies(&self, id: &TableId) -> Result<bool> {
        let path = [&id.path()[..], &["rowAccessPolicies"]].concat();
        let page: Option<Value> = self.get(&path, &[]).await?;
        Ok(page.is_some_and(|page| page["rowAccessPolicies"][0].is_object()))
    }

    /// A 409 may answer our own first attempt, whose reply was lost.
    async fn create<T: DeserializeOwned>(&self, path: &[&str], definition: &Value) -> Result<T> {
        let mut backoff = Backoff::default();
        loop {
            match self.post(&path[..path.len() - 1], definition).await {
                Err(failure) if failure.status == Some(409) => match self.get(path, &[]).await? {
                    Some(existing) => return Ok(existing),
                    None if backoff.pause().await => {}
                    None => return Err(failure.into()),
                },
                created => return Ok(created?),
            }
        }
    }

    async fn pages<T: DeserializeOwned>(&self, path: &[&str], next: fn(&T) -> &String) -> Result<Vec<T>> {
        let mut pages: Vec<T> = Vec::new();
        while pages.last().is_none_or(|last| !next(last).is_empty()) {
            let token = pages.last().map(|last| ("pageToken", next(last).as_str()));
            let query: Vec<_> = [("maxResults", "1000")].into_iter().chain(token).collect();
            match self.get(path, &query).await? {
                Some(page) => pages.push(page),
                None if pages.is_empty() => break,
                None => return Err(Error::new(ErrorKind::Transient, "the dataset vanished while it was listed")),
            }
        }
        Ok(pages)
    }
}
