use std::sync::Arc;
use std::time::Duration;

use dice_proto::runs_server::Runs;
use dice_proto::{self as proto, *};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use tokio::sync::broadcast;
use tonic::{Request, Response, Status};

use super::filter::{Filter, Kind, STATUS};
use super::paging::{Page, Range};
use super::{Api, Reply};
use crate::auth::Caller;
use crate::records::{Batch, JobRecord, RunRecord, Stop, Stored, Trigger, new_id, now, oldest_first};
use crate::{Result, lifecycle};

/// A job runs once at a time, so a longer queue would only grow.
const MAX_ACTIVE_RUNS: usize = 20;
const MAX_OPTION_BYTES: usize = 64 << 10;

const FIELDS: &[(&str, Kind)] = &[
    ("status", STATUS),
    ("team", Kind::Text),
    ("job", Kind::Text),
    ("trigger", Kind::OneOf(&Trigger::WORDS)),
    ("schedule_time", Kind::Time),
];

fn field(run: &RunRecord, name: &str) -> String {
    match name {
        "status" => run.status.word(),
        "team" => run.team.clone().unwrap_or_default(),
        "job" => run.job.clone(),
        "trigger" => run.trigger.word().to_owned(),
        _ => oldest_first(run.scheduled_at),
    }
}

impl Api {
    /// The job in a run's name may be `-`.
    async fn run(&self, caller: &Caller, name: &str) -> Result<Stored<RunRecord>> {
        let (job, id) = match name.splitn(5, '/').collect_vec()[..] {
            ["jobs", job, "runs", id] if dice_job_spec::is_name(id) => (job, id),
            _ => return Err(Status::invalid_argument("expected a name like `jobs/JOB/runs/ID`")),
        };
        let run = self
            .db
            .get::<RunRecord>(id)
            .await?
            .filter(|run| caller.sees(run.team.as_deref()) && [&run.job, "-"].contains(&job));
        run.ok_or_else(|| Status::not_found(format!("there is no run {id}")))
    }

    async fn with_tables(&self, run: &RunRecord) -> Result<Run> {
        Ok(Run { tables: run.tables(&self.db).await?, ..run.to_api() })
    }

    /// Queues the run that `make` describes, unless it has been queued before.
    async fn queue(
        &self,
        caller: &Caller,
        job: &str,
        action: &str,
        make: impl Fn(&JobRecord) -> Result<RunRecord>,
    ) -> Reply<Run> {
        let step = || async {
            let (mut job, mut batch) = (self.job(caller, job).await?, Batch::default());
            let run = RunRecord { author: Some(caller.author()), ..make(&job)? };
            if let Some(earlier) = self.db.get::<RunRecord>(&run.id).await? {
                return match earlier.options == run.options {
                    true => Ok((batch, earlier.record)),
                    false => Err(Status::invalid_argument("this request id has been used with other options")),
                };
            }
            if job.active.len() >= MAX_ACTIVE_RUNS {
                return Err(Status::resource_exhausted(format!(
                    "the job already has {MAX_ACTIVE_RUNS} runs queued or running"
                )));
            }
            lifecycle::enqueue(&mut job, &run);
            batch.create(&run);
            batch.update(&job);
            let RunOptions { tables, full, allow_deletes, backfill, retry_rejects } = &run.options;
            let flags = [(*full, "--full"), (*allow_deletes, "--allow-deletes"), (*retry_rejects, "--retry-rejects")]
                .into_iter()
                .filter(|(is_set, _)| *is_set);
            let detail = flags
                .map(|(_, flag)| flag.to_owned())
                .chain(tables.iter().map(|table| format!("--table {table}")))
                .chain(backfill.iter().map(|range| format!("--backfill {range}")))
                .join(" ");
            caller.audit(&mut batch, action, &run.resource(), run.team.as_deref(), detail);
            Ok((batch, run))
        };
        let run = self.db.transact(step).await?;
        self.wake.notify_one();
        Ok(Response::new(run.to_api()))
    }

    /// The run now, and after each change until it has ended.
    async fn follow(&self, caller: Caller, name: String) -> Result<BoxStream<'static, Result<RunRecord>>> {
        let changes = self.db.changed_runs();
        let first = self.run(&caller, &name).await?;
        let follower = Follower { api: self.clone(), caller, changes, last: first.clone() };
        let later = stream::try_unfold(follower, Follower::next);
        Ok(stream::iter([Ok(first.record)]).chain(later).boxed())
    }
}

struct Follower {
    api: Api,
    caller: Caller,
    changes: broadcast::Receiver<Arc<str>>,
    last: Stored<RunRecord>,
}

impl Follower {
    async fn next(mut self) -> Result<Option<(RunRecord, Self)>> {
        while !self.last.status.has_ended() {
            let written_here = async { while self.changes.recv().await.is_ok_and(|id| *id != self.last.id) {} };
            let wait = tokio::time::timeout(self.api.db.poll_interval().max(Duration::from_millis(250)), written_here);
            if self.api.stopping.run_until_cancelled(wait).await.is_none() {
                return Err(Status::unavailable("the server is stopping"));
            }
            let run = self.api.run(&self.caller, &self.last.resource()).await?;
            if run.version != self.last.version {
                self.caller.reconfirm(&self.api.db).await?;
                self.last = run;
                return Ok(Some((self.last.record.clone(), self)));
            }
        }
        Ok(None)
    }
}

