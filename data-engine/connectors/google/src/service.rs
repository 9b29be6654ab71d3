//! Calls to a JSON API. Google's generated clients drop the `reason` of an error, by which alone BigQuery
//! tells a rate limit from a refusal, and cannot upload.

use std::time::Duration;

use bytes::Bytes;
use dice_core::{Error, Result};
use reqwest::header::HeaderMap;
use reqwest::{Client, RequestBuilder};
use serde::de::DeserializeOwned;

use crate::{Account, Backoff, Failure};

/// Where an API is, and who calls it.
#[derive(Debug, Clone)]
pub struct Endpoint {
    /// Without a slash at its end.
    pub url: String,
    /// `None` for an emulator, which gets no credentials.
    pub account: Option<Account>,
}

impl Endpoint {
    pub fn new(url: &str, account: &Account) -> Result<Self> {
        let is_emulator = dice_job_spec::is_emulator(url).map_err(|why| Error::config(why).at(url))?;
        Ok(Self { url: url.trim_end_matches('/').to_owned(), account: (!is_emulator).then(|| account.clone()) })
    }
}

pub struct Service {
    pub endpoint: Endpoint,
    http: Client,
}

/// A reply whose status is below 400.
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    body: Bytes,
}

impl Reply {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        serde_json::from_slice(&self.body).map_err(|error| Failure::local("unreadableReply", &error))
    }
}

impl Service {
    pub fn new(endpoint: Endpoint) -> Result<Self> {
        let mut http = Client::builder()
            .user_agent(concat!("dice/", env!("CARGO_PKG_VERSION")))
            // An upload's 308 is no redirection.
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(10))
            .timeout(Duration::from_secs(240));
        if endpoint.account.is_none() {
            http = http.no_proxy().tls_certs_only([]);
        }
        Ok(Self { endpoint, http: http.build().map_err(|error| Error::from(Failure::local("tls", &error)))? })
    }

    /// Makes a request, which must be safe to repeat, until it succeeds or fails for good.
    pub async fn call(&self, request: impl Fn(&Client) -> RequestBuilder) -> Result<Reply, Failure> {
        let mut backoff = Backoff::default();
        loop {
            match self.call_once(&request).await {
                Ok(reply) => return Ok(reply),
                Err(failure) => backoff.after(failure).await?,
            }
        }
    }

    pub async fn call_once(&self, request: impl FnOnce(&Client) -> RequestBuilder) -> Result<Reply, Failure> {
        let mut request = request(&self.http);
        if let Some(account) = &self.endpoint.account {
            request = request.headers(account.headers().await?);
        }
        // The URL of an upload is a capability.
        let broken = |error: reqwest::Error| {
            let reason = if error.is_connect() { "unreachable" } else { "connection" };
            let failure = Failure::local(reason, &error.without_url());
            Failure { message: format!("{}: {}", self.endpoint.url, failure.message), ..failure }
        };
        let response = request.send().await.map_err(broken)?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let body = response.bytes().await.map_err(broken)?;
        if status < 400 { Ok(Reply { status, headers, body }) } else { Err(Failure::of_reply(status, &body)) }
    }
}
