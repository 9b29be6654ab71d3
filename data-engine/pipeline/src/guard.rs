//! The delete guard: holds a table whose read would remove more rows than `max_deletes` allows.

use dice_core::{Error, ErrorKind, Result, RowIds, fingerprint};
use dice_job_spec::MaxDeletes;
use dice_layer::{Manifest, Table};
use serde::{Deserialize, Serialize};

use crate::Options;

/// What a read would do to the rows of a commit.
#[derive(Debug, Serialize, Deserialize)]
pub struct Loss {
    /// The commit's `last_change`.
    since: u64,
    before: u64,
    after: u64,
    /// The rows whose keys are gone. Without keys to go by, a table is judged by how much it shrinks.
    rows: Option<RowIds>,
}

impl Loss {
    pub fn new(head: &Manifest, after: u64, rows: Option<RowIds>) -> Self {
        Self { since: head.last_change, before: head.rows, after, rows }
    }

    fn deletes(&self) -> u64 {
        self.rows.as_ref().map_or(self.before.saturating_sub(self.after), |rows| rows.len())
    }

    fn id(&self, table: &str) -> String {
        fingerprint(&(table, self.since, self.deletes(), &self.rows))
    }

    /// Whether this is what `shown` was, give or take deletes that the limit would let through alone.
    fn is_covered_by(&self, shown: &Self, limit: MaxDeletes) -> bool {
        let approved = match (&self.rows, &shown.rows) {
            (Some(now), Some(then)) => now.intersection_len(then),
            _ => self.deletes().min(shown.deletes()),
        };
        approved == self.deletes() || limit.admits(self.before - approved, self.deletes() - approved, self.after)
    }

    /// Passes, or records what it shows the user and holds the table.
    pub async fn check(&self, name: &str, table: &Table, limit: MaxDeletes, options: &Options) -> Result<()> {
        let shown: Option<Self> = table.hold().await?;
        let pending = shown.as_ref().filter(|shown| shown.since == self.since);
        let allow_deletes =
            options.allow_deletes || pending.is_some_and(|shown| options.approvals.contains(&shown.id(name)));
        let approved = allow_deletes && pending.is_none_or(|shown| self.is_covered_by(shown, limit));
        if approved || limit.admits(self.before, self.deletes(), self.after) {
            return if shown.is_some() { table.set_hold(None::<&Self>).await } else { Ok(()) };
        }
        table.set_hold(Some(self)).await?;
        let error = held(self.id(name), self.deletes(), self.before, limit);
        Err(if allow_deletes { error.at("more rows are gone than when the table was held") } else { error })
    }
}

pub fn held(hold: String, deletes: u64, rows: u64, limit: MaxDeletes) -> Error {
    let message = format!("{deletes} of {rows} rows would be deleted, and max_deletes is {limit}");
    Error { hold: Some(hold), ..Error::new(ErrorKind::Held, message) }
        .remedy("check the source, then run with --allow-deletes")
}
