//! Creating, changing and removing jobs, along with the links between jobs that run after one another.

use std::collections::{BTreeMap, HashMap};

use dice_job_spec::{Job, Reach};
use dice_proto::{self as proto, Applied};
use itertools::Itertools;
use tonic::Status;

use super::{Api, check_etag, id_in, no_job, required};
use crate::Result;
use crate::auth::Caller;
use crate::policy::{self, ConnectionsByName};
use crate::records::{Batch, Demands, JobRecord, Revision, RunRecord, digest, now};

/// Each is written when the job that it follows succeeds.
const MAX_FOLLOWERS: usize = 400;
const MAX_ANCESTORS: usize = 1000;
const MAX_DIFF_BYTES: usize = 4000;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Create,
    Update,
    Either,
}

/// A job as a caller wants it.
pub struct Wanted {
    job: Job,
    reach: Reach,
    pub config: String,
    folder: Option<String>,
    etag: String,
    mode: Mode,
    /// The revision that it comes from, and whether that was confined.
    pub restores: Option<(u32, bool)>,
}

impl Wanted {
    pub fn new(caller: &Caller, given: &proto::Job, mode: Mode) -> Result<Self> {
        let job = policy::parse_job(required(given.config.as_ref(), "config")?)?;
        if !given.name.is_empty() && id_in(&given.name, "jobs")? != job.name {
            let message = format!("`name` is immutable: the config names {}, and the job is {}", job.name, given.name);
            return Err(Status::invalid_argument(message));
        }
        let reach = job.reach();
        let folder = policy::accept_folder(caller, &reach, given.folder.as_ref())?;
        Ok(Self { reach, config: policy::to_json(&job), job, folder, etag: given.etag.clone(), mode, restores: None })
    }

    pub fn name(&self) -> &str {
        &self.job.name
    }
}

#[derive(Default)]
struct Slot {
    record: Option<JobRecord>,
    version: Option<String>,
    is_changed: bool,
    /// Whether a change is right only while this job stays as it is.
    is_relied_on: bool,
}

/// Changes to jobs that see one another, and become one commit.
pub struct Changes<'a> {
    api: &'a Api,
    caller: &'a Caller,
    jobs: BTreeMap<String, Slot>,
    connections: ConnectionsByName,
    batch: Batch,
    /// For a trial: jobs that `after` may name though they are not stored.
    pub assumed: &'a [String],
}

impl<'a> Changes<'a> {
    /// Reads at once what the given jobs will need.
    pub async fn begin(api: &'a Api, caller: &'a Caller, wanted: &[&Wanted]) -> Result<Self> {
        let names = wanted.iter().flat_map(|wanted| &wanted.reach.connections).map(|usage| &usage.name).collect_vec();
        let connections = policy::load_connections(&api.db, names).await?;
        let mut changes =
            Self { api, caller, jobs: BTreeMap::new(), connections, batch: Batch::default(), assumed: &[] };
        changes.load(wanted.iter().map(|wanted| wanted.job.name.clone()).collect()).await?;
        Ok(changes)
    }

    async fn load(&mut self, mut names: Vec<String>) -> Result<()> {
        names.retain(|name| !self.jobs.contains_key(name));
        let found = self.api.db.get_all::<JobRecord>(names.clone()).await?;
        self.jobs.extend(names.into_iter().map(|name| (name, Slot::default())));
        for stored in found {
            self.jobs.insert(
                stored.name.clone(),
                Slot { record: Some(stored.record), version: Some(stored.version), ..Slot::default() },
            );
        }
        Ok(())
    }

    pub fn job(&self, name: &str) -> Option<&JobRecord> {
        self.jobs.get(name)?.record.as_ref()
    }

    fn set(&mut self, name: &str, record: Option<JobRecord>) {
        let slot = self.jobs.entry(name.to_owned()).or_default();
        (slot.record, slot.is_changed) = (record, true);
    }

    pub fn finish(mut self) -> Batch {
        for (name, Slot { record, version, is_changed, is_relied_on }) in self.jobs {
            match (record, version) {
                (Some(record), version) if is_changed => self.batch.put(&record, version.as_deref()),
                (None, Some(version)) => self.batch.delete::<JobRecord>(name, Some(&version)),
                (Some(_), Some(version)) if is_relied_on => self.batch.keep::<JobRecord>(name, &version),
                _ => {}
            }
        }
        self.batch
    }

