use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use dice_core::{ErrorKind, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Database;

/// A few connections, opened when first needed.
pub struct Pool<D: Database> {
    pub database: D,
    slots: Arc<Semaphore>,
    idle: Mutex<Vec<D::Session>>,
    /// How many connections may be open, which falls if the server refuses more.
    limit: Mutex<usize>,
}

/// A connection in use. Unless it is given to [`Pool::release`], it is closed, since it may be mid-transaction.
pub struct Pooled<S> {
    session: S,
    _slot: OwnedSemaphorePermit,
}

impl<D: Database> Pool<D> {
    pub fn new(database: D) -> Self {
        let limit = database.max_connections();
        Self { database, slots: Arc::new(Semaphore::new(limit)), idle: Mutex::default(), limit: limit.into() }
    }

    pub async fn acquire(&self) -> Result<Pooled<D::Session>> {
        loop {
            let slot = self.slots.clone().acquire_owned().await.expect("never closed");
            let idle = std::iter::from_fn(|| self.idle.lock().unwrap().pop()).find(|session| !D::is_closed(session));
            if let Some(session) = idle {
                return Ok(Pooled { session, _slot: slot });
            }
            match self.database.connect().await {
                Ok(session) => return Ok(Pooled { session, _slot: slot }),
                Err(error) if error.kind == ErrorKind::Transient && self.shrink() => slot.forget(),
                Err(error) => return Err(error),
            }
        }
    }

    /// Makes do with the connections that others hold, if there are any.
    fn shrink(&self) -> bool {
        let mut limit = self.limit.lock().unwrap();
        let others = *limit - self.slots.available_permits() > 1 || !self.idle.lock().unwrap().is_empty();
        let shrinks = others && *limit > 1;
        *limit -= usize::from(shrinks);
        shrinks
    }

    pub fn release(&self, pooled: Pooled<D::Session>) {
        self.idle.lock().unwrap().push(pooled.session);
    }
}

impl<S> Deref for Pooled<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.session
    }
}

impl<S> DerefMut for Pooled<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.session
    }
}
