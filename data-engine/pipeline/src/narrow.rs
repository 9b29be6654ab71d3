//! Narrows a read to the buckets that differ from the last commit's, or from what an unfinished load has stored.

use std::cmp::Reverse;
use std::collections::HashSet;

use dice_core::{Error, ErrorKind, Result, RowIds, Snapshot, Summary, blocking};
use dice_layer::{Buckets, Draft, Members};
use itertools::Itertools;

use crate::detect::{Reading, Scope};

/// Beyond this share of the rows, reading them all is about as quick, and spools fewer.
const MAX_SHARE: f64 = 0.4;
/// Below this many rows, that does not matter.
const FEW_ROWS: u64 = 10_000;

/// The buckets that differ. Afterwards both lists have them all.
fn differing(before: &mut Vec<Summary>, now: &mut Vec<Summary>) -> Vec<u32> {
    let buckets = before.len().max(now.len());
    before.resize(buckets, Summary::default());
    now.resize(buckets, Summary::default());
    before.iter().zip(now.iter()).positions(|(before, now)| before != now).map(|bucket| bucket as u32).collect()
}

pub enum Narrowed {
    Unchanged,
    Partly,
    /// With the reason.
    Not(&'static str),
}

pub async fn to_changes(
    snapshot: &mut dyn Snapshot,
    draft: &Draft,
    last: &Buckets,
    reading: &mut Reading,
) -> Result<Narrowed> {
    const LOST: Narrowed = Narrowed::Not("its summary is missing from the layer");
    let (before, now) = futures::join!(last.summaries(draft.table()), snapshot.summarise(last.tracking.mark));
    let Some(mut now) = now? else { return Ok(Narrowed::Not("its row versions can no longer be compared")) };
    let mut before = match before {
        Err(Error { kind: ErrorKind::Damaged, .. }) => return Ok(LOST),
        before => before?,
    };
    let buckets = differing(&mut before, &mut now);
    let wanted: u64 = buckets.iter().map(|&bucket| u64::from(now[bucket as usize].rows)).sum();
    if buckets.is_empty() {
        return Ok(Narrowed::Unchanged);
    } else if wanted > FEW_ROWS
        && wanted as f64 > MAX_SHARE * now.iter().map(|summary| f64::from(summary.rows)).sum::<f64>()
    {
        return Ok(Narrowed::Not("changes are all over it"));
    }

    let (members, mut differs) = (last.members(draft.table()), vec![false; now.len()]);
    buckets.iter().for_each(|&bucket| differs[bucket as usize] = true);
    let rows = blocking(move || {
        members.filter_ok(|members| differs.get(members.bucket as usize) == Some(&true)).fold_ok(
            RowIds::default(),
            |mut rows, members| {
                rows.insert_range(members.ids());
                rows
            },
        )
    });
    reading.scope = match rows.await {
        Err(Error { kind: ErrorKind::Damaged, .. }) => return Ok(LOST),
        rows => Scope::Rows(rows?),
    };
    narrow(snapshot, reading, now, &buckets, Some(last.clone()), Vec::new());
    Ok(Narrowed::Partly)
}

fn narrow(
    snapshot: &mut dyn Snapshot,
    reading: &mut Reading,
    now: Vec<Summary>,
    buckets: &[u32],
    last: Option<Buckets>,
    adopted: Vec<Members>,
) {
    snapshot.narrow(&buckets.iter().copied().filter(|&bucket| now[bucket as usize].rows > 0).collect_vec());
    reading.tracker = reading.tracker.take().map(|tracker| tracker.of_some(now, buckets, last, adopted));
}

/// Has a load take over the rows that earlier attempts stored and that are unchanged since. Returns how many.
pub async fn resume(snapshot: &mut dyn Snapshot, draft: &Draft, reading: &mut Reading) -> Result<u64> {
    let Some(tracking) = snapshot.tracking().filter(|tracking| !tracking.has_checksums) else { return Ok(0) };
    let mut checkpoints = draft.checkpoints(&tracking).await?;
    let Some(since) = checkpoints.iter().map(|checkpoint| checkpoint.tracking.mark).min() else { return Ok(0) };
    let Some(mut now) = snapshot.summarise(since).await? else { return Ok(0) };

    // Each bucket comes from the last attempt that read it. Two that ran at once may have used the same ids.
    checkpoints.sort_by_key(|checkpoint| {
        Reverse((checkpoint.epoch, checkpoint.files.first().and_then(|file| file.rows.min())))
    });
    let (mut ids, mut files, mut members, mut before) =
        (RowIds::default(), Vec::new(), Vec::new(), vec![Summary::default(); now.len()]);
    let mut taken = HashSet::new();
    for checkpoint in checkpoints {
        if checkpoint.files.iter().all(|file| file.rows.is_disjoint(&ids)) {
            checkpoint.files.iter().for_each(|file| ids.add(&file.rows));
            files.extend(checkpoint.files);
            members.extend(checkpoint.members.iter().filter(|members| !taken.contains(&members.bucket)));
            taken.extend(checkpoint.members.iter().map(|members| members.bucket));
        }
    }
    members.retain(|members: &Members| (members.bucket as usize) < now.len());
    members.iter().for_each(|members| before[members.bucket as usize].rows += members.rows);
    let buckets = differing(&mut before, &mut now);
    members.retain(|members| buckets.binary_search(&members.bucket).is_err());

    let mut rows = RowIds::default();
    members.iter().for_each(|members| _ = rows.insert_range(members.ids()));
    reading.adopted = files.iter().map(|file| file.rows.and(&rows)).filter(|rows| !rows.is_empty()).collect();
    draft.adopt(files, &rows);
    narrow(snapshot, reading, now, &buckets, None, members);
    Ok(rows.len())
}
