//! How a table's columns may change from one commit to the next.

use std::collections::BTreeSet;

use dice_core::{Column, Error, ErrorKind, LogicalType, Result, Schema};
use dice_job_spec::OnSchemaChange;
use itertools::Itertools;

/// A column keeps the id that it had under its name, and a new one gets an id above all others.
pub fn with_ids(schema: &Schema, last: Option<&Schema>) -> Schema {
    let mut next = last.iter().flat_map(|last| &last.columns).map(|column| column.id).max().unwrap_or(0);
    let mut schema = schema.clone();
    for column in &mut schema.columns {
        column.id = last.and_then(|last| last.column(&column.name)).map_or_else(|| next + 1, |known| known.id);
        next = next.max(column.id);
    }
    schema
}

/// Equal values of two types hash alike if this is the same for both.
fn hash_family(logical: &LogicalType) -> LogicalType {
    use LogicalType::*;
    match logical {
        Int16 | Int32 | Decimal { .. } => Int64,
        Float32 => Float64,
        Numeric | Interval | Json => Text,
        List(element) => List(hash_family(element).into()),
        other => other.clone(),
    }
}

/// Rows of two schemas hash to the same key if this is the same for both.
pub fn key_form(schema: &Schema) -> BTreeSet<(u32, String)> {
    schema.key.iter().map(|&i| (schema.columns[i].id, hash_family(&schema.columns[i].logical).to_string())).collect()
}

pub fn same_key(a: &Schema, b: &Schema) -> bool {
    key_form(a) == key_form(b)
}

fn spelled(column: &Column) -> String {
    column.native.as_ref().map_or(column.logical.to_string(), |native| native.name.clone())
}

/// Whether `new` holds every value that `old` does, also where a target declares it as the source did.
pub fn widens(old: &Column, new: &Column) -> bool {
    let parts = |column: &Column| {
        let name = spelled(column).to_lowercase();
        let size = name.split(['(', ',', ')']).nth(1).and_then(|size| size.trim().parse::<u32>().ok());
        (["text", "char", "clob"].iter().any(|word| name.contains(word)) || column.native.is_none(), size)
    };
    let ((_, old_size), (is_free_text, new_size)) = (parts(old), parts(new));
    let innermost = if let LogicalType::List(element) = &new.logical { element } else { &new.logical };
    old.logical.fits_in(&new.logical)
        && match innermost {
            _ if old.native == new.native => true,
            LogicalType::Text if !is_free_text => false,
            LogicalType::Text
            | LogicalType::Time
            | LogicalType::Timestamp
            | LogicalType::TimestampTz
            | LogicalType::Numeric => {
                new_size.is_none() || old.logical == new.logical && old_size.is_some() && old_size <= new_size
            }
            _ => true,
        }
}

/// A table's next schema, and what is new in it.
pub struct Evolution {
    pub schema: Schema,
    pub changes: Vec<String>,
}

/// Columns keep their places, and new ones come last. `found` has its ids.
pub fn evolve(last: &Schema, was_dropped: &[String], found: &Schema, policy: OnSchemaChange) -> Result<Evolution> {
    let (mut schema, mut changes, mut lossy) = (last.clone(), Vec::new(), Vec::new());
    for column in &mut schema.columns {
        let name = column.name.clone();
        match found.column(&name) {
            None if was_dropped.contains(&name) => {}
            None => changes.push(format!("column {name} was dropped, and stays as NULL")),
            Some(now) if now == column => {
                changes.extend(was_dropped.contains(&name).then(|| format!("column {name} is back")))
            }
            Some(now) => {
                let list = if widens(column, now) { &mut changes } else { &mut lossy };
                list.push(match spelled(column) == spelled(now) {
                    true => format!("column {name} has values that need the type {}", now.logical),
                    false => format!("column {name} went from {} to {}", spelled(column), spelled(now)),
                });
                column.clone_from(now);
            }
        }
    }
    for column in found
        .columns
        .iter()
        .filter(|column| last.column(&column.name).is_none() && policy != OnSchemaChange::IgnoreNewColumns)
    {
        changes.push(format!("column {} was added", column.name));
        schema.columns.push(column.clone());
    }
    let [before, after] = [last, found].map(|schema| schema.key_names().into_iter().sorted().collect_vec());
    if before != after {
        lossy.push(format!(
            "the key went from ({}) to ({})",
            last.key_names().join(", "),
            found.key_names().join(", ")
        ));
    }
    if policy == OnSchemaChange::Fail {
        lossy.append(&mut changes);
    }
    if !lossy.is_empty() {
        let error = Error::new(ErrorKind::Schema, format!("the table changed at the source: {}", lossy.join(", ")));
        return Err(error.remedy("run with --full to reload it in its new shape"));
    }
    Ok(Evolution { schema, changes })
}
