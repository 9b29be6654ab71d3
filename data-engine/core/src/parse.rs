//! Text to values, exactly or not at all.

use chrono::{NaiveDate, NaiveTime, Timelike};

use crate::special::{self, MICROS_PER_DAY};

pub(crate) fn boolean(text: &str) -> Option<bool> {
    let is_any = |words: [&str; 5]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    let truth = is_any(["true", "t", "yes", "y", "1"]);
    (truth || is_any(["false", "f", "no", "n", "0"])).then_some(truth)
}

/// A number's sign, its digits before and after the point, and its exponent.
fn number(text: &str) -> Option<(bool, &str, &str, i32)> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (digits, exponent) = match unsigned.split_once(['e', 'E']) {
        Some((digits, exponent)) => (digits, exponent.parse::<i16>().ok()?),
        None => (unsigned, 0),
    };
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let valid = whole.len() + fraction.len() > 0 && whole.bytes().chain(fraction.bytes()).all(|b| b.is_ascii_digit());
    valid.then_some((text.starts_with('-'), whole, fraction, exponent.into()))
}

/// A number's digits without the zeros at either end, and how many places before the point they start.
pub fn significant_digits(text: &str) -> Option<(String, i64)> {
    let (_, whole, fraction, exponent) = number(text)?;
    let all = format!("{whole}{fraction}");
    let digits = all.trim_start_matches('0');
    let start = digits.len() as i64 - fraction.len() as i64 + i64::from(exponent);
    Some((digits.trim_end_matches('0').to_owned(), if digits.is_empty() { 0 } else { start }))
}

pub(crate) fn is_numeric(text: &str) -> bool {
    number(text).is_some() || ["NaN", "Infinity", "-Infinity"].contains(&text)
}

/// The number times 10^`scale`, if that is whole.
fn scaled(text: &str, scale: u8) -> Option<i128> {
    let (negative, whole, fraction, exponent) = number(text)?;
    let kept = whole.len() as i64 + i64::from(exponent) + i64::from(scale);
    let mut mantissa: i128 = 0;
    let mut digits = whole.bytes().chain(fraction.bytes());
    for _ in 0..kept {
        mantissa = mantissa.checked_mul(10)?.checked_add((digits.next().unwrap_or(b'0') - b'0').into())?;
    }
    digits.all(|digit| digit == b'0').then_some(if negative { -mantissa } else { mantissa })
}

pub(crate) fn integer<T: TryFrom<i128>>(text: &str) -> Option<T> {
    scaled(text, 0)?.try_into().ok()
}

pub(crate) fn decimal(text: &str, precision: u8, scale: u8) -> Option<i128> {
    let nan = special::decimal_nan(precision);
    if text == "NaN" { Some(nan) } else { scaled(text, scale).filter(|mantissa| mantissa.abs() < nan) }
}

/// Rounds to the nearest float, but never turns a number into zero or an infinity.
pub(crate) fn float<T: std::str::FromStr + Copy + Into<f64>>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    let Some((_, whole, fraction, _)) = number(text) else { return Some(value) };
    let is_zero = whole.bytes().chain(fraction.bytes()).all(|digit| digit == b'0');
    (value.into().is_finite() && (value.into() != 0.0 || is_zero)).then_some(value)
}

pub(crate) fn time(text: &str) -> Option<i64> {
    if text == "24:00:00" {
        return Some(MICROS_PER_DAY);
    }
    let beyond_micros = text.split_once('.').is_some_and(|(_, digits)| digits.bytes().skip(6).any(|b| b != b'0'));
    let time: NaiveTime = text.parse().ok()?;
    let is_leap_second = time.nanosecond() >= 1_000_000_000;
    let micros = i64::from(time.num_seconds_from_midnight()) * 1_000_000 + i64::from(time.nanosecond() / 1000);
    (!beyond_micros && !is_leap_second).then_some(micros)
}

/// `+HH`, `+HHMM`, `+HH:MM`, `+HH:MM:SS` or `Z`, in seconds.
fn offset(text: &str) -> Option<i64> {
    if text.is_empty() || text == "Z" {
        return Some(0);
    }
    let digits = text.strip_prefix(['+', '-'])?.replace(':', "");
    let valid = [2, 4, 6].contains(&digits.len()) && digits.bytes().all(|b| b.is_ascii_digit());
    let packed: i64 = format!("{digits:0<6}").parse().ok().filter(|_| valid)?;
    let (hours, minutes, seconds) = (packed / 10_000, packed / 100 % 100, packed % 100);
    let sign = if text.starts_with('-') { -1 } else { 1 };
    (hours < 24 && minutes < 60 && seconds < 60).then_some(sign * (hours * 3600 + minutes * 60 + seconds))
}

/// An ISO 8601 date with an optional time and offset. Without an offset the time is taken as UTC.
/// Unless `zoned`, an offset other than zero is refused, because dropping it would change the value.
pub(crate) fn timestamp(text: &str, zoned: bool) -> Option<i64> {
    match text {
        "infinity" => return Some(special::TIMESTAMP_INFINITY),
        "-infinity" => return Some(special::TIMESTAMP_NEG_INFINITY),
        _ => {}
    }
    let (day, rest) = text.split_once([' ', 'T']).unwrap_or((text, "00:00"));
    // A year of under four digits may be a day or a month.
    let day: NaiveDate = day.parse().ok().filter(|_| day.find('-') == Some(4))?;
    let (clock, zone) = rest.split_at(rest.find(['+', '-', 'Z']).unwrap_or(rest.len()));
    let offset = offset(zone).filter(|offset| zoned || *offset == 0)?;
    Some(i64::from(day.to_epoch_days()) * MICROS_PER_DAY + time(clock.trim_end())? - offset * 1_000_000)
}

pub(crate) fn date(text: &str) -> Option<i32> {
    match timestamp(text, false)? {
        special::TIMESTAMP_INFINITY => Some(special::DATE_INFINITY),
        special::TIMESTAMP_NEG_INFINITY => Some(special::DATE_NEG_INFINITY),
        micros => (micros % MICROS_PER_DAY == 0).then_some((micros / MICROS_PER_DAY) as i32),
    }
}

/// `\x` and hex digits, as bytes are written; any other text stands for its own UTF-8.
pub(crate) fn bytes(text: &str) -> Vec<u8> {
    text.strip_prefix("\\x").and_then(|digits| hex::decode(digits).ok()).unwrap_or_else(|| text.into())
}
