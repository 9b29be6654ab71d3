//! The SQL of a delivery.

use dice_core::{LogicalType, OutOfRange};
use itertools::Itertools;

use super::design::Design;
use super::footprint::Footprint;
use super::partitions::Partitions;
use crate::sql::quote;
use crate::types;

/// True of a version to remove, and false of one to add.
pub const IS_OLD: &str = "_dice_is_old";
const TARGET: &str = "_target";
const CHANGE: &str = "_change";

/// Where a statement finds the delivery's rows.
pub struct Input {
    /// What follows FROM.
    pub from: String,
    /// For each of the table's columns, an expression of its type.
    pub columns: Vec<String>,
    /// The expression for [`IS_OLD`]. Without one, all rows are new.
    pub is_old: Option<String>,
}

impl Input {
    /// An array with `value` in place of each `item`.
    pub fn mapped(array: &str, item: &str, value: &str) -> String {
        format!("ARRAY(SELECT {value} FROM UNNEST({array}) AS {item} WITH OFFSET AS {item}_at ORDER BY {item}_at)")
    }

    pub fn select(&self, design: &Design) -> String {
        let named = self.columns.iter().zip(names(design)).map(|(sql, name)| format!("{sql} AS {name}")).join(", ");
        format!("SELECT {named}, {} AS {IS_OLD} FROM {}", self.is_old.as_deref().unwrap_or("FALSE"), self.from)
    }
}

/// The value that some text spells. `PARSE_JSON` fails rather than round.
pub fn parsed(scalar: &LogicalType, text: &str) -> String {
    match types::field("", scalar).r#type.as_str() {
        "STRING" => text.to_owned(),
        "BYTES" => format!("FROM_BASE64({text})"),
        "JSON" => format!("PARSE_JSON({text})"),
        name => format!("CAST({text} AS {name})"),
    }
}

pub fn names(design: &Design) -> Vec<String> {
    design.table.schema.columns.iter().map(|column| quote(&column.name)).collect()
}

/// What a delivery does to the table.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation {
    Append,
    Replace,
    /// Updates and deletes rows by their key.
    MergeByKey,
    /// Removes old versions by their whole content, and adds new ones. No row then changes its partition, so
    /// this can go one group of partitions at a time.
    MergeByRow,
}

/// Whether two keys are equal in BigQuery just when they are in the layer. `1.0` and `1.00` are not, nor two
/// infinities that have become NULL.
pub fn has_exact_key(design: &Design) -> bool {
    use LogicalType::*;
    let is_exact = |&column: &usize| match design.table.schema.columns[column].logical {
        Bool | Int16 | Int32 | Int64 | Text | Bytes | Uuid | Interval => true,
        Decimal { .. } | Date | Time | Timestamp | TimestampTz => design.table.out_of_range == OutOfRange::Fail,
        Float32 | Float64 | Numeric | Json | List(_) | Struct(_) => false,
    };
    !design.table.schema.key.is_empty() && design.table.schema.key.iter().all(is_exact)
}

pub struct Statements<'a> {
    pub design: &'a Design,
    /// The table, as SQL.
    pub table: String,
    pub input: Option<&'a Input>,
}

