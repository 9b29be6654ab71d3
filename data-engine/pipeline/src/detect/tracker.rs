//! Records which bucket each row is in, and each bucket's summary.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use dice_core::{Error, ErrorKind, MAX_BUCKETS, Result, Summary, Tracking};
use dice_layer::index::Entry;
use dice_layer::{Buckets, Draft, Members};
use itertools::Itertools;

use super::Sorter;
use crate::memory::Memory;

pub fn integers(column: &ArrayRef) -> &[i64] {
    column.as_primitive::<Int64Type>().values()
}

pub struct Tracker {
    pub tracking: Tracking,
    /// Those of the rows read, and of the buckets that are not read.
    summaries: Mutex<Vec<Summary>>,
    all: Mutex<Tracked>,
    /// How many more entries of members fit in memory.
    room: AtomicUsize,
    has_given_up: AtomicBool,
    /// Where only some buckets are read: what the source said of each, and the last commit's record of the others.
    expected: Vec<(u32, Summary)>,
    earlier: Option<Buckets>,
}

/// The buckets of the rows that were given an id.
#[derive(Default)]
pub struct Tracked {
    members: Vec<Members>,
    /// The buckets with a row in quarantine, which are read again by every run.
    pub spoiled: BTreeSet<u32>,
}

impl Tracked {
    pub fn whole_buckets(&self) -> Vec<Members> {
        self.members.iter().filter(|members| !self.spoiled.contains(&members.bucket)).copied().collect()
    }
}

impl Tracker {
    pub fn new(tracking: Tracking, memory: &Memory) -> Self {
        let (summaries, all, expected) = Default::default();
        let room = (memory.max_tracking_bytes / size_of::<Members>()).into();
        Self { tracking, summaries, all, room, has_given_up: false.into(), expected, earlier: None }
    }

    /// For a read of only the buckets in `differing`. The rows of the others are those that `earlier` has, or `adopted`.
    pub fn of_some(
        self,
        mut now: Vec<Summary>,
        differing: &[u32],
        earlier: Option<Buckets>,
        adopted: Vec<Members>,
    ) -> Self {
        let expected = differing.iter().map(|&bucket| (bucket, std::mem::take(&mut now[bucket as usize]))).collect();
        let all = Mutex::new(Tracked { members: adopted, spoiled: BTreeSet::new() });
        Self { summaries: Mutex::new(now), all, expected, earlier, ..self }
    }

    /// Leaves the commit without buckets.
    pub fn give_up(&self) {
        self.has_given_up.store(true, Relaxed);
    }

