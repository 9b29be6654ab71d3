use std::sync::Arc;

use async_trait::async_trait;
use dice_core::{
    BatchStream, Catalog, Column, Error, LogicalType, ReadRequest, Result, Schema, Snapshot, Source, SourceTable,
    Split, Window,
};
use dice_job_spec::TableSelection;
use itertools::{Either, Itertools};
use tokio::sync::{Mutex, mpsc};

use crate::pool::Pool;
use crate::snapshot::SqlSnapshot;
use crate::summary::{Checksums, Summariser};
use crate::{Database, selection};

/// A smaller table is read in less time than it takes to ask what changed.
const MIN_TRACKED_BYTES: u64 = 4 << 20;

/// What a database supplies to be a source.
#[async_trait]
pub trait SourceDialect: Database {
    /// A column's type, as the catalogue has it.
    type Declared: Send + Sync;
    /// How a column's values are decoded.
    type Codec: Clone + Send + Sync + 'static;
    /// The codec of a 64-bit integer.
    const INTEGER: Self::Codec;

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

    /// Buckets by the database's own record of row versions, where that can be trusted for these columns.
    async fn versions(
        &self,
        _session: &mut Self::Session,
        _relation: &Relation,
        _described: &Described,
        _columns: &[(String, Self::Declared)],
    ) -> Result<Option<Box<dyn Summariser<Self::Codec>>>> {
        Ok(None)
    }

    /// An integer from 0 up to [`dice_core::Summary::MODULUS`] that tells any two lists of values apart, but for chance.
    fn checksum(_values: &[String], _seed: u64) -> Option<String> {
        None
    }

    /// A condition that at least the window's rows meet, if the database can compare the column as its type says.
    fn window(window: &Window) -> Option<String>;

    /// Starts a transaction that sees the moment named by [`Described::snapshot`]. Must not wait for a lock.
    async fn join(&self, _session: &mut Self::Session, _relation: &Relation, _snapshot: &str) -> Result<()> {
        Err(Error::internal("this database cannot share a snapshot"))
    }

    /// Streams a SELECT, going on after an error that has bad rows. The session is left alone until the end.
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

impl Relation {
    pub(crate) fn select(&self, values: &str, condition: &str) -> Split {
        Split(format!("SELECT {values} FROM {} WHERE {} AND {condition}", self.from, self.filter).into())
    }
}

#[derive(Default)]
pub struct Described {
    pub primary_key: Vec<String>,
    pub estimated_rows: Option<u64>,
    /// For a stored table: its size, and the pages of its largest part.
    pub bytes: u64,
    pub pages: u64,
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
        let (wish, kept): (_, Vec<_>) = (request.tracking, kept);
        // A condition can take in other rows as time passes, with no new version of any.
        let is_stored = described.pages > 0 && request.settings.filter.is_none();
        let mut summariser =
            match wish.by_versions && is_stored && (wish.at_any_size || described.bytes >= MIN_TRACKED_BYTES) {
                true => database.versions(&mut session, &relation, &described, &kept).await?,
                false => None,
            };
        let bound = database.bind(&mut session, &relation, kept, request).await?;
        let (columns, mut expressions, mut codecs): (Vec<_>, Vec<_>, Vec<_>) = bound.into_iter().multiunzip();
        let schema = Schema { columns, key };
        if let Some(buckets) = wish.by_checksums.filter(|_| summariser.is_none()) {
            summariser = Checksums::new::<D>(&relation, &expressions, &schema.identity(), buckets)
                .map(|found| Box::new(found) as _);
        }
        let mut sent = schema.clone();
        for (expression, codec) in summariser.iter().flat_map(|summariser| summariser.columns()) {
            sent.columns.push(Column::new(format!("_dice_{}", codecs.len()), LogicalType::Int64));
            expressions.push(expression);
            codecs.push(codec);
        }

        let values = expressions.join(", ");
        let conditions = if described.splits.is_empty() { vec!["1 = 1".to_owned()] } else { described.splits };
        let splits = conditions.iter().map(|condition| relation.select(&values, condition)).collect();
        let (give_back, idle) = mpsc::unbounded_channel();
        let _ = give_back.send(Ok(session));
        Ok(Box::new(SqlSnapshot {
            pool: self.pool.clone(),
            values,
            relation,
            schema,
            sent,
            summariser,
            excluded,
            codecs,
            estimated_rows: described.estimated_rows,
            splits,
            can_join: described.snapshot.is_some().into(),
            snapshot: described.snapshot.unwrap_or_default(),
            idle: Mutex::new(idle),
            give_back,
        }))
    }
}
