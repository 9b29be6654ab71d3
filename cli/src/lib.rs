//! The `dice` and `dice-data-engine` commands. Results go to standard output; progress and errors to standard error.

mod args;
mod commands;
mod data_engine;
mod init;
mod job_file;
mod output;
mod progress;
mod rejects;
mod remote;
mod serve;

use std::process::ExitCode;

use clap::Parser;
use dice_core::{Error, ErrorKind};
use dice_metadata_engine::Program;
use dice_pipeline::{RunReport, Status};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Copy)]
enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    Held = 3,
}

impl From<Status> for Exit {
    fn from(status: Status) -> Self {
        match status {
            Status::Succeeded => Self::Done,
            Status::Held => Self::Held,
            Status::Failed | Status::Cancelled => Self::Failed,
        }
    }
}

impl From<&Error> for Exit {
    fn from(error: &Error) -> Self {
        if error.kind == ErrorKind::Config { Self::Usage } else { Self::Failed }
    }
}

impl From<&RunReport> for Exit {
    fn from(report: &RunReport) -> Self {
        report.error.as_ref().map_or(report.status.into(), Self::from)
    }
}

pub fn data_engine() -> ExitCode {
    let command = data_engine::Command::parse();
    finish(command.execute())
}

pub fn dice() -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| name == Program::NAME) {
        return data_engine();
    }
    let cli = args::Cli::try_parse().unwrap_or_else(|error| {
        // clap repeats the argument that it did not expect, which may be a URL with its password.
        let message = error.render().to_string();
        if let std::borrow::Cow::Owned(redacted) = dice_job_spec::redact(&message)
            && error.use_stderr()
        {
            eprint!("{redacted}");
            std::process::exit(Exit::Usage as i32);
        }
        error.exit()
    });
    finish(async {
        commands::execute(&cli).await.unwrap_or_else(|error| {
            output::failure(&error, cli.json);
            Exit::from(&error)
        })
    })
}

fn finish(command: impl Future<Output = Exit>) -> ExitCode {
    // Dependencies bring more than one provider, and rustls then panics unless told which to use.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let runtime = tokio::runtime::Runtime::new().expect("the operating system provides threads");
    let exit = runtime.block_on(async {
        let exit = command.await;
        dice_connectors::shut_down().await;
        exit
    });
    // Work that was cancelled may still be on a blocking thread, and nothing depends on it.
    runtime.shutdown_background();
    ExitCode::from(exit as u8)
}
