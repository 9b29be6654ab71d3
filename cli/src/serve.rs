//! `dice serve`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum, ValueHint};
use dice_core::{Error, Result};
use dice_job_spec::Span;
use dice_metadata_engine::{ADMIN_TOKEN_FILE, Limits, Listen, Program, Server, Settings};

use crate::commands::{cancel_on_signal, home};
use crate::remote::error;
use crate::{Exit, output};

#[derive(Args)]
pub struct Serve {
    /// The address for gRPC and /healthz. Any but loopback needs TLS or --behind-proxy
    #[arg(long, value_name = "ADDRESS", env = "DICE_LISTEN", default_value = "127.0.0.1:7070", value_parser = address)]
    listen: SocketAddr,
    /// A SQLite path, a postgres:// URL or firestore://PROJECT [default: $DICE_HOME/metadata.db]
    #[arg(long, value_name = "URL", env = "DICE_STORE", hide_env_values = true)]
    store: Option<String>,
    /// Where the file layer is [default: $DICE_HOME/layer]
    #[arg(long, value_name = "URL", env = "DICE_LAYER", hide_env_values = true, value_hint = ValueHint::DirPath)]
    layer: Option<String>,
    /// Where workers run
    #[arg(long, value_enum, default_value = "process")]
    launcher: Launcher,
    /// A certificate chain, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Listen on any address without TLS, because a proxy in front does it
    #[arg(long)]
    behind_proxy: bool,
    /// Make no admin token, as for a further engine on a store that has one
    #[arg(long)]
    no_admin_token: bool,
    /// The most runs at once [default: the number of cores, and at least 4]
    #[arg(long, value_name = "N")]
    max_runs: Option<NonZeroUsize>,
    /// The most runs at once of each team, or with TEAM=N of that team; may be repeated
    #[arg(long, value_name = "[TEAM=]N", value_parser = team_limit)]
    max_team_runs: Vec<(Option<String>, usize)>,
    /// How long a silent worker keeps its run. A silent engine keeps the scheduler for half of this
    #[arg(long, value_name = "DURATION", default_value = "20s")]
    lease: Span,
    /// How long runs and their logs are kept
    #[arg(long, value_name = "DURATION", default_value = "30d")]
    keep_runs: Span,
}

#[derive(Clone, ValueEnum)]
enum Launcher {
    /// As processes on this machine
    #[value(alias = "local")]
    Process,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    text.to_socket_addrs().ok().and_then(|mut found| found.next()).ok_or("expected HOST:PORT, such as 127.0.0.1:7070")
}

fn team_limit(text: &str) -> Result<(Option<String>, usize), &'static str> {
    let (team, limit) = text.split_once('=').map_or((None, text), |(team, limit)| (Some(team.to_owned()), limit));
    Ok((team, limit.parse::<NonZeroUsize>().map_err(|_| "expected a number from 1, or TEAM=NUMBER")?.get()))
}

/// `dice-data-engine` beside this program. `cargo run` builds only `dice`, which can stand in for it.
fn data_engine() -> Result<Program> {
    let own = std::env::current_exe()?;
    Ok(Program(Some(own.with_file_name(Program::NAME)).filter(|sibling| sibling.exists()).unwrap_or(own)))
}

fn without_login(store: &str) -> String {
    match url::Url::parse(store) {
        Ok(url) => format!("{}://{}{}", url.scheme(), url.host_str().unwrap_or_default(), url.path()),
        Err(_) => dice_job_spec::redact(store).into_owned(),
    }
}

impl Serve {
    pub async fn execute(&self) -> Result<Exit> {
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false).init();
        let home = std::path::absolute(home()?)?;
        let layer = self.layer.clone().unwrap_or_else(|| home.join("layer").display().to_string());
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let settings = Settings {
            home: home.clone(),
            makes_admin_token: !self.no_admin_token,
            layer: layer.clone(),
            data_engine: match self.launcher {
                Launcher::Process => data_engine()?,
            },
            limits: Limits {
                overall: self.max_runs.map_or(cores.max(4), NonZeroUsize::get),
                per_team: self.max_team_runs.iter().rfind(|(team, _)| team.is_none()).map(|(_, limit)| *limit),
                teams: self.max_team_runs.iter().filter_map(|(team, limit)| Some((team.clone()?, *limit))).collect(),
            },
            lease: self.lease.duration(),
            keep_runs: self.keep_runs.duration(),
        };
        let read = |file: &Path| std::fs::read(file).map_err(|error| Error::config(error).at(file.display()));
        let tls = match (&self.tls_cert, &self.tls_key) {
            (Some(certificate), Some(key)) => Some((read(certificate)?, read(key)?)),
            _ => None,
        };
        let store = self.store.clone().unwrap_or_else(|| home.join("metadata.db").display().to_string());
        let stop = cancel_on_signal()?;
        let listen = Listen { address: self.listen, tls, behind_proxy: self.behind_proxy };
        let server = Server::start(settings, &store, listen).await.map_err(error)?;
        // Now, rather than with every run.
        crate::commands::layer(Some(&layer))?;
        let token = if self.no_admin_token {
            String::new()
        } else {
            format!("  token  {}\n", home.join(ADMIN_TOKEN_FILE).display())
        };
        output::print(&format!(
            "dice is serving at {}\n  store  {}\n  layer  {layer}\n{token}",
            server.url,
            without_login(&store)
        ));
        server.run(stop).await.map(|()| Exit::Done).map_err(error)
    }
}
