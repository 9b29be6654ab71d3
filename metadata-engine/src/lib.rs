//! The metadata engine: stores jobs, serves the API, and starts a data engine process for each run that is due.
//! It never touches a source or a target.

mod api;
mod auth;
mod launch;
mod lifecycle;
mod policy;
pub mod records;
mod scheduler;
mod serve;
pub mod store;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

pub use auth::ADMIN_TOKEN_FILE;
pub use launch::Program;
pub use serve::{Listen, Server};
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

/// Errors are those of the API, whoever ends up hearing of them.
pub type Result<T, E = tonic::Status> = std::result::Result<T, E>;

/// Whether a URL can only mean this machine.
pub fn is_loopback(url: &url::Url) -> bool {
    match url.host() {
        Some(url::Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
        Some(url::Host::Ipv6(address)) => address.is_loopback() || address.is_unspecified(),
        host => host == Some(url::Host::Domain("localhost")),
    }
}

pub struct Settings {
    /// Holds the admin token.
    pub home: PathBuf,
    pub makes_admin_token: bool,
    /// Where workers keep the jobs' state.
    pub layer: String,
    pub data_engine: Program,
    pub limits: Limits,
    /// How long a silent worker keeps its run. A silent engine keeps the scheduler for half of this.
    pub lease: Duration,
    pub keep_runs: Duration,
}

/// How many runs may be running.
pub struct Limits {
    pub overall: usize,
    /// For a team that `teams` does not name.
    pub per_team: Option<usize>,
    pub teams: BTreeMap<String, usize>,
}

/// What the API and the scheduler share.
pub(crate) struct Engine {
    db: records::Db,
    settings: Settings,
    workers: launch::Workers,
    /// Wakes the scheduler, if it is in this process, ahead of its next look at the store.
    wake: Notify,
    inquiries: Semaphore,
    stopping: CancellationToken,
}
