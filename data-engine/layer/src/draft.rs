//! A commit in the making.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use dice_core::{
    BatchStream, Changes, DataFile, Error, ErrorKind, RecordBatch, Result, RowIds, Schema, Segment, blocking,
};
use dice_parquet::{FileWriter, WrittenFile};
use tokio::task::JoinHandle;
use uuid::Uuid;

use crate::index::{Entry, Run};
use crate::manifest::{Contents, MAX_INLINE_BYTES, StoredContents};
use crate::store::{FORMAT, Folder, json};
use crate::version::read_files;
use crate::{Bookmark, Claim, Counts, Definition, Manifest, Operation, RowHasher, Table, TableVersion};

/// Collects the files of one commit. Nobody sees them until [`Draft::commit`] publishes the manifest.
#[derive(Clone)]
pub struct Draft(Arc<Shared>);

struct Shared {
    table: Table,
    claim: Claim,
    definition: Definition,
    head: Option<Manifest>,
    /// The rows that this commit changes. `None` for a load.
    base: Option<Arc<TableVersion>>,
    salt: u64,
    next_row_id: AtomicU64,
    files: Mutex<Vec<DataFile>>,
    /// Rows of adopted files that are not part of the commit.
    outdated: Mutex<RowIds>,
    /// Every object written, to be removed if the commit is given up.
    written: Mutex<Vec<String>>,
    /// Each write holds this shared, so that giving up can wait for those under way.
    writing: tokio::sync::RwLock<()>,
}

/// What a commit does, beyond the files that its [`PartWriter`]s wrote.
#[derive(Default)]
pub struct Outcome {
    pub changes: Changes,
    /// The entries of the inserted and updated rows.
    pub index: Run,
    /// Replaces the source's state, if given.
    pub source_state: Option<Bytes>,
    pub bookmark: Bookmark,
}

impl Draft {
    /// Starts a new generation after `head`.
    pub fn load(table: &Table, claim: &Claim, head: Option<Manifest>, definition: Definition) -> Self {
        Self::new(table, claim, head, None, definition)
    }

    /// Starts a change to the rows of `base`, which is the table's head. The definition may add and widen columns.
    pub fn change(table: &Table, claim: &Claim, base: Arc<TableVersion>, definition: Definition) -> Self {
        Self::new(table, claim, Some(base.manifest.clone()), Some(base), definition)
    }

    fn new(
        table: &Table,
        claim: &Claim,
        head: Option<Manifest>,
        base: Option<Arc<TableVersion>>,
        definition: Definition,
    ) -> Self {
        Self(Arc::new(Shared {
            table: table.clone(),
            claim: claim.clone(),
            salt: head.as_ref().map_or_else(|| Uuid::new_v4().as_u64_pair().1, |head| head.salt),
            next_row_id: head.as_ref().map_or(Entry::FIRST_ID, |head| head.next_row_id).into(),
            definition,
            head,
            base,
            files: Mutex::default(),
            outdated: Mutex::default(),
            written: Mutex::default(),
            writing: Default::default(),
        }))
    }

    pub fn schema(&self) -> &Schema {
        &self.0.definition.schema
    }

    pub fn definition(&self) -> &Definition {
        &self.0.definition
    }

    pub fn table(&self) -> &Table {
        &self.0.table
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.0.claim.writer().epoch
    }

    pub(crate) fn last_change(&self) -> u64 {
        self.0.head.as_ref().map_or(0, |head| head.last_change)
    }

    /// The generation's schemas before this commit's.
    fn earlier_schemas(&self) -> impl Iterator<Item = &Schema> {
        let outgoing = self.base().map(|base| base.schema()).filter(|schema| *schema != self.schema());
        self.base().into_iter().flat_map(|base| &base.contents.schemas).chain(outgoing)
    }

    pub fn base(&self) -> Option<&Arc<TableVersion>> {
        self.0.base.as_ref()
    }

    pub fn hasher(&self) -> RowHasher {
        RowHasher::new(self.schema(), self.0.salt)
    }

