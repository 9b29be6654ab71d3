//! Of the engines on one store, the one with this lease schedules. Each of its commits depends on the lease's
//! version, so one that has stalled and been replaced can start nothing.

use std::time::{Duration, Instant};

use tonic::Status;

use crate::records::{Batch, Db, LeaseRecord, Stored};
use crate::{Result, Settings};

pub struct Lease {
    db: Db,
    name: String,
    layer: String,
    length: Duration,
    held: Option<(Stored<LeaseRecord>, Instant)>,
    /// Another engine's version, and when it was first seen. Timing it here needs no agreement between clocks.
    seen: Option<(String, Instant)>,
    /// Until the first look, a lease under this engine's name is that of its dead predecessor on the same address.
    is_new: bool,
}

impl Lease {
    pub fn new(db: Db, name: String, settings: &Settings) -> Self {
        Self {
            db,
            name,
            layer: settings.layer.clone(),
            length: settings.lease / 2,
            held: None,
            seen: None,
            is_new: true,
        }
    }

    pub async fn try_take(&mut self) -> Result<bool> {
        let found = self.db.get::<LeaseRecord>(LeaseRecord::ID).await?;
        let is_new = std::mem::take(&mut self.is_new);
        if let Some(other) = found.as_ref().filter(|found| is_new && found.layer != self.layer) {
            tracing::warn!(
                "the store's last scheduler had the layer {}; on another layer, jobs load afresh",
                other.layer
            );
        }
        if let Some(found) = &found
            && found.holder.as_ref().is_some_and(|holder| !is_new || *holder != self.name)
        {
            self.seen.take_if(|(version, _)| *version != found.version);
            let (_, since) = self.seen.get_or_insert_with(|| (found.version.clone(), Instant::now()));
            if since.elapsed() < Duration::from_millis(found.millis) {
                return Ok(false);
            }
        }
        self.write(found, Some(self.name.clone())).await
    }

    /// Renews the lease if it is time to, and fails if it has been lost.
    pub async fn renew(&mut self) -> Result<()> {
        let due =
            self.held.as_ref().filter(|(_, since)| since.elapsed() >= self.length / 4).map(|(held, _)| held.clone());
        if let Some(held) = due {
            self.write(Some(held), Some(self.name.clone())).await?;
        }
        self.held.as_ref().map(drop).ok_or_else(|| Status::aborted("another engine has taken over the scheduler"))
    }

    /// Lets another engine take over without waiting.
    pub async fn release(&mut self) {
        if let Some((held, _)) = self.held.take() {
            let _ = self.write(Some(held), None).await;
        }
    }

    /// Commits only if the lease is still this engine's.
    pub async fn commit(&mut self, mut batch: Batch) -> Result<Option<Vec<String>>> {
        self.renew().await?;
        if let Some((held, _)) = self.held.as_ref().filter(|_| !batch.is_empty()) {
            batch.keep::<LeaseRecord>(LeaseRecord::ID.to_owned(), &held.version);
        }
        self.db.commit(batch).await
    }

    async fn write(&mut self, last: Option<Stored<LeaseRecord>>, holder: Option<String>) -> Result<bool> {
        let renewals = last.as_ref().map_or(0, |last| last.renewals + 1);
        let record =
            LeaseRecord { holder, layer: self.layer.clone(), millis: self.length.as_millis() as u64, renewals };
        let (mut batch, started) = (Batch::default(), Instant::now());
        batch.put(&record, last.as_ref().map(|last| last.version.as_str()));
        let versions = self.db.commit(batch).await?.filter(|_| record.holder.is_some());
        self.held = versions.map(|mut versions| (Stored { record, version: versions.remove(0) }, started));
        Ok(self.held.is_some())
    }
}
