//! The part of Firestore's gRPC API that dice calls, on Google's own message types. Unlike Google's emulator it
//! enforces the documented limits and the shipped indexes, and it counts what would be billed.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::Request;
use axum::routing::{MethodRouter, post};
use firestore::gcloud_sdk::google::firestore::v1::structured_query::filter::FilterType;
use firestore::gcloud_sdk::google::firestore::v1::structured_query::{
    Direction, Filter, composite_filter, field_filter,
};
use firestore::gcloud_sdk::google::firestore::v1::*;
use firestore::gcloud_sdk::prost_types::Timestamp;
use prost::Message;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::{Result, Status};

pub const INDEX_FILE: &str = include_str!("../../../metadata-engine/firestore.indexes.json");

const MAX_DOCUMENT_BYTES: usize = 1 << 20;
const MAX_REQUEST_BYTES: usize = 10 << 20;
const MAX_INDEXED_BYTES: usize = 1500;
/// 500 a second for a collection with a steadily growing indexed field, judged over a few seconds.
const RATE_WINDOW: (Duration, usize) = (Duration::from_secs(4), 2000);
/// The real limit on an idle transaction is 60 s. A killed client's locks would hold up a test for that long.
const IDLE_TRANSACTION: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct State {
    documents: BTreeMap<String, Document>,
    /// What each open transaction has read, and so locked, and when it was last used.
    transactions: HashMap<Vec<u8>, (HashSet<String>, Instant)>,
    recent_writes: HashMap<String, VecDeque<Instant>>,
    indexes: serde_json::Value,
    clock: i64,
    pub reads: u64,
    pub writes: u64,
    /// Requests that broke a limit. The client hears of them too, but may hide it by trying again.
    pub violations: Vec<String>,
    /// Of each hundred commits, how many meet contention, and how many happen but lose their reply.
    pub aborts: u8,
    pub lost_replies: u8,
    pub is_down: bool,
}

pub struct FakeFirestore {
    pub url: String,
    pub state: Arc<Mutex<State>>,
}

impl FakeFirestore {
    /// Must be called within a Tokio runtime, on which it then serves.
    pub fn start() -> Self {
        let state =
            Arc::new(Mutex::new(State { indexes: serde_json::from_str(INDEX_FILE).unwrap(), ..Default::default() }));
        let router = axum::Router::new()
            .route("/google.firestore.v1.Firestore/BatchGetDocuments", method(&state, State::batch_get))
            .route("/google.firestore.v1.Firestore/RunQuery", method(&state, State::run_query))
            .route("/google.firestore.v1.Firestore/BeginTransaction", method(&state, State::begin))
            .route("/google.firestore.v1.Firestore/Commit", method(&state, State::commit))
            .route("/google.firestore.v1.Firestore/Rollback", method(&state, State::rollback));
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
        let url = format!("firestore://test?endpoint=http://{}", incoming.local_addr().unwrap());
        tokio::spawn(
            tonic::transport::Server::builder().add_routes(Routes::from(router)).serve_with_incoming(incoming),
        );
        Self { url, state }
    }
}

type Handler<Q, A> = fn(&mut State, Q) -> Result<Vec<A>>;

struct Method<Q, A>(Arc<Mutex<State>>, Handler<Q, A>);

/// On the wire, a single response is a stream of one.
impl<Q, A: Send + 'static> tonic::server::ServerStreamingService<Q> for Method<Q, A> {
    type Response = A;
    type ResponseStream = futures::stream::BoxStream<'static, Result<A>>;
    type Future = std::future::Ready<Result<tonic::Response<Self::ResponseStream>>>;

    fn call(&mut self, request: tonic::Request<Q>) -> Self::Future {
        let mut state = self.0.lock().unwrap();
        state.transactions.retain(|_, (_, used)| used.elapsed() < IDLE_TRANSACTION);
        let answers = if state.is_down {
            Err(Status::unavailable("the service is down"))
        } else {
            self.1(&mut state, request.into_inner())
        };
        std::future::ready(
            answers.map(|all| tonic::Response::new(Box::pin(futures::stream::iter(all.into_iter().map(Ok))) as _)),
        )
    }
}

fn method<Q: Message + Default + 'static, A: Message + 'static>(
    state: &Arc<Mutex<State>>,
    handler: Handler<Q, A>,
) -> MethodRouter {
    let state = state.clone();
    post(move |request: Request| async move {
        let mut grpc = tonic::server::Grpc::new(tonic_prost::ProstCodec::<A, Q>::default())
            .max_decoding_message_size(MAX_REQUEST_BYTES);
        grpc.server_streaming(Method(state, handler), request).await
    })
}

