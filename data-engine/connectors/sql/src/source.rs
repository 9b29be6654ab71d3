use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use dice_core::{
    BatchStream, Catalog, Column, Error, ReadRequest, Result, Schema, Snapshot, Source, SourceTable, Split,
};
use dice_job_spec::TableSelection;
use futures::{StreamExt, stream};
use itertools::{Either, Itertools};
use tokio::sync::{Mutex, mpsc};

use crate::pool::{Pool, Pooled};
use crate::{Database, selection};

/// What a database supplies to be a source.
#[async_trait]
pub trait SourceDialect: Database {
    /// A column's type, as the catalogue has it.
    type Declared: Send + Sync;
    /// How a column's values are decoded.
    type Codec: Clone + Send + Sync;

    async fn list(&self, session: &mut Self::Session) -> Result<Listing>;

    /// Starts a read-only transaction that sees one moment.
    async fn begin(&self, session: &mut Self::Session) -> Result<()>;

    /// The columns of one SELECT, which is parsed and not run. Refuses several statements.
    async fn columns(&self, session: &mut Self::Session, select: &str) -> Result<Vec<(String, Self::Declared)>>;

    /// The key, size and splits of a table or view.
    async fn describe(&self, session: &mut Self::Session, relation: &Relation) -> Result<Described>;

    /// Chooses each column's type, the SQL that selects it, and its codec.
    async fn bind(
        &self,
        session: &mut Self::Session,
        relation: &Relation,
        columns: Vec<(String, Self::Declared)>,
        request: &ReadRequest,
    ) -> Result<Vec<(Column, String, Self::Codec)>>;

    /// Starts a transaction that sees the moment named by [`Described::snapshot`]. Must not wait for a lock.
    async fn join(&self, _session: &mut Self::Session, _relation: &Relation, _snapshot: &str) -> Result<()> {
        Err(Error::internal("this database cannot share a snapshot"))
    }

    /// Streams a SELECT. The session is left alone until the stream has ended.
    async fn rows(
        &self,
        session: &mut Self::Session,
        select: &str,
        schema: &Schema,
        codecs: &[Self::Codec],
    ) -> Result<BatchStream<'static>>;

    /// Ends the transaction, and fails if it may have missed rows.
    async fn finish(&self, session: &mut Self::Session) -> Result<()>;
}

pub struct Listing {
    pub identity: String,
    pub default_schema: String,
    /// The schema and name of each table, and whether it is read only when named.
    pub tables: Vec<(String, String, bool)>,
}

/// What is read, as SQL.
pub struct Relation {
    pub table: SourceTable,
    /// What follows FROM.
    pub from: String,
    /// What follows WHERE.
    pub filter: String,
}

#[derive(Default)]
pub struct Described {
    pub primary_key: Vec<String>,
    pub estimated_rows: Option<u64>,
    /// Conditions of which each row meets exactly one. Empty if the table is read in one piece.
    pub splits: Vec<String>,
    /// Lets other connections see what this one sees.
    pub snapshot: Option<String>,
}

pub struct SqlSource<D: SourceDialect> {
    pool: Arc<Pool<D>>,
    selection: TableSelection,
}

impl<D: SourceDialect> SqlSource<D> {
    pub fn new(database: D, selection: TableSelection) -> Self {
        Self { pool: Arc::new(Pool::new(database)), selection }
    }

    /// Builds the relation, with users' SQL proved to be one whole query or condition: it must parse both
    /// bare and in brackets, so it can neither close ours nor add a clause.
    async fn relation(&self, session: &mut D::Session, request: &ReadRequest) -> Result<Relation> {
        let (database, table) = (&self.pool.database, request.table.clone());
        let from = match &table.query {
            None => format!("{}.{}", D::quote(&table.schema), D::quote(&table.table)),
            Some(query) => {
                let query = query.trim_end_matches(|c: char| c == ';' || c.is_whitespace());
                let from = format!("({query}\n) AS {}", D::quote(&table.table));
                for select in [query, &format!("SELECT * FROM {from}")] {
                    database
                        .columns(session, select)
                        .await
                        .map_err(|error| error.at("\"query\" must be one SELECT"))?;
                }
                from
            }
        };
        let Some(condition) = &request.settings.filter else {
            return Ok(Relation { table, from, filter: "1 = 1".into() });
        };
        let filter = format!("({condition}\n)");
        for form in [condition, &filter] {
            let select = format!("SELECT * FROM {from} WHERE {form}");
            database.columns(session, &select).await.map_err(|error| error.at("\"where\" must be one condition"))?;
        }
        Ok(Relation { table, from, filter })
    }
}

#[async_trait]
impl<D: SourceDialect> Source for SqlSource<D> {
    async fn discover(&self) -> Result<Catalog> {
        let mut session = self.pool.acquire().await?;
        let listing = self.pool.database.list(&mut session).await?;
        self.pool.release(session);
        selection::catalog(&self.selection, listing)
    }

    fn selects(&self, table: &SourceTable) -> bool {
        selection::selects(&self.selection, table)
    }

    fn can_read_again(&self) -> bool {
        true
    }