    /// Ids for `rows` new rows. Those that end up unused are simply skipped.
    pub fn allocate(&self, rows: usize) -> Range<u64> {
        let first = self.0.next_row_id.fetch_add(rows as u64, Ordering::Relaxed);
        assert!(first + rows as u64 <= Entry::ID_LIMIT, "a table has used up its row ids");
        first..first + rows as u64
    }

    /// A writer of data files. Any number may work at once.
    pub fn part(&self) -> PartWriter {
        PartWriter {
            draft: self.clone(),
            file: FileWriter::new(self.schema()),
            rows: RowIds::default(),
            storing: None,
            stored: Vec::new(),
        }
    }

    /// The rows that finished parts hold.
    pub fn stored_rows(&self) -> RowIds {
        let mut all = RowIds::default();
        self.0.files.lock().unwrap().iter().for_each(|file| all.add(&file.rows));
        all.without(&self.0.outdated.lock().unwrap())
    }

    /// Makes `rows` of an earlier attempt's files part of this load. Call it before any id is allocated.
    pub fn adopt(&self, files: Vec<DataFile>, rows: &RowIds) {
        for file in files {
            self.0.next_row_id.fetch_max(file.rows.max().unwrap_or(0) + 1, Ordering::Relaxed);
            if !file.rows.is_disjoint(rows) {
                self.0.outdated.lock().unwrap().add(&file.rows.without(rows));
                self.0.files.lock().unwrap().push(file);
            }
        }
    }

    /// Keeps files from being removed if the commit is given up. Says whether that was still in time.
    pub(crate) fn spare(&self, files: &[DataFile]) -> bool {
        let mut written = self.0.written.lock().unwrap();
        written.extract_if(.., |path| files.iter().any(|file| file.segment.path == *path)).count() == files.len()
    }

    /// Reads back rows that finished parts hold.
    pub fn read(&self, rows: &RowIds) -> BatchStream<'static> {
        let (files, schema) = (self.0.files.lock().unwrap(), Arc::new(self.schema().clone()));
        read_files(
            self.folder(),
            files.iter().map(|file| (file, schema.clone())),
            self.schema(),
            rows,
            &self.schema().positions(),
        )
    }

    pub(crate) fn folder(&self) -> &Folder {
        &self.0.table.folder
    }

    pub(crate) async fn put(&self, extension: &str, bytes: Bytes) -> Result<Segment> {
        let path = format!("{}-{}.{extension}", self.epoch(), Uuid::new_v4().simple());
        let _writing = self.0.writing.read().await;
        self.0.written.lock().unwrap().push(path.clone());
        self.folder().put_segment(path, bytes).await
    }

    /// Publishes the commit, if it leaves the table with `rows` rows. Fails with [`ErrorKind::Conflict`] if the table
    /// has a newer one, and with [`ErrorKind::Superseded`] if the job has a newer writer. After other errors it may
    /// have happened.
    pub async fn commit(&self, outcome: Outcome, rows: u64) -> Result<Arc<TableVersion>> {
        let Shared { table, claim, definition, head, base, .. } = &*self.0;
        let counts = Counts::from(&outcome.changes);
        let source_state = match outcome.source_state {
            Some(state) => Some(self.put("state", state).await?),
            None => base.as_ref().and_then(|base| base.manifest.source_state.clone()),
        };
        let (manifest, contents) = match base {
            Some(base) if outcome.changes.is_empty() && base.schema() == self.schema() => {
                let (definition, bookmark) = (definition.clone(), outcome.bookmark);
                (
                    Manifest { definition, source_state, bookmark, ..base.manifest.successor(self.epoch()) },
                    base.contents.clone(),
                )
            }
            _ => {
                let draft = self.clone();
                let contents = blocking(move || draft.contents(outcome.changes, outcome.index)).await?;
                let commit = head.as_ref().map_or(1, |head| head.commit + 1);
                let manifest = Manifest {
                    format: FORMAT,
                    commit,
                    id: Uuid::new_v4(),
                    parent: head.as_ref().map(|head| head.id),
                    epoch: claim.writer().epoch,
                    time: chrono::Utc::now(),
                    operation: if base.is_some() { Operation::Change } else { Operation::Load },
                    counts,
                    generation: base.as_ref().map_or(commit, |base| base.manifest.generation),
                    last_change: commit,
                    definition: definition.clone(),
                    rows: contents.live.len(),
                    next_row_id: self.0.next_row_id.load(Ordering::Relaxed),
                    salt: self.0.salt,
                    contents: match json(&contents) {
                        small if small.len() <= MAX_INLINE_BYTES => StoredContents::Inline(contents.clone().into()),
                        large => StoredContents::Segment(self.put("contents", large).await?),
                    },
                    source_state,
                    bookmark: outcome.bookmark,
                };
                (manifest, contents)
            }
        };
        if manifest.rows != rows {
            return Err(Error::internal(format!("the commit would hold {} rows, not {rows}", manifest.rows)));
        }
        claim.check().await?;

        // From here the files may be part of the table, even if the store reports a failure.
        let written = std::mem::take(&mut *self.0.written.lock().unwrap());
        if table.publish(&manifest).await? {
            return Ok(Arc::new(TableVersion::new(table.folder.clone(), manifest, contents)));
        }
        *self.0.written.lock().unwrap() = written;
        claim.check().await?;
        Err(Error::new(ErrorKind::Conflict, "another run committed to this table meanwhile"))
    }

    fn contents(&self, changes: Changes, run: Run) -> Result<Contents> {
        let mut contents = self.base().map(|base| base.contents.clone()).unwrap_or_default();
        let added = changes.inserted.or(&changes.updated);
        let mut files = self.0.files.lock().unwrap().clone();
        if self.stored_rows() != added {
            return Err(Error::internal("the rows written are not the rows that changed"));
        }
        files.sort_by_key(|file| file.rows.min());
        contents.live = contents.live.without(&changes.deleted).without(&changes.replaced).or(&added);
        contents.live.optimize();
        contents.files.retain(|file| !file.rows.is_disjoint(&contents.live));
        contents.files.extend(files);
        contents.schemas = self.earlier_schemas().cloned().collect();
        contents.index.add(run, &contents.live, self)?;
        Ok(Contents { changes, ..contents })
    }

    /// Removes what was written, unless it was committed. A file that cannot be removed does no harm.
    pub async fn discard(&self) {
        let _idle = self.0.writing.write().await;
        let written = std::mem::take(&mut *self.0.written.lock().unwrap());
        for path in written {
            let _ = self.folder().delete(&path).await;
        }
    }
}

