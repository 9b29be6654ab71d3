//! Runs a job: reads each table, finds what changed, commits that to the layer, and brings every
//! target up to date from there. It knows connectors only through the traits of `dice-core`.

mod choose;
mod cursor;
mod deliver;
mod derive;
mod detect;
mod early;
mod evolve;
mod guard;
mod intent;
mod memory;
mod method;
mod naming;
mod narrow;
mod plan;
mod rejects;
mod report;
mod run;
mod survey;
mod sync;

use std::path::PathBuf;
use std::sync::Arc;

use dice_core::{Source, Target};
use dice_job_spec::Job;
use dice_layer::Layer;
use tokio_util::sync::CancellationToken;

pub use dice_core::Billing;
pub use memory::{DEFAULT_MEMORY, MIN_MEMORY};
pub use plan::{Plan, TablePlan, TargetPlan};
pub use rejects::RejectedRow;
pub use report::{Event, RunReport, Status, TableReport, TargetAction, TargetReport, Volume};

/// A job with its connectors.
pub struct Pipeline {
    pub job: Job,
    pub source: Arc<dyn Source>,
    /// One for each of the job's targets, in order.
    pub targets: Vec<Arc<dyn Target>>,
    pub layer: Layer,
    pub options: Options,
}

#[derive(Clone)]
pub struct Options {
    /// Only these tables; all if empty.
    pub tables: Vec<String>,
    /// Loads afresh, and accepts a different source, key or columns.
    pub full: bool,
    /// Approves the deletes for which a table was held.
    pub allow_deletes: bool,
    /// Has tables in cursor mode read this range, and leaves their watermarks.
    pub backfill: Option<Backfill>,
    /// Tries the rows in quarantine again, where a run would not by itself.
    pub retry_rejects: bool,
    /// Approves only these holds, each as an earlier run named it in [`dice_core::Error::hold`].
    pub approvals: Vec<String>,
    /// Refuses a layer that a job of the same name, and of another team, has written. And gives a table to a new
    /// target only after reading it, since the layer may have rows that the job can no longer reach.
    pub own_layer_only: bool,
    /// The memory budget in bytes.
    pub memory: usize,
    /// Where data goes that does not fit the budget. Its files have no name, and vanish with the process.
    pub scratch: PathBuf,
    pub cancel: CancellationToken,
    pub observer: Observer,
}

/// Values of a cursor, both included.
#[derive(Debug, Clone)]
pub struct Backfill {
    pub from: Option<String>,
    pub to: Option<String>,
}

impl std::str::FromStr for Backfill {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (from, to) = text.split_once("..").ok_or("expected FROM..TO, of which either may be left out")?;
        let [from, to] = [from, to].map(|bound| Some(bound.trim().to_owned()).filter(|bound| !bound.is_empty()));
        Ok(Self { from, to })
    }
}

/// Hears of each table's progress, by the table's name.
pub type Observer = Arc<dyn Fn(&str, Event) + Send + Sync>;

impl Default for Options {
    fn default() -> Self {
        Self {
            tables: Vec::new(),
            full: false,
            allow_deletes: false,
            backfill: None,
            retry_rejects: false,
            approvals: Vec::new(),
            own_layer_only: false,
            memory: DEFAULT_MEMORY,
            scratch: std::env::temp_dir(),
            cancel: CancellationToken::new(),
            observer: Arc::new(|_, _| {}),
        }
    }
}

impl Options {
    async fn unless_cancelled<T>(&self, work: impl Future<Output = dice_core::Result<T>>) -> dice_core::Result<T> {
        let cancelled = || Err(dice_core::Error::new(dice_core::ErrorKind::Cancelled, "cancelled"));
        self.cancel.run_until_cancelled(work).await.unwrap_or_else(cancelled)
    }
}
