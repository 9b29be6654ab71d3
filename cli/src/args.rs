use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand, ValueHint};

use crate::rejects::Rejects;
use crate::remote::{AuditCommand, ConnectionCommand, JobCommand, ServerFlags, TokenCommand};
use crate::serve::Serve;

pub const EXIT_STATUS: &str = "Exit status: 0 done, 1 failed, 2 bad usage or config, 3 held.";

/// Mirrors databases into databases, BigQuery and Parquet, moving only what changed.
#[derive(Parser)]
#[command(name = "dice", version, after_help = EXIT_STATUS)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a job once
    #[command(after_help = EXIT_STATUS)]
    Run {
        #[arg(value_name = "JOB.json", value_hint = ValueHint::FilePath)]
        job: PathBuf,
        #[command(flatten)]
        inputs: JobInputs,
        #[command(flatten)]
        run: RunFlags,
    },
    /// Mirror one place into another, with no job file
    #[command(after_help = EXIT_STATUS)]
    Copy {
        /// A postgres:// URL, or the path of a SQLite database
        source: String,
        /// A postgres:// URL, a path ending in .db, .sqlite or .sqlite3, or a folder for Parquet
        target: String,
        /// Take over tables that dice did not make, and replace their rows
        #[arg(long)]
        adopt: bool,
        #[command(flatten)]
        run: RunFlags,
    },
    /// Show what a run would do, and change nothing
    Plan {
        #[arg(value_name = "JOB.json", value_hint = ValueHint::FilePath)]
        job: PathBuf,
        #[command(flatten)]
        inputs: JobInputs,
        #[command(flatten)]
        run: RunFlags,
    },
    /// List, export or retry the rows in quarantine
    Rejects(Rejects),
    /// Check job files, without connecting to anything
    Validate {
        #[arg(value_name = "JOB.json", required = true, value_hint = ValueHint::FilePath)]
        jobs: Vec<PathBuf>,
        #[command(flatten)]
        inputs: JobInputs,
    },
    /// Write a job for a live source
    Init {
        /// A postgres:// URL, or the path of a SQLite database
        url: String,
        /// Where the rows go, as for `copy` [default: Parquet in ./out/NAME]
        #[arg(long, value_name = "TARGET")]
        to: Option<String>,
        /// The job's name [default: the database's]
        #[arg(long)]
        name: Option<String>,
        /// Write the job to this new file instead of standard output
        #[arg(short, long, value_name = "JOB.json")]
        output: Option<PathBuf>,
    },
    /// Store jobs, schedule them, and serve the gRPC API
    Serve(Serve),
    /// Manage a server's jobs and runs
    Job {
        #[command(subcommand)]
        command: JobCommand,
        #[command(flatten)]
        server: ServerFlags,
    },
    /// Manage a server's connections
    Connection {
        #[command(subcommand)]
        command: ConnectionCommand,
        #[command(flatten)]
        server: ServerFlags,
    },
    /// Manage a server's tokens
    Token {
        #[command(subcommand)]
        command: TokenCommand,
        #[command(flatten)]
        server: ServerFlags,
    },
    /// List the changes made on a server, newest first
    Audit {
        #[command(flatten)]
        command: AuditCommand,
        #[command(flatten)]
        server: ServerFlags,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct VariableFlags {
    /// The value of ${var:NAME}
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = variable)]
    variables: Vec<(String, String)>,
}

impl VariableFlags {
    pub fn values(&self) -> dice_job_spec::Variables {
        self.variables.iter().cloned().collect()
    }
}

#[derive(Args)]
pub struct JobInputs {
    #[command(flatten)]
    pub variables: VariableFlags,
    /// A JSON file of the connections that jobs name
    #[arg(long, value_name = "FILE", env = "DICE_CONNECTIONS", value_hint = ValueHint::FilePath)]
    pub connections: Option<PathBuf>,
}

#[derive(Args)]
pub struct Scope {
    /// Only this table; may be repeated
    #[arg(long = "table", value_name = "TABLE")]
    pub tables: Vec<String>,
    /// Load every row afresh, and accept a different source, key or columns
    #[arg(long)]
    pub full: bool,
    /// Approve the deletes for which a table was held
    #[arg(long)]
    pub allow_deletes: bool,
    /// Have the tables in cursor mode read this range of their cursor; either end may be left out
    #[arg(long, value_name = "FROM..TO", allow_hyphen_values = true, conflicts_with = "full", value_parser = backfill)]
    pub backfill: Option<String>,
    /// Try the rows in quarantine again
    #[arg(long)]
    pub retry_rejects: bool,
}

impl From<&Scope> for dice_proto::RunOptions {
    fn from(scope: &Scope) -> Self {
        Self {
            tables: scope.tables.clone(),
            full: scope.full,
            allow_deletes: scope.allow_deletes,
            backfill: scope.backfill.clone(),
            retry_rejects: scope.retry_rejects,
        }
    }
}

#[derive(Args)]
pub struct RunFlags {
    #[command(flatten)]
    pub scope: Scope,
    /// The folder or gs:// URL of the file layer [default: $DICE_HOME/layer]
    #[arg(long, value_name = "URL", env = "DICE_LAYER", hide_env_values = true, value_hint = ValueHint::DirPath)]
    pub layer: Option<String>,
    #[command(flatten)]
    pub budget: Budget,
}

#[derive(Args)]
pub struct Budget {
    /// The memory budget; beyond it, data spills to $DICE_HOME/scratch [default: 512MB]
    #[arg(long, value_name = "SIZE", env = "DICE_MEMORY", value_parser = memory)]
    pub memory: Option<usize>,
}

fn backfill(text: &str) -> Result<String, &'static str> {
    text.parse::<dice_pipeline::Backfill>().map(|_| text.to_owned())
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("expected NAME=VALUE")
}

fn memory(text: &str) -> Result<usize, String> {
    let bytes = text.parse::<ByteSize>().map_err(|_| "expected a size such as 512MB")?.as_u64() as usize;
    let least = dice_pipeline::MIN_MEMORY;
    if bytes >= least { Ok(bytes) } else { Err(format!("dice needs at least {}MB", least / 1_000_000)) }
}
