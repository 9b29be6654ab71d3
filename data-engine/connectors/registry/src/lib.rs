//! Turns a job's source and targets into connectors. This is the one place that knows them all.

use std::num::NonZeroU8;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dice_core::{Error, Result, Source, Target, resolve, resolve_path};
use dice_files::FilesTarget;
use dice_job_spec::{SourceConfig, TargetConfig, Template};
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
        })
    }

    /// The URL, with the folder that its relative paths start from.
    fn place<'a>(&'a self, url: &'a Option<Template>, connection: &Option<String>) -> Result<(&'a Template, &'a Path)> {
        let url = url.as_ref().ok_or_else(|| Error::config("there is no `url`"))?;
        Ok((url, if connection.is_some() { &self.connections_folder } else { &self.job_folder }))
    }

    fn path(&self, url: &Option<Template>, connection: &Option<String>) -> Result<PathBuf> {
        self.place(url, connection).and_then(|(url, base)| resolve_path(url, base))
    }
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
