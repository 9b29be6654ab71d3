use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use clap::{Args, Subcommand};
use dice_core::{Error, ErrorKind, Result};
use dice_pipeline::RunReport;
use dice_proto::*;
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::jobs::resource;
use super::{Client, error, listed, moment, reply, view};
use crate::Exit;
use crate::args::{EXIT_STATUS, Scope};
use crate::data_engine::converted;
use crate::output::{self, grid};
use crate::progress::Progress;

/// How long a wait for a run outlasts a server that is down.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Subcommand)]
pub enum RunCommand {
    /// Queue a run
    #[command(after_help = EXIT_STATUS)]
    Trigger {
        name: String,
        /// Wait for the run, and end with its output and exit status
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        scope: Scope,
        /// Triggering again with the same id gives the same run
        #[arg(long, value_name = "ID")]
        request_id: Option<String>,
    },
    /// List runs, newest first, or show one with its tables
    Runs {
        /// A job [default: all]
        name: Option<String>,
        /// One run's id
        run: Option<String>,
        /// Such as 'status = failed AND team = sales'
        #[arg(long, default_value = "", hide_default_value = true)]
        filter: String,
        /// The most runs to list [default: 20, and with --json 1000]
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Print a run's log [default: the latest run's]
    Logs {
        #[command(flatten)]
        which: WhichRun,
        /// Go on until the run has ended
        #[arg(short, long)]
        follow: bool,
    },
    /// Cancel a run [default: all that are queued or running]
    Cancel {
        #[command(flatten)]
        which: WhichRun,
    },
    /// Allow the deletes for which a run was held, in a new run [default: the last run that ended]
    Approve {
        #[command(flatten)]
        which: WhichRun,
        /// Wait for the new run, and end with its output and exit status
        #[arg(long)]
        wait: bool,
    },
}

#[derive(Args)]
pub struct WhichRun {
    /// A job's name, or a run's id
    name: String,
    /// A run's id
    run: Option<String>,
}

impl WhichRun {
    /// The names of the runs meant. `choose` picks them where only a job is given.
    async fn find(&self, client: &Client, what: &str, choose: impl Fn(Job) -> Vec<String>) -> Result<Vec<String>> {
        let name = &self.name;
        if let Some(run) = &self.run {
            return Ok(vec![format!("jobs/{name}/runs/{run}")]);
        }
        let runs = match client.jobs().get_job(GetJobRequest { name: resource(name) }).await {
            Ok(job) => choose(job.into_inner()),
            Err(missing) if missing.code() == tonic::Code::NotFound => {
                let run = reply(client.runs().get_run(GetRunRequest { name: format!("jobs/-/runs/{name}") })).await;
                vec![run.map_err(|_| error(missing))?.name]
            }
            Err(refusal) => return Err(error(refusal)),
        };
        if runs.is_empty() { Err(Error::config(format!("{name} has no run {what}"))) } else { Ok(runs) }
    }
}

fn seconds(run: &Run) -> Option<f64> {
    let end = run.end_time.map_or_else(Utc::now, DateTime::from);
    Some((end - DateTime::<Utc>::from(run.start_time?)).as_seconds_f64())
}

fn row(run: &Run) -> Vec<String> {
    let (totals, took) =
        (run.totals.unwrap_or_default(), seconds(run).map_or("-".to_owned(), |seconds| format!("{seconds:.1} s")));
    let read = totals.rows_read + run.progress.iter().map(|table| table.rows_read).sum::<u64>();
    let changed = format!("+{} ~{} -{}", totals.inserted, totals.updated, totals.deleted);
    let note = run.waiting.as_ref().or(run.cause.as_ref()).and_then(|note| note.lines().next()).unwrap_or_default();
    let (id, job, status) = (run.id.clone(), run.job.clone(), run.status().word());
    vec![
        id,
        job,
        status,
        run.trigger.clone(),
        moment(run.schedule_time),
        took,
        HumanCount(read).to_string(),
        changed,
        note.to_owned(),
    ]
}

fn table(runs: &[Run]) -> String {
    grid(&["ID", "JOB", "STATUS", "TRIGGER", "SCHEDULED", ">TOOK", ">READ", "CHANGED", "NOTE"], runs.iter().map(row))
}

