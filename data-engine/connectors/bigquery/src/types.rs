//! How BigQuery's types and logical types map to each other.

use dice_core::{Error, ErrorKind, LogicalType, Result};
use google_cloud_bigquery_v2::model::TableFieldSchema as Field;
use itertools::Itertools;

use crate::api::Table;
use crate::sql::{quote, string};

/// NUMERIC has 29 digits before the point and 9 after; BIGNUMERIC has 38 and 38.
pub fn decimal_type(precision: u8, scale: u8) -> &'static str {
    if scale <= 9 && precision - scale <= 29 { "NUMERIC" } else { "BIGNUMERIC" }
}

/// The column that holds a logical type.
pub fn field(name: &str, logical: &LogicalType) -> Field {
    use LogicalType::*;
    let nullable = Field::new().set_name(name).set_mode("NULLABLE");
    nullable.clone().set_type(match logical {
        Bool => "BOOL",
        Int16 | Int32 | Int64 => "INT64",
        Float32 | Float64 => "FLOAT64",
        Decimal { precision, scale } => decimal_type(*precision, *scale),
        Numeric => "BIGNUMERIC",
        Text | Interval | Uuid => "STRING",
        Bytes => "BYTES",
        Date => "DATE",
        Time => "TIME",
        Timestamp => "DATETIME",
        TimestampTz => "TIMESTAMP",
        Json => "JSON",
        List(element) => return field(name, element).set_mode("REPEATED"),
        Struct(members) => {
            return nullable.set_type("RECORD").set_fields(members.iter().map(|(name, member)| field(name, member)));
        }
    })
}

/// The API answers with the names that legacy SQL had.
pub fn type_name(field: &Field) -> &str {
    match field.r#type.as_str() {
        "BOOLEAN" => "BOOL",
        "INTEGER" => "INT64",
        "FLOAT" => "FLOAT64",
        "RECORD" => "STRUCT",
        other => other,
    }
}

/// A column's type as SQL spells it, with all that decides which values it holds and which are equal.
pub fn declaration(field: &Field) -> String {
    let member = |member: &Field| {
        let constraint = if member.mode == "REQUIRED" { " NOT NULL" } else { "" };
        format!("{} {}{constraint}", quote(&member.name), declaration(member))
    };
    let mut sql = match type_name(field) {
        "STRUCT" => format!("STRUCT<{}>", field.fields.iter().map(member).join(", ")),
        name if field.precision > 0 => format!("{name}({}, {})", field.precision, field.scale),
        name if field.max_length > 0 => format!("{name}({})", field.max_length),
        name => name.to_owned(),
    };
    if let Some(collation) = field.collation.as_ref().filter(|collation| !collation.is_empty()) {
        sql = format!("{sql} COLLATE {}", string(collation));
    }
    if field.mode == "REPEATED" { format!("ARRAY<{sql}>") } else { sql }
}

/// The type that holds every value of a column.
pub fn logical(field: &Field) -> Result<LogicalType> {
    use LogicalType::*;
    let element = match type_name(field) {
        "BOOL" => Bool,
        "INT64" => Int64,
        "FLOAT64" => Float64,
        "NUMERIC" | "BIGNUMERIC" if field.precision > 0 => {
            LogicalType::decimal(field.precision as i32, field.scale as i32)
        }
        "NUMERIC" => LogicalType::decimal(38, 9),
        "BIGNUMERIC" => Numeric,
        "STRING" | "GEOGRAPHY" => Text,
        "BYTES" => Bytes,
        "DATE" => Date,
        "TIME" => Time,
        "DATETIME" => Timestamp,
        // Reading a finer one would drop its last digits.
        "TIMESTAMP" if field.timestamp_precision.unwrap_or(6) <= 6 => TimestampTz,
        "INTERVAL" => Interval,
        "JSON" => Json,
        "STRUCT" => Struct(
            field.fields.iter().map(|member| Ok((member.name.clone(), logical(member)?))).collect::<Result<_>>()?,
        ),
        "RANGE" => {
            let name = field.range_element_type.as_ref().map_or("", |element| &element.r#type);
            let bound = logical(&Field::new().set_name(&field.name).set_type(name))?;
            Struct(vec![("start".to_owned(), bound.clone()), ("end".to_owned(), bound)])
        }
        other => {
            let error = Error::new(ErrorKind::Schema, format!("dice cannot read this {other} column exactly"));
            let remedy = "leave it out with \"exclude_columns\", or cast it to STRING in a \"query\"";
            return Err(error.at(format!("column {}", field.name)).remedy(remedy));
        }
    };
    Ok(if field.mode == "REPEATED" { List(Box::new(element)) } else { element })
}

pub fn fields(table: &Table) -> &[Field] {
    table.schema.as_ref().map_or(&[], |schema| &schema.fields)
}

pub fn partitions_expire(table: &Table) -> bool {
    table.time_partitioning.as_ref().is_some_and(|partitions| partitions.expiration_ms > Some(0))
}

/// BigQuery ignores case in the names of columns.
pub fn find<'a>(fields: &'a [Field], name: &str) -> Option<&'a Field> {
    fields.iter().find(|field| field.name.eq_ignore_ascii_case(name))
}
