//! One run of a job, table by table.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use dice_core::{Billing, Error, ErrorKind, Result, Version};
use dice_layer::{Claim, Counts, Draft, JobLayer, Manifest, Table};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use crate::detect::Detector;
use crate::early::EarlyLoads;
use crate::guard::Loss;
use crate::intent::{Intent, same_key};
use crate::memory::Memory;
use crate::survey::TableJob;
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

/// A table whose last commit is what the source holds.
struct Synced {
    head: Manifest,
    rows_read: u64,
    bytes_read: u64,
    counts: Counts,
    load: Option<String>,
    read: Option<String>,
    billing: Option<Billing>,
    early: EarlyLoads,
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
        let mut report = TableReport { name: table.name.clone(), ..Default::default() };
        let (head, mut early) = match self.sync(&table, &log).await {
            Ok(Synced { head, rows_read, bytes_read, counts, load, read, billing, early }) => {
                (report.read, report.billing) = (read, billing);
                (report.rows_read, report.bytes_read, report.counts, report.load) =
                    (rows_read, bytes_read, counts, load);
                (Some(head), early)
            }
            Err(error) => {
                // Commits of earlier runs may still be due to a target, unless they hold what the job no longer asks for.
                let stopped = matches!(error.kind, ErrorKind::Cancelled | ErrorKind::Superseded);
                let is_due = |head: &Manifest| !stopped && table.still_wants(&head.definition);
                report.error = Some(error);
                (log.head().await.ok().flatten().filter(is_due), EarlyLoads::default())
            }
        };

        if let Some(head) = &head {
            (options.observer)(&table.name, Event::Delivering);
            report.commit = Some(head.last_change);
            let (run, table, log, is_current) = (&self, &table, &log, report.error.is_none());
            let deliveries = self.pipeline.job.target_names().into_iter().enumerate().map(|(i, name)| {
                let (early, started) = (early.take(i), Instant::now());
                async move {
                    let delivered = options.unless_cancelled(async {
                        match early.await {
                            Some(receipt) => {
                                let version = log.version(head).await?;
                                Ok((TargetAction::Create, Volume::of(&*version, version.live()), receipt))
                            }
                            None => run.deliver(table, i, head, is_current).await,
                        }
                    });
                    let mut report = TargetReport { name, table: table.places[i].table.clone(), ..Default::default() };
                    match delivered.await {
                        Ok((action, volume, receipt)) => {
                            (report.action, report.volume) = (Some(action), volume);
                            (report.out_of_range, report.billing) = (receipt.out_of_range, receipt.billing);
                        }
                        Err(error) => report.error = Some(run.explain(error).await),
                    }
                    TargetReport {
                        status: Status::of(&report.error),
                        seconds: started.elapsed().as_secs_f64(),
                        ..report
                    }
                }
            });
            report.targets = join_all(deliveries).await;
        }
        report.status = report.targets.iter().map(|target| target.status).fold(Status::of(&report.error), Status::max);
        report.seconds = started.elapsed().as_secs_f64();
        (options.observer)(&table.name, Event::Done(&report));
        report
    }

    /// A newer run ends this one's sessions, which here looks like a broken connection.
    async fn explain(&self, error: Error) -> Error {
        match self.claim.check().await {
            Err(newer) if newer.kind == ErrorKind::Superseded && error.kind != ErrorKind::Cancelled => newer,
            _ => error,
        }
    }

    /// Reads the table and commits its changes, starting over where that can help.
    async fn sync(self: &Arc<Self>, table: &TableJob, log: &Table) -> Result<Synced> {
        let (mut as_text, mut attempt) = (BTreeSet::new(), 1);
        loop {
            let mut draft = None;
            let result = self.pipeline.options.unless_cancelled(self.attempt(table, log, &as_text, &mut draft)).await;
            if let Some(draft) = draft {
                draft.discard().await;
            }
            match result {
                Err(Error { needs_text: Some(column), .. }) if as_text.insert(column.clone()) => {}
                Err(error) if error.kind == ErrorKind::Conflict && attempt < ATTEMPTS => attempt += 1,
                done => return done,
            }
        }
    }

    async fn attempt(
        self: &Arc<Self>,
        table: &TableJob,
        log: &Table,
        as_text: &BTreeSet<String>,
        started: &mut Option<Draft>,
    ) -> Result<Synced> {
        let options = &self.pipeline.options;
        let head = log.head().await?;
        // The check comes after the head is read, so a commit of a newer run is never built upon.
        self.claim.check().await?;
        let Intent { mut snapshot, definition, load } = self.pipeline.open(table, head.as_ref(), as_text).await?;
        let (mut base, mut last_stamp) = (None, None);
        if let Some(head) = head.as_ref().filter(|_| load.is_none()) {
            last_stamp = base.insert(log.version(head).await?).source_state().await?;
        }
        let stamp = snapshot.stamp().unwrap_or_default();
        let is_same_stamp = last_stamp.unwrap_or_default() == stamp;
        if let Some(head) = head.clone().filter(|_| is_same_stamp && !stamp.is_empty()) {
            let read = Some("not at all, because the source says that the table is unmodified".to_owned());
            let (counts, early) = Default::default();
            return Ok(Synced { head, rows_read: 0, bytes_read: 0, counts, load, read, billing: None, early });
        }
        let estimated_rows = snapshot.estimated_rows();
        (options.observer)(&table.name, Event::Reading { estimated_rows });
        snapshot.start().await?;
        let (read, billing) = (snapshot.method(), snapshot.billing());

        let (draft, earlier, (early, feed)) = match base {
            Some(base) => (Draft::change(log, &self.claim, base.clone()), Some(base), Default::default()),
            None => {
                let comparable = |head: &&Manifest| {
                    let (was, now) = (&head.definition, &definition);
                    was.source == now.source && !now.schema.key.is_empty() && same_key(&was.schema, &now.schema)
                };
                let earlier = match head.as_ref().filter(comparable) {
                    Some(head) => log.version(head).await.ok(),
                    None => None,
                };
                let early = EarlyLoads::start(self, table, &definition.schema, estimated_rows).await;
                (Draft::load(log, &self.claim, head.clone(), definition), earlier, early)
            }
        };
        let draft = &*started.insert(draft);

        let detector = Detector::new(self, &table.name, draft, snapshot, feed).await?;
        let mut detected = detector.detect(earlier).await?;
        detected.outcome.source_state = (!is_same_stamp).then(|| stamp.into());
        let bytes_read = detector.bytes_read();
        let (rows_read, counts) = (detected.rows_read, Counts::from(&detected.outcome.changes));
        if let Some(head) = head {
            let limit = table.settings.max_deletes.unwrap_or_default();
            Loss::new(&head, rows_read, detected.gone).check(&table.name, log, limit, options).await?;
            if load.is_none() && detected.outcome.changes.is_empty() && is_same_stamp {
                return Ok(Synced { head, rows_read, bytes_read, counts, load, read, billing, early });
            }
        }
        detector.store(&detected.outcome.changes).await?;
        drop(detector);
        let head = draft.commit(detected.outcome, rows_read).await?.manifest.clone();
        early.committed(&head);
        Ok(Synced { head, rows_read, bytes_read, counts, load, read, billing, early })
    }
}
