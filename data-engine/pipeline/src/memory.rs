//! Shares out the memory budget. Readers and deliveries wait for their share, while caches take
//! what is free and otherwise spill.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub const DEFAULT_MEMORY: usize = 512_000_000;
pub const MIN_MEMORY: usize = 128_000_000;

/// What reading one split may hold: a Parquet file as pages and as bytes, unsorted entries, and batches.
const LANE_BYTES: usize = 44_000_000;
/// What delivering a large table may hold: two files being read and two being written.
const DELIVERY_BYTES: usize = 100_000_000;
const UNIT: usize = 1024;

pub type Share = OwnedSemaphorePermit;

pub struct Memory {
    pub lanes: usize,
    /// Each lane may hold a row several times over.
    pub max_row_bytes: usize,
    /// For one table's note of which bucket each new row is in.
    pub max_tracking_bytes: usize,
    free_lanes: Arc<Semaphore>,
    delivery_bytes: usize,
    deliveries: Arc<Semaphore>,
    cache: Arc<Semaphore>,
}

impl Memory {
    /// A sixth of the budget is left for the program itself and for the allocator.
    pub fn new(budget: usize) -> Self {
        let lanes = (budget / 100 * 35 / LANE_BYTES).max(1);
        let quarter = budget / 100 * 24;
        let units = |bytes: usize| Arc::new(Semaphore::new(bytes / UNIT));
        Self {
            lanes,
            max_row_bytes: (budget / 16).min(1_000_000_000),
            max_tracking_bytes: budget / 8,
            free_lanes: Arc::new(Semaphore::new(lanes)),
            delivery_bytes: quarter.min(DELIVERY_BYTES),
            deliveries: units(quarter),
            cache: units(quarter),
        }
    }

    pub async fn lane(&self) -> Share {
        self.free_lanes.clone().acquire_owned().await.expect("never closed")
    }

    /// Room to deliver a table whose values take `bytes`.
    pub async fn delivery(&self, bytes: u64) -> Share {
        let wanted = (bytes as usize).saturating_mul(3).saturating_add(1 << 20).min(self.delivery_bytes);
        self.deliveries.clone().acquire_many_owned((wanted / UNIT) as u32).await.expect("never closed")
    }

    pub fn cache_free(&self) -> usize {
        self.cache.available_permits() * UNIT
    }

    pub fn try_cache(&self, bytes: usize) -> Option<Share> {
        self.cache.clone().try_acquire_many_owned(u32::try_from(bytes.div_ceil(UNIT)).ok()?).ok()
    }
}
