//! `dice-data-engine`: the process that a server starts for each run, and for each question of the build helper.

mod inquiry;
mod worker;

use clap::Parser;
use dice_connectors::Registry;
use dice_core::{Error, Result};
use dice_job_spec::{Connection, Connections, Job};
use dice_pipeline::{Options, Pipeline};
use dice_proto::{Problem, Work};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::args::Budget;
use crate::commands::{layer, options};
use crate::{Exit, output};

/// Does the work of `dice serve`, which starts it. To run a job yourself, use `dice run`.
#[derive(Parser)]
#[command(name = "dice-data-engine", version)]
pub enum Command {
    /// Get a run from the engine at $DICE_ENGINE, with $DICE_RUN_TOKEN, and report there
    Run {
        /// The run's name, which shows in a list of processes
        name: Option<String>,
        #[command(flatten)]
        budget: Budget,
    },
    /// Answer the Inquiry on standard input with a Finding on standard output
    Inquire,
}

impl Command {
    pub async fn execute(&self) -> Exit {
        let done = match self {
            Self::Run { budget, .. } => worker::run(budget.memory).await,
            Self::Inquire => inquiry::answer().await,
        };
        done.inspect_err(|error| output::failure(error, false)).map_or(Exit::Failed, |()| Exit::Done)
    }
}

/// Turns a report into the API's message of the same shape, or back.
pub fn converted<T: DeserializeOwned>(value: &impl Serialize) -> Result<T> {
    serde_json::to_value(value).and_then(serde_json::from_value).map_err(Error::internal)
}

fn problem(error: &Error) -> Problem {
    converted(error).unwrap_or_else(|_| Problem::new("internal", error.to_string()))
}

/// A job with its connections filled in, and where the relative paths of each start.
struct Prepared {
    job: Job,
    /// For the source, and then for each target.
    registries: Vec<Registry>,
}

impl Prepared {
    fn new(work: &Work) -> Result<Self> {
        let unreadable =
            |error| Error::config(format!("the server's job is unreadable; is it a newer dice? ({error})"));
        let config: serde_json::Value = serde_json::from_str(&work.config).map_err(unreadable)?;
        let mut job: Job = serde_json::from_value(config.clone()).map_err(unreadable)?;
        let mut connections = Connections::default();
        for given in &work.connections {
            connections.0.insert(given.name.clone(), Connection::parse(&given.config).map_err(Error::config)?);
        }
        connections.apply(&mut job).map_err(Error::config)?;
        let registry = |endpoint: &serde_json::Value| {
            let connection = work.connections.iter().find(|given| endpoint["connection"] == given.name);
            let connections_folder = connection.map_or(&work.folder, |connection| &connection.folder).into();
            let registry = Registry { job_folder: work.folder.clone().into(), connections_folder };
            // Otherwise a target would be made afresh in the wrong place.
            match registry.connections_folder.is_dir() {
                true => Ok(registry),
                false => Err(Error::config(format!(
                    "relative paths start at {}, which is not here",
                    registry.connections_folder.display()
                ))
                .remedy("apply the job or add the connection again from where its files are now")),
            }
        };
        let endpoints = [&config["source"]].into_iter().chain(config["targets"].as_array().into_iter().flatten());
        Ok(Self { registries: endpoints.map(registry).collect::<Result<_>>()?, job })
    }

    fn pipeline(self, work: &Work, memory: Option<usize>) -> Result<Pipeline> {
        let (source, targets) = crate::commands::connectors(&self.job, |i| &self.registries[i])?;
        let given = work.options.clone().unwrap_or_default();
        let options =
            Options { approvals: work.approvals.clone(), own_layer_only: work.confined, ..options(given, memory)? };
        Ok(Pipeline { job: self.job, source, targets, layer: layer(Some(&work.layer))?, options })
    }
}
