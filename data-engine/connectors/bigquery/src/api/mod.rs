//! BigQuery's REST API, as far as dice needs it. Every call here is safe to repeat.

mod catalog;
mod jobs;
mod upload;

use std::fmt;

use dice_core::{Error, Result, Secret};
use dice_google::{Account, Bucket, Endpoint, Failure, Service};
use dice_job_spec::BigQueryOptions;
use google_cloud_bigquery_v2::model;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use self::jobs::{JobId, JobRequest};
use crate::sql::quote;

/// These take kilobytes, and unboxed would swell every future that holds one.
pub type Job = Box<model::Job>;
pub type Table = Box<model::Table>;

/// A project, and how to reach it.
pub struct BigQuery {
    pub(crate) options: BigQueryOptions,
    pub(crate) project: String,
    pub(crate) billing_project: String,
    pub(crate) staging: Option<Bucket>,
    account: Account,
    rest: Service,
}

/// A table's full name. It serialises as the API's reference to a table, and displays as SQL.
#[derive(Debug, Clone, Serialize)]
pub struct TableId {
    #[serde(rename = "projectId")]
    pub project: String,
    #[serde(rename = "datasetId")]
    pub dataset: String,
    #[serde(rename = "tableId")]
    pub table: String,
}

impl TableId {
    fn path(&self) -> [&str; 6] {
        ["projects", &self.project, "datasets", &self.dataset, "tables", &self.table]
    }
}

impl fmt::Display for TableId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&quote(&format!("{}.{}.{}", self.project, self.dataset, self.table)))
    }
}

impl BigQuery {
    /// `key` is the resolved `credentials`. Does not connect.
    pub fn new(options: BigQueryOptions, key: Option<Secret>) -> Result<Self> {
        let project = options.project.clone().ok_or_else(|| Error::config("there is no `project`"))?;
        let account = Account::new(key, options.impersonate.clone());
        let endpoint = options.endpoint.as_deref().unwrap_or("https://bigquery.googleapis.com");
        let mut api = Self {
            rest: Service::new(Endpoint::new(
                endpoint.trim_end_matches('/').trim_end_matches("/bigquery/v2"),
                &account,
            )?)?,
            billing_project: options.billing_project.clone().unwrap_or_else(|| project.clone()),
            staging: None,
            project,
            account,
            options,
        };
        if let Some(url) = &api.options.staging {
            let endpoint = api.options.gcs_endpoint.clone().or_else(Bucket::emulator);
            api.require_beside_emulator("gcs_endpoint", endpoint.is_some())?;
            api.staging = Some(Bucket::open(url, endpoint.as_deref(), &api.account)?);
        }
        Ok(api)
    }

    pub(crate) fn is_emulator(&self) -> bool {
        self.rest.endpoint.account.is_none()
    }

    /// A job for an emulator must not reach Google through an endpoint that it left out.
    fn require_beside_emulator(&self, setting: &str, is_set: bool) -> Result<()> {
        let error = Error::config(format!("\"endpoint\" is an emulator's, so \"{setting}\" must be set too"));
        if is_set || !self.is_emulator() { Ok(()) } else { Err(error) }
    }

    pub(crate) fn storage_endpoint(&self) -> Result<Endpoint> {
        let url = self.options.storage_endpoint.as_deref();
        self.require_beside_emulator("storage_endpoint", url.is_some())?;
        Endpoint::new(url.unwrap_or("https://bigquerystorage.googleapis.com"), &self.account)
    }

    /// What [`dice_core::Catalog::identity`] asks for.
    pub(crate) fn identity(&self) -> String {
        format!("bigquery:{}", self.project)
    }

    pub(crate) fn table_id(&self, dataset: &str, table: &str) -> TableId {
        TableId { project: self.project.clone(), dataset: dataset.to_owned(), table: table.to_owned() }
    }

    /// The `encryptionConfiguration` of whatever dice creates.
    pub(crate) fn encryption(&self) -> Value {
        self.options.kms_key.as_ref().map_or(Value::Null, |key| json!({ "kmsKeyName": key }))
    }

    fn url(&self, path: &[&str]) -> String {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
        let root = format!("{}/bigquery/v2", self.rest.endpoint.url);
        path.iter().fold(root, |url, part| format!("{url}/{}", utf8_percent_encode(part, ESCAPED)))
    }

    /// `None` if there is no such thing.
    async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &[(&str, &str)]) -> Result<Option<T>, Failure> {
        match self.rest.call(|http| http.get(self.url(path)).query(query)).await {
            Err(Failure { status: Some(404), .. }) => Ok(None),
            reply => reply?.json().map(Some),
        }
    }

    async fn post<T: DeserializeOwned>(&self, path: &[&str], body: &Value) -> Result<T, Failure> {
        let body = without_nulls(body.clone());
        self.rest.call(|http| http.post(self.url(path)).json(&body)).await?.json()
    }
}

/// Lets a request be written with its unset members in place.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(members) => {
            members.into_iter().filter(|(_, member)| !member.is_null()).map(|(k, v)| (k, without_nulls(v))).collect()
        }
        other => other,
    }
}
