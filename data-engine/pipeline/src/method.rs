//! Decides how much of a table has to be read.

use chrono::{DateTime, TimeDelta, Utc};
use dice_core::{MAX_BUCKETS, Result, Snapshot, TrackingWish, Window};
use dice_job_spec::{ChangeDetection, DiffInSource, Reconcile, TableSettings};
use dice_layer::{Bookmark, Manifest};

use crate::Options;
use crate::cursor::Cursor;
use crate::intent::Intent;

/// Checksums cost the database more than sending the rows does, so they can win only where rows arrive slowly.
const SLOW_BYTES_PER_SECOND: u64 = 20_000_000;
const SLOW_MILLIS: u64 = 5000;
/// How long it takes until checksums that have lost get another try.
const CHECKSUMS_REST: TimeDelta = TimeDelta::days(30);

pub enum Method {
    /// With the reason, where less is usually read.
    Whole(Option<&'static str>),
    /// The buckets whose summaries differ.
    Buckets,
    Window(Window),
}

pub fn is_cursor(settings: &TableSettings) -> bool {
    settings.changes == Some(ChangeDetection::Cursor)
}

/// Whether later runs of a table would compare summaries.
pub fn keeps_buckets(settings: &TableSettings) -> bool {
    !matches!(settings.changes, Some(ChangeDetection::Cursor | ChangeDetection::Full))
        && settings.diff_in_source != Some(DiffInSource::Never)
}

/// What to ask of the source, given the commit that the read is to be compared with.
pub fn wish(settings: &TableSettings, base: Option<&Manifest>) -> TrackingWish {
    let (choice, is_diff) = (settings.diff_in_source.unwrap_or_default(), keeps_buckets(settings));
    let (bookmark, rows) = base.map_or((None, 0), |base| (Some(&base.bookmark), base.rows));
    let is_promising = |bookmark: &Bookmark| {
        bookmark.pace.is_some_and(|pace| pace.bytes_per_second < SLOW_BYTES_PER_SECOND && pace.millis > SLOW_MILLIS)
            && bookmark.checksums_lost_at.is_none_or(|lost| Utc::now() > lost + CHECKSUMS_REST)
    };
    let last = bookmark.and_then(|bookmark| bookmark.buckets.as_ref()).filter(|buckets| buckets.tracking.has_checksums);
    let seed = last.map_or_else(|| uuid::Uuid::new_v4().as_u64_pair().1 >> 2, |buckets| buckets.tracking.mark);
    // Up to 32 rows each, in steps that are far apart, since each new number costs one read of everything.
    let buckets = if rows <= 32 << 16 { 1 << 16 } else { MAX_BUCKETS };
    TrackingWish {
        // Any load can resume by them.
        by_versions: is_diff || base.is_none() && choice != DiffInSource::Never,
        at_any_size: choice == DiffInSource::Always,
        by_checksums: (is_diff && (choice == DiffInSource::Always || bookmark.is_some_and(is_promising)))
            .then_some((buckets, seed)),
    }
}

fn is_reconcile_due(settings: &TableSettings, last: Option<DateTime<Utc>>) -> bool {
    let every = match settings.reconcile_every {
        Some(Reconcile::Never) => return false,
        Some(Reconcile::Every(span)) => TimeDelta::seconds(span.duration().as_secs() as i64),
        None => TimeDelta::days(if is_cursor(settings) { 1 } else { 7 }),
    };
    last.is_none_or(|last| !(last..last + every).contains(&Utc::now()))
}

impl Method {
    pub fn choose(
        settings: &TableSettings,
        options: &Options,
        intent: &Intent,
        head: Option<&Manifest>,
    ) -> Result<Self> {
        let cursor = is_cursor(settings).then(|| Cursor::of(settings, &intent.definition.schema)).transpose()?;
        if let Some(cursor) = &settings
            .cursor
            .as_ref()
            .filter(|name| cursor.is_some() && intent.snapshot.schema().position(name).is_none())
        {
            let error = dice_core::Error::new(
                dice_core::ErrorKind::Schema,
                format!("the cursor {cursor} is gone from the source"),
            );
            return Err(error.remedy("choose another \"cursor\""));
        }
        let tracking = intent.snapshot.tracking();
        let Some(head) = head.filter(|_| intent.load.is_none() && (cursor.is_some() || tracking.is_some())) else {
            return Ok(Self::Whole(None));
        };
        let (bookmark, whole) = (&head.bookmark, |why| Self::Whole(Some(why)));
        let is_due = is_reconcile_due(settings, bookmark.compared_at);
        Ok(match (cursor, &options.backfill) {
            _ if intent.evolution.is_some() => whole("its columns changed"),
            (Some(cursor), Some(range)) => Self::Window(cursor.backfill(range)?),
            (Some(_), None) if options.retry_rejects && bookmark.rejects.is_some() => {
                whole("its rejects are tried again")
            }
            _ if is_due => whole("\"reconcile_every\" has passed"),
            (Some(cursor), None) => {
                cursor.window(bookmark.watermark.as_ref()).map_or(whole("there is no watermark yet"), Self::Window)
            }
            (None, _) => match bookmark.buckets.as_ref().zip(tracking) {
                Some((last, now)) if last.tracking.basis == now.basis => Self::Buckets,
                Some(_) => whole("the table was rewritten or redefined, or its server restarted"),
                None => whole("no summary of it is on record"),
            },
        })
    }

    /// For reports. It starts with how the source reads, where it has a choice.
    pub fn describe(&self, snapshot: &dyn Snapshot) -> Option<String> {
        let own = match self {
            Self::Whole(why) => why.map(|why| format!("every row, because {why}")),
            Self::Buckets if snapshot.tracking().is_some_and(|tracking| tracking.has_checksums) => {
                Some("the rows whose checksums differ".to_owned())
            }
            Self::Buckets => Some("the pages that changed".to_owned()),
            Self::Window(Window { column, from, to }) => {
                let bounds = [("from", from), ("to", to)]
                    .map(|(word, bound)| bound.as_ref().map(|bound| format!(" {word} {bound}")));
                Some(format!("the rows with {}{}", column.name, bounds.into_iter().flatten().collect::<String>()))
            }
        };
        snapshot.method().into_iter().chain(own).reduce(|how, which| format!("{how}; {which}"))
    }
}
