//! Lets a bounded number of requests in, and gives each its deadline.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::Error;
use super::worker::{Hold, Worker};
use crate::base::cancel::Cancel;
use crate::router::Router;

/// Work that stops at its deadline has this long to say what became of it.
const GRACE: Duration = Duration::from_millis(500);

pub struct Queue {
    places: Arc<Semaphore>,
    capacity: usize,
    timeout: Duration,
    worker: Arc<Worker<Router>>,
}

/// A request's place. Dropping it, as happens when the client leaves, stops the request's work.
pub struct Ticket {
    pub cancel: Cancel,
    pub arrived: Instant,
    deadline: Instant,
    _place: OwnedSemaphorePermit,
    _hold: Hold<Router>,
}

impl Queue {
    pub fn new(capacity: usize, timeout: Duration, worker: &Arc<Worker<Router>>) -> Self {
        Self { places: Arc::new(Semaphore::new(capacity)), capacity, timeout, worker: worker.clone() }
    }

    pub fn enter(&self) -> Result<Ticket, Error> {
        let _place = self.places.clone().try_acquire_owned().map_err(|_| Error::Busy(self.capacity))?;
        let arrived = Instant::now();
        let deadline = arrived + self.timeout;
        Ok(Ticket { cancel: Cancel::at(deadline), arrived, deadline, _place, _hold: self.worker.hold() })
    }

    pub fn in_progress(&self) -> usize {
        self.capacity - self.places.available_permits()
    }
}

impl Ticket {
    /// Awaits `work` until the deadline.
    pub async fn within<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        tokio::time::timeout_at((self.deadline + GRACE).into(), work).await.map_err(|_| Error::CANCELLED)
    }

    /// Runs `work` on a thread where it may compute, until the deadline.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Cancel) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let cancel = self.cancel.clone();
        let task = tokio::task::spawn_blocking(move || {
            let outcome = (!cancel.is_cancelled()).then(|| work(&cancel));
            outcome.filter(|outcome| outcome.is_ok() || !cancel.is_cancelled())
        });
        self.within(task).await?.map_err(|_| Error::panicked())?.unwrap_or(Err(Error::CANCELLED))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.cancel.cancel();
    }
}