fn text(value: &Value) -> &str {
    match &value.value_type {
        Some(value::ValueType::StringValue(text)) => text,
        other => panic!("this fake knows only strings, not {other:?}"),
    }
}

fn collection_of(name: &str) -> &str {
    name.rsplit('/').nth(1).unwrap()
}

fn comparisons(filter: Filter) -> Vec<structured_query::FieldFilter> {
    match filter.filter_type.unwrap() {
        FilterType::FieldFilter(one) => vec![one],
        FilterType::CompositeFilter(all) if all.op() == composite_filter::Operator::And => {
            all.filters.into_iter().flat_map(comparisons).collect()
        }
        other => panic!("this fake does not know {other:?}"),
    }
}

impl State {
    fn violation(&mut self, what: String) -> Status {
        self.violations.push(what.clone());
        Status::invalid_argument(what)
    }

    /// A field has an ascending index unless the index file says otherwise, for it or for `*`.
    fn is_indexed(&self, collection: &str, field: &str) -> bool {
        let overrides = self.indexes["fieldOverrides"].as_array().unwrap();
        let find =
            |path| overrides.iter().find(|entry| entry["collectionGroup"] == collection && entry["fieldPath"] == path);
        let ascends = |index: &serde_json::Value| index["order"] == "ASCENDING" && index["queryScope"] == "COLLECTION";
        find(field).or(find("*")).is_none_or(|entry| entry["indexes"].as_array().unwrap().iter().any(ascends))
    }

    fn check_name(&mut self, name: &str) -> Result<()> {
        let parts: Vec<_> = name.split_once("/documents/").map_or(Vec::new(), |(_, path)| path.split('/').collect());
        let is_valid = |id: &&str| {
            !["", ".", ".."].contains(id) && id.len() <= 1500 && !(id.starts_with("__") && id.ends_with("__"))
        };
        if parts.len() == 2 && parts.iter().all(is_valid) {
            Ok(())
        } else {
            Err(self.violation(format!("bad document name {name}")))
        }
    }

    fn batch_get(&mut self, request: BatchGetDocumentsRequest) -> Result<Vec<BatchGetDocumentsResponse>> {
        request.documents.iter().try_for_each(|name| self.check_name(name))?;
        if let Some(selector) = request.consistency_selector {
            let batch_get_documents_request::ConsistencySelector::Transaction(id) = selector else {
                panic!("this fake does not know {selector:?}")
            };
            let (locked, used) =
                self.transactions.get_mut(&id).ok_or_else(|| Status::aborted("the transaction has expired"))?;
            locked.extend(request.documents.clone());
            *used = Instant::now();
        }
        self.reads += request.documents.len() as u64;
        let answer = |name: String| match self.documents.get(&name) {
            Some(document) => batch_get_documents_response::Result::Found(document.clone()),
            None => batch_get_documents_response::Result::Missing(name),
        };
        // No order is promised.
        Ok(request
            .documents
            .into_iter()
            .rev()
            .map(|name| BatchGetDocumentsResponse { result: Some(answer(name)), ..Default::default() })
            .collect())
    }