    async fn open(&self, request: &ReadRequest) -> Result<Box<dyn Snapshot>> {
        let database = &self.pool.database;
        let mut session = self.pool.acquire().await?;
        database.begin(&mut session).await?;
        let relation = self.relation(&mut session, request).await?;
        let all = database.columns(&mut session, &format!("SELECT * FROM {}", relation.from)).await?;
        let described = match relation.table.query {
            None => database.describe(&mut session, &relation).await?,
            Some(_) => Described::default(),
        };
        let names: Vec<_> = all.iter().map(|(name, _)| name.as_str()).collect();
        let (kept, key) = selection::columns(&names, &described.primary_key, request)?;
        let (kept, excluded) = all.into_iter().enumerate().partition_map(|(i, column)| match kept.contains(&i) {
            true => Either::Left(column),
            false => Either::Right(column.0),
        });
        let bound = database.bind(&mut session, &relation, kept, request).await?;
        let (columns, expressions, codecs): (Vec<_>, Vec<_>, Vec<_>) = bound.into_iter().multiunzip();

        let conditions = if described.splits.is_empty() { vec!["1 = 1".to_owned()] } else { described.splits };
        let (give_back, idle) = mpsc::unbounded_channel();
        let _ = give_back.send(Ok(session));
        Ok(Box::new(SqlSnapshot {
            pool: self.pool.clone(),
            select: format!("SELECT {} FROM {} WHERE {}", expressions.join(", "), relation.from, relation.filter),
            relation,
            schema: Schema { columns, key },
            excluded,
            codecs,
            estimated_rows: described.estimated_rows,
            splits: conditions.into_iter().map(|condition| Split(condition.into())).collect(),
            can_join: described.snapshot.is_some().into(),
            snapshot: described.snapshot.unwrap_or_default(),
            idle: Mutex::new(idle),
            give_back,
        }))
    }
}

/// A session of the snapshot between two splits, or the error of one whose split never ended.
type Idle<D> = Result<Pooled<<D as Database>::Session>>;

struct SqlSnapshot<D: SourceDialect> {
    pool: Arc<Pool<D>>,
    relation: Relation,
    select: String,
    schema: Schema,
    excluded: Vec<String>,
    codecs: Vec<D::Codec>,
    estimated_rows: Option<u64>,
    splits: Vec<Split>,
    snapshot: String,
    can_join: AtomicBool,
    idle: Mutex<mpsc::UnboundedReceiver<Idle<D>>>,
    give_back: mpsc::UnboundedSender<Idle<D>>,
}

/// A session that is reading a split. If it is dropped before the end, the snapshot is spoiled.
struct Busy<'a, D: SourceDialect> {
    session: Option<Pooled<D::Session>>,
    snapshot: &'a SqlSnapshot<D>,
    ended: bool,
}

impl<D: SourceDialect> Drop for Busy<'_, D> {
    fn drop(&mut self) {
        let Self { session, snapshot, ended } = self;
        let unfinished = || Error::new(dice_core::ErrorKind::Transient, "a part of the table was not read to its end");
        let _ = snapshot.give_back.send(session.take().filter(|_| *ended).ok_or_else(unfinished));
    }
}

impl<D: SourceDialect> SqlSnapshot<D> {
    /// A session that is in the snapshot already, or a further one if the pool has one first. So a table
    /// never waits for a connection that another table holds.
    async fn session(&self) -> Idle<D> {
        let further = async {
            if self.can_join.load(Ordering::Relaxed)
                && let Ok(mut session) = self.pool.acquire().await
                && self.pool.database.join(&mut session, &self.relation, &self.snapshot).await.is_ok()
            {
                return session;
            }
            self.can_join.store(false, Ordering::Relaxed);
            std::future::pending().await
        };
        tokio::select! {
            biased;
            own = async { self.idle.lock().await.recv().await } => own.expect("the snapshot holds the sender"),
            session = further => Ok(session),
        }
    }
}

#[async_trait]
impl<D: SourceDialect> Snapshot for SqlSnapshot<D> {
    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn excluded(&self) -> &[String] {
        &self.excluded
    }

    fn estimated_rows(&self) -> Option<u64> {
        self.estimated_rows
    }

    fn splits(&self) -> &[Split] {
        &self.splits
    }

    async fn read<'a>(&'a self, split: &Split) -> Result<BatchStream<'a>> {
        let select = format!("{} AND {}", self.select, split.0.as_str().unwrap_or_default());
        let mut session = self.session().await?;
        let rows = self.pool.database.rows(&mut session, &select, &self.schema, &self.codecs).await?;
        let next = async |(mut rows, mut busy): (BatchStream<'static>, Busy<'a, D>)| {
            let batch = rows.next().await.transpose()?;
            busy.ended = batch.is_none();
            Ok(batch.map(|batch| (batch, (rows, busy))))
        };
        Ok(stream::try_unfold((rows, Busy { session: Some(session), snapshot: self, ended: false }), next).boxed())
    }

    async fn finish(&self) -> Result<()> {
        let mut idle = self.idle.lock().await;
        while let Ok(session) = idle.try_recv() {
            let mut session = session?;
            self.pool.database.finish(&mut session).await?;
            self.pool.release(session);
        }
        Ok(())
    }
}
