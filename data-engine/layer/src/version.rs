use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use dice_core::{BatchStream, DataFile, Result, RowIds, Schema, Version};
use futures::{StreamExt, TryStreamExt, stream};

use crate::Manifest;
use crate::index::Entries;
use crate::manifest::Contents;
use crate::store::Folder;

/// A table as of one commit.
pub struct TableVersion {
    folder: Folder,
    pub manifest: Manifest,
    pub(crate) contents: Contents,
}

impl TableVersion {
    pub(crate) fn new(folder: Folder, manifest: Manifest, contents: Contents) -> Self {
        Self { folder, manifest, contents }
    }

    /// The index entries of the given live rows, in key order. Blocks as it reads.
    pub fn entries<'a>(&self, rows: &'a RowIds) -> Entries<'a> {
        Entries::new(&self.folder, &self.contents.index.runs, rows)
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
        read_files(&self.folder, &self.contents.files, &self.manifest.definition.schema, rows, columns)
    }

    async fn file_bytes(&self, file: &DataFile) -> Result<Bytes> {
        self.folder.get_segment(&file.segment).await
    }

    fn file_url(&self, file: &DataFile) -> Option<String> {
        self.folder.url(&file.segment.path)
    }
}

/// Holds one file in memory at a time, and checks it before any of its rows is yielded.
pub(crate) fn read_files(
    folder: &Folder,
    files: &[DataFile],
    schema: &Schema,
    rows: &RowIds,
    columns: &[usize],
) -> BatchStream<'static> {
    let needed: Vec<_> = files.iter().filter(|file| !file.rows.is_disjoint(rows)).cloned().collect();
    let request = Arc::new((folder.clone(), schema.clone(), rows.clone(), columns.to_vec()));
    let open = move |file: DataFile| {
        let request = request.clone();
        async move {
            let (folder, schema, rows, columns) = &*request;
            let bytes = folder.get_segment(&file.segment).await?;
            dice_parquet::read(bytes, &file, schema, rows, columns).map(stream::iter)
        }
    };
    stream::iter(needed).then(open).try_flatten().boxed()
}