#[tonic::async_trait]
impl Runs for Api {
    async fn trigger_run(&self, request: Request<TriggerRunRequest>) -> Reply<Run> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        let options = request.options.unwrap_or_default();
        if request.request_id.len() > 128 || prost::Message::encoded_len(&options) > MAX_OPTION_BYTES {
            return Err(Status::invalid_argument(
                "request_id may have up to 128 bytes, and the tables' names up to 64 KiB",
            ));
        }
        let occasion = Some(request.request_id).filter(|id| !id.is_empty()).unwrap_or_else(new_id);
        let make = |job: &JobRecord| {
            Ok(RunRecord { options: options.clone(), ..RunRecord::new(job, Trigger::Manual, &occasion, now()) })
        };
        self.queue(&caller, &request.parent, "run.trigger", make).await
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<Run> {
        let (caller, request) = Caller::of(request, Role::Viewer)?;
        self.with_tables(&self.run(&caller, &request.name).await?.record).await.map(Response::new)
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        let (caller, request) = Caller::of(request, Role::Viewer)?;
        let filter = Filter::parse(&request.filter, FIELDS)?;
        let page = Page::new(request.page_size, &request.page_token, &(&request.parent, &request.filter))?;
        let of_teams = Range::of_teams(&caller, filter.exactly("team"));
        // The smallest index that is sure to have them. Nearly all runs succeed, and few are in any other status.
        let range = match filter.exactly("status") {
            _ if request.parent != "jobs/-" => Range::under("by_job", &self.job(&caller, &request.parent).await?.uid),
            Some(status) if status != "succeeded" || of_teams.is_none() => Range::under("by_status", status),
            _ => of_teams.unwrap_or(Range::all("by_time")),
        };
        let keep = |run: &RunRecord| caller.sees(run.team.as_deref()) && filter.admits(|name| field(run, name));
        let (runs, next_page_token) = page.read_within(&self.db, range, filter.window("schedule_time"), keep).await?;
        Ok(Response::new(ListRunsResponse { runs: runs.iter().map(RunRecord::to_api).collect(), next_page_token }))
    }

    type WatchRunStream = BoxStream<'static, Result<Run>>;

    async fn watch_run(&self, request: Request<WatchRunRequest>) -> Reply<Self::WatchRunStream> {
        let ((caller, request), api) = (Caller::of(request, Role::Viewer)?, self.clone());
        let runs = self.follow(caller, request.name).await?.and_then(move |run| {
            let api = api.clone();
            async move { if run.status.has_ended() { api.with_tables(&run).await } else { Ok(run.to_api()) } }
        });
        let mut last = None;
        let is_news = move |run: &Run| std::future::ready(last.replace(run.clone()).as_ref() != Some(run));
        Ok(Response::new(runs.try_filter(is_news).boxed()))
    }

    type ReadLogsStream = BoxStream<'static, Result<LogEntry>>;

    async fn read_logs(&self, request: Request<ReadLogsRequest>) -> Reply<Self::ReadLogsStream> {
        let ((caller, request), db) = (Caller::of(request, Role::Viewer)?, self.db.clone());
        let runs = self.follow(caller, request.name).await?.take(if request.follow { usize::MAX } else { 1 });
        let (mut parts, mut last_event) = (0, None);
        let news = runs.and_then(move |run| {
            let (db, numbers) = (db.clone(), std::mem::replace(&mut parts, run.parts)..run.parts);
            let seen = run.events.iter().rposition(|event| Some(event) == last_event.as_ref());
            last_event = run.events.last().cloned();
            async move {
                let reported = run.read_parts(&db, numbers).await?.into_iter().flat_map(|part| part.logs);
                let events = run.events.into_iter().skip(seen.map_or(0, |seen| seen + 1));
                Ok(stream::iter(events.chain(reported).sorted_by_key(|entry| entry.time).map(Ok)))
            }
        });
        Ok(Response::new(news.try_flatten().boxed()))
    }

    async fn cancel_run(&self, request: Request<CancelRunRequest>) -> Reply<Run> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        let step = || async {
            let (mut run, mut batch) = (self.run(&caller, &request.name).await?, Batch::default());
            let is_stopping =
                run.attempt.as_ref().is_some_and(|attempt| matches!(attempt.stop, Some((Stop::Cancel, _))));
            match run.status {
                proto::Status::Cancelled => {}
                _ if is_stopping => {}
                status if status.has_ended() => {
                    return Err(Status::failed_precondition(format!(
                        "the run has ended already, as {}",
                        status.word()
                    )));
                }
                _ => {
                    self.cancel(&mut batch, &mut run, &format!("cancelled by {}", caller.author())).await?;
                    caller.audit(&mut batch, "run.cancel", &run.resource(), run.team.as_deref(), String::new());
                }
            }
            Ok((batch, run.to_api()))
        };
        self.db.transact(step).await.inspect(|_| self.wake.notify_one()).map(Response::new)
    }

    async fn approve_run(&self, request: Request<ApproveRunRequest>) -> Reply<Run> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        let held = self.run(&caller, &request.name).await?;
        let tables = if held.status.has_ended() { held.tables(&self.db).await? } else { Vec::new() };
        let approvals =
            tables.iter().flat_map(TableRun::problems).filter_map(|(_, problem)| problem.hold.clone()).collect_vec();
        if approvals.is_empty() {
            let cause = held.cause.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
            return Err(Status::failed_precondition(format!(
                "the run holds no deletes: its status is {}{cause}",
                held.status.word()
            )));
        }
        let make = |job: &JobRecord| match job.uid == held.job_uid && job.demands.revision == held.demands.revision {
            true => Ok(RunRecord {
                options: RunOptions { allow_deletes: false, ..held.options.clone() },
                approvals: approvals.clone(),
                ..RunRecord::new(job, Trigger::Approval, &held.id, now())
            }),
            false => Err(Status::failed_precondition(
                "the job has changed since that run; trigger it, and approve the new run",
            )),
        };
        self.queue(&caller, &format!("jobs/{}", held.job), "run.approve", make).await
    }
}
