//! List filters: the part of AIP-160 that is comparisons joined by AND.

use std::sync::LazyLock;

use dice_job_spec::{glob_matches, is_glob, is_name};
use regex_lite::Regex;
use tonic::Status;

use crate::Result;
use crate::records::{Time, oldest_first};

const MAX_BYTES: usize = 1000;

static TERM: LazyLock<Regex> = LazyLock::new(|| {
    let term = r#"^\s*([^\s=!<>"]+)\s*(!=|<=|>=|=|<|>)\s*("(?:[^"\\]|\\.)*"|[^\s"]+)(?:\s+AND\s|\s+|$)"#;
    Regex::new(term).expect("the pattern is valid")
});

/// What a field's values can be.
#[derive(Clone, Copy)]
pub enum Kind {
    Text,
    Time,
    OneOf(&'static [&'static str]),
}

pub const STATUS: Kind = Kind::OneOf(&["queued", "running", "succeeded", "failed", "held", "cancelled"]);

struct Term {
    field: String,
    operator: String,
    /// A time is in the form of [`oldest_first`].
    value: String,
    time: Option<Time>,
}

#[derive(Default)]
pub struct Filter(Vec<Term>);

impl Filter {
    /// A field's name may be a glob, such as `labels.*`.
    pub fn parse(mut text: &str, fields: &[(&str, Kind)]) -> Result<Self> {
        let invalid = |why: String| Status::invalid_argument(format!("filter: {why}"));
        if text.len() > MAX_BYTES {
            return Err(invalid(format!("longer than {MAX_BYTES} bytes")));
        }
        let mut terms = Vec::new();
        while !text.trim().is_empty() {
            let found = TERM
                .captures(text)
                .ok_or_else(|| invalid(format!("expected FIELD = VALUE, joined by AND, at `{text}`")))?;
            let (whole, [field, operator, value]) = found.extract();
            let Some((_, kind)) = fields.iter().find(|(name, _)| glob_matches(name, field)) else {
                let known: Vec<_> = fields.iter().map(|(name, _)| *name).collect();
                return Err(invalid(format!("unknown field `{field}`; expected one of {}", known.join(", "))));
            };
            let mut value = match value.starts_with('"') {
                true => serde_json::from_str(value).map_err(|_| invalid(format!("{value} has an unknown escape")))?,
                false => value.to_owned(),
            };
            let mut time = None;
            match kind {
                Kind::Text => {}
                Kind::Time => {
                    let parsed = value
                        .parse()
                        .map_err(|_| invalid(format!("{field} takes a time like \"2030-01-02T03:04:05Z\"")))?;
                    (value, time) = (oldest_first(parsed), Some(parsed));
                }
                Kind::OneOf(words) => {
                    value.make_ascii_lowercase();
                    if !words.contains(&value.as_str()) || !["=", "!="].contains(&operator) {
                        return Err(invalid(format!("{field} is = or != one of {}", words.join(", "))));
                    }
                }
            }
            terms.push(Term { field: field.to_owned(), operator: operator.to_owned(), value, time });
            text = &text[whole.len()..];
        }
        Ok(Self(terms))
    }

    /// `value` gives a field's text, which is empty where it has none.
    pub fn admits(&self, value: impl Fn(&str) -> String) -> bool {
        self.0.iter().all(|term| {
            let found = value(&term.field);
            match term.operator.as_str() {
                "=" => glob_matches(&term.value, &found),
                "!=" => !glob_matches(&term.value, &found),
                "<" => found < term.value,
                "<=" => found <= term.value,
                ">" => found > term.value,
                _ => found >= term.value,
            }
        })
    }

    /// The one name that a field must be, by which an index can be chosen.
    pub fn exactly(&self, field: &str) -> Option<&str> {
        let term = self.0.iter().find(|term| term.field == field && term.operator == "=" && !is_glob(&term.value));
        term.map(|term| term.value.as_str()).filter(|value| is_name(value))
    }

    /// The earliest and the latest time that a field can have.
    pub fn window(&self, field: &str) -> (Option<Time>, Option<Time>) {
        let times = |operators: [&'static str; 3]| {
            let terms =
                self.0.iter().filter(move |term| term.field == field && operators.contains(&term.operator.as_str()));
            terms.filter_map(|term| term.time)
        };
        (times(["=", ">", ">="]).max(), times(["=", "<", "<="]).min())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admits(text: &str) -> Result<bool> {
        let filter = Filter::parse(
            text,
            &[("name", Kind::Text), ("labels.*", Kind::Text), ("status", STATUS), ("time", Kind::Time)],
        )?;
        Ok(filter.admits(|field| match field {
            "name" => "erp-orders".into(),
            "labels.owner" => "a \"b\" AND c".into(),
            "status" => "failed".into(),
            "time" => oldest_first("2030-01-01T12:00:00Z".parse().unwrap()),
            _ => String::new(),
        }))
    }

    #[test]
    fn terms_must_all_hold() {
        for (text, holds) in [
            ("", true),
            ("name=erp-* AND status = FAILED", true),
            ("name = erp-* status != failed", false),
            (r#"labels.owner = "a \"b\" AND c" AND labels.other = """#, true),
            (r#"time >= "2030-01-01T13:00:00+01:00""#, true),
            (r#"time > "2030-01-01T13:00:00+01:00""#, false),
        ] {
            assert_eq!(admits(text).unwrap(), holds, "{text}");
        }
    }

    #[test]
    fn what_it_does_not_understand_is_refused() {
        for text in
            ["name = a OR name = b", "nme = a", "status = faild", "time > today", "name", "name = \"a", "NOT name = a"]
        {
            assert_eq!(admits(text).unwrap_err().code(), tonic::Code::InvalidArgument, "{text}");
        }
    }
}
