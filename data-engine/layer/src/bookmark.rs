//! What a commit remembers of how its source was read, so that the next run can read less.

use chrono::{DateTime, Utc};
use dice_core::{Error, MAX_BUCKETS, Result, Segment, Summary, Tracking};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use crate::store::json;
use crate::{Draft, Table};

const MEMBERS_PER_SEGMENT: usize = 1 << 18;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bookmark {
    /// When every value was last read, as far as a later run needs to know.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compared_at: Option<DateTime<Utc>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub buckets: Option<Buckets>,
    /// How the last read went that had no checksums to compute.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pace: Option<Pace>,
    /// When checksums were last found to be slower than that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checksums_lost_at: Option<DateTime<Utc>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub watermark: Option<Watermark>,
    /// The rows in quarantine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejects: Option<Segment>,
    /// For a table made from another's changes: the last commit taken in, and the time that it was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follows: Option<(u64, DateTime<Utc>)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    pub millis: u64,
    /// While waiting for the source.
    pub bytes_per_second: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Watermark {
    pub column: String,
    /// The highest value seen, in its type's canonical text.
    pub value: String,
}

/// Each bucket's summary and rows. Only the last commit's are kept, and a run can do without them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Buckets {
    pub tracking: Tracking,
    summaries: Segment,
    members: Vec<Segment>,
}

/// Rows with consecutive ids that are in one bucket.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Members {
    pub first: u64,
    pub rows: u32,
    pub bucket: u32,
}

impl Members {
    pub fn ids(&self) -> std::ops::Range<u64> {
        self.first..self.first + u64::from(self.rows)
    }

    /// Adds a row to a list, in the last entry if it follows on from that.
    #[inline]
    pub fn push(list: &mut Vec<Self>, id: u64, bucket: u32) {
        match list.last_mut() {
            Some(last) if last.bucket == bucket && last.ids().end == id => last.rows += 1,
            _ => list.push(Self { first: id, rows: 1, bucket }),
        }
    }
}

/// A row that could not be read as its table's types.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reject {
    pub reason: String,
    /// Each column's text, or null.
    pub row: serde_json::Map<String, serde_json::Value>,
    /// The hash of its key, if that could be read.
    pub key: Option<(u64, u64)>,
}

fn encode(value: &impl Serialize) -> Result<bytes::Bytes> {
    postcard::to_stdvec(value).map(Into::into).map_err(Error::internal)
}

impl Buckets {
    /// Blocks as it writes.
    pub fn write(
        draft: &Draft,
        tracking: Tracking,
        summaries: &[Summary],
        members: impl Iterator<Item = Result<Members>>,
    ) -> Result<Self> {
        assert!(summaries.len() <= MAX_BUCKETS as usize);
        let put = |bytes| Handle::current().block_on(draft.put("buckets", bytes));
        let mut buckets = Self { tracking, summaries: put(encode(&summaries)?)?, members: Vec::new() };
        let mut members = members.peekable();
        while members.peek().is_some() {
            // As steps from the entry before, which are mostly a byte each.
            let (mut steps, mut last) = (Vec::new(), Members { first: 0, rows: 0, bucket: 0 });
            for entry in members.by_ref().take(MEMBERS_PER_SEGMENT) {
                let entry = entry?;
                steps.push((
                    entry.first as i64 - last.ids().end as i64,
                    entry.rows,
                    entry.bucket as i32 - last.bucket as i32,
                ));
                last = entry;
            }
            buckets.members.push(put(encode(&steps)?)?);
        }
        Ok(buckets)
    }

    pub async fn summaries(&self, table: &Table) -> Result<Vec<Summary>> {
        table.decode(&self.summaries).await
    }

    /// In no order. Blocks as it reads.
    pub fn members(&self, table: &Table) -> impl Iterator<Item = Result<Members>> + use<> {
        let table = table.clone();
        let read = move |segment: Segment| {
            let steps: Vec<(i64, u32, i32)> = Handle::current().block_on(table.decode(&segment))?;
            Ok(steps.into_iter().scan(Members { first: 0, rows: 0, bucket: 0 }, |last, (gap, rows, step)| {
                *last = Members {
                    first: last.ids().end.wrapping_add_signed(gap),
                    rows,
                    bucket: last.bucket.wrapping_add_signed(step),
                };
                Some(*last)
            }))
        };
        itertools::Itertools::flatten_ok(self.members.clone().into_iter().map(read))
    }

    /// For once a later commit has buckets of its own, or none.
    pub async fn remove(&self, table: &Table) {
        for segment in self.members.iter().chain([&self.summaries]) {
            let _ = table.folder.delete(&segment.path).await;
        }
    }
}

impl Table {
    async fn decode<T: DeserializeOwned>(&self, segment: &Segment) -> Result<T> {
        let bytes = self.folder.get_segment(segment).await?;
        postcard::from_bytes(&bytes).map_err(|_| self.folder.damaged(&segment.path, "is unreadable"))
    }

    pub async fn rejects(&self, bookmark: &Bookmark) -> Result<Vec<Reject>> {
        let Some(segment) = &bookmark.rejects else { return Ok(Vec::new()) };
        self.folder.parse(&segment.path, &self.folder.get_segment(segment).await?)
    }
}

impl Draft {
    pub async fn put_rejects(&self, rejects: &[Reject]) -> Result<Option<Segment>> {
        if rejects.is_empty() { Ok(None) } else { self.put("rejects", json(&rejects)).await.map(Some) }
    }
}
