//! How a run moves from queued to running to ended. Each step is one commit, with all that follows from it.

use std::time::Duration;

use dice_proto::{Outcome, Problem, Status, TableRun, Totals};

use crate::records::{ActiveRun, Attempt, Batch, JobRecord, LastRun, RunRecord, Stop, Stored, Time, Trigger, now};
use crate::{Engine, Result};

const MAX_WARNINGS: usize = 20;

pub fn enqueue(job: &mut JobRecord, run: &RunRecord) {
    job.active.push(ActiveRun {
        id: run.id.clone(),
        is_scheduled: matches!(run.trigger, Trigger::Schedule | Trigger::After),
    });
}

pub fn start(run: &mut RunRecord, token_hash: String, grants: Vec<u8>, lease: Duration) {
    let started_at = now();
    run.status = Status::Running;
    run.attempts += 1;
    run.started_at.get_or_insert(started_at);
    (run.waiting, run.retry_at, run.error, run.cause) = (None, None, None, None);
    (run.is_unseen, run.totals) = (false, Totals::default());
    run.attempt = Some(Attempt {
        token_hash,
        started_at,
        lease_until: started_at + lease,
        grants,
        reports: 0,
        progress: Vec::new(),
        saw_transient: false,
        stop: None,
    });
    run.log("info", format!("attempt {} started, at revision {}", run.attempts, run.demands.revision));
}

/// Whether another attempt may get past an error. A superseded run was stopped by a stale worker or a local run.
fn is_transient(problem: &Problem) -> bool {
    matches!(problem.kind.as_str(), "transient" | "conflict" | "superseded")
}

pub fn record_table(run: &mut RunRecord, table: &TableRun) {
    run.count(table);
    for (place, problem) in table.problems().filter(|(_, problem)| problem.kind != "cancelled") {
        run.cause.get_or_insert_with(|| format!("{place}: {problem}"));
        run.attempt.iter_mut().for_each(|attempt| attempt.saw_transient |= is_transient(problem));
    }
}

/// The outcome of an attempt that its worker could not report.
pub fn failure(problem: Problem) -> Outcome {
    Outcome { status: Status::Failed.into(), error: Some(problem), warnings: Vec::new() }
}

/// 2 s, 6 s, 18 s and so on up to a quarter of an hour, spread so that jobs that failed together part.
fn backoff(failures: u32) -> Duration {
    Duration::from_secs((2 * 3u64.pow(failures.min(7) - 1)).min(900)).mul_f64(1.0 + fastrand::f64() / 4.0)
}

fn requeue(run: &mut RunRecord, delay: Duration, why: &str) {
    let at = now() + delay;
    (run.status, run.is_unseen, run.retry_at) = (Status::Queued, true, Some(at));
    run.waiting = Some(retry_reason(run.attempts, at));
    run.log("warning", format!("attempt {} {why}", run.attempts));
}

pub fn moment(time: Time) -> String {
    time.to_rfc3339_opts(chrono::SecondsFormat::Secs, true)
}

impl Engine {
    /// Ends the run, or queues it again. The caller writes the run.
    pub async fn end_attempt(&self, batch: &mut Batch, run: &mut RunRecord, outcome: Outcome) -> Result<()> {
        let Some(attempt) = run.attempt.take() else { return Ok(()) };
        let (reported, stop) = (outcome.status(), attempt.stop.map(|(stop, _)| stop));
        run.warnings = outcome.warnings.into_iter().take(MAX_WARNINGS).collect();
        run.error = outcome.error.filter(|error| error.kind != "cancelled");
        run.cause = run.error.as_ref().map(Problem::to_string).or(run.cause.take());
        let is_transient = attempt.saw_transient || run.error.as_ref().is_some_and(is_transient);
        let status = match (reported, stop) {
            (Status::Succeeded | Status::Held, _) => reported,
            (_, Some(Stop::Cancel)) => {
                (run.error, run.cause) = (None, None);
                Status::Cancelled
            }
            (_, Some(Stop::Timeout)) => {
                let error = Problem::new("timeout", format!("the run took longer than {}", run.demands.timeout));
                run.error = Some(error.with_remedy("raise the job's \"timeout\""));
                run.cause = run.error.as_ref().map(Problem::to_string);
                Status::Failed
            }
            // Nobody asked for it: the engine or the machine is shutting down, through no fault of the job's.
            (Status::Cancelled, None) => {
                requeue(run, Duration::ZERO, "was interrupted");
                return Ok(());
            }
            _ if is_transient && run.failures < run.demands.retries.into() => {
                let cause: String = run.cause.iter().flat_map(|cause| cause.chars()).take(500).collect();
                run.failures += 1;
                requeue(run, backoff(run.failures), &format!("failed: {cause}"));
                return Ok(());
            }
            _ => Status::Failed,
        };
        self.finish(batch, run, status).await
    }

