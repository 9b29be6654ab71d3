use dice_proto::jobs_server::Jobs;
use dice_proto::*;
use itertools::Itertools;
use tonic::{Code, Request, Response, Status};

use super::apply::{Changes, Mode, Wanted, pretty};
use super::filter::{Filter, Kind, STATUS};
use super::paging::{Page, Range};
use super::{Api, Reply, check_etag, id_in, required};
use crate::Result;
use crate::auth::Caller;
use crate::records::{Batch, JobRecord, Revision, now};

/// Jobs are written with each of their runs, so a commit of many would often have to start again.
const JOBS_PER_COMMIT: usize = 25;
const MAX_PAGE_BYTES: usize = 3 << 20;

const FIELDS: &[(&str, Kind)] = &[
    ("name", Kind::Text),
    ("team", Kind::Text),
    ("source_type", Kind::Text),
    ("paused", Kind::OneOf(&["true", "false"])),
    ("last_status", STATUS),
    ("labels.*", Kind::Text),
];

fn field(job: &JobRecord, name: &str) -> String {
    match name {
        "name" => job.name.clone(),
        "team" => job.team.clone().unwrap_or_default(),
        "source_type" => job.source_type.clone(),
        "paused" => job.paused.to_string(),
        "last_status" => job.last_run.as_ref().map(|run| run.status.word()).unwrap_or_default(),
        _ => name.strip_prefix("labels.").and_then(|key| job.labels.get(key)).cloned().unwrap_or_default(),
    }
}

fn with_config(job: &JobRecord, config: &str) -> Job {
    let folder = job.folder.clone().map(|path| Folder { path, identity: String::new() });
    Job { config: Some(pretty(config)), folder, ..job.to_api() }
}

impl Api {
    async fn save(
        &self,
        caller: &Caller,
        given: &Job,
        mode: Mode,
        restores: Option<(u32, bool)>,
        validate_only: bool,
    ) -> Reply<Job> {
        let mut wanted = Wanted::new(caller, given, mode)?;
        wanted.restores = restores;
        let step = || async {
            let mut changes = Changes::begin(self, caller, &[&wanted]).await?;
            changes.apply(&wanted, false).await?;
            let job = with_config(changes.job(wanted.name()).expect("it was just applied"), &wanted.config);
            Ok((if validate_only { Batch::default() } else { changes.finish() }, job))
        };
        self.db.transact(step).await.map(Response::new)
    }

    async fn is_damaged(&self, name: &str) -> bool {
        let Ok(id) = id_in(name, "jobs") else { return false };
        self.db.get::<JobRecord>(id).await.is_err_and(|error| error.code() == Code::DataLoss)
    }

    async fn set_paused(&self, caller: &Caller, name: &str, etag: &str, paused: bool) -> Result<JobRecord> {
        let step = || async {
            let (mut job, mut batch) = (self.job(caller, name).await?, Batch::default());
            check_etag(etag, &job.etag())?;
            if job.paused != paused {
                (job.paused, job.updated_at) = (paused, now());
                job.restart_schedule();
                batch.update(&job);
                caller.audit(
                    &mut batch,
                    if paused { "job.pause" } else { "job.resume" },
                    name,
                    job.team.as_deref(),
                    String::new(),
                );
            }
            Ok((batch, job.record))
        };
        self.db.transact(step).await
    }
}

fn refused(given: &Job, refusal: Status) -> Result<Applied> {
    if matches!(refusal.code(), Code::Unavailable | Code::DataLoss) {
        return Err(refusal);
    }
    let (problem, code) = (Some(refusal.message().chars().take(4000).collect()), Some(refusal.code().into()));
    Ok(Applied { name: given.name.clone(), outcome: "refused".to_owned(), problem, code, ..Default::default() })
}

