//! BigQuery as a target. A `design` says what the table is to be, a `plan` which rows change and where they are,
//! a `shipment` gets them there, and the `ledger` makes that happen exactly once.

mod design;
mod files;
mod footprint;
mod ledger;
mod limits;
mod parameters;
mod partitions;
mod plan;
mod record;
mod rows;
mod shipment;
mod statements;

use std::sync::Arc;

use async_trait::async_trait;
use dice_core::{Delivery, Error, Found, Naming, Net, Receipt, Result, Target, TargetTable, Version, Work};
use futures::FutureExt;
use google_cloud_bigquery_v2::model::Dataset;
use tokio::sync::OnceCell;

use self::design::Design;
use self::ledger::{Ledger, State};
use self::plan::{Plan, merge_outline};
use self::shipment::{Progress, Shipment};
use crate::BigQuery;

pub struct BigQueryTarget {
    api: BigQuery,
    dataset: String,
    require_partition_filter: Option<bool>,
    /// The dataset's, once it is known to exist.
    location: OnceCell<String>,
}

impl BigQueryTarget {
    pub fn new(api: BigQuery, require_partition_filter: Option<bool>) -> Result<Self> {
        let dataset = api.options.dataset.clone().ok_or_else(|| Error::config("there is no `dataset`"))?;
        Ok(Self { api, dataset, require_partition_filter, location: OnceCell::new() })
    }

    fn ledger(&self, table: &str) -> Ledger<'_> {
        Ledger { api: &self.api, id: self.api.table_id(&self.dataset, table) }
    }

    fn location_of(&self, dataset: Dataset) -> Result<String> {
        match &self.api.options.location {
            Some(wanted) if !wanted.eq_ignore_ascii_case(&dataset.location) => {
                let message = format!("the dataset {} is in {}, not in {wanted}", self.dataset, dataset.location);
                Err(Error::config(message).remedy("change \"location\" or \"dataset\""))
            }
            _ => Ok(dataset.location),
        }
    }

    async fn plan(&self, design: &Design, state: &State, work: &Work) -> Result<Plan> {
        match work {
            Work::Replace(version) => {
                Plan::replace(design, version, state.found == Found::Missing || design.reshapes).await
            }
            Work::Merge(net) => Plan::merge(design, net).await,
        }
    }

    async fn write(&self, delivery: Delivery, work: Work) -> Result<Receipt> {
        let Delivery { table, found, permit, scratch, .. } = delivery;
        let (ledger, mut progress) = (self.ledger(&table.name), Progress::default());
        let state = ledger.take_over(&mut progress.bill).await?;
        found.expect(&state.found)?;
        let design = Design::new(&self.api, table, self.require_partition_filter, &state)?;
        if design.reshapes && matches!(work, Work::Merge(_)) {
            return Err(Error::new(dice_core::ErrorKind::Drift, "its columns are not the ones that dice would make"));
        }
        let plan = self.plan(&design, &state, &work).await?;
        let create = async || self.location_of(self.api.create_dataset(&self.dataset).await?);
        let location = self.location.get_or_try_init(create).await?;
        let permit = permit.shared();
        Shipment { ledger: &ledger, design: &design, plan: &plan, found, permit, location, scratch, progress }
            .deliver()
            .await
    }
}

#[async_trait]
impl Target for BigQueryTarget {
    fn naming(&self) -> Naming {
        crate::sql::NAMING
    }

    fn has_layout(&self) -> bool {
        true
    }

    async fn locate(&self) -> Result<Option<(String, String)>> {
        if let Some(dataset) = self.api.dataset(&self.dataset).await? {
            let _ = self.location.set(self.location_of(dataset)?);
        }
        Ok(Some((self.api.identity(), self.dataset.clone())))
    }

    async fn inspect(&self, table: &str) -> Result<Found> {
        Ok(self.ledger(table).inspect().await?.found)
    }

    async fn replace(&self, delivery: Delivery, version: Arc<dyn Version>) -> Result<Receipt> {
        self.write(delivery, Work::Replace(version)).await
    }

    async fn merge(&self, delivery: Delivery, net: Net) -> Result<Receipt> {
        self.write(delivery, Work::Merge(net)).await
    }

    async fn try_rows(&self, table: &TargetTable, rows: dice_core::RecordBatch) -> Result<()> {
        dice_core::special::admit_by(limits::without_unfit, &table.schema, rows, table.out_of_range).map(drop)
    }

    async fn statements(&self, table: &TargetTable, due: Option<Work>) -> Result<Vec<String>> {
        let ledger = self.ledger(&table.name);
        let state = ledger.inspect().await?;
        let design = Design::new(&self.api, table.clone(), self.require_partition_filter, &state)?;
        let mut statements = Vec::from_iter((state.table.is_none() || design.reshapes).then(|| design.ddl(&ledger.id)));
        if design.reshapes {
            statements[0].insert_str(0, "-- The table is replaced by a copy of one like this:\n");
        }
        if let Some(work) = &due {
            statements.extend(self.plan(&design, &state, work).await?.preview(&design, &ledger.id));
        }
        if !matches!(due, Some(Work::Merge(_))) {
            statements.push(merge_outline(&design, &ledger.id));
        }
        Ok(statements)
    }
}
