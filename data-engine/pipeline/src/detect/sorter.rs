//! An external sort of index entries. Their keys are hashes and so spread evenly, which lets a
//! distribution sort do in two passes what comparing would need twenty for.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use bytemuck::Zeroable;
use dice_core::{Error, Result};
use dice_layer::index::Entry;

use crate::memory::{Memory, Share};

/// How many entries a merge takes from all runs together at each step: few enough to sort in cache.
const MERGE_WINDOW: usize = 1 << 15;
const MIN_RUN_WINDOW: usize = 128;

pub struct Sorter {
    scratch: PathBuf,
    runs: Mutex<Runs>,
}

#[derive(Default)]
struct Runs {
    all: Vec<SortedRun>,
    /// Holds the runs that did not fit in memory, end to end.
    file: Option<File>,
}

#[derive(Default)]
struct SortedRun {
    /// The whole run, or the part last read from the file.
    entries: Vec<Entry>,
    taken: usize,
    /// The bytes of the file that are still to be read.
    spilled: Range<u64>,
    _memory: Option<Share>,
}

impl Sorter {
    /// How many entries a reader gathers before it adds them.
    pub const CHUNK: usize = 1 << 17;

    pub fn new(scratch: &Path) -> Self {
        Self { scratch: scratch.to_owned(), runs: Mutex::default() }
    }

    /// Takes the entries as one run.
    pub fn add(&self, unsorted: &mut Vec<Entry>, memory: &Memory) -> Result<()> {
        let mut entries = Vec::new();
        sort_into(unsorted, &mut entries);
        unsorted.clear();
        let bytes: &[u8] = bytemuck::cast_slice(&entries);
        let mut runs = self.runs.lock().unwrap();
        let run = match memory.try_cache(bytes.len()) {
            Some(share) => SortedRun { entries, _memory: Some(share), ..Default::default() },
            None => SortedRun { spilled: runs.spill(bytes, &self.scratch).map_err(scratch)?, ..Default::default() },
        };
        runs.all.push(run);
        Ok(())
    }

    /// Takes all entries, in order.
    pub fn merge(&self) -> Merged {
        let runs = std::mem::take(&mut *self.runs.lock().unwrap());
        Merged { runs, gathered: Vec::new(), sorted: Vec::new(), taken: 0, failure: None }
    }
}

impl Runs {
    fn spill(&mut self, bytes: &[u8], folder: &Path) -> std::io::Result<Range<u64>> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(folder)?),
        };
        let start = file.stream_position()?;
        file.write_all(bytes)?;
        Ok(start..start + bytes.len() as u64)
    }
}

impl SortedRun {
    /// The next `size` entries, or all that are left.
    fn window(&mut self, size: usize, file: &mut Option<File>) -> std::io::Result<&[Entry]> {
        if let Some(file) = file.as_mut().filter(|_| self.entries.len() - self.taken < size && !self.spilled.is_empty())
        {
            self.entries.drain(..std::mem::take(&mut self.taken));
            let kept = self.entries.len();
            let more = (4 * size).min((self.spilled.end - self.spilled.start) as usize / size_of::<Entry>());
            self.entries.resize(kept + more, Entry::zeroed());
            file.seek(SeekFrom::Start(self.spilled.start))?;
            file.read_exact(bytemuck::cast_slice_mut(&mut self.entries[kept..]))?;
            self.spilled.start += (more * size_of::<Entry>()) as u64;
        }
        Ok(&self.entries[self.taken..self.entries.len().min(self.taken + size)])
    }
}

/// A failed read ends the iteration early, so call [`Self::finish`] before trusting the result.
pub struct Merged {
    runs: Runs,
    gathered: Vec<Entry>,
    sorted: Vec<Entry>,
    taken: usize,
    failure: Option<std::io::Error>,
}

impl Merged {
    pub fn finish(self) -> Result<()> {
        self.failure.map_or(Ok(()), |error| Err(scratch(error)))
    }

