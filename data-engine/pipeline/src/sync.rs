//! Reads one table, and commits what changed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use chrono::Utc;
use dice_core::{Error, ErrorKind, Result};
use dice_job_spec::DiffInSource;
use dice_layer::{Bookmark, Counts, Definition, Draft, Manifest, Pace, Table, TableVersion};

use crate::cursor::Cursor;
use crate::detect::{Detector, Quarantine, Reading, Scope, Tracker};
use crate::early::EarlyLoads;
use crate::evolve::same_key;
use crate::guard::Loss;
use crate::intent::Intent;
use crate::method::{Method, is_cursor, keeps_buckets};
use crate::narrow::{self, Narrowed};
use crate::run::{ATTEMPTS, Run};
use crate::survey::TableJob;
use crate::{Event, TableReport};

/// A table whose last commit is what the source holds.
pub struct Synced {
    pub head: Manifest,
    /// With what is known so far.
    pub report: TableReport,
    pub early: EarlyLoads,
}

/// What earlier attempts have taught.
#[derive(Default)]
struct Lessons {
    as_text: BTreeSet<String>,
    /// A read of only some buckets went wrong.
    reads_all: bool,
}

/// What must be cleared up if an attempt fails.
#[derive(Default)]
struct Started {
    draft: Option<Draft>,
    is_narrowed: bool,
}

impl Run {
    /// Starts over where that can help.
    pub async fn sync(self: &Arc<Self>, table: &TableJob, log: &Table) -> Result<Synced> {
        let (mut lessons, mut attempt) = (Lessons::default(), 1);
        loop {
            let mut started = Started::default();
            let result = self.pipeline.options.unless_cancelled(self.attempt(table, log, &lessons, &mut started)).await;
            if let Some(draft) = started.draft {
                draft.discard().await;
            }
            match result {
                Err(Error { needs_text: Some(column), .. }) if lessons.as_text.insert(column.clone()) => {}
                Err(error) if error.kind == ErrorKind::Conflict && attempt < ATTEMPTS => attempt += 1,
                Err(error) if matches!(error.kind, ErrorKind::Drift | ErrorKind::Damaged) && started.is_narrowed => {
                    log.clear_checkpoints(None).await?;
                    lessons.reads_all = true;
                }
                done => return done,
            }
        }
    }

