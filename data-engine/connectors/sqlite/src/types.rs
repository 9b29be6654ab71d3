//! SQLite's declared types, which are only hints, and dice's logical types.

use dice_core::LogicalType;

/// The type that a declaration promises, by the rules of type affinity. `None` where only the values can
/// tell: no declaration, a date or time, or a name that SQLite does not know.
pub fn promised(declared: &str) -> Option<LogicalType> {
    let declared = declared.to_ascii_lowercase();
    let has = |parts: &[&str]| parts.iter().any(|part| declared.contains(part));
    Some(match () {
        _ if has(&["decimal", "numeric"]) => {
            let sizes = declared.find('(').map_or("", |start| &declared[start..]);
            format!("decimal{sizes}").parse().unwrap_or(LogicalType::Numeric)
        }
        _ if has(&["interval", "point"]) => return None,
        _ if has(&["int"]) => LogicalType::Int64,
        _ if has(&["char", "clob", "text"]) => LogicalType::Text,
        _ if has(&["blob"]) => LogicalType::Bytes,
        _ if has(&["real", "floa", "doub"]) => LogicalType::Float64,
        _ if has(&["bool"]) => LogicalType::Bool,
        _ => return None,
    })
}

/// The types that a column may have, best first, each with the condition that all of its values must meet.
/// A date or time is typed only if dice spells it the same way, so that no text is altered.
pub fn candidates(declared: &str, column: &str) -> Vec<(LogicalType, String)> {
    let declared = declared.to_ascii_lowercase();
    let micros = format!(".{}", "[0-9]".repeat(6));
    // The modifier makes SQLite normalise a day that does not exist, such as 30 February.
    let spelled = |function: &str, length: usize, zone: &str| {
        format!(
            "{function}(substr({column}, 1, {length}), '+0 days') = substr({column}, 1, {length}) AND \
             (substr({column}, {length} + 1) = '{zone}' OR substr({column}, {length} + 1) GLOB '{micros}{zone}')"
        )
    };
    let mut found = match declared.split('(').next().unwrap_or_default().trim() {
        "date" => vec![(LogicalType::Date, format!("date({column}, '+0 days') = {column}"))],
        "time" => vec![(LogicalType::Time, spelled("time", 8, ""))],
        "datetime" | "timestamp" => vec![(LogicalType::Timestamp, spelled("datetime", 19, ""))],
        "timestamptz" => vec![(LogicalType::TimestampTz, spelled("datetime", 19, "+00:00"))],
        _ => Vec::new(),
    };
    let stored_as = |classes: &str| format!("typeof({column}) IN ({classes})");
    found.extend([
        (LogicalType::Text, stored_as("'text'")),
        (LogicalType::Int64, stored_as("'integer'")),
        (LogicalType::Float64, stored_as("'real'")),
        (LogicalType::Numeric, stored_as("'integer', 'real'")),
        (LogicalType::Bytes, stored_as("'blob'")),
    ]);
    found
}

/// The test of [`candidates`], for the text of a date or time that comes after the type was chosen.
pub fn is_usual_spelling(logical: &LogicalType, text: &str) -> bool {
    let forms: &[&str] = match logical {
        LogicalType::Date => &["####-##-##"],
        LogicalType::Time => &["##:##:##", "##:##:##.######"],
        LogicalType::Timestamp => &["####-##-## ##:##:##", "####-##-## ##:##:##.######"],
        LogicalType::TimestampTz => &["####-##-## ##:##:##+00:00", "####-##-## ##:##:##.######+00:00"],
        _ => return true,
    };
    let fits = |(form, byte): (u8, u8)| form == byte || (form == b'#' && byte.is_ascii_digit());
    forms.iter().any(|form| form.len() == text.len() && form.bytes().zip(text.bytes()).all(fits))
}

/// Whether a declaration is words and sizes alone, and so can be written into another table's.
pub fn is_plain(declared: &str) -> bool {
    let (words, sizes) = declared.split_once('(').unwrap_or((declared, ")"));
    let sizes_are_plain = |sizes: &str| sizes.chars().all(|c| c.is_ascii_digit() || " ,".contains(c));
    !["", "ANY"].contains(&words.to_ascii_uppercase().as_str())
        && words.chars().all(|c| c.is_ascii_alphanumeric() || " _".contains(c))
        && sizes.strip_suffix(')').is_some_and(sizes_are_plain)
}

/// The declaration for a column from another system. Decimals have `TEXT` in theirs, without which SQLite
/// would turn them into floats.
pub fn declaration(logical: &LogicalType) -> String {
    use LogicalType::*;
    match logical {
        Bool => "BOOLEAN",
        Int16 | Int32 | Int64 => "INTEGER",
        Float32 | Float64 => "REAL",
        Decimal { precision, scale } => return format!("DECIMAL_TEXT({precision},{scale})"),
        Numeric => "DECIMAL_TEXT",
        Bytes => "BLOB",
        Date => "DATE",
        Time => "TIME",
        Timestamp => "DATETIME",
        TimestampTz => "TIMESTAMPTZ",
        Text | Interval | Uuid | Json | List(_) | Struct(_) => "TEXT",
    }
    .to_owned()
}
