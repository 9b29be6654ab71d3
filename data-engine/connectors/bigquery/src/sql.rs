//! Names and literals in GoogleSQL.

use std::fmt::Write;

use dice_core::{Naming, Value};

pub const NAMING: Naming = Naming {
    max_bytes: 300,
    tables_ignore_case: false,
    columns_ignore_case: true,
    respell_table: |name| respelled(name, "_- "),
    respell_column: |name| {
        const RESERVED: [&str; 9] = [
            "_TABLE_",
            "_FILE_",
            "_PARTITION",
            "_ROW_TIMESTAMP",
            "__ROOT__",
            "_COLIDENTIFIER",
            "_CHANGE_SEQUENCE_NUMBER",
            "_CHANGE_TYPE",
            "_CHANGE_TIMESTAMP",
        ];
        let name = respelled(name, "_- &%=+:'<>#|");
        let is_reserved = RESERVED.iter().any(|prefix| name.to_ascii_uppercase().starts_with(prefix));
        if is_reserved || name.is_empty() { format!("x{name}") } else { name }
    },
};

fn respelled(name: &str, allowed: &str) -> String {
    name.replace(|c: char| !c.is_alphanumeric() && !allowed.contains(c), "_")
}

/// Whether a column's name is one that every part of BigQuery takes. Parquet loads refuse others by default.
pub fn is_plain(name: &str) -> bool {
    !name.starts_with(|c: char| c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

pub fn quote(name: &str) -> String {
    enclosed('`', name)
}

pub fn string(text: &str) -> String {
    enclosed('\'', text)
}

/// Doubling a quote does not escape it here; a backslash does.
fn enclosed(mark: char, text: &str) -> String {
    let mut sql = String::from(mark);
    for c in text.chars() {
        match c {
            _ if c == mark || c == '\\' => sql.extend(['\\', c]),
            _ if c.is_ascii_control() => write!(sql, "\\x{:02x}", c as u8).expect("writing to memory cannot fail"),
            _ => sql.push(c),
        }
    }
    sql + &mark.to_string()
}

/// `None` for the types that no condition compares.
pub fn literal(value: &Value) -> Option<String> {
    let typed = |name: &str| Some(format!("{name} '{value}'"));
    match value {
        Value::Bool(_) | Value::Int16(_) | Value::Int32(_) | Value::Int64(_) => Some(value.to_string()),
        Value::Text(_) | Value::Uuid(_) => Some(string(&value.to_string())),
        Value::Decimal { mantissa, scale } => {
            let digits = mantissa.unsigned_abs().checked_ilog10().map_or(1, |power| power as u8 + 1);
            typed(crate::types::decimal_type(digits.max(*scale), *scale))
        }
        Value::Date(_) => typed("DATE"),
        Value::Timestamp(_) => typed("DATETIME"),
        Value::TimestampTz(_) => typed("TIMESTAMP"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_inside_its_quotes() {
        assert_eq!(string("a'; --\\\n`é"), r"'a\'; --\\\x0a`é'");
        assert_eq!(quote("a`b'"), r"`a\`b'`");
    }

    #[test]
    fn only_what_bigquery_refuses_is_respelled() {
        let names = ["名前", "a b", "a.b(c)", "_partition_id", "1st"].map(NAMING.respell_column);
        assert_eq!(names, ["名前", "a b", "a_b_c_", "x_partition_id", "1st"]);
        assert_eq!((NAMING.respell_table)("a.b$2024/ c"), "a_b_2024_ c");
    }
}
