//! Runs a job: reads each table, finds what changed, commits that to the layer, and brings every
//! target up to date from there. It knows connectors only through the traits of `dice-core`.

mod deliver;
mod detect;
mod early;
mod guard;
mod intent;
mod memory;
mod naming;
mod plan;
mod report;
mod run;
mod survey;

use std::path::PathBuf;
use std::sync::Arc;

use dice_core::{Source, Target};
use dice_job_spec::Job;
use dice_layer::Layer;
use tokio_util::sync::CancellationToken;

pub use dice_core::Billing;
pub use memory::{DEFAULT_MEMORY, MIN_MEMORY};
pub use plan::{Plan, TablePlan, TargetPlan};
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
    /// Approves only these holds, each as an earlier run named it in [`dice_core::Error::hold`].
    pub approvals: Vec<String>,
    /// Refuses a layer that a job of the same name, and of another team, has written.
    pub own_layer_only: bool,
    /// The memory budget in bytes.
    pub memory: usize,
    /// Where data goes that does not fit the budget. Its files have no name, and vanish with the process.
    pub scratch: PathBuf,
    pub cancel: CancellationToken,
    pub observer: Observer,
}

/// Hears of each table's progress, by the table's name.
pub type Observer = Arc<dyn Fn(&str, Event) + Send + Sync>;

impl Default for Options {
    fn default() -> Self {
        Self {
            tables: Vec::new(),
            full: false,
            allow_deletes: false,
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
