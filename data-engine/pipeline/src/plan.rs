//! What a run would do, found without reading rows or writing anything.

use dice_core::{Column, Error, Result, Work, WriteMode};
use dice_layer::JobLayer;
use futures::{StreamExt, stream};
use serde::Serialize;

use crate::choose::Position;
use crate::derive::{log_for, schema_for};
use crate::intent::Intent;
use crate::method::Method;
use crate::run::TABLES_AT_ONCE;
use crate::survey::TableJob;
use crate::{Pipeline, Status, TargetAction};

#[derive(Debug, Serialize)]
pub struct Plan {
    pub job: String,
    /// What the run would end in, as far as can be told beforehand.
    pub status: Status,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    pub tables: Vec<TablePlan>,
}

#[derive(Debug, Default, Serialize)]
pub struct TablePlan {
    pub name: String,
    pub commit: Option<u64>,
    /// Why all rows would be loaded afresh. Otherwise they are compared with the last commit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<String>,
    /// How its columns would change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evolution: Option<String>,
    /// How the source would be read and why, where it has a choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read: Option<String>,
    pub estimated_rows: Option<u64>,
    pub splits: usize,
    pub key: Vec<String>,
    pub columns: Vec<Column>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    pub targets: Vec<TargetPlan>,
}

#[derive(Debug, Serialize)]
pub struct TargetPlan {
    pub name: String,
    pub table: String,
    /// What the target needs even if the source has not changed.
    #[serde(flatten)]
    pub action: Option<TargetAction>,
    /// The SQL that would run, from a target whose statements cost money.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub statements: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

impl Pipeline {
    pub async fn plan(&self) -> Result<Plan> {
        let layer = self.layer.job(&self.job.name);
        let planning = async {
            let survey = self.survey(&layer).await?;
            survey.source_error.map_or(Ok(()), Err)?;
            let plan = async |table: &TableJob| {
                let failed = |error| TablePlan { name: table.name.clone(), error: Some(error), ..Default::default() };
                self.plan_table(table, &layer).await.unwrap_or_else(failed)
            };
            let plans: Vec<_> = survey.tables.iter().map(plan).collect();
            let tables: Vec<TablePlan> = stream::iter(plans).buffered(TABLES_AT_ONCE).collect().await;
            let errors = tables.iter().flat_map(|table| table.targets.iter().map(|t| &t.error).chain([&table.error]));
            let status = errors.map(Status::of).max().unwrap_or_default();
            Ok(Plan { job: self.job.name.clone(), status, warnings: survey.warnings, tables })
        };
        self.options.unless_cancelled(planning).await
    }

    async fn plan_table(&self, table: &TableJob, layer: &JobLayer) -> Result<TablePlan> {
        let log = layer.table(&table.name);
        let head = log.head().await?;
        let intent = self.open(table, head.as_ref(), &Default::default()).await?;
        let read = Method::choose(&table.settings, &self.options, &intent, head.as_ref())?.describe(&*intent.snapshot);
        let Intent { snapshot, definition, load, evolution } = intent;
        snapshot.finish().await?;
        let (head, source) = (head.as_ref(), &definition.source);
        let layer_id = layer.id().await?;

        let mut targets = Vec::new();
        for (i, name) in self.job.target_names().into_iter().enumerate() {
            let choice = async {
                let mode = self.job.targets[i].common().write;
                let (log, is_mirror) = (log_for(layer, mode, &definition), mode == WriteMode::Mirror);
                let (last, load) = (log.head().await?, load.as_ref().filter(|_| is_mirror));
                let (head, known) = (last.as_ref(), last.as_ref().map(|last| &last.definition.schema));
                let at = Position { layer: layer_id, log: &log, head, source, is_current: true };
                let schema =
                    if is_mirror { definition.schema.clone() } else { schema_for(mode, &definition.schema, known)? };
                let shape = self.target_table(table, i, &schema)?;
                let found = self.targets[i].inspect(&shape.name).await?;
                let action = match (self.choose(table, i, &shape, &found, at).await?, load) {
                    (TargetAction::None | TargetAction::Merge { .. }, Some(why)) => {
                        TargetAction::Reload { reason: why.clone() }
                    }
                    (action, _) => action,
                };
                // The rows of a fresh load are not known before they are read.
                let due = match (&action, head.filter(|_| load.is_none() && known == Some(&schema))) {
                    (TargetAction::None, _) | (_, None) => None,
                    (TargetAction::Merge { since }, Some(head)) => {
                        Some(Work::Merge(log.net(&log.require(*since).await?, head).await?))
                    }
                    (_, Some(head)) => Some(Work::Replace(log.version(head).await?)),
                };
                Ok((action, self.targets[i].statements(&shape, due).await?))
            };
            let choice: Result<_> = choice.await;
            let table = table.places[i].table.clone();
            let (error, (action, statements)) = (choice.as_ref().err().cloned(), choice.ok().unzip());
            targets.push(TargetPlan { name, table, action, statements: statements.unwrap_or_default(), error });
        }
        Ok(TablePlan {
            name: table.name.clone(),
            commit: head.map(|head| head.last_change),
            load,
            evolution,
            read,
            estimated_rows: snapshot.estimated_rows(),
            splits: snapshot.splits().len(),
            key: definition.schema.key_names().into_iter().map(str::to_owned).collect(),
            columns: definition.schema.columns,
            error: None,
            targets,
        })
    }
}
