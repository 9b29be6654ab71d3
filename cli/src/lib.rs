//! The `dice` command. Results go to standard output; progress and errors to standard error.

mod args;
mod commands;
mod job_file;
mod output;
mod progress;

use std::process::ExitCode;

use clap::Parser;
use dice_core::{Error, ErrorKind};
use dice_pipeline::Status;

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

pub fn main() -> ExitCode {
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
    let runtime = tokio::runtime::Runtime::new().expect("the operating system provides threads");
    let exit = runtime.block_on(async {
        let exit = commands::execute(&cli).await.unwrap_or_else(|error| {
            output::failure(&error, cli.json);
            Exit::from(&error)
        });
        dice_connectors::shut_down().await;
        exit
    });
    // Work that was cancelled may still be on a blocking thread, and nothing depends on it.
    runtime.shutdown_background();
    ExitCode::from(exit as u8)
}
