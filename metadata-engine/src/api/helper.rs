//! The build helper. The engine checks what a question would reach, and a data engine process answers it.

use std::process::Stdio;
use std::time::Duration;

use dice_proto::build_helper_server::BuildHelper;
use dice_proto::inquiry::Question;
use dice_proto::*;
use prost::Message;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tonic::{Request, Response, Status};

use super::paging::Page;
use super::{Api, Reply, required};
use crate::auth::Caller;
use crate::lifecycle::moment;
use crate::records::now;
use crate::{Result, policy};

pub const MAX_INQUIRIES: usize = 4;
const PATIENCE: Duration = Duration::from_secs(120);

/// The JSON of a part of a job. The message of an error has no text of it, which may be a password.
fn part(text: &str, what: &str) -> Result<Value> {
    policy::refuse_large(text)?;
    serde_json::from_str(text).map_err(|error| Status::invalid_argument(format!("{what} is not valid JSON: {error}")))
}

impl Api {
    async fn ask(&self, work: Work, question: Question) -> Result<Finding> {
        let busy =
            || Status::resource_exhausted(format!("the helper is busy with {MAX_INQUIRIES} other calls; try again"));
        let _turn =
            tokio::time::timeout(Duration::from_secs(10), self.inquiries.acquire()).await.map_err(|_| busy())?;
        let inquiry = Inquiry { work: Some(work), question: Some(question) }.encode_to_vec();
        let exchange = async {
            let mut command = self.settings.data_engine.command("inquire");
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
            child.stdin.take().expect("it is piped").write_all(&inquiry).await?;
            child.wait_with_output().await
        };
        let output = tokio::time::timeout(PATIENCE, exchange).await;
        let output =
            output.map_err(|_| Status::deadline_exceeded(format!("no answer within {} s", PATIENCE.as_secs())))?;
        let output = output.map_err(|error| Status::internal(format!("cannot run the data engine: {error}")))?;
        let finding = Finding::decode(&output.stdout[..]).ok().filter(|_| output.status.success());
        finding.ok_or_else(|| Status::internal(format!("the data engine ended without an answer ({})", output.status)))
    }

    async fn answer<T: Message + Default>(&self, work: Work, question: Question) -> Result<T> {
        let Finding { error, response } = self.ask(work, question).await?;
        match error {
            Some(error) if error.kind == "transient" => Err(Status::unavailable(error.to_string())),
            Some(error) => Err(Status::failed_precondition(error.to_string())),
            None => T::decode(&response[..]).map_err(|error| Status::internal(error.to_string())),
        }
    }

    /// The work for a job that is not to be run, with one connection to each place.
    async fn trial(
        &self,
        caller: &Caller,
        mut job: dice_job_spec::Job,
        folder: Option<String>,
        confined: bool,
    ) -> Result<Work> {
        if !caller.sees(job.team.as_deref()) {
            return Err(Status::permission_denied("`team` must be one of the token's teams"));
        }
        job.limit_connections(std::iter::repeat(1));
        let (work, connections) = self.work(&job, folder, confined).await?;
        match connections.values().find_map(|connection| Some((&connection.name, connection.blackout_until(now())?))) {
            Some((name, end)) => {
                Err(Status::failed_precondition(format!("connection {name} is in a blackout until {}", moment(end))))
            }
            None => Ok(work),
        }
    }

    async fn stored_trial(&self, caller: &Caller, name: &str) -> Result<Work> {
        let job = self.job(caller, name).await?;
        let revision = self.revision(&job.uid, job.demands.revision).await?;
        self.trial(caller, policy::parse_job(&revision.config)?, revision.folder, revision.confined).await
    }

    /// The same for a source alone. Its job has no targets.
    async fn source_trial(&self, caller: &Caller, source: Option<&Source>) -> Result<Work> {
        let source = required(source, "source")?;
        let first_team = caller.teams().and_then(<[_]>::first).map(String::as_str);
        let team = Some(source.team.as_str()).filter(|team| !team.is_empty()).or(first_team);
        let config = json!({ "name": "job", "team": team, "source": part(&source.config, "source.config")?, "targets": [{ "type": "files", "url": "/" }] });
        let mut job = policy::parse_job(&config.to_string())?;
        job.targets.clear();
        let folder = policy::accept_folder(caller, &job.reach(), None)?;
        self.trial(caller, job, folder, !caller.is_unconfined()).await
    }
}

#[tonic::async_trait]
impl BuildHelper for Api {
    async fn test_connection(&self, request: Request<TestConnectionRequest>) -> Reply<TestConnectionResponse> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        let connection = self.connection(&caller, &request.name).await?;
        let work = Work { connections: vec![self.work_connection(&connection)], ..Default::default() };
        self.answer(work, Question::Test(request)).await.map(Response::new)
    }

    async fn discover_tables(&self, request: Request<DiscoverTablesRequest>) -> Reply<DiscoverTablesResponse> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        let page = Page::new(request.page_size, &request.page_token, &request.source)?;
        let work = self.source_trial(&caller, request.source.as_ref()).await?;
        // The data engine's token is just the name of the last table.
        let question =
            DiscoverTablesRequest { source: None, page_size: page.size as i32, page_token: page.after.clone() };
        let response: DiscoverTablesResponse = self.answer(work, Question::Discover(question)).await?;
        Ok(Response::new(DiscoverTablesResponse { next_page_token: page.wrap(&response.next_page_token), ..response }))
    }

    async fn preview_rows(&self, request: Request<PreviewRowsRequest>) -> Reply<PreviewRowsResponse> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        let work = self.source_trial(&caller, request.source.as_ref()).await?;
        self.answer(work, Question::Preview(request)).await.map(Response::new)
    }

    async fn propose_job(&self, request: Request<ProposeJobRequest>) -> Reply<ProposeJobResponse> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        required(request.targets.first(), "targets")?;
        request.targets.iter().try_for_each(|target| part(target, "a target").map(drop))?;
        let work = self.source_trial(&caller, request.source.as_ref()).await?;
        let response: ProposeJobResponse = self.answer(work, Question::Propose(request)).await?;
        // What is proposed can be stored.
        self.work(&policy::parse_job(&response.config)?, None, !caller.is_unconfined()).await?;
        Ok(Response::new(response))
    }

    async fn list_rejects(&self, request: Request<ListRejectsRequest>) -> Reply<ListRejectsResponse> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        let page = Page::new(request.page_size, &request.page_token, &(&request.parent, &request.tables))?;
        let options = Some(RunOptions { tables: request.tables, ..Default::default() });
        let work = Work { options, ..self.stored_trial(&caller, &request.parent).await? };
        let question =
            ListRejectsRequest { page_size: page.size as i32, page_token: page.after.clone(), ..Default::default() };
        let response: ListRejectsResponse = self.answer(work, Question::Rejects(question)).await?;
        Ok(Response::new(ListRejectsResponse { next_page_token: page.wrap(&response.next_page_token), ..response }))
    }

    async fn plan_job(&self, request: Request<PlanJobRequest>) -> Reply<Plan> {
        let (caller, request) = Caller::of(request, Role::Editor)?;
        let given = required(request.job, "job")?;
        let work = if let Some(config) = &given.config {
            let job = policy::parse_job(config)?;
            let folder = policy::accept_folder(&caller, &job.reach(), given.folder.as_ref())?;
            self.trial(&caller, job, folder, !caller.is_unconfined()).await?
        } else {
            self.stored_trial(&caller, &given.name).await?
        };
        self.answer(Work { options: request.options, ..work }, Question::Plan(Default::default()))
            .await
            .map(Response::new)
    }
}
