//! Sources and targets, set up and read back without any of dice's code.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use rusqlite::types::ValueRef;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

/// Sorted rows, each as its values joined by `|`, with `~` for NULL.
pub type Rows = Vec<String>;

/// What a connector needs to join the target conformance suite.
pub trait Place {
    fn new() -> Self;
    /// Its `type` and `url`.
    fn config(&self) -> Value;
    /// The same kind of place, out of reach.
    fn unreachable(&self) -> Value;
    fn table(&self, name: &str) -> Rows;
    fn drop_table(&self, name: &str);
    /// Puts something of someone else's in a table's place.
    fn occupy(&self, name: &str);
    /// Removes a table's rows and leaves its marker.
    fn empty(&self, name: &str);
}

/// What a connector needs to join the source conformance suite.
pub trait Database: Place {
    fn sql(&self, script: &str);
    fn query(&self, select: &str) -> Rows;
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn sorted(rows: impl Iterator<Item = Vec<String>>) -> Rows {
    let mut rows: Rows = rows.map(|row| row.join("|")).collect();
    rows.sort();
    rows
}

macro_rules! tables_by_sql {
    () => {
        fn table(&self, name: &str) -> Rows {
            self.query(&format!("SELECT * FROM {}", quoted(name)))
        }

        fn drop_table(&self, name: &str) {
            self.sql(&format!("DROP TABLE {}", quoted(name)));
        }

        fn occupy(&self, name: &str) {
            self.sql(&format!("CREATE TABLE {0} (id integer); INSERT INTO {0} VALUES (99)", quoted(name)));
        }

        fn empty(&self, name: &str) {
            self.sql(&format!("DELETE FROM {}", quoted(name)));
        }
    };
}

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// A session on a database of its own.
pub struct Postgres {
    pub name: String,
    client: Client,
}

impl Postgres {
    pub fn port() -> u16 {
        std::env::var("DICE_TEST_POSTGRES_PORT").expect("this test needs Postgres: use tests/run").parse().unwrap()
    }

    pub fn connect(name: &str) -> Self {
        let url = format!("postgres://postgres@127.0.0.1:{}/{name}", Self::port());
        let (client, connection) = RUNTIME.block_on(tokio_postgres::connect(&url, NoTls)).unwrap();
        RUNTIME.spawn(connection);
        Self { name: name.to_owned(), client }
    }

    pub fn config_as(&self, user: &str, port: u16) -> Value {
        json!({ "type": "postgres", "url": format!("postgres://{user}@127.0.0.1:{port}/{}?sslmode=disable", self.name) })
    }

    /// How many of dice's sessions on this database meet a condition.
    pub fn dice_sessions(&self, condition: &str) -> usize {
        let ours = "datname = current_database() AND application_name LIKE 'dice%'";
        Self::connect(&self.name).query(&format!("SELECT pid FROM pg_stat_activity WHERE {ours} AND {condition}")).len()
    }
}

impl Place for Postgres {
    fn new() -> Self {
        let name = format!("test_{}", fastrand::u64(..));
        Self::connect("postgres").sql(&format!("CREATE DATABASE {name}"));
        Self::connect(&name)
    }

    fn config(&self) -> Value {
        self.config_as("postgres", Self::port())
    }

    fn unreachable(&self) -> Value {
        self.config_as("nobody_at_all", Self::port())
    }

    tables_by_sql!();
}

impl Database for Postgres {
    fn sql(&self, script: &str) {
        RUNTIME.block_on(self.client.batch_execute(script)).unwrap();
    }

    fn query(&self, select: &str) -> Rows {
        sorted(RUNTIME.block_on(self.client.simple_query(select)).unwrap().into_iter().filter_map(|message| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            Some((0..row.len()).map(|i| row.get(i).unwrap_or("~").to_owned()).collect())
        }))
    }
}

pub struct Sqlite {
    pub path: PathBuf,
    folder: TempDir,
}

impl Place for Sqlite {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { path: folder.path().join("test.db"), folder }
    }

    fn config(&self) -> Value {
        json!({ "type": "sqlite", "url": self.path })
    }

    fn unreachable(&self) -> Value {
        json!({ "type": "sqlite", "url": self.folder.path() })
    }

    tables_by_sql!();
}

impl Database for Sqlite {
    fn sql(&self, script: &str) {
        rusqlite::Connection::open(&self.path).unwrap().execute_batch(script).unwrap();
    }

    fn query(&self, select: &str) -> Rows {
        let text = |value: ValueRef| match value {
            ValueRef::Null => "~".to_owned(),
            ValueRef::Integer(number) => number.to_string(),
            ValueRef::Real(number) => format!("{number:?}"),
            ValueRef::Text(bytes) => String::from_utf8(bytes.to_vec()).unwrap(),
            ValueRef::Blob(bytes) => format!("{bytes:?}"),
        };
        let db = rusqlite::Connection::open(&self.path).unwrap();
        let mut statement = db.prepare(select).unwrap();
        let width = statement.column_count();
        let rows = statement.query_map([], |row| Ok((0..width).map(|i| text(row.get_ref_unwrap(i))).collect()));
        sorted(rows.unwrap().map(Result::unwrap))
    }
}

/// A folder of Parquet tables, read with the row reader, which dice does not use.
pub struct Folder(pub TempDir);

pub fn parquet_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(parquet_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "parquet") {
            files.push(path);
        }
    }
    files.sort();
    files
}

impl Place for Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn config(&self) -> Value {
        json!({ "type": "files", "url": self.0.path() })
    }

    fn unreachable(&self) -> Value {
        json!({ "type": "files", "url": "/dev/null/folder" })
    }

    fn table(&self, name: &str) -> Rows {
        let text = |(_, field): (String, Field)| match field {
            Field::Null => "~".to_owned(),
            Field::Str(text) => text,
            other => other.to_string(),
        };
        let files = parquet_files(&self.0.path().join(name));
        assert!(!files.is_empty(), "even an empty table has a file");
        let rows = files.iter().flat_map(|path| SerializedFileReader::try_from(path.as_path()).unwrap());
        sorted(rows.map(|row| row.unwrap().into_columns().into_iter().map(text).collect()))
    }

    fn drop_table(&self, name: &str) {
        std::fs::remove_dir_all(self.0.path().join(name)).unwrap();
    }

    fn occupy(&self, name: &str) {
        std::fs::create_dir(self.0.path().join(name)).unwrap();
        std::fs::write(self.0.path().join(name).join("theirs.parquet"), "theirs").unwrap();
    }

    fn empty(&self, name: &str) {
        parquet_files(&self.0.path().join(name)).iter().for_each(|path| std::fs::remove_file(path).unwrap());
    }
}