/// Writes rows to as many data files as they need.
pub struct PartWriter {
    draft: Draft,
    file: FileWriter,
    rows: RowIds,
    storing: Option<JoinHandle<Result<DataFile>>>,
    stored: Vec<DataFile>,
}

impl PartWriter {
    /// `ids` are the ids of the batch's rows, in order, and above all that this writer has had.
    pub async fn write(&mut self, batch: &RecordBatch, ids: &RowIds) -> Result<()> {
        assert!(ids.len() == batch.num_rows() as u64 && (ids.is_empty() || self.rows.max() < ids.min()));
        self.file.write(batch)?;
        self.rows.add(ids);
        if self.file.is_full() { self.end_file().await } else { Ok(()) }
    }

    /// Ends the file in progress, which is stored while the caller carries on.
    pub async fn end_file(&mut self) -> Result<()> {
        if let Some(previous) = self.storing.take() {
            self.stored.push(previous.await??);
        }
        if self.rows.is_empty() {
            return Ok(());
        }
        let WrittenFile { bytes, row_bytes, has_special } =
            std::mem::replace(&mut self.file, FileWriter::new(self.draft.schema())).finish()?;
        let (draft, rows) = (self.draft.clone(), std::mem::take(&mut self.rows));
        self.storing = Some(tokio::spawn(async move {
            let (segment, schema) = (draft.put("parquet", bytes).await?, draft.earlier_schemas().count());
            let file = DataFile { segment, rows, row_bytes, needs_rewrite: has_special, schema };
            draft.0.files.lock().unwrap().push(file.clone());
            Ok(file)
        }));
        Ok(())
    }

    /// Returns its files once every row is stored.
    pub async fn finish(mut self) -> Result<Vec<DataFile>> {
        self.end_file().await?;
        self.end_file().await.map(|()| self.stored)
    }
}
