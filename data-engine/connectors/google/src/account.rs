use std::sync::Arc;

use dice_core::{Error, Result, Secret};
use google_cloud_auth::credentials::service_account::AccessSpecifier;
use google_cloud_auth::credentials::{
    self, CacheableResource, Credentials, external_account, impersonated, service_account, user_account,
};
use reqwest::header::HeaderMap;
use serde_json::Value;
use tokio::sync::OnceCell;

use crate::Failure;

const SCOPES: [&str; 1] = ["https://www.googleapis.com/auth/cloud-platform"];

/// Whom dice acts as. The default is Application Default Credentials, which are looked for only once a call
/// needs them.
#[derive(Debug, Clone, Default)]
pub struct Account {
    /// The JSON of a key file.
    key: Option<Secret>,
    /// A service account to act as.
    impersonate: Option<String>,
    credentials: Arc<OnceCell<Credentials>>,
}

impl Account {
    pub fn new(key: Option<Secret>, impersonate: Option<String>) -> Self {
        Self { key, impersonate, credentials: Arc::default() }
    }

    pub async fn credentials(&self) -> Result<&Credentials> {
        self.credentials.get_or_try_init(async || self.build()).await
    }

    fn build(&self) -> Result<Credentials> {
        let own = match &self.key {
            Some(key) => from_key(key)?,
            None => credentials::Builder::default()
                .with_scopes(SCOPES)
                .build()
                .map_err(|error| Error::config(error).at("Application Default Credentials"))?,
        };
        let Some(principal) = &self.impersonate else { return Ok(own) };
        let builder = impersonated::Builder::from_source_credentials(own).with_target_principal(principal);
        builder.with_scopes(SCOPES).build().map_err(|error| Error::config(error).at("\"impersonate\""))
    }

    /// The headers that authorise a call.
    pub(crate) async fn headers(&self) -> Result<HeaderMap, Failure> {
        let credentials = self.credentials().await.map_err(|error| Failure::local("credentials", &error))?;
        match credentials.headers(Default::default()).await {
            Ok(CacheableResource::New { data, .. }) => Ok(data),
            Ok(CacheableResource::NotModified) => unreachable!("no cached version was named"),
            Err(error) => Err(Failure::local(if error.is_transient() { "unreachable" } else { "credentials" }, &error)),
        }
    }
}

/// The causes of errors are left out, since they may quote the key.
fn from_key(key: &Secret) -> Result<Credentials> {
    let invalid = || {
        Error::config("\"credentials\" is not a Google credentials file")
            .remedy("give the JSON of a service account key, a user's or an external account, or an impersonation")
    };
    let json: Value = serde_json::from_str(key.expose()).map_err(|_| invalid())?;
    match json["type"].as_str() {
        Some("service_account") => {
            service_account::Builder::new(json).with_access_specifier(AccessSpecifier::from_scopes(SCOPES)).build()
        }
        Some("authorized_user") => user_account::Builder::new(json).with_scopes(SCOPES).build(),
        Some("external_account") => external_account::Builder::new(json).with_scopes(SCOPES).build(),
        Some("impersonated_service_account") => impersonated::Builder::new(json).with_scopes(SCOPES).build(),
        _ => return Err(invalid()),
    }
    .map_err(|_| invalid())
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;

    use dice_job_spec::Template;
    use object_store::CredentialProvider;
    use serde_json::json;

    use super::*;

    /// The URL of a server that answers one request.
    fn answering(reply: Value) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut client, reply) = (listener.accept().unwrap().0, reply.to_string());
            assert!(client.read(&mut [0; 4096]).unwrap() > 0);
            write!(client, "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{reply}", reply.len())
                .unwrap();
            let _ = client.read_to_end(&mut Vec::new());
        });
        url
    }

    fn account(key: Value) -> Account {
        Account::new(Some(dice_core::resolve(&Template::new(key.to_string()), "".as_ref()).unwrap()), None)
    }

    #[tokio::test]
    async fn a_key_file_gives_the_token_for_calls_and_for_buckets() {
        let user = || {
            let token_uri = answering(json!({ "access_token": "users", "token_type": "Bearer", "expires_in": 3600 }));
            json!({ "type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c", "token_uri": token_uri })
        };
        assert_eq!(account(user()).headers().await.unwrap()["authorization"], "Bearer users");

        let url = answering(json!({ "accessToken": "robots", "expireTime": "2999-01-01T00:00:00Z" }));
        let url = format!("{url}/v1/projects/-/serviceAccounts/robot@example.com:generateAccessToken");
        let key = json!({ "type": "impersonated_service_account", "service_account_impersonation_url": url, "source_credentials": user() });
        assert_eq!(account(key).get_credential().await.unwrap().bearer, "robots");
    }

    #[tokio::test]
    async fn a_broken_key_is_never_quoted() {
        for key in
            [json!("canary"), json!({ "type": "canary" }), json!({ "type": "external_account", "scopes": "canary" })]
        {
            let shown = Error::from(account(key).headers().await.unwrap_err()).to_string();
            assert!(shown.contains("not a Google credentials file") && !shown.contains("canary"), "{shown}");
        }
    }
}
