//! Stops work in progress, on demand or at a deadline.

use std::time::Instant;

use tokio_util::sync::CancellationToken;

/// Clones share one flag.
#[derive(Clone, Debug, Default)]
pub struct Cancel {
    token: CancellationToken,
    deadline: Option<Instant>,
}

impl Cancel {
    pub fn at(deadline: Instant) -> Self {
        Self { deadline: Some(deadline), ..Self::default() }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn cancel(&self) {
        self.token.cancel();
    }

    pub fn is_cancelled(&self) -> bool {
        self.token.is_cancelled() || self.deadline.is_some_and(|at| Instant::now() >= at)
    }

    /// Awaits `work`, or drops it and returns `None` once this is cancelled.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let work = self.token.run_until_cancelled(work);
        match self.deadline {
            Some(deadline) => tokio::time::timeout_at(deadline.into(), work).await.ok()?,
            None => work.await,
        }
    }
}
