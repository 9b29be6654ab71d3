use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wildmatch::WildMatch;

use crate::{DiffInSource, LogicalType, Lookback, OnBadRow, OnSchemaChange, Reconcile};

/// How a table is read and guarded. Goes in `defaults`, or in `overrides` under a table's name or a glob.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TableSettings {
    /// The columns that identify a row, in any order. Default: the primary key. With `[]`, or with no
    /// primary key, whole rows are compared and duplicates are kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Vec<String>>,
    /// How changes are found and applied. Default: `auto`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<ChangeDetection>,
    /// For `cursor`: a timestamp, date, integer or decimal column that grows when a row is written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cursor: Option<String>,
    /// How far below the highest cursor value a run starts, to catch late commits. Default: `"2h"`, or 10000.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lookback: Option<Lookback>,
    /// How often every value is read and compared after all. Default: `"1d"` for `cursor`, and else `"7d"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reconcile_every: Option<Reconcile>,
    /// Whether `diff` has the database find the changes. Default: `auto`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff_in_source: Option<DiffInSource>,
    /// What happens when the source's columns change. Default: `evolve`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_schema_change: Option<OnSchemaChange>,
    /// What happens to a row that cannot be read, or that a target refuses. Default: `fail`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_bad_row: Option<OnBadRow>,
    /// The most rows in quarantine, from the source or for each target, before the table fails. Default: 1000.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_bad_rows: Option<u16>,
    /// A condition in the source's SQL. Only rows that meet it are read.
    #[serde(rename = "where", skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// Names or globs of columns that are never read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exclude_columns: Option<Vec<String>>,
    /// The table's name in the layer, the reports and the targets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rename: Option<String>,
    /// A type for each named column, in place of the catalogue's. A value that does not fit is refused,
    /// except that a float type rounds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub types: Option<BTreeMap<String, LogicalType>>,
    /// What happens to a value such as `infinity` where a target cannot hold it. Default: `fail`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub out_of_range: Option<OutOfRange>,
    /// The most rows that a run may delete before the table is held. Default: `"50%"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_deletes: Option<MaxDeletes>,
    /// The column by which BigQuery partitions the table. As a default or under a glob, it applies to the tables
    /// that have the column.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition_by: Option<String>,
    /// What one partition holds of a date or timestamp. Default: `day`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition_unit: Option<PartitionUnit>,
    /// The partitions of an integer, as in `{"start": 0, "end": 1000000, "interval": 1000}`. The end is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition_range: Option<PartitionRange>,
    /// Up to four columns by which BigQuery clusters the table. Default: the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_by: Option<Vec<String>>,
}

impl TableSettings {
    /// The columns that these settings spell out in full, other than the key.
    pub fn named_columns(&self) -> impl Iterator<Item = &String> {
        let excluded = self.exclude_columns.iter().flatten().filter(|name| !is_glob(name));
        let arranging = self.partition_by.iter().chain(self.cluster_by.iter().flatten());
        excluded.chain(self.types.iter().flat_map(BTreeMap::keys)).chain(arranging)
    }

    pub fn max_bad_rows(&self) -> u64 {
        self.max_bad_rows.unwrap_or(1000).into()
    }

