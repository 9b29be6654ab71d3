use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use dice_core::{Error, Result, fingerprint};
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::store::{FORMAT, Folder, json};
use crate::{Claim, Table};

const IDENTITY: &str = "layer.json";
const TEAM: &str = "team";
const TABLES: &str = "tables";

/// The store that holds the state of any number of jobs.
#[derive(Clone)]
pub struct Layer {
    folder: Folder,
    lease: Lease,
}

/// Fails once this process may no longer write.
pub type Lease = Arc<dyn Fn() -> Result<()> + Send + Sync>;

impl Layer {
    /// The store must honour create-if-absent.
    pub fn new(store: Arc<dyn ObjectStore>) -> Self {
        Self { folder: Folder::new(store), lease: Arc::new(|| Ok(())) }
    }

    /// Says where other systems find the store, so that a target can load the layer's files by itself.
    pub fn known_as(mut self, url: &str) -> Self {
        self.folder.store_url = Some(url.into());
        self
    }

    /// Makes every claim, commit and delivery depend on a lease.
    pub fn leased(self, lease: Lease) -> Self {
        Self { lease, ..self }
    }

    /// A layer in a local folder, which is created if missing. Every write is synced to disk.
    pub fn local(folder: &Path) -> Result<Self> {
        let place = format!("layer folder {}", folder.display());
        std::fs::create_dir_all(folder).map_err(|error| Error::from(error).at(&place))?;
        let store = LocalFileSystem::new_with_prefix(folder).map_err(|error| Error::config(error).at(&place))?;
        Ok(Self::new(Arc::new(store.with_fsync(true))))
    }

    pub fn job(&self, name: &str) -> JobLayer {
        JobLayer { folder: self.folder.child("jobs").child(name), name: name.to_owned(), lease: self.lease.clone() }
    }
}

/// One job's part of the layer.
#[derive(Clone)]
pub struct JobLayer {
    pub(crate) folder: Folder,
    pub(crate) lease: Lease,
    name: String,
}

#[derive(Serialize, Deserialize)]
struct Identity {
    format: u32,
    job: String,
    id: Uuid,
}

impl JobLayer {
    /// The id that this layer was given when the job first ran, if it has.
    pub async fn id(&self) -> Result<Option<Uuid>> {
        match self.folder.get_versioned::<Identity>(IDENTITY).await? {
            // On a file system that ignores case.
            Some(Identity { job, .. }) if job != self.name => {
                Err(Error::config(format!("job {} would share a layer folder with job {job}", self.name)))
            }
            found => Ok(found.map(|identity| identity.id)),
        }
    }

    /// The team that the job had when it last ran.
    pub async fn team(&self) -> Result<Option<String>> {
        self.folder.get(TEAM).await?.map_or(Ok(None), |bytes| self.folder.parse(TEAM, &bytes))
    }

    pub async fn set_team(&self, team: Option<&str>) -> Result<()> {
        self.folder.put(TEAM, json(&team)).await
    }

    /// Becomes the job's one writer. Whoever was that before can no longer commit.
    pub async fn claim(&self) -> Result<Claim> {
        loop {
            if let Some(id) = self.id().await? {
                return Claim::take(self, id).await;
            }
            self.folder
                .create(IDENTITY, &Identity { format: FORMAT, job: self.name.clone(), id: Uuid::new_v4() })
                .await?;
        }
    }

    pub fn table(&self, name: &str) -> Table {
        Table::new(self.folder.child(TABLES).child(&folder_name(name)))
    }

    /// Every table that has a folder, except those named.
    pub async fn tables_except(&self, names: &[&str]) -> Result<Vec<Table>> {
        let known: HashSet<_> = names.iter().map(|name| folder_name(name)).collect();
        let tables = self.folder.child(TABLES);
        let others = tables.list().await?.into_iter().filter(|name| !known.contains(name));
        Ok(others.map(|name| Table::new(tables.child(&name))).collect())
    }
}

/// The hash keeps names apart that differ only in case, or in characters that a path cannot have.
fn folder_name(table: &str) -> String {
    let readable: String = table.chars().take(64).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
    format!("{readable}-{}", &fingerprint(&table)[..16])
}
