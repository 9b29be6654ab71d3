//! What a delivery will do, worked out from the layer alone.

use dice_core::{Error, ErrorKind, Net, Result, RowIds, Version};
use std::sync::Arc;

use super::design::Design;
use super::files::Loadable;
use super::footprint::Footprint;
use super::parameters;
use super::partitions::{MAX_PER_JOB, MAX_PER_TABLE};
use super::rows::{Part, Rows};
use super::statements::{Input, Operation, Statements, has_exact_key};
use crate::api::TableId;

/// Up to this many rows go as a query parameter, if one request holds them.
const MAX_SMALL_ROWS: u64 = 5000;

pub struct Plan {
    pub operation: Operation,
    pub rows: Rows,
    pub footprint: Footprint,
}

impl Plan {
    /// `is_empty` says that the rows go to a table that has none.
    pub async fn replace(design: &Design, version: &Arc<dyn Version>, is_empty: bool) -> Result<Self> {
        let (old, new) = (Part::new(version, RowIds::default()), Part::new(version, version.live().clone()));
        let footprint = Footprint::of(design, &old, &new).await?;
        if footprint.partition_count() > MAX_PER_TABLE {
            let message = format!(
                "the rows span {} partitions, and a table may have {MAX_PER_TABLE}",
                footprint.partition_count()
            );
            return Err(Error::new(ErrorKind::Refused, message).remedy("set a larger \"partition_unit\""));
        }
        let operation = if is_empty { Operation::Append } else { Operation::Replace };
        Ok(Self { operation, rows: Rows { old, old_columns: Vec::new(), new }, footprint })
    }

    pub async fn merge(design: &Design, Net { from, to, changes }: &Net) -> Result<Self> {
        let mut old = Part::new(from, changes.deleted.or(&changes.replaced));
        let new = Part::new(to, changes.inserted.or(&changes.updated));
        let footprint = Footprint::of(design, &old, &new).await?;
        let mut old_columns = design.table.schema.positions();
        let operation = if old.rows.is_empty() {
            Operation::Append
        } else if has_exact_key(design) && footprint.partition_count() <= MAX_PER_JOB {
            old.rows = changes.deleted.clone();
            old_columns.retain(|column| design.table.schema.key.contains(column));
            Operation::MergeByKey
        } else {
            Operation::MergeByRow
        };
        Ok(Self { operation, rows: Rows { old, old_columns, new }, footprint })
    }

    pub fn is_small(&self) -> bool {
        self.rows.count() <= MAX_SMALL_ROWS
    }

    pub fn loadable(&self, design: &Design) -> Loadable {
        Loadable::new(&design.table.schema, !self.rows.old.rows.is_empty())
    }

    /// Whether a load job can write the table itself, with no staging table and no query to pay for.
    pub fn loads_directly(&self, design: &Design) -> bool {
        matches!(self.operation, Operation::Append | Operation::Replace)
            && self.footprint.partition_count() <= MAX_PER_JOB
            && design.has_only_own_columns()
            && self.loadable(design).is_final
    }

    pub fn script(&self, design: &Design, table: &TableId, input: Option<&Input>) -> String {
        Statements { design, table: table.to_string(), input }.script(self.operation, &self.footprint)
    }

    /// The SQL that would run, for people to read.
    pub fn preview(&self, design: &Design, table: &TableId) -> Option<String> {
        let schema = &design.table.schema;
        let input = match self.rows.count() {
            0 => return (self.operation == Operation::Replace).then(|| self.script(design, table, None)),
            _ if self.is_small() => parameters::input(schema),
            rows if self.loads_directly(design) => {
                return Some(format!("-- One load job writes {rows} rows to {table}"));
            }
            _ => self.loadable(design).input(schema, "_dice_stage"),
        };
        Some(self.script(design, table, Some(&input)))
    }
}

/// The MERGE that changes will get, before any are known.
pub fn merge_outline(design: &Design, table: &TableId) -> String {
    let schema = &design.table.schema;
    let partitions = design.partitioning.iter().map(|by| (by.column, "in the partitions of the old and new versions"));
    let bounds = design.cluster.iter().map(|&column| (column, "between the least and greatest of the old versions"));
    let describe =
        |(column, what): (usize, &str)| format!("<{} {what}>", crate::sql::quote(&schema.columns[column].name));
    let pruning: Vec<_> = partitions.chain(bounds).map(describe).collect();
    let rows = Loadable::new(schema, true).input(schema, "_dice_stage").select(design);
    let operation = if has_exact_key(design) { Operation::MergeByKey } else { Operation::MergeByRow };
    let statements = Statements { design, table: table.to_string(), input: None };
    format!("-- For updates and deletes that a run finds:\n{}", statements.statement(operation, &rows, &pruning))
}
