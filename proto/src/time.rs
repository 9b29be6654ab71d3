use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

/// `google.protobuf.Timestamp`, which in JSON is RFC 3339.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, prost::Message, Serialize, Deserialize)]
#[serde(from = "DateTime<Utc>", into = "DateTime<Utc>")]
pub struct Time {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
    #[prost(int32, tag = "2")]
    pub nanos: i32,
}

impl From<DateTime<Utc>> for Time {
    fn from(time: DateTime<Utc>) -> Self {
        Self { seconds: time.timestamp(), nanos: time.timestamp_subsec_micros() as i32 * 1000 }
    }
}

impl From<Time> for DateTime<Utc> {
    /// Keeps to the years 1 to 9999, which are all that a Timestamp may hold.
    fn from(time: Time) -> Self {
        let seconds = time.seconds.clamp(-62_135_596_800, 253_402_300_799);
        Self::from_timestamp(seconds, time.nanos.clamp(0, 999_999_999) as u32).expect("clamped to a valid time")
    }
}
