//! Jobs. BigQuery runs an id at most once, which is what makes it safe to submit one again.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use dice_core::Billing;
use dice_google::{Backoff, Failure};
use dice_job_spec::Priority;
use serde::Serialize;
use serde_json::{Value, json};

use super::{BigQuery, Job, without_nulls};

/// Serialises as the API's reference to a job.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct JobId {
    #[serde(rename = "projectId")]
    pub project: String,
    pub location: String,
    #[serde(rename = "jobId")]
    pub id: String,
}

#[derive(Clone)]
pub struct JobRequest {
    pub configuration: Value,
    /// The file of a load job that has no URIs.
    pub upload: Option<Arc<File>>,
}

impl From<Value> for JobRequest {
    fn from(configuration: Value) -> Self {
        Self { configuration, upload: None }
    }
}

impl BigQuery {
    pub(crate) fn query(&self, sql: &str) -> Value {
        json!({ "query": {
            "query": sql,
            "useLegacySql": false,
            "priority": if self.options.priority == Some(Priority::Batch) { "BATCH" } else { "INTERACTIVE" },
            "maximumBytesBilled": self.options.max_bytes_billed.map(|bytes| bytes.to_string()),
        } })
    }

    pub(crate) fn job_id(&self, location: &str, unique: &str) -> JobId {
        JobId { project: self.billing_project.clone(), location: location.to_owned(), id: format!("dice_{unique}") }
    }

    /// Has a query checked and described. That runs nothing and costs nothing.
    pub(crate) async fn dry_run(&self, mut configuration: Value) -> Result<Job, Failure> {
        configuration["dryRun"] = json!(true);
        let reference = json!({ "projectId": self.billing_project, "location": self.options.location });
        let job = json!({ "jobReference": reference, "configuration": configuration });
        self.post(&["projects", &self.billing_project, "jobs"], &job).await
    }

    /// Runs a job whose effect nobody sees, such as filling a temporary table. It gets a new id only after
    /// BigQuery has confirmed that the last one failed.
    pub(crate) async fn run(&self, location: &str, request: &JobRequest, bill: &mut Billing) -> Result<Job, Failure> {
        self.run_with(location, |_| request.clone(), bill).await
    }

    /// Like [`Self::run`], for a request that depends on the job's id.
    pub(crate) async fn run_with(
        &self,
        location: &str,
        request: impl Fn(&str) -> JobRequest,
        bill: &mut Billing,
    ) -> Result<Job, Failure> {
        let mut backoff = Backoff::default();
        loop {
            let id = self.job_id(location, &uuid::Uuid::new_v4().simple().to_string());
            let job = self.run_as(&id, &request(&id.id), bill).await?;
            match Self::failure(&job) {
                Some(failure) => backoff.after(failure).await?,
                None => return Ok(job),
            }
        }
    }

    /// Submits a job, unless its id is taken, and waits until the job with that id has ended, well or badly.
    pub(crate) async fn run_as(&self, id: &JobId, request: &JobRequest, bill: &mut Billing) -> Result<Job, Failure> {
        let mut body = json!({ "jobReference": id, "configuration": request.configuration });
        body["configuration"]["labels"] = json!(self.options.labels);
        let (body, mut backoff) = (without_nulls(body), Backoff::default());
        let job = loop {
            let submitted = match &request.upload {
                Some(file) => self.upload(&id.project, &body, file).await,
                None => self.post(&["projects", &id.project, "jobs"], &body).await,
            };
            let failure = match submitted {
                Ok(job) => break job,
                Err(failure) => failure,
            };
            // An upload whose session is gone starts again.
            let is_lost_upload = request.upload.is_some() && matches!(failure.status, Some(404 | 410));
            if failure.status != Some(409) && !is_lost_upload {
                return Err(failure);
            }
            match self.job(id).await? {
                Some(job) => break job,
                None if backoff.pause().await => {}
                None => return Err(failure),
            }
        };
        let job = self.wait(id, job).await?;
        let billed = job.statistics.as_ref().and_then(|statistics| statistics.query.as_ref()?.total_bytes_billed);
        bill.bytes_billed += billed.unwrap_or(0) as u64;
        bill.job_ids.push(id.id.clone());
        Ok(job)
    }

    pub(crate) async fn job(&self, id: &JobId) -> Result<Option<Job>, Failure> {
        self.get(&["projects", &id.project, "jobs", &id.id], &[("location", &id.location)]).await
    }

    pub(crate) async fn wait(&self, id: &JobId, mut job: Job) -> Result<Job, Failure> {
        let (mut pause, mut missing) = (Duration::from_millis(250), Backoff::default());
        while job.status.as_ref().is_none_or(|status| status.state != "DONE") {
            tokio::time::sleep(pause).await;
            pause = pause.mul_f64(1.3).min(Duration::from_secs(10));
            match self.job(id).await? {
                Some(now) => job = now,
                None if missing.pause().await => {}
                None => {
                    let message = format!("job {} is not known in {}", id.id, id.location);
                    return Err(Failure { status: None, reason: "notFound".to_owned(), message });
                }
            }
        }
        Ok(job)
    }

    pub(crate) fn applied_row_policies(job: &Job) -> bool {
        let security = job.statistics.as_ref().and_then(|statistics| statistics.row_level_security_statistics.as_ref());
        security.is_some_and(|security| security.row_level_security_applied)
    }

    /// Why a job that has ended had no effect. Its `errors` alone do not mean that.
    pub(crate) fn failure(job: &Job) -> Option<Failure> {
        let error = job.status.as_ref()?.error_result.as_ref()?;
        let id = job.job_reference.as_ref().map_or("", |reference| &reference.job_id);
        Some(Failure { status: None, reason: error.reason.clone(), message: format!("job {id}: {}", error.message) })
    }
}