    fn run_query(&mut self, request: RunQueryRequest) -> Result<Vec<RunQueryResponse>> {
        let Some(run_query_request::QueryType::StructuredQuery(query)) = request.query_type else { panic!("no query") };
        let (collection, filters) =
            (&query.from[0].collection_id, query.r#where.into_iter().flat_map(comparisons).collect::<Vec<_>>());
        let ordered = query.order_by.iter().map(|order| &order.field);
        let fields: HashSet<_> = filters
            .iter()
            .map(|filter| &filter.field)
            .chain(ordered)
            .flatten()
            .map(|field| &field.field_path)
            .collect();
        let is_ascending = query.order_by.len() == 1 && query.order_by[0].direction() == Direction::Ascending;
        let Some(field) = fields
            .iter()
            .next()
            .filter(|field| fields.len() == 1 && is_ascending && self.is_indexed(collection, field))
        else {
            self.violations.push(format!("no index covers {fields:?} of {collection}"));
            return Err(Status::failed_precondition("the query requires an index"));
        };
        let passes = |key: &str| {
            filters.iter().all(|filter| match (filter.op(), text(filter.value.as_ref().unwrap())) {
                (field_filter::Operator::GreaterThan, bound) => key > bound,
                (field_filter::Operator::LessThan, bound) => key < bound,
                other => panic!("this fake does not know {other:?}"),
            })
        };
        let prefix = format!("{}/{collection}/", request.parent);
        let all = self.documents.range(prefix.clone()..).take_while(|(name, _)| name.starts_with(&prefix));
        let mut found: Vec<_> = all
            .filter_map(|(_, document)| Some((text(document.fields.get(*field)?), document)))
            .filter(|(key, _)| passes(key))
            .collect();
        found.sort_by_key(|(key, _)| *key);
        found.truncate(query.limit.map_or(usize::MAX, |limit| limit as usize));
        let mut answers: Vec<_> = found
            .into_iter()
            .map(|(_, found)| RunQueryResponse { document: Some(found.clone()), ..Default::default() })
            .collect();
        // An empty result is one response without a document, and is billed as one read.
        answers.resize(answers.len().max(1), Default::default());
        self.reads += answers.len() as u64;
        Ok(answers)
    }

    fn begin(&mut self, _: BeginTransactionRequest) -> Result<Vec<BeginTransactionResponse>> {
        let transaction = fastrand::u64(..).to_le_bytes().to_vec();
        self.transactions.insert(transaction.clone(), (HashSet::new(), Instant::now()));
        Ok(vec![BeginTransactionResponse { transaction }])
    }

    fn rollback(&mut self, request: RollbackRequest) -> Result<Vec<()>> {
        self.transactions.remove(&request.transaction);
        Ok(vec![()])
    }

    fn check(&mut self, name: &str, new: Option<&Document>, condition: Option<Precondition>) -> Result<()> {
        self.check_name(name)?;
        if new.is_some_and(|document| document.encoded_len() + 32 > MAX_DOCUMENT_BYTES) {
            return Err(self.violation(format!("{name} is over 1 MiB")));
        }
        for (field, value) in new.iter().flat_map(|document| &document.fields) {
            if text(value).len() > MAX_INDEXED_BYTES && self.is_indexed(collection_of(name), field) {
                return Err(self.violation(format!("the indexed field {field} of {name} is over 1,500 bytes")));
            }
        }
        // The real service makes the writer wait for a while first.
        if self.transactions.values().any(|(locked, _)| locked.contains(name)) {
            return Err(Status::aborted("too much contention on these documents"));
        }
        match (condition.and_then(|condition| condition.condition_type), self.documents.get(name)) {
            (Some(precondition::ConditionType::Exists(false)), Some(_)) => Err(Status::already_exists(name)),
            (Some(precondition::ConditionType::Exists(true)), None) => Err(Status::not_found(name)),
            (Some(precondition::ConditionType::UpdateTime(time)), found)
                if found.and_then(|found| found.update_time) != Some(time) =>
            {
                Err(Status::failed_precondition("the stored version does not match the required base version"))
            }
            _ => Ok(()),
        }
    }

    fn commit(&mut self, request: CommitRequest) -> Result<Vec<CommitResponse>> {
        if !request.transaction.is_empty() && self.transactions.remove(&request.transaction).is_none()
            || fastrand::u8(..100) < self.aborts
        {
            return Err(Status::aborted("the transaction has expired, or met contention"));
        }
        let mut changes = Vec::new();
        for write in request.writes {
            let (name, new) = match write.operation.unwrap() {
                write::Operation::Update(document) => (document.name.clone(), Some(document)),
                write::Operation::Delete(name) => (name, None),
                other => panic!("this fake does not know {other:?}"),
            };
            self.check(&name, new.as_ref(), write.current_document)?;
            changes.push((name, new));
        }

        self.clock += 1;
        let now = Timestamp {
            seconds: 1_800_000_000 + self.clock / 1_000_000,
            nanos: (self.clock % 1_000_000) as i32 * 1000,
        };
        let mut write_results = Vec::new();
        for (name, new) in changes {
            self.count_write(&name, new.as_ref());
            let old = self.documents.remove(&name);
            // A write that changes nothing keeps the old update time.
            let kept = old.filter(|old| new.as_ref().is_some_and(|new| new.fields == old.fields));
            let stored = kept.or(new.map(|new| Document { update_time: Some(now), ..new }));
            write_results.push(WriteResult {
                update_time: stored.as_ref().and_then(|stored| stored.update_time),
                ..Default::default()
            });
            self.documents.extend(stored.map(|stored| (name, stored)));
        }
        match fastrand::u8(..100) < self.lost_replies {
            true => Err(Status::unavailable("the connection was reset")),
            false => Ok(vec![CommitResponse { write_results, commit_time: Some(now) }]),
        }
    }

    fn count_write(&mut self, name: &str, new: Option<&Document>) {
        self.writes += 1;
        let collection = collection_of(name);
        if new.iter().flat_map(|document| document.fields.keys()).any(|field| self.is_indexed(collection, field)) {
            let recent = self.recent_writes.entry(collection.to_owned()).or_default();
            recent.push_back(Instant::now());
            while recent.pop_front_if(|time| time.elapsed() > RATE_WINDOW.0).is_some() {}
            if recent.len() == RATE_WINDOW.1 + 1 {
                self.violations.push(format!("over 500 writes a second to {collection}"));
            }
        }
    }
}
