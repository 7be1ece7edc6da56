//! Where the router runs: on the one thread that owns a local model, or for an upstream model on a thread
//! for each request, since those only wait.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::error::Error;
use super::warm_up::Room;
use super::worker::Worker;
use crate::base::cancel::Cancel;
use crate::callers::Upstream;
use crate::machine::measure::Meter;
use crate::router::{Caller, Planner, Profile, Router};

/// Home Assistant waits five seconds for the list of models.
const LIST_TIME: Duration = Duration::from_secs(3);

pub struct Model {
    pub profile: Profile,
    pub planner: Arc<Planner>,
    /// The size of its file.
    pub bytes: u64,
    /// How much its caches hold.
    pub room: Room,
    /// With an upstream model, it has no thread.
    pub worker: Arc<Worker<Router>>,
    upstream: Option<(Upstream, Meter)>,
}

impl Model {
    /// Starts the model's thread, and waits for `load` to finish on it.
    pub fn local(
        load: impl FnOnce() -> Result<Router> + Send + 'static,
        bytes: u64,
        room: Room,
    ) -> Result<Self> {
        let describe = |router: Router| {
            let shared = (router.profile().clone(), router.planner().clone());
            (router, shared)
        };
        let (worker, (profile, planner)) =
            Worker::start(move || load().map(describe), Router::forget_prefixes)?;
        Ok(Self { profile, planner, bytes, room, worker, upstream: None })
    }

    pub fn upstream(upstream: Upstream, planner: Arc<Planner>, meter: Meter) -> Self {
        let (profile, worker) = (upstream.profile().clone(), Worker::without_model());
        Self { profile, planner, bytes: 0, room: Room::default(), worker, upstream: Some((upstream, meter)) }
    }

    /// Runs `work` when the router is free. Also returns how long it waited for that.
    pub async fn run<T: Send + 'static>(
        &self,
        cancel: &Cancel,
        work: impl FnOnce(&mut Router) -> T + Send + 'static,
    ) -> Result<(T, Duration), Error> {
        let ((done, outcome), queued) = (oneshot::channel(), Instant::now());
        let job = move |router: &mut Router| {
            let waited = queued.elapsed();
            _ = done.send((work(router), waited));
        };
        if let Some((upstream, meter)) = self.upstream.clone() {
            let (planner, runtime) = (self.planner.clone(), Handle::current());
            let thread = thread::Builder::new().name("upstream".into()).spawn(move || {
                let _runtime = runtime.enter();
                job(&mut Router::new(upstream, planner, meter));
            });
            thread.map_err(anyhow::Error::from)?;
        } else {
            self.worker.submit(cancel.clone(), job);
        }
        outcome.await.map_err(|_| if cancel.is_cancelled() { Error::CANCELLED } else { Error::panicked() })
    }

    /// The models of the upstream server while it answers, and otherwise our own.
    pub async fn names(&self) -> Vec<String> {
        if let Some((upstream, _)) = &self.upstream
            && let Ok(Ok(names)) = tokio::time::timeout(LIST_TIME, upstream.models()).await
        {
            return names;
        }
        vec![self.profile.model.clone()]
    }
}
