//! Walks the sorted entries of a read beside the earlier index, and writes the new index run.

use std::sync::atomic::Ordering::Relaxed;

use dice_core::{Changes, Error, ErrorKind, Result, RowIds, Version};
use dice_layer::index::{Entry, Run, pairs, record};
use dice_layer::{Outcome, TableVersion};
use itertools::EitherOrBoth::{self, Both, Left, Right};

use super::tracker::Placed;
use super::{Detected, Detector, Quarantine, Scope};

/// What the pairs of old and new entries come to.
struct Verdicts<'a> {
    changes: Changes,
    placed: Option<Placed<'a>>,
}

impl Verdicts<'_> {
    /// Returns the new entry if its row is to be stored.
    #[inline]
    fn judge(&mut self, pair: EitherOrBoth<Entry>) -> Option<Entry> {
        let is_new = record(&pair, &mut self.changes);
        let (old, new) = pair.left_and_right();
        if let Some((placed, new)) = self.placed.as_mut().zip(new) {
            placed.add_read(old.filter(|_| !is_new).unwrap_or(new).id(), &new);
        }
        new.filter(|_| is_new)
    }
}

impl Detector {
    /// The inner error is the id of a row whose key another row has too.
    pub(super) fn compare(&self, earlier: Option<&TableVersion>) -> Result<Result<Detected, u64>> {
        let keyed = !self.draft.schema().key.is_empty();
        let mut sorted = self.sorter.merge();
        let (mut previous, mut repeated, mut seen) = (None::<Entry>, None, 0);
        let new = sorted.by_ref().inspect(|entry| {
            if let Some(twin) = previous.replace(*entry).filter(|previous| keyed && previous.key() == entry.key()) {
                repeated = Some(twin.id().max(entry.id()));
            }
            seen += 1;
        });
        let detected = match self.draft.base() {
            Some(base) => self.diff(base, new, keyed)?,
            None => Ok(self.index_load(earlier, new)?),
        };
        sorted.finish()?;
        let hashed = self.hashed.load(Relaxed);
        if seen != hashed {
            return Err(Error::internal(format!("{hashed} rows were read, but {seen} were compared")));
        }
        Ok(repeated.map_or(detected, Err))
    }

    fn index_load(&self, earlier: Option<&TableVersion>, new: impl Iterator<Item = Entry>) -> Result<Detected> {
        let (mut old, mut gone) = (earlier.map(|earlier| earlier.entries(earlier.live())), RowIds::default());
        let stored = pairs(old.iter_mut().flatten(), new).filter_map(|pair| {
            if let Left(old) = pair {
                gone.insert(old.id());
            }
            pair.right()
        });
        let index = Run::write(&self.draft, stored)?;
        let gone = match old.map(|old| old.finish()) {
            Some(Ok(())) => Some(gone),
            // A load is the way out of a damaged index.
            Some(Err(error)) if error.kind != ErrorKind::Damaged => return Err(error),
            _ => None,
        };
        let mut outcome = Outcome { index, ..Default::default() };
        outcome.changes.inserted = self.draft.stored_rows();
        if let Some(tracker) = &self.reading.tracker {
            outcome.bookmark.buckets = tracker.write_load(&self.draft)?;
        }
        Ok(Detected { rows: self.hashed.load(Relaxed), outcome, gone })
    }

    fn diff(
        &self,
        base: &TableVersion,
        new: impl Iterator<Item = Entry>,
        keyed: bool,
    ) -> Result<Result<Detected, u64>> {
        let (live, scratch) = (base.live(), &self.run.pipeline.options.scratch);
        let placed = self.reading.tracker.as_ref().and_then(|tracker| tracker.placed(scratch, &self.run.memory));
        let mut verdicts = Verdicts { changes: Changes::default(), placed };
        let (mut matched, mut repeated) = (RowIds::default(), None);
        let scope = match &self.reading.scope {
            Scope::Rows(rows) => Some(rows),
            Scope::Whole | Scope::Upsert => None,
        };
        let index = if let Scope::Whole = self.reading.scope {
            let mut old = base.entries(live);
            let index = Run::write(&self.draft, pairs(&mut old, new).filter_map(|pair| verdicts.judge(pair)))?;
            old.finish().map(|()| index)?
        } else {
            // A key is looked for in the whole table, since a row outside the scope may have it too.
            let mut old = base.finder(scope.filter(|_| !keyed).unwrap_or(live));
            let pairs = new.map(|new| {
                let Some(old) = old.find(new.key()) else { return Right(new) };
                if scope.is_some_and(|scope| !scope.contains(old.id())) {
                    repeated = Some(new.id());
                }
                matched.insert(old.id());
                Both(old, new)
            });
            let index = Run::write(&self.draft, pairs.filter_map(|pair| verdicts.judge(pair)))?;
            old.finish()?;
            verdicts.changes.deleted = scope.map(|scope| scope.without(&matched)).unwrap_or_default();
            index
        };
        if let Some(id) = repeated {
            return Ok(Err(id));
        }

        // A row in quarantine keeps its last good version.
        let Verdicts { mut changes, mut placed } = verdicts;
        let bad_keys = self.reading.quarantine.as_ref().map(Quarantine::keys).unwrap_or_default();
        let mut kept = 0;
        for old in base.finder(&changes.deleted.clone()).find_all(bad_keys.keys().copied())? {
            changes.deleted.remove(old.id());
            placed.iter_mut().for_each(|placed| placed.add(old.id(), bad_keys[&old.key()]));
            kept += 1;
        }

        let unread = match &self.reading.scope {
            Scope::Whole => 0,
            Scope::Rows(scope) => live.len() - scope.len(),
            Scope::Upsert => live.len() - matched.len(),
        };
        let gone = keyed.then(|| changes.deleted.clone());
        let mut outcome = Outcome { changes, index, ..Default::default() };
        outcome.bookmark.buckets = placed.map(|placed| placed.write(&self.draft)).transpose()?;
        Ok(Ok(Detected { rows: unread + self.hashed.load(Relaxed) + kept, outcome, gone }))
    }
}
