//! Decides what one table of one target needs.

use std::sync::Arc;

use dice_core::{Error, ErrorKind, Found, Layout, Marker, Result, Schema, TargetTable, WriteMode, fingerprint};
use dice_job_spec::ChangeDetection;
use dice_layer::{Manifest, Table, TableVersion, Withheld};
use uuid::Uuid;

use crate::survey::TableJob;
use crate::{Pipeline, TargetAction, guard, naming};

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

    /// The commit that a target has, and what it refused of that, if its marker is of this log.
    pub async fn in_target(&self, found: &Found) -> Result<Option<(Arc<TableVersion>, Withheld)>> {
        let Found::Marked { marker, .. } = found else { return Ok(None) };
        if !self.descends_from(marker).await? {
            return Ok(None);
        }
        let withheld = match &marker.withheld {
            Some((_, segment)) => self.log.withheld(segment).await?,
            None => Withheld::default(),
        };
        Ok(Some((self.log.version(&self.log.require(marker.commit).await?).await?, withheld)))
    }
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
        let mode = self.job.targets[target].common().write;
        let adopt = |owner: &str, content: String| match self.job.targets[target].common().adopt {
            _ if mode == WriteMode::Append => {
                Err(Error::new(ErrorKind::Refused, format!("{} exists, and {owner}", shape.name)).remedy(
                    "\"append\" empties no table, and does not share one; choose another place or \"table_name\"",
                ))
            }
            true => Ok(TargetAction::Adopt { deletes: content }),
            false => Err(Error::new(ErrorKind::Refused, format!("{} exists, and {owner}", shape.name)).remedy(
                format!("choose another place or \"table_name\", or set \"adopt\": true to replace its {content}"),
            )),
        };
        let is_own = matches!(found, Found::Marked { marker, .. } if marker.job == self.job.name);
        if self.options.own_layer_only && !at.is_current && !is_own {
            return Err(Error::new(ErrorKind::Refused, "a new target gets the table only once the source can be read"));
        }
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
                _ if marker.shape != fingerprint(shape)
                    && !self.has_only_evolved(table, target, marker, at).await? =>
                {
                    reload("its settings changed")
                }
                // Its owner may well remove the old changes.
                _ if !intact && mode != WriteMode::Append => reload("someone else altered it"),
                _ if marker.withheld.is_some() && (self.options.retry_rejects || !table.quarantines()) => {
                    Ok(TargetAction::Merge { since: marker.commit })
                }
                _ if marker.commit >= head.last_change => Ok(TargetAction::None),
                _ if table.settings.changes == Some(ChangeDetection::Full) && mode == WriteMode::Mirror => {
                    reload("\"changes\" is \"full\"")
                }
                _ => Ok(TargetAction::Merge { since: marker.commit }),
            },
            _ if marker.write != WriteMode::Mirror => {
                let message = format!(
                    "{} was written as \"{}\" from another log, as after a change of mode or key or a lost layer, and its rows have no other copy",
                    shape.name, marker.write
                );
                Err(Error::new(ErrorKind::Held, message)
                    .remedy("rename or drop it, or choose another \"table_name\", to start a new one"))
            }
            _ if mode != WriteMode::Mirror => self.admit_stranger(table, marker, at).and(reload("\"write\" changed")),
            _ => self.admit_stranger(table, marker, at).and(reload("the layer does not know its position")),
        }
    }

    /// Whether the settings still give the shape that the target has for the columns that the table had then.
    async fn has_only_evolved(
        &self,
        table: &TableJob,
        target: usize,
        marker: &Marker,
        at: Position<'_>,
    ) -> Result<bool> {
        let then = at.log.require(marker.commit).await?.definition.schema;
        Ok(self.target_table(table, target, &then).is_ok_and(|shape| fingerprint(&shape) == marker.shape))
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
