//! Values that databases have and Arrow lacks, each encoded as a number outside its type's range.
//! A target that cannot hold them must pass its rows through [`admit`].

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef, ListArray, PrimitiveArray, RecordBatch, StructArray};

use crate::{Error, ErrorKind, LogicalType, OutOfRange, Result, Schema};

pub const DATE_INFINITY: i32 = i32::MAX;
pub const DATE_NEG_INFINITY: i32 = i32::MIN;
pub const TIMESTAMP_INFINITY: i64 = i64::MAX;
pub const TIMESTAMP_NEG_INFINITY: i64 = i64::MIN;
/// Also the time `24:00:00`.
pub const MICROS_PER_DAY: i64 = 86_400_000_000;

/// 0001-01-01 and 9999-12-31, to which infinities are clamped.
pub const FIRST_DAY: i32 = -719_162;
pub const LAST_DAY: i32 = 2_932_896;

/// One more than the largest mantissa, which still fits the bytes that Parquet gives the precision.
pub const fn decimal_nan(precision: u8) -> i128 {
    10_i128.pow(precision as u32)
}

/// An array without some of its values, and the row of each. `None` if it had none of them.
pub type Replaced = Option<(ArrayRef, Vec<usize>)>;

/// Takes out the values of one type that a target cannot hold: by clamping if asked to, and otherwise as NULL.
/// A list or struct comes to it with its parts already dealt with.
pub type Rule = fn(&LogicalType, &ArrayRef, bool) -> Replaced;

/// Whether a batch holds any special value.
pub fn any(schema: &Schema, batch: &RecordBatch) -> bool {
    let mut columns = schema.columns.iter().zip(batch.columns());
    columns.any(|(column, array)| replace(without_specials, &column.logical, array, false).is_some())
}

/// Applies `policy` to the special values of a batch, and counts the values that it changed.
pub fn admit(schema: &Schema, batch: RecordBatch, policy: OutOfRange) -> Result<(RecordBatch, u64)> {
    admit_by(without_specials, schema, batch, policy)
}

/// Like [`admit`], for a target with limits of its own.
pub fn admit_by(rule: Rule, schema: &Schema, batch: RecordBatch, policy: OutOfRange) -> Result<(RecordBatch, u64)> {
    let mut arrays = batch.columns().to_vec();
    let mut changed = 0;
    for (i, column) in schema.columns.iter().enumerate() {
        let Some((array, rows)) = replace(rule, &column.logical, &arrays[i], policy == OutOfRange::Clamp) else {
            continue;
        };
        if policy == OutOfRange::Fail {
            let is_null = arrays[i].is_null(rows[0]);
            let shown = if is_null {
                "a list that is NULL".to_owned()
            } else {
                schema.cells(&batch)[i].get(rows[0]).abbreviated()
            };
            let error = Error::new(ErrorKind::Data, format!("column {}: this target cannot hold {shown}", column.name));
            return Err(error.at(schema.describe_row(&batch, rows[0])).remedy(format!(
                "set \"out_of_range\" to \"null\" or \"clamp\", or \"types\": {{{:?}: \"text\"}}, for this table",
                column.name
            )));
        }
        arrays[i] = array;
        changed += rows.len() as u64;
    }
    Ok((RecordBatch::try_new(batch.schema(), arrays)?, changed))
}

/// Applies a rule to a column's parts, and then to the column.
fn replace(rule: Rule, logical: &LogicalType, array: &ArrayRef, clamp: bool) -> Replaced {
    let parts: Replaced = match logical {
        LogicalType::List(element) => {
            let (field, offsets, elements, nulls) = array.as_list::<i32>().clone().into_parts();
            replace(rule, element, &elements, clamp).map(|(elements, places)| {
                let row = |place: usize| offsets.partition_point(|end| *end as usize <= place).checked_sub(1);
                let rows = places.into_iter().filter_map(row).collect();
                (Arc::new(ListArray::new(field, offsets, elements, nulls)) as ArrayRef, rows)
            })
        }
        LogicalType::Struct(members) => {
            let ((fields, mut arrays, nulls), mut rows) = (array.as_struct().clone().into_parts(), Vec::new());
            for ((_, member), array) in members.iter().zip(&mut arrays) {
                if let Some((replaced, places)) = replace(rule, member, array, clamp) {
                    *array = replaced;
                    rows.extend(places);
                }
            }
            Some((Arc::new(StructArray::new(fields, arrays, nulls)), rows))
        }
        _ => None,
    };
    let Some((inner, mut rows)) = parts else { return rule(logical, array, clamp) };
    // A slice of a list still carries the elements of the rows around it, and a NULL may have parts too.
    rows.retain(|row| *row < array.len() && array.is_valid(*row));
    let (outer, mut more) = rule(logical, &inner, clamp).unwrap_or((inner, Vec::new()));
    more.retain(|row| !rows.contains(row));
    rows.extend(more);
    (!rows.is_empty()).then_some((outer, rows))
}

/// The [`Rule`] of a target that holds all but the special values.
pub fn without_specials(logical: &LogicalType, array: &ArrayRef, clamp: bool) -> Replaced {
    let to = |nearest| clamp.then_some(nearest);
    match logical {
        LogicalType::Date => {
            let (last, first) = (clamp.then_some(LAST_DAY), clamp.then_some(FIRST_DAY));
            substitute::<Date32Type, 2>(array, [(DATE_INFINITY, last), (DATE_NEG_INFINITY, first)])
        }
        LogicalType::Timestamp | LogicalType::TimestampTz => {
            let (last, first) = ((i64::from(LAST_DAY) + 1) * MICROS_PER_DAY - 1, i64::from(FIRST_DAY) * MICROS_PER_DAY);
            let pairs = [(TIMESTAMP_INFINITY, to(last)), (TIMESTAMP_NEG_INFINITY, to(first))];
            substitute::<TimestampMicrosecondType, 2>(array, pairs)
        }
        LogicalType::Time => substitute::<Time64MicrosecondType, 1>(array, [(MICROS_PER_DAY, to(MICROS_PER_DAY - 1))]),
        LogicalType::Decimal { precision: precision @ ..=18, .. } => {
            substitute::<Decimal64Type, 1>(array, [(decimal_nan(*precision) as i64, None)])
        }
        LogicalType::Decimal { precision, .. } => {
            substitute::<Decimal128Type, 1>(array, [(decimal_nan(*precision), None)])
        }
        _ => None,
    }
}

fn substitute<T: ArrowPrimitiveType, const N: usize>(
    array: &ArrayRef,
    pairs: [(T::Native, Option<T::Native>); N],
) -> Replaced {
    let array = array.as_primitive::<T>();
    let is_special = |value: &T::Native| pairs.iter().fold(false, |found, (special, _)| found | (special == value));
    // No early exit, so that the usual case is one vectorised pass.
    if !array.values().iter().fold(false, |found, value| found | is_special(value)) {
        return None;
    }
    let rows: Vec<_> = (0..array.len()).filter(|&row| array.is_valid(row) && is_special(&array.value(row))).collect();
    let mapped = |value| pairs.iter().find(|(special, _)| *special == value).map_or(Some(value), |(_, other)| *other);
    let replaced: PrimitiveArray<T> = array.unary_opt(mapped).with_data_type(array.data_type().clone());
    (!rows.is_empty()).then(|| (Arc::new(replaced) as ArrayRef, rows))
}
