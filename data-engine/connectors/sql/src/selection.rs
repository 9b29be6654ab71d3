//! Applies a job's `tables`, `exclude`, `key` and `exclude_columns` to what a database has.

use dice_core::{Catalog, Error, ErrorKind, ReadRequest, Result, SourceTable};
use dice_job_spec::{TableSelection, glob_matches, is_glob, nearest};
use itertools::Itertools;

use crate::Listing;

fn patterns(selection: &TableSelection) -> Vec<String> {
    selection.tables.clone().unwrap_or_else(|| vec!["*".to_owned()])
}

/// A pattern without a dot is about the default schema.
fn matches(pattern: &str, table: &SourceTable) -> bool {
    let in_default_schema = table.name == table.table;
    let as_qualified =
        |(dot, _)| glob_matches(&pattern[..dot], &table.schema) && glob_matches(&pattern[dot + 1..], &table.table);
    (in_default_schema && glob_matches(pattern, &table.table)) || pattern.match_indices('.').any(as_qualified)
}

fn includes(pattern: &str, table: &SourceTable) -> bool {
    matches(pattern, table) && !(is_glob(pattern) && (table.by_name_only || table.table.starts_with("_dice_")))
}

fn may_see(selection: &TableSelection, table: &SourceTable) -> bool {
    selection.schemas.is_empty() || selection.schemas.contains(&table.schema)
}

pub fn selects(selection: &TableSelection, table: &SourceTable) -> bool {
    if selection.query.is_some() || table.query.is_some() {
        return table.query == selection.query && selection.table.as_ref() == Some(&table.name);
    }
    // Leaving out too little is the worse mistake, so here a bare name reaches every schema.
    let excludes = |pattern: &String| matches(pattern, table) || glob_matches(pattern, &table.table);
    may_see(selection, table)
        && patterns(selection).iter().any(|pattern| includes(pattern, table))
        && !selection.exclude.iter().any(excludes)
}

pub fn catalog(selection: &TableSelection, listing: Listing) -> Result<Catalog> {
    let Listing { identity, default_schema, tables } = listing;
    let source_table = |(schema, table, by_name_only): (String, String, bool)| SourceTable {
        name: if schema == default_schema { table.clone() } else { format!("{schema}.{table}") },
        schema,
        table,
        query: None,
        by_name_only,
    };
    if let Some(name) = selection.table.clone() {
        let table =
            SourceTable { query: selection.query.clone(), ..source_table((default_schema.clone(), name, false)) };
        return Ok(Catalog { identity, tables: vec![table], others: Vec::new(), unmatched: Vec::new() });
    }
    let all: Vec<_> = tables.into_iter().map(source_table).filter(|table| may_see(selection, table)).collect();
    let names: Vec<_> = all.iter().flat_map(|table| table.names().into_iter().chain([table.table.clone()])).collect();
    refuse_other_case("exclude", &selection.exclude, &names)?;
    let unmatched = |pattern: String| {
        let error = Error::new(ErrorKind::Refused, format!("no table of the source matches {pattern:?}"));
        let remedy = match nearest(&pattern, all.iter().map(|table| table.name.as_str())) {
            Some(near) => format!("did you mean {near:?}?"),
            None => format!("the default schema is {default_schema:?}; name another as in \"sales.*\""),
        };
        (pattern, error.remedy(remedy))
    };
    let is_unmatched = |pattern: &String| !all.iter().any(|table| includes(pattern, table));
    let unmatched = patterns(selection).into_iter().unique().filter(is_unmatched).map(unmatched).collect();
    let (tables, others) = all.into_iter().partition(|table| selects(selection, table));
    Ok(Catalog { identity, tables, others, unmatched })
}

/// An exclusion that misses only by its case would silently let through what it was meant to keep out.
fn refuse_other_case(setting: &str, patterns: &[String], names: &[impl AsRef<str>]) -> Result<()> {
    let names = || names.iter().map(AsRef::as_ref);
    for pattern in patterns.iter().filter(|pattern| !names().any(|name| glob_matches(pattern, name))) {
        if let Some(name) = names().find(|name| glob_matches(&pattern.to_lowercase(), &name.to_lowercase())) {
            let error = Error::config(format!("{pattern:?} in \"{setting}\" matches nothing, because case matters"));
            return Err(error.remedy(format!("did you mean {name:?}?")));
        }
    }
    Ok(())
}

/// The positions of the columns to read, and of the key among those.
pub fn columns(names: &[&str], primary_key: &[String], request: &ReadRequest) -> Result<(Vec<usize>, Vec<usize>)> {
    let missing = |name: &str| {
        let error = Error::config(format!("the job names the column {name:?}, and the table has none"));
        match nearest(name, names.iter().copied()) {
            Some(near) => error.remedy(format!("did you mean {near:?}?")),
            None => error,
        }
    };
    if let Some(name) = names.iter().duplicates().next() {
        return Err(Error::config(format!("two columns are called {name:?}")).remedy("give one an alias"));
    }
    if let Some(name) = request.required.iter().find(|name| !names.contains(&name.as_str())) {
        return Err(missing(name));
    }
    refuse_other_case("exclude_columns", request.settings.exclude_columns.as_deref().unwrap_or_default(), names)?;
    let is_excluded =
        |name: &str| request.settings.exclude_columns.iter().flatten().any(|glob| glob_matches(glob, name));
    let kept: Vec<_> = (0..names.len()).filter(|&i| !is_excluded(names[i])).collect();
    if kept.is_empty() {
        return Err(Error::config("the table has no columns to read"));
    }
    let position = |name: &String| match kept.iter().position(|&i| names[i] == name) {
        Some(position) => Ok(position),
        None if names.contains(&name.as_str()) => Err(Error::config(format!("the key column {name:?} is excluded"))
            .remedy("change \"exclude_columns\", or set another \"key\"")),
        None => Err(missing(name)),
    };
    let key = request.settings.key.as_deref().unwrap_or(primary_key).iter().map(position).try_collect()?;
    Ok((kept, key))
}
