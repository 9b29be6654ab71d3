use std::collections::BTreeMap;
use std::ops::Range;

use dice_proto::{self as api, LogEntry, Problem, Status, TableRun, Totals};
use serde::{Deserialize, Serialize};

use super::{Db, Demands, JobRecord, Record, Time, digest, newest_first};
use crate::Result;
use crate::store::Collection;

const MAX_EVENTS: usize = 50;

/// A run. What grows with its tables is elsewhere, in [`RunPart`]s.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunRecord {
    pub id: String,
    pub job: String,
    pub job_uid: String,
    pub team: Option<String>,
    pub demands: Demands,
    pub trigger: Trigger,
    pub author: Option<String>,
    pub options: api::RunOptions,
    /// The holds that it may lift.
    pub approvals: Vec<String>,
    pub status: Status,
    pub scheduled_at: Time,
    pub started_at: Option<Time>,
    pub finished_at: Option<Time>,
    /// Why it is queued.
    pub waiting: Option<String>,
    /// Someone else has put it in the queue, changed it there or taken it out, and the scheduler has yet to notice.
    pub is_unseen: bool,
    pub retry_at: Option<Time>,
    pub attempts: u32,
    /// The attempts that count against `retries`.
    pub failures: u32,
    /// Present while it is running.
    pub attempt: Option<Attempt>,
    pub error: Option<Problem>,
    pub cause: Option<String>,
    pub warnings: Vec<String>,
    pub totals: Totals,
    pub parts: u32,
    /// The engine's own lines of the log.
    pub events: Vec<LogEntry>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    Schedule,
    After,
    Manual,
    Approval,
}

/// One worker's try at a run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Attempt {
    pub token_hash: String,
    pub started_at: Time,
    /// After this the worker does not write, and the run may be given to another.
    pub lease_until: Time,
    /// How many connections each of the run's needs holds.
    pub grants: Vec<u8>,
    /// The number of the last report.
    pub reports: u32,
    pub progress: Vec<api::TableProgress>,
    /// Whether a table or target has failed in a way that another attempt may not.
    pub saw_transient: bool,
    pub stop: Option<(Stop, Time)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Cancel,
    Timeout,
}

impl Trigger {
    pub const WORDS: [&str; 4] = ["schedule", "after", "manual", "approval"];

    pub fn word(self) -> &'static str {
        Self::WORDS[self as usize]
    }
}

impl RunRecord {
    /// A queued run. Its id comes from its occasion, so a second run for the same one cannot be stored.
    pub fn new(job: &JobRecord, trigger: Trigger, occasion: &str, scheduled_at: Time) -> Self {
        Self {
            id: digest(&(&job.uid, trigger, occasion))[..20].to_owned(),
            job: job.name.clone(),
            job_uid: job.uid.clone(),
            team: job.team.clone(),
            demands: job.demands.clone(),
            trigger,
            author: None,
            options: Default::default(),
            approvals: Vec::new(),
            status: Status::Queued,
            scheduled_at,
            started_at: None,
            finished_at: None,
            waiting: Some("the scheduler has not come to it yet".to_owned()),
            is_unseen: matches!(trigger, Trigger::Manual | Trigger::Approval),
            retry_at: None,
            attempts: 0,
            failures: 0,
            attempt: None,
            error: None,
            cause: None,
            warnings: Vec::new(),
            totals: Totals::default(),
            parts: 0,
            events: Vec::new(),
        }
    }

    pub fn resource(&self) -> String {
        format!("jobs/{}/runs/{}", self.job, self.id)
    }

