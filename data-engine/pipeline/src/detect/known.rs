use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use std::sync::{Arc, OnceLock};

use dice_core::{Result, Version};
use dice_layer::TableVersion;
use dice_layer::index::Entry;

use crate::memory::{Memory, Share};
use crate::run::Run;

/// The row hashes of the last commit, or as many as memory allows. A row found here is unchanged and need
/// not be spooled. A row that is not found may be unchanged all the same, which the comparison settles.
#[derive(Default)]
pub struct KnownRows {
    /// In key order. A hash is zeroed when it is matched, so that it stands for one row only.
    hashes: Vec<AtomicU64>,
    /// Where each equal part of the key space starts in `hashes`.
    starts: Vec<u32>,
    parts: u64,
    _memory: Option<Share>,
}

const ROWS_PER_PART: u64 = 4;
const BYTES_PER_ROW: usize = 9;
/// Bounds the search where a keyless table holds one row very many times.
const MAX_PROBES: usize = 64;
/// With more, spooling the first rows costs less than making the source wait.
const MAX_AWAITED_ROWS: u64 = 1 << 20;

impl KnownRows {
    /// Stays empty if the index cannot be read, which the comparison then reports.
    pub async fn start_loading(version: Arc<TableVersion>, run: &Arc<Run>) -> Arc<OnceLock<Self>> {
        let (known, is_awaited) = (Arc::new(OnceLock::new()), version.live().len() <= MAX_AWAITED_ROWS);
        let (lane, run, loaded) = (run.memory.lane().await, run.clone(), known.clone());
        let loading = tokio::task::spawn_blocking(move || {
            loaded.get_or_init(|| Self::load(&version, &run.memory).unwrap_or_default());
            drop(lane);
        });
        if is_awaited {
            let _ = loading.await;
        }
        known
    }

    fn load(version: &TableVersion, memory: &Memory) -> Result<Self> {
        let rows = version.live().len();
        let capacity = (rows as usize).min(memory.cache_free() / BYTES_PER_ROW).min(u32::MAX as usize);
        let Some(share) = memory.try_cache(capacity * BYTES_PER_ROW) else { return Ok(Self::default()) };
        let mut known = Self {
            hashes: Vec::with_capacity(capacity),
            starts: Vec::with_capacity(capacity / ROWS_PER_PART as usize + 1024),
            parts: rows / ROWS_PER_PART + 1,
            _memory: Some(share),
        };
        let mut entries = version.entries(version.live());
        for entry in entries.by_ref().take(capacity) {
            known.starts.resize(known.part(&entry) + 1, known.hashes.len() as u32);
            known.hashes.push(entry.row.into());
        }
        known.starts.push(known.hashes.len() as u32);
        entries.finish().map(|()| known)
    }

    fn part(&self, entry: &Entry) -> usize {
        ((u128::from(entry.prefix) * u128::from(self.parts)) >> 64) as usize
    }

    /// For each entry, whether its row is unchanged.
    pub fn take(&self, entries: &[Entry]) -> Vec<bool> {
        // Each pass has loads that do not wait for one another, so their cache misses overlap.
        let range = |entry| match self.starts.get(self.part(entry)..) {
            Some(&[start, end, ..]) => &self.hashes[start as usize..end as usize],
            _ => &[],
        };
        let candidates: Vec<&[AtomicU64]> = entries.iter().map(range).collect();
        let take = |(entry, candidates): (&Entry, &&[AtomicU64])| {
            let claim = |hash: &AtomicU64| hash.load(Relaxed) == entry.row && hash.swap(0, Relaxed) == entry.row;
            entry.row != 0 && candidates.iter().take(MAX_PROBES).any(claim)
        };
        let mut unchanged = Vec::with_capacity(entries.len());
        for (entries, candidates) in entries.chunks(256).zip(candidates.chunks(256)) {
            let ends = candidates.iter().flat_map(|hashes| [hashes.first(), hashes.last()]).flatten();
            std::hint::black_box(ends.fold(0, |touched, hash| touched ^ hash.load(Relaxed)));
            unchanged.extend(entries.iter().zip(candidates).map(take));
        }
        unchanged
    }
}
