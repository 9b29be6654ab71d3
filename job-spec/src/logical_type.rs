use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// What a column holds, whichever system it came from. Its spelling is stored in the layer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum LogicalType {
    Bool,
    Int16,
    Int32,
    Int64,
    Float32,
    Float64,
    /// At most 38 digits, of which `scale` follow the point.
    Decimal {
        precision: u8,
        scale: u8,
    },
    /// A decimal with any number of digits.
    Numeric,
    Text,
    Bytes,
    Date,
    Time,
    /// A wall-clock time in no zone.
    Timestamp,
    /// An instant.
    TimestampTz,
    Interval,
    Uuid,
    Json,
    List(Box<LogicalType>),
    /// One or more named members, in order.
    Struct(Vec<(String, LogicalType)>),
}

const PLAIN: [(&str, LogicalType); 16] = [
    ("bool", LogicalType::Bool),
    ("int16", LogicalType::Int16),
    ("int32", LogicalType::Int32),
    ("int64", LogicalType::Int64),
    ("float32", LogicalType::Float32),
    ("float64", LogicalType::Float64),
    ("numeric", LogicalType::Numeric),
    ("text", LogicalType::Text),
    ("bytes", LogicalType::Bytes),
    ("date", LogicalType::Date),
    ("time", LogicalType::Time),
    ("timestamp", LogicalType::Timestamp),
    ("timestamptz", LogicalType::TimestampTz),
    ("interval", LogicalType::Interval),
    ("uuid", LogicalType::Uuid),
    ("json", LogicalType::Json),
];

const SQL_SPELLINGS: [(&str, LogicalType); 12] = [
    ("boolean", LogicalType::Bool),
    ("smallint", LogicalType::Int16),
    ("int", LogicalType::Int32),
    ("integer", LogicalType::Int32),
    ("bigint", LogicalType::Int64),
    ("real", LogicalType::Float32),
    ("float", LogicalType::Float64),
    ("double", LogicalType::Float64),
    ("decimal", LogicalType::Numeric),
    ("string", LogicalType::Text),
    ("varchar", LogicalType::Text),
    ("datetime", LogicalType::Timestamp),
];

impl LogicalType {
    /// The type for a declared precision and scale: `Numeric` where no fixed decimal fits.
    pub fn decimal(precision: i32, scale: i32) -> Self {
        let digits = (precision - scale).max(0) + scale.max(0);
        match digits {
            1..=38 => Self::Decimal { precision: digits as u8, scale: scale.max(0) as u8 },
            _ => Self::Numeric,
        }
    }

    /// Whether every value of `self` is also a value of `wider`.
    pub fn fits_in(&self, wider: &Self) -> bool {
        use LogicalType::*;
        match (self, wider) {
            (a, b) if a == b => true,
            (Int16, Int32 | Int64) | (Int32, Int64) | (Float32, Float64) => true,
            (Int16 | Int32 | Int64 | Decimal { .. }, Numeric) => true,
            (List(a), List(b)) => a.fits_in(b),
            (Struct(a), Struct(b)) => {
                a.iter().all(|(name, a)| b.iter().any(|(other, b)| name == other && a.fits_in(b)))
            }
            (_, Text) => true,
            (_, Decimal { precision, scale }) => {
                self.digits().is_some_and(|(whole, fraction)| whole <= precision - scale && fraction <= *scale)
            }
            _ => false,
        }
    }

    /// Whether this type, or any that it is made of, passes a test.
    pub fn contains(&self, test: &dyn Fn(&Self) -> bool) -> bool {
        test(self)
            || match self {
                Self::List(element) => element.contains(test),
                Self::Struct(members) => members.iter().any(|(_, member)| member.contains(test)),
                _ => false,
            }
    }

    /// Digits before and after the point, for exact numbers of a fixed size.
    fn digits(&self) -> Option<(u8, u8)> {
        match self {
            Self::Int16 => Some((5, 0)),
            Self::Int32 => Some((10, 0)),
            Self::Int64 => Some((19, 0)),
            Self::Decimal { precision, scale } => Some((precision - scale, *scale)),
            _ => None,
        }
    }

