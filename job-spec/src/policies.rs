//! The values of the table settings that say how changes, new columns and bad rows are dealt with.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Span;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DiffInSource {
    /// Where that is cheaper than reading every row.
    #[default]
    Auto,
    /// Wherever it can, as when transfer costs money.
    Always,
    /// Every run reads every row.
    Never,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnSchemaChange {
    /// Columns are added and widened, and a dropped one stays as NULL.
    #[default]
    Evolve,
    /// Any change stops the table until `--full`.
    Fail,
    /// As `evolve`, but new columns are left out until `--full`.
    IgnoreNewColumns,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnBadRow {
    /// The table or the delivery fails, and names the row.
    Fail,
    /// The row is set aside with its reason, and keeps its last good version.
    Quarantine,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum Lookback {
    Time(Span),
    Values(u64),
}

impl TryFrom<Value> for Lookback {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        match text.parse() {
            Ok(values) => Ok(Self::Values(values)),
            Err(_) if humantime::parse_duration(&text).is_ok_and(|time| time.is_zero()) => Ok(Self::Values(0)),
            Err(_) => {
                text.parse().map(Self::Time).map_err(|_| "expected a duration such as \"10m\", or a whole number")
            }
        }
    }
}

impl From<Lookback> for Value {
    fn from(lookback: Lookback) -> Self {
        match lookback {
            Lookback::Time(span) => span.to_string().into(),
            Lookback::Values(values) => values.into(),
        }
    }
}

impl JsonSchema for Lookback {
    fn schema_name() -> Cow<'static, str> {
        "Lookback".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "integer"], "description": "A duration, or for a cursor that is a number, a number." })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Reconcile {
    Every(Span),
    Never,
}

impl TryFrom<String> for Reconcile {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.as_str() {
            "never" => Ok(Self::Never),
            _ => text.parse().map(Self::Every).map_err(|_| "expected a duration such as \"12h\", or \"never\""),
        }
    }
}

impl From<Reconcile> for String {
    fn from(reconcile: Reconcile) -> Self {
        match reconcile {
            Reconcile::Every(span) => span.to_string(),
            Reconcile::Never => "never".to_owned(),
        }
    }
}

impl JsonSchema for Reconcile {
    fn schema_name() -> Cow<'static, str> {
        "Reconcile".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "description": "A duration, or `\"never\"`." })
    }
}
