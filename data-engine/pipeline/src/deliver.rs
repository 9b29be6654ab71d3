//! Brings one table of one target up to a commit.

use std::sync::Arc;

use dice_core::{Delivery, ErrorKind, Found, Marker, Receipt, Result, TargetTable, Version, Work, fingerprint};
use dice_layer::{Manifest, Table, TableVersion, Withheld};
use futures::FutureExt;

use crate::choose::Position;
use crate::rejects::refused;
use crate::run::{ATTEMPTS, Run};
use crate::survey::TableJob;
use crate::{TargetAction, TargetReport, Volume};

/// One try at a delivery.
struct Shipment<'a> {
    target: usize,
    shape: &'a TargetTable,
    log: &'a Table,
    found: &'a Found,
    version: Arc<TableVersion>,
    /// What the target has now, if that is known.
    in_target: Option<Arc<TableVersion>>,
    merges: bool,
}

impl Run {
    /// The marker of a mirror that has all of `head`.
    pub(crate) fn marker(&self, head: &Manifest, shape: &TargetTable) -> Marker {
        Marker {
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
            write: Default::default(),
            withheld: None,
        }
    }

    /// `head` is the last commit of `log`, which is the table's own or that of the target's write mode.
    pub(crate) async fn deliver(
        self: &Arc<Self>,
        table: &TableJob,
        target: usize,
        (log, head): &(Table, Manifest),
        is_current: bool,
    ) -> Result<TargetReport> {
        let shape = self.pipeline.target_table(table, target, &head.definition.schema)?;
        let (layer, source) = (Some(self.claim.writer().layer), &head.definition.source);
        let at = Position { layer, log, head: Some(head), source, is_current };
        let (mut drift, mut attempt) = (None, 1);
        loop {
            let found = self.pipeline.targets[target].inspect(&shape.name).await?;
            let action = match (self.pipeline.choose(table, target, &shape, &found, at).await, drift.take(), &found) {
                (Ok(TargetAction::None), _, Found::Marked { marker, .. }) => {
                    let rejected = marker.withheld.as_ref().map_or(0, |(rows, _)| *rows);
                    return Ok(TargetReport { action: Some(TargetAction::None), rejected, ..Default::default() });
                }
                (Ok(TargetAction::Merge { .. }), Some(reason), _) => Ok(TargetAction::Reload { reason }),
                (action, ..) => action,
            };
            // What a newer run has delivered looks like a stranger's work to this one.
            self.claim.check().await?;
            let action = action?;

            let (merges, version) = (matches!(action, TargetAction::Merge { .. }), log.version(head).await?);
            let had = if merges || table.quarantines() { at.in_target(&found).await } else { Ok(None) };
            // A reload is the way out of a damaged commit.
            let (in_target, had) = had.or_else(|error| if merges { Err(error) } else { Ok(None) })?.unzip();
            let mut rows = had.clone().unwrap_or_default().rows;
            let in_target = in_target.zip(had).map(|(then, had)| then.withholding(&had).seen_as(version.schema()));
            let stays = merges && table.quarantines() && !self.pipeline.options.retry_rejects;
            rows.retain(|row| stays && version.live().contains(row.id));
            let withheld = Withheld::new(rows, in_target.as_deref());
            let shipment = Shipment { target, shape: &shape, log, found: &found, version, in_target, merges };
            match self.ship_what_it_takes(table, &shipment, withheld).await {
                Ok(report) => return Ok(TargetReport { action: Some(action), ..report }),
                Err(error) if attempt < ATTEMPTS && error.kind == ErrorKind::Conflict => attempt += 1,
                Err(error) if merges && error.kind == ErrorKind::Drift => drift = Some(error.message),
                Err(error) => return Err(error),
            }
        }
    }

    /// Only a delivery that has been refused pays for finding out which rows are at fault.
    async fn ship_what_it_takes(
        self: &Arc<Self>,
        table: &TableJob,
        shipment: &Shipment<'_>,
        withheld: Withheld,
    ) -> Result<TargetReport> {
        let refusal = match self.ship(shipment, &withheld).await {
            Err(error) if error.kind == ErrorKind::Data && table.quarantines() => error,
            done => return done,
        };
        let Shipment { target, shape, version, in_target, merges, .. } = shipment;
        let mut suspects = version.live().without(&withheld.ids());
        if let Some(in_target) = in_target.as_ref().filter(|_| *merges) {
            suspects = suspects.without(in_target.live());
        }
        let (connector, budget) = (&*self.pipeline.targets[*target], table.settings.max_bad_rows());
        let memory = self.memory.delivery(size(&**version)).await;
        let found =
            refused(connector, shape, version, &suspects, in_target.clone(), (withheld.rows.len() as u64, budget))
                .await?;
        drop(memory);
        if found.is_empty() {
            return Err(refusal);
        }
        self.ship(shipment, &Withheld::new([withheld.rows, found].concat(), in_target.as_deref())).await
    }

    async fn ship(self: &Arc<Self>, shipment: &Shipment<'_>, withheld: &Withheld) -> Result<TargetReport> {
        let Shipment { target, shape, log, found, version, in_target, merges } = shipment;
        let (version, rejected) = (version.withholding(withheld), withheld.rows.len() as u64);
        let mut marker = self.marker(&version.manifest, shape);
        (marker.rows, marker.write) = (version.live().len(), self.pipeline.job.targets[*target].common().write);
        if rejected > 0 {
            marker.withheld = Some((rejected, log.put_withheld(withheld).await?));
        }
        let work = match in_target.as_ref().filter(|_| *merges) {
            Some(in_target) => Work::Merge(in_target.net_to(&version).await?),
            None => Work::Replace(version),
        };
        let (claim, scratch) = (self.claim.clone(), self.pipeline.options.scratch.clone());
        let permit = async move { claim.check().await.map(|()| marker) }.boxed();
        let delivery = Delivery {
            table: TargetTable::clone(shape),
            found: Found::clone(found),
            writer: self.claim.writer(),
            scratch,
            permit,
        };
        let connector = &self.pipeline.targets[*target];
        let (volume, receipt) = match work {
            Work::Merge(net) => {
                let _memory = self.memory.delivery(size(&*net.from) + size(&*net.to)).await;
                let mut volume = Volume::of(&*net.to, &net.changes.inserted.or(&net.changes.updated));
                volume.rows += net.changes.deleted.len();
                (volume, connector.merge(delivery, net).await?)
            }
            Work::Replace(version) => {
                let _memory = self.memory.delivery(size(&*version)).await;
                (Volume::of(&*version, version.live()), connector.replace(delivery, version).await?)
            }
        };
        Ok(TargetReport { rejected, ..delivered(volume, receipt) })
    }
}

pub fn delivered(volume: Volume, Receipt { out_of_range, billing }: Receipt) -> TargetReport {
    TargetReport { volume, out_of_range, billing, ..Default::default() }
}

fn size(version: &dyn Version) -> u64 {
    version.files().iter().map(|file| file.rows.len() * file.row_bytes).sum()
}
