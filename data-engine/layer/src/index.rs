//! The index from a row's key to its hash and id: runs sorted by key, each cut into shards.
//!
//! An entry counts only while its row is live, so a delete writes nothing here. Reading and writing
//! block, and belong on a blocking thread.

use std::cell::RefCell;
use std::rc::Rc;

use bytemuck::{Pod, Zeroable};
use bytes::Bytes;
use dice_core::{Changes, Error, MAX_BUCKETS, Result, RowIds, Segment};
use itertools::{EitherOrBoth, Itertools, KMerge};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use crate::Draft;
use crate::store::Folder;

const _: () = assert!(cfg!(target_endian = "little"), "shards are stored as little-endian memory");

const SHARD_ENTRIES: usize = 1 << 17;
/// A run is merged with the newer ones once they are a quarter of its size. So there are few runs, and an
/// entry is rewritten only a few times in its life.
const MERGE_RATIO: u64 = 4;

/// A key's 80-bit hash, a row's 48-bit id and the row's 64-bit hash, sorting in that order. In a keyless
/// table the key is the whole row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Entry {
    /// The first 64 bits of the key's hash.
    pub prefix: u64,
    suffix_and_id: u64,
    pub row: u64,
}

impl Entry {
    pub(crate) const ID_LIMIT: u64 = 1 << 48;
    /// Below this an id stands for a row that is not stored, and can carry the row's bucket.
    pub const FIRST_ID: u64 = MAX_BUCKETS as u64;

    /// An entry with the id 0. Takes the top bits of `key`.
    pub fn new(key: u128, row: u64) -> Self {
        Self { prefix: (key >> 64) as u64, suffix_and_id: key as u64 & !(Self::ID_LIMIT - 1), row }
    }

    pub fn key(&self) -> (u64, u64) {
        (self.prefix, self.suffix_and_id / Self::ID_LIMIT)
    }

    pub fn id(&self) -> u64 {
        self.suffix_and_id % Self::ID_LIMIT
    }

    pub fn set_id(&mut self, id: u64) {
        self.suffix_and_id = self.suffix_and_id - self.id() + id;
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Index {
    /// Oldest first.
    pub runs: Vec<Run>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    shards: Vec<Shard>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Shard {
    segment: Segment,
    /// Lets a look-up of a few keys skip the other shards.
    first_prefix: u64,
}

impl Run {
    fn entries(&self) -> u64 {
        self.shards.iter().map(|shard| shard.segment.bytes / size_of::<Entry>() as u64).sum()
    }

    /// Stores entries that come in key order.
    pub fn write(draft: &Draft, entries: impl Iterator<Item = Entry>) -> Result<Self> {
        struct Owner(Vec<Entry>);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }
        let (mut entries, runtime) = (entries.fuse(), Handle::current());
        let mut shards = Vec::new();
        let mut in_flight = None;
        loop {
            let mut shard = Vec::with_capacity(if in_flight.is_some() { SHARD_ENTRIES } else { 0 });
            shard.extend(entries.by_ref().take(SHARD_ENTRIES));
            if let Some(previous) = in_flight.take() {
                shards.push(runtime.block_on(previous)??);
            }
            let Some(&Entry { prefix: first_prefix, .. }) = shard.first() else { return Ok(Self { shards }) };
            let draft = draft.clone();
            in_flight = Some(runtime.spawn(async move {
                let segment = draft.put("index", Bytes::from_owner(Owner(shard))).await?;
                Ok::<_, Error>(Shard { segment, first_prefix })
            }));
        }
    }
}

impl Index {
    /// Adds a run, and merges runs until there are few and most of their entries are live.
    pub fn add(&mut self, run: Run, live: &RowIds, draft: &Draft) -> Result<()> {
        self.runs.push(run);
        self.runs.retain(|run| !run.shards.is_empty());
        let sizes: Vec<_> = self.runs.iter().map(Run::entries).collect();
        let newer = |i: usize| sizes[i + 1..].iter().sum::<u64>();
        let first = match sizes.iter().sum::<u64>() > 2 * live.len() {
            true => Some(0),
            false => (0..sizes.len()).find(|&i| sizes[i] <= MERGE_RATIO * newer(i)),
        };
        if let Some(first) = first {
            let mut entries = Finder::new(draft.folder(), &self.runs.split_off(first), Bytes::new(), live).all();
            self.runs.push(Run::write(draft, &mut entries)?);
            entries.finish()?;
        }
        Ok(())
    }
}

/// Entries in key order. A failed read ends the iteration early, so what was made of the entries counts
/// only once [`Self::finish`] has succeeded.
#[must_use]
pub struct Entries<'a> {
    merged: KMerge<RunReader<'a>>,
    failure: Rc<RefCell<Option<Error>>>,
}

/// Looks up keys, which must come in order. What it found counts only once [`Self::finish`] has succeeded.
#[must_use]
pub struct Finder<'a> {
    readers: Vec<RunReader<'a>>,
    failure: Rc<RefCell<Option<Error>>>,
}

