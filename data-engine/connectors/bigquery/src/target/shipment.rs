//! Gets a plan's rows into the table, by the cheapest way that is open.

use std::path::PathBuf;

use dice_core::{Billing, Error, ErrorKind, Found, Marker, Receipt, Result};
use dice_google::{Backoff, Failure};
use futures::future::{BoxFuture, Shared};
use futures::{StreamExt, TryStreamExt};
use google_cloud_bigquery_v2::model::TableFieldSchema as Field;
use serde_json::{Value, json};

use super::design::{Design, annotated};
use super::files::{Files, Loadable};
use super::ledger::Ledger;
use super::parameters;
use super::plan::Plan;
use super::record::{Position, Record};
use super::statements::{IS_OLD, Input, Operation, names};
use crate::api::{BigQuery, JobRequest, TableId};
use crate::types;

/// The inner error is a job's own, after which another way may be tried.
type Attempt = Result<Result<(), Failure>>;

pub struct Shipment<'a> {
    pub ledger: &'a Ledger<'a>,
    pub design: &'a Design,
    pub plan: &'a Plan,
    pub found: Found,
    pub permit: Shared<BoxFuture<'static, Result<Marker>>>,
    pub location: &'a str,
    pub scratch: PathBuf,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Progress {
    pub bill: Billing,
    out_of_range: u64,
    /// A table of the new shape, which gets the rows and is then copied over the table.
    shadow: Option<TableId>,
    temporary_tables: Vec<TableId>,
    /// A folder of the staging bucket.
    folder: Option<String>,
}

