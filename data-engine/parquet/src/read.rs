use bytes::Bytes;
use dice_core::{BATCH_BYTES, BATCH_ROWS, DataFile, RecordBatch, Result, RowIds, Schema};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection, RowSelector};

use crate::{bug, file_schema};

/// Decodes those rows of a layer file that are in `rows`, with `columns` in the order given.
pub fn read(
    bytes: Bytes,
    file: &DataFile,
    schema: &Schema,
    rows: &RowIds,
    columns: &[usize],
) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
    let options = ArrowReaderOptions::new().with_schema(file_schema(schema));
    let mut builder = ParquetRecordBatchReaderBuilder::try_new_with_options(bytes, options).map_err(bug)?;
    if !file.rows.is_subset(rows) {
        builder = builder.with_row_selection(selection(&file.rows, rows));
    }
    let mask = ProjectionMask::roots(builder.parquet_schema(), columns.iter().copied());
    let batch_rows = (BATCH_BYTES / file.row_bytes.max(1) as usize).clamp(1, BATCH_ROWS);
    let reader = builder.with_projection(mask).with_batch_size(batch_rows).build().map_err(bug)?;

    // Parquet yields columns in the file's order.
    let mut in_file = columns.to_vec();
    in_file.sort_unstable();
    let order: Vec<_> = columns.iter().map(|column| in_file.partition_point(|other| other < column)).collect();
    Ok(reader.map(move |batch| Ok(batch?.project(&order)?)))
}

fn selection(held: &RowIds, wanted: &RowIds) -> RowSelection {
    let mut selectors: Vec<RowSelector> = Vec::new();
    let mut next = 0;
    for position in held.and(wanted).iter().map(|id| held.rank(id) as usize - 1) {
        match selectors.last_mut() {
            Some(run) if position == next => run.row_count += 1,
            _ => selectors.extend([RowSelector::skip(position - next), RowSelector::select(1)]),
        }
        next = position + 1;
    }
    selectors.into()
}
