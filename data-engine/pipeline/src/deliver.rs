//! Brings one table of one target up to a commit.

use std::sync::Arc;

use dice_core::{
    Delivery, Error, ErrorKind, Found, Layout, Marker, Net, Receipt, Result, Schema, TargetTable, Version, fingerprint,
};
use dice_job_spec::ChangeDetection;
use dice_layer::{Manifest, Table};
use futures::FutureExt;
use uuid::Uuid;

use crate::run::{ATTEMPTS, Run};
use crate::survey::TableJob;
use crate::{Pipeline, TargetAction, Volume, guard, naming};

pub type Delivered = (TargetAction, Volume, Receipt);

/// A table's place in the layer, against which a target's marker is judged.
#[derive(Clone, Copy)]
pub struct Position<'a> {
    pub layer: Option<Uuid>,
    pub log: &'a Table,
    pub head: Option<&'a Manifest>,
    /// The fingerprint of the table's source.
    pub source: &'a str,
    /// Whether `head` is known to be what the source holds now.
    pub is_current: bool,
}

impl Position<'_> {
    /// Whether the marker's commit is one of this log's.
    async fn descends_from(&self, marker: &Marker) -> Result<bool> {
        Ok(match self.head.filter(|head| self.layer == Some(marker.layer) && marker.commit <= head.commit) {
            Some(head) if head.commit == marker.commit => head.id == marker.commit_id,
            Some(_) => self.log.manifest(marker.commit).await?.is_some_and(|commit| commit.id == marker.commit_id),
            None => false,
        })
    }
}

pub async fn net_since(log: &Table, commit: u64, head: &Manifest) -> Result<Net> {
    let from = log.manifest(commit).await?.ok_or_else(|| Error::internal("a commit has vanished"))?;
    log.net(&from, head).await
}

impl Pipeline {
    pub(crate) fn target_table(&self, table: &TableJob, target: usize, schema: &Schema) -> Result<TargetTable> {
        let place = &table.places[target];
        place.obstacle.clone().map_or(Ok(()), Err)?;
        Ok(TargetTable {
            name: place.table.clone(),
            schema: naming::columns(schema, self.targets[target].naming())?,
            out_of_range: table.settings.out_of_range.unwrap_or_default(),
            layout: self.targets[target].has_layout().then(|| layout(table, schema)).transpose()?,
        })
    }

    /// Decides what a target needs, or refuses to touch what is there.
    pub(crate) async fn choose(
        &self,
        table: &TableJob,
        target: usize,
        shape: &TargetTable,
        found: &Found,
        at: Position<'_>,
    ) -> Result<TargetAction> {
        let reload = |reason: &str| Ok(TargetAction::Reload { reason: reason.to_owned() });
        let adopt = |owner: &str, content: String| match self.job.targets[target].common().adopt {
            true => Ok(TargetAction::Adopt { deletes: content }),
            false => Err(Error::new(ErrorKind::Refused, format!("{} exists, and {owner}", shape.name)).remedy(
                format!("choose another place or \"table_name\", or set \"adopt\": true to replace its {content}"),
            )),
        };
        let (marker, intact) = match found {
            Found::Missing => return Ok(TargetAction::Create),
            Found::Foreign(_) if table.places[target].may_be_input => {
                let message =
                    format!("{} exists in the source's own database, and the job may be reading it", shape.name);
                return Err(
                    Error::new(ErrorKind::Refused, message).remedy("choose another \"schema\" or \"table_name\"")
                );
            }
            Found::Foreign(content) => return adopt("dice did not make it", content.clone()),
            Found::Marked { marker, .. } if marker.job != self.job.name => {
                return adopt(&format!("belongs to the job {}", marker.job), format!("{} rows", marker.rows));
            }
            Found::Marked { marker, intact } => (marker, *intact),
        };
        match at.head {
            Some(head) if at.descends_from(marker).await? => match () {
                _ if marker.generation != head.generation => reload("the table was loaded afresh"),
                _ if marker.shape != fingerprint(shape) => reload("its settings changed"),
                _ if !intact => reload("someone else altered it"),
                _ if marker.commit >= head.last_change => Ok(TargetAction::None),
                _ if table.settings.changes == Some(ChangeDetection::Full) => reload("\"changes\" is \"full\""),
                _ => Ok(TargetAction::Merge { since: marker.commit }),
            },
            _ => self.admit_stranger(table, marker, at).and(reload("the layer does not know its position")),
        }
    }

