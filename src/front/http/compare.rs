//! Answers a request again with the full list, to measure what the short one saved.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::Gateway;
use super::worker::{Kind, Progress};
use crate::base::cancel::Cancel;
use crate::router::{Answer, Control, Request, RouteError, Router, Strategy, Toolbox};

/// How long earlier work lingers in the readings of the slowest sensor.
const SENSOR_LAG: Duration = Duration::from_secs(3);
const MAX_WARMED_TOKENS: usize = 131_072;
const POLL: Duration = Duration::from_millis(5);

/// The full list's answer. Its prefix is cached first, as a server that had been running would have it.
pub fn baseline(
    router: &mut Router,
    toolbox: &Toolbox,
    request: &Request,
    cancel: &Cancel,
) -> Result<Answer, RouteError> {
    let mut request = request.clone();
    request.options.strategy = Strategy::Full;
    // A catalog far beyond any context is refused below from its count; warming would render all of it.
    if router.planner().catalog_tokens(toolbox)? <= MAX_WARMED_TOKENS {
        router.warm_full(toolbox, &request.messages, cancel)?;
    }
    // The meter's own wait could not give way to a live request.
    let rested = Instant::now() + SENSOR_LAG;
    while router.meter().watts().is_some() && Instant::now() < rested && !cancel.is_cancelled() {
        thread::sleep(POLL);
    }
    router.answer(toolbox, &request, Control { cancel: cancel.clone(), on_text: None })
}

/// Compares `short` with the baseline once the daemon is idle.
pub fn when_idle(gateway: &Arc<Gateway>, toolbox: Arc<Toolbox>, request: Request, short: Answer) {
    let own = gateway.clone();
    gateway.worker.add_chore(Kind::Compare, move |router, cancel| {
        match baseline(router, &toolbox, &request, cancel) {
            Err(RouteError::Cancelled) => return Progress::More,
            outcome => own.recorder.compare(&short, outcome.map_err(|error| error.to_string())),
        }
        Progress::Done
    });
}
