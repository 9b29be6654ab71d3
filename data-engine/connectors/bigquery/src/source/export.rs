//! A table exported to a bucket as Parquet, and read from there file by file.

use std::io::Write;
use std::path::Path;

use dice_core::{BATCH_BYTES, BATCH_ROWS, BatchStream, Billing, Error, ErrorKind, Result};
use dice_google::{Bucket, store_error};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use serde_json::json;

use super::Reader;
use crate::api::TableId;

pub struct Export {
    bucket: Bucket,
    folder: String,
}

impl Export {
    /// Returns the export and the paths of its files.
    pub async fn run(
        reader: &Reader,
        table: &TableId,
        location: &str,
        bill: &mut Billing,
    ) -> Result<(Self, Vec<String>)> {
        let api = &reader.api;
        let bucket = api.staging.clone().expect("nothing is exported without a bucket");
        let export = Self { bucket, folder: format!("_dice_export_{}", uuid::Uuid::new_v4().simple()) };
        // A failed job may leave files, so each attempt has a folder of its own.
        let extract = |job: &str| {
            json!({ "extract": {
                "sourceTable": table,
                "destinationUris": [format!("{}/{}/{job}/*.parquet", export.bucket.url, export.folder)],
                "destinationFormat": "PARQUET",
                "compression": "SNAPPY",
            } })
            .into()
        };
        let listed = async {
            let job = api.run_with(location, extract, bill).await?;
            reader.refuse_hidden_rows(&job)?;
            let folder = format!("{}/{}", export.folder, job.job_reference.unwrap_or_default().job_id).into();
            let files = export.bucket.store.list(Some(&folder)).map_ok(|file| file.location.to_string());
            let files: Vec<_> = files.try_collect().await.map_err(store_error)?;
            let counts = job.statistics.and_then(|statistics| statistics.extract).unwrap_or_default();
            match counts.destination_uri_file_counts.iter().sum::<i64>() {
                written if written == files.len() as i64 && written > 0 => Ok(files),
                written => {
                    let message = format!("BigQuery exported {written} files, and the bucket has {}", files.len());
                    Err(Error::new(ErrorKind::Transient, message))
                }
            }
        };
        let files = listed.await;
        if files.is_err() {
            export.remove().await;
        }
        Ok((export, files?))
    }

    /// A row group may hold a gigabyte, so the file goes to disk first and is decoded a page at a time.
    pub async fn read(&self, path: &str, scratch: &Path) -> Result<BatchStream<'static>> {
        let unwritable = |error| Error::from(error).at("scratch file");
        let mut file = tempfile::tempfile_in(scratch).map_err(unwritable)?;
        let mut download = self.bucket.store.get(&path.into()).await.map_err(store_error)?.into_stream();
        while let Some(bytes) = download.try_next().await.map_err(store_error)? {
            file.write_all(&bytes).map_err(unwritable)?;
        }
        let place = format!("exported file {path}");
        let damaged = move |error: &dyn std::error::Error| Error::new(ErrorKind::Transient, error).at(&place);
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let builder = ParquetRecordBatchReaderBuilder::try_new_with_options(file, options).map_err(|e| damaged(&e))?;
        let row_bytes = |group: &parquet::file::metadata::RowGroupMetaData| {
            let sizes = group
                .columns()
                .iter()
                .map(|c| c.unencoded_byte_array_data_bytes().unwrap_or(0).max(c.uncompressed_size()));
            sizes.sum::<i64>() / group.num_rows().max(1)
        };
        let widest = builder.metadata().row_groups().iter().map(row_bytes).max().unwrap_or(0);
        let batch_rows = (BATCH_BYTES / widest.max(1) as usize).clamp(1, BATCH_ROWS);
        let batches = builder.with_batch_size(batch_rows).build().map_err(|error| damaged(&error))?;
        Ok(stream::iter(batches).map_err(move |error| damaged(&error)).boxed())
    }

    pub async fn remove(&self) {
        self.bucket.clear(&self.folder).await;
    }
}