impl RunCommand {
    pub async fn execute(&self, client: &Client) -> Result<Exit> {
        let mut runs = client.runs();
        match self {
            Self::Trigger { name, wait, scope, request_id } => {
                return client.trigger(name, scope.into(), request_id.clone(), *wait).await;
            }
            Self::Approve { which, wait } => {
                let name =
                    which.find(client, "that has ended", |job| job.last_run.into_iter().collect()).await?.remove(0);
                return client.queued(reply(runs.approve_run(ApproveRunRequest { name })).await?, *wait).await;
            }
            Self::Runs { name: Some(name), run: Some(run), .. } => {
                let run = reply(runs.get_run(GetRunRequest { name: format!("jobs/{name}/runs/{run}") })).await?;
                match run.status().has_ended() {
                    true => client.report(&run).map(drop)?,
                    false => client.show(&run, |run| table(std::slice::from_ref(run))),
                }
            }
            Self::Runs { name, filter, limit, .. } => {
                let page = async |page_size, page_token| {
                    let parent = resource(name.as_deref().unwrap_or("-"));
                    let page = reply(client.runs().list_runs(ListRunsRequest {
                        parent,
                        page_size,
                        page_token,
                        filter: filter.clone(),
                    }))
                    .await?;
                    Ok((page.runs, page.next_page_token))
                };
                let shown = limit.unwrap_or(if client.as_json { 1000 } else { 20 });
                let mut found = listed(shown.saturating_add(1), page).await?;
                if found.len() > shown && limit.is_none() {
                    eprintln!("These are the newest {shown}; --limit shows more.");
                }
                found.truncate(shown);
                client.show(&found, |runs| table(runs));
            }
            Self::Logs { which, follow } => {
                let name = which
                    .find(client, "yet", |job| job.active_runs.into_iter().chain(job.last_run).collect())
                    .await?
                    .remove(0);
                let (mut entries, mut all) =
                    (reply(runs.read_logs(ReadLogsRequest { name, follow: *follow })).await?, Vec::new());
                while let Some(entry) = entries.message().await.map_err(error)? {
                    match (client.as_json, follow) {
                        (true, false) => all.push(entry),
                        (true, true) => output::print(&format!("{}\n", view(&entry))),
                        (false, _) => client.show(&entry, |entry| {
                            format!("{} {:7} {}\n", moment(entry.time), entry.level, entry.message)
                        }),
                    }
                }
                if !follow {
                    client.show(&all, |_| String::new());
                }
            }
            Self::Cancel { which } => {
                let mut cancelled = Vec::new();
                // The queued ones first, or one of them would start in the running one's place.
                for name in
                    which.find(client, "that is queued or running", |job| job.active_runs).await?.into_iter().rev()
                {
                    cancelled.push(reply(runs.cancel_run(CancelRunRequest { name })).await?);
                }
                client.show(&cancelled, |runs| table(runs));
            }
        }
        Ok(Exit::Done)
    }
}

impl Client {
    pub async fn trigger(
        &self,
        job: &str,
        options: RunOptions,
        request_id: Option<String>,
        wait: bool,
    ) -> Result<Exit> {
        let request = TriggerRunRequest {
            parent: resource(job),
            options: Some(options),
            request_id: request_id.unwrap_or_default(),
        };
        self.queued(reply(self.runs().trigger_run(request)).await?, wait).await
    }

    pub async fn rejects(&self, job: &str, tables: Vec<String>) -> Result<Vec<Reject>> {
        let page = async |page_size, page_token| {
            let request = ListRejectsRequest { parent: resource(job), tables: tables.clone(), page_size, page_token };
            reply(self.helper().list_rejects(request)).await.map(|page| (page.rejects, page.next_page_token))
        };
        listed(usize::MAX, page).await
    }

    async fn queued(&self, mut run: Run, wait: bool) -> Result<Exit> {
        if !wait {
            self.show(&run, |run| format!("run {} of {} is {}\n", run.id, run.job, run.status().word()));
            return Ok(Exit::Done);
        }
        let (progress, mut heard) = (Progress::default(), Instant::now());
        loop {
            let watching = async {
                let mut changes = reply(self.runs().watch_run(WatchRunRequest { name: run.name.clone() })).await?;
                while let Some(changed) = changes.message().await.map_err(error)? {
                    if let Some(why) = changed.waiting.as_ref().filter(|_| changed.waiting != run.waiting) {
                        progress.note(&format!("waiting: {why}"));
                    }
                    progress.mirror(&changed.progress);
                    run = changed;
                }
                Ok::<_, Error>(())
            };
            let (started, ended) = (Instant::now(), watching.await);
            progress.clear();
            if started.elapsed() > Duration::from_secs(15) {
                heard = Instant::now();
            }
            match ended {
                Ok(()) if run.status().has_ended() => return self.report(&run),
                Err(error) if error.kind != ErrorKind::Transient || heard.elapsed() > PATIENCE => {
                    return Err(error.at(format!("run {} goes on, but cannot be followed", run.id)));
                }
                _ => tokio::time::sleep(Duration::from_millis(300)).await,
            }
        }
    }

    /// Prints a run that has ended as `dice run` would.
    fn report(&self, run: &Run) -> Result<Exit> {
        let mut shown = view(run);
        shown["seconds"] = json!(seconds(run).unwrap_or_default());
        // Only a server times a run out, so the pipeline has no such kind of error.
        let mut own: Value = shown.clone();
        if own["error"]["kind"] == "timeout" {
            own["error"]["kind"] = json!(ErrorKind::Transient);
        }
        let report: RunReport = converted(&own)?;
        output::result(&shown, self.as_json, |_| output::summary(&report));
        output::run_problems(&report);
        if run.tables.iter().flat_map(TableRun::problems).any(|(_, problem)| problem.hold.is_some()) {
            eprintln!("  help: to allow just these deletes: dice job approve {} {}", run.job, run.id);
        }
        Ok(Exit::from(&report))
    }
}
