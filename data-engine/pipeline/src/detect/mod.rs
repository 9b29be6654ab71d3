//! Change detection. Every row is hashed as it is read; the hashes are sorted by key and compared with
//! the index of the last commit. Memory stays bounded however large the table.

mod compare;
mod known;
mod quarantine;
mod sorter;
mod spool;
mod tracker;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use dice_core::{
    BadRow, Changes, Error, ErrorKind, RecordBatch, Result, RowIds, Schema, Snapshot, Split, Version, batch_bytes,
    blocking, conform,
};
use dice_layer::index::Entry;
use dice_layer::{Draft, Outcome, PartWriter, RowHasher, TableVersion};
use futures::{StreamExt, TryStreamExt};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use self::known::KnownRows;
pub use self::quarantine::Quarantine;
pub use self::sorter::Sorter;
use self::spool::Spool;
use self::tracker::Tracked;
pub use self::tracker::Tracker;
use crate::Event;
use crate::cursor::Highest;
use crate::early::Feed;
use crate::run::Run;

/// What the rows that are read stand for.
#[derive(Default)]
pub enum Scope {
    #[default]
    Whole,
    /// They take the place of these rows of the last commit.
    Rows(RowIds),
    /// They are new or changed, and say nothing of the others.
    Upsert,
}

/// How a snapshot's rows are to be taken.
#[derive(Default)]
pub struct Reading {
    pub scope: Scope,
    pub tracker: Option<Tracker>,
    pub highest: Option<Highest>,
    pub quarantine: Option<Quarantine>,
    /// For a load: the targets that take rows as they come.
    pub feed: Feed,
    /// For a load: rows that an earlier attempt stored, file by file.
    pub adopted: Vec<RowIds>,
}

enum Task {
    Read(Split),
    Rehash(RowIds),
}

pub struct Detector {
    run: Arc<Run>,
    table: String,
    draft: Draft,
    snapshot: Box<dyn Snapshot>,
    /// Whether the snapshot has other columns than the table.
    conforms: bool,
    pub reading: Reading,
    hasher: RowHasher,
    /// For a diff: rows not known to be unchanged wait here until the comparison says which to store.
    spool: Option<(Arc<OnceLock<KnownRows>>, Spool)>,
    sorter: Sorter,
    /// In reverse order.
    tasks: Mutex<Vec<Task>>,
    hashed: AtomicU64,
    pub rows_read: AtomicU64,
    pub bytes_read: AtomicU64,
    pub micros_waited: AtomicU64,
}

pub struct Detected {
    /// How many the table has afterwards.
    pub rows: u64,
    pub outcome: Outcome,
    /// The rows of the earlier version whose keys are gone, where both have the same key.
    pub gone: Option<RowIds>,
}

/// What one reader has gathered from its split.
struct Lane {
    part: PartWriter,
    entries: Vec<Entry>,
    tracked: Tracked,
}

impl Detector {
    pub async fn new(
        run: &Arc<Run>,
        table: &str,
        draft: &Draft,
        snapshot: Box<dyn Snapshot>,
        mut reading: Reading,
    ) -> Result<Arc<Self>> {
        let scratch = &run.pipeline.options.scratch;
        let known = match (draft.base().cloned(), &reading.scope) {
            (None, _) => None,
            (Some(base), Scope::Whole) => Some(KnownRows::start_loading(base, run).await),
            // For a few rows, spooling them costs less than reading the whole index.
            (Some(_), _) => Some(Arc::default()),
        };
        let rehashes = std::mem::take(&mut reading.adopted).into_iter().map(Task::Rehash);
        let tasks = rehashes.chain(snapshot.splits().iter().cloned().map(Task::Read)).rev().collect();
        Ok(Arc::new(Self {
            run: run.clone(),
            table: table.to_owned(),
            draft: draft.clone(),
            conforms: !snapshot.schema().is_stored_like(draft.schema()),
            snapshot,
            reading,
            hasher: draft.hasher(),
            spool: known.map(|known| Spool::new(draft, scratch).map(|spool| (known, spool))).transpose()?,
            sorter: Sorter::new(scratch),
            tasks: Mutex::new(tasks),
            hashed: 0.into(),
            rows_read: 0.into(),
            bytes_read: 0.into(),
            micros_waited: 0.into(),
        }))
    }

    /// Reads the snapshot and compares it with `earlier`, which for a diff is the draft's base.
    pub async fn detect(self: &Arc<Self>, earlier: Option<Arc<TableVersion>>) -> Result<Detected> {
        let lanes = self.tasks.lock().unwrap().len().min(self.run.memory.lanes);
        let mut readers: JoinSet<_> = (0..lanes).map(|_| self.clone().work()).collect();
        while let Some(reader) = readers.join_next().await {
            reader??;
        }
        self.snapshot.finish().await?;
        let _lane = self.run.memory.lane().await;
        if let Some(earlier) = earlier.as_ref().filter(|_| self.spool.is_none()) {
            self.carry_over(earlier).await?;
        }
        self.reading.feed.close().await;
        (self.run.pipeline.options.observer)(&self.table, Event::Committing);

        let detector = self.clone();
        match blocking(move || detector.compare(earlier.as_deref())).await? {
            Ok(detected) => Ok(detected),
            Err(repeated) => Err(self.repeated_key(repeated).await?),
        }
    }

