//! One attempt at a run, under a lease that its reports renew.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dice_core::{Error, ErrorKind, Result};
use dice_pipeline::{Event, RunReport, Status};
use dice_proto::worker_client::WorkerClient;
use dice_proto::{
    ENGINE_VARIABLE, Lease, LogEntry, Outcome, RUN_TOKEN_VARIABLE, ReportRequest, TableProgress, TableRun, Work,
};
use serde::Serialize;
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use tonic::Code;

use super::{Prepared, converted};
use crate::output;
use crate::remote::{Channel, channel, error};

/// The engine stores each report as one document.
const MAX_REPORT_BYTES: usize = 400_000;
const MAX_TEXT_BYTES: usize = 2000;
/// How long to keep asking for the job.
const PATIENCE: Duration = Duration::from_secs(20);

pub async fn run(memory: Option<usize>) -> Result<()> {
    let variable = |name| std::env::var(name).map_err(|_| Error::config(format!("{name} is not set")));
    let client = WorkerClient::new(channel(&variable(ENGINE_VARIABLE)?, &variable(RUN_TOKEN_VARIABLE)?, None)?);
    let mut engine = Engine {
        client: client.max_decoding_message_size(usize::MAX),
        deadline: Arc::new(Mutex::new(Instant::now() + PATIENCE)),
        report_every: Duration::ZERO,
        cancel: CancellationToken::new(),
    };
    let (assignment, sent) =
        engine.call(async |client| client.get_assignment(dice_proto::GetAssignmentRequest {}).await).await?;
    engine.accept(assignment.lease.unwrap_or_default(), sent);

    let news = Arc::new(Mutex::new(News::default()));
    let (work, deadline) = (assignment.work.unwrap_or_default(), engine.deadline.clone());
    let mut running = tokio::spawn(execute(work, memory, news.clone(), deadline, engine.cancel.clone()));
    let mut outcome = None;
    for sequence in 1.. {
        let pause = engine.report_every.min(engine.time_left() / 2);
        if outcome.is_none()
            && let Ok(ended) = tokio::time::timeout(pause, &mut running).await
        {
            let report = ended.map_err(Error::from).flatten().unwrap_or_else(|error| RunReport {
                status: Status::Failed,
                error: Some(error),
                ..Default::default()
            });
            outcome = Some(clipped::<Outcome>(&RunReport { tables: Vec::new(), ..report })?);
        }
        let report = news.lock().unwrap().take(sequence, &outcome);
        match engine.call(async |client| client.report(report.clone()).await).await {
            Ok(_) if report.outcome.is_some() => break,
            Ok((lease, sent)) => engine.accept(lease, sent),
            Err(error) => {
                // The run may be another worker's by now. Stopping cleanly only saves the next one some work.
                *engine.deadline.lock().unwrap() = Instant::now();
                engine.cancel.cancel();
                if outcome.is_none() {
                    let _ = tokio::time::timeout(Duration::from_secs(2), running).await;
                }
                return Err(error);
            }
        }
    }
    Ok(())
}

async fn execute(
    work: Work,
    memory: Option<usize>,
    news: Arc<Mutex<News>>,
    deadline: Arc<Mutex<Instant>>,
    cancel: CancellationToken,
) -> Result<RunReport> {
    let mut pipeline = Prepared::new(&work)?.pipeline(&work, memory)?;
    pipeline.layer = pipeline.layer.leased(Arc::new(move || match Instant::now() < *deadline.lock().unwrap() {
        true => Ok(()),
        false => Err(Error::new(ErrorKind::Superseded, "the worker's lease has ended")),
    }));
    let listener = news.clone();
    pipeline.options.observer = Arc::new(move |table, event| listener.lock().unwrap().hear(table, event));
    let stop = pipeline.options.cancel.clone();
    tokio::spawn(async move {
        cancel.cancelled().await;
        stop.cancel();
    });
    let report = pipeline.run().await;
    // Before the outcome, which gives the run's connections to the next.
    dice_connectors::shut_down().await;
    report.warnings.iter().for_each(|warning| news.lock().unwrap().log("warning", warning));
    Ok(report)
}

struct Engine {
    client: WorkerClient<Channel>,
    /// When the lease ends.
    deadline: Arc<Mutex<Instant>>,
    report_every: Duration,
    cancel: CancellationToken,
}

impl Engine {
    fn time_left(&self) -> Duration {
        self.deadline.lock().unwrap().saturating_duration_since(Instant::now())
    }