impl Statements<'_> {
    /// One statement, or a transaction where one cannot do it. Without an input there are no rows to add.
    pub fn script(&self, operation: Operation, footprint: &Footprint) -> String {
        let groups =
            footprint.partitions.as_ref().map_or(vec![None], |all| all.groups().into_iter().map(Some).collect());
        let mut statements = Vec::new();
        if operation == Operation::Replace {
            statements.extend(self.clear(&groups));
        }
        for (group, input) in groups.iter().cartesian_product(self.input) {
            let mut rows = input.select(self.design);
            if let Some(group) = group.as_ref().filter(|_| groups.len() > 1) {
                rows = format!("SELECT * FROM ({rows}) WHERE {}", group.share_condition(&self.partition_column(group)));
            }
            let partitions =
                group.iter().map(|group| group.condition(&format!("{TARGET}.{}", self.partition_column(group))));
            let pruning = partitions.chain(footprint.bounds(self.design, TARGET)).collect_vec();
            statements.push(self.statement(operation, &rows, &pruning));
        }
        match &statements[..] {
            [only] => only.clone(),
            all => format!("BEGIN TRANSACTION;\n{};\nCOMMIT TRANSACTION;", all.join(";\n")),
        }
    }

    /// `pruning` has conditions on the table that hold of every row that the statement must find.
    pub fn statement(&self, operation: Operation, rows: &str, pruning: &[String]) -> String {
        let (table, names) = (&self.table, names(self.design));
        let of = |alias: &str| names.iter().map(|name| format!("{alias}.{name}")).join(", ");
        let (list, pruning) =
            (names.join(", "), pruning.iter().map(|condition| format!("\n  AND {condition}")).join(""));
        let (source, same, update) = match operation {
            Operation::Append | Operation::Replace => {
                return format!("INSERT INTO {table} ({list})\nSELECT {} FROM ({rows}) AS {CHANGE}", of(CHANGE));
            }
            Operation::MergeByKey => {
                let key = &self.design.table.schema.key;
                let same = key.iter().map(|&i| format!("{TARGET}.{0} = {CHANGE}.{0}", names[i])).join(" AND ");
                let others = names.iter().enumerate().filter(|(i, _)| !key.contains(i));
                let assignments = others.map(|(_, name)| format!("{name} = {CHANGE}.{name}")).join(", ");
                let update = (!assignments.is_empty()).then(|| format!("\nWHEN MATCHED THEN UPDATE SET {assignments}"));
                (rows.to_owned(), same, update.unwrap_or_default())
            }
            // Rows have no identity, so all copies of a row go, and those beyond the number to remove come back.
            Operation::MergeByRow => {
                let (content, any) =
                    (self.content(TARGET), names.iter().map(|n| format!("ANY_VALUE({CHANGE}.{n}) AS {n}")));
                let source = format!(
                    "WITH _changes AS ({rows}),\n  \
                     _gone AS (SELECT {any}, {changed} AS _dice_content, COUNT(*) AS _dice_copies \
                     FROM _changes AS {CHANGE} WHERE {IS_OLD} GROUP BY _dice_content)\n  \
                     SELECT {list}, {IS_OLD}, CAST(NULL AS STRING) AS _dice_content FROM _changes WHERE NOT {IS_OLD}\n  \
                     UNION ALL SELECT {list}, TRUE, _dice_content FROM _gone\n  \
                     UNION ALL SELECT {kept}, FALSE, NULL FROM {table} AS {TARGET} CROSS JOIN _gone \
                     WHERE {content} = _gone._dice_content{pruning}\n  \
                     QUALIFY ROW_NUMBER() OVER (PARTITION BY _gone._dice_content) > _gone._dice_copies",
                    any = { any }.join(", "),
                    changed = self.content(CHANGE),
                    kept = of(TARGET),
                );
                (source, format!("{content} = {CHANGE}._dice_content"), String::new())
            }
        };
        format!(
            "MERGE INTO {table} AS {TARGET}\nUSING ({source}) AS {CHANGE}\nON {same}{pruning}\n\
             WHEN MATCHED AND {CHANGE}.{IS_OLD} THEN DELETE{update}\n\
             WHEN NOT MATCHED AND NOT {CHANGE}.{IS_OLD} THEN INSERT ({list}) VALUES ({})",
            of(CHANGE)
        )
    }

    /// Text that is equal for rows that no query can tell apart.
    fn content(&self, alias: &str) -> String {
        let mut parts = Vec::new();
        for column in &self.design.table.schema.columns {
            let sql = format!("{alias}.{}", quote(&column.name));
            // SQL's NULL and JSON's are written alike.
            parts.extend((column.logical == LogicalType::Json).then(|| format!("{sql} IS NULL")));
            parts.push(sql);
        }
        format!(
            "TO_JSON_STRING(STRUCT({}))",
            parts.iter().enumerate().map(|(i, sql)| format!("{sql} AS c{i}")).join(", ")
        )
    }

    /// Both forms keep the table's policies. A table that requires a partition filter cannot be truncated.
    fn clear(&self, groups: &[Option<Partitions>]) -> Vec<String> {
        if !self.design.requires_filter {
            return vec![format!("TRUNCATE TABLE {}", self.table)];
        }
        let conditions = groups.iter().flatten().map(|group| group.share_condition(&self.partition_column(group)));
        conditions.map(|condition| format!("DELETE FROM {} WHERE {condition}", self.table)).collect()
    }

    fn partition_column(&self, partitions: &Partitions) -> String {
        quote(&self.design.table.schema.columns[partitions.of.column].name)
    }
}
