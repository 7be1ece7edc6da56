//! Turns lagging readings into the energy of one query, or of a block of them.
//!
//! Averaging delays energy but loses none. So a settled figure integrates the readings above idle
//! until the tail is gone, which is right for any filter. Where other work shows in the same
//! readings, each is divided in proportion to what a fit says that each piece of work put there.

use super::Doubt;
use super::filter::{Filter, Fit};
use super::trace::{Idle, Sample, TAIL_LAGS, Trace, Work};

/// A gap in the readings up to this long only flags the figure. After a longer one there is no figure.
const MAX_MISSING_SECONDS: f64 = 0.3;
/// Work shorter than this many lags (2 s on a Jetson) is measured mostly by its tail.
const SHORT_LAGS: f64 = 4.6;
const STALE_IDLE_SECONDS: f64 = 120.0;
/// The part of a figure that drift may put in question before it is flagged.
const DRIFT_TOLERANCE: f64 = 0.05;
/// The same for unexplained readings. Wider, because it also holds noise and the fit's own error.
const LOAD_TOLERANCE: f64 = 0.25;
/// About one step of the finest Jetson sensor: anything less is not a change.
const RESOLUTION_WATTS: f64 = 0.05;
const OTHER_CORES: f64 = 0.5;
/// Power varies within a query, so it is fitted in stretches of at most this many lags.
const GRAIN_LAGS: f64 = 0.8;

/// An energy figure, before it is labelled with its sensor.
#[derive(Debug)]
pub struct Estimate {
    pub joules: f64,
    pub above_idle_joules: Option<f64>,
    pub seconds: f64,
    pub doubts: Vec<Doubt>,
}

/// Time that is fitted as one power, and the part of it that belongs to the measured work.
struct Stretch {
    intervals: Vec<(f64, f64)>,
    share: f64,
}

impl Stretch {
    fn add(&mut self, (start, end): (f64, f64)) {
        match self.intervals.last_mut().filter(|last| last.1 == start) {
            Some(last) => last.1 = end,
            None => self.intervals.push((start, end)),
        }
    }

    fn own_seconds(&self) -> f64 {
        self.share * self.intervals.iter().map(|(start, end)| end - start).sum::<f64>()
    }
}

/// A copy of the samples and other work around some work, so that it can be analysed without a lock.
pub struct Window {
    start: f64,
    end: f64,
    lag: f64,
    tail: f64,
    samples: Vec<Sample>,
    own: Vec<Work>,
    others: Vec<Work>,
    before: Option<Idle>,
    after: Option<Idle>,
}

impl Window {
    /// Takes what `trace` holds about `own`, which is finished work in order of its ids.
    pub fn new(trace: &Trace, own: &[Work]) -> Option<Self> {
        let start = own.first()?.start;
        let end = own.iter().map(|work| work.end).fold(start, f64::max);
        let tail = trace.tail();
        let mut others = trace.work(start - 2.0 * tail, end + tail);
        others.retain(|other| own.binary_search_by_key(&other.id, |work| work.id).is_err());
        Some(Self {
            start,
            end,
            lag: trace.lag,
            tail,
            samples: trace.samples(start - tail, end + tail),
            own: own.to_vec(),
            others,
            before: trace.idle_before(start),
            after: trace.idle_after(end),
        })
    }

    /// The best that can be said before the tail is in, for a sensor that averages like `filter`.
    pub fn provisional(&self, filter: Filter) -> Option<Estimate> {
        let mut doubts = self.doubts(self.end)?;
        doubts.insert(0, Doubt::Unsettled);
        let stretches = self.stretches();
        let fit = self.fit(filter, &stretches);
        let above =
            stretches.iter().zip(&fit.watts).map(|(stretch, watts)| stretch.own_seconds() * watts).sum();
        let mut estimate = self.estimate(above, &stretches, doubts)?;
        // A block average may not have shown any of this work yet.
        let shows = |response: &[f64]| response.iter().any(|part| *part > 0.01);
        if !stretches.iter().zip(&fit.responses).any(|(stretch, seen)| stretch.share > 0.0 && shows(seen)) {
            estimate.above_idle_joules = None;
        }
        Some(estimate)
    }

