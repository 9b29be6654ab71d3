//! Cursor mode: reading only the rows whose cursor is near or past the highest value seen.

use std::sync::Mutex;

use chrono::{TimeDelta, Utc};
use dice_core::special::{FIRST_DAY, MICROS_PER_DAY};
use dice_core::{Cells, Column, Error, LogicalType, RecordBatch, Result, Schema, Value, Window, constant};
use dice_job_spec::{Lookback, TableSettings, nearest};
use dice_layer::Watermark;

use crate::Backfill;

/// More than the hour that a zoneless local time repeats when clocks go back.
const DEFAULT_SECONDS: u64 = 2 * 3600;
const DEFAULT_VALUES: u64 = 10_000;

/// A table's cursor column. Its values are handled as integers: days, microseconds, or a number's digits.
#[derive(Clone)]
pub struct Cursor {
    column: Column,
    position: usize,
    lookback: i128,
}

impl Cursor {
    pub fn of(settings: &TableSettings, schema: &Schema) -> Result<Self> {
        let name = settings
            .cursor
            .as_ref()
            .ok_or_else(|| Error::config("\"changes\": \"cursor\" needs \"cursor\", a column"))?;
        let position = schema.position(name).ok_or_else(|| {
            let error = Error::config(format!("the cursor is {name:?}, and the table has no such column"));
            match nearest(name, schema.columns.iter().map(|column| column.name.as_str())) {
                Some(near) => error.remedy(format!("did you mean {near:?}?")),
                None => error,
            }
        })?;
        let column = schema.columns[position].clone();
        let refuse = |why: &str| Error::config(format!("the cursor {name} is of type {}, {why}", column.logical));
        let seconds = || match settings.lookback {
            Some(Lookback::Values(1..)) => Err(refuse("so \"lookback\" is a duration such as \"10m\"")),
            Some(Lookback::Time(span)) => Ok(span.duration().as_secs()),
            other => Ok(other.map_or(DEFAULT_SECONDS, |_| 0)),
        };
        let values = || match settings.lookback {
            Some(Lookback::Time(_)) => Err(refuse("so \"lookback\" is a number of its values, such as 1000")),
            Some(Lookback::Values(values)) => Ok(i128::from(values)),
            None => Ok(DEFAULT_VALUES.into()),
        };
        let lookback = match column.logical {
            LogicalType::Timestamp | LogicalType::TimestampTz => i128::from(seconds()?) * 1_000_000,
            LogicalType::Date => seconds()?.div_ceil(86_400).into(),
            LogicalType::Int16 | LogicalType::Int32 | LogicalType::Int64 => values()?,
            LogicalType::Decimal { scale, .. } => values()?.saturating_mul(10_i128.pow(scale.into())),
            _ => {
                let error = refuse("and must be a timestamp, a date, an integer or a decimal");
                return Err(error.remedy("choose another, or give it such a type with \"types\""));
            }
        };
        Ok(Self { column, position, lookback })
    }

    fn number(value: Value) -> Option<i128> {
        match value {
            Value::Int16(number) => Some(number.into()),
            Value::Int32(number) | Value::Date(number) => Some(number.into()),
            Value::Int64(number) | Value::Timestamp(number) | Value::TimestampTz(number) => Some(number.into()),
            Value::Decimal { mantissa, .. } => Some(mantissa),
            _ => None,
        }
    }

    /// `None` for a time before the year 1, which databases spell in different ways.
    fn text(&self, number: i128) -> Option<String> {
        let is_ad = |per_day: i64| number >= i128::from(FIRST_DAY) * i128::from(per_day);
        let value = match self.column.logical {
            LogicalType::Date => Value::Date(number.try_into().ok().filter(|_| is_ad(1))?),
            LogicalType::Timestamp => Value::Timestamp(number.try_into().ok().filter(|_| is_ad(MICROS_PER_DAY))?),
            LogicalType::TimestampTz => Value::TimestampTz(number.try_into().ok().filter(|_| is_ad(MICROS_PER_DAY))?),
            LogicalType::Decimal { scale, .. } => Value::Decimal { mantissa: number, scale },
            _ => Value::Int64(number.try_into().ok()?),
        };
        Some(value.to_string())
    }

    fn parse(&self, text: &str) -> Option<i128> {
        let array = constant(&self.column.logical, text, 1).ok()?;
        Self::number(Cells::new(&self.column.logical, &array).get(0))
    }

    fn watermark(&self, stored: Option<&Watermark>) -> Option<i128> {
        self.parse(&stored.filter(|stored| stored.column == self.column.name)?.value)
    }

    /// `None` if there is no watermark to go by.
    pub fn window(&self, stored: Option<&Watermark>) -> Option<Window> {
        let from = self.text(self.watermark(stored)?.saturating_sub(self.lookback));
        Some(Window { column: self.column.clone(), from, to: None })
    }

    pub fn backfill(&self, Backfill { from, to }: &Backfill) -> Result<Window> {
        let bound = |text: &String| {
            let canonical = self.parse(text).and_then(|number| self.text(number));
            canonical.ok_or_else(|| {
                Error::config(format!(
                    "--backfill: {text:?} is not a value of {} ({})",
                    self.column.name, self.column.logical
                ))
            })
        };
        Ok(Window {
            column: self.column.clone(),
            from: from.as_ref().map(bound).transpose()?,
            to: to.as_ref().map(bound).transpose()?,
        })
    }

    /// Follows the highest value of a read, starting from `stored`.
    pub fn highest(&self, stored: Option<&Watermark>) -> Highest {
        // A row from the future must not carry the watermark past the rows to come. No zone is 14 hours ahead.
        let (now, anywhere) = (Utc::now().timestamp_micros(), (Utc::now() + TimeDelta::hours(14)).timestamp_micros());
        let limit = match self.column.logical {
            LogicalType::TimestampTz => now.into(),
            LogicalType::Timestamp => anywhere.into(),
            LogicalType::Date => (anywhere / MICROS_PER_DAY).into(),
            _ => i128::MAX,
        };
        Highest { cursor: self.clone(), limit, value: Mutex::new(self.watermark(stored)) }
    }
}

pub struct Highest {
    cursor: Cursor,
    limit: i128,
    value: Mutex<Option<i128>>,
}

impl Highest {
    pub fn add(&self, batch: &RecordBatch) {
        let cells = Cells::new(&self.cursor.column.logical, batch.column(self.cursor.position));
        let numbers = (0..batch.num_rows()).filter_map(|row| Cursor::number(cells.get(row)));
        let (highest, mut value) = (numbers.filter(|number| *number <= self.limit).max(), self.value.lock().unwrap());
        *value = highest.max(*value);
    }

    pub fn watermark(&self) -> Option<Watermark> {
        let value = self.cursor.text((*self.value.lock().unwrap())?)?;
        Some(Watermark { column: self.cursor.column.name.clone(), value })
    }
}
