//! The handle through which work is marked and its energy read.
//!
//! Callers never touch a sensor: they share a short lock with the sampler's thread, and every wait
//! has a deadline.

use std::sync::Arc;

use super::estimate::{Estimate, Window};
use super::filter::Filter;
use super::sampler::{self, Shared, Status};
use super::sensor::Description;
use super::trace::Work;
use super::{Doubt, Energy};
use crate::machine::board::Root;

/// How long past the expected moment a wait goes on, in case the sampler is late.
const GRACE_SECONDS: f64 = 1.0;

/// Measures the energy of marked work. Clones share one sampler, which stops with the last of them.
#[derive(Clone)]
pub struct Meter(Arc<Owner>);

struct Owner(Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Meter {
    /// Starts looking for a sensor in the background. Without one, every figure is `None`.
    pub fn start(root: &Root) -> Self {
        Self(Arc::new(Owner(sampler::start(root.clone()))))
    }

    fn shared(&self) -> &Shared {
        &self.0.0
    }

    /// Marks the machine as busy until the span ends or is dropped.
    ///
    /// Loading, warm-up and other background work need a span too, or they pass for idle power.
    pub fn begin(&self) -> Span {
        let shared = self.shared();
        let mut state = shared.lock();
        let work = (state.status != Status::Absent).then(|| state.trace.begin(shared.now()));
        shared.wake_sampler(&mut state);
        Span { meter: self.clone(), work }
    }

    /// Waits until earlier work has left the readings and the idle level is known.
    ///
    /// That takes up to 3 s on a Jetson, and no time without a working sensor. It gives up a second
    /// later if other work goes on.
    pub fn wait_for_idle(&self) {
        let shared = self.shared();
        let deadline = shared.discovered().trace.settled_at(shared.now()) + GRACE_SECONDS;
        drop(shared.wait(deadline, |state| state.status != Status::Working || state.trace.is_at_rest()));
    }

    /// The sensor's latest reading, if it is working.
    pub fn watts(&self) -> Option<f64> {
        let state = self.shared().lock();
        let latest = state.trace.latest().filter(|_| state.status == Status::Working)?;
        Some(round(latest.reading.into(), 1e3))
    }

    /// The sensor in use, the rails found, and what is wrong. Just after the start, waits for the search.
    pub fn describe(&self) -> Description {
        self.shared().discovered().description.clone()
    }
}

/// Work in progress.
#[must_use = "the work ends when its span is dropped"]
pub struct Span {
    meter: Meter,
    work: Option<Work>,
}

impl Span {
    /// Ends the work, without waiting for anything.
    pub fn end(mut self) -> Reading {
        Reading { work: self.close().into_iter().collect(), meter: self.meter.clone() }
    }

    fn close(&mut self) -> Option<Work> {
        let work = self.work.take()?;
        let shared = self.meter.shared();
        let mut state = shared.lock();
        let end = shared.now();
        state.trace.end(work.id, end);
        Some(Work { end, ..work })
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        self.close();
    }
}

/// Finished work, whose energy can be asked for up to an hour after it began.
#[derive(Clone)]
pub struct Reading {
    meter: Meter,
    work: Vec<Work>,
}

impl Reading {
    /// Joins readings of one meter into one for their total, which needs no dividing among them.
    ///
    /// The pauses between them are not charged. `None` if there are no readings.
    pub fn block<'a>(readings: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let mut readings = readings.into_iter();
        let mut block = readings.next()?.clone();
        block.work.extend(readings.flat_map(|reading| &reading.work));
        block.work.sort_by_key(|work| work.id);
        block.work.dedup_by_key(|work| work.id);
        Some(block)
    }

    /// The figure as far as it is known now, corrected for the sensor's lag. Does not wait.
    pub fn provisional(&self) -> Option<Energy> {
        let state = self.meter.shared().lock();
        if state.status != Status::Working {
            return None;
        }
        let window = Window::new(&state.trace, &self.work)?;
        let filter = state.filter.unwrap_or(Filter::Recursive(state.trace.lag));
        drop(state);
        self.label(window.provisional(filter)?)
    }

    /// The final figure. Waits until the sensor has caught up: 3 s from the work's end on a Jetson.
    pub fn settle(&self) -> Option<Energy> {
        let shared = self.meter.shared();
        let end = self.work.iter().map(|work| work.end).reduce(f64::max)?;
        let due = shared.discovered().trace.settled_at(end);
        let state = shared.wait(due + GRACE_SECONDS, |state| {
            state.status != Status::Working || state.trace.latest().is_some_and(|last| last.end >= due)
        });
        let window = Window::new(&state.trace, &self.work)?;
        drop(state);
        let (estimate, filter) = window.settled()?;
        if filter.is_some() {
            shared.lock().filter = filter;
        }
        self.label(estimate)
    }

    fn label(&self, estimate: Estimate) -> Option<Energy> {
        let state = self.meter.shared().lock();
        Some(Energy {
            joules: round(estimate.joules, 1e4),
            above_idle_joules: estimate.above_idle_joules.map(|joules| round(joules, 1e4)),
            mean_watts: round(estimate.joules / estimate.seconds, 1e3),
            source: state.description.source.clone()?,
            settled: !estimate.doubts.contains(&Doubt::Unsettled),
            low_confidence: !estimate.doubts.is_empty(),
            doubts: estimate.doubts,
            simulated: state.description.simulated,
            scope: state.description.scope?,
        })
    }
}

