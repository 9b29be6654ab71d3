//! A SQL database as a target. Each delivery is one transaction, which also moves the table's marker.

mod dialect;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
use dice_core::{
    BatchStream, Delivery, EarlyLoader, Error, Found, Marker, Naming, Net, Receipt, RecordBatch, Result, Target,
    TargetTable, Version, Writer,
};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

pub use self::dialect::{Existing, MARKER_TABLE, TableName, TargetDialect, TypedColumn};
use self::writer::TableWriter;
use crate::pool::Pool;

/// Up to this size each run checks a table's row count, and beyond it only that the table is not empty.
const MAX_COUNTED_ROWS: u64 = 100_000;

pub struct SqlTarget<D: TargetDialect> {
    pool: Pool<D>,
    location: OnceCell<(String, String)>,
    prepared: OnceCell<()>,
}

/// A table's row in [`MARKER_TABLE`].
#[derive(Serialize, Deserialize)]
struct Record {
    marker: Marker,
    /// The columns that dice made. Any others are the user's, and are left alone.
    columns: Vec<TypedColumn>,
}

/// What is in a table's place.
struct State {
    found: Found,
    existing: Option<Existing>,
    own_columns: Vec<TypedColumn>,
}

enum Rows {
    All(BatchStream<'static>),
    Changed(Net),
}

impl<D: TargetDialect> SqlTarget<D> {
    pub fn new(database: D) -> Self {
        Self { pool: Pool::new(database), location: OnceCell::new(), prepared: OnceCell::new() }
    }

    async fn location(&self, session: &mut D::Session) -> Result<&(String, String)> {
        self.location.get_or_try_init(|| self.pool.database.locate(session)).await
    }

    async fn name(&self, session: &mut D::Session, table: &str) -> Result<TableName> {
        let schema = self.location(session).await?.1.clone();
        Ok(TableName { sql: format!("{}.{}", D::quote(&schema), D::quote(table)), schema, name: table.to_owned() })
    }

    async fn state(&self, session: &mut D::Session, table: &TableName) -> Result<State> {
        let database = &self.pool.database;
        let Some(existing) = database.describe(session, table).await? else {
            return Ok(State { found: Found::Missing, existing: None, own_columns: Vec::new() });
        };
        let Some(record) = &existing.record else {
            let rows = database.integer(session, &format!("SELECT count(*) FROM {}", table.sql)).await?;
            let found = Found::Foreign(format!("{rows} rows"));
            return Ok(State { found, existing: Some(existing), own_columns: Vec::new() });
        };
        let Record { marker, columns } = Marker::parse_record(record.as_bytes())?;
        let limit = if marker.rows <= MAX_COUNTED_ROWS { marker.rows + 1 } else { 1 };
        let count = format!("SELECT count(*) FROM (SELECT 1 FROM {} LIMIT {limit}) AS some_rows", table.sql);
        let intact = columns.iter().all(|column| existing.columns.contains(column))
            && database.integer(session, &count).await? as u64 == marker.rows.min(limit);
        Ok(State {
            found: Found::Marked { marker: marker.into(), intact },
            existing: Some(existing),
            own_columns: columns,
        })
    }

    async fn write(&self, delivery: Delivery, rows: Rows) -> Result<Receipt> {
        let (database, Delivery { table, found, writer, permit, .. }) = (&self.pool.database, delivery);
        let mut session = self.pool.acquire().await?;
        let name = self.name(&mut session, &table.name).await?;
        self.prepared.get_or_try_init(|| database.prepare(&mut session, &name.schema, writer)).await?;
        database.begin(&mut session, &name, writer).await?;
        let state = self.state(&mut session, &name).await?;
        found.expect(&state.found)?;

        let columns = database.types(&mut session, &table.schema).await?;
        let mut table = TableWriter { database, session: &mut session, name: &name, schema: &table.schema, columns };
        match (rows, &state.existing) {
            (Rows::All(rows), None) => table.create(rows).await?,
            (Rows::All(rows), Some(existing)) => table.reload(existing, &state.own_columns, rows).await?,
            (Rows::Changed(net), Some(existing)) => {
                table.evolve(existing, &state.own_columns).await?;
                table.merge(existing, net).await?;
            }
            (Rows::Changed(_), None) => return Err(Error::internal("a merge was planned for a missing table")),
        }
        let columns = table.columns;
        let record = Record { marker: permit.await?, columns };
        database.commit(&mut session, &name, &serde_json::to_string(&record).expect("plain data serialises")).await?;
        self.pool.release(session);
        Ok(Receipt::default())
    }
}

#[async_trait]
impl<D: TargetDialect> Target for SqlTarget<D> {
    fn naming(&self) -> Naming {
        D::NAMING
    }

    async fn locate(&self) -> Result<Option<(String, String)>> {
        if self.pool.database.is_absent() {
            return Ok(None);
        }
        let mut session = self.pool.acquire().await?;
        let location = self.location(&mut session).await?.clone();
        self.pool.release(session);
        Ok(Some(location))
    }

    async fn evict(&self, writer: Writer) -> Result<()> {
        let mut session = self.pool.acquire().await?;
        self.pool.database.evict(&mut session, writer).await?;
        self.pool.release(session);
        Ok(())
    }

    async fn inspect(&self, table: &str) -> Result<Found> {
        if self.pool.database.is_absent() {
            return Ok(Found::Missing);
        }
        let mut session = self.pool.acquire().await?;
        let name = self.name(&mut session, table).await?;
        let state = self.state(&mut session, &name).await?;
        self.pool.release(session);
        Ok(state.found)
    }

    async fn replace(&self, delivery: Delivery, version: Arc<dyn Version>) -> Result<Receipt> {
        let rows = version.read(version.live(), &delivery.table.schema.positions());
        self.write(delivery, Rows::All(rows)).await
    }

    async fn merge(&self, delivery: Delivery, net: Net) -> Result<Receipt> {
        self.write(delivery, Rows::Changed(net)).await
    }

    async fn try_rows(&self, table: &TargetTable, rows: RecordBatch) -> Result<()> {
        let (database, mut session) = (&self.pool.database, self.pool.acquire().await?);
        let name = self.name(&mut session, &table.name).await?;
        database.begin(&mut session, &name, Writer { layer: Default::default(), epoch: 0 }).await?;
        let (existing, columns) =
            (database.describe(&mut session, &name).await?, database.types(&mut session, &table.schema).await?);
        let mut trial = TableWriter { database, session: &mut session, name: &name, schema: &table.schema, columns };
        let tried = trial.try_rows(existing.as_ref(), Box::pin(futures::stream::iter([Ok(rows)]))).await;
        database.execute(&mut session, "ROLLBACK").await?;
        self.pool.release(session);
        tried
    }

    fn early_loader(&self) -> Option<&dyn EarlyLoader> {
        D::LOADS_EARLY.then_some(self)
    }
}

#[async_trait]
impl<D: TargetDialect> EarlyLoader for SqlTarget<D> {
    async fn create(&self, delivery: Delivery, rows: BatchStream<'static>) -> Result<Receipt> {
        self.write(delivery, Rows::All(rows)).await
    }
}
