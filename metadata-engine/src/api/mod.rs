//! The gRPC services. Each call checks its caller, and makes its change together with its audit event.

mod apply;
mod audit;
mod connections;
mod filter;
mod helper;
mod jobs;
mod paging;
mod runs;
mod tokens;
mod worker;

use std::ops::Deref;
use std::sync::Arc;

use dice_job_spec::{NAME_RULE, is_name};
pub use helper::MAX_INQUIRIES;
use tonic::{Response, Status};

use crate::auth::{ALL_TEAMS, Caller};
use crate::records::{JobRecord, Revision, Stored};
use crate::{Engine, Result};

type Reply<T> = Result<Response<T>>;

#[derive(Clone)]
pub(crate) struct Api(pub Arc<Engine>);

impl Deref for Api {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl Api {
    /// Another team's job is as good as missing.
    async fn job(&self, caller: &Caller, name: &str) -> Result<Stored<JobRecord>> {
        let id = id_in(name, "jobs")?;
        let job = self.db.get::<JobRecord>(id).await?.filter(|job| caller.sees(job.team.as_deref()));
        job.ok_or_else(|| no_job(id))
    }

    async fn revision(&self, job_uid: &str, number: u32) -> Result<Revision> {
        let found = self.db.get::<Revision>(&Revision::id_of(job_uid, number)).await?;
        found.map(|stored| stored.record).ok_or_else(|| Status::not_found(format!("the job has no revision {number}")))
    }
}

fn no_job(name: &str) -> Status {
    Status::not_found(format!("there is no job {name}"))
}

/// The id in `COLLECTION/ID`.
fn id_in<'a>(name: &'a str, collection: &str) -> Result<&'a str> {
    let id = name.strip_prefix(collection).and_then(|rest| rest.strip_prefix('/')).filter(|id| is_name(id));
    id.ok_or_else(|| {
        Status::invalid_argument(format!("expected a name like `{collection}/ID`; for the ID, {NAME_RULE}"))
    })
}

fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| Status::invalid_argument(format!("`{name}` is required")))
}

/// An empty etag asks for no check.
fn check_etag(given: &str, current: &str) -> Result<()> {
    match given.is_empty() || given == current {
        true => Ok(()),
        false => Err(Status::aborted("it has changed since that etag; read it again")),
    }
}

/// Sorted, and each once.
fn team_list(mut teams: Vec<String>, field: &str) -> Result<Vec<String>> {
    if teams.len() > 200 || !teams.iter().all(|team| team == ALL_TEAMS || is_name(team)) {
        return Err(Status::invalid_argument(format!("`{field}` takes `*` or up to 200 teams; for each, {NAME_RULE}")));
    }
    teams.sort();
    teams.dedup();
    Ok(teams)
}
