use std::io::{BufReader, BufWriter, Seek};
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;

use arrow_array::{BooleanArray, UInt64Array};
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_select::concat::concat_batches;
use arrow_select::filter::filter_record_batch;
use arrow_select::take::take_record_batch;
use dice_core::{BATCH_BYTES, BATCH_ROWS, Error, RecordBatch, Result, RowIds, batch_bytes};
use dice_layer::Draft;
use dice_layer::index::Entry;
use tempfile::SpooledTempFile;

use super::known::KnownRows;

const IN_MEMORY_BYTES: usize = 2 << 20;

/// Rows that may have changed, in the order of the ids that they would be stored under.
pub struct Spool {
    draft: Draft,
    /// Taken when the rows are read back.
    open: Mutex<Option<Batches>>,
}

struct Batches {
    writer: StreamWriter<BufWriter<SpooledTempFile>>,
    ids: Vec<Range<u64>>,
}

impl Spool {
    pub fn new(draft: &Draft, scratch: &Path) -> Result<Self> {
        let file = SpooledTempFile::new_in(IN_MEMORY_BYTES, scratch);
        let writer = StreamWriter::try_new_buffered(file, &draft.schema().arrow())?;
        Ok(Self { draft: draft.clone(), open: Mutex::new(Some(Batches { writer, ids: Vec::new() })) })
    }

    /// Keeps the rows that are not known, and gives their entries an id.
    pub fn write(&self, batch: &RecordBatch, entries: &mut [Entry], known: &KnownRows) -> Result<()> {
        let unknown: BooleanArray = known.take(entries).into_iter().map(|unchanged| !unchanged).collect();
        if unknown.true_count() == 0 {
            return Ok(());
        }
        let rows = filter_record_batch(batch, &unknown)?;
        let mut open = self.open.lock().unwrap();
        let batches = open.as_mut().expect("rows are read back only after the last write");
        let ids = self.draft.allocate(rows.num_rows());
        unknown.values().set_indices().zip(ids.clone()).for_each(|(row, id)| entries[row].set_id(id));
        batches.ids.push(ids);
        batches.writer.write(&rows).map_err(|error| Error::from(error).at("scratch file"))
    }

    /// The wanted rows with their ids, gathered into batches of the usual size. Works once.
    pub fn read<'a>(
        &self,
        wanted: &'a RowIds,
    ) -> Result<impl Iterator<Item = Result<(RecordBatch, RowIds)>> + use<'a>> {
        let Batches { writer, ids } = self.open.lock().unwrap().take().expect("rows are read back once");
        let mut file = writer.into_inner()?.into_inner().map_err(|error| error.into_error())?;
        file.rewind()?;
        let needed = ids.iter().rposition(|ids| wanted.range_cardinality(ids.clone()) > 0).map_or(0, |last| last + 1);
        let mut spooled = ids.into_iter().take(needed).zip(StreamReader::try_new(BufReader::new(file), None)?);

        let mut gather = move || {
            let (mut batches, mut all, mut bytes) = (Vec::new(), RowIds::default(), 0);
            while all.len() < BATCH_ROWS as u64 && bytes < BATCH_BYTES {
                let Some((ids, batch)) = spooled.next() else { break };
                let (first, ids) = (ids.start, RowIds::from(ids).and(wanted));
                let batch =
                    take_record_batch(&batch?, &UInt64Array::from_iter_values(ids.iter().map(|id| id - first)))?;
                if batch.num_rows() > 0 {
                    all.add(&ids);
                    bytes += batch_bytes(&batch);
                    batches.push(batch);
                }
            }
            let Some(first) = batches.first() else { return Ok(None) };
            Ok(Some((concat_batches(first.schema_ref(), &batches)?, all)))
        };
        Ok(std::iter::from_fn(move || gather().transpose()))
    }
}
