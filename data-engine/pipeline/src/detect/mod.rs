//! Change detection. Every row is hashed as it is read; the hashes are sorted by key and compared with
//! the index of the last commit. Memory stays bounded however large the table.

mod known;
mod sorter;
mod spool;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use dice_core::{
    Changes, Error, ErrorKind, RecordBatch, Result, RowIds, Schema, Snapshot, Version, batch_bytes, blocking,
};
use dice_layer::index::{self, Difference, Entry, compare};
use dice_layer::{Draft, Outcome, RowHasher, TableVersion};
use futures::TryStreamExt;
use itertools::{EitherOrBoth, Itertools};
use tokio::task::JoinSet;

use self::known::KnownRows;
use self::sorter::Sorter;
use self::spool::Spool;
use crate::Event;
use crate::early::Feed;
use crate::run::Run;

/// What becomes of the rows that are read.
enum Destination {
    /// A load: all are stored, and go to any target that loads early.
    Layer(Feed),
    /// A diff: those not known to be unchanged wait until the comparison says which to store.
    Spool(KnownRows, Box<Spool>),
}

pub struct Detector {
    run: Arc<Run>,
    table: String,
    draft: Draft,
    snapshot: Box<dyn Snapshot>,
    hasher: RowHasher,
    destination: Destination,
    sorter: Sorter,
    next_split: AtomicUsize,
    rows_read: AtomicU64,
    bytes_read: AtomicU64,
}

pub struct Detected {
    pub rows_read: u64,
    pub outcome: Outcome,
    /// The rows of the earlier version whose keys are gone, where both have the same key.
    pub gone: Option<RowIds>,
}

impl Detector {
    pub async fn new(
        run: &Arc<Run>,
        table: &str,
        draft: &Draft,
        snapshot: Box<dyn Snapshot>,
        feed: Feed,
    ) -> Result<Arc<Self>> {
        let scratch = &run.pipeline.options.scratch;
        let destination = match draft.base().cloned() {
            None => Destination::Layer(feed),
            Some(base) => {
                let (_lane, run) = (run.memory.lane().await, run.clone());
                let known = blocking(move || KnownRows::load(&base, &run.memory)).await?;
                Destination::Spool(known, Spool::new(draft, scratch)?.into())
            }
        };
        Ok(Arc::new(Self {
            run: run.clone(),
            table: table.to_owned(),
            draft: draft.clone(),
            snapshot,
            hasher: draft.hasher(),
            destination,
            sorter: Sorter::new(scratch),
            next_split: 0.into(),
            rows_read: 0.into(),
            bytes_read: 0.into(),
        }))
    }

    /// Reads the whole table and compares it with `earlier`, which for a diff is the draft's base.
    pub async fn detect(self: &Arc<Self>, earlier: Option<Arc<TableVersion>>) -> Result<Detected> {
        let lanes = self.snapshot.splits().len().min(self.run.memory.lanes);
        let mut readers: JoinSet<_> = (0..lanes).map(|_| self.clone().read_splits()).collect();
        while let Some(reader) = readers.join_next().await {
            reader??;
        }
        self.snapshot.finish().await?;
        if let Destination::Layer(feed) = &self.destination {
            feed.close().await;
        }
        (self.run.pipeline.options.observer)(&self.table, Event::Committing);

        let (_lane, detector) = (self.run.memory.lane().await, self.clone());
        match blocking(move || detector.compare(earlier.as_deref())).await? {
            Ok(detected) => Ok(detected),
            Err(repeated) => Err(self.repeated_key(repeated).await?),
        }
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }

    /// Stores the changed rows of a diff. A load has stored its rows already.
    pub async fn store(&self, changes: &Changes) -> Result<()> {
        let Destination::Spool(_, spool) = &self.destination else { return Ok(()) };
        let _lane = self.run.memory.lane().await;
        let mut part = self.draft.part();
        let wanted = changes.inserted.or(&changes.updated);
        for rows in spool.read(&wanted)? {
            let (batch, ids) = rows?;
            part.write(&batch, &ids).await?;
        }
        part.finish().await
    }

    async fn read_splits(self: Arc<Self>) -> Result<()> {
        let mut part = self.draft.part();
        while let Some(split) = self.snapshot.splits().get(self.next_split.fetch_add(1, Ordering::Relaxed)) {
            let _lane = self.run.memory.lane().await;
            let mut batches = self.snapshot.read(split).await?;
            let mut entries = Vec::new();
            while let Some(batch) = batches.try_next().await? {
                refuse_null_keys(self.draft.schema(), &batch)?;
                refuse_large_row(self.draft.schema(), &batch, self.run.memory.max_row_bytes)?;
                let start = entries.len();
                entries.extend(self.hasher.hash(&batch));
                match &self.destination {
                    Destination::Spool(known, spool) => spool.write(&batch, &mut entries[start..], known)?,
                    Destination::Layer(feed) => {
                        let ids = self.draft.allocate(batch.num_rows());
                        entries[start..].iter_mut().zip(ids.clone()).for_each(|(entry, id)| entry.set_id(id));
                        part.write(&batch, &ids.into()).await?;
                        feed.send(&batch).await;
                    }
                }
                if entries.len() >= Sorter::CHUNK {
                    self.sorter.add(&mut entries, &self.run.memory)?;
                }
                self.bytes_read.fetch_add(batch_bytes(&batch) as u64, Ordering::Relaxed);
                self.rows_read.fetch_add(batch.num_rows() as u64, Ordering::Relaxed);
                (self.run.pipeline.options.observer)(&self.table, Event::RowsRead(batch.num_rows() as u64));
            }
            drop(batches);
            self.sorter.add(&mut entries, &self.run.memory)?;
            part.end_file().await?;
        }
        part.finish().await
    }

