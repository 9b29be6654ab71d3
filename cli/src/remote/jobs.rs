use std::path::PathBuf;

use clap::{Subcommand, ValueHint};
use dice_core::Result;
use dice_proto::*;

use super::runs::RunCommand;
use super::{Client, listed, moment, reply, short};
use crate::Exit;
use crate::args::{Scope, VariableFlags};
use crate::data_engine::converted;
use crate::output::{self, grid};

#[derive(Subcommand)]
pub enum JobCommand {
    /// Create or update jobs from files. If any is refused, none is stored
    Apply {
        /// Job files, or folders that are searched for *.json
        #[arg(value_name = "FILE_OR_FOLDER", required = true, value_hint = ValueHint::AnyPath)]
        paths: Vec<PathBuf>,
        /// Show what would change, and change nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        variables: VariableFlags,
    },
    /// List jobs
    List {
        /// Such as 'team = sales AND last_status = failed'
        #[arg(long, default_value = "", hide_default_value = true)]
        filter: String,
    },
    /// Show a job's state and config
    Show { name: String },
    /// List a job's revisions, newest first
    History { name: String },
    /// Make an earlier revision's config the current one
    Rollback {
        name: String,
        /// [default: the one before the current one]
        revision: Option<u32>,
    },
    /// Stop a job's schedule
    Pause { name: String },
    /// Start a job's schedule again, from now
    Resume { name: String },
    /// Delete a job and cancel its runs. Its layer and its targets stay
    Delete { name: String },
    /// Show what a run of a stored job would do
    Plan {
        name: String,
        #[command(flatten)]
        scope: Scope,
    },
    #[command(flatten)]
    Run(RunCommand),
}

pub fn resource(job: &str) -> String {
    format!("jobs/{job}")
}

fn state(job: &Job) -> &'static str {
    match (job.paused, job.active_runs.is_empty()) {
        (true, _) => "paused",
        (false, true) => "idle",
        (false, false) => "active",
    }
}

fn last_run(job: &Job) -> String {
    job.last_run
        .as_ref()
        .map_or("-".to_owned(), |_| format!("{} {}", job.last_status().word(), moment(job.last_end_time)))
}

fn or_dash(text: &str) -> String {
    if text.is_empty() { "-" } else { text }.to_owned()
}

impl JobCommand {
    pub async fn execute(&self, client: &Client) -> Result<Exit> {
        let (mut jobs, etag) = (client.jobs(), String::new());
        match self {
            Self::Apply { paths, dry_run, variables } => {
                return client.apply(paths, *dry_run, &variables.values()).await;
            }
            Self::Run(command) => return command.execute(client).await,
            Self::List { filter } => {
                let page = async |page_size, page_token| {
                    let page = reply(client.jobs().list_jobs(ListJobsRequest {
                        page_size,
                        page_token,
                        filter: filter.clone(),
                    }))
                    .await?;
                    Ok((page.jobs, page.next_page_token))
                };
                client.show(&listed(usize::MAX, page).await?, |jobs| {
                    let row = |job: &Job| {
                        let (name, team, schedule) =
                            (short(&job.name).to_owned(), or_dash(&job.team), or_dash(job.schedule()));
                        vec![
                            name,
                            team,
                            job.source_type.clone(),
                            schedule,
                            state(job).to_owned(),
                            last_run(job),
                            moment(job.next_run_time),
                        ]
                    };
                    grid(&["NAME", "TEAM", "SOURCE", "SCHEDULE", "STATE", "LAST RUN", "NEXT RUN"], jobs.iter().map(row))
                });
            }
            Self::Show { name } => {
                client.show(&reply(jobs.get_job(GetJobRequest { name: resource(name) })).await?, |job| {
                    let folder = job
                        .folder
                        .as_ref()
                        .map(|folder| format!("paths     start at {}\n", folder.path))
                        .unwrap_or_default();
                    format!(
                        "{name}, revision {}: {}\nlast run  {}\nnext run  {}\n{folder}{}\n",
                        job.revision,
                        state(job),
                        last_run(job),
                        moment(job.next_run_time),
                        job.config()
                    )
                })
            }
            Self::History { name } => {
                let page = async |page_size, page_token| {
                    let request = ListJobRevisionsRequest { parent: resource(name), page_size, page_token };
                    let page = reply(client.jobs().list_job_revisions(request)).await?;
                    Ok((page.revisions, page.next_page_token))
                };
                client.show(&listed(usize::MAX, page).await?, |revisions| {
                    let row = |revision: &JobRevision| {
                        let note =
                            revision.restores.map(|earlier| format!("rolled back to {earlier}")).unwrap_or_default();
                        vec![revision.revision.to_string(), moment(revision.create_time), revision.author.clone(), note]
                    };
                    grid(&["REVISION", "CREATED", "AUTHOR", "NOTE"], revisions.iter().map(row))
                });
            }
            Self::Rollback { name, revision } => {
                let request = RollbackJobRequest { name: resource(name), revision: revision.unwrap_or_default(), etag };
                client.show(&reply(jobs.rollback_job(request)).await?, |job| {
                    format!("{name} is at revision {}\n", job.revision)
                });
            }
            Self::Pause { name } => {
                client.show(&reply(jobs.pause_job(PauseJobRequest { name: resource(name), etag })).await?, |_| {
                    format!("{name} is paused\n")
                });
            }
            Self::Resume { name } => {
                let job = reply(jobs.resume_job(ResumeJobRequest { name: resource(name), etag })).await?;
                client.show(&job, |job| format!("{name} is resumed; next run: {}\n", moment(job.next_run_time)));
            }
            Self::Delete { name } => {
                reply(jobs.delete_job(DeleteJobRequest { name: resource(name), etag })).await?;
                client.show(&serde_json::json!({ "name": name, "deleted": true }), |_| format!("{name} is deleted\n"));
            }
            Self::Plan { name, scope } => {
                let request = PlanJobRequest {
                    job: Some(Job { name: resource(name), ..Default::default() }),
                    options: Some(scope.into()),
                };
                let plan = reply(client.helper().plan_job(request)).await?;
                client.show(&plan, output::plan);
                return converted::<dice_pipeline::Status>(&plan.status()).map(Exit::from);
            }
        }
        Ok(Exit::Done)
    }
}
