//! What a table is to look like, given the job and what is there already.

use dice_core::{Error, ErrorKind, LogicalType, Result, TargetTable};
use dice_job_spec::{PartitionRange, PartitionUnit};
use google_cloud_bigquery_v2::model::TableFieldSchema as Field;
use itertools::Itertools;
use serde_json::{Value, json};

use super::ledger::State;
use super::partitions::{Partitioning, Scheme};
use super::record::Columns;
use crate::api::{BigQuery, Table, TableId};
use crate::sql::{quote, string};
use crate::types::{self, declaration, fields, find};

const MAX_CLUSTERING_COLUMNS: usize = 4;
const REBUILD: &str = "drop the table, and the next run makes it again from the layer";

pub struct Design {
    pub table: TargetTable,
    /// All columns, with the descriptions and policy tags that they have now. Any that dice did not make stay.
    pub fields: Vec<Field>,
    /// Whether a column is dropped or retyped, which BigQuery cannot do in place.
    pub reshapes: bool,
    /// `None` also where the table is partitioned by something other than one of its source's columns.
    pub partitioning: Option<Partitioning>,
    pub cluster: Vec<usize>,
    pub requires_filter: bool,
    /// The table's `encryptionConfiguration`.
    pub encryption: Value,
    /// The members of the table's definition that say how it is partitioned.
    partition_members: Value,
}