    pub async fn apply(&mut self, wanted: &Wanted, with_diff: bool) -> Result<Applied> {
        let Wanted { job, config, folder, .. } = wanted;
        let mut record = self.current(wanted)?.unwrap_or_else(|| JobRecord::new(job));
        let (previous, confined) = (record.demands.revision, !self.caller.is_unconfined());
        let mut applied = Applied { name: record.resource(), revision: previous, ..Default::default() };
        // A confined caller has no folder, and may still apply again what an admin applied.
        let same_folder = confined || record.folder == *folder;
        if record.digest == digest(config) && same_folder {
            return Ok(Applied { outcome: "unchanged".to_owned(), ..applied });
        }
        policy::check(
            job,
            confined || wanted.restores.is_some_and(|(_, was_confined)| was_confined),
            &self.connections,
        )?;
        // So that taking a grant back also stops the jobs that an admin's pipeline applies for a team.
        let confined = job.team.is_some() && policy::check(job, true, &self.connections).is_ok() || confined;
        if with_diff && previous > 0 {
            let old = self.api.revision(&record.uid, previous).await?;
            applied.diff = Some(diff(&old, config, folder));
        }

        if record.schedule != job.schedule {
            let after = job.schedule.iter().flat_map(|schedule| schedule.after.clone()).unique().collect_vec();
            self.relink(&record, after).await?;
            record.schedule.clone_from(&job.schedule);
            record.restart_schedule();
        }
        let (number, needs) = (previous + 1, record.demands.needs.clone());
        (record.demands, record.labels) = (Demands::of(job, number), job.labels.clone());
        // A queued run must not go on waiting for a connection that the job no longer has.
        let active =
            record.active.iter().filter(|_| needs != record.demands.needs).map(|run| run.id.clone()).collect_vec();
        for mut run in self
            .api
            .db
            .get_all::<RunRecord>(active)
            .await?
            .into_iter()
            .filter(|run| run.status == proto::Status::Queued)
        {
            (run.demands, run.is_unseen) = (record.demands.clone(), true);
            self.batch.update(&run);
        }
        (record.digest, record.folder, record.updated_at) = (digest(config), folder.clone(), now());
        self.batch.create(&Revision {
            job_uid: record.uid.clone(),
            number,
            config: config.clone(),
            folder: folder.clone(),
            author: self.caller.author(),
            confined,
            created_at: record.updated_at,
            restores: wanted.restores.map(|(earlier, _)| earlier),
        });
        let (action, detail) = match wanted.restores {
            Some((earlier, _)) => ("job.rollback", format!("revision {number}, as revision {earlier}")),
            None => (if previous == 0 { "job.create" } else { "job.update" }, format!("revision {number}")),
        };
        self.caller.audit(&mut self.batch, action, &applied.name, job.team.as_deref(), detail);
        self.set(&job.name, Some(record));
        Ok(Applied {
            outcome: if previous == 0 { "created" } else { "updated" }.to_owned(),
            revision: number,
            ..applied
        })
    }

    /// The stored job, provided that the caller may put the wanted one in its place.
    fn current(&self, Wanted { job, etag, mode, .. }: &Wanted) -> Result<Option<JobRecord>> {
        let (name, team) = (&job.name, job.team.as_deref());
        let stored = self.job(name);
        match (stored.filter(|stored| self.caller.sees(stored.team.as_deref())), mode) {
            (Some(_), Mode::Create) => Err(Status::already_exists(format!("there is a job {name} already"))),
            (Some(stored), _) => {
                check_etag(etag, &stored.etag())?;
                let immutable = [
                    ("team", stored.team.as_deref(), team),
                    ("source.type", Some(stored.source_type.as_str()), Some(job.source.kind())),
                ];
                match immutable.into_iter().find(|(_, was, is)| was != is) {
                    None => Ok(Some(stored.clone())),
                    Some((key, was, _)) => Err(Status::invalid_argument(format!(
                        "`{key}` is immutable, and is {}; delete the job and create it again to change it",
                        was.unwrap_or("not set")
                    ))),
                }
            }
            (None, Mode::Update) => Err(no_job(name)),
            (None, _) if !self.caller.sees(team) => Err(Status::permission_denied(format!(
                "the job's `team` must be one of the token's: {}",
                self.caller.teams().unwrap_or_default().join(", ")
            ))),
            (None, _) if stored.is_some() => Err(Status::already_exists(format!("another team has a job {name}"))),
            (None, _) => check_etag(etag, "").map(|()| None),
        }
    }

