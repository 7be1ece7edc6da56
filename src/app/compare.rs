//! Answers a request again with the full list, to measure what the short one saved.

use std::thread;
use std::time::{Duration, Instant};

use crate::base::cancel::Cancel;
use crate::router::{Answer, Control, Request, RouteError, Router, Toolbox};

/// How long earlier work lingers in the readings of the slowest sensor.
const SENSOR_LAG: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(5);

/// The full list's answer to the request that `short` answered. Each side's energy is settled before the
/// other's work starts, so that neither is charged for the other.
pub fn with_full_list(
    router: &mut Router,
    toolbox: &Toolbox,
    request: &Request,
    short: &mut Answer,
    warm_first: bool,
    cancel: &Cancel,
) -> Result<Answer, RouteError> {
    short.settle();
    let request =
        Request { conversation: request.conversation.clone(), options: request.options.for_full_list() };
    if warm_first && !router.profile().is_remote {
        router.warm(toolbox, None, &request, cancel)?;
        // The meter's own wait cannot be cancelled, and this one must give way to a live request.
        let rested = Instant::now() + SENSOR_LAG;
        while router.meter().watts().is_some() && Instant::now() < rested && !cancel.is_cancelled() {
            thread::sleep(POLL);
        }
    }
    router.answer(toolbox, &request, Control::new(cancel))
}