    async fn attempt(
        self: &Arc<Self>,
        table: &TableJob,
        log: &Table,
        lessons: &Lessons,
        started: &mut Started,
    ) -> Result<Synced> {
        let (options, settings, began) = (&self.pipeline.options, &table.settings, (Instant::now(), Utc::now()));
        let head = log.head().await?;
        // The check comes after the head is read, so a commit of a newer run is never built upon.
        self.claim.check().await?;
        let intent = self.pipeline.open(table, head.as_ref(), &lessons.as_text).await?;
        let mut method = Method::choose(settings, options, &intent, head.as_ref())?;
        let Intent { mut snapshot, definition, load, evolution } = intent;
        let base = match head.as_ref().filter(|_| load.is_none()) {
            Some(head) => Some(log.version(head).await?),
            None => None,
        };
        let last = base.as_ref().map(|base| base.manifest.bookmark.clone()).unwrap_or_default();
        let mut rejects = log.rejects(&last).await?;
        let mut report = TableReport { load, evolution, rejected: rejects.len() as u64, ..Default::default() };
        let unchanged =
            |report| Ok(Synced { head: head.clone().expect("there is a base"), report, early: Default::default() });

        let stamp = snapshot.stamp().unwrap_or_default();
        let is_same_stamp = match &base {
            Some(base) => base.source_state().await?.unwrap_or_default() == stamp,
            None => stamp.is_empty(),
        };
        // A cursor's last read may have missed what only a whole one finds.
        let is_settled = last.watermark.is_none() || matches!(method, Method::Window(_)) && options.backfill.is_none();
        if is_same_stamp && !stamp.is_empty() && is_settled && report.evolution.is_none() {
            report.read = Some("not at all, because the source says that the table is unmodified".to_owned());
            return unchanged(report);
        }

        let estimated_rows = snapshot.estimated_rows();
        (options.observer)(&table.name, Event::Reading { estimated_rows });
        let (mut early, mut reading) = (EarlyLoads::default(), Reading::default());
        let (draft, earlier) = match &base {
            Some(base) => (Draft::change(log, &self.claim, base.clone(), definition), Some(base.clone())),
            None => {
                let earlier = comparable(log, head.as_ref(), &definition).await;
                (early, reading.feed) = EarlyLoads::start(self, table, &definition.schema, estimated_rows).await;
                (Draft::load(log, &self.claim, head.clone(), definition), earlier)
            }
        };
        let draft = &*started.draft.insert(draft);
        reading.tracker = snapshot.tracking().map(|tracking| Tracker::new(tracking, &self.memory));

        let (mut resumed, tries_buckets) = (0, matches!(method, Method::Buckets));
        match (&method, &last.buckets) {
            (Method::Buckets, _) if lessons.reads_all => method = Method::Whole(Some("its summary proved wrong")),
            (Method::Buckets, Some(buckets)) => {
                match narrow::to_changes(&mut *snapshot, draft, buckets, &mut reading).await? {
                    Narrowed::Unchanged if !has_lost(table, &last, began.0) => {
                        report.read = method.describe(&*snapshot);
                        return snapshot.finish().await.and(unchanged(report));
                    }
                    Narrowed::Unchanged => {
                        snapshot.narrow(&[]);
                        reading.scope = Scope::Rows(Default::default());
                    }
                    Narrowed::Partly => started.is_narrowed = true,
                    Narrowed::Not(why) => method = Method::Whole(Some(why)),
                }
            }
            (Method::Window(window), _) => match snapshot.restrict(window) {
                true => reading.scope = Scope::Upsert,
                false => method = Method::Whole(Some("the source cannot select by this cursor")),
            },
            _ if base.is_none() && !lessons.reads_all => {
                resumed = narrow::resume(&mut *snapshot, draft, &mut reading).await?;
                started.is_narrowed = resumed > 0;
            }
            _ => {}
        }
        let (is_whole, is_window) = (matches!(method, Method::Whole(_)), matches!(method, Method::Window(_)));
        if is_cursor(settings) && !(is_window && options.backfill.is_some()) {
            let start = last.watermark.as_ref().filter(|_| is_window);
            reading.highest = Some(Cursor::of(settings, draft.schema())?.highest(start));
        }
        if table.quarantines() {
            let outstanding = if is_window { rejects.clone() } else { Vec::new() };
            reading.quarantine = Some(Quarantine::new(settings.max_bad_rows(), outstanding));
        }
        snapshot.start().await?;
        (report.read, report.billing) = (method.describe(&*snapshot), snapshot.billing());
        if resumed > 0 {
            report.read = Some(format!("all but {resumed} rows, which an unfinished load had stored"));
        }
        let has_checksums = snapshot.tracking().is_some_and(|tracking| tracking.has_checksums);

        let detector = Detector::new(self, &table.name, draft, snapshot, reading).await?;
        let mut detected = detector.detect(earlier).await?;
        detector.reading.tracker.iter().try_for_each(Tracker::verify)?;
        (report.rows_read, report.bytes_read) = (detector.rows_read.load(Relaxed), detector.bytes_read.load(Relaxed));
        report.counts = Counts::from(&detected.outcome.changes);
        if let Some(head) = &head {
            let limit = settings.max_deletes.unwrap_or_default();
            Loss::new(head, detected.rows, detected.gone).check(&table.name, log, limit, options).await?;
        }

        let mut next = Bookmark { buckets: detected.outcome.bookmark.buckets.take(), ..last.clone() };
        // Checksums that had to fall back on reading everything have lost too.
        let unused =
            next.buckets.take_if(|_| !keeps_buckets(settings) || tries_buckets && has_lost(table, &last, began.0));
        if let Some(unused) = unused {
            next.checksums_lost_at = has_checksums.then_some(began.1);
            unused.remove(log).await;
        }
        next.watermark = match &detector.reading.highest {
            Some(highest) => highest.watermark(),
            None => last.watermark.clone().filter(|_| is_window),
        };
        let now_rejected = match &detector.reading.quarantine {
            Some(quarantine) => quarantine.rejects()?,
            None => rejects.iter().filter(|_| is_window).cloned().collect(),
        };
        if now_rejected != rejects {
            (next.rejects, rejects) = (draft.put_rejects(&now_rejected).await?, now_rejected);
        }
        report.rejected = rejects.len() as u64;
        // Where nothing depends on these two, they are no reason for a commit.
        let is_news = next != last || !is_same_stamp || is_whole && next.watermark.is_some();
        if is_whole {
            next.compared_at = Some(began.1);
            let bytes_per_second =
                (report.bytes_read as f64 * 1e6 / detector.micros_waited.load(Relaxed).max(1) as f64) as u64;
            let pace = Pace { millis: began.0.elapsed().as_millis() as u64, bytes_per_second };
            next.pace = if has_checksums { last.pace } else { Some(pace) };
        }
        let is_as_defined = base.as_ref().is_some_and(|base| base.manifest.definition == *draft.definition());
        if is_as_defined && detected.outcome.changes.is_empty() && !is_news {
            return unchanged(report);
        }

        detector.store(&detected.outcome.changes).await?;
        drop(detector);
        (detected.outcome.bookmark, detected.outcome.source_state) = (next, (!is_same_stamp).then(|| stamp.into()));
        let committed = draft.commit(detected.outcome, detected.rows).await?;
        early.committed(&committed.manifest);
        if let Some(outdated) = head.as_ref().and_then(|head| head.bookmark.buckets.as_ref()) {
            outdated.remove(log).await;
        }
        if base.is_none() {
            let _ = log.clear_checkpoints(Some((head.map_or(0, |head| head.last_change), &committed))).await;
        }
        Ok(Synced { head: committed.manifest.clone(), report, early })
    }
}

/// Whether a read that had checksums to go by has taken longer than one without.
fn has_lost(table: &TableJob, last: &Bookmark, began: Instant) -> bool {
    table.settings.diff_in_source != Some(DiffInSource::Always)
        && last.buckets.as_ref().is_some_and(|buckets| buckets.tracking.has_checksums)
        && last.pace.is_some_and(|pace| began.elapsed().as_millis() > pace.millis.into())
}

/// The version that a reload replaces, if their keys can be compared.
async fn comparable(log: &Table, head: Option<&Manifest>, now: &Definition) -> Option<Arc<TableVersion>> {
    let is_comparable =
        |was: &Definition| was.source == now.source && !now.schema.key.is_empty() && same_key(&was.schema, &now.schema);
    log.version(head.filter(|head| is_comparable(&head.definition))?).await.ok()
}
