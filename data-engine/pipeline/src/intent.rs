//! Decides whether a table is compared with its last commit, loaded afresh, or stopped.

use std::collections::BTreeSet;

use dice_core::{Error, ErrorKind, ReadRequest, Result, Schema, Snapshot, fingerprint};
use dice_job_spec::OnSchemaChange;
use dice_layer::{Definition, Manifest};

use crate::evolve::{evolve, same_key, with_ids};
use crate::survey::TableJob;
use crate::{Pipeline, method};

/// An open table, and what is to be done with its rows.
pub struct Intent {
    pub snapshot: Box<dyn Snapshot>,
    pub definition: Definition,
    /// Why all rows are loaded afresh. Without a reason they are compared.
    pub load: Option<String>,
    /// How its columns change.
    pub evolution: Option<String>,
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
            tracking: method::wish(&table.settings, head.filter(|_| load.is_none())),
            scratch: self.options.scratch.clone(),
            ..ReadRequest::new(table.origin.clone(), table.settings.clone())
        };
        let snapshot = self.source.open(&request).await?;
        let (mut schema, excluded) =
            (with_ids(snapshot.schema(), last.map(|last| &last.schema)), snapshot.excluded().to_vec());
        let (policy, mut dropped, mut evolution) =
            (table.settings.on_schema_change.unwrap_or_default(), Vec::new(), None);
        if let Some(last) = last.filter(|_| load.is_none()) {
            let evolved = evolve(&last.schema, &last.dropped, &schema, policy)?;
            refuse_renamed_exclusion(last, &evolved.schema, &excluded)?;
            evolution = Some(evolved.changes.join(", ")).filter(|changes| !changes.is_empty());
            // A key that has become text hashes differently.
            if !same_key(&last.schema, &evolved.schema) {
                load = evolution.take();
            }
            dropped = evolved
                .schema
                .columns
                .iter()
                .map(|column| column.name.clone())
                .filter(|name| schema.column(name).is_none())
                .collect();
            schema = evolved.schema;
        } else if let Some(last) = last.filter(|_| policy == OnSchemaChange::IgnoreNewColumns && !self.options.full) {
            let is_known = |i: &usize| schema.key.contains(i) || last.schema.column(&schema.columns[*i].name).is_some();
            schema = schema.project(&schema.positions().into_iter().filter(is_known).collect::<Vec<_>>());
        }
        let definition = Definition {
            name: table.name.clone(),
            source,
            origin: table.origin.clone(),
            settings,
            schema,
            excluded,
            dropped,
        };
        Ok(Intent { snapshot, definition, load, evolution })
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

/// An excluded column that is renamed looks like a new one, and would be let through.
fn refuse_renamed_exclusion(last: &Definition, schema: &Schema, excluded: &[String]) -> Result<()> {
    let gone = last.excluded.iter().find(|name| !excluded.contains(name));
    let added = schema.columns.iter().find(|column| last.schema.column(&column.name).is_none());
    let Some((gone, added)) = gone.zip(added) else { return Ok(()) };
    let message = format!("the excluded column {gone} is gone, and may have been renamed to {}", added.name);
    Err(Error::new(ErrorKind::Schema, message).remedy("bring \"exclude_columns\" up to date, or run with --full"))
}
