//! The gRPC API of `dice/v1/*.proto`, and the little that its clients and its server both need.

mod time;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
pub use time::Time;

#[allow(clippy::all)]
mod generated {
    tonic::include_proto!("dice.v1");
}
pub use generated::*;

/// For gRPC reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// The variables from which a worker learns where to report, and as whom.
pub const ENGINE_VARIABLE: &str = "DICE_ENGINE";
pub const RUN_TOKEN_VARIABLE: &str = "DICE_RUN_TOKEN";

pub const MAX_BATCH_JOBS: usize = 500;
pub const MAX_REQUEST_BYTES: usize = 4 << 20;

impl Status {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }

    pub fn word(self) -> String {
        self.as_str_name().to_lowercase()
    }
}

impl Problem {
    pub fn new(kind: &str, message: impl Into<String>) -> Self {
        Self { kind: kind.to_owned(), message: message.into(), remedy: None, hold: None }
    }

    pub fn with_remedy(self, remedy: &str) -> Self {
        Self { remedy: Some(remedy.to_owned()), ..self }
    }
}

impl std::fmt::Display for Problem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

impl TableRun {
    /// The table's error and its targets', each with the words that say where it happened.
    pub fn problems(&self) -> impl Iterator<Item = (String, &Problem)> {
        let own = self.error.iter().map(|error| (format!("table {}", self.name), error));
        let of_targets = self.targets.iter().filter_map(|target| Some((&target.name, target.error.as_ref()?)));
        own.chain(of_targets.map(|(target, error)| (format!("table {}: target {target}", self.name), error)))
    }
}

impl LogEntry {
    pub fn now(level: &str, message: impl Into<String>) -> Self {
        Self { time: Some(chrono::Utc::now().into()), level: level.to_owned(), message: message.into() }
    }
}

impl Folder {
    /// A folder as this machine sees it.
    pub fn here(path: &Path) -> std::io::Result<Self> {
        let path = path.canonicalize()?;
        let found = path.metadata()?;
        let born = found.created().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
        let identity = format!("{}:{}:{}", found.dev(), found.ino(), born.unwrap_or_default().as_secs());
        let path = path.into_os_string().into_string().map_err(|_| std::io::Error::other("the path is not UTF-8"))?;
        Ok(Self { path, identity })
    }
}

/// prost keeps an enum as a number, and JSON shows it by name.
fn by_name<E: TryFrom<i32> + Serialize + Default + PartialEq, S: Serializer>(
    value: &i32,
    to: S,
) -> Result<S::Ok, S::Error> {
    E::try_from(*value).ok().filter(|known| *known != E::default()).serialize(to)
}

fn from_name<'de, E: Into<i32> + Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<i32, D::Error> {
    Ok(Option::<E>::deserialize(from)?.map_or(0, E::into))
}
