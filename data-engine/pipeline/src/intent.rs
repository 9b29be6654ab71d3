//! Decides whether a table is compared with its last commit, loaded afresh, or stopped.

use std::collections::BTreeSet;

use dice_core::{Column, Error, ErrorKind, ReadRequest, Result, Schema, Snapshot, fingerprint};
use dice_layer::{Definition, Manifest};

use crate::Pipeline;
use crate::survey::TableJob;

/// An open table, and what is to be done with its rows.
pub struct Intent {
    pub snapshot: Box<dyn Snapshot>,
    pub definition: Definition,
    /// Why all rows are loaded afresh. Without a reason they are compared.
    pub load: Option<String>,
}

impl Pipeline {
    pub(crate) async fn open(
        &self,
        table: &TableJob,
        head: Option<&Manifest>,
        as_text: &BTreeSet<String>,
    ) -> Result<Intent> {
        let (source, settings) = (table.source.clone()?, settings_fingerprint(table));
        let last = head.map(|head| &head.definition);
        let mut load = match last {
            None => Some("first load"),
            Some(_) if self.options.full => Some("--full"),
            Some(last) if last.source != source => {
                let error = Error::new(ErrorKind::Held, "the job now points at a different source than it last read");
                return Err(error.remedy("check the source, then run with --full to replace the targets' rows"));
            }
            Some(last) if last.settings != settings => Some("its key, where, exclude_columns, types or query changed"),
            Some(_) => None,
        }
        .map(str::to_owned);

        let known = last.filter(|_| load.is_none()).map(|last| last.schema.clone());
        let request = ReadRequest {
            // Once a table has loaded, a column that is left out may as well go.
            required: if known.is_none() { table.required.clone() } else { Vec::new() },
            known,
            as_text: as_text.clone(),
            scratch: self.options.scratch.clone(),
            ..ReadRequest::new(table.origin.clone(), table.settings.clone())
        };
        let snapshot = self.source.open(&request).await?;
        let schema = with_ids(snapshot.schema(), last.map(|last| &last.schema));
        let excluded = snapshot.excluded().to_vec();
        if let Some(last) = last.filter(|_| load.is_none()) {
            refuse_renamed_exclusion(last, &schema, &excluded)?;
            load = schema_change(&last.schema, &schema)?;
        }
        let definition =
            Definition { name: table.name.clone(), source, origin: table.origin.clone(), settings, schema, excluded };
        Ok(Intent { snapshot, definition, load })
    }
}

impl TableJob {
    /// Whether an earlier commit's rows are of the same source, and shaped by the same settings, as far as is known.
    pub fn still_wants(&self, last: &Definition) -> bool {
        self.source.iter().all(|source| *source == last.source) && settings_fingerprint(self) == last.settings
    }
}

fn settings_fingerprint(table: &TableJob) -> String {
    let as_set = |names: &Option<Vec<String>>| names.clone().map(BTreeSet::from_iter);
    let settings = &table.settings;
    fingerprint(&(
        as_set(&settings.key),
        &settings.filter,
        as_set(&settings.exclude_columns).unwrap_or_default(),
        settings.types.clone().unwrap_or_default(),
        &table.origin.query,
    ))
}

/// A column keeps the id that it had under its name, and a new one gets an id above all others.
fn with_ids(schema: &Schema, last: Option<&Schema>) -> Schema {
    let mut next = last.iter().flat_map(|last| &last.columns).map(|column| column.id).max().unwrap_or(0);
    let mut schema = schema.clone();
    for column in &mut schema.columns {
        column.id = last.and_then(|last| last.column(&column.name)).map_or_else(|| next + 1, |known| known.id);
        next = next.max(column.id);
    }
    schema
}

/// Whether rows of both schemas hash to the same key.
pub fn same_key(a: &Schema, b: &Schema) -> bool {
    let ids = |schema: &Schema| schema.key.iter().map(|&i| schema.columns[i].id).collect::<BTreeSet<_>>();
    ids(a) == ids(b)
}

/// An excluded column that is renamed looks like a new one, and would be let through.
fn refuse_renamed_exclusion(last: &Definition, schema: &Schema, excluded: &[String]) -> Result<()> {
    let gone = last.excluded.iter().find(|name| !excluded.contains(name));
    let added = schema.columns.iter().find(|column| last.schema.column(&column.name).is_none());
    let Some((gone, added)) = gone.zip(added) else { return Ok(()) };
    let message = format!("the excluded column {gone} is gone, and may have been renamed to {}", added.name);
    Err(Error::new(ErrorKind::Schema, message).remedy("bring \"exclude_columns\" up to date, or run with --full"))
}

/// Says what changed, if that loses nothing, and refuses it otherwise.
fn schema_change(old: &Schema, new: &Schema) -> Result<Option<String>> {
    let spelled = |column: &Column| column.native.as_ref().map_or(column.logical.to_string(), |n| n.name.clone());
    let (mut safe, mut lossy) = (Vec::new(), Vec::new());
    for column in &new.columns {
        let name = &column.name;
        match old.column(name) {
            None => safe.push(format!("column {name} was added")),
            Some(was) if was == column => {}
            Some(was) if spelled(was) == spelled(column) && was.logical.fits_in(&column.logical) => {
                safe.push(format!("column {name} has values that need the type {}", column.logical));
            }
            Some(was) => {
                let list = if was.logical.fits_in(&column.logical) { &mut safe } else { &mut lossy };
                list.push(format!("column {name} went from {} to {}", spelled(was), spelled(column)));
            }
        }
    }
    let dropped = old.columns.iter().filter(|column| new.column(&column.name).is_none());
    lossy.extend(dropped.map(|column| format!("column {} was dropped", column.name)));
    if !same_key(old, new) {
        lossy.push(format!("the key went from ({}) to ({})", old.key_names().join(", "), new.key_names().join(", ")));
    }
    if !lossy.is_empty() {
        let error = Error::new(ErrorKind::Schema, format!("the table changed at the source: {}", lossy.join(", ")));
        return Err(error.remedy("run with --full to reload it in its new shape"));
    }
    if safe.is_empty() && old.columns != new.columns {
        safe.push("its columns changed order".to_owned());
    }
    Ok((!safe.is_empty()).then(|| safe.join(", ")))
}