    /// An entry that has no id, because its row is known to be unchanged, gets its bucket in that place.
    pub fn add(&self, columns: &[ArrayRef], entries: &mut [Entry], tracked: &mut Tracked) -> Result<()> {
        let (buckets, checksums) = (integers(&columns[0]), columns.get(1).map(integers));
        let (mut summaries, before) = (self.summaries.lock().unwrap(), tracked.members.len());
        for (row, (entry, &bucket)) in entries.iter_mut().zip(buckets).enumerate() {
            let bucket = u32::try_from(bucket).ok().filter(|bucket| *bucket < MAX_BUCKETS);
            let bucket = bucket.ok_or_else(|| Error::internal("a row's bucket is out of range"))?;
            if summaries.len() <= bucket as usize {
                summaries.resize(bucket as usize + 1, Summary::default());
            }
            let summary = &mut summaries[bucket as usize];
            summary.rows = summary.rows.saturating_add(1);
            summary.checksum = (summary.checksum + checksums.map_or(0, |all| all[row] as u64)) % Summary::MODULUS;
            match entry.id() {
                0 => entry.set_id(bucket.into()),
                id => Members::push(&mut tracked.members, id, bucket),
            }
        }
        if self.room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(tracked.members.len() - before)).is_err() {
            self.give_up();
        }
        if self.has_given_up.load(Relaxed) {
            // Nothing that is left may pass for a whole bucket.
            tracked.spoiled.extend(
                tracked.members.drain(..).map(|members| members.bucket).filter(|_| !self.tracking.has_checksums),
            );
        }
        Ok(())
    }

    pub fn take(&self, tracked: Tracked) {
        let mut all = self.all.lock().unwrap();
        all.members.extend(tracked.members);
        all.spoiled.extend(tracked.spoiled);
    }

    /// Fails unless the buckets that were fetched are as the source had summarised them, as with a view whose rows
    /// differ from query to query.
    pub fn verify(&self) -> Result<()> {
        let (summaries, all) = (self.summaries.lock().unwrap(), self.all.lock().unwrap());
        let is_as_said = |(bucket, said): &(u32, Summary)| {
            let found = summaries[*bucket as usize];
            all.spoiled.contains(bucket) || found.rows == said.rows && (!self.tracking.has_checksums || found == *said)
        };
        match self.expected.iter().all(is_as_said) {
            true => Ok(()),
            false => Err(Error::new(ErrorKind::Drift, "the rows are not as the source summarised them")),
        }
    }

    fn write(&self, draft: &Draft, members: impl Iterator<Item = Result<Members>>) -> Result<Buckets> {
        let mut summaries = self.summaries.lock().unwrap().clone();
        for &bucket in &self.all.lock().unwrap().spoiled {
            summaries.resize(summaries.len().max(bucket as usize + 1), Summary::default());
            summaries[bucket as usize] = Summary::UNKNOWN;
        }
        Buckets::write(draft, self.tracking.clone(), &summaries, members)
    }

    fn members(&self) -> Option<Vec<Members>> {
        let mut members = std::mem::take(&mut self.all.lock().unwrap().members);
        members.sort_unstable_by_key(|members| members.first);
        (!self.has_given_up.load(Relaxed)).then_some(members)
    }

    /// In a load, every row keeps the id that it was read under.
    pub fn write_load(&self, draft: &Draft) -> Result<Option<Buckets>> {
        self.members().map(|members| self.write(draft, members.into_iter().map(Ok))).transpose()
    }

    /// In a diff, a row's id is known only from the comparison.
    pub fn placed<'a>(&'a self, scratch: &Path, memory: &'a Memory) -> Option<Placed<'a>> {
        Some(Placed {
            tracker: self,
            memory,
            read: self.members()?,
            unsorted: Vec::new(),
            sorter: Sorter::new(scratch),
            failure: None,
        })
    }
}

/// Pairs of a row's id and its bucket, which come in the order of keys.
pub struct Placed<'a> {
    tracker: &'a Tracker,
    memory: &'a Memory,
    read: Vec<Members>,
    unsorted: Vec<Entry>,
    sorter: Sorter,
    failure: Option<Error>,
}

impl Placed<'_> {
    /// Adds the row that was read as `entry`.
    #[inline]
    pub fn add_read(&mut self, id: u64, entry: &Entry) {
        let bucket = match entry.id() {
            bucket @ ..Entry::FIRST_ID => bucket as u32,
            read_as => self.read[self.read.partition_point(|members| members.first <= read_as) - 1].bucket,
        };
        self.add(id, bucket);
    }

    #[inline]
    pub fn add(&mut self, id: u64, bucket: u32) {
        self.unsorted.push(Entry::new(u128::from(id) << 64, bucket.into()));
        if self.unsorted.len() >= Sorter::CHUNK
            && let Err(error) = self.sorter.add(&mut self.unsorted, self.memory)
        {
            self.failure = Some(error);
        }
    }

    pub fn write(mut self, draft: &Draft) -> Result<Buckets> {
        self.sorter.add(&mut self.unsorted, self.memory).and(self.failure.map_or(Ok(()), Err))?;
        let Tracker { expected, earlier, .. } = self.tracker;
        let was_read = |bucket: u32| expected.binary_search_by_key(&bucket, |(bucket, _)| *bucket).is_ok();
        let unread = earlier
            .iter()
            .flat_map(|earlier| earlier.members(draft.table()))
            .filter_ok(|members| !was_read(members.bucket));
        let mut sorted = self.sorter.merge();
        let read = sorted.by_ref().map(|pair| Members { first: pair.prefix, rows: 1, bucket: pair.row as u32 });
        let read = read.coalesce(|a, b| match a.bucket == b.bucket && a.ids().end == b.first {
            true => Ok(Members { rows: a.rows + 1, ..a }),
            false => Err((a, b)),
        });
        let buckets = self.tracker.write(draft, unread.chain(read.map(Ok)))?;
        sorted.finish().map(|()| buckets)
    }
}
