//! Turns due times into runs, starts the runs that fit, and watches over those that are running.

mod admission;
mod lease;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dice_proto::{Problem, Status};
use itertools::Itertools;
use tokio::sync::watch;
use tonic::Code;

use self::admission::Decision;
use self::lease::Lease;
use crate::auth::{RUN_TOKEN, new_secret};
use crate::launch::Ticket;
use crate::lifecycle::{self, moment};
use crate::policy::load_connections;
use crate::records::{
    Batch, Db, END, JobRecord, Record, RunPart, RunRecord, Stop, Stored, Time, Trigger, digest, newest_first, now,
    oldest_first,
};
use crate::{Engine, Result};

/// The most jobs or runs in one commit. Between commits the scheduler turns to its other work.
const BATCH: usize = 100;
/// A run's reason for waiting is rewritten at most this often.
const REASON_AGE: Duration = Duration::from_secs(5);

/// Schedules whenever this engine has the lease, until it stops. `healthy` says whether the store answers.
pub async fn run(engine: Arc<Engine>, name: String, healthy: watch::Sender<bool>) {
    let mut lease = Lease::new(engine.db.clone(), name, &engine.settings);
    while !engine.stopping.is_cancelled() {
        let term = async {
            let is_ours = lease.try_take().await?;
            healthy.send_replace(true);
            if is_ours {
                tracing::info!("this engine is now the scheduler");
                Scheduler::new(&engine, &mut lease).await?.run().await?;
            }
            Ok::<_, tonic::Status>(())
        };
        // After an error nothing that it remembers can be trusted, so the next term starts from the store.
        if let Err(error) = term.await {
            healthy.send_replace(error.code() != Code::Unavailable);
            tracing::warn!("not scheduling: {}", error.message());
        }
        lease.release().await;
        engine.stopping.run_until_cancelled(tokio::time::sleep(engine.pace())).await;
    }
}

impl Engine {
    /// How long anyone goes without looking at the store.
    pub fn pace(&self) -> Duration {
        self.db.poll_interval().min(self.settings.lease / 8)
    }
}

struct Queued {
    run: Stored<RunRecord>,
    explained: Option<Instant>,
}

struct Scheduler<'a> {
    engine: &'a Arc<Engine>,
    db: Db,
    lease: &'a mut Lease,
    /// Every queued run, oldest first.
    queue: BTreeMap<(Time, String), Queued>,
    /// When to look for due jobs, and for old runs.
    next_look: Time,
    next_sweep: Instant,
    /// Whether there is more to do at once.
    is_behind: bool,
}

impl<'a> Scheduler<'a> {
    async fn new(engine: &'a Arc<Engine>, lease: &'a mut Lease) -> Result<Self> {
        let mut scheduler = Self {
            engine,
            db: engine.db.lenient(),
            lease,
            queue: BTreeMap::new(),
            next_look: now(),
            next_sweep: Instant::now(),
            is_behind: false,
        };
        for run in scheduler.db.scan_all("by_status", "queued/").await? {
            scheduler.remember(run);
        }
        Ok(scheduler)
    }

    async fn run(&mut self) -> Result<()> {
        while !self.engine.stopping.is_cancelled() {
            self.is_behind = false;
            self.lease.renew().await?;
            let running = self.watch().await?;
            if self.next_look <= now() {
                self.fire(&running).await?;
            }
            self.admit(&running).await?;
            if self.next_sweep <= Instant::now() {
                self.sweep().await?;
            }
            if !self.is_behind {
                // A clock that was set back must not put the scheduler to sleep.
                self.next_look = self.next_look.min(self.next_beat());
                tokio::select! {
                    () = tokio::time::sleep((self.next_look - now()).to_std().unwrap_or_default()) => {}
                    () = self.engine.wake.notified() => {}
                    () = self.engine.stopping.cancelled() => {}
                }
            }
        }
        Ok(())
    }

    /// Beats fall on whole seconds, as due times do.
    fn next_beat(&self) -> Time {
        let pace = self.engine.pace().as_millis() as i64;
        Time::from_timestamp_millis((now().timestamp_millis() / pace + 1) * pace).unwrap_or_default()
    }

    fn remember(&mut self, run: Stored<RunRecord>) {
        self.queue.insert((run.scheduled_at, run.id.clone()), Queued { run, explained: None });
    }

