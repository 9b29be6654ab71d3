//! BigQuery as a source and as a target, and the rules for Google's names and addresses.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU64;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::document::Fault;
use crate::endpoint::{sql_source, target};
use crate::validate::require;
use crate::{TableSelection, TargetCommon, Template, WriteMode};

/// Declares the source, the target, and the options that both have.
macro_rules! bigquery {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)*) => {
        /// The keys that a BigQuery source and target share.
        #[derive(Debug, Clone, Default)]
        pub struct BigQueryOptions {
            $($(#[$doc])* pub $field: Option<$type>,)*
        }

        sql_source! {
            /// Tables, views or a query in BigQuery, where a dataset counts as a schema.
            BigQuerySource {
                $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>,)*
                /// How rows are fetched. Default: `auto`.
                #[serde(skip_serializing_if = "Option::is_none")]
                pub read: Option<ReadMethod>,
                /// Reads a table even though row access policies apply to it. A row that becomes hidden then
                /// counts as deleted.
                #[serde(default, skip_serializing_if = "std::ops::Not::not")]
                pub allow_row_security: bool,
            }
        }

        target! {
            /// Tables in a BigQuery dataset.
            BigQueryTarget {
                $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $field: Option<$type>,)*
                /// Whether queries of a partitioned table must filter by its partitions. Default: as the table has
                /// it, and off for a new one.
                #[serde(skip_serializing_if = "Option::is_none")]
                pub require_partition_filter: Option<bool>,
            }
        }

        impl BigQuerySource {
            pub fn options(&self) -> BigQueryOptions {
                BigQueryOptions { $($field: self.$field.clone(),)* }
            }
        }

        impl BigQueryTarget {
            pub fn options(&self) -> BigQueryOptions {
                BigQueryOptions { $($field: self.$field.clone(),)* }
            }
        }
    };
}

bigquery! {
    /// The project that has the tables.
    project: String,
    /// The dataset. A target's is created if missing; a source's is the one that bare names are looked for in.
    dataset: String,
    /// The region, such as `EU` or `us-central1`. Default: the dataset's, and `US` for a new one.
    location: String,
    /// A secret reference to a key file's JSON, such as `${file:key.json}`. Default: Application Default Credentials.
    credentials: Template,
    /// The email of a service account to act as.
    impersonate: String,
    /// The project that runs the jobs, and has their bill and their quotas. Default: `project`.
    billing_project: String,
    /// BigQuery refuses any one query that would be billed for more bytes than this.
    max_bytes_billed: NonZeroU64,
    /// The priority of queries. Default: `interactive`.
    priority: Priority,
    /// A `gs://` folder for files on their way in or out.
    staging: String,
    /// An existing dataset for staging tables and query results. Default: a target's own dataset, and for a source
    /// BigQuery's cache of results, which takes up to 10 GB.
    temp_dataset: String,
    /// A customer-managed key for all that dice creates: `projects/P/locations/L/keyRings/R/cryptoKeys/K`.
    kms_key: String,
    /// Labels for dice's jobs, and for a target's tables and new dataset.
    labels: BTreeMap<String, String>,
    /// The REST API's URL. An `http://` loopback address is an emulator's, and gets no credentials.
    endpoint: String,
    /// The Storage Read API's URL.
    storage_endpoint: String,
    /// Cloud Storage's URL. Default: `$STORAGE_EMULATOR_HOST`, or else Google's.
    gcs_endpoint: String,
}

/// The keys that a connection fixes, of a source, a target or a connection.
macro_rules! fixed_keys {
    ($of:expr) => {
        vec![
            ("project", &mut $of.project),
            ("impersonate", &mut $of.impersonate),
            ("billing_project", &mut $of.billing_project),
            ("staging", &mut $of.staging),
            ("temp_dataset", &mut $of.temp_dataset),
            ("endpoint", &mut $of.endpoint),
            ("storage_endpoint", &mut $of.storage_endpoint),
            ("gcs_endpoint", &mut $of.gcs_endpoint),
        ]
    };
}
pub(crate) use fixed_keys;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReadMethod {
    /// `export` for a whole table or a result of 1 GiB or more if `staging` is set, and otherwise `storage`.
    #[default]
    Auto,
    /// The Storage Read API.
    Storage,
    /// Parquet files, exported to `staging`.
    Export,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    /// Starts as soon as it can.
    Interactive,
    /// May wait longer, in a queue that holds twenty times as many.
    Batch,
}

