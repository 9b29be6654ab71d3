use std::ops::{Deref, DerefMut, Range};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use roaring::RoaringTreemap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A set of row ids. The layer gives each version of each row an id, which it keeps for life.
/// Stored as base64 of the portable 64-bit Roaring format.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RowIds(RoaringTreemap);

impl RowIds {
    pub fn and(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    pub fn or(&self, other: &Self) -> Self {
        Self(&self.0 | &other.0)
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }

    pub fn add(&mut self, other: &Self) {
        self.0 |= &other.0;
    }
}

impl Deref for RowIds {
    type Target = RoaringTreemap;

    fn deref(&self) -> &RoaringTreemap {
        &self.0
    }
}

impl DerefMut for RowIds {
    fn deref_mut(&mut self) -> &mut RoaringTreemap {
        &mut self.0
    }
}

impl From<Range<u64>> for RowIds {
    fn from(range: Range<u64>) -> Self {
        let mut ids = Self::default();
        ids.insert_range(range);
        ids
    }
}

impl FromIterator<u64> for RowIds {
    fn from_iter<I: IntoIterator<Item = u64>>(ids: I) -> Self {
        Self(ids.into_iter().collect())
    }
}

impl Serialize for RowIds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut compact = self.0.clone();
        compact.optimize();
        let mut bytes = Vec::with_capacity(compact.serialized_size());
        compact.serialize_into(&mut bytes).map_err(serde::ser::Error::custom)?;
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }
}

impl<'de> Deserialize<'de> for RowIds {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)?;
        RoaringTreemap::deserialize_from(bytes.as_slice()).map(Self).map_err(serde::de::Error::custom)
    }
}