impl Shipment<'_> {
    pub async fn deliver(mut self) -> Result<Receipt> {
        let delivered = self.ship().await;
        let (api, Progress { mut bill, out_of_range, temporary_tables, folder, .. }) = (self.ledger.api, self.progress);
        for table in &temporary_tables {
            api.drop_temporary(table).await;
        }
        if let Some((bucket, folder)) = api.staging.as_ref().zip(folder) {
            bucket.clear(&folder).await;
        }
        bill.partitions = self.plan.footprint.partition_count() as u64;
        delivered.map(|()| Receipt { out_of_range, billing: Some(bill) })
    }

    async fn ship(&mut self) -> Result<()> {
        let (api, plan, table) = (self.ledger.api, self.plan, &self.design.table);
        if self.design.reshapes {
            if api.has_row_policies(&self.ledger.id).await? {
                let message =
                    "a column is to be dropped or retyped, which would remove the table's row access policies";
                let remedy = "drop the policies, run the job, and create them again";
                return Err(Error::new(ErrorKind::Refused, message).remedy(remedy));
            }
            self.progress.shadow = Some(self.temporary_table(self.design.definition()).await?);
        }
        if plan.rows.count() == 0 {
            let clear = (plan.operation == Operation::Replace).then(|| self.script(None).into());
            return Ok(self.commit(clear).await??);
        }
        if plan.is_small() {
            let groups = parameters::encode(&table.schema, plan.rows.read(table, &mut self.progress.out_of_range));
            let groups: Vec<_> = groups.take(2).try_collect().await?;
            if let Some([rows]) = <[_; 1]>::try_from(groups).ok().filter(|[rows]| parameters::fits(rows)) {
                let query = parameters::bind(self.script(Some(&parameters::input(&table.schema))), rows);
                return Ok(self.commit(Some(query.into())).await??);
            }
            self.progress.out_of_range = 0;
        }

        let loadable = plan.loadable(self.design);
        // BigQuery may refuse the layer's files, as it does where their bucket is in another region.
        if loadable.is_as_stored
            && let Some(urls) = plan.rows.new.cloud_files(table).await?
            && self.load(&loadable, Files::Cloud(urls)).await?.is_ok()
        {
            return Ok(());
        }
        let folder = self.progress.folder.insert(format!("_dice_load_{}", uuid::Uuid::new_v4().simple()));
        let pieces = plan.rows.read(table, &mut self.progress.out_of_range);
        let files = loadable.write(pieces, api.staging.as_ref().zip(Some(folder)), &self.scratch).await?;
        match self.load(&loadable, files).await? {
            Err(failure) if failure.reason == "quotaExceeded" => self.insert_in_groups().await,
            loaded => Ok(loaded?),
        }
    }

    async fn load(&mut self, loadable: &Loadable, files: Files) -> Attempt {
        let (api, design) = (self.ledger.api, self.design);
        let replaces = self.plan.operation == Operation::Replace;
        // Only of TRUNCATE and DELETE does BigQuery promise that they keep row access policies.
        if self.plan.loads_directly(design)
            && (!replaces || matches!(api.has_row_policies(&self.ledger.id).await, Ok(false)))
        {
            let disposition = if replaces { "WRITE_TRUNCATE_DATA" } else { "WRITE_APPEND" };
            let load = files.load(api, self.destination(), &design.fields, disposition, &design.encryption);
            return self.commit(Some(load)).await;
        }
        let (stage, fields) = self.staging_table(&loadable.schema.columns).await?;
        let load = files.load(api, &stage, &fields, "WRITE_APPEND", &design.encryption);
        if let Err(failure) = api.run(self.location, &load, &mut self.progress.bill).await {
            return Ok(Err(failure));
        }
        let query = self.script(Some(&loadable.input(&design.table.schema, &stage.to_string())));
        Ok(Ok(self.commit(Some(query.into())).await??))
    }

    /// Once the day's load jobs are used up, statements fill the staging table. No daily quota counts those.
    async fn insert_in_groups(&mut self) -> Result<()> {
        let (api, design, table) = (self.ledger.api, self.design, &self.design.table);
        let flag = dice_core::Column::new(IS_OLD, dice_core::LogicalType::Bool);
        let (stage, _) = self.staging_table(&[&table.schema.columns[..], &[flag]].concat()).await?;
        let select = parameters::input(&table.schema).select(design);
        let insert = format!("INSERT INTO {stage} ({}, {IS_OLD})\n{select}", names(design).join(", "));
        let Progress { bill, out_of_range, .. } = &mut self.progress;
        *out_of_range = 0;
        let mut groups = parameters::encode(&table.schema, self.plan.rows.read(table, out_of_range));
        while let Some(rows) = groups.try_next().await? {
            api.run(self.location, &parameters::bind(api.query(&insert), rows).into(), bill).await?;
        }
        drop(groups);
        let input = Input { from: stage.to_string(), columns: names(design), is_old: Some(IS_OLD.to_owned()) };
        Ok(self.commit(Some(self.script(Some(&input)).into())).await??)
    }

    fn destination(&self) -> &TableId {
        self.progress.shadow.as_ref().unwrap_or(&self.ledger.id)
    }

    fn script(&self, input: Option<&Input>) -> Value {
        self.ledger.api.query(&self.plan.script(self.design, self.destination(), input))
    }

    /// The columns stand for the table's, in order, and are protected by the same policy tags.
    async fn staging_table(&mut self, columns: &[dice_core::Column]) -> Result<(TableId, Vec<Field>)> {
        if self.ledger.api.options.temp_dataset.is_none() && self.hides_rows().await? {
            let message = "the table has row access policies, and a staging table beside it would show what they hide";
            return Err(Error::new(ErrorKind::Refused, message)
                .remedy("set \"temp_dataset\" to a dataset that only dice can read"));
        }
        let mut fields: Vec<_> = columns.iter().map(|column| types::field(&column.name, &column.logical)).collect();
        for (field, column) in fields.iter_mut().zip(&self.design.table.schema.columns) {
            *field =
                annotated(field.clone(), types::find(&self.design.fields, &column.name).expect("the design has it"));
        }
        let definition = json!({ "schema": { "fields": fields }, "encryptionConfiguration": self.design.encryption });
        Ok((self.temporary_table(definition).await?, fields))
    }

    /// Whoever may not list the table's row access policies still learns from a dry run whether any apply.
    async fn hides_rows(&self) -> Result<bool> {
        let Ledger { api, id } = self.ledger;
        match api.has_row_policies(id).await {
            Err(error) if error.kind == ErrorKind::Refused && self.found == Found::Missing => Ok(false),
            Err(error) if error.kind == ErrorKind::Refused => {
                let column = self.design.partitioning.as_ref().map(|by| names(self.design).swap_remove(by.column));
                let filter = column.map(|column| format!(" WHERE _target.{column} IS NULL")).unwrap_or_default();
                let job = api.dry_run(api.query(&format!("SELECT 1 FROM {id} AS _target{filter}"))).await?;
                Ok(BigQuery::applied_row_policies(&job))
            }
            listed => listed,
        }
    }

    async fn temporary_table(&mut self, definition: Value) -> Result<TableId> {
        let id = self.ledger.api.temporary_table(&self.ledger.id.dataset, definition).await?;
        self.progress.temporary_tables.push(id.clone());
        Ok(id)
    }

    /// Runs the job that writes [`Self::destination`], and makes its result the table's.
    async fn commit(&mut self, job: Option<JobRequest>) -> Attempt {
        let Some(shadow) = &self.progress.shadow else { return self.publish(job.as_ref()).await };
        if let Some(job) = &job
            && let Err(failure) = self.ledger.api.run(self.location, job, &mut self.progress.bill).await
        {
            return Ok(Err(failure));
        }
        let copy = json!({ "copy": {
            "sourceTable": shadow,
            "destinationTable": self.ledger.id,
            "destinationEncryptionConfiguration": self.design.encryption,
            "createDisposition": "CREATE_NEVER",
            "writeDisposition": "WRITE_TRUNCATE",
        } });
        Ok(Ok(self.publish(Some(&copy.into())).await??))
    }

    async fn publish(&mut self, job: Option<&JobRequest>) -> Attempt {
        let (ledger, bill) = (self.ledger, &mut self.progress.bill);
        let marker = Marker { table: String::new(), ..self.permit.clone().await? };
        let (next, mut backoff) = (Position { marker, columns: self.design.columns() }, Backoff::default());
        loop {
            let state = ledger.take_over(bill).await?;
            self.found.expect(&state.found)?;
            let Some(table) = &state.table else {
                let mut definition = self.design.definition();
                definition["labels"] = json!(Record::default().labels());
                ledger.api.create_table(&ledger.id, definition).await?;
                continue;
            };
            match ledger.advance((table, state.position), &next, self.design.changes(table), job, bill).await? {
                Ok(()) => return Ok(Ok(())),
                Err(failure) => {
                    if let Err(failure) = backoff.after(failure).await {
                        return Ok(Err(failure));
                    }
                }
            }
        }
    }
}