fn round(value: f64, steps_per_unit: f64) -> f64 {
    (value * steps_per_unit).round() / steps_per_unit
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::machine::board::simulated::Tree;

    const CURRENT: &str = "/sys/class/hwmon/hwmon1/curr1_input";

    fn eventually(what: &str, holds: impl Fn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !holds() {
            assert!(Instant::now() < deadline, "never happened: {what}");
            thread::sleep(Duration::from_millis(20));
        }
    }

    #[test]
    fn without_a_sensor_there_is_no_figure_and_no_problem() {
        let tree = Tree::empty();
        let meter = Meter::start(&Root::new(Some(tree.folder())));
        meter.wait_for_idle();
        let reading = meter.begin().end();
        assert_eq!((reading.provisional(), reading.settle(), meter.watts()), (None, None, None));
        assert_eq!(meter.describe(), Description { simulated: true, ..Description::default() });
    }

    #[test]
    fn work_on_a_simulated_board_is_measured_through_real_files_and_threads() {
        let tree = Tree::of("orin-nano");
        let meter = Meter::start(&Root::new(Some(tree.folder())));
        // A starved test machine loses readings, and the meter rightly withholds or flags that figure.
        let attempts = (0..5).filter_map(|_| {
            meter.wait_for_idle();
            let (span, started) = (meter.begin(), Instant::now());
            tree.write(CURRENT, "3000");
            thread::sleep(Duration::from_secs(1));
            tree.write(CURRENT, "1000");
            let joules = 10.0 * started.elapsed().as_secs_f64();
            let reading = span.end();
            Some((joules, reading.provisional()?, reading.settle()?))
        });
        let (joules, provisional, settled) =
            attempts.into_iter().find(|a| a.2.doubts == [Doubt::Short]).unwrap();
        assert!(!provisional.settled && settled.settled && settled.simulated);
        assert!((settled.above_idle_joules.unwrap() / joules - 1.0).abs() < 0.3, "{settled:?}");
    }

    #[test]
    fn a_sensor_that_vanishes_is_found_again_under_its_new_number() {
        let tree = Tree::of("orin-nano");
        let meter = Meter::start(&Root::new(Some(tree.folder())));
        eventually("a reading", || meter.watts() == Some(5.0));
        std::fs::rename(tree.path("/sys/class/hwmon/hwmon1"), tree.path("/away")).unwrap();
        eventually("a failure", || meter.watts().is_none());
        assert!(meter.describe().problems[0].message.contains("hwmon1"));
        assert_eq!(meter.begin().end().settle(), None);
        std::fs::rename(tree.path("/away"), tree.path("/sys/class/hwmon/hwmon7")).unwrap();
        eventually("a recovery", || meter.watts() == Some(5.0));
        assert_eq!(meter.describe().problems, []);
    }
}
