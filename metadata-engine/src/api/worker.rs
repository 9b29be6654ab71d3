use std::time::Duration;

use dice_proto::worker_server::Worker;
use dice_proto::*;
use tonic::{Code, Request, Response, Status};

use super::{Api, Reply};
use crate::auth::{RUN_TOKEN, bearer};
use crate::records::{Attempt, Batch, RunPart, RunRecord, Stored, now};
use crate::{Result, lifecycle, policy};

impl Api {
    /// The run whose current attempt a token is for.
    async fn own_run(&self, (id, hash): &(String, String)) -> Result<(Stored<RunRecord>, Attempt)> {
        let run = self.db.get::<RunRecord>(id).await?;
        let attempt = run.as_ref().and_then(|run| run.attempt.clone()).filter(|attempt| attempt.token_hash == *hash);
        run.zip(attempt).ok_or_else(|| Status::unauthenticated("this attempt at the run is over"))
    }

    fn lease(&self, attempt: Option<&Attempt>) -> Lease {
        let left = attempt.and_then(|attempt| (attempt.lease_until - now()).to_std().ok()).unwrap_or_default();
        let every = (2 * self.db.poll_interval()).min(self.settings.lease / 4);
        Lease {
            // A tenth short, for clocks that differ between engines.
            valid_millis: left.mul_f64(0.9).min(Duration::from_secs(86_400)).as_millis() as u32,
            report_every_millis: every.as_millis() as u32,
            cancel: attempt.is_none_or(|attempt| attempt.stop.is_some()),
        }
    }

    async fn assign(&self, run: &RunRecord, attempt: &Attempt) -> Result<Work> {
        let revision = self.revision(&run.job_uid, run.demands.revision).await?;
        let mut job = policy::parse_job(&revision.config)?;
        job.limit_connections(attempt.grants.iter().copied());
        let (work, _) = self.work(&job, revision.folder, revision.confined).await?;
        Ok(Work { options: Some(run.options.clone()), approvals: run.approvals.clone(), ..work })
    }
}

#[tonic::async_trait]
impl Worker for Api {
    async fn get_assignment(&self, request: Request<GetAssignmentRequest>) -> Reply<Assignment> {
        let token = bearer(request.metadata().as_ref(), RUN_TOKEN)?;
        let (run, attempt) = self.own_run(&token).await?;
        match self.assign(&run, &attempt).await {
            Ok(work) => Ok(Response::new(Assignment { work: Some(work), lease: Some(self.lease(Some(&attempt))) })),
            Err(error) if error.code() == Code::Unavailable => Err(error),
            // Such as a grant that has been taken back.
            Err(refusal) => {
                let outcome = lifecycle::failure(Problem::new("refused", refusal.message()));
                self.abandon(&run.id, outcome, |attempt| attempt.token_hash == token.1).await?;
                Err(refusal)
            }
        }
    }

    async fn report(&self, request: Request<ReportRequest>) -> Reply<Lease> {
        let (token, report) = (bearer(request.metadata().as_ref(), RUN_TOKEN)?, request.into_inner());
        let step = || async {
            let ((mut run, mut attempt), mut batch) = (self.own_run(&token).await?, Batch::default());
            let is_new = report.sequence > attempt.reports;
            // A worker that does not stop when told to loses its lease.
            if attempt.stop.is_none_or(|(_, since)| now() < since + self.settings.lease) {
                attempt.lease_until = now() + self.settings.lease;
            }
            (attempt.reports, attempt.progress) = (attempt.reports.max(report.sequence), report.progress.clone());
            run.attempt = Some(attempt);

            let mut part = RunPart { run: run.id.clone(), number: run.parts, tables: Vec::new(), logs: Vec::new() };
            if is_new {
                (part.tables, part.logs) = (report.tables.clone(), report.logs.clone());
                part.tables.iter().for_each(|table| lifecycle::record_table(&mut run, table));
            }
            if let Some(outcome) = report.outcome.clone() {
                if run.attempts > 1 {
                    let earlier = run.read_parts(&self.db, 0..run.parts).await?;
                    run.totals = Totals::default();
                    RunPart::tables(earlier.into_iter().chain([part.clone()]))
                        .iter()
                        .for_each(|table| run.count(table));
                }
                self.end_attempt(&mut batch, &mut run, outcome).await?;
            }
            if !part.tables.is_empty() || !part.logs.is_empty() {
                batch.create(&part);
                run.parts += 1;
            }
            batch.update(&run);
            Ok((batch, run.record))
        };
        let run = self.db.transact(step).await?;
        if run.attempt.is_none() {
            tracing::info!(run = run.resource(), status = run.status.word(), cause = run.cause, "an attempt ended");
            self.wake.notify_one();
        }
        Ok(Response::new(self.lease(run.attempt.as_ref())))
    }
}
