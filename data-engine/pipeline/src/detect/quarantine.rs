//! Sets aside the rows that cannot be read as their table's types.

use std::collections::{BTreeMap, HashSet};
use std::sync::Mutex;

use arrow_array::BooleanArray;
use dice_core::{BadRow, RecordBatch, Result, Schema};
use dice_layer::index::Entry;
use dice_layer::{Reject, RowHasher};
use itertools::Itertools;

use crate::rejects::{over_budget, row_text};

type Key = (u64, u64);

pub struct Quarantine {
    budget: u64,
    /// Each with its bucket.
    found: Mutex<Vec<(Reject, u32)>>,
    /// Those of earlier runs that this read need not come across, and the keys of those that it has not.
    earlier: Vec<Reject>,
    unseen: Mutex<HashSet<Key>>,
}

impl Quarantine {
    pub fn new(budget: u64, earlier: Vec<Reject>) -> Self {
        let unseen = Mutex::new(earlier.iter().filter_map(|reject| reject.key).collect());
        Self { budget, found: Mutex::default(), earlier, unseen }
    }

    /// Takes the bad rows of a batch, and returns which are good.
    pub fn take(
        &self,
        schema: &Schema,
        batch: &RecordBatch,
        hasher: &RowHasher,
        buckets: Option<&[i64]>,
        bad: Vec<BadRow>,
    ) -> Result<BooleanArray> {
        let (mut good, mut found) = (vec![true; batch.num_rows()], self.found.lock().unwrap());
        for (row, faults) in bad.into_iter().into_group_map_by(|bad| bad.row) {
            let has_key = !schema.key.is_empty() && schema.key.iter().all(|&column| batch.column(column).is_valid(row));
            let key = hasher.hash(&batch.slice(row, 1)).next().filter(|_| has_key).map(|entry| entry.key());
            let mut reject = Reject { reason: faults[0].reason.clone(), row: row_text(schema, batch, row), key };
            for (column, text) in faults.into_iter().filter_map(|bad| bad.value) {
                reject.row.entry(column).and_modify(|value| *value = text.into());
            }
            key.iter().for_each(|key| _ = self.unseen.lock().unwrap().remove(key));
            if found.len() as u64 >= self.budget {
                return Err(over_budget(self.budget, &reject.reason));
            }
            found.push((reject, buckets.map_or(0, |buckets| buckets[row] as u32)));
            good[row] = false;
        }
        Ok(good.into())
    }

    /// Hears of rows that were read well.
    pub fn release(&self, entries: &[Entry]) {
        if !self.earlier.is_empty() {
            let mut unseen = self.unseen.lock().unwrap();
            entries.iter().for_each(|entry| _ = unseen.remove(&entry.key()));
        }
    }

    /// The keys of this read's bad rows, each with its row's bucket.
    pub fn keys(&self) -> BTreeMap<Key, u32> {
        self.found.lock().unwrap().iter().filter_map(|(reject, bucket)| Some((reject.key?, *bucket))).collect()
    }

    /// All that are in quarantine now, in an order that does not depend on the read.
    pub fn rejects(&self) -> Result<Vec<Reject>> {
        let (found, unseen) = (self.found.lock().unwrap(), self.unseen.lock().unwrap());
        let is_outstanding = |old: &&Reject| match old.key {
            Some(key) => unseen.contains(&key),
            None => found.iter().all(|(new, _)| new != *old),
        };
        let mut all = self
            .earlier
            .iter()
            .filter(is_outstanding)
            .chain(found.iter().map(|(reject, _)| reject))
            .cloned()
            .collect_vec();
        all.sort_by_cached_key(|reject| (reject.reason.clone(), serde_json::to_string(&reject.row).ok()));
        match all.last().filter(|_| all.len() as u64 > self.budget) {
            Some(one) => Err(over_budget(self.budget, &one.reason)),
            None => Ok(all),
        }
    }
}
