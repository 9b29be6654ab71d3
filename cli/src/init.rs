//! Writes a job for a live source.

use std::io::Write;
use std::path::Path;

use dice_connectors::Registry;
use dice_core::{Catalog, Error, Result};
use dice_job_spec::replace_password;
use serde_json::{Value, json};

use crate::job_file::{endpoint, from_value};
use crate::{Exit, output};

/// A job that names each table. Without `targets`, they go to Parquet in `out/NAME`.
pub fn proposal(
    catalog: &Catalog,
    name: Option<&str>,
    team: Option<&str>,
    mut source: Value,
    mut targets: Vec<Value>,
) -> Result<Value> {
    let database = Path::new(&catalog.identity).file_stem().unwrap_or_default().to_string_lossy();
    let suggested = database.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
    let name =
        name.unwrap_or(Some(suggested.trim_matches(['-', '_'])).filter(|name| !name.is_empty()).unwrap_or("job"));
    let has_chosen = ["tables", "exclude", "query"].iter().any(|key| source.get(key).is_some());
    let outside = catalog.others.iter().filter(|table| !has_chosen && !table.by_name_only && table.name != table.table);
    let tables: Vec<_> = catalog.tables.iter().chain(outside).collect();
    if tables.is_empty() {
        return Err(Error::config("the source has no tables"));
    }
    if source.get("query").is_none() {
        source["tables"] = tables.iter().map(|table| table.name.as_str()).collect();
    }
    if targets.is_empty() {
        targets.push(json!({ "type": "files", "url": format!("out/{name}") }));
    }
    if tables.iter().any(|table| table.schema != tables[0].schema) {
        for target in targets.iter_mut().filter_map(Value::as_object_mut) {
            target.entry("table_name").or_insert("{schema}_{table}".into());
        }
    }
    Ok(match team {
        Some(team) => json!({ "name": name, "team": team, "source": source, "targets": targets }),
        None => json!({ "name": name, "source": source, "targets": targets }),
    })
}

pub async fn init(url: &str, to: Option<&str>, name: Option<&str>, file: Option<&Path>) -> Result<Exit> {
    let source = endpoint(url, "sqlite")?;
    let trial =
        from_value(&json!({ "name": "job", "source": source, "targets": [{ "type": "files", "url": "out" }] }))?;
    let catalog = Registry::default().source(&trial.source)?.discover().await?;
    let target = to.map(|to| endpoint(to, "files")).transpose()?;
    let mut job = proposal(&catalog, name, None, source, target.into_iter().collect())?;
    for (pointer, variable) in [("/source/url", "SOURCE_PASSWORD"), ("/targets/0/url", "TARGET_PASSWORD")] {
        let url = job.pointer_mut(pointer).expect("both were just set");
        let hidden = replace_password(url.as_str().unwrap_or_default(), &format!("${{env:{variable}}}")).into_owned();
        if *url != hidden {
            eprintln!("The job does not hold the password: set {variable} before you run it.");
            *url = hidden.into();
        }
    }
    let tables = from_value(&job)?.source.selection().tables.unwrap_or_default();

    let text = format!("{job:#}\n");
    let Some(file) = file else {
        output::print(&text);
        return Ok(Exit::Done);
    };
    let written = std::fs::File::create_new(file).and_then(|mut new| new.write_all(text.as_bytes()));
    written.map_err(|error| Error::config(error).at(file.display()))?;
    eprintln!("Wrote a job for {} tables. Next: dice plan {}", tables.len(), file.display());
    Ok(Exit::Done)
}