    /// Takes in newly queued runs, deals with workers that are silent or overdue, and returns the running runs.
    async fn watch(&mut self) -> Result<Vec<Stored<RunRecord>>> {
        let (engine, mut running, mut noticed) = (self.engine, Vec::new(), Batch::default());
        for mut run in self.db.scan_all::<RunRecord>("watched", "").await? {
            if run.status.has_ended() {
                self.queue.remove(&(run.scheduled_at, run.id.clone()));
                run.is_unseen = false;
                if noticed.len() < BATCH {
                    noticed.update(&run);
                }
                continue;
            }
            let Some(attempt) = run.attempt.clone() else {
                self.remember(run);
                continue;
            };
            let signals = engine.workers.signals(&attempt);
            if attempt.lease_until < now() {
                let lost = lifecycle::failure(Problem::new("transient", "the worker stopped reporting"));
                match engine.abandon(&run.id, lost, |current| current.lease_until == attempt.lease_until).await {
                    Ok(false) => {}
                    Ok(true) => {
                        tracing::warn!(run = run.resource(), "the worker stopped reporting");
                        signals.kill.cancel();
                    }
                    Err(error) => tracing::warn!(run = run.resource(), "{}", error.message()),
                }
            } else if attempt.stop.is_some() {
                signals.stop.cancel();
            } else if attempt.started_at + run.demands.timeout.duration() < now() {
                run.attempt.iter_mut().for_each(|attempt| attempt.stop = Some((Stop::Timeout, now())));
                let mut batch = Batch::default();
                batch.update(&run);
                self.is_behind |= self.lease.commit(batch).await?.is_some();
            }
            running.push(run);
        }
        self.lease.commit(noticed).await?;
        Ok(running)
    }

    /// Makes a run for each job that is due, in the commit that moves the job on to its next time.
    async fn fire(&mut self, running: &[Stored<RunRecord>]) -> Result<()> {
        let (now, next_beat) = (now(), self.next_beat());
        let jobs = self.db.scan::<JobRecord>("by_due", "", &(oldest_first(now) + END), BATCH).await?;
        let (mut batch, mut runs, is_all) = (Batch::default(), Vec::new(), jobs.len() < BATCH);
        let started: HashSet<_> = running.iter().map(|run| &run.id).collect();
        for mut job in jobs {
            let (schedule, due) = (job.schedule.clone().unwrap_or_default(), job.due.unwrap_or(now));
            let latest = schedule.latest(due, now);
            job.due = schedule.next_after(latest);
            // A run that has yet to read the source does for this time too.
            if !job.active.iter().any(|run| run.is_scheduled && !started.contains(&run.id)) {
                let trigger = if schedule.after.is_empty() { Trigger::Schedule } else { Trigger::After };
                // A schedule that starts afresh after the clock was set back can come to a time again.
                let mut run = RunRecord::new(&job, trigger, &format!("{latest} {}", job.updated_at), latest);
                if latest > due {
                    run.log("warning", format!("catching up on the times missed since {}", moment(due)));
                }
                lifecycle::enqueue(&mut job, &run);
                runs.push((batch.len(), run.clone()));
                batch.create(&run);
            }
            batch.update(&job);
        }
        let Some(versions) = self.lease.commit(batch).await? else { return self.try_again().await };
        for (position, record) in runs {
            self.remember(Stored { record, version: versions[position].clone() });
        }
        if is_all {
            self.next_look = next_beat;
        }
        self.is_behind |= !is_all;
        Ok(())
    }

    /// After a conflict. The pause keeps one that lasts, such as a lost lease, from becoming a busy loop.
    async fn try_again(&mut self) -> Result<()> {
        self.is_behind = true;
        tokio::time::sleep(Duration::from_millis(fastrand::u64(1..20))).await;
        Ok(())
    }

