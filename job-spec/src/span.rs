use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A length of time in whole seconds, from one second to ten years.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(u32);

impl Span {
    const LONGEST: u64 = 3653 * 24 * 3600;

    pub const fn seconds(seconds: u32) -> Self {
        Self(seconds)
    }

    pub fn duration(self) -> Duration {
        Duration::from_secs(self.0.into())
    }
}

impl FromStr for Span {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // humantime reads `M` as months, which someone who meant minutes would learn too late.
        let parsed = humantime::parse_duration(text).ok().filter(|_| !text.contains('M'));
        let valid = parsed.filter(|span| span.subsec_nanos() == 0 && (1..=Self::LONGEST).contains(&span.as_secs()));
        valid
            .map(|span| Self(span.as_secs() as u32))
            .ok_or("expected whole seconds, up to ten years, written like \"30s\", \"15m\", \"1h30m\" or \"7d\"")
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut units = [(86_400, 'd'), (3600, 'h'), (60, 'm')].into_iter();
        let (size, unit) = units.find(|(size, _)| self.0.is_multiple_of(*size)).unwrap_or((1, 's'));
        write!(f, "{}{unit}", self.0 / size)
    }
}

impl TryFrom<String> for Span {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

impl JsonSchema for Span {
    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "description": "A duration such as `\"30s\"`, `\"1h30m\"` or `\"7d\"`." })
    }
}
