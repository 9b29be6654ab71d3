//! The few object store operations that the layer needs, with dice's errors.

use std::sync::Arc;

use bytes::Bytes;
use dice_core::{Error, ErrorKind, Result, Segment};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use twox_hash::XxHash3_64;

/// The version of everything stored in the layer, the row hash included.
pub(crate) const FORMAT: u32 = 1;

/// A folder of an object store.
#[derive(Clone)]
pub(crate) struct Folder {
    store: Arc<dyn ObjectStore>,
    root: Path,
    /// What other systems call the store.
    pub store_url: Option<Arc<str>>,
}

impl Folder {
    pub fn new(store: Arc<dyn ObjectStore>) -> Self {
        Self { store, root: Path::default(), store_url: None }
    }

    pub fn child(&self, name: &str) -> Self {
        Self { root: self.path(name), ..self.clone() }
    }

    pub fn url(&self, name: &str) -> Option<String> {
        self.store_url.as_ref().map(|url| format!("{url}/{}", self.path(name)))
    }

    fn path(&self, name: &str) -> Path {
        self.root.parts().chain(name.split('/').map(Into::into)).collect()
    }

    pub async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        match async { self.store.get(&self.path(name)).await?.bytes().await }.await {
            Ok(bytes) => Ok(Some(bytes)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(failed(error)),
        }
    }

    pub async fn put(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.store.put(&self.path(name), bytes.into()).await.map(drop).map_err(failed)
    }

    /// Writes an object unless it exists, and says whether it now holds `value`, which must be unique to
    /// this call: a store that retries may report our own first attempt as already there.
    pub async fn create(&self, name: &str, value: &impl Serialize) -> Result<bool> {
        let bytes = json(value);
        match self.store.put_opts(&self.path(name), bytes.clone().into(), PutMode::Create.into()).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(self.get(name).await? == Some(bytes)),
            Err(error) => Err(failed(error)),
        }
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        match self.store.delete(&self.path(name)).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(failed(error)),
        }
    }

    /// The names of the objects and folders directly in this one.
    pub async fn list(&self) -> Result<Vec<String>> {
        let listing = self.store.list_with_delimiter(Some(&self.root)).await.map_err(failed)?;
        let paths = listing.objects.into_iter().map(|object| object.location).chain(listing.common_prefixes);
        Ok(paths.filter_map(|path| path.filename().map(str::to_owned)).collect())
    }

    /// Reads a JSON object that has a `format` member.
    pub async fn get_versioned<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        #[derive(serde::Deserialize)]
        struct Versioned {
            format: u32,
        }
        let Some(bytes) = self.get(name).await? else { return Ok(None) };
        let Versioned { format } = self.parse(name, &bytes)?;
        if format > FORMAT {
            let message = format!("layer file {} has format {format}; this dice reads up to {FORMAT}", self.path(name));
            return Err(Error::new(ErrorKind::Refused, message).remedy("upgrade dice"));
        }
        self.parse(name, &bytes).map(Some)
    }

    pub fn parse<T: DeserializeOwned>(&self, name: &str, bytes: &[u8]) -> Result<T> {
        serde_json::from_slice(bytes).map_err(|error| self.damaged(name, &format!("is unreadable ({error})")))
    }

    pub async fn put_segment(&self, path: String, bytes: Bytes) -> Result<Segment> {
        let segment = Segment { bytes: bytes.len() as u64, checksum: checksum(&bytes), path };
        self.put(&segment.path, bytes).await?;
        Ok(segment)
    }

    pub async fn get_segment(&self, segment: &Segment) -> Result<Bytes> {
        match self.get(&segment.path).await? {
            Some(bytes) if checksum(&bytes) == segment.checksum => Ok(bytes),
            Some(_) => Err(self.damaged(&segment.path, "does not match its checksum")),
            None => Err(self.damaged(&segment.path, "is missing")),
        }
    }

    pub fn damaged(&self, name: &str, what: &str) -> Error {
        let remedy = match name.ends_with(".json") {
            true => "restore it from a backup, or remove the folder it is in",
            false => "restore it from a backup, or reload the table with --full",
        };
        Error::new(ErrorKind::Damaged, format!("layer file {} {what}", self.path(name))).remedy(remedy)
    }
}

pub(crate) fn json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("plain data serialises").into()
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", XxHash3_64::oneshot(bytes))
}

fn failed(error: object_store::Error) -> Error {
    use object_store::Error::*;
    let lasting = matches!(error, PermissionDenied { .. } | Unauthenticated { .. } | InvalidPath { .. });
    Error::new(if lasting { ErrorKind::Refused } else { ErrorKind::Transient }, error).at("layer")
}
