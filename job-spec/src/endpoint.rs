//! Sources and targets, as a job describes them.

use std::num::NonZeroU8;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::bigquery::fixed_keys;
use crate::document::{Fault, deserialize};
use crate::{BigQuerySource, BigQueryTarget, Template};

/// Declares an enum tagged by `type`. Serde forgets where in a tagged value an error lies, so
/// `check` reads the variant on its own to find the place.
macro_rules! tagged {
    ($(#[$doc:meta])* $name:ident { $($tag:literal => $variant:ident($config:ty),)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(tag = "type")]
        #[allow(clippy::large_enum_variant, reason = "a job has only a few")]
        pub enum $name {
            $(#[serde(rename = $tag)] $variant($config),)*
        }

        impl $name {
            /// The values that `type` can have.
            pub const KINDS: &[&str] = &[$($tag),*];

            /// The value of `type`.
            pub fn kind(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $tag,)*
                }
            }

            pub(crate) fn check(value: &Value) -> Result<(), Fault> {
                match value.get("type").and_then(Value::as_str) {
                    $(Some($tag) => check_untagged::<$config>(value),)*
                    _ => deserialize::<Self>(value).map(drop),
                }
            }
        }
    };
}

fn check_untagged<T: DeserializeOwned>(value: &Value) -> Result<(), Fault> {
    let mut fields = value.clone();
    fields.as_object_mut().and_then(|fields| fields.remove("type"));
    deserialize::<T>(&fields).map(drop)
}

tagged! {
    /// Where the rows come from.
    SourceConfig {
        "postgres" => Postgres(PostgresSource),
        "sqlite" => Sqlite(SqliteSource),
        "bigquery" => BigQuery(BigQuerySource),
    }
}

tagged! {
    /// A place that is kept up to date.
    TargetConfig {
        "postgres" => Postgres(PostgresTarget),
        "sqlite" => Sqlite(SqliteTarget),
        "files" => Files(FilesTarget),
        "bigquery" => BigQuery(BigQueryTarget),
    }
}

/// Declares a SQL source with the fields that all of them have. `#[serde(flatten)]` would let
/// unknown keys through.
macro_rules! sql_source {
    ($(#[$doc:meta])* $name:ident { $($own:tt)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($own)*
            /// The name of a connection, in place of `url` and credentials.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub connection: Option<String>,
            /// Names or globs, such as `orders` or `sales.*`. A bare `*`, the default, is every table of the
            /// default schema. Views and single partitions are read only when named.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub tables: Option<Vec<String>>,
            /// Names or globs to leave out.
            #[serde(default, skip_serializing_if = "Vec::is_empty")]
            pub exclude: Vec<String>,
            /// One SELECT to read, in place of `tables`.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub query: Option<String>,
            /// The name of the table that `query` makes.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub table: Option<String>,
            /// The schemas to which the connection confines the source.
            #[serde(skip)]
            pub(crate) schemas: Vec<String>,
        }

        impl $name {
            pub fn selection(&self) -> TableSelection {
                TableSelection {
                    tables: self.tables.clone(),
                    exclude: self.exclude.clone(),
                    query: self.query.clone(),
                    table: self.table.clone(),
                    schemas: self.schemas.clone(),
                }
            }
        }
    };
}

pub(crate) use sql_source;

/// Declares a target with the fields that all of them have.
macro_rules! target {
    ($(#[$doc:meta])* $name:ident { $($own:tt)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($own)*
            /// The name of a connection, in place of `url` and credentials.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub connection: Option<String>,
            /// What reports call this target. Default: its type, numbered if several share it.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub name: Option<String>,
            /// What the target holds. Default: `mirror`.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub write: Option<WriteMode>,
            /// Takes over a table or folder that this job did not make, and replaces its rows.
            #[serde(default, skip_serializing_if = "std::ops::Not::not")]
            pub adopt: bool,
            /// A pattern for table names, from `{table}`, `{schema}` and `{job}`. Default: `{table}`.
            #[serde(skip_serializing_if = "Option::is_none")]
            pub table_name: Option<String>,
        }

        impl $name {
            pub(crate) fn common(&self) -> TargetCommon<'_> {
                TargetCommon {
                    name: self.name.as_deref(),
                    write: self.write.unwrap_or_default(),
adopt: self.adopt,
                    table_name: self.table_name.as_deref().unwrap_or("{table}"),
                }
            }
        }
    };
}

pub(crate) use target;

sql_source! {
    /// A Postgres database.
    PostgresSource {
        /// `postgres://USER@HOST:PORT/DATABASE?sslmode=…`. May hold secret references.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub url: Option<Template>,
        /// A secret reference to the password, if the URL has none.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub password: Option<Template>,
        /// The most connections to open. Default: 4.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_connections: Option<NonZeroU8>,
        /// Reads a table even though row security hides some of its rows. A row that becomes hidden then
        /// counts as deleted.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub allow_row_security: bool,
    }
}

sql_source! {
    /// A SQLite database.
    SqliteSource {
        /// The database file's path.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub url: Option<Template>,
    }
}

target! {
    /// Tables in a Postgres database.
    PostgresTarget {
        /// `postgres://USER@HOST:PORT/DATABASE?sslmode=…`. May hold secret references.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub url: Option<Template>,
        /// A secret reference to the password, if the URL has none.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub password: Option<Template>,
        /// The schema for the tables, created if missing. Default: the user's current schema, usually `public`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub schema: Option<String>,
        /// The most connections to open. Default: 4.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_connections: Option<NonZeroU8>,
    }
}

