//! The names that tables and columns get in a target.

use std::collections::HashMap;

use dice_core::{Error, Naming, Result, Schema, fingerprint};

/// Fills in a target's `table_name` pattern. Text that is filled in is never read as a pattern itself.
pub fn table_name(pattern: &str, job: &str, schema: &str, table: &str, naming: Naming) -> String {
    let fill = |piece: &str| match piece.split_once('}') {
        Some(("table", rest)) => format!("{table}{rest}"),
        Some(("schema", rest)) => format!("{schema}{rest}"),
        Some(("job", rest)) => format!("{job}{rest}"),
        _ => piece.to_owned(),
    };
    fit(&(naming.respell_table)(&pattern.split('{').map(fill).collect::<String>()), naming.max_bytes)
}

/// The schema under names that the target allows.
pub fn columns(schema: &Schema, naming: Naming) -> Result<Schema> {
    let mut fitted = schema.clone();
    fitted
        .columns
        .iter_mut()
        .for_each(|column| column.name = fit(&(naming.respell_column)(&column.name), naming.max_bytes));
    let names: Vec<_> = fitted.columns.iter().map(|column| column.name.as_str()).collect();
    let pair = |&(a, b): &(usize, usize)| format!("{:?} and {:?}", schema.columns[a].name, schema.columns[b].name);
    let pairs: Vec<_> = clashes(&names, naming.columns_ignore_case).iter().filter(|(a, b)| a < b).map(pair).collect();
    if pairs.is_empty() {
        return Ok(fitted);
    }
    let error = Error::config(format!("this target cannot tell apart the columns {}", pairs.join(", ")));
    Err(error.remedy("leave one out with \"exclude_columns\", or rename it in a view or \"query\""))
}

/// Each name that equals another, with the position of one such other.
pub fn clashes(names: &[&str], ignore_case: bool) -> Vec<(usize, usize)> {
    let mut first = HashMap::new();
    let mut found = Vec::new();
    for (i, name) in names.iter().enumerate() {
        let earlier = *first.entry(if ignore_case { name.to_ascii_lowercase() } else { name.to_string() }).or_insert(i);
        if earlier != i {
            found.extend([(earlier, i), (i, earlier)]);
        }
    }
    found
}

fn fit(name: &str, max_bytes: usize) -> String {
    if name.len() <= max_bytes {
        return name.to_owned();
    }
    format!("{}_{}", &name[..name.floor_char_boundary(max_bytes - 9)], &fingerprint(&name)[..8])
}