impl<'a> Finder<'a> {
    /// `further` is the content of one more shard.
    pub(crate) fn new(folder: &Folder, runs: &[Run], further: Bytes, rows: &'a RowIds) -> Self {
        let failure = Rc::default();
        let reader = |(shards, rest): (Vec<Shard>, Bytes)| RunReader {
            folder: folder.clone(),
            shards: shards.into_iter(),
            ahead: None,
            is_sequential: false,
            rest,
            rows,
            failure: Rc::clone(&failure),
        };
        let sources = runs.iter().map(|run| (run.shards.clone(), Bytes::new())).chain([(Vec::new(), further)]);
        Self { readers: sources.filter(|_| !rows.is_empty()).map(reader).collect(), failure }
    }

    pub(crate) fn all(self) -> Entries<'a> {
        Entries { merged: self.readers.into_iter().kmerge(), failure: self.failure }
    }

    /// An entry with this key that has not been given before.
    pub fn find(&mut self, key: (u64, u64)) -> Option<Entry> {
        self.readers.iter_mut().find_map(|reader| reader.find(key))
    }

    pub fn find_all(mut self, keys: impl Iterator<Item = (u64, u64)>) -> Result<Vec<Entry>> {
        let found = keys.filter_map(|key| self.find(key)).collect();
        self.finish().map(|()| found)
    }

    pub fn finish(self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}

impl Entries<'_> {
    pub fn finish(self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}

impl Iterator for Entries<'_> {
    type Item = Entry;

    #[inline]
    fn next(&mut self) -> Option<Entry> {
        self.merged.next()
    }
}

struct RunReader<'a> {
    folder: Folder,
    shards: std::vec::IntoIter<Shard>,
    /// The next shard, being read. That pays only while none is skipped.
    ahead: Option<JoinHandle<Result<Bytes>>>,
    is_sequential: bool,
    rest: Bytes,
    rows: &'a RowIds,
    failure: Rc<RefCell<Option<Error>>>,
}

impl RunReader<'_> {
    fn load_shard(&mut self) -> Option<()> {
        let runtime = Handle::current();
        let read = |shard: &Shard| {
            let (folder, segment) = (self.folder.clone(), shard.segment.clone());
            runtime.spawn(async move { folder.get_segment(&segment).await })
        };
        let next = self.shards.next()?;
        let reading = self.ahead.take().unwrap_or_else(|| read(&next));
        self.rest = Bytes::new();
        self.ahead = self.shards.as_slice().first().filter(|_| self.is_sequential).map(read);
        self.is_sequential = true;
        let shard = runtime.block_on(reading).unwrap_or_else(|error| Err(error.into()));
        self.rest = shard.map_err(|error| self.failure.replace(Some(error))).ok()?;
        Some(())
    }

    /// Reads only the shards that can have the key.
    fn find(&mut self, key: (u64, u64)) -> Option<Entry> {
        const SIZE: usize = size_of::<Entry>();
        loop {
            let (entries, _) = self.rest.as_chunks::<SIZE>();
            let is_before = |bytes: &[u8; SIZE]| bytemuck::pod_read_unaligned::<Entry>(bytes).key() < key;
            // The next key is usually near, so the search widens from the front.
            let mut reach = 16;
            while entries.get(reach).is_some_and(is_before) {
                reach *= 4;
            }
            let at = entries[..reach.min(entries.len())].partition_point(is_before);
            let Some(entry) = entries.get(at).map(|bytes| bytemuck::pod_read_unaligned::<Entry>(bytes)) else {
                self.rest.clear();
                while self.shards.as_slice().get(1).is_some_and(|later| later.first_prefix < key.0) {
                    self.shards.next();
                    (self.ahead, self.is_sequential) = (None, false);
                }
                self.shards.as_slice().first().filter(|next| next.first_prefix <= key.0)?;
                self.load_shard()?;
                continue;
            };
            bytes::Buf::advance(&mut self.rest, (at + usize::from(entry.key() == key)) * SIZE);
            if entry.key() != key || self.rows.contains(entry.id()) {
                return Some(entry).filter(|entry| entry.key() == key);
            }
        }
    }
}

impl Iterator for RunReader<'_> {
    type Item = Entry;

    #[inline]
    fn next(&mut self) -> Option<Entry> {
        loop {
            while let Some(bytes) = self.rest.get(..size_of::<Entry>()) {
                let entry: Entry = bytemuck::pod_read_unaligned(bytes);
                bytes::Buf::advance(&mut self.rest, size_of::<Entry>());
                if self.rows.contains(entry.id()) {
                    return Some(entry);
                }
            }
            self.load_shard()?;
        }
    }
}

/// Compares two sequences in key order. Equal keys pair off one by one, which is what counts the
/// duplicate rows of a keyless table.
pub fn pairs(
    old: impl Iterator<Item = Entry>,
    new: impl Iterator<Item = Entry>,
) -> impl Iterator<Item = EitherOrBoth<Entry>> {
    old.merge_join_by(new, |old, new| old.key().cmp(&new.key()))
}

/// Adds what a pair says to `changes`, and says whether it has a new version of a row.
#[inline]
pub fn record(pair: &EitherOrBoth<Entry>, changes: &mut Changes) -> bool {
    match pair {
        EitherOrBoth::Both(old, new) if old.row == new.row => return false,
        EitherOrBoth::Both(old, new) => changes.replaced.insert(old.id()) & changes.updated.insert(new.id()),
        EitherOrBoth::Left(old) => changes.deleted.insert(old.id()),
        EitherOrBoth::Right(new) => changes.inserted.insert(new.id()),
    };
    pair.has_right()
}
