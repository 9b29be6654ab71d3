//! One table at one moment, read over as many connections as can share that moment.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use dice_core::{
    BatchStream, Column, Error, LogicalType, Result, Schema, Snapshot, Split, Summary, Tracking, Value, Window,
    fingerprint,
};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tokio::sync::{Mutex, mpsc};

use crate::pool::{Pool, Pooled};
use crate::{Database, Relation, SourceDialect, Summariser};

/// A session of the snapshot between two splits, or the error of one whose split never ended.
pub type Idle<D> = Result<Pooled<<D as Database>::Session>>;

pub struct SqlSnapshot<D: SourceDialect> {
    pub pool: Arc<Pool<D>>,
    pub relation: Relation,
    /// What is selected of each row.
    pub values: String,
    pub schema: Schema,
    /// With the summariser's columns.
    pub sent: Schema,
    pub summariser: Option<Box<dyn Summariser<D::Codec>>>,
    pub excluded: Vec<String>,
    pub codecs: Vec<D::Codec>,
    pub estimated_rows: Option<u64>,
    pub splits: Vec<Split>,
    pub snapshot: String,
    pub can_join: AtomicBool,
    pub idle: Mutex<mpsc::UnboundedReceiver<Idle<D>>>,
    pub give_back: mpsc::UnboundedSender<Idle<D>>,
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
    async fn query<'a>(&'a self, select: &str, schema: &Schema, codecs: &[D::Codec]) -> Result<BatchStream<'a>> {
        let mut session = self.session().await?;
        let rows = self.pool.database.rows(&mut session, select, schema, codecs).await?;
        let next = async |reading: Option<(BatchStream<'static>, Busy<'a, D>)>| {
            let (mut rows, mut busy) = reading?;
            let batch = rows.next().await;
            busy.ended = batch.is_none();
            let goes_on = !matches!(batch, Some(Err(Error { bad_rows: None, .. })));
            Some((batch?, goes_on.then_some((rows, busy))))
        };
        Ok(stream::unfold(Some((rows, Busy { session: Some(session), snapshot: self, ended: false })), next).boxed())
    }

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

    fn tracking(&self) -> Option<Tracking> {
        let tracking = self.summariser.as_ref()?.tracking();
        Some(Tracking { basis: fingerprint(&(tracking.basis, &self.values)), ..tracking })
    }

    async fn summarise(&self, since: u64) -> Result<Option<Vec<Summary>>> {
        let Some(queries) = self.summariser.as_ref().and_then(|summariser| summariser.summaries(since)) else {
            return Ok(None);
        };
        let columns = ["bucket", "rows", "checksum"].map(|name| Column::new(name, LogicalType::Int64));
        let (schema, codecs) = (Schema { columns: columns.into(), key: Vec::new() }, [D::INTEGER; 3]);
        let batches = queries
            .iter()
            .map(|query| stream::once(self.query(query, &schema, &codecs)).try_flatten().boxed())
            .collect_vec();
        let (mut batches, mut summaries) =
            (stream::iter(batches).flatten_unordered(self.pool.database.max_connections()), Vec::new());
        while let Some(batch) = batches.try_next().await? {
            let cells = schema.cells(&batch);
            for row in 0..batch.num_rows() {
                let [Value::Int64(bucket @ 0..), Value::Int64(rows), Value::Int64(checksum)] =
                    [0, 1, 2].map(|i| cells[i].get(row))
                else {
                    return Err(Error::internal("a summary is not three integers"));
                };
                summaries.resize(summaries.len().max(bucket as usize + 1), Summary::default());
                summaries[bucket as usize] =
                    Summary { rows: rows.try_into().unwrap_or(u32::MAX), checksum: checksum as u64 };
            }
        }
        Ok(Some(summaries))
    }

    fn narrow(&mut self, buckets: &[u32]) {
        if let Some(summariser) = &self.summariser {
            self.splits =
                summariser.fetch(&self.values, buckets).into_iter().map(|select| Split(select.into())).collect();
        }
    }

    /// In one query, which can use an index on the cursor.
    fn restrict(&mut self, window: &Window) -> bool {
        D::window(window).map(|condition| self.splits = vec![self.relation.select(&self.values, &condition)]).is_some()
    }

    fn outlasts_bad_rows(&self) -> bool {
        true
    }

    async fn read<'a>(&'a self, split: &Split) -> Result<BatchStream<'a>> {
        self.query(split.0.as_str().unwrap_or_default(), &self.sent, &self.codecs).await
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
