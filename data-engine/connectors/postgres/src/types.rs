//! How Postgres types and logical types map to each other.

use dice_core::LogicalType;
use tokio_postgres::types::{Kind, Type};

/// The binary format in which a column arrives.
#[derive(Debug, Clone, PartialEq)]
pub enum Wire {
    Bool,
    Int16,
    Int32,
    Int64,
    Float32,
    Float64,
    Decimal {
        nan: i128,
        scale: u8,
    },
    Date,
    Timestamp,
    Uuid,
    /// Text or bytes, as they are.
    Raw,
    /// A version byte, then text.
    Jsonb,
    /// Text, to be parsed as the column's type.
    Parsed,
    Array(Box<Wire>),
    /// A row's address, of which the page's number is kept, shifted.
    Page {
        shift: u32,
    },
}

/// A way to read a column.
pub struct Reading {
    pub logical: LogicalType,
    pub wire: Wire,
    /// What is selected, with `{}` for the column.
    pub expression: &'static str,
}

impl Reading {
    /// By the type's output function, from which a cast to text can differ. `IS NULL` would also be
    /// true of a composite whose fields are all NULL.
    pub fn text(logical: LogicalType) -> Self {
        let wire = if logical == LogicalType::Text { Wire::Raw } else { Wire::Parsed };
        Self { logical, wire, expression: "CASE num_nulls({}) WHEN 0 THEN concat({}) END" }
    }

    pub fn of(declared: &Type, modifier: i32, plain_money: bool) -> Self {
        let binary = |logical, wire| Self { logical, wire, expression: "{}" };
        let cast = |logical, expression| Self { logical, wire: Wire::Raw, expression };
        let decimal = |logical, expression, as_text| match logical {
            LogicalType::Decimal { precision, scale } => {
                let wire = Wire::Decimal { nan: dice_core::special::decimal_nan(precision), scale };
                Self { logical, wire, expression }
            }
            _ => cast(LogicalType::Numeric, as_text),
        };
        match (declared, declared.kind()) {
            (&Type::BOOL, _) => binary(LogicalType::Bool, Wire::Bool),
            (&Type::INT2, _) => binary(LogicalType::Int16, Wire::Int16),
            (&Type::INT4, _) => binary(LogicalType::Int32, Wire::Int32),
            (&Type::INT8, _) => binary(LogicalType::Int64, Wire::Int64),
            (&Type::FLOAT4, _) => binary(LogicalType::Float32, Wire::Float32),
            (&Type::FLOAT8, _) => binary(LogicalType::Float64, Wire::Float64),
            (&Type::NUMERIC, _) => decimal(numeric_type(modifier), "{}", "{}::text"),
            (&Type::MONEY, _) => {
                let logical = if plain_money { LogicalType::decimal(19, 2) } else { LogicalType::Numeric };
                decimal(logical, "{}::numeric", "{}::numeric::text")
            }
            (&Type::TEXT | &Type::VARCHAR | &Type::BPCHAR | &Type::NAME, _) | (_, Kind::Enum(_)) => {
                binary(LogicalType::Text, Wire::Raw)
            }
            (&Type::BYTEA, _) => binary(LogicalType::Bytes, Wire::Raw),
            (&Type::DATE, _) => binary(LogicalType::Date, Wire::Date),
            (&Type::TIME, _) => binary(LogicalType::Time, Wire::Int64),
            (&Type::TIMESTAMP, _) => binary(LogicalType::Timestamp, Wire::Timestamp),
            (&Type::TIMESTAMPTZ, _) => binary(LogicalType::TimestampTz, Wire::Timestamp),
            (&Type::INTERVAL, _) => cast(LogicalType::Interval, "{}::text"),
            (&Type::UUID, _) => binary(LogicalType::Uuid, Wire::Uuid),
            (&Type::JSON, _) => binary(LogicalType::Json, Wire::Raw),
            (&Type::JSONB, _) => binary(LogicalType::Json, Wire::Jsonb),
            (_, Kind::Domain(base)) => Self::of(base, -1, plain_money),
            // These two look like arrays, and are not written like them.
            (&Type::INT2_VECTOR | &Type::OID_VECTOR, _) => Self::text(LogicalType::Text),
            (_, Kind::Array(element)) => {
                let list = |logical, wire, expression| Self {
                    logical: LogicalType::List(Box::new(logical)),
                    wire: Wire::Array(Box::new(wire)),
                    expression,
                };
                match Self::of(element, modifier, plain_money) {
                    Self { logical: LogicalType::List(_), .. } => Self::text(LogicalType::Text),
                    Self { logical, wire, expression: "{}" } => list(logical, wire, "{}"),
                    Self { logical, expression: "{}::text", .. } => list(logical, Wire::Raw, "{}::text[]"),
                    _ => list(LogicalType::Text, Wire::Raw, "{}::text[]"),
                }
            }
            _ => Self::text(LogicalType::Text),
        }
    }
}

/// A modifier is 4 more than the precision shifted by 16 bits, with the scale as a signed 11-bit number.
fn numeric_type(modifier: i32) -> LogicalType {
    match modifier - 4 {
        packed @ 0.. => LogicalType::decimal(packed >> 16, ((packed & 0x7ff) ^ 1024) - 1024),
        _ => LogicalType::Numeric,
    }
}

/// The type for a column that brings none that this database has, spelled as `format_type` spells it.
pub fn declaration(logical: &LogicalType) -> String {
    use LogicalType::*;
    match logical {
        Bool => "boolean",
        Int16 => "smallint",
        Int32 => "integer",
        Int64 => "bigint",
        Float32 => "real",
        Float64 => "double precision",
        Decimal { precision, scale } => return format!("numeric({precision},{scale})"),
        Numeric => "numeric",
        Text => "text",
        Bytes => "bytea",
        Date => "date",
        Time => "time without time zone",
        Timestamp => "timestamp without time zone",
        TimestampTz => "timestamp with time zone",
        Interval => "interval",
        Uuid => "uuid",
        // jsonb would reorder keys and drop repeated ones.
        Json | Struct(_) => "json",
        List(element) if matches!(**element, Struct(_) | List(_)) => "json",
        List(element) => return format!("{}[]", declaration(element)),
    }
    .to_owned()
}

/// Whether dice can write the binary format of a column of type `declared` from values of `logical`.
pub fn writes_binary(logical: &LogicalType, declared: &str) -> bool {
    let base = declared.split('(').next().unwrap_or_default();
    !declared.ends_with("[]")
        && match logical {
            LogicalType::Numeric | LogicalType::Interval | LogicalType::List(_) | LogicalType::Struct(_) => false,
            LogicalType::Text => ["text", "character varying", "character", "bpchar"].contains(&base),
            LogicalType::Decimal { .. } => base == "numeric",
            _ => true,
        }
}