    fn spellings() -> String {
        PLAIN.iter().fold("`decimal(P,S)`".to_owned(), |all, (name, _)| format!("{all}, `{name}`"))
    }

    /// Reads the type at the start of `text`, and returns what follows it. A member's name is a JSON string.
    fn parse_nested(text: &str, depth_left: u8) -> Option<(Self, &str)> {
        if let Some(inner) = text.strip_prefix("list<") {
            let (element, rest) = Self::parse_nested(inner, depth_left.checked_sub(1)?)?;
            return Some((Self::List(Box::new(element)), rest.strip_prefix('>')?));
        }
        let Some(mut rest) = text.strip_prefix("struct<") else {
            let (scalar, rest) = text.split_at(text.find([';', '>']).unwrap_or(text.len()));
            return Some((Self::parse_scalar(&scalar.trim().to_ascii_lowercase())?, rest));
        };
        let mut members = Vec::new();
        loop {
            let mut names = serde_json::Deserializer::from_str(rest).into_iter::<String>();
            let name = names.next()?.ok()?;
            let (member, after) =
                Self::parse_nested(rest[names.byte_offset()..].trim_start(), depth_left.checked_sub(1)?)?;
            members.push((name, member));
            match after.strip_prefix(';') {
                Some(more) => rest = more,
                None => return Some((Self::Struct(members), after.strip_prefix('>')?)),
            }
        }
    }

    fn parse_scalar(text: &str) -> Option<Self> {
        if let Some(sizes) = text.strip_prefix("decimal(").or_else(|| text.strip_prefix("numeric(")) {
            let sizes = sizes.strip_suffix(')')?;
            let (precision, scale) = sizes.split_once(',').unwrap_or((sizes, "0"));
            let (precision, scale): (u16, u16) = (precision.trim().parse().ok()?, scale.trim().parse().ok()?);
            return (precision > 0 && scale <= precision).then(|| Self::decimal(precision.into(), scale.into()));
        }
        PLAIN.into_iter().chain(SQL_SPELLINGS).find(|(name, _)| *name == text).map(|(_, found)| found)
    }
}

impl FromStr for LogicalType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse_nested(text.trim(), 64)
            .and_then(|(logical, rest)| rest.is_empty().then_some(logical))
            .ok_or_else(|| format!("`{text}` is not a type; use one of {}", Self::spellings()))
    }
}

impl fmt::Display for LogicalType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(f, "decimal({precision},{scale})"),
            Self::List(element) => write!(f, "list<{element}>"),
            Self::Struct(members) => {
                let members: Vec<_> =
                    members.iter().map(|(name, member)| format!("{} {member}", serde_json::json!(name))).collect();
                write!(f, "struct<{}>", members.join("; "))
            }
            plain => f.write_str(PLAIN.iter().find(|(_, other)| other == plain).expect("every plain type is listed").0),
        }
    }
}

impl TryFrom<String> for LogicalType {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<LogicalType> for String {
    fn from(logical: LogicalType) -> Self {
        logical.to_string()
    }
}

impl JsonSchema for LogicalType {
    fn schema_name() -> Cow<'static, str> {
        "Type".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "description": format!("One of {}.", Self::spellings()) })
    }
}

#[cfg(test)]
mod tests {
    use super::LogicalType::{self, *};

    #[test]
    fn a_nested_type_is_read_back_whatever_its_members_are_called() {
        let inner = Struct(vec![("a\"; B>".into(), LogicalType::decimal(5, 2)), ("list<".into(), List(Json.into()))]);
        let outer = Struct(vec![("x".into(), List(inner.into())), ("Y".into(), Date)]);
        assert_eq!(outer.to_string().parse(), Ok(outer));
        for broken in ["struct<>", "list<date>>", "struct<a date>", &"list<".repeat(100_000)] {
            assert!(broken.parse::<LogicalType>().is_err());
        }
    }
}
