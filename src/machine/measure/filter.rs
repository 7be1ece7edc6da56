//! How a sensor smears power over time, and a fit that undoes it.
//!
//! The INA3221's data sheet describes a recursive average, while reports from boards suggest block
//! averages. So the shape is not assumed: each candidate is fitted, and the readings choose.

use super::trace::Sample;

/// Pulls each stretch's power towards the common mean, just enough to decide what readings cannot.
const PULL_SECONDS: f64 = 1e-4;
/// These two weights break near-ties between filters. A wrong choice misplaces energy among
/// neighbours, but cannot change their sum.
const SWING_COST: f64 = 1e-4;
const LAG_COST: f64 = 3.0;
const MAX_SWEEPS: usize = 300;
/// Changes closer than this are one update, seen through several files.
const MIN_BLOCK_SECONDS: f64 = 0.06;

/// The shape of a sensor's averaging, with its times in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    /// An exponential average with this time constant.
    Recursive(f64),
    /// The mean of the last so many seconds.
    Sliding(f64),
    /// The mean of the last whole period, held until the next ends. One period ends at `edge`.
    Block { period: f64, edge: f64 },
}

impl Filter {
    /// What the sensor shows at `time` of one watt drawn from `start` to `end`.
    pub fn response(self, (start, end): (f64, f64), time: f64) -> f64 {
        let mean = |until: f64, length: f64| (end.min(until) - start.max(until - length)).max(0.0) / length;
        match self {
            Self::Recursive(lag) => {
                let left_of = |step: f64| (-(time - step).max(0.0) / lag).exp();
                left_of(end) - left_of(start)
            }
            Self::Sliding(length) => mean(time, length),
            Self::Block { period, edge } => mean(edge + ((time - edge) / period).floor() * period, period),
        }
    }

    /// How long after the end of some work its response is negligible.
    fn memory(self) -> f64 {
        match self {
            Self::Recursive(lag) => 10.0 * lag,
            Self::Sliding(length) => length,
            Self::Block { period, .. } => 2.0 * period,
        }
    }

    /// The filters worth trying for a sensor said to average over `lag`, which may be inexact.
    pub fn candidates(lag: f64, samples: &[Sample]) -> Vec<Self> {
        let lags = (-8..=3).map(|step| lag * 1.2f64.powi(step)).chain([lag / 10.0, lag / 100.0]);
        let mut filters: Vec<_> = lags.flat_map(|lag| [Self::Recursive(lag), Self::Sliding(lag)]).collect();
        let jumps = jumps(samples);
        let shortest = jumps.windows(2).map(|pair| pair[1] - pair[0]).reduce(f64::min);
        let measured = [Some(lag), shortest].into_iter().flatten().filter_map(|guess| period(&jumps, guess));
        filters.extend(measured.chain([lag]).filter_map(|period| blocks(&jumps, period)));
        filters
    }
}

/// When the reading changed by more than noise.
fn jumps(samples: &[Sample]) -> Vec<f64> {
    let steps = || samples.windows(2).map(|pair| (&pair[1], (pair[1].reading - pair[0].reading).abs()));
    let largest = steps().map(|(_, step)| step).fold(0.0, f32::max);
    let mut jumps: Vec<f64> = steps()
        .filter(|(sample, step)| *step > largest / 10.0 && sample.seconds() < 2.0 * MIN_BLOCK_SECONDS)
        .map(|(sample, _)| sample.start.midpoint(sample.end))
        .collect();
    jumps.dedup_by(|later, earlier| *later - *earlier < MIN_BLOCK_SECONDS);
    jumps
}

/// Refines a rough period, from how many of them lie between the first jump and the last.
fn period(jumps: &[f64], guess: f64) -> Option<f64> {
    let periods: f64 = jumps.windows(2).map(|pair| ((pair[1] - pair[0]) / guess).round()).sum();
    (periods > 0.0).then(|| (jumps[jumps.len() - 1] - jumps[0]) / periods)
}

