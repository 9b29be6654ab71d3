//! The store in SQLite or Postgres: a table for each collection, with a column for each index.

use std::fmt::Write as _;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use itertools::Itertools;
use sqlx::any::{AnyPoolOptions, AnyRow};
use sqlx::{AnyConnection, AnyPool, AssertSqlSafe, Connection, Row};
use uuid::Uuid;

use super::{Change, Collection, Document, Scan, Store, Write, failed};
use crate::Result;
use crate::records::COLLECTIONS;

const PATIENCE: Duration = Duration::from_secs(10);

pub struct SqlStore {
    readers: AnyPool,
    writers: AnyPool,
    begin: &'static str,
}

impl SqlStore {
    pub async fn sqlite(path: &Path) -> Result<Self> {
        let create = || {
            let path = std::path::absolute(path)?;
            std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
            // Never opened if it exists: closing a file drops every lock that this process has on it.
            if !path.exists() {
                std::fs::OpenOptions::new().append(true).create(true).mode(0o600).open(&path)?;
            }
            url::Url::from_file_path(path).map_err(|()| std::io::Error::other("not a file's path"))
        };
        let file = create().map_err(|error| failed(format!("{}: {error}", path.display())))?;
        let url = format!("sqlite://{}", file.path());
        prepare(&url, &format!("PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {} COMMIT", schema("TEXT"))).await?;
        // SQLite has one writer. Waiting in the pool is fair, and its own busy handler sleeps.
        let pool = |size| pool(size).test_before_acquire(false).connect_lazy(&url).map_err(failed);
        Ok(Self { readers: pool(4)?, writers: pool(1)?, begin: "BEGIN IMMEDIATE" })
    }

    pub async fn postgres(url: &str) -> Result<Self> {
        // The lock is for engines that start together: IF NOT EXISTS alone can still collide.
        let lock = "SET LOCAL client_min_messages = warning; SELECT pg_advisory_xact_lock(1684628325)";
        prepare(url, &format!("BEGIN; {lock}; {} COMMIT", schema("TEXT COLLATE \"C\""))).await?;
        let pool = pool(8).connect_lazy(url).map_err(failed)?;
        // An engine that stalls in a commit must not keep its locks from the one that takes over.
        let begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '5s'";
        Ok(Self { readers: pool.clone(), writers: pool, begin })
    }

    async fn write(&self, writes: &[Write], version: &str) -> sqlx::Result<bool> {
        let mut transaction = self.writers.begin_with(self.begin).await?;
        // Locking in one order rules out deadlocks.
        for write in writes.iter().sorted_by_key(|write| (write.collection.name, &write.id)) {
            let (statement, values) = statement(write, version);
            let query =
                values.into_iter().fold(sqlx::query(AssertSqlSafe(statement)), |query, value| query.bind(value));
            let changed = query.execute(&mut *transaction).await?.rows_affected();
            if changed == 0 && !matches!(write.change, Change::Delete { version: None }) {
                return transaction.rollback().await.map(|()| false);
            }
        }
        transaction.commit().await.map(|()| true)
    }

    async fn select(&self, collection: &Collection, rest: &str, values: &[String]) -> Result<Vec<Document>> {
        let select = format!("SELECT id, version, body FROM {} WHERE {rest}", collection.name);
        let query = values.iter().fold(sqlx::query(AssertSqlSafe(select)), |query, value| query.bind(value));
        let document =
            |row: AnyRow| Ok(Document { id: row.try_get(0)?, version: row.try_get(1)?, body: row.try_get(2)? });
        in_time(query.try_map(document).fetch_all(&self.readers)).await
    }
}

fn pool(size: u32) -> AnyPoolOptions {
    AnyPoolOptions::new().max_connections(size).acquire_timeout(PATIENCE)
}

async fn in_time<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    tokio::time::timeout(2 * PATIENCE, work).await.map_err(|_| failed("it did not answer in time"))?.map_err(failed)
}