    /// The final figure, and the sensor's filter if these readings showed it clearly.
    pub fn settled(&self) -> Option<(Estimate, Option<Filter>)> {
        let mut doubts = self.doubts(self.end + self.tail)?;
        let stretches = self.stretches();
        let fits = Filter::candidates(self.lag, &self.samples).into_iter().map(|f| self.fit(f, &stretches));
        let fit = fits.min_by(|a, b| a.cost(self.lag).total_cmp(&b.cost(self.lag)))?;
        let above = self.own_excess(&fit, &stretches);

        let exposed = self.end + self.tail - self.start;
        let matters = |watts: f64, part: f64| watts > RESOLUTION_WATTS && watts * exposed > part * above;
        if let Some((before, after)) = self.before.zip(self.after)
            && matters((after.watts - before.watts).abs() / 2.0, DRIFT_TOLERANCE)
        {
            doubts.push(Doubt::IdleDrift);
        }
        let unsteady = [self.before, self.after].iter().flatten().map(|idle| idle.spread).fold(0.0, f64::max);
        if matters(unsteady.max(self.unexplained_joules(&fit) / exposed), LOAD_TOLERANCE) {
            doubts.push(Doubt::OtherLoad);
        }
        doubts.sort();
        doubts.dedup();
        let clear = above > RESOLUTION_WATTS * exposed && !doubts.contains(&Doubt::OtherLoad);
        Some((self.estimate(above, &stretches, doubts)?, clear.then_some(fit.filter)))
    }

    fn estimate(&self, above: f64, stretches: &[Stretch], doubts: Vec<Doubt>) -> Option<Estimate> {
        let seconds: f64 = stretches.iter().map(Stretch::own_seconds).sum();
        let joules = above + self.baseline()(self.start.midpoint(self.end)) * seconds;
        let above_idle_joules = self.before.or(self.after).map(|_| above.max(0.0));
        let joules = joules.max(above_idle_joules.unwrap_or(0.0));
        (seconds > 0.0 && joules > 0.0).then_some(Estimate { joules, above_idle_joules, seconds, doubts })
    }

    /// The doubts that need no fit, or `None` if too much is missing from the start to `until`.
    fn doubts(&self, until: f64) -> Option<Vec<Doubt>> {
        let overlaps = || self.samples.iter().map(|sample| (sample, sample.overlap(self.start, until)));
        let covered: f64 = overlaps().map(|(_, seconds)| seconds).sum();
        let missing = until - self.start - covered;
        if covered == 0.0 || missing > MAX_MISSING_SECONDS {
            return None;
        }
        let longest = overlaps().map(|(_, seconds)| seconds).fold(missing, f64::max);
        let others_cpu: f64 =
            overlaps().map(|(sample, seconds)| f64::from(sample.other_cores) * seconds).sum();
        let ages = [self.before.map(|idle| self.start - idle.at), self.after.map(|idle| idle.at - self.end)];
        let idle_age = ages.into_iter().flatten().reduce(f64::min);
        let checks = [
            (Doubt::Short, self.end - self.start < SHORT_LAGS * self.lag),
            (Doubt::Apportioned, self.has_neighbours()),
            (Doubt::NoIdle, idle_age.is_none()),
            (Doubt::StaleIdle, idle_age.is_some_and(|age| age > STALE_IDLE_SECONDS)),
            (Doubt::OtherLoad, others_cpu > OTHER_CORES * covered),
            (Doubt::Gaps, longest > MAX_MISSING_SECONDS / 2.0),
        ];
        Some(checks.into_iter().filter_map(|(doubt, holds)| holds.then_some(doubt)).collect())
    }

    fn has_neighbours(&self) -> bool {
        self.others.iter().any(|other| other.end > self.start - self.tail)
    }

    /// Idle power over time: a line from the level before to the level after.
    ///
    /// With neither, the lowest reading stands in. It serves to undo the lag and is never reported.
    fn baseline(&self) -> impl Fn(f64) -> f64 {
        let lowest = self.samples.iter().map(|sample| sample.watts).fold(f64::INFINITY, f64::min);
        let levels = (self.before, self.after);
        move |time| match levels {
            (Some(a), Some(b)) => {
                a.watts + (b.watts - a.watts) * ((time - a.at) / (b.at - a.at)).clamp(0.0, 1.0)
            }
            (Some(only), None) | (None, Some(only)) => only.watts,
            (None, None) => lowest,
        }
    }

