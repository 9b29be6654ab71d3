//! A JSON file together with the place of each of its values, so that errors can point at a line.

use std::collections::{BTreeMap, HashSet};

use jsonc_parser::ast;
use jsonc_parser::common::Ranged;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use crate::{Problem, Problems, nearest, redact};

/// The largest job or connections file.
pub const MAX_FILE_BYTES: usize = 4 << 20;
const MAX_PROBLEMS: usize = 20;
const MAX_EXCERPT_CHARS: usize = 160;

/// The values of `${var:NAME}`.
pub type Variables = BTreeMap<String, String>;

/// A mistake at a path of keys and indexes, before its line is known.
#[derive(Debug)]
pub(crate) struct Fault {
    path: Vec<String>,
    message: String,
}

impl Fault {
    pub fn new(path: &[&str], message: impl Into<String>) -> Self {
        Self { path: Vec::new(), message: message.into() }.under(path)
    }

    pub fn under(mut self, parent: &[&str]) -> Self {
        self.path.splice(..0, parent.iter().map(|step| step.to_string()));
        self
    }
}

pub(crate) struct Document<'a> {
    text: &'a str,
    tree: Option<ast::Value<'a>>,
    value: Value,
}

impl<'a> Document<'a> {
    pub fn parse(text: &'a str, variables: &Variables) -> Result<Self, Problems> {
        let text = text.trim_start_matches('\u{feff}');
        if text.len() > MAX_FILE_BYTES {
            let message = format!("the file is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20);
            return Err(Problems(vec![problem("", 1, 1, &message)]));
        }
        let mut value: Value = serde_json::from_str(text).map_err(|error| {
            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default();
            Problems(vec![problem(text, error.line(), error.column(), &format!("not valid JSON: {cause}"))])
        })?;
        let tree = jsonc_parser::parse_to_ast(text, &Default::default(), &Default::default());
        let tree = tree.ok().and_then(|parsed| parsed.value);
        let mut faults = Vec::new();
        if !value.is_object() {
            faults.push(Fault::new(&[], "the file must hold one JSON object"));
        }
        faults.extend(tree.iter().flat_map(repeated_keys));
        faults.extend(fill_variables(&mut value, variables));
        let document = Self { text, tree, value };
        document.refuse(faults)?;
        Ok(document)
    }

    pub fn value(&self) -> &Value {
        &self.value
    }

    /// Fails if there are any faults.
    pub fn refuse(&self, faults: Vec<Fault>) -> Result<(), Problems> {
        if faults.is_empty() { Ok(()) } else { Err(self.locate(faults)) }
    }

    pub fn locate(&self, faults: Vec<Fault>) -> Problems {
        let locate = |fault: Fault| {
            let before = &self.text[..self.offset(&fault.path)];
            let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
            let place = if fault.path.is_empty() { String::new() } else { format!("{}: ", fault.path.join(".")) };
            problem(self.text, before.matches('\n').count() + 1, column, &format!("{place}{}", fault.message))
        };
        Problems(faults.into_iter().take(MAX_PROBLEMS).map(locate).collect())
    }

    /// Where the deepest part of `path` that exists begins.
    fn offset(&self, path: &[String]) -> usize {
        let Some(mut node) = self.tree.as_ref() else { return 0 };
        let mut offset = node.start();
        for step in path {
            let child = match node {
                ast::Value::Object(object) => object
                    .properties
                    .iter()
                    .rfind(|member| member.name.as_str() == step)
                    .map(|member| (member.start(), &member.value)),
                ast::Value::Array(array) => {
                    step.parse().ok().and_then(|i: usize| array.elements.get(i)).map(|item| (item.start(), item))
                }
                _ => None,
            };
            let Some(child) = child else { break };
            (offset, node) = child;
        }
        offset
    }
}

fn problem(text: &str, line: usize, column: usize, message: &str) -> Problem {
    let source_line = text.lines().nth(line.saturating_sub(1)).unwrap_or_default().trim();
    // Where the JSON is broken, a password may be too mangled to recognise.
    let may_leak = message.starts_with("not valid JSON") && ["://", "pass"].iter().any(|s| source_line.contains(s));
    let excerpt = if may_leak { String::new() } else { redact(source_line).chars().take(MAX_EXCERPT_CHARS).collect() };
    Problem { line: line.max(1), column: column.max(1), message: redact(message).into_owned(), excerpt }
}

/// JSON parsers keep the last of a repeated key, which would silently drop a setting.
fn repeated_keys(node: &ast::Value) -> Vec<Fault> {
    let mut faults = Vec::new();
    match node {
        ast::Value::Object(object) => {
            let mut seen = HashSet::new();
            for member in &object.properties {
                let key = member.name.as_str();
                if !seen.insert(key) {
                    faults.push(Fault::new(&[key], "this key is given twice"));
                }
                faults.extend(repeated_keys(&member.value).into_iter().map(|fault| fault.under(&[key])));
            }
        }
        ast::Value::Array(array) => {
            for (i, item) in array.elements.iter().enumerate() {
                faults.extend(repeated_keys(item).into_iter().map(|fault| fault.under(&[&i.to_string()])));
            }
        }
        _ => {}
    }
    faults
}

/// Fills in `${var:NAME}` after parsing, so that a variable's text can never change the JSON's structure.
fn fill_variables(value: &mut Value, variables: &Variables) -> Vec<Fault> {
    let mut faults = Vec::new();
    match value {
        Value::String(text) => faults.extend(fill_text(text, variables)),
        Value::Array(items) => {
            for (i, item) in items.iter_mut().enumerate() {
                faults.extend(fill_variables(item, variables).into_iter().map(|fault| fault.under(&[&i.to_string()])));
            }
        }
        Value::Object(members) => {
            for (written, mut member) in std::mem::take(members) {
                let mut key = written.clone();
                let found = fill_text(&mut key, variables).into_iter().chain(fill_variables(&mut member, variables));
                faults.extend(found.map(|fault| fault.under(&[&written])));
                members.insert(key, member);
            }
        }
        _ => {}
    }
    faults
}

fn fill_text(text: &mut String, variables: &Variables) -> Option<Fault> {
    let mut filled = String::new();
    let mut rest = text.as_str();
    while let Some((before, opened)) = rest.split_once("${var:") {
        let Some((name, after)) = opened.split_once('}') else {
            return Some(Fault::new(&[], "a `${var:` is never closed"));
        };
        let Some(value) = variables.get(name) else {
            return Some(Fault::new(&[], format!("variable `{name}` has no value; pass --var {name}=VALUE")));
        };
        filled.extend([before, value]);
        rest = after;
    }
    *text = filled + rest;
    None
}

pub(crate) fn deserialize<T: DeserializeOwned>(value: &Value) -> Result<T, Fault> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let step = |segment: &Segment| match segment {
            Segment::Seq { index } => Some(index.to_string()),
            Segment::Map { key } => Some(key.clone()),
            Segment::Enum { .. } | Segment::Unknown => None,
        };
        Fault { path: error.path().iter().filter_map(step).collect(), message: reword(&error.inner().to_string()) }
    })
}

/// Puts serde's messages in the job file's terms, and suggests the nearest known name.
fn reword(message: &str) -> String {
    let unknown = [("unknown field `", "key"), ("unknown variant `", "value")];
    if let Some((rest, what)) = unknown.iter().find_map(|(start, what)| Some((message.strip_prefix(start)?, what)))
        && let Some((word, expected)) = rest.rsplit_once("`, expected ")
    {
        return match nearest(word, expected.split('`').skip(1).step_by(2)) {
            Some(known) => format!("unknown {what} `{word}`; did you mean `{known}`?"),
            None => format!("unknown {what} `{word}`; expected {expected}"),
        };
    }
    // What serde quotes before this is the value itself, which may be a password.
    match message.rsplit_once(", expected ") {
        Some((_, wanted)) if wanted.contains("struct ") || wanted.contains("enum ") => "expected an object".into(),
        Some((_, wanted)) => {
            let wanted = wanted.replace("a sequence", "a list").replace("a map", "an object");
            format!(
                "expected {}",
                wanted
                    .replace("a nonzero u8", "a number from 1 to 255")
                    .replace("u8", "a number up to 255")
                    .replace("u16", "a number up to 65535")
            )
        }
        None => message.replace("missing field", "missing key"),
    }
}
