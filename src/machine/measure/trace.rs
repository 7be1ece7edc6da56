//! The recent past: what the sensor read, and when the program was at work.
//!
//! Times are seconds on the meter's monotonic clock. Nothing here reads a clock, so tests supply one.

use std::collections::VecDeque;

use super::sensor::JETSON_LAG_SECONDS;

/// A recursive filter keeps 0.25% of a step after this many time constants.
pub const TAIL_LAGS: f64 = 6.0;
const MIN_TAIL_SECONDS: f64 = 0.25;
/// How long the machine must be idle before its idle power is known.
pub const IDLE_SECONDS: f64 = 0.3;
/// Idle power is averaged over at most this long, so that a recent change in it shows.
const IDLE_WINDOW_SECONDS: f64 = 3.0;
/// Readings further apart than this say nothing of the time between them.
pub const MAX_SAMPLE_SECONDS: f64 = 1.0;
/// At most 7 MB of samples, when the machine is busy throughout.
const HISTORY_SECONDS: f64 = 3600.0;

/// The time between two readings.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub start: f64,
    pub end: f64,
    /// The mean of the sensor's output over that time.
    pub watts: f64,
    /// The sensor's output at `end`.
    pub reading: f32,
    /// How many cores other processes kept busy.
    pub other_cores: f32,
    /// Whether all work had ended, and no longer showed in the sensor's average.
    pub quiet: bool,
}

impl Sample {
    pub fn seconds(&self) -> f64 {
        self.end - self.start
    }

    pub fn overlap(&self, start: f64, end: f64) -> f64 {
        (self.end.min(end) - self.start.max(start)).max(0.0)
    }
}

/// A stretch of work. Its end is infinite while it lasts.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub id: u64,
    pub start: f64,
    pub end: f64,
}

/// The power of the machine at rest.
#[derive(Clone, Copy, Debug)]
pub struct Idle {
    pub watts: f64,
    /// The standard deviation of the readings.
    pub spread: f64,
    pub at: f64,
}

/// An hour of samples and work, both in order of their start.
#[derive(Debug)]
pub struct Trace {
    /// The sensor's averaging time.
    pub lag: f64,
    samples: VecDeque<Sample>,
    work: VecDeque<Work>,
    next_id: u64,
    open: usize,
    last_end: f64,
}

impl Default for Trace {
    /// Starts at time zero. What ran before is unknown, so it counts as work that has just ended.
    fn default() -> Self {
        let (lag, before) = (JETSON_LAG_SECONDS, Work { id: 0, start: -1.0, end: 0.0 });
        Self { lag, samples: VecDeque::new(), work: [before].into(), next_id: 1, open: 0, last_end: 0.0 }
    }
}

impl Trace {
    /// How long work goes on showing in the readings after it ends.
    pub fn tail(&self) -> f64 {
        (TAIL_LAGS * self.lag).max(MIN_TAIL_SECONDS)
    }

    /// When work that ended at `end` has left the readings, and the idle level after it is known.
    pub fn settled_at(&self, end: f64) -> f64 {
        end + self.tail() + IDLE_SECONDS
    }

    /// Whether the latest readings are those of a machine at rest, and enough to know its level.
    pub fn is_at_rest(&self) -> bool {
        self.open == 0 && self.latest().is_some_and(|last| last.end >= self.settled_at(self.last_end))
    }

    pub fn latest(&self) -> Option<&Sample> {
        self.samples.back()
    }

    pub fn begin(&mut self, now: f64) -> Work {
        while self.work.front().is_some_and(|work| work.end < now - HISTORY_SECONDS) {
            self.work.pop_front();
        }
        let work = Work { id: self.next_id, start: now, end: f64::INFINITY };
        self.next_id += 1;
        self.open += 1;
        self.work.push_back(work);
        work
    }

    pub fn end(&mut self, id: u64, now: f64) {
        if let Ok(index) = self.work.binary_search_by_key(&id, |work| work.id) {
            self.work[index].end = now;
            self.open -= 1;
            self.last_end = now;
        }
    }

    /// Adds a sample, and decides whether it is quiet.
    pub fn push(&mut self, sample: Sample) {
        while self.samples.front().is_some_and(|old| old.end < sample.end - HISTORY_SECONDS) {
            self.samples.pop_front();
        }
        if sample.seconds() > 0.0 && sample.seconds() <= MAX_SAMPLE_SECONDS {
            let quiet = self.open == 0 && sample.start >= self.last_end + self.tail();
            self.samples.push_back(Sample { quiet, ..sample });
        }
    }

    /// Forgets the readings, because those to come measure something else.
    pub fn forget_samples(&mut self) {
        self.samples.clear();
    }

    pub fn samples(&self, start: f64, end: f64) -> Vec<Sample> {
        let first = self.samples.partition_point(|sample| sample.end <= start);
        self.samples.range(first..).take_while(|sample| sample.start < end).copied().collect()
    }

    pub fn work(&self, start: f64, end: f64) -> Vec<Work> {
        self.work.iter().filter(|work| work.end > start && work.start < end).copied().collect()
    }

    /// The last idle level seen before `time`.
    pub fn idle_before(&self, time: f64) -> Option<Idle> {
        let last = self.samples.partition_point(|sample| sample.end <= time);
        idle_level(self.samples.range(..last).rev(), IDLE_WINDOW_SECONDS)
    }

    /// The first idle level seen after `time`.
    pub fn idle_after(&self, time: f64) -> Option<Idle> {
        let first = self.samples.partition_point(|sample| sample.start < time);
        idle_level(self.samples.range(first..), IDLE_SECONDS)
    }
}

/// Averages the first quiet samples. A mean, since a median would snap to the sensor's coarse steps.
fn idle_level<'a>(samples: impl Iterator<Item = &'a Sample>, window: f64) -> Option<Idle> {
    let mut quiet = samples.filter(|sample| sample.quiet).peekable();
    let nearest = quiet.peek()?.end;
    let quiet: Vec<_> = quiet.take_while(|sample| (sample.end - nearest).abs() <= window).collect();
    let seconds: f64 = quiet.iter().map(|sample| sample.seconds()).sum();
    let mean = |value: &dyn Fn(&Sample) -> f64| {
        quiet.iter().map(|sample| value(sample) * sample.seconds()).sum::<f64>() / seconds
    };
    let watts = mean(&|sample| sample.watts);
    // Short samples are noisier than the level that they add up to, so they count for less.
    let spread = mean(&|sample| (sample.watts - watts).powi(2) * (sample.seconds() / IDLE_SECONDS).min(1.0));
    Some(Idle { watts, spread: spread.sqrt(), at: mean(&|sample| sample.end) })
}