    fn accept(&mut self, lease: Lease, sent: Instant) {
        *self.deadline.lock().unwrap() = sent + Duration::from_millis(lease.valid_millis.into());
        self.report_every = Duration::from_millis(lease.report_every_millis.into());
        if lease.cancel {
            self.cancel.cancel();
        }
    }

    /// Keeps trying for as long as the lease lasts, so that a run outlives a restart of the engine.
    /// Returns the answer and when its request was sent.
    async fn call<T>(
        &mut self,
        request: impl AsyncFn(&mut WorkerClient<Channel>) -> tonic::Result<tonic::Response<T>>,
    ) -> Result<(T, Instant)> {
        loop {
            let (sent, patience) = (Instant::now(), self.time_left().max(Duration::from_secs(1)));
            let answer = tokio::time::timeout(patience, request(&mut self.client)).await;
            match answer.unwrap_or_else(|_| Err(tonic::Status::deadline_exceeded("the engine does not answer"))) {
                Ok(response) => return Ok((response.into_inner(), sent)),
                Err(status) => {
                    let may_pass = matches!(
                        status.code(),
                        Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Aborted | Code::Internal
                    );
                    if !may_pass || self.time_left().is_zero() {
                        return Err(error(status));
                    }
                }
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

enum Item {
    Table(Box<TableRun>),
    Log(LogEntry),
}

/// What has happened since the last report.
#[derive(Default)]
struct News {
    progress: BTreeMap<String, TableProgress>,
    /// Each with the size of its JSON.
    items: VecDeque<(Item, usize)>,
}

impl News {
    fn hear(&mut self, table: &str, event: Event) {
        let progress = self
            .progress
            .entry(table.to_owned())
            .or_insert_with(|| TableProgress { name: table.to_owned(), ..Default::default() });
        match event {
            Event::Reading { estimated_rows } => {
                (progress.step, progress.rows_read, progress.estimated_rows) =
                    ("reading".to_owned(), 0, estimated_rows);
                let size = estimated_rows.filter(|rows| *rows > 0).map(|rows| format!(" about {rows} rows"));
                self.log("info", &format!("table {table}: reading{}", size.unwrap_or_default()));
            }
            Event::RowsRead(rows) => progress.rows_read += rows,
            Event::Committing => progress.step = "committing".to_owned(),
            Event::Delivering => progress.step = "delivering".to_owned(),
            Event::Done(report) => {
                self.progress.remove(table);
                self.log("info", &output::table_line(report));
                let failed = |error| TableRun {
                    name: table.to_owned(),
                    error: Some(super::problem(&error)),
                    ..Default::default()
                };
                let done: TableRun = clipped(report).unwrap_or_else(failed);
                for (place, problem) in done.problems().filter(|(_, problem)| problem.kind != "cancelled") {
                    self.log(if problem.kind == "held" { "warning" } else { "error" }, &format!("{place}: {problem}"));
                }
                let size = json_bytes(&done);
                self.items.push_back((Item::Table(done.into()), size));
            }
        }
    }

    fn log(&mut self, level: &str, message: &str) {
        let entry = LogEntry::now(level, clip(message, MAX_TEXT_BYTES));
        let size = json_bytes(&entry);
        self.items.push_back((Item::Log(entry), size));
    }

    /// As much as fits one report, and the outcome once nothing else is left.
    fn take(&mut self, sequence: u32, outcome: &Option<Outcome>) -> ReportRequest {
        let mut report =
            ReportRequest { sequence, progress: self.progress.values().cloned().collect(), ..Default::default() };
        let mut bytes = 0;
        while let Some((item, size)) =
            self.items.pop_front_if(|(_, size)| bytes == 0 || bytes + *size <= MAX_REPORT_BYTES)
        {
            bytes += size;
            match item {
                Item::Table(table) => report.tables.push(*table),
                Item::Log(entry) => report.logs.push(entry),
            }
        }
        ReportRequest { outcome: outcome.clone().filter(|_| self.items.is_empty()), ..report }
    }
}

fn json_bytes(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

pub fn clip(text: &str, bytes: usize) -> String {
    if text.len() <= bytes { text.to_owned() } else { format!("{}…", &text[..text.floor_char_boundary(bytes)]) }
}

/// An error can quote a value of any length.
fn clipped<T: serde::de::DeserializeOwned>(report: &impl Serialize) -> Result<T> {
    fn clip_all(value: &mut Value) {
        match value {
            Value::String(text) => *text = clip(text, MAX_TEXT_BYTES),
            Value::Array(items) => items.iter_mut().for_each(clip_all),
            Value::Object(members) => members.values_mut().for_each(clip_all),
            _ => {}
        }
    }
    let mut value: Value = converted(report)?;
    clip_all(&mut value);
    converted(&value)
}
