//! The thread that owns the sensor, and the state that it shares with the meter.
//!
//! It samples often during work and until the sensor's average has caught up, and seldom otherwise.
//! It holds no lock while it reads, so a driver that hangs stops only this thread.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tracing::warn;

use super::filter::Filter;
use super::process::others_cpu_seconds;
use super::sensor::{self, Description, Problem, Search, Sensor, Value};
use super::trace::{Sample, Trace};
use crate::base::sync::lock;
use crate::machine::board::{self, Root};

const BUSY_PERIOD: Duration = Duration::from_millis(20);
const IDLE_PERIOD: Duration = Duration::from_millis(500);
/// A sensor that gives errors for this long has failed, and is not just being updated.
const FAILURE_SECONDS: f64 = 0.25;
/// A sampler that is silent for this long is stuck in a read.
const STALL_SECONDS: f64 = 2.5;
const SEARCH_SECONDS: f64 = 2.0;
/// Between searches that may start a program or load a library.
const FULL_SEARCH_SECONDS: f64 = 60.0;
/// Between readings of `/proc/stat`, whose 10 ms ticks are too coarse for less.
const CPU_SECONDS: f64 = 0.25;
/// More than any machine with these sensors draws: a counter was reset or garbled.
const MAX_WATTS: f64 = 20_000.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Searching,
    Working,
    /// No readings now, but the sampler keeps trying.
    Failed,
    /// The machine has no sensor, and the sampler has ended.
    Absent,
}

#[derive(Default)]
pub struct State {
    pub status: Status,
    pub trace: Trace,
    pub description: Description,
    /// The shape of the sensor's averaging, once a settled query has shown it.
    pub filter: Option<Filter>,
    /// When the sampler last came back from the sensor.
    last_report: f64,
    /// Whether the sampler is in a long sleep, which new work should cut short.
    is_sleeping: bool,
    warned: bool,
    stopped: bool,
}

impl State {
    /// Stops giving figures. Only the first failure is printed, so a flaky sensor cannot flood a log.
    fn fail(&mut self, problem: Problem) {
        self.status = Status::Failed;
        if !std::mem::replace(&mut self.warned, true) {
            warn!("energy is not measured: {problem}");
        }
        self.description.problems = vec![problem];
    }
}

pub struct Shared {
    epoch: Instant,
    state: Mutex<State>,
    /// Signalled by the sampler, for those who wait for readings.
    sampled: Condvar,
    /// Signalled for the sampler.
    wanted: Condvar,
}

impl Shared {
    fn new(root: &Root) -> Self {
        let mut state = State::default();
        state.description.simulated = root.is_simulated();
        Self { epoch: Instant::now(), state: state.into(), sampled: Condvar::new(), wanted: Condvar::new() }
    }

    pub fn now(&self) -> f64 {
        self.epoch.elapsed().as_secs_f64()
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        self.notice_stall(&mut state);
        state
    }

    /// A stuck sampler cannot report itself, so whoever looks at the state does.
    fn notice_stall(&self, state: &mut State) {
        let limit = match state.status {
            // Loading NVML wakes the card, and on JetPack 5 each of up to twelve files waits for an average.
            Status::Searching => 4.0 * STALL_SECONDS,
            Status::Working => STALL_SECONDS,
            Status::Failed | Status::Absent => return,
        };
        if self.now() > state.last_report + limit {
            state.fail(Problem::new("the power sensor does not answer", sensor::CHECK_DRIVER));
        }
    }

    /// Waits until `done` or the `deadline`.
    pub fn wait(&self, deadline: f64, done: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let mut state = self.lock();
        while !done(&state) && self.now() < deadline {
            state =
                self.sampled.wait_timeout(state, 5 * BUSY_PERIOD).unwrap_or_else(PoisonError::into_inner).0;
            self.notice_stall(&mut state);
        }
        state
    }

    /// The state once the first search is over, or has stalled.
    pub fn discovered(&self) -> MutexGuard<'_, State> {
        self.wait(f64::INFINITY, |state| state.status != Status::Searching)
    }

    pub fn wake_sampler(&self, state: &mut State) {
        if std::mem::take(&mut state.is_sleeping) {
            self.wanted.notify_one();
        }
    }

    pub fn stop(&self) {
        self.lock().stopped = true;
        self.wanted.notify_one();
    }

    /// Changes the state from the sampler's thread. It skips the check for a stall, since a sampler that
    /// gets here is alive, even if the process was suspended for a long time.
    fn report(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        state.last_report = self.now();
        change(&mut state);
        self.sampled.notify_all();
    }

    /// Sleeps until the next reading is due. False once the meter is gone.
    fn pause(&self, hurry: bool) -> bool {
        let mut state = lock(&self.state);
        state.is_sleeping = state.status != Status::Working || (state.trace.is_at_rest() && !hurry);
        let period = if state.is_sleeping { IDLE_PERIOD } else { BUSY_PERIOD };
        !state.stopped
            && !self.wanted.wait_timeout(state, period).unwrap_or_else(PoisonError::into_inner).0.stopped
    }
}