/// The other half of BigQuery's 64 labels is for dice's record of a table.
const MAX_LABELS: usize = 32;

fn is_made_of(text: &str, others: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

pub fn is_dataset(name: &str) -> bool {
    name.len() <= 1024 && is_made_of(name, "_")
}

/// Whether an endpoint is plain HTTP on this machine. Any other must be HTTPS, since it gets credentials.
pub fn is_emulator(url: &str) -> Result<bool, &'static str> {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let authority = rest.split('/').next().unwrap_or_default();
    let host =
        authority.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(authority, |(host, _)| host);
    let is_loopback =
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    match scheme {
        "https" if is_made_of(rest, "-._:/[]") => Ok(false),
        "http" if is_loopback && is_made_of(rest, "-._:/[]") => Ok(true),
        _ => Err("expected an https:// URL, or an http:// one on this machine"),
    }
}

/// The bucket and the folder. BigQuery reads `*` and `,` in a URL as syntax, and `//` as `/`.
pub fn split_gcs_url(url: &str) -> Result<(&str, &str), &'static str> {
    let path = url.strip_prefix("gs://").unwrap_or_default().trim_end_matches('/');
    let is_plain = path.split('/').all(|part| is_made_of(part, "-_.=") && part != "." && part != "..");
    let expected = "expected gs://BUCKET/FOLDER, in letters, digits, `-`, `_`, `.` and `=`";
    if is_plain { Ok(path.split_once('/').unwrap_or((path, ""))) } else { Err(expected) }
}

/// Checks one of [`fixed_keys`].
pub(crate) fn check_key(key: &str, value: &str) -> Vec<Fault> {
    let is_id = |others| is_made_of(value, others) && value.starts_with(|c: char| c.is_ascii_alphanumeric());
    let checked = match key {
        "project" | "billing_project" => is_id("-.:").then_some(()).ok_or("expected a project's id"),
        "impersonate" => {
            (is_id("-._@") && value.contains('@')).then_some(()).ok_or("expected a service account's email")
        }
        "dataset" | "temp_dataset" => is_dataset(value).then_some(()).ok_or("use letters, digits and `_`"),
        "staging" => split_gcs_url(value).map(drop),
        _ => is_emulator(value).map(drop),
    };
    checked.err().map(|why| Fault::new(&[key], why)).into_iter().collect()
}

/// Checks the keys that no connection fixes.
pub(crate) fn check_options(options: &BigQueryOptions, needs_dataset: bool) -> Vec<Fault> {
    let is_label = |text: &str| {
        text.chars().count() <= 63
            && text.chars().all(|c| (c.is_alphanumeric() && !c.is_uppercase()) || "-_".contains(c))
    };
    let labels = || options.labels.iter().flatten();
    let are_labels =
        labels().all(|(key, value)| key.starts_with(char::is_alphabetic) && is_label(key) && is_label(value));
    let is_key = |key: &String| key.starts_with("projects/") && key.split('/').count() == 8;
    [
        require(options.dataset.is_some() || !needs_dataset, &[], "missing key `dataset`"),
        options.dataset.as_deref().map(|dataset| check_key("dataset", dataset)).unwrap_or_default(),
        require(options.location.iter().all(|name| is_made_of(name, "-")), &["location"], "expected a region's name"),
        require(
            options.kms_key.iter().all(is_key),
            &["kms_key"],
            "expected projects/P/locations/L/keyRings/R/cryptoKeys/K",
        ),
        require(
            are_labels,
            &["labels"],
            "use up to 63 small letters, digits, `-` and `_`, and start a key with a letter",
        ),
        require(
            labels().all(|(key, _)| !key.starts_with("dice-")),
            &["labels"],
            "keys that start with `dice-` are reserved",
        ),
        require(labels().count() <= MAX_LABELS, &["labels"], "there may be up to 32"),
    ]
    .into_iter()
    .flatten()
    .collect()
}
