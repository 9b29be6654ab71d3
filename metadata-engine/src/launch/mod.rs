//! Starting workers, and noticing when they end.

mod process;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use dice_proto::{Outcome, Problem, Status};
pub use process::{ProcessLauncher, Program};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Engine;
use crate::lifecycle::failure;
use crate::records::{Attempt, digest};

/// Runs a worker somewhere. The worker then gets its job from the engine, and reports there.
#[async_trait]
pub trait Launcher: Send + Sync {
    /// Returns once the worker is gone for certain, with how it went in words. That is the run's error only if the
    /// worker has not reported an outcome.
    async fn run(&self, ticket: &Ticket, signals: &Signals) -> Problem;
}

/// All that a worker is given.
pub struct Ticket {
    /// The run's resource name, for people who list workers.
    pub run: String,
    pub token: String,
}

#[derive(Clone, Default)]
pub struct Signals {
    /// Asks the worker to stop cleanly.
    pub stop: CancellationToken,
    pub kill: CancellationToken,
}

/// The workers that this engine started.
pub struct Workers {
    launcher: Box<dyn Launcher>,
    /// By the hash of the attempt's token.
    signals: Mutex<HashMap<String, Signals>>,
    tasks: TaskTracker,
}

impl Workers {
    pub fn new(launcher: Box<dyn Launcher>) -> Self {
        Self { launcher, signals: Mutex::default(), tasks: TaskTracker::new() }
    }

    /// The signals go nowhere if another engine started the worker.
    pub fn signals(&self, attempt: &Attempt) -> Signals {
        self.signals.lock().unwrap().get(&attempt.token_hash).cloned().unwrap_or_default()
    }

    /// Stops every worker, and waits until their runs are queued again.
    pub async fn drain(&self, grace: Duration) {
        self.tasks.close();
        self.signals.lock().unwrap().values().for_each(|signals| signals.stop.cancel());
        if tokio::time::timeout(grace, self.tasks.wait()).await.is_err() {
            self.signals.lock().unwrap().values().for_each(|signals| signals.kill.cancel());
            let _ = tokio::time::timeout(grace, self.tasks.wait()).await;
        }
    }
}

impl Engine {
    pub fn launch(self: &Arc<Self>, id: String, ticket: Ticket) {
        let (engine, signals, hash) = (self.clone(), Signals::default(), digest(&ticket.token));
        self.workers.signals.lock().unwrap().insert(hash.clone(), signals.clone());
        self.workers.tasks.spawn(async move {
            let problem = engine.workers.launcher.run(&ticket, &signals).await;
            engine.workers.signals.lock().unwrap().remove(&hash);
            let outcome = match engine.stopping.is_cancelled() {
                true => Outcome { status: Status::Cancelled.into(), ..Default::default() },
                false => failure(problem.clone()),
            };
            match engine.abandon(&id, outcome, |attempt| attempt.token_hash == hash).await {
                Ok(true) => tracing::warn!(run = ticket.run, "{problem}"),
                Ok(false) => {}
                // Its lease runs out, and the scheduler sees to it.
                Err(error) => tracing::warn!(run = ticket.run, "{}", error.message()),
            }
        });
    }
}
