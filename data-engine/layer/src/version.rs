use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use dice_core::{BatchStream, Changes, DataFile, Net, Result, RowIds, Schema, Version, blocking, conform};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use crate::index::{Entries, Entry, Finder, pairs, record};
use crate::manifest::Contents;
use crate::store::Folder;
use crate::{Manifest, RowHasher, Withheld};

/// A table as of one commit.
#[derive(Clone)]
pub struct TableVersion {
    folder: Folder,
    pub manifest: Manifest,
    pub(crate) contents: Contents,
    /// For each file, the columns that it has.
    pub(crate) written_as: Vec<Arc<Schema>>,
    /// The entries of rows that the index may no longer have, sorted.
    further_entries: Bytes,
}

impl TableVersion {
    pub(crate) fn new(folder: Folder, manifest: Manifest, contents: Contents) -> Self {
        let schemas = contents.schemas.iter().chain([&manifest.definition.schema]).cloned().map(Arc::new).collect_vec();
        let written_as =
            contents.files.iter().map(|file| schemas[file.schema.min(schemas.len() - 1)].clone()).collect();
        Self { folder, manifest, contents, written_as, further_entries: Bytes::new() }.with_files_marked()
    }

    fn with_files_marked(mut self) -> Self {
        for (file, written_as) in self.contents.files.iter_mut().zip(&self.written_as) {
            file.needs_rewrite |= !written_as.is_stored_like(&self.manifest.definition.schema);
        }
        self
    }

    pub fn schema(&self) -> &Schema {
        &self.manifest.definition.schema
    }

    pub fn hasher(&self) -> RowHasher {
        RowHasher::new(self.schema(), self.manifest.salt)
    }

    /// The same rows with other columns, which are matched by name.
    pub fn seen_as(self: &Arc<Self>, schema: &Schema) -> Arc<Self> {
        if self.schema() == schema {
            return self.clone();
        }
        let mut seen = Self::clone(self);
        seen.manifest.definition.schema = schema.clone();
        Arc::new(seen.with_files_marked())
    }

    /// The rows that a target has of this commit, if it refused some.
    pub fn withholding(self: &Arc<Self>, withheld: &Withheld) -> Arc<Self> {
        if withheld.rows.is_empty() {
            return self.clone();
        }
        let (mut held, kept) = (Self::clone(self), withheld.kept().sorted().collect_vec());
        held.contents.live = self.live().without(&withheld.ids()).or(&kept.iter().map(Entry::id).collect());
        held.further_entries = Bytes::copy_from_slice(bytemuck::cast_slice(&kept));
        for (file, schema) in
            withheld.files.iter().filter(|(file, _)| self.files().iter().all(|own| own.segment != file.segment))
        {
            // Older rows come first, as they do in a commit.
            let at = held.contents.files.partition_point(|other| other.rows.min() < file.rows.min());
            held.contents.files.insert(at, file.clone());
            held.written_as.insert(at, Arc::new(schema.clone()));
        }
        Arc::new(held.with_files_marked())
    }

    /// The index entries of the given live rows, in key order. Blocks as it reads.
    pub fn entries<'a>(&self, rows: &'a RowIds) -> Entries<'a> {
        self.finder(rows).all()
    }

    /// Looks up keys among the given live rows. Blocks as it reads.
    pub fn finder<'a>(&self, rows: &'a RowIds) -> Finder<'a> {
        Finder::new(&self.folder, &self.contents.index.runs, self.further_entries.clone(), rows)
    }

    /// One change for each key that differs in a later version. Both must hash their keys alike.
    pub async fn net_to(self: &Arc<Self>, later: &Arc<Self>) -> Result<Net> {
        let (removed, added) = (self.live().without(later.live()), later.live().without(self.live()));
        let last = &later.contents.changes;
        let changes = if removed == last.deleted.or(&last.replaced) && added == last.inserted.or(&last.updated) {
            last.clone()
        } else {
            let (before, after) = (self.clone(), later.clone());
            blocking(move || {
                let (mut old, mut new, mut changes) =
                    (before.entries(&removed), after.entries(&added), Changes::default());
                // A further entry may be in the index too.
                pairs(old.by_ref().dedup(), new.by_ref().dedup()).for_each(|pair| _ = record(&pair, &mut changes));
                old.finish().and(new.finish()).map(|()| changes)
            })
            .await?
        };
        Ok(Net { from: self.clone(), to: later.clone(), changes })
    }

    pub async fn source_state(&self) -> Result<Option<Bytes>> {
        let Some(segment) = &self.manifest.source_state else { return Ok(None) };
        self.folder.get_segment(segment).await.map(Some)
    }
}

#[async_trait]
impl Version for TableVersion {
    fn live(&self) -> &RowIds {
        &self.contents.live
    }

    fn files(&self) -> &[DataFile] {
        &self.contents.files
    }

    fn read(&self, rows: &RowIds, columns: &[usize]) -> BatchStream<'static> {
        read_files(&self.folder, self.files().iter().zip(self.written_as.iter().cloned()), self.schema(), rows, columns)
    }

    async fn file_bytes(&self, file: &DataFile) -> Result<Bytes> {
        self.folder.get_segment(&file.segment).await
    }

    fn file_url(&self, file: &DataFile) -> Option<String> {
        self.folder.url(&file.segment.path).filter(|_| !file.needs_rewrite)
    }
}

/// Holds one file in memory at a time, and checks it before any of its rows is yielded.
pub(crate) fn read_files<'a>(
    folder: &Folder,
    files: impl Iterator<Item = (&'a DataFile, Arc<Schema>)>,
    schema: &Schema,
    rows: &RowIds,
    columns: &[usize],
) -> BatchStream<'static> {
    let needed = files
        .filter(|(file, _)| !file.rows.is_disjoint(rows))
        .map(|(file, written_as)| (file.clone(), written_as))
        .collect_vec();
    let request = Arc::new((folder.clone(), schema.project(columns), rows.clone()));
    let open = move |(file, written_as): (DataFile, Arc<Schema>)| {
        let request = request.clone();
        async move {
            let (folder, wanted, rows) = &*request;
            let mut present =
                wanted.columns.iter().filter_map(|column| written_as.position(&column.name)).collect_vec();
            // Some column must tell how many rows there are.
            present.resize(present.len().max(1), 0);
            let batches =
                dice_parquet::read(folder.get_segment(&file.segment).await?, &file, &written_as, rows, &present)?;
            let found = Some(written_as.project(&present)).filter(|found| !found.is_stored_like(wanted));
            Ok::<_, dice_core::Error>(stream::iter(batches.map(move |batch| match &found {
                Some(found) => conform(found, &request.1, batch?),
                None => batch,
            })))
        }
    };
    stream::iter(needed).then(open).try_flatten().boxed()
}
