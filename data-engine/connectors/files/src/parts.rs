//! Decides which files to keep, copy and write, and produces them.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use dice_core::{DataFile, Error, Receipt, Result, RowIds, TargetTable, Version, blocking, special};
use dice_parquet::FileWriter;
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::task::AbortOnDropHandle;

use crate::disk::write_synced;
use crate::folder::{Part, Staging};

/// Once there are this many small files, a delivery folds them into one.
const MAX_SMALL_FILES: usize = 16;
const SMALL_FILE_BYTES: u64 = 1 << 20;
/// A copy holds one file in memory, and a rewrite three.
const COPIES_AT_ONCE: usize = 5;
const REWRITES_AT_ONCE: usize = 2;

enum Work {
    /// A layer file that is already what the target needs.
    Copy(DataFile),
    Write(RowIds),
}

/// Stages the files that, with those kept from `present`, hold the live rows. Returns them all.
pub async fn write(
    staging: &Staging,
    table: Arc<TargetTable>,
    version: Arc<dyn Version>,
    present: Vec<Part>,
) -> Result<(Vec<Part>, Receipt)> {
    let (mut parts, work) = plan(&*version, present);
    let start = |work| {
        let stager = Stager { folder: staging.path.clone(), table: table.clone(), version: version.clone() };
        AbortOnDropHandle::new(tokio::spawn(stager.run(work)))
    };
    let mut receipt = Receipt::default();
    let at_once = if work.iter().all(|work| matches!(work, Work::Copy(_))) { COPIES_AT_ONCE } else { REWRITES_AT_ONCE };
    let mut tasks = stream::iter(work).map(start).buffer_unordered(at_once);
    while let Some(done) = tasks.next().await {
        let (written, changed) = done??;
        parts.extend(written);
        receipt.out_of_range += changed;
    }
    Ok((parts, receipt))
}

fn plan(version: &dyn Version, present: Vec<Part>) -> (Vec<Part>, Vec<Work>) {
    let live = version.live();
    let is_small = |bytes: u64| bytes < SMALL_FILE_BYTES;
    let folds = present.iter().filter(|part| is_small(part.bytes)).count() >= MAX_SMALL_FILES;
    let (mut kept, mut work, mut missing) = (Vec::new(), Vec::new(), live.clone());
    for part in present {
        let survivors = part.rows.and(live);
        let is_whole = survivors.len() == part.rows.len();
        if survivors.is_empty() || (is_small(part.bytes) && (folds || !is_whole)) {
            continue;
        }
        missing = missing.without(&survivors);
        if is_whole { kept.push(part) } else { work.push(Work::Write(survivors)) }
    }

    let mut odds = RowIds::default();
    for file in version.files() {
        let wanted = file.rows.and(&missing);
        let is_whole = wanted.len() == file.rows.len() && !file.needs_rewrite;
        let is_all = wanted.len() == missing.len();
        match is_whole {
            true if is_all || !is_small(file.segment.bytes) => work.push(Work::Copy(file.clone())),
            _ if is_small(file.segment.bytes * wanted.len() / file.rows.len()) => odds.add(&wanted),
            _ => work.push(Work::Write(wanted)),
        }
    }
    // An empty table gets one file too, from which readers learn its columns.
    if !odds.is_empty() || live.is_empty() {
        work.push(Work::Write(odds));
    }
    (kept, work)
}

struct Stager {
    folder: PathBuf,
    table: Arc<TargetTable>,
    version: Arc<dyn Version>,
}

impl Stager {
    /// The files written, and how many values `out_of_range` changed.
    async fn run(self, work: Work) -> Result<(Vec<Part>, u64)> {
        let rows = match work {
            Work::Copy(file) => {
                return Ok((vec![self.store(self.version.file_bytes(&file).await?, file.rows).await?], 0));
            }
            Work::Write(rows) => rows,
        };
        let schema = &self.table.schema;
        let (mut parts, mut changed) = (Vec::new(), 0);
        let (mut writer, mut written) = (FileWriter::new(schema), RowIds::default());
        for file in self.version.files().iter().filter(|file| !file.rows.is_disjoint(&rows)) {
            let wanted = file.rows.and(&rows);
            let mut batches = self.version.read(&wanted, &schema.positions());
            while let Some(batch) = batches.try_next().await? {
                let (batch, count) = special::admit(schema, batch, self.table.out_of_range)?;
                writer.write(&batch)?;
                changed += count;
                // Lets other tasks on this thread have their turn.
                tokio::task::yield_now().await;
            }
            written.add(&wanted);
            if writer.is_full() {
                let full = std::mem::replace(&mut writer, FileWriter::new(schema));
                parts.push(self.store(full.finish()?.bytes, std::mem::take(&mut written)).await?);
            }
        }
        if !written.is_empty() || rows.is_empty() {
            parts.push(self.store(writer.finish()?.bytes, written).await?);
        }
        Ok((parts, changed))
    }

    async fn store(&self, bytes: Bytes, rows: RowIds) -> Result<Part> {
        let part = Part { name: Part::new_name(), bytes: bytes.len() as u64, rows };
        let path = self.folder.join(&part.name);
        blocking(move || write_synced(&path, &bytes).map_err(|error| Error::from(error).at(path.display()))).await?;
        Ok(part)
    }
}
