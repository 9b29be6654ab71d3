//! What the engine stores, as types, and how those are read and committed.

mod access;
mod job;
mod run;

use std::collections::HashSet;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use access::{AuditRecord, ConnectionRecord, LeaseRecord, TokenRecord};
use chrono::{DateTime, SubsecRound, Utc};
use itertools::Itertools;
pub use job::{ActiveRun, Demands, JobRecord, LastRun, Need, Revision};
pub use run::{Attempt, RunPart, RunRecord, Stop, Trigger};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;
use tonic::Status;

use crate::Result;
use crate::store::{Change, Collection, Document, MAX_DOCUMENT_BYTES, Scan, Store, Write};

/// The version of every record and of its keys.
const FORMAT: u32 = 1;

pub const COLLECTIONS: [&Collection; 8] = [
    JobRecord::COLLECTION,
    Revision::COLLECTION,
    RunRecord::COLLECTION,
    RunPart::COLLECTION,
    ConnectionRecord::COLLECTION,
    TokenRecord::COLLECTION,
    AuditRecord::COLLECTION,
    LeaseRecord::COLLECTION,
];

pub type Time = DateTime<Utc>;

pub fn now() -> Time {
    Utc::now().trunc_subsecs(6)
}

pub fn new_id() -> String {
    digest(&uuid::Uuid::new_v4())[..20].to_owned()
}

/// The SHA-256 of a value's JSON, in hex.
pub fn digest(value: &impl Serialize) -> String {
    hex::encode(<sha2::Sha256 as sha2::Digest>::digest(serde_json::to_vec(value).expect("plain data serialises")))
}

const LAST_MICROSECOND: i64 = 9_999_999_999_999_999;

/// Text that sorts as the times do.
pub fn oldest_first(time: Time) -> String {
    format!("{:016}", time.timestamp_micros().clamp(0, LAST_MICROSECOND))
}

pub fn newest_first(time: Time) -> String {
    format!("{:016}", LAST_MICROSECOND - time.timestamp_micros().clamp(0, LAST_MICROSECOND))
}

/// Sorts after every character that a key can have.
pub const END: &str = "~";

pub trait Record: Serialize + DeserializeOwned + Send + Sync {
    const COLLECTION: &Collection;

    fn id(&self) -> String;

    /// The record's key in one of the collection's indexes.
    fn key(&self, _index: &str) -> Option<String> {
        None
    }
}

/// A record as it was read.
#[derive(Debug, Clone)]
pub struct Stored<R> {
    pub record: R,
    pub version: String,
}

impl<R> Deref for Stored<R> {
    type Target = R;

    fn deref(&self) -> &R {
        &self.record
    }
}

impl<R> DerefMut for Stored<R> {
    fn deref_mut(&mut self) -> &mut R {
        &mut self.record
    }
}

#[derive(Serialize, Deserialize)]
struct Body<R> {
    format: u32,
    record: R,
}