    fn fit(&self, filter: Filter, stretches: &[Stretch]) -> Fit {
        let idle = self.baseline();
        let excess: Vec<_> = self.samples.iter().map(|s| f64::from(s.reading) - idle(s.end)).collect();
        let intervals: Vec<_> = stretches.iter().map(|stretch| stretch.intervals.as_slice()).collect();
        Fit::new(filter, &intervals, &self.samples, &excess)
    }

    /// Integrates this work's part of the readings above idle, to the end of its tail.
    fn own_excess(&self, fit: &Fit, stretches: &[Stretch]) -> f64 {
        /// Energy that the fit leaves unexplained goes to this work, so work that ran alone gets the plain integral.
        const CLAIM_WATTS: f64 = 1e-3;
        let idle = self.baseline();
        let alone = !self.has_neighbours();
        let joules = self.samples.iter().enumerate().map(|(index, sample)| {
            // A sample's mean comes from the readings at both its ends.
            let ends = [index.saturating_sub(1), index];
            let parts = || ends.into_iter().flat_map(|index| fit.parts(index).zip(stretches));
            let own: f64 = parts().map(|(watts, stretch)| watts * stretch.share).sum();
            let all: f64 = parts().map(|(watts, _)| watts).sum();
            let part = if alone { 1.0 } else { (own + CLAIM_WATTS) / (all + CLAIM_WATTS) };
            (sample.watts - idle(sample.end)) * part * sample.overlap(self.start, self.end + self.tail)
        });
        joules.sum()
    }

    /// Energy in the tail that the fit does not explain, summed over short runs so that noise cancels.
    fn unexplained_joules(&self, fit: &Fit) -> f64 {
        let idle = self.baseline();
        let residuals: Vec<_> = (self.samples.iter().enumerate())
            .filter(|(_, sample)| sample.start >= self.end)
            .map(|(index, s)| (f64::from(s.reading) - idle(s.end) - fit.predict(index)) * s.seconds())
            .collect();
        residuals.chunks(25).map(|run| run.iter().sum::<f64>().abs()).sum()
    }

    /// Groups the pieces for fitting: finely near this work's two ends, and elsewhere only by owner,
    /// which bounds the size of the fit.
    fn stretches(&self) -> Vec<Stretch> {
        let grain = GRAIN_LAGS * self.tail / TAIL_LAGS;
        let far = |time: f64| (time - self.start).abs().min((time - self.end).abs()) > self.tail + grain;
        let mut stretches: Vec<Stretch> = Vec::new();
        for ((start, end), share) in self.pieces() {
            let count = ((end - start) / grain).ceil();
            let cut = |index: usize| start + (end - start) * index as f64 / count;
            for (start, end) in (0..count as usize).map(|index| (cut(index), cut(index + 1))) {
                let joins = |stretch: &&mut Stretch| {
                    let first = stretch.intervals[0].0;
                    stretch.share == share && (end - first <= grain || far(first) && far(end))
                };
                match stretches.iter_mut().rfind(joins) {
                    Some(stretch) => stretch.add((start, end)),
                    None => stretches.push(Stretch { intervals: vec![(start, end)], share }),
                }
            }
        }
        stretches
    }

    /// Cuts busy time wherever work starts or ends. Work that overlaps shares a piece equally.
    fn pieces(&self) -> Vec<((f64, f64), f64)> {
        let horizon = self.samples.last().map_or(self.end, |last| last.end.max(self.end));
        let mut edges = Vec::new();
        for (works, own) in [(&self.own, 1), (&self.others, 0)] {
            for work in works.iter().filter(|work| work.start < horizon) {
                edges.extend([(work.start, 1, own), (work.end.min(horizon), -1, -own)]);
            }
        }
        edges.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut running, mut own) = (0, 0);
        let mut pieces = Vec::new();
        for pair in edges.windows(2) {
            let (start, end) = (pair[0].0, pair[1].0);
            (running, own) = (running + pair[0].1, own + pair[0].2);
            if running > 0 && end > start {
                pieces.push(((start, end), f64::from(own) / f64::from(running)));
            }
        }
        pieces
    }
}

#[cfg(test)]
mod tests;
