//! Arrow as BigQuery sends or exports it, into the encoding and the batch sizes of the data engine. Types come
//! from the table's schema, since an export writes TIMESTAMP and DATETIME alike.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, ListArray, PrimitiveArray, RecordBatch, StringArray, StructArray};
use arrow_buffer::{OffsetBuffer, i256};
use arrow_schema::{DataType, IntervalUnit, TimeUnit};
use dice_core::{BATCH_BYTES, BATCH_ROWS, Error, ErrorKind, Result, Schema, batch_bytes};

pub fn batches(schema: &Schema, sent: RecordBatch) -> impl Iterator<Item = Result<RecordBatch>> + use<> {
    let (arrow, mut start) = (schema.arrow(), 0);
    std::iter::from_fn(move || {
        let mut rows = BATCH_ROWS.min(sent.num_rows() - start);
        while rows > 1 && batch_bytes(&sent.slice(start, rows)) > BATCH_BYTES {
            rows /= 2;
        }
        let slice = (rows > 0).then(|| sent.slice(start, rows))?;
        start += rows;
        let column = |field: &arrow_schema::FieldRef| {
            slice.column_by_name(field.name()).and_then(|array| conform(array, field.data_type())).ok_or_else(|| {
                Error::new(ErrorKind::Conflict, format!("column {} is not what the table's schema said", field.name()))
            })
        };
        let columns = arrow.fields().iter().map(column).collect::<Result<_>>();
        Some(columns.and_then(|columns| Ok(RecordBatch::try_new(arrow.clone(), columns)?)))
    })
}

/// `None` if the values are not exactly values of the wanted type.
fn conform(array: &ArrayRef, wanted: &DataType) -> Option<ArrayRef> {
    Some(match (array.data_type(), wanted) {
        // A slice of a list would carry all elements of its block along. No array of BigQuery's is NULL.
        (DataType::List(_), DataType::List(field)) => {
            let lists = array.as_list::<i32>();
            let (first, end) = (lists.offsets()[0] as usize, lists.offsets()[lists.len()] as usize);
            let elements = conform(&lists.values().slice(first, end - first), field.data_type())?;
            Arc::new(ListArray::new(
                field.clone(),
                OffsetBuffer::from_lengths(lists.offsets().lengths()),
                elements,
                None,
            ))
        }
        (DataType::Struct(sent), DataType::Struct(fields)) if sent.len() == fields.len() => {
            let members = array.as_struct().columns().iter().zip(fields);
            let members = members.map(|(member, field)| conform(member, field.data_type())).collect::<Option<_>>()?;
            Arc::new(StructArray::new(fields.clone(), members, array.nulls().cloned()))
        }
        (sent, _) if sent == wanted => array.clone(),
        // An emulator's integers can be narrower than BigQuery's.
        (DataType::Int32, DataType::Int64) => {
            Arc::new(array.as_primitive::<Int32Type>().unary::<_, Int64Type>(i64::from))
        }
        (DataType::Timestamp(TimeUnit::Microsecond, _), DataType::Timestamp(_, zone)) => {
            Arc::new(array.as_primitive::<TimestampMicrosecondType>().clone().with_timezone_opt(zone.clone()))
        }
        (DataType::Decimal128(_, scale), _) => {
            decimals(array.as_primitive::<Decimal128Type>(), i256::from_i128, *scale, wanted)?
        }
        (DataType::Decimal256(_, scale), _) => decimals(array.as_primitive::<Decimal256Type>(), |n| n, *scale, wanted)?,
        (DataType::Interval(IntervalUnit::MonthDayNano), DataType::Utf8) => {
            let intervals = array.as_primitive::<IntervalMonthDayNanoType>().iter();
            Arc::new(intervals.map(|value| value.map(interval)).collect::<StringArray>())
        }
        _ => return None,
    })
}

