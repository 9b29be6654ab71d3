//! One read of one relation: which way it goes, and its splits.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use dice_core::{BatchStream, Billing, Column, Error, ErrorKind, ReadRequest, Result, Schema, Snapshot, Split};
use dice_job_spec::ReadMethod;
use futures::{StreamExt, TryStreamExt, stream};
use google_cloud_bigquery_v2::model::TableFieldSchema as Field;
use itertools::Itertools;
use serde_json::json;

use super::Reader;
use super::conform::batches;
use super::export::Export;
use super::relation::Relation;
use super::storage::Session;
use crate::api::{Table, TableId};
use crate::sql::quote;
use crate::types;

/// An export is free, but takes a job and a bucket. Below this size the Storage Read API is done sooner.
const MIN_EXPORT_BYTES: i64 = 1 << 30;

pub struct TableSnapshot {
    reader: Arc<Reader>,
    relation: Relation,
    /// The columns to read.
    fields: Vec<Field>,
    /// Their own types, and those that the job asks for.
    natural: Schema,
    schema: Schema,
    excluded: Vec<String>,
    scratch: PathBuf,
    /// Why it is read as it is.
    method: String,
    started: Option<Started>,
    splits: Vec<Split>,
    bill: Billing,
    temporary_table: Option<TableId>,
    /// The table that is read, if all of its rows should arrive.
    whole: Option<(TableId, Table)>,
    rows_read: AtomicU64,
}

enum Started {
    Storage(Session),
    Export(Export),
}

impl TableSnapshot {
    pub fn new(reader: Arc<Reader>, relation: Relation, request: &ReadRequest) -> Result<Self> {
        let names = relation.fields.iter().map(|field| field.name.as_str()).collect_vec();
        let (kept, key) = dice_sql::selection::columns(&names, &relation.primary_key, request)?;
        let excluded = (0..names.len()).filter(|i| !kept.contains(i)).map(|i| names[i].to_owned()).collect();
        let fields = kept.iter().map(|&i| relation.fields[i].clone()).collect_vec();
        let columns = fields.iter().map(|field| Ok(Column::new(&field.name, types::logical(field)?)));
        let natural = Schema { columns: columns.collect::<Result<_>>()?, key };
        let mut schema = natural.clone();
        for column in &mut schema.columns {
            if let Some(wanted) = request.settings.types.as_ref().and_then(|types| types.get(&column.name)) {
                column.logical = wanted.clone();
            }
        }
        let mut snapshot = Self {
            reader,
            relation,
            fields,
            natural,
            schema,
            excluded,
            scratch: request.scratch.clone(),
            method: String::new(),
            started: None,
            splits: Vec::new(),
            bill: Billing::default(),
            temporary_table: None,
            whole: None,
            rows_read: 0.into(),
        };
        snapshot.choose(snapshot.relation.stored.as_ref().map(|(_, table)| table.num_bytes.unwrap_or(0)))?;
        Ok(snapshot)
    }

    /// Whether some of a stored table's rows or columns are not wanted.
    fn is_partial(&self) -> bool {
        self.relation.stored.is_some() && (self.relation.filter.is_some() || !self.excluded.is_empty())
    }

    /// Says whether to export, and notes why. A query's size is known only once it has run.
    fn choose(&mut self, bytes: Option<i64>) -> Result<bool> {
        fn resists_export(field: &Field) -> bool {
            ["GEOGRAPHY", "INTERVAL", "RANGE"].contains(&field.r#type.as_str())
                || field.fields.iter().any(resists_export)
        }
        let awkward = self.fields.iter().find(|field| resists_export(field));
        let awkward = awkward.map(|field| format!("column {} has a type that Parquet does not keep", field.name));
        let size = |bytes: i64| format!("its {} MiB are", bytes >> 20);
        let (exports, why) = match (self.reader.method, awkward, bytes) {
            (ReadMethod::Export, Some(why), _) => return Err(Error::config(why).remedy("set \"read\" to \"storage\"")),
            (method @ (ReadMethod::Storage | ReadMethod::Export), ..) => {
                (method == ReadMethod::Export, "\"read\" says so".into())
            }
            _ if self.reader.api.staging.is_none() => (false, "no \"staging\" bucket is set".to_owned()),
            (_, Some(why), _) => (false, why),
            _ if self.is_partial() => {
                (false, "it leaves out rows and columns for free, where an export needs a query".into())
            }
            (.., None) => (false, "the result may be small; from 1 GiB on it is exported".to_owned()),
            (.., Some(bytes)) if bytes < MIN_EXPORT_BYTES => (false, format!("{} less than 1 GiB", size(bytes))),
            (.., Some(bytes)) => (true, format!("{} 1 GiB or more, and a \"staging\" bucket is set", size(bytes))),
        };
        self.method = format!("{}, because {why}", if exports { "export" } else { "storage" });
        Ok(exports)
    }

    /// Runs the query into a table that expires: one in `temp_dataset`, or else BigQuery's own for results, which
    /// needs no right to write.
    async fn materialize(&mut self) -> Result<(TableId, Table)> {
        let (api, Relation { from, filter, location, .. }) = (&self.reader.api, &self.relation);
        let columns = self.fields.iter().map(|field| format!("_source.{}", quote(&field.name))).join(", ");
        let filter = filter.as_ref().map(|filter| format!(" WHERE {filter}")).unwrap_or_default();
        let mut query = self.reader.query(&format!("SELECT {columns} FROM {from} AS _source{filter}"));
        query["query"]["destinationEncryptionConfiguration"] = api.encryption();
        if let Some(dataset) = &api.options.temp_dataset {
            // With a policy tag, the copy is as well protected as the original.
            let fields = self.fields.iter().map(nullable).collect_vec();
            let id = api.temporary_table(dataset, json!({ "schema": { "fields": fields } })).await?;
            query["query"]["destinationTable"] = json!(self.temporary_table.insert(id));
            query["query"]["createDisposition"] = json!("CREATE_NEVER");
            query["query"]["writeDisposition"] = json!("WRITE_APPEND");
        }
        let job = api.run(location, &query.into(), &mut self.bill).await?;
        self.reader.refuse_hidden_rows(&job)?;
        let result =
            job.configuration.and_then(|configuration| configuration.query?.destination_table).unwrap_or_default();
        let id = TableId { project: result.project_id, dataset: result.dataset_id, table: result.table_id };
        let table =
            api.table(&id).await?.ok_or_else(|| Error::new(ErrorKind::Transient, "the query's result is gone"))?;
        Ok((id, table))
    }

    /// Fewer rows than the table has are too few, unless it has changed meanwhile.
    async fn prove_complete(&self) -> Result<()> {
        let (api, read) = (&self.reader.api, self.rows_read.load(Ordering::Relaxed));
        let Some((id, table)) = self.whole.as_ref().filter(|(_, table)| table.num_rows > Some(read)) else {
            return Ok(());
        };
        let now = api
            .table(id)
            .await?
            .filter(|now| now.last_modified_time == table.last_modified_time && self.reader.is_described(now));
        let rows = if api.is_emulator() { api.count_rows(id).await? } else { table.num_rows };
        match rows.filter(|rows| now.is_some() && *rows > read) {
            None => Ok(()),
            Some(rows) => {
                Err(Error::new(ErrorKind::Refused, format!("only {read} of the table's {rows} rows arrived"))
                    .remedy("if row access policies are meant to hide the others, set \"allow_row_security\": true"))
            }
        }
    }
}

/// No column of a query's result is REQUIRED.
fn nullable(field: &Field) -> Field {
    let mode = if field.mode == "REPEATED" { "REPEATED" } else { "NULLABLE" };
    field.clone().set_mode(mode).set_fields(field.fields.iter().map(nullable))
}

#[async_trait]
impl Snapshot for TableSnapshot {
    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn excluded(&self) -> &[String] {
        &self.excluded
    }