/// Starts the sampler's thread.
pub fn start(root: Root) -> Arc<Shared> {
    let shared = Arc::new(Shared::new(&root));
    let for_thread = Arc::clone(&shared);
    let run = move || Sampler { root, ..Sampler::default() }.run(&for_thread);
    if let Err(error) = thread::Builder::new().name("power".into()).spawn(run) {
        let problem = Problem::new(format!("cannot start a thread: {error}"), "raise the limit on tasks");
        shared.lock().fail(problem);
    }
    shared
}

#[derive(Default)]
struct Sampler {
    root: Root,
    sensor: Option<Sensor>,
    /// What the last successful search found, to show again when a failure passes.
    found: Description,
    previous: Option<(f64, Value)>,
    failing_since: Option<f64>,
    searched: f64,
    fully_searched: f64,
    others_cpu: Option<(f64, f64)>,
    other_cores: f32,
}

impl Sampler {
    fn run(mut self, shared: &Shared) {
        self.search(shared, Search::Full);
        // A Jetson's driver may load after we start. Elsewhere, no sensor now means none later.
        let may_appear = self.root.is_simulated() || board::is_jetson(&self.root);
        if self.sensor.is_none() && !may_appear {
            return shared.report(|state| state.status = Status::Absent);
        }
        loop {
            self.sample(shared);
            if !shared.pause(self.failing_since.is_some()) {
                return;
            }
            let now = shared.now();
            let lost =
                self.sensor.is_none() || self.failing_since.is_some_and(|since| now > since + SEARCH_SECONDS);
            if lost && now > self.searched + SEARCH_SECONDS {
                let is_full_due = now > self.fully_searched + FULL_SEARCH_SECONDS;
                self.search(shared, if is_full_due { Search::Full } else { Search::FilesOnly });
            }
        }
    }

    /// Looks for a sensor. One that was lost is kept until another is found, since it may come back.
    fn search(&mut self, shared: &Shared, search: Search) {
        let (sensor, description) = sensor::find(&self.root, search);
        self.searched = shared.now();
        if search == Search::Full {
            self.fully_searched = self.searched;
        }
        if sensor.is_some() {
            let same = (&description.source, description.scope) == (&self.found.source, self.found.scope);
            shared.report(|state| {
                if !same {
                    state.trace.forget_samples();
                    state.filter = None;
                }
                state.trace.lag = description.lag_ms.map_or(state.trace.lag, |lag| lag / 1e3);
            });
            (self.sensor, self.found, self.previous) = (sensor, description, None);
        } else if self.sensor.is_none() {
            shared.report(|state| {
                state.status = Status::Failed;
                if let Some(problem) = description.problems.first().filter(|problem| problem.warns) {
                    state.fail(problem.clone());
                }
                state.description = description;
            });
        }
    }

    fn sample(&mut self, shared: &Shared) {
        let Some(sensor) = &mut self.sensor else { return };
        let result = sensor();
        let now = shared.now();
        match result {
            Ok(value) => {
                self.failing_since = None;
                self.watch_other_processes(now);
                let sample =
                    self.previous.replace((now, value)).and_then(|last| self.between(last, (now, value)));
                shared.report(|state| {
                    if std::mem::replace(&mut state.status, Status::Working) != Status::Working {
                        state.description = self.found.clone();
                    }
                    if let Some(sample) = sample {
                        state.trace.push(sample);
                    }
                });
            }
            Err(problem) => {
                let since = *self.failing_since.get_or_insert(now);
                shared.report(|state| {
                    if now >= since + FAILURE_SECONDS {
                        state.fail(problem);
                    }
                });
            }
        }
    }

    fn between(&self, (start, earlier): (f64, Value), (end, later): (f64, Value)) -> Option<Sample> {
        let (watts, reading) = match (earlier, later) {
            (Value::Watts(earlier), Value::Watts(later)) => (earlier.midpoint(later), later),
            (Value::Joules(earlier), Value::Joules(later)) => {
                let watts = (later - earlier) / (end - start);
                (watts, watts)
            }
            _ => return None,
        };
        let (reading, other_cores) = (reading as f32, self.other_cores);
        (watts <= MAX_WATTS).then_some(Sample { start, end, watts, reading, other_cores, quiet: false })
    }

    /// The sensor cannot tell another process's load from the query's, but their CPU times can.
    fn watch_other_processes(&mut self, now: f64) {
        if self.root.is_simulated() || self.others_cpu.is_some_and(|(then, _)| now < then + CPU_SECONDS) {
            return;
        }
        let Some(used) = others_cpu_seconds() else { return };
        if let Some((then, used_then)) = self.others_cpu.replace((now, used)) {
            self.other_cores = ((used - used_then) / (now - then)) as f32;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sampler_stuck_in_a_read_is_noticed_by_whoever_waits() {
        let shared = Shared::new(&Root::default());
        shared.report(|state| (state.status, state.last_report) = (Status::Working, -STALL_SECONDS));
        let state = shared.wait(f64::INFINITY, |state| state.status != Status::Working);
        assert_eq!(state.status, Status::Failed);
        assert!(state.description.problems[0].message.contains("does not answer"));
    }
}
