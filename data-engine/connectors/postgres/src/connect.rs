//! URLs, connections, and stopping a statement that nobody waits for any more.

use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use dice_core::{Error, ErrorKind, Result, Secret};
use percent_encoding::percent_decode_str;
use tokio::task::JoinHandle;
use tokio_postgres::config::{Host, SslMode, SslNegotiation};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, Row, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::TaskTracker;

use crate::error::convert;
use crate::tls::TlsSettings;
use crate::transport::Connector;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

static CANCELLATIONS: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

/// Gives the requests to cancel abandoned statements a moment to reach their servers, before the process ends.
pub async fn wait_for_cancellations() {
    CANCELLATIONS.close();
    let _ = tokio::time::timeout(Duration::from_secs(2), CANCELLATIONS.wait()).await;
}

pub struct Address {
    config: Config,
    tls: MakeRustlsConnect,
    /// Tried in order, as `sslmode` says.
    attempts: &'static [SslMode],
}

impl Address {
    /// Errors never quote the URL, any part of which may be a misplaced password.
    pub fn parse(url: &Secret, password: Option<&Secret>, base: &Path) -> Result<Self> {
        let invalid = |why: &str| {
            Error::config(format!("the Postgres URL {why}"))
                .remedy("write postgres://USER:PASSWORD@HOST:PORT/DATABASE, with %40 for @ and %2F for / inside a part")
        };
        let url = url.expose();
        if !["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme)) {
            return Err(invalid("does not start with postgres://"));
        }
        // The driver ends the login at the first @, wherever that is, and would take the rest for a host.
        let login = url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@')).map_or("", |(login, _)| login);
        if login.contains(['@', '/']) || login.contains("password=") {
            return Err(invalid("has an @ or / that is ambiguous"));
        }

        // The driver knows only some of libpq's TLS settings, so they are all taken out here.
        let query_start = url.find('@').unwrap_or(0);
        let (place, query) = url.split_at(url[query_start..].find('?').map_or(url.len(), |at| query_start + at));
        let mut settings = TlsSettings::default();
        let mut others = Vec::new();
        for parameter in query.trim_start_matches('?').split('&').filter(|parameter| !parameter.is_empty()) {
            let (key, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            if !settings.set(key, &percent_decode_str(value).decode_utf8_lossy(), base) {
                others.push(parameter);
            }
        }
        let mut config: Config = format!("{place}?{}", others.join("&"))
            .parse()
            .map_err(|_| invalid("has a bad port, or a parameter that is unknown or has a bad value"))?;
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            return Err(invalid("has no host"));
        }
        if let Some(password) = password {
            config.password(password.expose());
        }
        if config.get_application_name().is_none() {
            config.application_name("dice");
        }
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(CONNECT_TIMEOUT);
        }
        if !query.contains("keepalives") {
            // A peer that vanishes is noticed in a minute, and not in two hours.
            config.keepalives_idle(Duration::from_secs(30)).keepalives_interval(Duration::from_secs(10));
            config.keepalives_retries(3);
        }
        let (attempts, tls) = settings.build()?;
        let over_tcp = config.get_hosts().is_empty() || config.get_hosts().iter().any(|h| matches!(h, Host::Tcp(_)));
        Ok(Self { config, tls, attempts: if over_tcp { attempts } else { &[SslMode::Disable] } })
    }

    pub async fn connect(&self) -> Result<Session> {
        let mut failure: Option<Error> = None;
        for &mode in self.attempts {
            // The driver's own timeout covers only the TCP handshake.
            let patience = self.config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT);
            let mut config = self.config.clone();
            let direct = config.get_ssl_negotiation() == SslNegotiation::Direct;
            let connector = Connector { tls: self.tls.clone(), mode, direct, host: String::new() };
            // The driver hands its socket to the connector only where it has a host name.
            match config.get_hosts().iter().any(|host| matches!(host, Host::Tcp(_))) || mode == SslMode::Require {
                true => config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct),
                false => config.ssl_mode(SslMode::Disable),
            };
            let connecting = config.connect(connector.clone());
            let error =
                match tokio::time::timeout(patience * self.config.get_hosts().len().max(1) as u32, connecting).await {
                    Ok(Ok((client, connection))) => {
                        let driver = tokio::spawn(async { drop(connection.await) });
                        return Ok(Session { client, connector, driver, unanswered: Arc::default() });
                    }
                    Ok(Err(error)) => convert(error),
                    Err(_) => Error::new(ErrorKind::Transient, format!("no answer within {} s", patience.as_secs())),
                };
            let lasting = error.kind != ErrorKind::Transient;
            failure = Some(match failure {
                Some(first) if first.message != error.message => error.at(format!("{}; then", first.message)),
                _ => error,
            });
            if !lasting {
                break;
            }
        }
        Err(failure.expect("there is at least one attempt").at(format!("cannot connect to Postgres at {self}")))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.config.get_hosts().first() {
            Some(Host::Tcp(name)) => f.write_str(name)?,
            #[cfg(unix)]
            Some(Host::Unix(folder)) => folder.display().fmt(f)?,
            None => self.config.get_hostaddrs()[0].fmt(f)?,
        }
        write!(f, ":{}", self.config.get_ports().first().unwrap_or(&5432))
    }
}

pub struct Session {
    pub client: Client,
    connector: Connector,
    driver: JoinHandle<()>,
    /// Set while the server is working for us.
    pub unanswered: Arc<AtomicBool>,
}

impl Session {
    pub async fn call<T>(&self, request: impl Future<Output = Result<T, tokio_postgres::Error>>) -> Result<T> {
        self.unanswered.store(true, Ordering::Relaxed);
        let reply = request.await;
        self.unanswered.store(false, Ordering::Relaxed);
        reply.map_err(convert)
    }

    /// Runs a query with text parameters, in one round trip.
    pub async fn rows(&self, sql: &str, values: &[&str]) -> Result<Vec<Row>> {
        let values: Vec<_> = values.iter().map(|value| (value as &(dyn ToSql + Sync), Type::TEXT)).collect();
        self.call(self.client.query_typed(sql, &values)).await
    }

    /// Runs statements in one round trip, and returns the first value that any of them selects.
    pub async fn first_value(&self, script: &str) -> Result<Option<String>> {
        Ok(self.call(self.client.simple_query(script)).await?.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(0).map(str::to_owned),
            _ => None,
        }))
    }

    pub async fn row(&self, sql: &str, values: &[&str]) -> Result<Row> {
        self.rows(sql, values).await?.pop().ok_or_else(|| Error::internal("a catalogue query gave no row"))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A server does not notice a closed connection while it sorts, builds an index or waits for a lock.
        if self.unanswered.load(Ordering::Relaxed) && tokio::runtime::Handle::try_current().is_ok() {
            let (token, connector) = (self.client.cancel_token(), self.connector.clone());
            CANCELLATIONS.spawn(async move { token.cancel_query(connector).await });
            // Left alone, the driver would read an abandoned COPY to its end.
            self.driver.abort();
        }
    }
}