    fn estimated_rows(&self) -> Option<u64> {
        self.relation.stored.as_ref().filter(|_| self.relation.filter.is_none())?.1.num_rows
    }

    fn stamp(&self) -> Option<String> {
        self.relation.stamp.clone()
    }

    fn method(&self) -> Option<String> {
        Some(self.method.clone())
    }

    fn billing(&self) -> Option<Billing> {
        (!self.bill.job_ids.is_empty()).then(|| self.bill.clone())
    }

    fn restrict(&mut self, window: &dice_core::Window) -> bool {
        // With another type by `types`, BigQuery would not compare the values as dice does.
        let Some(natural) =
            self.natural.column(&window.column.name).filter(|natural| natural.logical == window.column.logical)
        else {
            return false;
        };
        let Some(field) = self.fields.iter().find(|field| field.name == natural.name) else { return false };
        let literal = |text: &str| {
            if field.r#type.starts_with("INT") {
                text.to_owned()
            } else {
                format!("CAST('{text}' AS {})", field.r#type)
            }
        };
        let condition = window.condition(&quote(&natural.name), literal);
        self.relation.filter =
            Some(self.relation.filter.iter().map(|filter| format!("({filter}\n)")).chain([condition]).join(" AND "));
        true
    }

    async fn start(&mut self) -> Result<()> {
        let needs_query = self.reader.method == ReadMethod::Export && self.is_partial();
        let ((id, table), filter) = match self.relation.stored.clone().filter(|_| !needs_query) {
            Some(stored) => (stored, self.relation.filter.clone()),
            None => (self.materialize().await?, None),
        };
        self.whole = (filter.is_none() && self.reader.is_described(&table)).then(|| (id.clone(), table.clone()));
        let bytes = table.num_bytes.unwrap_or(0);
        let (started, names) = if self.choose(Some(bytes))? {
            let (export, files) = Export::run(&self.reader, &id, &self.relation.location, &mut self.bill).await?;
            (Started::Export(export), files)
        } else {
            // With none named, all are read.
            let is_selective = self.fields.len() < types::fields(&table).len();
            let columns = self.fields.iter().filter(|_| is_selective).map(|field| field.name.clone()).collect();
            let (session, streams) = self.reader.storage.open(&self.reader.api, &id, columns, filter, bytes).await?;
            (Started::Storage(session), streams)
        };
        (self.started, self.splits) = (Some(started), names.into_iter().map(|name| Split(name.into())).collect());
        Ok(())
    }

    fn splits(&self) -> &[Split] {
        &self.splits
    }

    async fn read<'a>(&'a self, split: &Split) -> Result<BatchStream<'a>> {
        let name = split.0.as_str().unwrap_or_default();
        let sent = match self.started.as_ref().ok_or_else(|| Error::internal("a read was not started"))? {
            Started::Storage(session) => session.read(name)?,
            Started::Export(export) => export.read(name, &self.scratch).await?,
        };
        let sent = sent.inspect_ok(|batch| _ = self.rows_read.fetch_add(batch.num_rows() as u64, Ordering::Relaxed));
        let conformed = sent.map_ok(|batch| stream::iter(batches(&self.natural, batch))).try_flatten();
        Ok(conformed.map(|batch| dice_core::recast(&self.natural, &self.schema, batch?)).boxed())
    }

    async fn finish(&self) -> Result<()> {
        let complete = self.prove_complete().await;
        if let Some(Started::Export(export)) = &self.started {
            export.remove().await;
        }
        if let Some(id) = &self.temporary_table {
            self.reader.api.drop_temporary(id).await;
        }
        complete
    }
}
