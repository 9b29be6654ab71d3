use async_trait::async_trait;
use dice_core::{BatchStream, Naming, Result, Schema, Writer};
use serde::{Deserialize, Serialize};

use crate::Database;

/// Holds one record for each table that dice keeps in a schema.
pub const MARKER_TABLE: &str = "_dice_commits";

/// What a database supplies to be a target. Its DDL must be transactional.
#[async_trait]
pub trait TargetDialect: Database {
    const NAMING: Naming;
    /// The pseudo-column that addresses a row, even among duplicates.
    const ROW_ADDRESS: &'static str;
    /// Whether a transaction can stay open for as long as the source takes, without keeping others out.
    const LOADS_EARLY: bool;

    /// Whether the database is known not to exist, and would be created by connecting.
    fn is_absent(&self) -> bool {
        false
    }

    /// The database's identity, as its source would give it, and the schema for the tables.
    async fn locate(&self, session: &mut Self::Session) -> Result<(String, String)>;

    async fn evict(&self, _session: &mut Self::Session, _writer: Writer) -> Result<()> {
        Ok(())
    }

    /// Creates the schema and [`MARKER_TABLE`] where they are missing.
    async fn prepare(&self, session: &mut Self::Session, schema: &str, writer: Writer) -> Result<()>;

    /// Starts a transaction that excludes other dice writers of the table.
    async fn begin(&self, session: &mut Self::Session, table: &TableName, writer: Writer) -> Result<()>;

    async fn describe(&self, session: &mut Self::Session, table: &TableName) -> Result<Option<Existing>>;

    /// The type that holds each column exactly.
    async fn types(&self, session: &mut Self::Session, schema: &Schema) -> Result<Vec<TypedColumn>>;

    /// The statements to run before and after a new table is loaded.
    fn create(table: &TableName, columns: &[TypedColumn], key: &[&str]) -> (String, String);

    /// The statement that empties a table for a reload.
    fn clear(table: &TableName, existing: &Existing) -> String;

    /// Gives a table exactly `columns` and `key`, keeping its grants, indexes and dependants. The table is
    /// empty unless it is [`Existing::referenced`].
    async fn reshape(
        &self,
        session: &mut Self::Session,
        table: &TableName,
        existing: &Existing,
        columns: &[TypedColumn],
        key: &[&str],
    ) -> Result<()>;

    /// The statement that adds a column to a table with rows, or widens one. `None` if it cannot.
    fn alter(table: &str, column: &TypedColumn, is_new: bool) -> Option<String>;

    /// What follows the name of a new table that is to have the columns and the checks of `table`.
    fn like(_table: &TableName) -> Option<String> {
        None
    }

    /// Inserts rows in bulk. `fresh` says that this transaction created or truncated the table. A
    /// duplicate key is [`dice_core::ErrorKind::Drift`].
    async fn load(
        &self,
        session: &mut Self::Session,
        table: &str,
        schema: &Schema,
        columns: &[TypedColumn],
        rows: BatchStream<'static>,
        fresh: bool,
    ) -> Result<u64>;

    /// An expression that is equal for two rows only if all the given columns are identical.
    fn row_text(columns: &[String]) -> String;

    /// Stores the table's record in [`MARKER_TABLE`], and commits.
    async fn commit(&self, session: &mut Self::Session, table: &TableName, record: &str) -> Result<()>;
}

pub struct TableName {
    pub schema: String,
    pub name: String,
    /// Quoted and qualified.
    pub sql: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TypedColumn {
    pub name: String,
    #[serde(rename = "type")]
    pub sql_type: String,
}

impl TypedColumn {
    /// The columns as CREATE TABLE lists them.
    pub fn definitions<D: Database>(columns: &[Self]) -> String {
        itertools::join(columns.iter().map(|column| format!("{} {}", D::quote(&column.name), column.sql_type)), ", ")
    }
}

/// A table, or something else in its place.
#[derive(Debug, Default)]
pub struct Existing {
    pub columns: Vec<TypedColumn>,
    pub key: Vec<String>,
    /// Its record in [`MARKER_TABLE`], unless the table has been dropped and made again since.
    pub record: Option<String>,
    /// An ordinary table, and not a view or a partitioned one.
    pub plain: bool,
    /// Whether other tables' foreign keys point at it, so that it cannot be emptied.
    pub referenced: bool,
}
