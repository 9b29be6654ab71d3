//! The commands that talk to a server.

mod access;
mod apply;
mod connections;
mod jobs;
mod runs;

use std::path::PathBuf;
use std::time::Duration;

pub use access::{AuditCommand, TokenCommand};
use chrono::{DateTime, Utc};
use clap::{Args, ValueHint};
pub use connections::ConnectionCommand;
use dice_core::{Error, ErrorKind, Result};
use dice_metadata_engine::{ADMIN_TOKEN_FILE, is_loopback};
use dice_proto::Time;
pub use jobs::JobCommand;
use serde::Serialize;
use serde_json::Value;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Code, Status};
use url::Url;

use crate::output;

pub type Channel = InterceptedService<tonic::transport::Channel, Bearer>;

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> tonic::Result<tonic::Request<()>> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

/// Connects on first use, and again whenever it must.
pub fn channel(url: &str, token: &str, roots: Option<Vec<u8>>) -> Result<Channel> {
    let mut endpoint =
        Endpoint::from_shared(url.to_owned()).map_err(|_| Error::config("the server's URL is not valid"))?;
    if url.starts_with("https:") {
        let tls = match roots {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        endpoint = endpoint.tls_config(tls).map_err(Error::config)?;
    }
    let mut header: AsciiMetadataValue =
        format!("Bearer {}", token.trim()).parse().map_err(|_| Error::config("the token is not valid"))?;
    header.set_sensitive(true);
    let endpoint = endpoint.connect_timeout(Duration::from_secs(10)).http2_keep_alive_interval(Duration::from_secs(30));
    Ok(InterceptedService::new(endpoint.connect_lazy(), Bearer(header)))
}

#[derive(Args)]
pub struct ServerFlags {
    /// The server. The token is $DICE_TOKEN, or for a server on this machine $DICE_HOME/admin.token
    #[arg(long, global = true, value_name = "URL", env = "DICE_SERVER", default_value = "http://127.0.0.1:7070")]
    server: String,
    /// The certificate authority of an https:// server, as PEM [default: the system's]
    #[arg(long, global = true, value_name = "FILE", env = "DICE_CA_CERT", value_hint = ValueHint::FilePath)]
    ca_cert: Option<PathBuf>,
}

impl ServerFlags {
    pub fn connect(&self, as_json: bool) -> Result<Client> {
        let url = Url::parse(&self.server).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or_else(|| Error::config("the server is a URL such as http://127.0.0.1:7070"))?;
        let token = match std::env::var("DICE_TOKEN") {
            Ok(token) => token,
            // This machine's admin token is not for other machines' eyes.
            Err(_) if !is_loopback(&url) => {
                return Err(Error::config("set DICE_TOKEN for a server on another machine"));
            }
            Err(_) => {
                let file = crate::commands::home()?.join(ADMIN_TOKEN_FILE);
                let missing = |error| {
                    Error::config(error).at(file.display()).remedy("start `dice serve` first, or set DICE_TOKEN")
                };
                std::fs::read_to_string(&file).map_err(missing)?
            }
        };
        let read = |file: &PathBuf| std::fs::read(file).map_err(|error| Error::config(error).at(file.display()));
        Ok(Client { channel: channel(url.as_str(), &token, self.ca_cert.as_ref().map(read).transpose()?)?, as_json })
    }
}

pub struct Client {
    channel: Channel,
    as_json: bool,
}

macro_rules! services {
    ($($method:ident: $module:ident::$client:ident,)*) => {
        impl Client {
            $(fn $method(&self) -> dice_proto::$module::$client<Channel> {
                dice_proto::$module::$client::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
            })*
        }
    };
}

services! {
    jobs: jobs_client::JobsClient,
    runs: runs_client::RunsClient,
    helper: build_helper_client::BuildHelperClient,
    connections: connections_client::ConnectionsClient,
    tokens: tokens_client::TokensClient,
    audit: audit_client::AuditClient,
}

impl Client {
    /// Prints a message, or a list of them.
    fn show<T: Serialize>(&self, value: &T, for_people: impl Fn(&T) -> String) {
        output::result(&view(value), self.as_json, |_| output::printable(&for_people(value)));
    }
}

pub fn error(status: Status) -> Error {
    // Only an error that arose on this side has a source.
    if let Some(cause) = std::iter::successors(std::error::Error::source(&status), |error| error.source()).last() {
        let error = Error::new(ErrorKind::Transient, format!("the server cannot be reached: {cause}"));
        return error.remedy("check that `dice serve` is running where DICE_SERVER says");
    }
    let kind = match status.code() {
        Code::InvalidArgument | Code::FailedPrecondition | Code::NotFound | Code::AlreadyExists | Code::OutOfRange => {
            ErrorKind::Config
        }
        Code::Unavailable | Code::DeadlineExceeded | Code::ResourceExhausted | Code::Aborted => ErrorKind::Transient,
        _ => ErrorKind::Refused,
    };
    Error::new(kind, status.message())
}

async fn reply<T>(call: impl Future<Output = tonic::Result<tonic::Response<T>>>) -> Result<T> {
    call.await.map(tonic::Response::into_inner).map_err(error)
}

/// Up to `limit` items of a list. `page` is given a size and a token, and returns items and the next token.
async fn listed<T>(limit: usize, page: impl AsyncFn(i32, String) -> Result<(Vec<T>, String)>) -> Result<Vec<T>> {
    let (mut all, mut token) = (Vec::new(), String::new());
    while all.len() < limit {
        let (items, next) = page((limit - all.len()).min(1000) as i32, token).await?;
        all.extend(items);
        token = next;
        if token.is_empty() {
            break;
        }
    }
    Ok(all)
}

/// The last part of a resource's name.
fn short(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

fn moment(time: Option<Time>) -> String {
    time.map_or("-".to_owned(), |time| DateTime::<Utc>::from(time).format("%FT%TZ").to_string())
}

/// A resource's JSON in the command line's terms: a plain name, times that end in `_at`, and a config as an object.
fn view(value: &impl Serialize) -> Value {
    fn member((key, value): (String, Value)) -> (String, Value) {
        let key = match key.as_str() {
            "schedule_time" => "scheduled_at".to_owned(),
            "start_time" => "started_at".to_owned(),
            "end_time" => "finished_at".to_owned(),
            "create_time" | "update_time" | "revoke_time" => key.replace("_time", "d_at"),
            "expire_time" => "expires_at".to_owned(),
            _ => key.replace("_time", "_at"),
        };
        match (key.as_str(), value.as_str()) {
            ("name", Some(name)) if ["jobs/", "connections/", "tokens/"].iter().any(|kind| name.starts_with(kind)) => {
                (key, short(name).into())
            }
            ("config", Some(config)) => (key, serde_json::from_str(config).unwrap_or(value)),
            _ => (key, value),
        }
    }
    match serde_json::to_value(value).expect("plain data serialises") {
        Value::Array(items) => items.iter().map(view).collect(),
        Value::Object(members) => members.into_iter().map(member).collect(),
        other => other,
    }
}
