//! Workers as processes on the engine's machine.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};

use async_trait::async_trait;
use dice_proto::{ENGINE_VARIABLE, Problem, RUN_TOKEN_VARIABLE};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use super::{Launcher, Signals, Ticket};

/// The executable that acts as the data engine when it is called by that name.
#[derive(Clone)]
pub struct Program(pub PathBuf);

impl Program {
    pub const NAME: &str = "dice-data-engine";

    /// It keeps the engine's environment, where jobs' secrets are, less the engine's own credentials.
    pub(crate) fn command(&self, verb: &str) -> Command {
        let mut command = Command::new(&self.0);
        command.arg0(Self::NAME).arg(verb).env_remove("DICE_STORE").env_remove("DICE_TOKEN");
        // In a group of its own, so that Ctrl-C reaches only the engine, which stops it in good order.
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        command
    }
}

pub struct ProcessLauncher {
    pub program: Program,
    /// Where workers reach this engine.
    pub engine_url: String,
}

#[async_trait]
impl Launcher for ProcessLauncher {
    async fn run(&self, ticket: &Ticket, signals: &Signals) -> Problem {
        let mut command = self.program.command("run");
        command.arg(&ticket.run).env(ENGINE_VARIABLE, &self.engine_url).env(RUN_TOKEN_VARIABLE, &ticket.token);
        let ended = async {
            let mut child = command.spawn()?;
            let mut errors = child.stderr.take().expect("it is piped");
            let last_words = async {
                let mut start = Vec::new();
                (&mut errors).take(1000).read_to_end(&mut start).await?;
                tokio::io::copy(&mut errors, &mut tokio::io::sink()).await.map(|_| start)
            };
            tokio::try_join!(wait(&mut child, signals), last_words)
        };
        let message = match ended.await {
            Err(error) => format!("cannot start {}: {error}", self.program.0.display()),
            Ok((status, _)) if status.signal() == Some(Signal::KILL.as_raw()) => {
                "the worker was killed, perhaps for lack of memory".to_owned()
            }
            Ok((status, words)) => {
                format!("the worker ended without a result ({status}) {}", String::from_utf8_lossy(&words))
                    .trim()
                    .to_owned()
            }
        };
        Problem::new("transient", message)
    }
}

async fn wait(child: &mut Child, signals: &Signals) -> std::io::Result<ExitStatus> {
    for (asked, signal) in [(&signals.stop, Signal::TERM), (&signals.kill, Signal::KILL)] {
        let signal = tokio::select! {
            status = child.wait() => return status,
            () = signals.kill.cancelled() => Signal::KILL,
            () = asked.cancelled() => signal,
        };
        // The process has not been waited for, so its id is still its own.
        if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process(pid, signal);
        }
    }
    child.wait().await
}