#[tonic::async_trait]
impl Jobs for Api {
    async fn create_job(&self, request: Request<CreateJobRequest>) -> Reply<Job> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        self.save(&caller, &required(request.job, "job")?, Mode::Create, None, request.validate_only).await
    }

    async fn get_job(&self, request: Request<GetJobRequest>) -> Reply<Job> {
        let (caller, request) = Caller::of(request, Role::Viewer)?;
        let job = self.job(&caller, &request.name).await?;
        Ok(Response::new(with_config(&job, &self.revision(&job.uid, job.demands.revision).await?.config)))
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Reply<ListJobsResponse> {
        let (caller, request) = Caller::of(request, Role::Viewer)?;
        let (filter, page) = (
            Filter::parse(&request.filter, FIELDS)?,
            Page::new(request.page_size, &request.page_token, &request.filter)?,
        );
        let range = Range::of_teams(&caller, filter.exactly("team")).unwrap_or(Range::all("by_name"));
        let (jobs, next_page_token) = page.read(&self.db, range, |job| filter.admits(|name| field(job, name))).await?;
        Ok(Response::new(ListJobsResponse { jobs: jobs.iter().map(JobRecord::to_api).collect(), next_page_token }))
    }

    async fn update_job(&self, request: Request<UpdateJobRequest>) -> Reply<Job> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        let mode = if request.allow_missing { Mode::Either } else { Mode::Update };
        self.save(&caller, &required(request.job, "job")?, mode, None, request.validate_only).await
    }

    async fn apply_jobs(&self, request: Request<ApplyJobsRequest>) -> Reply<ApplyJobsResponse> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        if request.jobs.len() > MAX_BATCH_JOBS {
            return Err(Status::invalid_argument(format!("a request may have up to {MAX_BATCH_JOBS} jobs")));
        }
        let parsed = request.jobs.iter().map(|given| Wanted::new(&caller, given, Mode::Either)).collect_vec();
        let valid = parsed.iter().flatten().collect_vec();
        if let Some(name) = valid.iter().map(|wanted| wanted.name()).duplicates().next() {
            return Err(Status::invalid_argument(format!("two jobs are called {name}")));
        }

        let mut trial = Changes::begin(self, &caller, &valid).await?;
        trial.assumed = if request.validate_only { &request.assume_existing } else { &[] };
        let mut results = Vec::new();
        for (given, wanted) in request.jobs.iter().zip(&parsed) {
            let applied = match wanted {
                Ok(wanted) => trial.apply(wanted, true).await,
                Err(refusal) => Err(refusal.clone()),
            };
            results.push(applied.or_else(|refusal| refused(given, refusal))?);
        }
        let is_refused = results.iter().any(|result| result.problem.is_some());
        let mut changing = results
            .iter_mut()
            .zip(&parsed)
            .filter(|(result, _)| ["created", "updated"].contains(&result.outcome.as_str()))
            .collect_vec();
        if is_refused {
            changing.iter_mut().for_each(|(result, _)| result.outcome = "skipped".to_owned());
        }
        for group in changing.chunks_mut(JOBS_PER_COMMIT).filter(|_| !is_refused && !request.validate_only) {
            let wanted = group.iter().flat_map(|(_, wanted)| *wanted).collect_vec();
            let step = || async {
                let (mut changes, mut done) = (Changes::begin(self, &caller, &wanted).await?, Vec::new());
                for wanted in &wanted {
                    done.push(changes.apply(wanted, false).await?);
                }
                Ok((changes.finish(), done))
            };
            for ((result, _), done) in group.iter_mut().zip(self.db.transact(step).await?) {
                **result = Applied { diff: result.diff.take(), ..done };
            }
        }
        Ok(Response::new(ApplyJobsResponse { results }))
    }

    async fn delete_job(&self, request: Request<DeleteJobRequest>) -> Reply<()> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        let step = || async {
            let mut changes = Changes::begin(self, &caller, &[]).await?;
            let job = changes.remove(id_in(&request.name, "jobs")?, &request.etag).await?;
            Ok((changes.finish(), job))
        };
        let job = match self.db.transact(step).await {
            // The way to be rid of a record that cannot be read.
            Err(_) if caller.is_unconfined() && self.is_damaged(&request.name).await => {
                let mut batch = Batch::default();
                batch.delete::<JobRecord>(id_in(&request.name, "jobs")?.to_owned(), None);
                caller.audit(&mut batch, "job.delete", &request.name, None, "its record was damaged".to_owned());
                return self.db.commit(batch).await.map(|_| Response::new(()));
            }
            deleted => deleted?,
        };
        for run in &job.active {
            self.cancel_if(&run.id, "its job was deleted", |_| true).await?;
        }
        for numbers in (1..=job.demands.revision).collect_vec().chunks(400) {
            let mut batch = Batch::default();
            numbers.iter().for_each(|number| batch.delete::<Revision>(Revision::id_of(&job.uid, *number), None));
            self.db.commit(batch).await?;
        }
        Ok(Response::new(()))
    }

    async fn pause_job(&self, request: Request<PauseJobRequest>) -> Reply<Job> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        let job = self.set_paused(&caller, &request.name, &request.etag, true).await?;
        for run in job.active.iter().filter(|run| run.is_scheduled) {
            self.cancel_if(&run.id, "its job was paused", |run| run.attempt.is_none()).await?;
        }
        Ok(Response::new(self.job(&caller, &request.name).await?.to_api()))
    }

    async fn resume_job(&self, request: Request<ResumeJobRequest>) -> Reply<Job> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        Ok(Response::new(self.set_paused(&caller, &request.name, &request.etag, false).await?.to_api()))
    }

    async fn list_job_revisions(&self, request: Request<ListJobRevisionsRequest>) -> Reply<ListJobRevisionsResponse> {
        let (caller, request) = Caller::of(request, Role::Viewer)?;
        let (job, page) = (
            self.job(&caller, &request.parent).await?,
            Page::new(request.page_size, &request.page_token, &request.parent)?,
        );
        let below = page.after.parse().unwrap_or(u32::MAX).min(job.demands.revision + 1);
        let ids = (1..below).rev().take(page.size.min(100)).map(|number| Revision::id_of(&job.uid, number));
        let (mut revisions, mut bytes) = (Vec::new(), 0);
        for found in self.db.get_all::<Revision>(ids).await?.into_iter().rev() {
            let Revision { number, config, author, created_at, restores, .. } = found.record;
            let (name, config) = (format!("{}/revisions/{number}", job.resource()), pretty(&config));
            bytes += config.len();
            if bytes > MAX_PAGE_BYTES && !revisions.is_empty() {
                break;
            }
            revisions.push(JobRevision {
                name,
                revision: number,
                config,
                author,
                create_time: Some(created_at.into()),
                restores,
            });
        }
        let last = revisions.last().map(|last| last.revision).filter(|last| *last > 1);
        let next_page_token = last.map(|last| page.token(&last.to_string())).unwrap_or_default();
        Ok(Response::new(ListJobRevisionsResponse { revisions, next_page_token }))
    }

    async fn rollback_job(&self, request: Request<RollbackJobRequest>) -> Reply<Job> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        let job = self.job(&caller, &request.name).await?;
        check_etag(&request.etag, &job.etag())?;
        let number = if request.revision == 0 { job.demands.revision - 1 } else { request.revision };
        if number == 0 {
            return Err(Status::failed_precondition("the job has no earlier revision"));
        }
        let earlier = self.revision(&job.uid, number).await?;
        let folder = earlier.folder.map(|path| Folder { path, identity: String::new() });
        let given =
            Job { name: request.name, config: Some(earlier.config), folder, etag: job.etag(), ..Default::default() };
        self.save(&caller, &given, Mode::Update, Some((number, earlier.confined)), false).await
    }
}