    /// Starts the runs that fit, and records why the others wait.
    async fn admit(&mut self, running: &[Stored<RunRecord>]) -> Result<()> {
        let engine = self.engine;
        let queue = self.queue.values().map(|queued| &queued.run.record).collect_vec();
        let names = queue.iter().flat_map(|run| &run.demands.needs).map(|need| &need.connection).unique().collect_vec();
        let connections = load_connections(&self.db, names).await?;
        let running = running.iter().map(|run| &run.record).collect_vec();
        let decisions = admission::decide(&queue, &running, &connections, &engine.settings.limits, now());

        let (mut starting, mut waiting) = (Vec::new(), Vec::new());
        for (Queued { run, explained }, decision) in self.queue.values().zip(decisions) {
            let may_explain = explained.is_none_or(|since| since.elapsed() > REASON_AGE);
            match decision {
                Decision::Start(grants) if starting.len() < BATCH => starting.push((run.clone(), grants)),
                Decision::Wait(reason) if !run.is_unseen && (!may_explain || run.waiting.as_ref() == Some(&reason)) => {
                }
                Decision::Wait(reason) if waiting.len() < BATCH => waiting.push((run.clone(), reason)),
                _ => self.is_behind = true,
            }
        }

        let jobs = self.db.get_all::<JobRecord>(starting.iter().map(|(run, _)| run.job.clone()).collect_vec()).await?;
        let (mut changed, mut tickets) = (Vec::new(), Vec::new());
        for (mut run, grants) in starting {
            let Some(job) = jobs.iter().find(|job| job.uid == run.job_uid) else {
                // If the job is there but cannot be read, this fails, and the run is left for the next term.
                match engine.cancel_if(&run.id, "its job was deleted", |_| true).await {
                    Err(error) if matches!(error.code(), Code::DataLoss | Code::FailedPrecondition) => {}
                    cancelled => cancelled?,
                }
                self.queue.remove(&(run.scheduled_at, run.id.clone()));
                continue;
            };
            // A run takes its job as it is when it starts, and is weighed again if that needs other connections.
            if std::mem::replace(&mut run.demands, job.demands.clone()).needs == job.demands.needs {
                let token = new_secret(RUN_TOKEN, &run.id);
                lifecycle::start(&mut run, digest(&token), grants, engine.settings.lease);
                tickets.push((run.id.clone(), Ticket { run: run.resource(), token }));
            } else {
                self.is_behind = true;
            }
            changed.push(run);
        }
        // Apart from the reasons, so that a cancelled run among those holds up no start.
        if self.write(changed).await? {
            tickets.into_iter().for_each(|(id, ticket)| engine.launch(id, ticket));
        }
        let explain = |(mut run, reason): (Stored<RunRecord>, String)| {
            (run.waiting, run.is_unseen) = (Some(reason), false);
            run
        };
        self.write(waiting.into_iter().map(explain).collect()).await.map(drop)
    }

    /// Commits changes to runs of the queue and says whether it could. Either way the queue is up to date after.
    async fn write(&mut self, mut runs: Vec<Stored<RunRecord>>) -> Result<bool> {
        let mut batch = Batch::default();
        runs.iter().for_each(|run| batch.update(run));
        let versions = self.lease.commit(batch).await?;
        for run in &runs {
            self.queue.remove(&(run.scheduled_at, run.id.clone()));
        }
        let explained = versions.is_some().then(Instant::now);
        match versions {
            Some(versions) => runs.iter_mut().zip(versions).for_each(|(run, version)| run.version = version),
            None => {
                runs = self.db.get_all(runs.iter().map(|run| run.id()).collect_vec()).await?;
                self.try_again().await?;
            }
        }
        for run in runs.into_iter().filter(|run| run.status == Status::Queued) {
            self.queue.insert((run.scheduled_at, run.id.clone()), Queued { run, explained });
        }
        Ok(explained.is_some())
    }

    /// Deletes a batch of runs that ended longer ago than they are kept, with their logs.
    async fn sweep(&mut self) -> Result<()> {
        let keep = self.engine.settings.keep_runs;
        let (cutoff, mut batch, mut is_all) = (now() - keep, Batch::default(), true);
        for status in [Status::Succeeded, Status::Failed, Status::Held, Status::Cancelled].map(Status::word) {
            let (after, before) = (format!("{status}/{}", newest_first(cutoff)), format!("{status}/{END}"));
            let runs = self.db.scan::<RunRecord>("by_status", &after, &before, BATCH).await?;
            let (is_full, had) = (runs.len() == BATCH, batch.len());
            for run in runs.iter().filter(|run| run.finished_at < Some(cutoff)) {
                if batch.len() > 4 * BATCH {
                    is_all = false;
                    break;
                }
                (0..run.parts).for_each(|part| batch.delete::<RunPart>(RunPart::id_of(&run.id, part), None));
                batch.delete::<RunRecord>(run.id(), None);
            }
            is_all &= !is_full || batch.len() == had;
        }
        self.db.commit(batch).await?;
        self.next_sweep =
            Instant::now() + if is_all { (keep / 4).min(Duration::from_secs(600)) } else { self.engine.pace() };
        Ok(())
    }
}