impl Design {
    pub fn new(api: &BigQuery, table: TargetTable, require_filter: Option<bool>, state: &State) -> Result<Self> {
        let existing = state.table.as_ref();
        if let Some(other) = existing.filter(|existing| existing.r#type != "TABLE") {
            let error = Error::new(ErrorKind::Refused, format!("{} has the type {}", table.name, other.r#type));
            return Err(error.remedy("only a plain table can be adopted; drop it, or choose another \"table_name\""));
        }
        let is_nested_list =
            |part: &LogicalType| matches!(part, LogicalType::List(e) if matches!(**e, LogicalType::List(_)));
        if let Some(column) = table.schema.columns.iter().find(|column| column.logical.contains(&is_nested_list)) {
            return Err(Error::new(
                ErrorKind::Schema,
                format!("column {}: BigQuery has no lists of lists", column.name),
            ));
        }
        let (fields, reshapes) = merged_fields(&table, state);
        let partition_members = match (existing, wanted_partitioning(&table)?) {
            (None, wanted) => wanted.map_or(json!({}), |wanted| members(&table, &wanted)),
            (Some(existing), Some(wanted)) if partitioning_of(&table, existing).as_ref() != Some(&wanted) => {
                let message = "the table is not partitioned as \"partition_by\" says, and BigQuery cannot change that";
                return Err(Error::new(ErrorKind::Refused, message).remedy(REBUILD));
            }
            (Some(existing), _) => {
                json!({ "timePartitioning": existing.time_partitioning, "rangePartitioning": existing.range_partitioning })
            }
        };
        let encryption = match (existing.map(|existing| json!(existing.encryption_configuration)), api.encryption()) {
            (Some(present), Value::Null) => present,
            (Some(present), _) if present["kmsKeyName"].is_null() => {
                let message = "the table has no customer-managed key, and BigQuery cannot give it one";
                return Err(Error::new(ErrorKind::Refused, message).remedy(REBUILD));
            }
            (_, wanted) => wanted,
        };
        let partitioning = existing.map_or(wanted_partitioning(&table)?, |existing| partitioning_of(&table, existing));
        let required_now = existing.and_then(|existing| existing.require_partition_filter);
        Ok(Self {
            cluster: clustering(&table, existing)?,
            requires_filter: partitioning.is_some() && require_filter.or(required_now).unwrap_or(false),
            table,
            fields,
            reshapes,
            partitioning,
            encryption,
            partition_members,
        })
    }

    pub fn has_only_own_columns(&self) -> bool {
        self.fields.len() == self.table.schema.columns.len()
    }

    /// What is recorded of the columns, once a delivery has arrived.
    pub fn columns(&self) -> Columns {
        Columns::new(&self.fields, |field| position(&self.table, &field.name).is_some())
    }

    fn cluster_names(&self) -> Vec<&str> {
        self.cluster.iter().map(|&column| self.table.schema.columns[column].name.as_str()).collect()
    }

    /// A new table, as the API takes it.
    pub fn definition(&self) -> Value {
        let mut definition = self.partition_members.clone();
        definition["schema"] = json!({ "fields": self.fields });
        definition["clustering"] = json!((!self.cluster.is_empty()).then(|| json!({ "fields": self.cluster_names() })));
        definition["requirePartitionFilter"] = json!(self.requires_filter.then_some(true));
        definition["encryptionConfiguration"] = self.encryption.clone();
        definition
    }

    /// The patch that readies a table for its rows. It drops nothing.
    pub fn changes(&self, table: &Table) -> Value {
        let (mut changes, wanted) = (json!({}), self.definition());
        let added = self.fields.iter().filter(|field| find(fields(table), &field.name).is_none()).cloned();
        let widened = fields(table).iter().map(relaxed).chain(added).collect_vec();
        if widened != fields(table) {
            changes["schema"] = json!({ "fields": widened });
        }
        if wanted["clustering"] != json!(table.clustering) {
            changes["clustering"] = wanted["clustering"].clone();
        }
        if self.encryption != json!(table.encryption_configuration) && !self.encryption.is_null() {
            changes["encryptionConfiguration"] = self.encryption.clone();
        }
        if self.partitioning.is_some() && self.requires_filter != table.require_partition_filter.unwrap_or(false) {
            changes["requirePartitionFilter"] = json!(self.requires_filter);
        }
        changes
    }

    /// What [`Self::definition`] says, as SQL for people to read.
    pub fn ddl(&self, id: &TableId) -> String {
        let columns = self.fields.iter().map(|field| format!("{} {}", quote(&field.name), declaration(field)));
        let partition = self.partitioning.as_ref().map(|Partitioning { column, scheme, .. }| {
            let field = &self.table.schema.columns[*column];
            let (name, kind) = (quote(&field.name), types::field("", &field.logical).r#type);
            match scheme {
                Scheme::Time(PartitionUnit::Day) if kind == "DATE" => format!("PARTITION BY {name}"),
                Scheme::Time(unit) => format!("PARTITION BY {kind}_TRUNC({name}, {})", unit_name(*unit)),
                Scheme::Range(PartitionRange { start, end, interval }) => {
                    format!("PARTITION BY RANGE_BUCKET({name}, GENERATE_ARRAY({start}, {end}, {interval}))")
                }
            }
        });
        let cluster = format!("CLUSTER BY {}", self.cluster_names().into_iter().map(quote).join(", "));
        let key = self.encryption["kmsKeyName"].as_str().map(|key| format!("kms_key_name = {}", string(key)));
        let options = self
            .requires_filter
            .then(|| "require_partition_filter = TRUE".to_owned())
            .into_iter()
            .chain(key)
            .join(", ");
        [
            Some(format!("CREATE TABLE {id} ({})", { columns }.join(", "))),
            partition,
            (!self.cluster.is_empty()).then_some(cluster),
            (!options.is_empty()).then(|| format!("OPTIONS ({options})")),
        ]
        .into_iter()
        .flatten()
        .join("\n")
    }
}

fn position(table: &TargetTable, name: &str) -> Option<usize> {
    table.schema.columns.iter().position(|column| column.name.eq_ignore_ascii_case(name))
}

fn relaxed(field: &Field) -> Field {
    if field.mode == "REQUIRED" { field.clone().set_mode("NULLABLE") } else { field.clone() }
}

/// The table's columns in their present order, then the new ones; and whether any is dropped or retyped.
fn merged_fields(table: &TargetTable, state: &State) -> (Vec<Field>, bool) {
    let wanted = table.schema.columns.iter().map(|column| types::field(&column.name, &column.logical)).collect_vec();
    let present = state.table.as_ref().map_or(&[][..], fields);
    let own = state.position.as_ref().and_then(|position| position.columns.own(present)).unwrap_or_default();
    let (mut merged, mut reshapes) = (Vec::new(), false);
    for field in present {
        match find(&wanted, &field.name) {
            Some(wanted) if declaration(wanted) != declaration(field) => {
                merged.push(annotated(wanted.clone(), field));
                reshapes = true;
            }
            None if own.contains(&field) => reshapes = true,
            _ => merged.push(relaxed(field)),
        }
    }
    merged.extend(wanted.into_iter().filter(|field| find(present, &field.name).is_none()));
    (merged, reshapes)
}

/// Gives a column the description and the protection that another has.
pub fn annotated(mut field: Field, like: &Field) -> Field {
    field.description.clone_from(&like.description);
    field.policy_tags.clone_from(&like.policy_tags);
    field.data_policies.clone_from(&like.data_policies);
    for member in &mut field.fields {
        if let Some(like) = find(&like.fields, &member.name) {
            *member = annotated(member.clone(), like);
        }
    }
    field
}

fn unit_name(unit: PartitionUnit) -> String {
    format!("{unit:?}").to_uppercase()
}

fn wanted_partitioning(table: &TargetTable) -> Result<Option<Partitioning>> {
    let Some((layout, column)) = table.layout.as_ref().and_then(|layout| Some((layout, layout.partition_by?))) else {
        return Ok(None);
    };
    let dice_core::Column { name, logical, .. } = &table.schema.columns[column];
    let by = |scheme| Partitioning { column, logical: logical.clone(), scheme };
    let schemes = [Some(Scheme::Time(layout.partition_unit)), layout.partition_range.map(Scheme::Range)];
    schemes.into_iter().flatten().map(by).find(Partitioning::is_possible).map(Some).ok_or_else(|| {
        Error::config(format!("BigQuery cannot partition by the {logical} column {name} in this way"))
            .remedy("it takes a timestamp, a date (not by hour), or an integer with \"partition_range\"")
    })
}

fn members(table: &TargetTable, partitioning: &Partitioning) -> Value {
    let field = &table.schema.columns[partitioning.column].name;
    match partitioning.scheme {
        Scheme::Time(unit) => json!({ "timePartitioning": { "field": field, "type": unit_name(unit) } }),
        Scheme::Range(PartitionRange { start, end, interval }) => {
            let [start, end, interval] = [start, end, interval].map(|number| number.to_string());
            json!({ "rangePartitioning": { "field": field, "range": { "start": start, "end": end, "interval": interval } } })
        }
    }
}

fn partitioning_of(table: &TargetTable, existing: &Table) -> Option<Partitioning> {
    let (name, scheme) = match (&existing.time_partitioning, &existing.range_partitioning) {
        (Some(time), _) => {
            (time.field.as_ref()?, Scheme::Time(serde_json::from_value(json!(time.r#type.to_lowercase())).ok()?))
        }
        (_, Some(by)) => {
            let range = by.range.as_ref()?;
            let [start, end, interval] = [&range.start, &range.end, &range.interval].map(|number| number.parse().ok());
            (&by.field, Scheme::Range(PartitionRange { start: start?, end: end?, interval: interval? }))
        }
        (None, None) => return None,
    };
    let column = position(table, name)?;
    let logical = table.schema.columns[column].logical.clone();
    Some(Partitioning { column, logical, scheme }).filter(Partitioning::is_possible)
}

/// What `cluster_by` says; or else what the table has, if those columns stay; or else the key.
fn clustering(table: &TargetTable, existing: Option<&Table>) -> Result<Vec<usize>> {
    let can_cluster = |&column: &usize| {
        use LogicalType::*;
        !matches!(table.schema.columns[column].logical, Float32 | Float64 | Bytes | Time | Json | List(_) | Struct(_))
    };
    if let Some(named) = table.layout.as_ref().and_then(|layout| layout.cluster_by.clone()) {
        let Some(&unfit) = named.iter().find(|column| !can_cluster(column)) else { return Ok(named) };
        let dice_core::Column { name, logical, .. } = &table.schema.columns[unfit];
        return Err(Error::config(format!("BigQuery cannot cluster by the {logical} column {name}")));
    }
    let present = existing.and_then(|existing| existing.clustering.as_ref()).and_then(|clustering| {
        clustering.fields.iter().map(|name| position(table, name).filter(can_cluster)).collect::<Option<Vec<_>>>()
    });
    let key = || table.schema.key.iter().copied().filter(can_cluster).take(MAX_CLUSTERING_COLUMNS).collect();
    Ok(present.unwrap_or_else(key))
}
