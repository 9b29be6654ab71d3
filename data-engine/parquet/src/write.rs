use std::collections::HashSet;

use arrow_array::cast::AsArray;
use arrow_schema::SchemaRef;
use bytes::Bytes;
use dice_core::{Cells, LogicalType, RecordBatch, Result, Schema, Storage, batch_bytes, special};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

use crate::codes::Codes;
use crate::{bug, file_schema};

/// A file is full at whichever of these comes first. They bound the memory of writers and readers, and
/// what a small change has to rewrite.
const FULL_ENCODED_BYTES: usize = 16 << 20;
const FULL_VALUE_BYTES: usize = 96 << 20;
const FULL_ROWS: usize = 1 << 20;

/// Builds one Parquet file, of one row group, in memory.
pub struct FileWriter {
    schema: Schema,
    arrow: SchemaRef,
    /// Made at the first batch, whose values decide the encodings.
    writer: Option<ArrowWriter<Vec<u8>>>,
    /// For the columns, by position, that have held only short codes so far.
    codes: Vec<(usize, Codes)>,
    value_bytes: usize,
    row_bytes: usize,
    has_special: bool,
}

pub struct WrittenFile {
    pub bytes: Bytes,
    /// The mean size of a row in the batch where that was largest.
    pub row_bytes: u64,
    pub has_special: bool,
}

impl FileWriter {
    pub fn new(schema: &Schema) -> Self {
        let arrow = file_schema(schema);
        Self {
            schema: schema.clone(),
            arrow,
            writer: None,
            codes: Vec::new(),
            value_bytes: 0,
            row_bytes: 0,
            has_special: false,
        }
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let bytes = batch_bytes(batch);
        self.value_bytes += bytes;
        self.row_bytes = self.row_bytes.max(bytes / batch.num_rows().max(1));
        self.has_special = self.has_special || special::any(&self.schema, batch);
        let writer = match self.writer.take() {
            Some(writer) => writer,
            None => self.start(batch)?,
        };
        let mut arrays = batch.columns().to_vec();
        self.codes.retain_mut(|(i, codes)| {
            codes.encode(batch.column(*i).as_string()).map(|keys| arrays[*i] = keys).is_some()
        });
        let named = self.arrow.fields().iter().zip(arrays).map(|(field, array)| (field.name(), array, true));
        self.writer.insert(writer).write(&RecordBatch::try_from_iter_with_nullable(named)?).map_err(bug)
    }

    pub fn is_full(&self) -> bool {
        self.value_bytes >= FULL_VALUE_BYTES
            || self.writer.as_ref().is_some_and(|writer| {
                writer.in_progress_rows() >= FULL_ROWS || writer.in_progress_size() >= FULL_ENCODED_BYTES
            })
    }

    pub fn finish(mut self) -> Result<WrittenFile> {
        let mut writer = match self.writer.take() {
            Some(writer) => writer,
            None => self.start(&RecordBatch::new_empty(self.arrow.clone()))?,
        };
        let size = writer.in_progress_size();
        writer.inner_mut().reserve(size + size / 16);
        let bytes = writer.into_inner().map_err(bug)?.into();
        Ok(WrittenFile { bytes, row_bytes: self.row_bytes as u64, has_special: self.has_special })
    }

    fn start(&mut self, sample: &RecordBatch) -> Result<ArrowWriter<Vec<u8>>> {
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_max_row_group_row_count(None)
            .set_write_batch_size(2 * dice_core::BATCH_ROWS)
            .set_data_page_row_count_limit(1 << 15)
            // Each column buffers a page, so wide tables get small ones.
            .set_data_page_size_limit(((8 << 20) / self.schema.columns.len()).clamp(8 << 10, 512 << 10));
        for (i, (column, cells)) in self.schema.columns.iter().zip(self.schema.cells(sample)).enumerate() {
            let path = ColumnPath::new(vec![column.name.clone()]);
            properties = match cells.storage {
                // Bit-packed deltas are quicker to write than a dictionary, and leave nothing to compress.
                Storage::I16(_) | Storage::I32(_) | Storage::I64(_) => properties
                    .set_column_encoding(path.clone(), Encoding::DELTA_BINARY_PACKED)
                    .set_column_compression(path, Compression::UNCOMPRESSED),
                Storage::Text(_) if repeats(&cells) => {
                    self.codes.push((i, Codes::new()));
                    properties.set_column_dictionary_enabled(path, true)
                }
                // The least and greatest of free text prune nothing, unless it is the key.
                Storage::Text(_) | Storage::Bytes(_) if !self.schema.key_names().contains(&column.name.as_str()) => {
                    properties
                        .set_column_encoding(path.clone(), Encoding::DELTA_LENGTH_BYTE_ARRAY)
                        .set_column_statistics_enabled(path, EnabledStatistics::None)
                }
                _ => properties,
            };
        }
        // Without Arrow's own metadata every reader sees the same plain Parquet types.
        let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        ArrowWriter::try_new_with_options(Vec::new(), self.arrow.clone(), options).map_err(bug)
    }
}

/// Whether the first values of a text column repeat enough for a dictionary to pay.
fn repeats(cells: &Cells) -> bool {
    let (Storage::Text(texts), LogicalType::Text) = (&cells.storage, &cells.logical) else { return false };
    let sample: Vec<_> = texts.iter().take(1024).flatten().collect();
    sample.iter().collect::<HashSet<_>>().len() * 2 <= sample.len()
}