    /// Walks the sorted entries beside the earlier index, and writes the new index run. The inner error
    /// is the id of a row whose key another row has too.
    fn compare(&self, earlier: Option<&TableVersion>) -> Result<Result<Detected, u64>> {
        let keyed = !self.draft.schema().key.is_empty();
        let mut old = earlier.map(|earlier| earlier.entries(earlier.live()));
        let mut sorted = self.sorter.merge();
        let (mut previous, mut repeated, mut seen) = (None::<Entry>, None, 0);
        let new = sorted.by_ref().inspect(|entry| {
            if let Some(twin) = previous.replace(*entry).filter(|previous| keyed && previous.key() == entry.key()) {
                repeated = Some(twin.id().max(entry.id()));
            }
            seen += 1;
        });

        let (mut changes, mut gone) = (Changes::default(), RowIds::default());
        let index = if self.draft.base().is_some() {
            let stored = compare(old.iter_mut().flatten(), new).filter_map(|difference| {
                difference.record(&mut changes);
                match difference {
                    Difference::Inserted(new) | Difference::Updated { new, .. } => Some(new),
                    Difference::Deleted(_) => None,
                }
            });
            let index = index::Run::write(&self.draft, stored)?;
            gone = changes.deleted.clone();
            index
        } else {
            changes.inserted = self.draft.stored_rows();
            let pairs = old.iter_mut().flatten().merge_join_by(new, |old, new| old.key().cmp(&new.key()));
            let stored = pairs.filter_map(|pair| {
                if let EitherOrBoth::Left(old) = pair {
                    gone.insert(old.id());
                }
                pair.right()
            });
            index::Run::write(&self.draft, stored)?
        };
        sorted.finish()?;
        let gone = match old.map(|old| old.finish()) {
            Some(Ok(())) => keyed.then_some(gone),
            // A load is the way out of a damaged index.
            Some(Err(error)) if self.draft.base().is_some() || error.kind != ErrorKind::Damaged => return Err(error),
            _ => None,
        };

        let rows_read = self.rows_read.load(Ordering::Relaxed);
        if seen != rows_read {
            return Err(Error::internal(format!("{rows_read} rows were read, but {seen} were compared")));
        }
        let outcome = Outcome { changes, index, source_state: None };
        Ok(repeated.map_or(Ok(Detected { rows_read, outcome, gone }), Err))
    }

    async fn repeated_key(&self, id: u64) -> Result<Error> {
        let id = RowIds::from_iter([id]);
        let batch = match &self.destination {
            Destination::Layer(_) => self.draft.read(&id).try_next().await?,
            Destination::Spool(_, spool) => spool.read(&id)?.next().transpose()?.map(|(batch, _)| batch),
        };
        let key = batch.map_or("a key".to_owned(), |batch| self.draft.schema().describe_row(&batch, 0));
        Ok(Error::new(ErrorKind::Data, format!("{key} belongs to more than one row")).remedy(KEY_REMEDY))
    }
}

/// A batch ends with the row that fills it, so only its last row can be large.
fn refuse_large_row(schema: &Schema, batch: &RecordBatch, limit: usize) -> Result<()> {
    let Some(last) = batch.num_rows().checked_sub(1).filter(|_| batch_bytes(batch) > limit) else { return Ok(()) };
    let bytes = batch_bytes(&batch.slice(last, 1));
    if bytes <= limit {
        return Ok(());
    }
    let message = format!("the row's {bytes} bytes are over the limit of {limit}, a sixteenth of the memory budget");
    let error = Error::new(ErrorKind::Data, message).at(schema.describe_row(batch, last));
    Err(error.remedy("raise --memory, or leave it out with \"where\" or \"exclude_columns\""))
}

const KEY_REMEDY: &str = "set \"key\" to columns that are unique and never NULL, or to [] to compare whole rows";

fn refuse_null_keys(schema: &Schema, batch: &RecordBatch) -> Result<()> {
    for &column in &schema.key {
        let nulls = batch.column(column).nulls().filter(|nulls| nulls.null_count() > 0);
        if let Some(row) = nulls.and_then(|nulls| nulls.iter().position(|valid| !valid)) {
            let message =
                format!("{}: column {} is NULL", schema.describe_row(batch, row), schema.columns[column].name);
            return Err(Error::new(ErrorKind::Data, message).remedy(KEY_REMEDY));
        }
    }
    Ok(())
}
