//! Turns a job's source and targets into connectors. This is the one place that knows them all.

use std::num::NonZeroU8;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dice_bigquery::{BigQuery, BigQuerySource, BigQueryTarget};
use dice_core::{Error, Result, Secret, Source, Target, resolve_path, resolve_with};
use dice_files::FilesTarget;
use dice_google::{Account, Bucket};
use dice_job_spec::{BigQueryOptions, SourceConfig, TargetConfig, Template};
use dice_layer::Layer;
use dice_postgres::Postgres;
use dice_sql::{SqlSource, SqlTarget};
use dice_sqlite::Sqlite;

/// Builds connectors: resolves their secrets and checks their addresses, and does not connect.
#[derive(Debug, Clone, Default)]
pub struct Registry {
    /// Where relative paths start that the job file gives.
    pub job_folder: PathBuf,
    /// Where relative paths start that a connection gives.
    pub connections_folder: PathBuf,
}

impl Registry {
    pub fn source(&self, config: &SourceConfig) -> Result<Arc<dyn Source>> {
        Ok(match config {
            SourceConfig::Postgres(source) => {
                let mut database =
                    postgres(self.place(&source.url, &source.connection)?, &source.password, source.max_connections)?;
                database.allow_row_security = source.allow_row_security;
                Arc::new(SqlSource::new(database, config.selection()))
            }
            SourceConfig::Sqlite(source) => Arc::new(SqlSource::new(
                Sqlite::source(self.path(&source.url, &source.connection)?),
                config.selection(),
            )),
            SourceConfig::BigQuery(source) => {
                let api = self.bigquery(source.options(), &source.connection)?;
                let method = source.read.unwrap_or_default();
                Arc::new(BigQuerySource::new(api, config.selection(), method, source.allow_row_security)?)
            }
        })
    }

    pub fn target(&self, config: &TargetConfig) -> Result<Arc<dyn Target>> {
        Ok(match config {
            TargetConfig::Postgres(target) => {
                let mut database =
                    postgres(self.place(&target.url, &target.connection)?, &target.password, target.max_connections)?;
                database.schema.clone_from(&target.schema);
                Arc::new(SqlTarget::new(database))
            }
            TargetConfig::Sqlite(target) => {
                Arc::new(SqlTarget::new(Sqlite::target(self.path(&target.url, &target.connection)?)))
            }
            TargetConfig::Files(target) => Arc::new(FilesTarget::new(self.path(&target.url, &target.connection)?)),
            TargetConfig::BigQuery(target) => {
                let api = self.bigquery(target.options(), &target.connection)?;
                Arc::new(BigQueryTarget::new(api, target.require_partition_filter)?)
            }
        })
    }

    /// The URL, with the folder that its relative paths start from.
    fn place<'a>(&'a self, url: &'a Option<Template>, connection: &Option<String>) -> Result<(&'a Template, &'a Path)> {
        let url = url.as_ref().ok_or_else(|| Error::config("there is no `url`"))?;
        Ok((url, self.base(connection)))
    }

    fn base(&self, connection: &Option<String>) -> &Path {
        if connection.is_some() { &self.connections_folder } else { &self.job_folder }
    }

    fn bigquery(&self, options: BigQueryOptions, connection: &Option<String>) -> Result<BigQuery> {
        let key = options.credentials.as_ref().map(|key| resolve(key, self.base(connection))).transpose()?;
        BigQuery::new(options, key)
    }

    fn path(&self, url: &Option<Template>, connection: &Option<String>) -> Result<PathBuf> {
        self.place(url, connection).and_then(|(url, base)| resolve_path(url, base))
    }
}

/// Fills in every kind of secret reference. Blocks while it asks a secret manager.
pub fn resolve(template: &Template, base: &Path) -> Result<Secret> {
    resolve_with(template, base, dice_google::secret)
}

/// The layer at a local path, a `file://` URL or a `gs://` URL. A bucket is reached with Application Default
/// Credentials. Does not connect.
pub fn open_layer(url: &str) -> Result<Layer> {
    if url.starts_with("gs://") {
        let bucket = Bucket::open(url, None, &Account::default())?;
        return Ok(Layer::new(bucket.store).known_as(&bucket.url));
    }
    let folder = resolve_path(&Template::new(url), Path::new(""));
    Layer::local(&folder.map_err(|_| Error::config("a layer's place is a local path or a gs:// URL"))?)
}

fn postgres(
    (url, base): (&Template, &Path),
    password: &Option<Template>,
    limit: Option<NonZeroU8>,
) -> Result<Postgres> {
    let password = password.as_ref().map(|password| resolve(password, base)).transpose()?;
    let mut database = Postgres::new(&resolve(url, base)?, password.as_ref(), base)?;
    database.max_connections = limit.map_or(database.max_connections, |limit| limit.get().into());
    Ok(database)
}

/// Lets connectors stop what they abandoned on their servers. Call it before the process ends.
pub async fn shut_down() {
    dice_postgres::wait_for_cancellations().await;
}
