//! One run of a job, table by table.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use dice_core::{Error, ErrorKind, Result, Version, WriteMode};
use dice_layer::{Claim, JobLayer, Manifest, Table};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use tokio::sync::Semaphore;

use crate::deliver::delivered;
use crate::early::EarlyLoads;
use crate::memory::Memory;
use crate::survey::TableJob;
use crate::sync::Synced;
use crate::{Event, Pipeline, RunReport, Status, TableReport, TargetAction, TargetReport, Volume};

/// More than the connections, so that some tables read while others commit and deliver.
pub const TABLES_AT_ONCE: usize = 16;
/// How often a step is tried when another writer got in its way.
pub const ATTEMPTS: usize = 4;

/// What the tables of one run share.
pub struct Run {
    pub pipeline: Pipeline,
    pub layer: JobLayer,
    pub claim: Claim,
    pub memory: Memory,
    pub early_turn: Arc<Semaphore>,
}

impl Pipeline {
    /// Runs the job once. Whatever goes wrong is in the report.
    pub async fn run(self) -> RunReport {
        let started = Instant::now();
        let mut report = RunReport { job: self.job.name.clone(), ..Default::default() };
        if let Err(error) = self.run_tables(&mut report).await {
            report.error = Some(error);
        }
        report.status = report.tables.iter().map(|table| table.status).fold(Status::of(&report.error), Status::max);
        report.seconds = started.elapsed().as_secs_f64();
        report
    }

    async fn run_tables(self, report: &mut RunReport) -> Result<()> {
        let layer = self.layer.job(&self.job.name);
        // Before the claim, so that a mistaken command does not stop a run that is under way.
        let mut survey = self.options.unless_cancelled(self.survey(&layer)).await?;
        (report.error, report.warnings) = (survey.source_error, survey.warnings);
        if survey.changes_team {
            layer.set_team(self.job.team.as_deref()).await?;
        }
        let claim = layer.claim().await?;
        for (i, target) in self.targets.iter().enumerate() {
            if survey.tables.iter().any(|table| table.places[i].obstacle.is_none())
                && let Err(error) = self.options.unless_cancelled(target.evict(claim.writer())).await
            {
                survey.tables.iter_mut().for_each(|table| table.places[i].obstacle = Some(error.clone()));
            }
        }

        let memory = Memory::new(self.options.memory);
        let run = Arc::new(Run { pipeline: self, layer, claim, memory, early_turn: Arc::new(Semaphore::new(1)) });
        let tasks = stream::iter(survey.tables).map(|table| tokio::spawn(run.clone().table(table)));
        report.tables = tasks.buffer_unordered(TABLES_AT_ONCE).try_collect().await?;
        report.tables.sort_by(|a, b| a.name.cmp(&b.name));

        // After a failure a commit may still be on its way to the store. Without the release, the next run fences it.
        let doubtful = |error: &Error| matches!(error.kind, ErrorKind::Cancelled | ErrorKind::Transient);
        if report.error.is_some() || !report.tables.iter().filter_map(|table| table.error.as_ref()).any(doubtful) {
            let _ = run.claim.clone().release().await;
        }
        Ok(())
    }
}

impl Run {
    async fn table(self: Arc<Self>, table: TableJob) -> TableReport {
        let (started, options) = (Instant::now(), &self.pipeline.options);
        let log = self.layer.table(&table.name);
        let (mut report, head, early) = match self.sync(&table, &log).await {
            Ok(Synced { head, report, early }) => (report, Some(head), early),
            Err(error) => {
                // Commits of earlier runs may still be due to a target, unless they hold what the job no longer asks for.
                let stopped = matches!(error.kind, ErrorKind::Cancelled | ErrorKind::Superseded);
                let head =
                    log.head().await.ok().flatten().filter(|head| !stopped && table.still_wants(&head.definition));
                (TableReport { error: Some(error), ..Default::default() }, head, EarlyLoads::default())
            }
        };
        if let Some(head) = head {
            report.commit = Some(head.last_change);
            report.targets = self.deliver_all(&table, (log, head), early, report.error.is_none()).await;
        }
        report.name.clone_from(&table.name);
        report.rejected += report.targets.iter().map(|target| target.rejected).max().unwrap_or(0);
        report.status = report.targets.iter().map(|target| target.status).fold(Status::of(&report.error), Status::max);
        report.seconds = started.elapsed().as_secs_f64();
        (options.observer)(&table.name, Event::Done(&report));
        report
    }

    async fn deliver_all(
        self: &Arc<Self>,
        table: &TableJob,
        own: (Table, Manifest),
        mut early: EarlyLoads,
        is_current: bool,
    ) -> Vec<TargetReport> {
        let (job, options, mut logs) = (&self.pipeline.job, &self.pipeline.options, HashMap::new());
        for mode in job.targets.iter().map(|target| target.common().write).unique().collect_vec() {
            let log = match mode {
                WriteMode::Mirror => Ok(own.clone()),
                _ => self.derive(mode, &own.0, &own.1).await,
            };
            logs.insert(mode, log);
        }
        (options.observer)(&table.name, Event::Delivering);
        let deliveries = job.target_names().into_iter().enumerate().map(|(i, name)| {
            let (early, started, log) = (early.take(i), Instant::now(), &logs[&job.targets[i].common().write]);
            async move {
                let delivering = options.unless_cancelled(async {
                    let log = log.as_ref().map_err(Error::clone)?;
                    let Some(receipt) = early.await else { return self.deliver(table, i, log, is_current).await };
                    let version = log.0.version(&log.1).await?;
                    Ok(TargetReport {
                        action: Some(TargetAction::Create),
                        ..delivered(Volume::of(&*version, version.live()), receipt)
                    })
                });
                let report = match delivering.await {
                    Ok(report) => report,
                    Err(error) => TargetReport { error: Some(self.explain(error).await), ..Default::default() },
                };
                let (status, seconds) = (Status::of(&report.error), started.elapsed().as_secs_f64());
                TargetReport { name, table: table.places[i].table.clone(), status, seconds, ..report }
            }
        });
        join_all(deliveries.collect_vec()).await
    }

    /// A newer run ends this one's sessions, which here looks like a broken connection.
    async fn explain(&self, error: Error) -> Error {
        match self.claim.check().await {
            Err(newer) if newer.kind == ErrorKind::Superseded && error.kind != ErrorKind::Cancelled => newer,
            _ => error,
        }
    }
}
