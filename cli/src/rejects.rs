//! `dice rejects`.

use std::path::{Path, PathBuf};

use clap::{Args, ValueHint};
use dice_core::{Error, Result};
use dice_pipeline::RejectedRow;
use dice_proto::Reject;
use serde_json::{Value, json};

use crate::args::{JobInputs, RunFlags};
use crate::commands::{pipeline, run};
use crate::remote::ServerFlags;
use crate::{Exit, output};

#[derive(Args)]
pub struct Rejects {
    /// A job file, or the name of a server's job
    #[arg(value_name = "JOB", value_hint = ValueHint::FilePath)]
    job: String,
    /// Write them to this new file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    /// Run the job, and try them again
    #[arg(long, conflicts_with = "export")]
    retry: bool,
    #[command(flatten)]
    inputs: JobInputs,
    #[command(flatten)]
    run: RunFlags,
    #[command(flatten)]
    server: ServerFlags,
}

pub fn message(RejectedRow { table, target, reason, row }: RejectedRow) -> Reject {
    Reject { table, target, reason, row: Value::Object(row).to_string() }
}

impl Rejects {
    pub async fn execute(&self, as_json: bool) -> Result<Exit> {
        let is_file =
            Path::new(&self.job).is_file() || self.job.ends_with(".json") || !dice_job_spec::is_name(&self.job);
        let rejects = if is_file {
            let mut pipeline = pipeline(self.inputs.load(self.job.as_ref())?, &self.run)?;
            if self.retry {
                pipeline.options.retry_rejects = true;
                return run(pipeline, as_json).await;
            }
            pipeline.rejects().await?.into_iter().map(message).collect()
        } else {
            let (client, options) = (self.server.connect(as_json)?, dice_proto::RunOptions::from(&self.run.scope));
            if self.retry {
                return client
                    .trigger(&self.job, dice_proto::RunOptions { retry_rejects: true, ..options }, None, true)
                    .await;
            }
            client.rejects(&self.job, options.tables).await?
        };
        let shown = |Reject { table, target, reason, row }: &Reject| json!({ "table": table, "target": target, "reason": reason, "row": serde_json::from_str::<Value>(row).ok() });
        let all: Vec<_> = rejects.iter().map(shown).collect();
        if let Some(file) = &self.export {
            let lines: String = all.iter().map(|reject| format!("{reject}\n")).collect();
            let written = std::fs::File::create_new(file)
                .and_then(|mut new| std::io::Write::write_all(&mut new, lines.as_bytes()));
            written.map_err(|error| Error::config(error).at(file.display()))?;
        }
        output::result(&all, as_json, |_| match &self.export {
            Some(file) => format!("{} rows written to {}\n", all.len(), file.display()),
            None if all.is_empty() => "No row is in quarantine.\n".to_owned(),
            None => {
                let row = |reject: &Reject| {
                    vec![
                        reject.table.clone(),
                        reject.target.clone().unwrap_or("-".to_owned()),
                        reject.reason.replace('\n', " "),
                    ]
                };
                output::printable(&output::grid(&["TABLE", "TARGET", "REASON"], rejects.iter().map(row)))
            }
        });
        Ok(Exit::Done)
    }
}