    /// Also tells the job, and makes due the jobs that have waited for this one. The caller writes the run.
    async fn finish(&self, batch: &mut Batch, run: &mut RunRecord, status: Status) -> Result<()> {
        let finished_at = now();
        // The scheduler has a queued run in its memory, and must hear that it is gone.
        run.is_unseen = run.status == Status::Queued;
        (run.status, run.finished_at, run.waiting) = (status, Some(finished_at), None);
        match run.error.clone() {
            Some(error) => run.log("error", format!("{}: {error}", status.word())),
            None => run.log("info", status.word()),
        }
        let job = self.db.get::<JobRecord>(&run.job).await?;
        let Some(mut job) = job.filter(|job| job.uid == run.job_uid) else { return Ok(()) };
        job.active.retain(|active| active.id != run.id);
        if run.attempts > 0 {
            job.last_run = Some(LastRun { id: run.id.clone(), status, finished_at });
        }
        if status == Status::Succeeded && run.options.tables.is_empty() {
            job.last_success = Some(finished_at);
            for mut follower in
                self.db.lenient().get_all::<JobRecord>(job.followers.clone()).await?.into_iter().filter(|f| !f.paused)
            {
                follower.satisfied.insert(job.name.clone());
                if follower.after().iter().all(|name| follower.satisfied.contains(name)) {
                    follower.satisfied.clear();
                    follower.due.get_or_insert(finished_at);
                }
                batch.update(&follower);
            }
        }
        batch.update(&job);
        Ok(())
    }

    /// Ends a queued run, or asks the worker of a running one to stop.
    pub async fn cancel(&self, batch: &mut Batch, run: &mut Stored<RunRecord>, why: &str) -> Result<()> {
        run.log("info", why);
        match &mut run.attempt {
            Some(attempt) => attempt.stop = Some((Stop::Cancel, attempt.stop.map_or(now(), |(_, since)| since))),
            None => self.finish(batch, run, Status::Cancelled).await?,
        }
        batch.update(run);
        Ok(())
    }

    /// Cancels a run if it has not ended and `applies` to it.
    pub async fn cancel_if(&self, id: &str, why: &str, applies: impl Fn(&RunRecord) -> bool) -> Result<()> {
        let step = || async {
            let mut batch = Batch::default();
            if let Some(mut run) =
                self.db.get::<RunRecord>(id).await?.filter(|run| !run.status.has_ended() && applies(run))
            {
                self.cancel(&mut batch, &mut run, why).await?;
            }
            Ok((batch, ()))
        };
        self.db.transact(step).await.inspect(|()| self.wake.notify_one())
    }

    /// Ends an attempt on behalf of its worker, if it is still under way and `applies` to it. Says whether it was.
    pub async fn abandon(&self, id: &str, outcome: Outcome, applies: impl Fn(&Attempt) -> bool) -> Result<bool> {
        let step = || async {
            let mut batch = Batch::default();
            let run = self.db.get::<RunRecord>(id).await?.filter(|run| run.attempt.as_ref().is_some_and(&applies));
            let Some(mut run) = run else { return Ok((batch, false)) };
            self.end_attempt(&mut batch, &mut run, outcome.clone()).await?;
            batch.update(&run);
            Ok((batch, true))
        };
        let ended = self.db.transact(step).await?;
        if ended {
            self.wake.notify_one();
        }
        Ok(ended)
    }
}

pub fn retry_reason(attempts: u32, at: Time) -> String {
    format!("attempt {attempts} did not finish, and the next is at {}", moment(at))
}