target! {
    /// Tables in a SQLite database.
    SqliteTarget {
        /// The database file's path. The file is created if missing.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub url: Option<Template>,
    }
}

target! {
    /// A folder with one folder of files for each table.
    FilesTarget {
        /// The folder's path. It is created if missing.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub url: Option<Template>,
        /// A folder below the root of `connection`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub path: Option<String>,
        /// The files' format. Default: `parquet`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub format: Option<FileFormat>,
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WriteMode {
    /// The target equals the source.
    #[default]
    Mirror,
    /// A deleted row stays, marked by `_dice_deleted` and `_dice_deleted_at`.
    SoftDelete,
    /// Every version of each row, with `_dice_valid_from`, `_dice_valid_to` and `_dice_current`.
    History,
    /// Every change, with `_dice_operation`, `_dice_commit` and `_dice_time`.
    Append,
}

impl std::fmt::Display for WriteMode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileFormat {
    /// Apache Parquet.
    Parquet,
}

/// Which tables of a SQL source a job reads.
#[derive(Debug, Clone, Default)]
pub struct TableSelection {
    pub tables: Option<Vec<String>>,
    pub exclude: Vec<String>,
    pub query: Option<String>,
    pub table: Option<String>,
    /// Unless this is empty, tables of other schemas are treated as if they did not exist.
    pub schemas: Vec<String>,
}

/// The settings that every target has.
pub struct TargetCommon<'a> {
    pub name: Option<&'a str>,
    pub write: WriteMode,
    pub adopt: bool,
    pub table_name: &'a str,
}

/// The fields that say where a source or target is, which a connection fills in.
pub(crate) struct Access<'a> {
    /// `None` for a system that `fixed` locates instead.
    pub url: Option<&'a mut Option<Template>>,
    /// Plain keys that a connection fixes, by name.
    pub fixed: Vec<(&'static str, &'a mut Option<String>)>,
    pub connection: &'a mut Option<String>,
    /// The secret: see [`secret_key`].
    pub password: Option<&'a mut Option<Template>>,
    pub path: Option<&'a mut Option<String>>,
    pub max_connections: Option<&'a mut Option<NonZeroU8>>,
    /// The schemas that a source may read.
    pub schemas: Option<&'a mut Vec<String>>,
    /// The schema that a target writes to, or that a source looks for bare names in.
    pub schema: Option<&'a mut Option<String>>,
}

impl<'a> Access<'a> {
    fn new(url: &'a mut Option<Template>, connection: &'a mut Option<String>) -> Self {
        Self { url: Some(url), ..Self::without_url(connection) }
    }

    fn without_url(connection: &'a mut Option<String>) -> Self {
        Self {
            url: None,
            fixed: Vec::new(),
            connection,
            password: None,
            path: None,
            max_connections: None,
            schemas: None,
            schema: None,
        }
    }

    /// The key that says where it is.
    pub fn place_key(&self) -> &'static str {
        self.fixed.first().map_or("url", |(key, _)| key)
    }
}

/// What a type calls the key that holds its secret.
pub(crate) fn secret_key(kind: &str) -> &'static str {
    if kind == "bigquery" { "credentials" } else { "password" }
}

impl SourceConfig {
    pub fn selection(&self) -> TableSelection {
        match self {
            Self::Postgres(source) => source.selection(),
            Self::Sqlite(source) => source.selection(),
            Self::BigQuery(source) => source.selection(),
        }
    }

    pub(crate) fn access(&mut self) -> Access<'_> {
        match self {
            Self::Postgres(s) => Access {
                password: Some(&mut s.password),
                max_connections: Some(&mut s.max_connections),
                schemas: Some(&mut s.schemas),
                ..Access::new(&mut s.url, &mut s.connection)
            },
            Self::Sqlite(s) => Access::new(&mut s.url, &mut s.connection),
            Self::BigQuery(s) => Access {
                fixed: fixed_keys!(s),
                password: Some(&mut s.credentials),
                schemas: Some(&mut s.schemas),
                schema: Some(&mut s.dataset),
                ..Access::without_url(&mut s.connection)
            },
        }
    }
}

impl TargetConfig {
    pub fn common(&self) -> TargetCommon<'_> {
        match self {
            Self::Postgres(target) => target.common(),
            Self::Sqlite(target) => target.common(),
            Self::Files(target) => target.common(),
            Self::BigQuery(target) => target.common(),
        }
    }

    pub(crate) fn access(&mut self) -> Access<'_> {
        match self {
            Self::Postgres(t) => Access {
                password: Some(&mut t.password),
                max_connections: Some(&mut t.max_connections),
                schema: Some(&mut t.schema),
                ..Access::new(&mut t.url, &mut t.connection)
            },
            Self::Sqlite(t) => Access::new(&mut t.url, &mut t.connection),
            Self::BigQuery(t) => Access {
                fixed: fixed_keys!(t),
                password: Some(&mut t.credentials),
                schema: Some(&mut t.dataset),
                ..Access::without_url(&mut t.connection)
            },
            Self::Files(t) => Access { path: Some(&mut t.path), ..Access::new(&mut t.url, &mut t.connection) },
        }
    }
}
