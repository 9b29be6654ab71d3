//! The store in Firestore. A document has its JSON in the field `body`, and a field for each index that it is in.
//! Every query is a range of one field, so none needs a composite index.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use firestore::gcloud_sdk::google::firestore::v1 as api;
use firestore::gcloud_sdk::google_cloud_auth::credentials::anonymous;
use firestore::gcloud_sdk::prost_types::Timestamp;
use firestore::{FirestoreDb, FirestoreDbOptions};
use futures::TryStreamExt;
use itertools::Itertools;
use tokio::time::Instant;
use tonic::{Code, Status};
use url::Url;

use self::api::batch_get_documents_request::ConsistencySelector;
use self::api::precondition::ConditionType;
use self::api::value::ValueType;
use super::{Change, Collection, Document, Scan, Store, Write, failed};
use crate::{Result, is_loopback};

const PATIENCE: Duration = Duration::from_secs(20);

/// Firestore allows 500 writes a second to a collection with an indexed field that only grows, as our times do.
const WRITE_SPACING: Duration = Duration::from_micros(1_000_000 / 400);

pub struct Firestore {
    db: FirestoreDb,
    /// For each collection, the time by which its writes so far would have been made at an even rate.
    paced_until: Mutex<HashMap<&'static str, Instant>>,
}

impl Firestore {
    /// `firestore://PROJECT[/DATABASE][?endpoint=URL]`. An `http://` loopback endpoint is used without credentials.
    pub async fn open(url: &str) -> Result<Self> {
        let usage = || Status::invalid_argument("expected firestore://PROJECT[/DATABASE][?endpoint=URL]");
        let url = Url::parse(url).map_err(|_| usage())?;
        let mut options = FirestoreDbOptions::new(url.host_str().ok_or_else(usage)?.to_owned());
        if let Some(database) = Some(url.path().trim_matches('/')).filter(|database| !database.is_empty()) {
            options.database_id = database.to_owned();
        }
        options.request_timeout = Some(PATIENCE);
        let mut is_local = false;
        for (key, value) in url.query_pairs() {
            let endpoint = Url::parse(&value).ok().filter(|_| key == "endpoint").ok_or_else(usage)?;
            is_local = endpoint.scheme() != "https";
            if is_local && !is_loopback(&endpoint) {
                return Err(Status::invalid_argument("a Firestore endpoint needs https://, unless it is loopback"));
            }
            options.firebase_api_url = Some(value.into_owned());
        }
        let db = match is_local {
            true => FirestoreDb::with_options_auth(options, anonymous::Builder::new().build()).await,
            false => FirestoreDb::with_options(options).await,
        };
        Ok(Self { db: db.map_err(failed)?, paced_until: Mutex::default() })
    }

    /// When a commit may be sent. Up to a second's worth of writes goes at once.
    fn turn(&self, writes: &[Write]) -> Instant {
        let (mut paced_until, now) = (self.paced_until.lock().unwrap(), Instant::now());
        let counts =
            writes.iter().filter(|write| !write.collection.indexes.is_empty()).counts_by(|write| write.collection.name);
        let turns = counts.into_iter().map(|(collection, count)| {
            let until = paced_until.entry(collection).or_insert(now);
            *until = now.max(*until) + WRITE_SPACING * count as u32;
            *until - Duration::from_secs(1)
        });
        turns.max().unwrap_or(now)
    }

    fn path(&self, collection: &Collection, id: &str) -> String {
        format!("{}/{}/{id}", self.db.get_documents_path(), collection.name)
    }

    /// The documents that exist. With a transaction, they stay locked until it ends.
    async fn read(&self, documents: Vec<String>, transaction: Option<Vec<u8>>) -> Result<Vec<api::Document>> {
        let request = api::BatchGetDocumentsRequest {
            database: self.db.get_database_path().clone(),
            documents,
            consistency_selector: transaction.map(ConsistencySelector::Transaction),
            ..Default::default()
        };
        let responses: Vec<_> =
            self.db.client().get().batch_get_documents(request).await?.into_inner().try_collect().await?;
        let found = responses.into_iter().filter_map(|response| match response.result? {
            api::batch_get_documents_response::Result::Found(document) => Some(document),
            api::batch_get_documents_response::Result::Missing(_) => None,
        });
        Ok(found.collect())
    }