fn decimals<T: ArrowPrimitiveType>(
    array: &PrimitiveArray<T>,
    widen: impl Fn(T::Native) -> i256,
    scale: i8,
    wanted: &DataType,
) -> Option<ArrayRef> {
    let (DataType::Decimal64(precision, to) | DataType::Decimal128(precision, to)) = *wanted else {
        let texts = array.iter().map(|value| Some(decimal_text(widen(value?), scale as usize)));
        return (*wanted == DataType::Utf8).then(|| Arc::new(texts.collect::<StringArray>()) as ArrayRef);
    };
    let factor = i256::from_i128(10).checked_pow(scale.abs_diff(to).into())?;
    let limit = 10_u128.pow(precision.into());
    let rescale = |value| {
        let value = widen(value);
        let exact = match scale.cmp(&to) {
            std::cmp::Ordering::Equal => Some(value),
            std::cmp::Ordering::Less => value.checked_mul(factor),
            std::cmp::Ordering::Greater => (value % factor == i256::ZERO).then(|| value / factor),
        };
        exact.and_then(i256::to_i128).filter(|mantissa| mantissa.unsigned_abs() < limit).ok_or(())
    };
    Some(if matches!(wanted, DataType::Decimal64(..)) {
        Arc::new(
            array
                .try_unary::<_, Decimal64Type, _>(|n| rescale(n).map(|n| n as i64))
                .ok()?
                .with_data_type(wanted.clone()),
        )
    } else {
        Arc::new(array.try_unary::<_, Decimal128Type, _>(rescale).ok()?.with_data_type(wanted.clone()))
    })
}

/// Without zeros at the end, as BigQuery shows it.
fn decimal_text(mantissa: i256, scale: usize) -> String {
    let signed = mantissa.to_string();
    let digits = format!("{:0>width$}", signed.trim_start_matches('-'), width = scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    let (sign, fraction) = (if mantissa.is_negative() { "-" } else { "" }, fraction.trim_end_matches('0'));
    format!("{sign}{whole}{}{fraction}", if fraction.is_empty() { "" } else { "." })
}

/// As Postgres writes one, with a sign on each part.
fn interval(value: IntervalMonthDayNano) -> String {
    let clock = dice_core::Value::Time((value.nanoseconds / 1000).abs());
    format!("{:+} mons {:+} days {}{clock}", value.months, value.days, if value.nanoseconds < 0 { '-' } else { '+' })
}

#[cfg(test)]
mod tests {
    use arrow_array::Decimal256Array;
    use dice_core::{Cells, LogicalType};

    use super::*;

    #[test]
    fn a_wide_decimal_arrives_exactly_or_not_at_all() {
        let sent = |mantissa| {
            Arc::new(Decimal256Array::from(vec![mantissa]).with_data_type(DataType::Decimal256(76, 38))) as ArrayRef
        };
        let text = |mantissa| conform(&sent(mantissa), &DataType::Utf8).unwrap().as_string::<i32>().value(0).to_owned();
        assert_eq!(text(i256::MIN), "-578960446186580977117854925043439539266.34992332820282019728792003956564819968");
        assert_eq!(text(i256::ZERO), "0");
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let cents = random.i64(-999_999_999_999..=999_999_999_999) / 10_i64.pow(random.u32(0..12));
            let mantissa = i256::from_i128(cents.into()) * i256::from_i128(10_i128.pow(36));
            let narrow = conform(&sent(mantissa), &DataType::Decimal64(12, 2)).unwrap();
            let shown = Cells::new(&LogicalType::decimal(12, 2), &narrow).get(0).to_string();
            assert_eq!(narrow.as_primitive::<Decimal64Type>().value(0), cents);
            assert_eq!(text(mantissa), shown.trim_end_matches('0').trim_end_matches('.'));
            assert!(conform(&sent(mantissa + i256::ONE), &DataType::Decimal64(12, 2)).is_none());
        }
        assert!(conform(&sent(i256::MAX), &DataType::Decimal128(38, 38)).is_none());
    }

    #[test]
    fn each_part_of_an_interval_keeps_its_sign() {
        assert_eq!(
            interval(IntervalMonthDayNano::new(-14, 3, -90_000_000_001_000)),
            "-14 mons +3 days -25:00:00.000001"
        );
    }
}
