//! The canonical text of a value.

use std::fmt::{self, Display, Formatter, Write};

use chrono::{Datelike, NaiveDate};

use crate::Value;
use crate::special::{DATE_INFINITY, DATE_NEG_INFINITY, MICROS_PER_DAY, TIMESTAMP_INFINITY, TIMESTAMP_NEG_INFINITY};

impl Value<'_> {
    /// The value as an error message shows it.
    pub fn abbreviated(&self) -> String {
        let text = self.to_string();
        let short: String = text.chars().take(60).collect();
        let ellipsis = if short.len() < text.len() { "…" } else { "" };
        if matches!(self, Value::Text(_)) { format!("{short:?}{ellipsis}") } else { format!("{short}{ellipsis}") }
    }

    /// An element of a list or a member of a struct, both of which are written as JSON.
    fn write_json(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Value::Null => f.write_str("null"),
            Value::Bool(_) | Value::Int16(_) | Value::Int32(_) | Value::Int64(_) | Value::Decimal { .. } => self.fmt(f),
            Value::List(..) | Value::Struct(..) => self.fmt(f),
            Value::Float32(number) if number.is_finite() => self.fmt(f),
            Value::Float64(number) if number.is_finite() => self.fmt(f),
            _ => serde_json::Value::String(self.to_string()).fmt(f),
        }
    }
}

impl Display for Value<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match *self {
            Value::Null => f.write_str("NULL"),
            Value::Bool(value) => write!(f, "{value}"),
            Value::Int16(value) => Value::Int64(value.into()).fmt(f),
            Value::Int32(value) => Value::Int64(value.into()).fmt(f),
            Value::Int64(value) => f.write_str(itoa::Buffer::new().format(value)),
            Value::Float32(value) if value.is_finite() => write!(f, "{value:?}"),
            Value::Float32(value) => Value::Float64(value.into()).fmt(f),
            Value::Float64(f64::INFINITY) => f.write_str("Infinity"),
            Value::Float64(f64::NEG_INFINITY) => f.write_str("-Infinity"),
            Value::Float64(value) => write!(f, "{value:?}"),
            Value::Decimal { mantissa, scale } => decimal(f, mantissa, scale.into()),
            Value::NotANumber => f.write_str("NaN"),
            Value::Text(text) => f.write_str(text),
            Value::Bytes(bytes) => write!(f, "\\x{}", hex::encode(bytes)),
            Value::Date(DATE_INFINITY) => f.write_str("infinity"),
            Value::Date(DATE_NEG_INFINITY) => f.write_str("-infinity"),
            Value::Date(days) => date(f, days.into(), |_| Ok(())),
            Value::Time(micros) => time(f, micros),
            Value::Timestamp(micros) => timestamp(f, micros, ""),
            Value::TimestampTz(micros) => timestamp(f, micros, "+00:00"),
            Value::Uuid(bytes) => uuid::Uuid::from_slice(bytes).map_err(|_| fmt::Error)?.fmt(f),
            Value::List(elements, ref range) => {
                f.write_char('[')?;
                for i in range.clone() {
                    f.write_str(if i > range.start { "," } else { "" })?;
                    elements.get(i).write_json(f)?;
                }
                f.write_char(']')
            }
            Value::Struct(members, row) => {
                for (i, (name, cells)) in members.iter().enumerate() {
                    write!(f, "{}{}:", if i == 0 { '{' } else { ',' }, serde_json::json!(name))?;
                    cells.get(row).write_json(f)?;
                }
                f.write_char('}')
            }
        }
    }
}

fn decimal(f: &mut Formatter<'_>, mantissa: i128, scale: usize) -> fmt::Result {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(mantissa.unsigned_abs());
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale));
    f.write_str(if mantissa < 0 { "-" } else { "" })?;
    f.write_str(if whole.is_empty() { "0" } else { whole })?;
    if scale > 0 { write!(f, ".{fraction:0>scale$}") } else { Ok(()) }
}

/// Writes the date, then `rest`, then the era where it is needed.
fn date(f: &mut Formatter<'_>, days: i64, rest: impl FnOnce(&mut Formatter<'_>) -> fmt::Result) -> fmt::Result {
    // The calendar repeats every 400 years, which reaches the years that chrono cannot hold.
    const DAYS_PER_400_YEARS: i64 = 146_097;
    let day = NaiveDate::from_epoch_days(days.rem_euclid(DAYS_PER_400_YEARS) as i32).ok_or(fmt::Error)?;
    let year = i64::from(day.year()) + 400 * days.div_euclid(DAYS_PER_400_YEARS);
    write!(f, "{:04}-{:02}-{:02}", if year > 0 { year } else { 1 - year }, day.month(), day.day())?;
    rest(f)?;
    f.write_str(if year > 0 { "" } else { " BC" })
}

fn time(f: &mut Formatter<'_>, micros: i64) -> fmt::Result {
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    write!(f, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
    if fraction > 0 { write!(f, ".{fraction:06}") } else { Ok(()) }
}

fn timestamp(f: &mut Formatter<'_>, micros: i64, zone: &str) -> fmt::Result {
    match micros {
        TIMESTAMP_INFINITY => f.write_str("infinity"),
        TIMESTAMP_NEG_INFINITY => f.write_str("-infinity"),
        _ => date(f, micros.div_euclid(MICROS_PER_DAY), |f| {
            f.write_char(' ')?;
            time(f, micros.rem_euclid(MICROS_PER_DAY))?;
            f.write_str(zone)
        }),
    }
}
