use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use dice_core::{Error, Result};
use serde_json::Value;

use crate::{Account, Endpoint, Service};

/// The text of `${gcp-secret:NAME}`, read with Application Default Credentials. Blocks.
pub fn secret(name: &str) -> Result<String> {
    // On a thread of its own, since the caller may be inside a runtime.
    let fetch = || tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(access(name));
    let text = std::thread::scope(|scope| scope.spawn(fetch).join().expect("reading a secret does not panic"));
    text.map_err(|error| error.at(format!("secret {name}")))
}

async fn access(name: &str) -> Result<String> {
    let version = version_name(name, std::env::var("GOOGLE_CLOUD_PROJECT").ok().as_deref())?;
    let google = match version.split('/').collect::<Vec<_>>()[..] {
        [_, _, "locations", location, ..] => format!("https://secretmanager.{location}.rep.googleapis.com"),
        _ => "https://secretmanager.googleapis.com".to_owned(),
    };
    let endpoint =
        Endpoint::new(&std::env::var("DICE_SECRET_MANAGER_ENDPOINT").unwrap_or(google), &Account::default())?;
    let url = format!("{}/v1/{version}:access", endpoint.url);
    let reply: Value = Service::new(endpoint)?.call(|http| http.get(&url)).await?.json()?;
    let bytes = reply["payload"]["data"].as_str().and_then(|data| BASE64_STANDARD.decode(data).ok());
    bytes.and_then(|bytes| String::from_utf8(bytes).ok()).ok_or_else(|| Error::config("it is empty, or is not text"))
}

/// Completes a name with the default project and the latest version. The job file has checked its characters.
fn version_name(name: &str, project: Option<&str>) -> Result<String> {
    let name = match (name.starts_with("projects/"), project) {
        (true, _) => name.to_owned(),
        (false, Some(project)) => format!("projects/{project}/secrets/{name}"),
        (false, None) => {
            let remedy = format!("write projects/PROJECT/secrets/{name}, or set GOOGLE_CLOUD_PROJECT");
            return Err(Error::config("it names no project").remedy(remedy));
        }
    };
    Ok(if name.rsplit('/').nth(1) == Some("versions") { name } else { format!("{name}/versions/latest") })
}