fn parse<R: Record>(Document { id, version, body }: Document) -> Result<Stored<R>> {
    let place = || format!("{}/{id} in the metadata store", R::COLLECTION.name);
    let error = match serde_json::from_str(&body) {
        Ok(Body { format: FORMAT, record }) => return Ok(Stored { record, version }),
        Ok(_) => "its format is unknown".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(match serde_json::from_str::<Body<serde::de::IgnoredAny>>(&body) {
        Ok(body) if body.format > FORMAT => {
            Status::failed_precondition(format!("a newer dice wrote {}; upgrade this one", place()))
        }
        _ => Status::data_loss(format!("{} is damaged: {error}", place())),
    })
}

/// Writes that happen together or not at all.
#[derive(Default)]
pub struct Batch(Vec<Write>);

impl Batch {
    pub fn create<R: Record>(&mut self, record: &R) {
        self.put(record, None);
    }

    pub fn update<R: Record>(&mut self, stored: &Stored<R>) {
        self.put(&stored.record, Some(&stored.version));
    }

    pub fn put<R: Record>(&mut self, record: &R, version: Option<&str>) {
        let body = serde_json::to_string(&Body { format: FORMAT, record }).expect("plain data serialises");
        let keys = R::COLLECTION.indexes.iter().map(|index| record.key(index)).collect();
        self.push::<R>(record.id(), Change::Put { version: version.map(str::to_owned), body, keys });
    }

    pub fn delete<R: Record>(&mut self, id: String, version: Option<&str>) {
        self.push::<R>(id, Change::Delete { version: version.map(str::to_owned) });
    }

    /// Makes the commit depend on a record's staying as it was read.
    pub fn keep<R: Record>(&mut self, id: String, version: &str) {
        self.push::<R>(id, Change::Keep { version: version.to_owned() });
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn push<R: Record>(&mut self, id: String, change: Change) {
        self.0.push(Write { collection: R::COLLECTION, id, change });
    }
}

/// The store, in terms of records.
#[derive(Clone)]
pub struct Db {
    store: Arc<dyn Store>,
    /// The id of each run that this engine writes, so that its watchers need not wait for their next look.
    changed_runs: broadcast::Sender<Arc<str>>,
    /// If present, records that cannot be read are passed over, and this has those that have been logged.
    passed_over: Option<Arc<Mutex<HashSet<String>>>>,
}

impl Db {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, changed_runs: broadcast::Sender::new(1024), passed_over: None }
    }

    /// For the scheduler, which one damaged record must not stop.
    pub fn lenient(&self) -> Self {
        Self { passed_over: Some(Arc::default()), ..self.clone() }
    }

    fn parse_all<R: Record>(&self, documents: impl IntoIterator<Item = Document>) -> Result<Vec<Stored<R>>> {
        let Some(logged) = &self.passed_over else { return documents.into_iter().map(parse).collect() };
        let log = |error: &Status| {
            if logged.lock().unwrap().insert(error.message().to_owned()) {
                tracing::error!("the scheduler passes over a record: {}", error.message());
            }
        };
        Ok(documents.into_iter().flat_map(|document| parse(document).inspect_err(log)).collect())
    }

    pub fn poll_interval(&self) -> Duration {
        self.store.poll_interval()
    }

    pub fn changed_runs(&self) -> broadcast::Receiver<Arc<str>> {
        self.changed_runs.subscribe()
    }

    pub async fn get<R: Record>(&self, id: &str) -> Result<Option<Stored<R>>> {
        Ok(self.get_all([id.to_owned()]).await?.pop())
    }

    /// Those that exist, by id.
    pub async fn get_all<R: Record>(&self, ids: impl IntoIterator<Item = String>) -> Result<Vec<Stored<R>>> {
        let ids: Vec<_> = ids.into_iter().unique().collect();
        let found = self.store.get(R::COLLECTION, &ids).await?;
        self.parse_all(found.into_iter().sorted_by(|a, b| a.id.cmp(&b.id)))
    }

    pub async fn scan<R: Record>(
        &self,
        index: &'static str,
        after: &str,
        before: &str,
        limit: usize,
    ) -> Result<Vec<Stored<R>>> {
        if after >= before {
            return Ok(Vec::new());
        }
        let mut scan =
            Scan { collection: R::COLLECTION, index, after: after.to_owned(), before: before.to_owned(), limit };
        loop {
            let documents = self.store.scan(&scan).await?;
            let is_all = documents.len() < scan.limit;
            let mut records = self.parse_all(documents)?;
            if is_all || records.len() >= limit {
                records.truncate(limit);
                return Ok(records);
            }
            scan.limit *= 2;
        }
    }

    /// Every record whose key in an index starts with `prefix`.
    pub async fn scan_all<R: Record>(&self, index: &'static str, prefix: &str) -> Result<Vec<Stored<R>>> {
        const PAGE: usize = 1000;
        let mut all = Vec::<Stored<R>>::new();
        loop {
            let after = all.last().and_then(|last| last.key(index)).unwrap_or_else(|| prefix.to_owned());
            let page = self.scan(index, &after, &format!("{prefix}{END}"), PAGE).await?;
            let is_last = page.len() < PAGE;
            all.extend(page);
            if is_last {
                return Ok(all);
            }
        }
    }

    /// The version that each write left, or `None` if something had changed since it was read.
    pub async fn commit(&self, Batch(writes): Batch) -> Result<Option<Vec<String>>> {
        let is_large =
            |write: &&Write| matches!(&write.change, Change::Put { body, .. } if body.len() > MAX_DOCUMENT_BYTES);
        if let Some(Write { collection, id, .. }) = writes.iter().find(is_large) {
            let message = format!("{}/{id} would be over the limit of {MAX_DOCUMENT_BYTES} bytes", collection.name);
            return Err(Status::invalid_argument(message));
        }
        if writes.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let versions = self.store.commit(&writes).await?;
        for write in
            writes.iter().filter(|write| versions.is_some() && write.collection.name == RunRecord::COLLECTION.name)
        {
            let _ = self.changed_runs.send(write.id.as_str().into());
        }
        Ok(versions)
    }

    /// Runs `step`, which reads records and decides on writes, until these commit with nothing changed in between.
    pub async fn transact<T, F>(&self, step: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<(Batch, T)>>,
    {
        for attempt in 0..20 {
            let (batch, result) = step().await?;
            if self.commit(batch).await?.is_some() {
                return Ok(result);
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..2 << attempt.min(8)))).await;
        }
        Err(Status::aborted("too many changes at once; try again"))
    }
}