/// The block filter of this period whose edges best line up with `jumps`.
fn blocks(jumps: &[f64], period: f64) -> Option<Filter> {
    let first = jumps.first()?;
    let offset = |jump: &f64| jump - first - ((jump - first) / period).round() * period;
    Some(Filter::Block { period, edge: first + jumps.iter().map(offset).sum::<f64>() / jumps.len() as f64 })
}

/// The power of each stretch of work that best explains the readings through one filter.
pub struct Fit {
    pub filter: Filter,
    /// Above idle, for each stretch. Never negative.
    pub watts: Vec<f64>,
    /// For each stretch, what one watt of it adds to each sample.
    pub responses: Vec<Vec<f64>>,
    /// The squared error, integrated over time.
    error: f64,
}

impl Fit {
    /// Fits by least squares. A stretch is a set of intervals taken to draw the same power, and
    /// `excess` is each sample's reading above idle.
    pub fn new(filter: Filter, stretches: &[&[(f64, f64)]], samples: &[Sample], excess: &[f64]) -> Self {
        let responses: Vec<_> = stretches.iter().map(|stretch| respond(filter, stretch, samples)).collect();
        let dot = |a: &[f64], b: &[f64]| -> f64 {
            a.iter().zip(b).zip(samples).map(|((a, b), sample)| a * b * sample.seconds()).sum()
        };
        let gram: Vec<Vec<f64>> =
            responses.iter().map(|a| responses.iter().map(|b| dot(a, b)).collect()).collect();
        let watts = solve(&gram, &responses.iter().map(|response| dot(response, excess)).collect::<Vec<_>>());
        let mut fit = Self { filter, watts, responses, error: 0.0 };
        let residuals: Vec<_> =
            excess.iter().enumerate().map(|(i, excess)| excess - fit.predict(i)).collect();
        fit.error = dot(&residuals, &residuals);
        fit
    }

    /// Ranks fits, lowest first. A wrong filter can match the readings too, but only with a power
    /// that swings, so steady power and the sensor's nominal `lag` are preferred.
    pub fn cost(&self, lag: f64) -> f64 {
        let swings: f64 = self.watts.windows(2).map(|pair| (pair[1] - pair[0]).powi(2)).sum();
        let (Filter::Recursive(length) | Filter::Sliding(length) | Filter::Block { period: length, .. }) =
            self.filter;
        (self.error + SWING_COST * lag * swings) * (1.0 + LAG_COST * (length / lag).ln().abs())
    }

    /// What each stretch adds to one sample.
    pub fn parts(&self, sample: usize) -> impl Iterator<Item = f64> {
        self.watts.iter().zip(&self.responses).map(move |(watts, response)| watts * response[sample])
    }

    /// What all the work adds to one sample.
    pub fn predict(&self, sample: usize) -> f64 {
        self.parts(sample).sum()
    }
}

fn respond(filter: Filter, intervals: &[(f64, f64)], samples: &[Sample]) -> Vec<f64> {
    let mut response = vec![0.0; samples.len()];
    for &(start, end) in intervals {
        let first = samples.partition_point(|sample| sample.end <= start);
        let last = samples.partition_point(|sample| sample.end <= end + filter.memory());
        for index in first..last {
            response[index] += filter.response((start, end), samples[index].end);
        }
    }
    response
}

/// Non-negative ridge regression by coordinate descent, from the normal equations.
fn solve(gram: &[Vec<f64>], target: &[f64]) -> Vec<f64> {
    let common = (target.iter().sum::<f64>() / (gram.iter().flatten().sum::<f64>() + PULL_SECONDS)).max(0.0);
    let mut watts = vec![common; target.len()];
    for _ in 0..MAX_SWEEPS {
        let mut moved = 0.0;
        for (i, row) in gram.iter().enumerate() {
            let explained: f64 = row.iter().zip(&watts).map(|(gram, watts)| gram * watts).sum();
            let slope = target[i] - explained + PULL_SECONDS * (common - watts[i]);
            let next = (watts[i] + slope / (row[i] + PULL_SECONDS)).max(0.0);
            moved += (next - watts[i]).abs();
            watts[i] = next;
        }
        if moved <= common * 1e-4 {
            break;
        }
    }
    watts
}
