//! Loads a large new table into its targets while the source is still being read. The rows stay
//! invisible until the layer has committed them. If anything goes wrong, the ordinary delivery follows.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use dice_core::{Delivery, Error, ErrorKind, Found, Receipt, RecordBatch, Result, Schema, WriteMode};
use dice_layer::Manifest;
use futures::{FutureExt, StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::run::Run;
use crate::survey::TableJob;

/// Smaller tables are delivered so quickly that there is nothing to overlap.
const MIN_ROWS: u64 = 50_000;
/// A target that takes no rows for this long is left behind, so that it does not hold up the others.
const PATIENCE: Duration = Duration::from_secs(20);

/// `None` marks the end, which a sender that is merely dropped does not.
type Rows = mpsc::Sender<Option<RecordBatch>>;

/// Hands the rows that are read to the early loads.
#[derive(Default)]
pub struct Feed(Mutex<Vec<Rows>>);

impl Feed {
    pub async fn send(&self, batch: &RecordBatch) {
        self.offer(Some(batch)).await;
    }

    pub async fn close(&self) {
        self.offer(None).await;
    }

    async fn offer(&self, batch: Option<&RecordBatch>) {
        let loads = self.0.lock().unwrap().clone();
        for load in loads {
            if load.send_timeout(batch.cloned(), PATIENCE).await.is_err() {
                self.0.lock().unwrap().retain(|other| !other.same_channel(&load));
            }
        }
    }
}

#[derive(Default)]
pub struct EarlyLoads {
    /// By the target's position.
    loads: Vec<(usize, AbortOnDropHandle<Result<Receipt>>)>,
    committed: watch::Sender<Option<Manifest>>,
    _turn: Option<OwnedSemaphorePermit>,
}

impl EarlyLoads {
    pub async fn start(run: &Arc<Run>, table: &TableJob, schema: &Schema, estimated_rows: Option<u64>) -> (Self, Feed) {
        let (mut early, feed) = (Self::default(), Feed::default());
        // One table at a time: two could each hold the connection or the lane that the other waits for.
        early._turn = run.early_turn.clone().try_acquire_owned().ok().filter(|_| estimated_rows >= Some(MIN_ROWS));
        for (i, target) in run.pipeline.targets.iter().enumerate().filter(|_| early._turn.is_some()) {
            let place = &table.places[i];
            let Ok(shape) = run.pipeline.target_table(table, i, schema) else { continue };
            if target.early_loader().is_none()
                || run.pipeline.job.targets[i].common().write != WriteMode::Mirror
                || !matches!(target.inspect(&place.table).await, Ok(Found::Missing))
            {
                continue;
            }
            let (sender, mut receiver) = mpsc::channel(4);
            feed.0.lock().unwrap().push(sender);
            let abandoned = || Error::new(ErrorKind::Cancelled, "the early load was given up");
            let rows = stream::poll_fn(move |cx| {
                receiver.poll_recv(cx).map(|item| item.map_or(Some(Err(abandoned())), |batch| batch.map(Ok)))
            });

            let (run, target, mut committed) = (run.clone(), target.clone(), early.committed.subscribe());
            let (writer, for_marker, scratch) =
                (run.claim.writer(), shape.clone(), run.pipeline.options.scratch.clone());
            let permit = async move {
                let head = committed.wait_for(Option::is_some).await.map_err(|_| abandoned())?.clone();
                run.claim.check().await.map(|()| run.marker(&head.expect("waited for"), &for_marker))
            };
            let delivery = Delivery { table: shape, found: Found::Missing, writer, scratch, permit: permit.boxed() };
            let load = async move { target.early_loader().expect("checked").create(delivery, rows.boxed()).await };
            early.loads.push((i, AbortOnDropHandle::new(tokio::spawn(load))));
        }
        if early.loads.is_empty() {
            early._turn = None;
        }
        (early, feed)
    }

    pub fn committed(&self, head: &Manifest) {
        self.committed.send_replace(Some(head.clone()));
    }

    /// Takes the load of one target, which ends in its receipt if it published the table.
    pub fn take(&mut self, target: usize) -> impl Future<Output = Option<Receipt>> + use<> {
        let load = self.loads.iter().position(|(i, _)| *i == target).map(|at| self.loads.swap_remove(at).1);
        async move { load?.await.ok()?.ok() }
    }
}
