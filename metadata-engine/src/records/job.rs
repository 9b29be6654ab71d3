use std::collections::{BTreeMap, BTreeSet};

use chrono::SubsecRound;
use dice_job_spec::{Job, Schedule, Span};
use dice_proto as api;
use serde::{Deserialize, Serialize};

use super::{Record, Time, digest, now, oldest_first};
use crate::store::Collection;

/// A job's state. It is written with every run, so the config is elsewhere, in a [`Revision`].
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobRecord {
    pub name: String,
    /// Tells this job from a deleted one of the same name.
    pub uid: String,
    pub team: Option<String>,
    pub source_type: String,
    pub labels: BTreeMap<String, String>,
    pub schedule: Option<Schedule>,
    pub demands: Demands,
    /// The digest of the current revision's config, and its folder, by which an apply sees that nothing changes.
    pub digest: String,
    pub folder: Option<String>,
    pub paused: bool,
    pub created_at: Time,
    pub updated_at: Time,
    /// The next time for which the schedule has not yet made a run.
    pub due: Option<Time>,
    /// The jobs that name this one in `after`.
    pub followers: BTreeSet<String>,
    /// Those of this job's `after` that have succeeded since it was last due.
    pub satisfied: BTreeSet<String>,
    pub active: Vec<ActiveRun>,
    pub last_run: Option<LastRun>,
    pub last_success: Option<Time>,
}

/// What the scheduler has to know of a revision.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Demands {
    pub revision: u32,
    /// One for each source or target that names a connection.
    pub needs: Vec<Need>,
    pub retries: u8,
    pub timeout: Span,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Need {
    pub connection: String,
    /// The most connections that it can use. It can do with one.
    pub wanted: u8,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ActiveRun {
    pub id: String,
    pub is_scheduled: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LastRun {
    pub id: String,
    pub status: api::Status,
    pub finished_at: Time,
}

impl Demands {
    pub fn of(job: &Job, revision: u32) -> Self {
        let needs = job.reach().connections.into_iter().map(|used| Need { connection: used.name, wanted: used.wanted });
        Self { revision, needs: needs.collect(), retries: job.retries(), timeout: job.timeout() }
    }
}

impl JobRecord {
    /// A job that has no revision yet.
    pub fn new(job: &Job) -> Self {
        Self {
            name: job.name.clone(),
            uid: super::new_id(),
            team: job.team.clone(),
            source_type: job.source.kind().to_owned(),
            labels: BTreeMap::new(),
            schedule: None,
            demands: Demands::of(job, 0),
            digest: String::new(),
            folder: None,
            paused: false,
            created_at: now(),
            updated_at: now(),
            due: None,
            followers: BTreeSet::new(),
            satisfied: BTreeSet::new(),
            active: Vec::new(),
            last_run: None,
            last_success: None,
        }
    }

    pub fn resource(&self) -> String {
        format!("jobs/{}", self.name)
    }

    pub fn after(&self) -> &[String] {
        self.schedule.as_ref().map_or(&[], |schedule| &schedule.after)
    }

    /// Changes with what users can set, and not with runs.
    pub fn etag(&self) -> String {
        digest(&(&self.uid, self.demands.revision, self.paused))[..16].to_owned()
    }

    /// Starts the schedule afresh from now. Due times are whole seconds, on which the scheduler wakes.
    pub fn restart_schedule(&mut self) {
        let schedule = self.schedule.as_ref().filter(|_| !self.paused);
        self.due = schedule.and_then(|schedule| schedule.next_after(now().trunc_subsecs(0)));
        self.satisfied.clear();
    }

    pub fn to_api(&self) -> api::Job {
        let run_name = |id: &str| format!("jobs/{}/runs/{id}", self.name);
        api::Job {
            name: self.resource(),
            config: None,
            folder: None,
            etag: self.etag(),
            revision: self.demands.revision,
            team: self.team.clone().unwrap_or_default(),
            labels: self.labels.clone(),
            source_type: self.source_type.clone(),
            schedule: self.schedule.as_ref().map(Schedule::to_string),
            paused: self.paused,
            create_time: Some(self.created_at.into()),
            update_time: Some(self.updated_at.into()),
            next_run_time: self.due.map(Into::into),
            active_runs: self.active.iter().map(|run| run_name(&run.id)).collect(),
            last_run: self.last_run.as_ref().map(|run| run_name(&run.id)),
            last_status: self.last_run.as_ref().map_or(0, |run| run.status.into()),
            last_end_time: self.last_run.as_ref().map(|run| run.finished_at.into()),
            last_success_time: self.last_success.map(Into::into),
        }
    }
}

impl Record for JobRecord {
    const COLLECTION: &Collection = &Collection { name: "dice_jobs", indexes: &["by_name", "by_team", "by_due"] };

    fn id(&self) -> String {
        self.name.clone()
    }

    fn key(&self, index: &str) -> Option<String> {
        match index {
            "by_team" => self.team.as_ref().map(|team| format!("{team}/{}", self.name)),
            "by_due" => self.due.map(|due| format!("{}/{}", oldest_first(due), self.name)),
            _ => Some(self.name.clone()),
        }
    }
}

/// One config of a job. Never changes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Revision {
    pub job_uid: String,
    pub number: u32,
    pub config: String,
    /// Where the config's relative paths start.
    pub folder: Option<String>,
    pub author: String,
    /// Whether it keeps within the team's grants. Each run then must too.
    pub confined: bool,
    pub created_at: Time,
    pub restores: Option<u32>,
}

impl Revision {
    pub fn id_of(job_uid: &str, number: u32) -> String {
        format!("{job_uid}-{number:010}")
    }
}

impl Record for Revision {
    const COLLECTION: &Collection = &Collection { name: "dice_revisions", indexes: &[] };

    fn id(&self) -> String {
        Self::id_of(&self.job_uid, self.number)
    }
}