    /// Sorts the next entries: all up to the lowest end of any run's full window, since nothing
    /// beyond the windows can come before those.
    fn refill(&mut self) -> std::io::Result<()> {
        let Runs { all, file } = &mut self.runs;
        let size = (MERGE_WINDOW / all.len().max(1)).max(MIN_RUN_WINDOW);
        let mut bound: Option<Entry> = None;
        for run in all.iter_mut() {
            bound = bound.into_iter().chain(run.window(size, file)?.get(size - 1).copied()).min();
        }
        self.gathered.clear();
        for run in all {
            let window = run.window(size, file)?;
            let count = bound.map_or(window.len(), |bound| window.partition_point(|entry| *entry <= bound));
            self.gathered.extend_from_slice(&window[..count]);
            run.taken += count;
        }
        sort_into(&self.gathered, &mut self.sorted);
        self.taken = 0;
        Ok(())
    }
}

impl Iterator for Merged {
    type Item = Entry;

    #[inline]
    fn next(&mut self) -> Option<Entry> {
        if self.taken >= self.sorted.len() && self.failure.is_none() {
            self.failure = self.refill().err();
        }
        self.taken += 1;
        self.sorted.get(self.taken - 1).copied()
    }
}

fn sort_into(entries: &[Entry], sorted: &mut Vec<Entry>) {
    sorted.resize(entries.len(), Entry::zeroed());
    let (low, high) = entries.iter().fold((u64::MAX, 0), |(low, high), e| (e.prefix.min(low), e.prefix.max(high)));
    let Some(span) = high.checked_sub(low) else { return };
    // About one entry to a bucket.
    let shift = (u64::BITS - span.leading_zeros()).saturating_sub(entries.len().ilog2() + 1);
    let bucket = |entry: &Entry| ((entry.prefix - low) >> shift) as usize;
    let mut places = vec![0_u32; (span >> shift) as usize + 1];
    entries.iter().for_each(|entry| places[bucket(entry)] += 1);
    let (mut next, mut fullest) = (0, 0);
    for place in &mut places {
        fullest = fullest.max(*place);
        next += std::mem::replace(place, next);
    }
    for entry in entries {
        let place = &mut places[bucket(entry)];
        sorted[*place as usize] = *entry;
        *place += 1;
    }
    // Only equal keys crowd a bucket, and would make an insertion sort quadratic.
    if fullest > 32 {
        return sorted.sort_unstable();
    }
    for i in 1..sorted.len() {
        let entry = sorted[i];
        let mut place = i;
        while place > 0 && sorted[place - 1].prefix >= entry.prefix && sorted[place - 1] > entry {
            sorted[place] = sorted[place - 1];
            place -= 1;
        }
        sorted[place] = entry;
    }
}

fn scratch(error: std::io::Error) -> Error {
    Error::from(error).at("scratch file")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sorts_whether_it_spills_or_not() {
        for seed in 0..24 {
            let mut random = fastrand::Rng::with_seed(seed);
            let memory = Memory::new([0, 1 << 20, 1 << 30][seed as usize % 3]);
            let keys = [1, 50, u64::MAX][seed as usize / 3 % 3];
            let sorter = Sorter::new(&std::env::temp_dir());
            let mut expected = Vec::new();
            for _ in 0..random.usize(0..12) {
                let count = [0, 1, 300, 9000][random.usize(0..4)];
                let entry = |_| Entry::new(u128::from(random.u64(0..keys)) << 64, random.u64(0..3));
                let mut run: Vec<_> = (0..count).map(entry).collect();
                expected.extend(&run);
                sorter.add(&mut run, &memory).unwrap();
            }
            expected.sort();
            let mut merged = sorter.merge();
            assert!(merged.by_ref().eq(expected), "seed {seed}");
            merged.finish().unwrap();
        }
    }
}