    /// Makes a job a follower of exactly `after`.
    async fn relink(&mut self, job: &JobRecord, after: Vec<String>) -> Result<()> {
        let (name, before) = (&job.name, job.after().to_vec());
        self.load([before.clone(), after.clone()].concat()).await?;
        for leader in after.iter().filter(|leader| !before.contains(leader)) {
            match self.job(leader).filter(|leader| self.caller.sees(leader.team.as_deref())) {
                None if self.assumed.contains(leader) => {}
                None => return Err(Status::failed_precondition(format!("schedule.after: there is no job {leader}"))),
                Some(found) if found.followers.len() >= MAX_FOLLOWERS => {
                    let message =
                        format!("schedule.after: {leader} is at the limit of {MAX_FOLLOWERS} jobs that run after it");
                    return Err(Status::failed_precondition(message));
                }
                Some(_) => {}
            }
        }
        // Only a job that others follow can be its own ancestor.
        if !job.followers.is_empty() {
            self.refuse_cycle(name, &after).await?;
        }
        for leader in before.iter().chain(&after) {
            let Some(mut record) = self.job(leader).cloned() else { continue };
            let changed = if after.contains(leader) {
                record.followers.insert(name.clone())
            } else {
                record.followers.remove(name)
            };
            if changed {
                self.set(leader, Some(record));
            }
        }
        Ok(())
    }

    async fn refuse_cycle(&mut self, name: &str, after: &[String]) -> Result<()> {
        // Each ancestor, with the job through which it was found.
        let mut found: HashMap<String, String> = after.iter().map(|leader| (leader.clone(), name.to_owned())).collect();
        let mut level = after.to_vec();
        while !level.is_empty() && !found.contains_key(name) {
            if found.len() > MAX_ANCESTORS {
                return Err(Status::failed_precondition(format!(
                    "schedule.after: the job would follow over {MAX_ANCESTORS} others"
                )));
            }
            self.load(level.clone()).await?;
            for follower in std::mem::take(&mut level) {
                let slot = self.jobs.get_mut(&follower).expect("it was just loaded");
                slot.is_relied_on = true;
                for leader in slot.record.iter().flat_map(JobRecord::after) {
                    if !found.contains_key(leader) {
                        found.insert(leader.clone(), follower.clone());
                        level.push(leader.clone());
                    }
                }
            }
        }
        let Some(last) = found.get(name) else { return Ok(()) };
        let between =
            std::iter::successors(Some(last), |job| found.get(*job)).take_while(|job| *job != name).collect_vec();
        let cycle = between.into_iter().rev().map(|job| self.shown(job)).join(" after ");
        Err(Status::failed_precondition(format!(
            "schedule.after: that would make a cycle: {name} after {cycle} after {name}"
        )))
    }

    /// The name of a job that has been loaded, if the caller may know it.
    fn shown<'n>(&self, name: &'n str) -> &'n str {
        if self.job(name).is_some_and(|job| self.caller.sees(job.team.as_deref())) {
            name
        } else {
            "another team's job"
        }
    }

    pub async fn remove(&mut self, name: &str, etag: &str) -> Result<JobRecord> {
        self.load(vec![name.to_owned()]).await?;
        let job =
            self.job(name).filter(|job| self.caller.sees(job.team.as_deref())).ok_or_else(|| no_job(name))?.clone();
        check_etag(etag, &job.etag())?;
        if !job.followers.is_empty() {
            self.load(job.followers.iter().take(5).cloned().collect()).await?;
            let followers = job.followers.iter().take(5).map(|follower| self.shown(follower)).unique().join(", ");
            return Err(Status::failed_precondition(format!(
                "other jobs run after {name}; first change or delete {followers}"
            )));
        }
        self.relink(&job, Vec::new()).await?;
        // Its revisions go with it.
        let last = self.api.revision(&job.uid, job.demands.revision).await?;
        self.caller.audit(&mut self.batch, "job.delete", &job.resource(), job.team.as_deref(), last.config);
        self.set(name, None);
        Ok(job)
    }
}

pub fn pretty(config: &str) -> String {
    serde_json::from_str::<serde_json::Value>(config).map_or_else(|_| config.to_owned(), |value| format!("{value:#}"))
}

fn diff(old: &Revision, config: &str, folder: &Option<String>) -> String {
    let text = |config: &str, folder: &Option<String>| {
        let folder = folder.iter().map(|folder| format!("(relative paths start at {folder})\n")).join("");
        format!("{folder}{}\n", pretty(config))
    };
    let (old, new) = (text(&old.config, &old.folder), text(config, folder));
    let lines = similar::TextDiff::configure().timeout(std::time::Duration::from_millis(50)).diff_lines(&old, &new);
    let whole = lines.unified_diff().context_radius(2).to_string();
    match whole.len() > MAX_DIFF_BYTES {
        true => format!("{}\n… and more\n", &whole[..whole.floor_char_boundary(MAX_DIFF_BYTES)]),
        false => whole,
    }
}
