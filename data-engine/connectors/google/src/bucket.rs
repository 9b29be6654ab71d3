use std::sync::Arc;

use async_trait::async_trait;
use dice_core::{Error, ErrorKind, Result};
use futures::{StreamExt, TryStreamExt};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, CredentialProvider, ObjectStore};

use crate::{Account, Endpoint};

/// A folder of a Cloud Storage bucket.
#[derive(Clone)]
pub struct Bucket {
    /// Its paths start at the folder.
    pub store: Arc<dyn ObjectStore>,
    /// `gs://BUCKET/FOLDER`, without a slash at its end.
    pub url: String,
}

impl Bucket {
    /// Does not connect. The endpoint is the one given, or `$STORAGE_EMULATOR_HOST`, or else Google's.
    pub fn open(url: &str, endpoint: Option<&str>, account: &Account) -> Result<Self> {
        let (bucket, folder) = dice_job_spec::split_gcs_url(url).map_err(|why| Error::config(why).at(url))?;
        let endpoint = endpoint.map(str::to_owned).or_else(Self::emulator);
        let endpoint = Endpoint::new(endpoint.as_deref().unwrap_or("https://storage.googleapis.com"), account)?;
        let options = ClientOptions::new()
            .with_allow_http(endpoint.account.is_none())
            // An exported file may take minutes to arrive.
            .with_timeout_disabled()
            .with_read_timeout(std::time::Duration::from_secs(120));
        let store = GoogleCloudStorageBuilder::new()
            .with_bucket_name(bucket)
            .with_base_url(&endpoint.url)
            .with_client_options(options)
            .with_disable_bulk_delete(true)
            .with_skip_signature(endpoint.account.is_none())
            .with_credentials(Arc::new(account.clone()))
            .build()
            .map_err(store_error)?;
        let folder = Path::parse(folder).map_err(|error| Error::config(error).at(url))?;
        Ok(Self { store: Arc::new(PrefixStore::new(store, folder)), url: url.trim_end_matches('/').to_owned() })
    }

    /// Removes the files below a folder, as far as it can.
    pub async fn clear(&self, folder: &str) {
        let paths = self.store.list(Some(&folder.into())).map_ok(|file| file.location).boxed();
        self.store.delete_stream(paths).count().await;
    }

    /// The endpoint that the environment names, as Google's own clients read it.
    pub fn emulator() -> Option<String> {
        let host = std::env::var("STORAGE_EMULATOR_HOST").ok().filter(|host| !host.is_empty())?;
        Some(if host.contains("://") { host } else { format!("http://{host}") })
    }
}

#[async_trait]
impl CredentialProvider for Account {
    type Credential = GcpCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<GcpCredential>> {
        let failed = |failure| object_store::Error::Generic { store: "GCS", source: Box::new(Error::from(failure)) };
        let headers = self.headers().await.map_err(failed)?;
        let authorization = headers.get(reqwest::header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let bearer = authorization.unwrap_or_default().trim_start_matches("Bearer ").to_owned();
        Ok(Arc::new(GcpCredential { bearer }))
    }
}

pub fn store_error(error: object_store::Error) -> Error {
    let may_pass = matches!(error, object_store::Error::Generic { .. });
    Error::new(if may_pass { ErrorKind::Transient } else { ErrorKind::Refused }, error).at("Cloud Storage")
}
