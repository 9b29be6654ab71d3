//! Where in a table a delivery's rows are. BigQuery prunes by literals alone, and the layer knows both the new
//! version of each changed row and the version that the table has now.

use dice_core::{Cells, LogicalType, Result, Value};
use futures::TryStreamExt;
use itertools::Itertools;

use super::design::Design;
use super::partitions::Partitions;
use super::rows::Part;
use crate::sql::{literal, quote};

/// Longer text would only swell the statement.
const MAX_BOUND_BYTES: usize = 200;

pub struct Footprint {
    /// Those of both the old and the new versions.
    pub partitions: Option<Partitions>,
    /// Of the old versions, which are all that a statement has to find.
    bounds: Vec<Bounds>,
}

/// A value in the order in which BigQuery sorts its column.
#[derive(PartialEq, Eq, PartialOrd, Ord, Clone)]
enum Rank {
    Number(i128),
    Bytes(Vec<u8>),
}

/// The least and greatest value of a clustering column, each with its literal.
struct Bounds {
    column: usize,
    extremes: Option<[(Rank, String); 2]>,
    has_null: bool,
}

impl Footprint {
    pub async fn of(design: &Design, old: &Part, new: &Part) -> Result<Self> {
        let schema = &design.table.schema;
        // An unbounded decimal is text here, and sorts differently there.
        let sortable = design.cluster.iter().filter(|&&column| schema.columns[column].logical != LogicalType::Numeric);
        let mut bounds = sortable.map(|&column| Bounds { column, extremes: None, has_null: false }).collect_vec();
        let mut partitions = design.partitioning.clone().map(Partitions::new);
        for (part, bounds) in [(old, &mut bounds[..]), (new, &mut [])] {
            let wanted = bounds.iter().map(|bounds| bounds.column).chain(design.partitioning.iter().map(|p| p.column));
            let mut columns = wanted.collect_vec();
            if columns.is_empty() {
                continue;
            }
            // With the key, by which an error names its row.
            columns = columns.into_iter().chain(schema.key.iter().copied()).sorted().dedup().collect();
            let (projected, mut batches) = (schema.project(&columns), part.read(&design.table, &columns));
            while let Some((batch, _)) = batches.try_next().await? {
                let cells = projected.cells(&batch);
                let of = |column: usize| &cells[columns.partition_point(|other| *other < column)];
                partitions.iter_mut().for_each(|found| found.add(of(found.of.column), batch.num_rows()));
                bounds.iter_mut().for_each(|bounds| bounds.add(of(bounds.column), batch.num_rows()));
            }
        }
        Ok(Self { partitions, bounds })
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.as_ref().map_or(0, Partitions::count)
    }

    /// Conditions on the clustering columns of the table called `alias`.
    pub fn bounds(&self, design: &Design, alias: &str) -> Vec<String> {
        let condition = |bounds: &Bounds| {
            let column = format!("{alias}.{}", quote(&design.table.schema.columns[bounds.column].name));
            let [(_, least), (_, greatest)] = bounds.extremes.as_ref()?;
            let or_null = if bounds.has_null { format!(" OR {column} IS NULL") } else { String::new() };
            (least.len().max(greatest.len()) <= MAX_BOUND_BYTES)
                .then(|| format!("({column} BETWEEN {least} AND {greatest}{or_null})"))
        };
        self.bounds.iter().filter_map(condition).collect()
    }
}

impl Bounds {
    fn add(&mut self, cells: &Cells, rows: usize) {
        self.has_null |= cells.nulls.is_some();
        let ranked = (0..rows).filter_map(|row| Some((rank(&cells.get(row))?, row)));
        let Some((least, greatest)) = ranked.minmax().into_option() else { return };
        let spelled = |(rank, row): (Rank, usize)| (rank, literal(&cells.get(row)).expect("what ranks has a literal"));
        let [least, greatest] = [least, greatest].map(spelled);
        self.extremes = Some(match self.extremes.take() {
            Some([low, high]) => [low.min(least), high.max(greatest)],
            None => [least, greatest],
        });
    }
}

/// Text sorts by code point, as its UTF-8 does, and a UUID's text as its bytes do.
fn rank(value: &Value) -> Option<Rank> {
    Some(match *value {
        Value::Bool(value) => Rank::Number(value.into()),
        Value::Int16(value) => Rank::Number(value.into()),
        Value::Int32(value) | Value::Date(value) => Rank::Number(value.into()),
        Value::Int64(value) | Value::Timestamp(value) | Value::TimestampTz(value) => Rank::Number(value.into()),
        Value::Decimal { mantissa, .. } => Rank::Number(mantissa),
        Value::Text(text) => Rank::Bytes(text.into()),
        Value::Uuid(bytes) => Rank::Bytes(bytes.into()),
        _ => return None,
    })
}