    /// These settings, with those that `specific` sets taking their place.
    pub(crate) fn overlaid(self, specific: &Self) -> Self {
        let specific = specific.clone();
        Self {
            key: specific.key.or(self.key),
            changes: specific.changes.or(self.changes),
            cursor: specific.cursor.or(self.cursor),
            lookback: specific.lookback.or(self.lookback),
            reconcile_every: specific.reconcile_every.or(self.reconcile_every),
            diff_in_source: specific.diff_in_source.or(self.diff_in_source),
            on_schema_change: specific.on_schema_change.or(self.on_schema_change),
            on_bad_row: specific.on_bad_row.or(self.on_bad_row),
            max_bad_rows: specific.max_bad_rows.or(self.max_bad_rows),

            filter: specific.filter.or(self.filter),
            exclude_columns: specific.exclude_columns.or(self.exclude_columns),
            rename: specific.rename.or(self.rename),
            types: specific.types.or(self.types),
            out_of_range: specific.out_of_range.or(self.out_of_range),
            max_deletes: specific.max_deletes.or(self.max_deletes),
            partition_by: specific.partition_by.or(self.partition_by),
            partition_unit: specific.partition_unit.or(self.partition_unit),
            partition_range: specific.partition_range.or(self.partition_range),
            cluster_by: specific.cluster_by.or(self.cluster_by),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeDetection {
    /// For a database table, `diff`.
    #[default]
    Auto,
    /// Compares the source with the last commit, and merges inserts, updates and deletes into the targets.
    Diff,
    /// Reads only the rows whose `cursor` is new. Deletes wait for `reconcile_every`.
    Cursor,
    /// Reads every row and, if any changed, replaces the whole table in the targets.
    Full,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OutOfRange {
    /// The delivery fails, and names the row and column.
    #[default]
    Fail,
    /// The value becomes NULL, and is counted.
    Null,
    /// The value becomes the nearest that fits (NaN has none, and becomes NULL), and is counted.
    Clamp,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PartitionUnit {
    /// An hour of a timestamp.
    Hour,
    /// A day, which for an instant is one in UTC.
    #[default]
    Day,
    /// A month.
    Month,
    /// A year.
    Year,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PartitionRange {
    pub start: i64,
    pub end: i64,
    pub interval: i64,
}

/// The limit of the delete guard.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum MaxDeletes {
    Percent(f64),
    Rows(u64),
}

impl MaxDeletes {
    /// Below this size a share says little, so only emptying the table is held.
    const SMALL_TABLE: u64 = 100;

    /// Whether a table of `before` rows may lose `deletes` of them and end with `after`.
    pub fn admits(self, before: u64, deletes: u64, after: u64) -> bool {
        match self {
            Self::Rows(limit) => deletes <= limit,
            Self::Percent(100.0) => true,
            Self::Percent(_) if before > 0 && after == 0 => false,
            Self::Percent(limit) => before < Self::SMALL_TABLE || deletes as f64 * 100.0 <= limit * before as f64,
        }
    }
}

impl Default for MaxDeletes {
    fn default() -> Self {
        Self::Percent(50.0)
    }
}

impl TryFrom<Value> for MaxDeletes {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        match text.strip_suffix('%') {
            Some(share) => share.trim().parse().ok().filter(|share| (0.0..=100.0).contains(share)).map(Self::Percent),
            None => text.parse().ok().map(Self::Rows),
        }
        .ok_or("expected a share from \"0%\" to \"100%\", or a whole number of rows")
    }
}

impl From<MaxDeletes> for Value {
    fn from(limit: MaxDeletes) -> Self {
        match limit {
            MaxDeletes::Percent(_) => limit.to_string().into(),
            MaxDeletes::Rows(rows) => rows.into(),
        }
    }
}

impl fmt::Display for MaxDeletes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Percent(share) => write!(f, "{share}%"),
            Self::Rows(rows) => write!(f, "{rows}"),
        }
    }
}

impl JsonSchema for MaxDeletes {
    fn schema_name() -> Cow<'static, str> {
        "MaxDeletes".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": ["string", "integer"],
            "description": "A number of rows, or a share such as `\"50%\"`. A share applies to tables of 100 rows or \
                more, and also holds any table that had rows and now reads empty. `\"100%\"` turns the guard off."
        })
    }
}

/// Matches a name against a glob, where `*` is any text and `?` any one character.
pub fn glob_matches(glob: &str, name: &str) -> bool {
    glob == name || (is_glob(glob) && WildMatch::new(glob).matches(name))
}

pub fn is_glob(pattern: &str) -> bool {
    pattern.contains(['*', '?'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_guard_holds_mass_deletes_and_empty_reads() {
        let guard = MaxDeletes::default();
        assert!(guard.admits(100, 50, 50));
        assert!(!guard.admits(100, 51, 49));
        assert!(guard.admits(99, 98, 1));
        assert!(!guard.admits(1, 1, 0));
        assert!(guard.admits(0, 0, 0));
        assert!(MaxDeletes::Percent(100.0).admits(500, 500, 0));
        assert!(!MaxDeletes::Rows(2).admits(10, 3, 7));
    }
}