    pub fn log(&mut self, level: &str, message: impl Into<String>) {
        self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS - 1));
        self.events.push(LogEntry::now(level, message));
    }

    pub fn count(&mut self, table: &TableRun) {
        let totals = &mut self.totals;
        totals.tables += 1;
        totals.rows_read += table.rows_read;
        totals.bytes_read += table.bytes_read;
        totals.inserted += table.inserted;
        totals.updated += table.updated;
        totals.deleted += table.deleted;
        totals.rejected += table.rejected;
    }

    pub async fn read_parts(&self, db: &Db, numbers: Range<u32>) -> Result<Vec<RunPart>> {
        let parts = db.get_all::<RunPart>(numbers.map(|number| RunPart::id_of(&self.id, number))).await?;
        Ok(parts.into_iter().map(|part| part.record).collect())
    }

    pub async fn tables(&self, db: &Db) -> Result<Vec<TableRun>> {
        Ok(RunPart::tables(self.read_parts(db, 0..self.parts).await?))
    }

    pub fn to_api(&self) -> api::Run {
        let stopping = self.attempt.as_ref().and_then(|attempt| attempt.stop).map(|(stop, _)| match stop {
            Stop::Cancel => "it was cancelled, and its worker is stopping".to_owned(),
            Stop::Timeout => "it has timed out, and its worker is stopping".to_owned(),
        });
        api::Run {
            name: self.resource(),
            id: self.id.clone(),
            job: self.job.clone(),
            team: self.team.clone().unwrap_or_default(),
            revision: self.demands.revision,
            status: self.status.into(),
            trigger: self.trigger.word().to_owned(),
            author: self.author.clone(),
            options: Some(self.options.clone()),
            schedule_time: Some(self.scheduled_at.into()),
            start_time: self.started_at.map(Into::into),
            end_time: self.finished_at.map(Into::into),
            waiting: self.waiting.clone().or(stopping),
            attempts: self.attempts,
            error: self.error.clone(),
            cause: self.cause.clone(),
            warnings: self.warnings.clone(),
            totals: Some(self.totals),
            progress: self.attempt.iter().flat_map(|attempt| attempt.progress.clone()).collect(),
            tables: Vec::new(),
        }
    }
}

impl Record for RunRecord {
    const COLLECTION: &Collection =
        &Collection { name: "dice_runs", indexes: &["by_time", "by_job", "by_team", "by_status", "watched"] };

    fn id(&self) -> String {
        self.id.clone()
    }

    fn key(&self, index: &str) -> Option<String> {
        let time = format!("{}/{}", newest_first(self.scheduled_at), self.id);
        match index {
            "by_job" => Some(format!("{}/{time}", self.job_uid)),
            "by_team" => self.team.as_ref().map(|team| format!("{team}/{time}")),
            "by_status" => Some(format!("{}/{time}", self.status.word())),
            // What the scheduler reads again and again. It remembers the rest of the queue.
            "watched" => (self.attempt.is_some() || self.is_unseen).then(|| self.id.clone()),
            _ => Some(time),
        }
    }
}

/// What one report of a worker added to a run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunPart {
    pub run: String,
    pub number: u32,
    pub tables: Vec<TableRun>,
    pub logs: Vec<LogEntry>,
}

impl RunPart {
    pub fn id_of(run: &str, number: u32) -> String {
        format!("{run}-{number:010}")
    }

    /// Each table as its last attempt left it, together with what earlier attempts had already done.
    pub fn tables(parts: impl IntoIterator<Item = Self>) -> Vec<TableRun> {
        let mut tables = BTreeMap::<String, TableRun>::new();
        for mut table in parts.into_iter().flat_map(|part| part.tables) {
            if let Some(earlier) = tables.remove(&table.name).filter(|_| table.load.is_none()) {
                table.inserted += earlier.inserted;
                table.updated += earlier.updated;
                table.deleted += earlier.deleted;
                table.load = earlier.load;
                for done in earlier.targets.into_iter().filter(|target| target.error.is_none()) {
                    let idle = table.targets.iter_mut().find(|t| t.name == done.name && t.action() == "none");
                    idle.into_iter().for_each(|target| target.clone_from(&done));
                }
            }
            tables.insert(table.name.clone(), table);
        }
        tables.into_values().collect()
    }
}

impl Record for RunPart {
    const COLLECTION: &Collection = &Collection { name: "dice_run_parts", indexes: &[] };

    fn id(&self) -> String {
        Self::id_of(&self.run, self.number)
    }
}