    /// Stores the changed rows of a diff. A load has stored its rows already.
    pub async fn store(&self, changes: &Changes) -> Result<()> {
        let Some((_, spool)) = &self.spool else { return Ok(()) };
        let _lane = self.run.memory.lane().await;
        let mut part = self.draft.part();
        let wanted = changes.inserted.or(&changes.updated);
        for rows in spool.read(&wanted)? {
            let (batch, ids) = rows?;
            part.write(&batch, &ids).await?;
        }
        part.finish().await.map(drop)
    }

    fn lane(&self) -> Lane {
        Lane { part: self.draft.part(), entries: Vec::new(), tracked: Tracked::default() }
    }

    async fn work(self: Arc<Self>) -> Result<()> {
        let mut storing: Option<AbortOnDropHandle<Result<()>>> = None;
        loop {
            let Some(task) = self.tasks.lock().unwrap().pop() else { break };
            let (_memory, mut lane) = (self.run.memory.lane().await, self.lane());
            match task {
                Task::Read(split) => self.read(&split, &mut lane).await?,
                Task::Rehash(rows) => self.rehash(&rows, &mut lane).await?,
            }
            self.sorter.add(&mut lane.entries, &self.run.memory)?;
            if let Some(previous) = storing.take() {
                previous.await??;
            }
            // The file is stored while the next split is read.
            lane.part.end_file().await?;
            storing = Some(AbortOnDropHandle::new(tokio::spawn(self.clone().end_split(lane))));
        }
        match storing {
            Some(last) => last.await?,
            None => Ok(()),
        }
    }

    async fn end_split(self: Arc<Self>, Lane { part, tracked, .. }: Lane) -> Result<()> {
        let files = part.finish().await?;
        let Some(tracker) = &self.reading.tracker else { return Ok(()) };
        // A load that is read in one piece has nothing to carry on from.
        if self.spool.is_none()
            && !files.is_empty()
            && self.snapshot.splits().len() > 1
            && !tracker.tracking.has_checksums
        {
            self.draft.checkpoint(tracker.tracking.clone(), files, tracked.whole_buckets()).await?;
        }
        tracker.take(tracked);
        Ok(())
    }

    async fn read(&self, split: &Split, lane: &mut Lane) -> Result<()> {
        let mut batches = self.snapshot.read(split).await?;
        loop {
            let asked = Instant::now();
            let Some(next) = batches.next().await else { return Ok(()) };
            self.micros_waited.fetch_add(asked.elapsed().as_micros() as u64, Relaxed);
            let (batch, bad) = match next {
                Err(Error { bad_rows: Some(found), .. })
                    if self.reading.quarantine.is_some() && self.snapshot.outlasts_bad_rows() =>
                {
                    *found
                }
                other => (other?, Vec::new()),
            };
            let rows = batch.num_rows() as u64;
            self.take(batch, bad, lane).await?;
            self.rows_read.fetch_add(rows, Relaxed);
            (self.run.pipeline.options.observer)(&self.table, Event::RowsRead(rows));
        }
    }

    /// Takes a batch as the snapshot gives it.
    async fn take(&self, mut batch: RecordBatch, mut bad: Vec<BadRow>, lane: &mut Lane) -> Result<()> {
        let (schema, width) = (self.draft.schema(), self.snapshot.schema().columns.len());
        let mut tracking = batch.columns()[width..].to_vec();
        if self.conforms {
            batch = conform(self.snapshot.schema(), schema, batch)?;
        } else if !tracking.is_empty() {
            batch = batch.project(&schema.positions())?;
        }
        let bytes = batch_bytes(&batch);
        self.bytes_read.fetch_add(bytes as u64, Relaxed);
        if bytes > self.run.memory.max_row_bytes {
            refuse_large_row(schema, &batch, self.run.memory.max_row_bytes)?;
        }
        bad.extend(null_keys(schema, &batch, &bad));
        if let Some(first) = bad.first() {
            let remedy = format!("{KEY_REMEDY}; or set \"on_bad_row\" to \"quarantine\"");
            let quarantine = self
                .reading
                .quarantine
                .as_ref()
                .ok_or_else(|| Error::new(ErrorKind::Data, &first.reason).remedy(remedy))?;
            let buckets = self.reading.tracker.as_ref().and(tracking.first()).map(tracker::integers);
            lane.tracked
                .spoiled
                .extend(buckets.iter().flat_map(|buckets| bad.iter().map(|bad| buckets[bad.row] as u32)));
            let good = quarantine.take(schema, &batch, &self.hasher, buckets, bad)?;
            batch = arrow_select::filter::filter_record_batch(&batch, &good)?;
            tracking =
                tracking.iter().map(|column| arrow_select::filter::filter(column, &good)).collect::<Result<_, _>>()?;
        }
        let start = self.hash(&batch, lane);
        let entries = &mut lane.entries[start..];
        match &self.spool {
            Some((known, spool)) => spool.write(&batch, entries, known.get().unwrap_or(&KnownRows::default()))?,
            None => self.load(&batch, entries, &mut lane.part).await?,
        }
        if let Some(tracker) = &self.reading.tracker {
            tracker.add(&tracking, entries, &mut lane.tracked)?;
        }
        self.reading.quarantine.iter().for_each(|quarantine| quarantine.release(entries));
        self.sort_some(lane)
    }

