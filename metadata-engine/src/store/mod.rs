//! Where the engine keeps everything: JSON documents, range scans over their keys, and atomic commits that depend
//! on versions. All of dice's logic is above this, so a store only has to keep these three promises.

mod firestore;
mod sql;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tonic::Status;

use crate::Result;

/// Below Firestore's 1 MiB. Every store has the same limit, so that what works on one works on all.
pub const MAX_DOCUMENT_BYTES: usize = 1_000_000;

#[async_trait]
pub trait Store: Send + Sync {
    /// Those of the documents that exist, in any order.
    async fn get(&self, collection: &'static Collection, ids: &[String]) -> Result<Vec<Document>>;

    /// The documents whose key in one index lies strictly between two texts, in the order of the keys' bytes.
    async fn scan(&self, scan: &Scan) -> Result<Vec<Document>>;

    /// Makes all of the writes, of which no two are to one document, durably, and returns each document's version
    /// afterwards. Makes none and returns `None` if a version is not as expected or another commit was in the way.
    /// After an error the commit may or may not have happened.
    async fn commit(&self, writes: &[Write]) -> Result<Option<Vec<String>>>;

    /// How often it is worth looking for what other engines have written.
    fn poll_interval(&self) -> Duration;
}

#[derive(Debug)]
pub struct Collection {
    pub name: &'static str,
    pub indexes: &'static [&'static str],
}

#[derive(Debug, Clone, PartialEq)]
pub struct Document {
    pub id: String,
    /// Never comes back, even if the document is deleted and made again.
    pub version: String,
    pub body: String,
}

#[derive(Debug, Clone)]
pub struct Scan {
    pub collection: &'static Collection,
    pub index: &'static str,
    pub after: String,
    pub before: String,
    pub limit: usize,
}

#[derive(Debug, Clone)]
pub struct Write {
    pub collection: &'static Collection,
    pub id: String,
    pub change: Change,
}

#[derive(Debug, Clone)]
pub enum Change {
    /// Replaces `version`, or without one creates the document. `keys` has one entry for each of the collection's
    /// indexes: a key that no other document has, or `None` to stay out of that index.
    Put { version: Option<String>, body: String, keys: Vec<Option<String>> },
    /// Without a version, deletes whatever is there.
    Delete { version: Option<String> },
    /// Changes nothing, and makes the commit depend on the document's version.
    Keep { version: String },
}

/// Opens a SQLite path, a `postgres://` URL or `firestore://PROJECT`, and prepares it for use.
pub async fn open(url: &str) -> Result<Arc<dyn Store>> {
    Ok(match url.split_once("://") {
        Some(("postgres" | "postgresql", _)) => Arc::new(sql::SqlStore::postgres(url).await?),
        Some(("firestore", _)) => Arc::new(firestore::Firestore::open(url).await?),
        Some(("sqlite", path)) => Arc::new(sql::SqlStore::sqlite(path.as_ref()).await?),
        // A URL with a slash missing must not become a new, empty store.
        None if !url.contains("password=") && !url.split('/').next().unwrap_or_default().contains(':') => {
            Arc::new(sql::SqlStore::sqlite(url.as_ref()).await?)
        }
        _ => {
            return Err(Status::invalid_argument("a store is a SQLite path, a postgres:// URL or firestore://PROJECT"));
        }
    })
}

fn failed(cause: impl std::fmt::Display) -> Status {
    Status::unavailable(format!("the metadata store failed: {cause}"))
}