/// Connects without a pool, which would keep trying and hide the cause.
async fn prepare(url: &str, script: &str) -> Result<()> {
    sqlx::any::install_default_drivers();
    in_time(async {
        let mut connection = AnyConnection::connect(url).await?;
        sqlx::raw_sql(AssertSqlSafe(script)).execute(&mut connection).await?;
        connection.close().await
    })
    .await
}

fn schema(key_type: &str) -> String {
    let mut script = String::new();
    for Collection { name, indexes } in COLLECTIONS {
        let keys = indexes.iter().map(|index| format!(", {index} {key_type}")).join("");
        let columns = format!("id {key_type} PRIMARY KEY, version TEXT NOT NULL{keys}, body TEXT NOT NULL");
        let _ = write!(script, "CREATE TABLE IF NOT EXISTS {name} ({columns});");
        for index in *indexes {
            let _ = write!(
                script,
                "CREATE INDEX IF NOT EXISTS {name}_{index} ON {name} ({index}) WHERE {index} IS NOT NULL;"
            );
        }
    }
    script
}

fn statement<'a>(write: &'a Write, new_version: &'a str) -> (String, Vec<Option<&'a str>>) {
    let Collection { name: table, indexes } = write.collection;
    let mut values = vec![Some(write.id.as_str())];
    let mut bind = |value| {
        values.push(value);
        format!("${}", values.len())
    };
    let statement = match &write.change {
        Change::Put { version, body, keys } => {
            let mut columns = ["version", "body"].iter().chain(*indexes);
            let given = [Some(new_version), Some(body)].into_iter().chain(keys.iter().map(Option::as_deref));
            let places: Vec<_> = given.map(&mut bind).collect();
            match version {
                None => {
                    let (columns, places) = (columns.join(", "), places.join(", "));
                    format!("INSERT INTO {table} (id, {columns}) VALUES ($1, {places}) ON CONFLICT DO NOTHING")
                }
                Some(version) => {
                    let set = columns.zip(places).map(|(column, place)| format!("{column} = {place}")).join(", ");
                    format!("UPDATE {table} SET {set} WHERE id = $1 AND version = {}", bind(Some(version)))
                }
            }
        }
        Change::Delete { version: None } => format!("DELETE FROM {table} WHERE id = $1"),
        Change::Delete { version: Some(version) } => {
            format!("DELETE FROM {table} WHERE id = $1 AND version = {}", bind(Some(version)))
        }
        Change::Keep { version } => {
            format!("UPDATE {table} SET version = version WHERE id = $1 AND version = {}", bind(Some(version)))
        }
    };
    (statement, values)
}

#[async_trait]
impl Store for SqlStore {
    async fn get(&self, collection: &'static Collection, ids: &[String]) -> Result<Vec<Document>> {
        let mut found = Vec::new();
        for ids in ids.chunks(500) {
            let places = (1..=ids.len()).map(|i| format!("${i}")).join(", ");
            found.extend(self.select(collection, &format!("id IN ({places})"), ids).await?);
        }
        Ok(found)
    }

    async fn scan(&self, Scan { collection, index, after, before, limit }: &Scan) -> Result<Vec<Document>> {
        let rest = format!("{index} > $1 AND {index} < $2 ORDER BY {index} LIMIT {limit}");
        self.select(collection, &rest, &[after.clone(), before.clone()]).await
    }

    async fn commit(&self, writes: &[Write]) -> Result<Option<Vec<String>>> {
        let new = Uuid::new_v4().simple().to_string();
        let version = |write: &Write| match &write.change {
            Change::Keep { version } => version.clone(),
            _ => new.clone(),
        };
        Ok(in_time(self.write(writes, &new)).await?.then(|| writes.iter().map(version).collect()))
    }

    fn poll_interval(&self) -> Duration {
        Duration::from_millis(500)
    }
}