    /// Adds the rows' entries to the lane's, and returns where they start.
    fn hash(&self, batch: &RecordBatch, lane: &mut Lane) -> usize {
        self.reading.highest.iter().for_each(|highest| highest.add(batch));
        self.hashed.fetch_add(batch.num_rows() as u64, Relaxed);
        let start = lane.entries.len();
        lane.entries.extend(self.hasher.hash(batch));
        start
    }

    fn sort_some(&self, lane: &mut Lane) -> Result<()> {
        if lane.entries.len() >= Sorter::CHUNK { self.sorter.add(&mut lane.entries, &self.run.memory) } else { Ok(()) }
    }

    async fn load(&self, batch: &RecordBatch, entries: &mut [Entry], part: &mut PartWriter) -> Result<()> {
        let ids = self.draft.allocate(batch.num_rows());
        entries.iter_mut().zip(ids.clone()).for_each(|(entry, id)| entry.set_id(id));
        if !ids.is_empty() {
            part.write(batch, &ids.into()).await?;
            self.reading.feed.send(batch).await;
        }
        Ok(())
    }

    /// Takes rows that are stored already.
    async fn rehash(&self, rows: &RowIds, lane: &mut Lane) -> Result<()> {
        let (mut batches, mut ids) = (self.draft.read(rows), rows.iter());
        while let Some(batch) = batches.try_next().await? {
            let start = self.hash(&batch, lane);
            lane.entries[start..].iter_mut().zip(ids.by_ref()).for_each(|(entry, id)| entry.set_id(id));
            self.reading.feed.send(&batch).await;
            self.sort_some(lane)?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// A reload takes the last good version of each row in quarantine along.
    async fn carry_over(&self, earlier: &Arc<TableVersion>) -> Result<()> {
        let keys = self.reading.quarantine.as_ref().map(Quarantine::keys).unwrap_or_default();
        if keys.is_empty() {
            return Ok(());
        }
        let (version, mut lane) = (earlier.seen_as(self.draft.schema()), self.lane());
        let earlier = earlier.clone();
        let found = blocking(move || earlier.finder(earlier.live()).find_all(keys.into_keys())).await?;
        let mut batches = version.read(&found.iter().map(Entry::id).collect(), &self.draft.schema().positions());
        while let Some(batch) = batches.try_next().await? {
            let start = self.hash(&batch, &mut lane);
            self.load(&batch, &mut lane.entries[start..], &mut lane.part).await?;
            // These are in no bucket, so the next run must read everything.
            self.reading.tracker.iter().for_each(Tracker::give_up);
        }
        self.sorter.add(&mut lane.entries, &self.run.memory)?;
        lane.part.finish().await.map(drop)
    }

    async fn repeated_key(&self, id: u64) -> Result<Error> {
        let id = RowIds::from_iter([id]);
        let batch = match &self.spool {
            None => self.draft.read(&id).try_next().await?,
            Some((_, spool)) => spool.read(&id)?.next().transpose()?.map(|(batch, _)| batch),
        };
        let key = batch.map_or("a key".to_owned(), |batch| self.draft.schema().describe_row(&batch, 0));
        Ok(Error::new(ErrorKind::Data, format!("{key} belongs to more than one row")).remedy(KEY_REMEDY))
    }
}

/// A batch ends with the row that fills it, so only its last row can be large.
fn refuse_large_row(schema: &Schema, batch: &RecordBatch, limit: usize) -> Result<()> {
    let last = batch.num_rows() - 1;
    let bytes = batch_bytes(&batch.slice(last, 1));
    if bytes <= limit {
        return Ok(());
    }
    let message = format!("the row's {bytes} bytes are over the limit of {limit}, a sixteenth of the memory budget");
    let error = Error::new(ErrorKind::Data, message).at(schema.describe_row(batch, last));
    Err(error.remedy("raise --memory, or leave it out with \"where\" or \"exclude_columns\""))
}

const KEY_REMEDY: &str = "set \"key\" to columns that are unique and never NULL, or to [] to compare whole rows";

/// Other than in rows that are known to be bad, where a NULL may stand for a value that did not fit.
fn null_keys(schema: &Schema, batch: &RecordBatch, known: &[BadRow]) -> Vec<BadRow> {
    let mut found = Vec::new();
    for &column in &schema.key {
        let Some(nulls) = batch.column(column).nulls().filter(|nulls| nulls.null_count() > 0) else { continue };
        for row in (0..batch.num_rows()).filter(|&row| nulls.is_null(row) && known.iter().all(|bad| bad.row != row)) {
            let reason = format!("{}: column {} is NULL", schema.describe_row(batch, row), schema.columns[column].name);
            found.push(BadRow { row, reason, value: None });
        }
    }
    found
}
