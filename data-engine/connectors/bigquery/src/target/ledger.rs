//! Exactly-once delivery without a transaction around the rows and the marker.
//!
//! A writer first records, by compare-and-swap, the id of the one job that is to change the table, and then runs
//! it. Whoever finds such an intent asks BigQuery how that job ended. If there is no such job, its writer may
//! only be stalled, so the next writer takes the id with a job that does nothing.

use std::collections::BTreeMap;

use dice_core::{Billing, Error, ErrorKind, Found, Marker, Result, fingerprint};
use dice_google::{Backoff, Failure};
use serde_json::{Value, json};

use super::record::{Intent, PREFIX, Position, Record};
use crate::api::{BigQuery, Job, JobId, JobRequest, Table, TableId};
use crate::types::{fields, partitions_expire};

const FENCE: &str = "SELECT 'dice gave up the delivery that was to have this job id'";

/// One table's record.
pub struct Ledger<'a> {
    pub api: &'a BigQuery,
    pub id: TableId,
}

/// A table with its intent settled.
pub struct State {
    pub table: Option<Table>,
    pub position: Option<Position>,
    pub found: Found,
}

impl Ledger<'_> {
    /// Waits for a job that is under way, and changes nothing.
    pub async fn inspect(&self) -> Result<State> {
        self.state(None).await
    }

    /// Like [`Self::inspect`], after which no earlier writer's job can change the table.
    pub async fn take_over(&self, bill: &mut Billing) -> Result<State> {
        self.state(Some(bill)).await
    }

    async fn state(&self, mut fence: Option<&mut Billing>) -> Result<State> {
        let mut settled: Option<(Intent, bool)> = None;
        loop {
            let Some(table) = self.api.table(&self.id).await? else {
                return Ok(State { table: None, position: None, found: Found::Missing });
            };
            let record = Record::read(&table.labels)?;
            let position = match (record.clone().unwrap_or_default(), settled.take()) {
                (Record { current, intent: None }, _) => current,
                (Record { current, intent: Some(intent) }, Some((known, has_arrived))) if known == intent => {
                    if has_arrived {
                        Some(intent.next)
                    } else {
                        current
                    }
                }
                // The job changes the table, so that is read again.
                (Record { intent: Some(intent), .. }, _) => {
                    let has_arrived = self.has_arrived(&intent, &table.location, fence.as_deref_mut()).await?;
                    settled = Some((intent, has_arrived));
                    continue;
                }
            };
            let found = match &position {
                _ if table.r#type != "TABLE" => Found::Foreign(table.r#type.to_lowercase().replace('_', " ")),
                Some(Position { marker, columns }) => {
                    let intact = columns.own(fields(&table)).is_some() && self.holds(&table, marker.rows).await;
                    Found::Marked { marker: marker.clone().into(), intact }
                }
                // Made for a first delivery that never arrived.
                None if record.is_some() && table.num_rows.unwrap_or(0) == 0 => Found::Missing,
                None => Found::Foreign(format!("{} rows", table.num_rows.unwrap_or(0))),
            };
            return Ok(State { table: Some(table), position, found });
        }
    }

    async fn has_arrived(&self, intent: &Intent, location: &str, fence: Option<&mut Billing>) -> Result<bool> {
        let id = JobId { project: intent.project.clone(), location: location.to_owned(), id: intent.job_id.clone() };
        let job = match (self.api.job(&id).await?, fence) {
            (Some(job), _) => self.api.wait(&id, job).await?,
            (None, Some(bill)) => self.api.run_as(&id, &self.api.query(FENCE).into(), bill).await?,
            (None, None) => return Ok(false),
        };
        Ok(BigQuery::failure(&job).is_none() && !is_fence(&job))
    }

    /// Whether the table has so many rows, as far as can be told. A wrong answer costs a reload, so the
    /// table's statistics are believed only when they agree. An emulator's may be stale even then.
    async fn holds(&self, table: &Table, rows: u64) -> bool {
        if partitions_expire(table) || (table.num_rows == Some(rows) && !self.api.is_emulator()) {
            return true;
        }
        self.api.count_rows(&self.id).await.ok().flatten().or(table.num_rows).is_none_or(|found| found == rows)
    }

    /// Makes `changes` to the table's definition, and runs the job that takes it to `next`. The inner error is
    /// the job's own. After any error, [`Self::take_over`] tells where the table is.
    pub async fn advance(
        &self,
        (table, current): (&Table, Option<Position>),
        next: &Position,
        changes: Value,
        job: Option<&JobRequest>,
        bill: &mut Billing,
    ) -> Result<Result<(), Failure>> {
        let arrived = Record { current: Some(next.clone()), intent: None };
        let Some(job) = job else {
            return self.swap(table, &arrived, changes).await?.map(|_| Ok(())).ok_or_else(conflict);
        };
        // The same for the same delivery to the same table, and new once that is patched or made again.
        let unique = fingerprint(&(&self.id, table.creation_time, &table.etag, &next.marker));
        let id = self.api.job_id(&table.location, &unique);
        let intent = Intent { project: id.project.clone(), job_id: id.id.clone(), next: next.clone() };
        let intended = Record { current, intent: Some(intent) };
        let before = self.swap(table, &intended, changes).await?.ok_or_else(conflict)?;

        let ended = match self.api.run_as(&id, job, bill).await {
            Ok(ended) => ended,
            Err(failure) if failure.passes() => return Err(failure.into()),
            Err(refusal) => return Ok(Err(refusal)),
        };
        match BigQuery::failure(&ended) {
            _ if is_fence(&ended) => Err(conflict()),
            Some(failure) => Ok(Err(failure)),
            None => self.confirm(&before, &intended, &next.marker, &arrived).await.map(Ok),
        }
    }

    /// Replaces the intent by its result, so that nobody need look the job up.
    async fn confirm(&self, before: &Table, intended: &Record, marker: &Marker, arrived: &Record) -> Result<()> {
        let mut backoff = Backoff::default();
        loop {
            let table = self.api.table(&self.id).await?.ok_or_else(conflict)?;
            let mut changes = match Record::read(&table.labels)? {
                Some(record) if record == *intended => json!({}),
                // A newer writer has settled it and moved on.
                Some(_) => return Ok(()),
                // Should a copy have brought along its source's metadata, the table gets its own back.
                None if table.creation_time == before.creation_time => {
                    let theirs = before.labels.iter().filter(|(key, _)| !key.starts_with(PREFIX));
                    json!({ "labels": BTreeMap::from_iter(theirs), "description": before.description })
                }
                None => return Err(conflict()),
            };
            if table.expiration_time != before.expiration_time {
                changes["expirationTime"] = json!(before.expiration_time.map(|millis| millis.to_string()));
            }
            match self.swap(&table, arrived, changes).await? {
                Some(table) if self.holds(&table, marker.rows).await => return Ok(()),
                Some(_) => {
                    let message = format!("someone else altered it: it does not end up with {} rows", marker.rows);
                    return Err(Error::new(ErrorKind::Drift, message));
                }
                None if backoff.pause().await => {}
                None => return Err(conflict()),
            }
        }
    }

    /// Writes the record with other changes, unless the table has changed since it was `seen`.
    async fn swap(&self, seen: &Table, record: &Record, mut changes: Value) -> Result<Option<Table>> {
        let removed = seen.labels.keys().filter(|key| key.starts_with(PREFIX)).map(|key| (key.clone(), Value::Null));
        let written = self.api.options.labels.clone().into_iter().flatten().chain(record.labels());
        for (key, value) in removed.chain(written.map(|(key, value)| (key, json!(value)))) {
            changes["labels"][key] = value;
        }
        if let Some(table) = self.api.patch_table(&self.id, seen, &changes).await? {
            return Ok(Some(table));
        }
        // What changed it may be this very patch, whose first reply was lost.
        let Some(table) = self.api.table(&self.id).await? else { return Ok(None) };
        let is_ours = table.etag != seen.etag && Record::read(&table.labels)?.as_ref() == Some(record);
        Ok(is_ours.then_some(table))
    }
}

fn is_fence(job: &Job) -> bool {
    job.configuration.as_ref().and_then(|configuration| configuration.query.as_ref()).is_some_and(|q| q.query == FENCE)
}

fn conflict() -> Error {
    Error::new(ErrorKind::Conflict, "another writer changed the table meanwhile")
}