    /// A marker from a lost or restored layer proves nothing, so its table may only be replaced by a
    /// fresh read of the same source.
    fn admit_stranger(&self, table: &TableJob, marker: &Marker, at: Position) -> Result<()> {
        let held = |why: &str, remedy: &str| {
            let message = format!("the target was written from a layer that is lost or was restored, and {why}");
            Err(Error::new(ErrorKind::Held, message).remedy(remedy))
        };
        if !at.is_current {
            return held("the source could not be read", "it is reloaded once the source can be read");
        }
        if !self.options.full && (marker.source != at.source || !self.source.can_read_again()) {
            return held("this source may not have its rows", "check the job, then run with --full to replace them");
        }
        let (limit, rows) = (table.settings.max_deletes.unwrap_or_default(), at.head.map_or(marker.rows, |h| h.rows));
        let deletes = marker.rows.saturating_sub(rows);
        let hold = fingerprint(&(&table.name, marker.commit_id, deletes));
        match self.options.allow_deletes
            || self.options.approvals.contains(&hold)
            || limit.admits(marker.rows, deletes, rows)
        {
            true => Ok(()),
            false => Err(guard::held(hold, deletes, marker.rows, limit)),
        }
    }
}

/// A setting that is meant for many tables applies to the columns that each has.
fn layout(table: &TableJob, schema: &Schema) -> Result<Layout> {
    let position = |name: &String| match schema.columns.iter().position(|column| column.name == *name) {
        None if table.required.contains(name) => {
            Some(Err(Error::config(format!("the table is to be arranged by {name:?}, and has no such column"))))
        }
        found => found.map(Ok),
    };
    let settings = &table.settings;
    let cluster_by: Vec<_> = settings.cluster_by.iter().flatten().filter_map(position).collect::<Result<_>>()?;
    Ok(Layout {
        partition_by: settings.partition_by.as_ref().and_then(position).transpose()?,
        partition_unit: settings.partition_unit.unwrap_or_default(),
        partition_range: settings.partition_range,
        cluster_by: settings
            .cluster_by
            .as_ref()
            .filter(|names| names.is_empty() || !cluster_by.is_empty())
            .and(Some(cluster_by)),
    })
}

impl Run {
    /// The marker for `head`, provided that this run is still the job's writer.
    pub(crate) async fn permit(&self, head: &Manifest, shape: &TargetTable) -> Result<Marker> {
        self.claim.check().await?;
        Ok(Marker {
            format: Marker::FORMAT,
            job: self.pipeline.job.name.clone(),
            table: head.definition.name.clone(),
            source: head.definition.source.clone(),
            layer: self.claim.writer().layer,
            generation: head.generation,
            commit: head.commit,
            commit_id: head.id,
            shape: fingerprint(shape),
            rows: head.rows,
        })
    }

    pub(crate) async fn deliver(
        self: &Arc<Self>,
        table: &TableJob,
        target: usize,
        head: &Manifest,
        is_current: bool,
    ) -> Result<Delivered> {
        let (connector, log) = (&self.pipeline.targets[target], self.layer.table(&table.name));
        let shape = self.pipeline.target_table(table, target, &head.definition.schema)?;
        let (layer, source) = (Some(self.claim.writer().layer), &head.definition.source);
        let at = Position { layer, log: &log, head: Some(head), source, is_current };
        let mut drift = None;
        for attempt in 1.. {
            let found = connector.inspect(&shape.name).await?;
            let action = match (self.pipeline.choose(table, target, &shape, &found, at).await, drift.take()) {
                (Ok(TargetAction::None), _) => break,
                (Ok(TargetAction::Merge { .. }), Some(reason)) => Ok(TargetAction::Reload { reason }),
                (action, _) => action,
            };
            // What a newer run has delivered looks like a stranger's work to this one.
            self.claim.check().await?;
            let action = action?;

            let (run, commit, for_marker) = (self.clone(), head.clone(), shape.clone());
            let permit = async move { run.permit(&commit, &for_marker).await }.boxed();
            let (writer, scratch) = (self.claim.writer(), self.pipeline.options.scratch.clone());
            let delivery = Delivery { table: shape.clone(), found, writer, scratch, permit };
            let size = |version: &dyn Version| version.files().iter().map(|f| f.rows.len() * f.row_bytes).sum();
            let (volume, result) = if let TargetAction::Merge { since } = action {
                let net = net_since(&log, since, head).await?;
                let _memory = self.memory.delivery(size(&*net.from) + size(&*net.to)).await;
                let mut volume = Volume::of(&*net.to, &net.changes.inserted.or(&net.changes.updated));
                volume.rows += net.changes.deleted.len();
                (volume, connector.merge(delivery, net).await)
            } else {
                let version = log.version(head).await?;
                let _memory = self.memory.delivery(size(&*version)).await;
                (Volume::of(&*version, version.live()), connector.replace(delivery, version).await)
            };
            match result {
                Ok(receipt) => return Ok((action, volume, receipt)),
                Err(error) if attempt < ATTEMPTS && error.kind == ErrorKind::Conflict => {}
                Err(error) if matches!(action, TargetAction::Merge { .. }) && error.kind == ErrorKind::Drift => {
                    drift = Some(error.message);
                }
                Err(error) => return Err(error),
            }
        }
        Ok((TargetAction::None, Volume::default(), Receipt::default()))
    }
}
