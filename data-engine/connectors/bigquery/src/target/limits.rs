//! The values that BigQuery cannot hold, or would change without a word. `out_of_range` decides about them.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{ArrowPrimitiveType, Date32Type, TimestampMicrosecondType};
use arrow_array::{Array, ArrayRef, BooleanArray, ListArray, PrimitiveArray, StringArray};
use arrow_buffer::OffsetBuffer;
use dice_core::special::{self, FIRST_DAY, LAST_DAY, MICROS_PER_DAY, Replaced};
use dice_core::{LogicalType, significant_digits};

const MAX_JSON_DEPTH: usize = 500;
/// The whole part of the largest BIGNUMERIC, which has a 39th digit.
const MAX_WHOLE: &str = "578960446186580977117854925043439539266";

/// A [`special::Rule`].
pub fn without_unfit(logical: &LogicalType, array: &ArrayRef, clamp: bool) -> Replaced {
    match logical {
        LogicalType::Date => within::<Date32Type>(array, (FIRST_DAY, LAST_DAY), clamp),
        LogicalType::Timestamp | LogicalType::TimestampTz => {
            let years = (i64::from(FIRST_DAY) * MICROS_PER_DAY, (i64::from(LAST_DAY) + 1) * MICROS_PER_DAY - 1);
            within::<TimestampMicrosecondType>(array, years, clamp)
        }
        LogicalType::Numeric => keep_texts(array.as_string(), fits_bignumeric),
        LogicalType::Json => keep_texts(array.as_string(), fits_json),
        LogicalType::List(_) => without_nulls(array.as_list()),
        _ => special::without_specials(logical, array, clamp),
    }
}

fn within<T: ArrowPrimitiveType<Native: Ord>>(
    array: &ArrayRef,
    (low, high): (T::Native, T::Native),
    clamp: bool,
) -> Replaced {
    let array = array.as_primitive::<T>();
    let fits = |value: T::Native| (low..=high).contains(&value);
    let rows: Vec<_> = (0..array.len()).filter(|&row| !fits(array.value(row)) && array.is_valid(row)).collect();
    (!rows.is_empty()).then(|| {
        let kept: PrimitiveArray<T> = array.unary_opt(|value| (clamp || fits(value)).then(|| value.clamp(low, high)));
        (Arc::new(kept.with_data_type(array.data_type().clone())) as ArrayRef, rows)
    })
}

fn keep_texts(texts: &StringArray, fits: fn(&str) -> bool) -> Replaced {
    let rows: Vec<_> = (0..texts.len()).filter(|&row| texts.is_valid(row) && !fits(texts.value(row))).collect();
    (!rows.is_empty()).then(|| {
        let kept: StringArray = texts.iter().map(|text| text.filter(|text| fits(text))).collect();
        (Arc::new(kept) as ArrayRef, rows)
    })
}

/// BigQuery stores a NULL array as an empty one, and refuses a NULL element.
fn without_nulls(lists: &ListArray) -> Replaced {
    let elements = lists.values();
    if lists.null_count() == 0 && elements.null_count() == 0 {
        return None;
    }
    let (mut keep, mut lengths, mut rows) = (vec![false; elements.len()], Vec::new(), Vec::new());
    for (row, ends) in lists.value_offsets().windows(2).enumerate() {
        let span = ends[0] as usize..ends[1] as usize;
        span.clone().for_each(|element| keep[element] = lists.is_valid(row) && elements.is_valid(element));
        lengths.push(keep[span.clone()].iter().filter(|kept| **kept).count());
        rows.extend((lists.is_null(row) || lengths[row] < span.len()).then_some(row));
    }
    let elements =
        arrow_select::filter::filter(elements, &BooleanArray::from(keep)).expect("one flag for each element");
    let kept = ListArray::new(lists.clone().into_parts().0, OffsetBuffer::from_lengths(lengths), elements, None);
    (!rows.is_empty()).then(|| (Arc::new(kept) as ArrayRef, rows))
}

/// A cast would round the 39th digit after the point.
fn fits_bignumeric(text: &str) -> bool {
    significant_digits(text).is_some_and(|(digits, whole)| {
        digits.len() as i64 - whole <= 38 && (whole <= 38 || (whole == 39 && digits.as_str() < MAX_WHOLE))
    })
}

/// BigQuery keeps only the first of repeated keys, and numbers only as 64-bit integers or doubles.
fn fits_json(text: &str) -> bool {
    let mut open: Vec<HashSet<String>> = Vec::new();
    let mut rest = text;
    while let Some(start) = rest.find(|c: char| matches!(c, '"' | '[' | ']' | '{' | '}' | '-' | '0'..='9')) {
        rest = &rest[start..];
        let mut length = 1;
        match rest.as_bytes()[0] {
            b'[' | b'{' if open.len() == MAX_JSON_DEPTH => return false,
            b'[' | b'{' => open.push(HashSet::new()),
            b']' | b'}' => drop(open.pop()),
            b'"' => {
                let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
                let Some(Ok(string)) = strings.next() else { return false };
                length = strings.byte_offset();
                if rest[length..].trim_start().starts_with(':')
                    && open.last_mut().is_none_or(|keys| !keys.insert(string))
                {
                    return false;
                }
            }
            _ => {
                length = rest.find(|c: char| !c.is_ascii_digit() && !"+-.eE".contains(c)).unwrap_or(rest.len());
                let number = &rest[..length];
                let round_trips =
                    |double: f64| significant_digits(&format!("{double:e}")) == significant_digits(number);
                if number.parse::<i64>().is_err()
                    && number.parse::<u64>().is_err()
                    && !number.parse().is_ok_and(round_trips)
                {
                    return false;
                }
            }
        }
        rest = &rest[length..];
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bignumeric_has_38_digits_on_each_side() {
        let nines = "9".repeat(38);
        for fit in ["0", "-0.000", "1e-25", "5e38", "1e-38", &format!("-{nines}.{nines}000")] {
            assert!(fits_bignumeric(fit), "{fit}");
        }
        for unfit in ["NaN", "Infinity", "1e45", "6e38", "1e-39", &format!("0.{nines}9"), &format!("9{nines}")] {
            assert!(!fits_bignumeric(unfit), "{unfit}");
        }
    }

    #[test]
    fn json_fits_unless_a_number_or_a_member_would_be_lost() {
        for fit in [
            r#"{"n":9007199254740993, "m": [18446744073709551615, -1.50, 1E+2, 0.1, 0.0], "null": null}"#,
            r#"{"a": {"a": "a"}, "b": [{"a": 1}, {"a": "1e999 \" {"}], "é": true}"#,
        ] {
            assert!(fits_json(fit), "{fit}");
        }
        let deep = "[".repeat(501) + &"]".repeat(501);
        for unfit in ["18446744073709551616", "[0.12345678901234567890]", "1e999", r#"{"a":1, "\u0061" :2}"#, &deep] {
            assert!(!fits_json(unfit), "{unfit}");
        }
    }
}
