//! Rows in quarantine: finding those that a target refuses, and listing all.

use std::collections::HashMap;
use std::sync::Arc;

use dice_core::{
    Error, ErrorKind, Found, RecordBatch, Result, RowIds, Schema, Target, TargetTable, Value, Version, blocking,
};
use dice_layer::{TableVersion, WithheldRow};
use futures::TryStreamExt;
use itertools::Itertools;
use serde::Serialize;
use serde_json::Map;

use crate::Pipeline;
use crate::choose::Position;
use crate::derive::log_for;
use crate::survey::TableJob;

/// A longer value is cut. The source or the layer still has all of it.
const MAX_VALUE_BYTES: usize = 64 << 10;

#[derive(Debug, Serialize)]
pub struct RejectedRow {
    pub table: String,
    /// The target that refused it. Without one, it could not be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    pub reason: String,
    /// Each column's text, or null.
    pub row: Map<String, serde_json::Value>,
}

pub fn row_text(schema: &Schema, batch: &RecordBatch, row: usize) -> Map<String, serde_json::Value> {
    let text = |value: Value| match value {
        Value::Null => serde_json::Value::Null,
        value => {
            let text = value.to_string();
            let cut = &text[..text.floor_char_boundary(MAX_VALUE_BYTES)];
            format!("{cut}{}", if cut.len() < text.len() { "…" } else { "" }).into()
        }
    };
    schema
        .columns
        .iter()
        .zip(schema.cells(batch))
        .map(|(column, cells)| (column.name.clone(), text(cells.get(row))))
        .collect()
}

pub fn over_budget(budget: u64, example: &str) -> Error {
    let error = Error::new(ErrorKind::Data, format!("more than {budget} rows are bad, such as {example}"));
    error.remedy("mend them or the job, or raise \"max_bad_rows\"")
}

/// Finds which of some rows a target refuses, by halving each batch that it does not take. `in_target` is what it
/// has now, in which each finds its last good version.
pub async fn refused(
    target: &dyn Target,
    table: &TargetTable,
    version: &TableVersion,
    rows: &RowIds,
    in_target: Option<Arc<TableVersion>>,
    (spent, budget): (u64, u64),
) -> Result<Vec<WithheldRow>> {
    let (mut found, hasher) = (Vec::new(), version.hasher());
    for file in version.files() {
        let wanted = file.rows.and(rows);
        let (mut batches, mut ids) = (version.read(&wanted, &table.schema.positions()), wanted.iter());
        while let Some(batch) = batches.try_next().await? {
            let (ids, mut suspects) = (ids.by_ref().take(batch.num_rows()).collect_vec(), vec![(0, batch.num_rows())]);
            while let Some((start, count)) = suspects.pop() {
                let part = batch.slice(start, count);
                match target.try_rows(table, part.clone()).await {
                    Ok(()) => {}
                    Err(error) if error.kind != ErrorKind::Data => return Err(error),
                    Err(_) if count > 1 => {
                        suspects.extend([(start + count / 2, count - count / 2), (start, count / 2)])
                    }
                    Err(error) if spent + found.len() as u64 >= budget => {
                        return Err(over_budget(budget, &error.message));
                    }
                    Err(error) => {
                        let key = hasher.hash(&part).next().expect("it has a row").key();
                        found.push((key, WithheldRow { id: ids[start], reason: error.message, kept: None }));
                    }
                }
            }
        }
    }
    found.sort_by_key(|(key, _)| *key);
    let in_target = in_target.filter(|_| !table.schema.key.is_empty());
    blocking(move || {
        if let Some(version) = in_target {
            let mut finder = version.finder(version.live());
            found.iter_mut().for_each(|(key, row)| row.kept = finder.find(*key).filter(|kept| kept.id() != row.id));
            finder.finish()?;
        }
        Ok(found.into_iter().map(|(_, row)| row).collect())
    })
    .await
}

impl Pipeline {
    /// Every row that is in quarantine. Asks the targets, and changes nothing.
    pub async fn rejects(&self) -> Result<Vec<RejectedRow>> {
        let (layer, mut all) = (self.layer.job(&self.job.name), Vec::new());
        for table in self.options.unless_cancelled(self.survey(&layer)).await?.tables {
            self.options
                .unless_cancelled(self.rejects_of(&table, &layer, &mut all))
                .await
                .map_err(|error| error.at(format!("table {}", table.name)))?;
        }
        Ok(all)
    }

    async fn rejects_of(
        &self,
        table: &TableJob,
        layer: &dice_layer::JobLayer,
        all: &mut Vec<RejectedRow>,
    ) -> Result<()> {
        let own = layer.table(&table.name);
        let Some(head) = own.head().await? else { return Ok(()) };
        let rejected = |target: Option<&String>, reason, row| RejectedRow {
            table: table.name.clone(),
            target: target.cloned(),
            reason,
            row,
        };
        all.extend(
            own.rejects(&head.bookmark).await?.into_iter().map(|reject| rejected(None, reject.reason, reject.row)),
        );
        for (i, name) in self.job.target_names().iter().enumerate() {
            let found = self.targets[i]
                .inspect(&table.places[i].table)
                .await
                .map_err(|error| error.at(format!("target {name}")))?;
            let log = log_for(layer, self.job.targets[i].common().write, &head.definition);
            let last = log.head().await?;
            let at =
                Position { layer: layer.id().await?, log: &log, head: last.as_ref(), source: "", is_current: false };
            if !matches!(&found, Found::Marked { marker, .. } if marker.withheld.is_some()) {
                continue;
            }
            let Some((version, withheld)) = at.in_target(&found).await? else { continue };
            let (schema, reasons): (_, HashMap<_, _>) =
                (version.schema(), withheld.rows.iter().map(|row| (row.id, &row.reason)).collect());
            for file in version.files() {
                let wanted = file.rows.and(&withheld.ids());
                let (mut batches, mut ids) = (version.read(&wanted, &schema.positions()), wanted.iter());
                while let Some(batch) = batches.try_next().await? {
                    for (row, id) in ids.by_ref().take(batch.num_rows()).enumerate() {
                        all.push(rejected(Some(name), reasons[&id].clone(), row_text(schema, &batch, row)));
                    }
                }
            }
        }
        Ok(())
    }
}