    /// Preconditions guard the documents that are written. Those only kept need a transaction that reads them.
    async fn write(&self, writes: &[Write]) -> Result<Vec<api::WriteResult>> {
        let (mut client, database) = (self.db.client().get(), self.db.get_database_path().clone());
        let mut commit = api::CommitRequest { database: database.clone(), ..Default::default() };
        let mut kept = Vec::new();
        for write in writes {
            let name = self.path(write.collection, &write.id);
            let (operation, condition) = match &write.change {
                Change::Keep { version } => {
                    kept.push((name, update_time(version)));
                    continue;
                }
                Change::Delete { version } => (
                    api::write::Operation::Delete(name),
                    version.as_deref().map(update_time).map(ConditionType::UpdateTime),
                ),
                Change::Put { version, body, keys } => {
                    let keys = write
                        .collection
                        .indexes
                        .iter()
                        .zip(keys)
                        .filter_map(|(index, key)| Some((*index, key.as_ref()?)));
                    let text = |value: &String| api::Value { value_type: Some(ValueType::StringValue(value.clone())) };
                    let fields = keys.chain([("body", body)]).map(|(field, value)| (field.to_owned(), text(value)));
                    let document = api::Document { name, fields: fields.collect(), ..Default::default() };
                    let unchanged = version.as_deref().map(update_time).map(ConditionType::UpdateTime);
                    (api::write::Operation::Update(document), unchanged.or(Some(ConditionType::Exists(false))))
                }
            };
            let current_document = condition.map(|condition| api::Precondition { condition_type: Some(condition) });
            commit.writes.push(api::Write { operation: Some(operation), current_document, ..Default::default() });
        }
        if kept.is_empty() {
            return Ok(client.commit(commit).await?.into_inner().write_results);
        }

        let begin = api::BeginTransactionRequest { database: database.clone(), ..Default::default() };
        let transaction = client.begin_transaction(begin).await?.into_inner().transaction;
        let result = async {
            let found =
                self.read(kept.iter().map(|(name, _)| name.clone()).collect(), Some(transaction.clone())).await?;
            let is_kept = |(name, time): &(String, Timestamp)| {
                found.iter().any(|document| document.name == *name && document.update_time == Some(*time))
            };
            if !kept.iter().all(is_kept) {
                return Err(Status::aborted("a document has changed"));
            }
            commit.transaction = transaction.clone();
            Ok(client.commit(commit).await?.into_inner().write_results)
        }
        .await;
        if result.is_err() {
            let _ = client.rollback(api::RollbackRequest { database, transaction, ..Default::default() }).await;
        }
        result
    }
}

fn version(time: Option<Timestamp>) -> String {
    time.unwrap_or_default().to_string()
}

fn update_time(version: &str) -> Timestamp {
    version.parse().unwrap_or_default()
}

fn document(mut found: api::Document) -> Result<Document> {
    let id = found.name.rsplit('/').next().unwrap_or_default().to_owned();
    match found.fields.remove("body").and_then(|body| body.value_type) {
        Some(ValueType::StringValue(body)) => Ok(Document { id, version: version(found.update_time), body }),
        _ => Err(Status::data_loss(format!("{} is not a document of dice's", found.name))),
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer in time")))
}

fn refused(status: Status) -> Status {
    failed(format!("{}: {}", status.code(), status.message()))
}

#[async_trait]
impl Store for Firestore {
    async fn get(&self, collection: &'static Collection, ids: &[String]) -> Result<Vec<Document>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let mut attempt = 0;
        loop {
            match in_time(self.read(ids.iter().map(|id| self.path(collection, id)).collect(), None)).await {
                Ok(found) => return found.into_iter().map(document).collect(),
                Err(status) if attempt < 3 && matches!(status.code(), Code::Unavailable | Code::Internal) => {
                    attempt += 1
                }
                Err(status) => return Err(refused(status)),
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..50 << attempt))).await;
        }
    }

    async fn scan(&self, Scan { collection, index, after, before, limit }: &Scan) -> Result<Vec<Document>> {
        let query = self.db.fluent().select().from(collection.name).limit(*limit as u32);
        let query = query.filter(|q| q.for_all([q.field(index).greater_than(after), q.field(index).less_than(before)]));
        let found = query.order(|o| o.fields([o.field(index).asc()])).query().await.map_err(failed)?;
        found.into_iter().map(document).collect()
    }

    async fn commit(&self, writes: &[Write]) -> Result<Option<Vec<String>>> {
        let turn = self.turn(writes);
        if turn > Instant::now() {
            tokio::time::sleep_until(turn).await;
        }
        let mut results = match in_time(self.write(writes)).await {
            Ok(results) => results.into_iter(),
            Err(status) => match status.code() {
                Code::Aborted | Code::FailedPrecondition | Code::AlreadyExists | Code::NotFound => return Ok(None),
                // It may have happened, so sending it again could report a conflict with itself.
                _ => return Err(refused(status)),
            },
        };
        let after = |write: &Write| match &write.change {
            Change::Keep { version } => version.clone(),
            _ => version(results.next().and_then(|result| result.update_time)),
        };
        Ok(Some(writes.iter().map(after).collect()))
    }

    /// Every look is billed.
    fn poll_interval(&self) -> Duration {
        Duration::from_secs(2)
    }
}
