//! Estimates with 95% intervals, and a paired test. No sample gives no estimate.

use serde::{Serialize, Serializer};
use serde_json::json;

const Z_95: f64 = 1.959_963_984_540_054;
const RESAMPLES: usize = 400;
/// The p-value under which a difference counts as significant.
pub const SIGNIFICANCE: f64 = 0.05;
/// Figures that differ by less than this are equal.
pub const ROUNDING: f64 = 1e-9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub value: f64,
    /// The bounds of a 95% interval, where one is given.
    pub low: Option<f64>,
    pub high: Option<f64>,
    /// The size of the sample.
    pub n: usize,
}

/// Readers of `summary.json` get both ends of an interval, or neither.
impl Serialize for Estimate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (low, high) = self.low.zip(self.high).unzip();
        json!({"value": self.value, "low": low, "high": high, "n": self.n}).serialize(serializer)
    }
}

impl Estimate {
    pub fn point(value: f64, n: usize) -> Self {
        Self { value, low: None, high: None, n }
    }

    /// Applies a rising function to the value and its bounds.
    pub fn map(self, f: impl Fn(f64) -> f64) -> Self {
        Self { value: f(self.value), low: self.low.map(&f), high: self.high.map(&f), n: self.n }
    }
}

/// The mean of scores from 0 to 1, with Wilson's interval (1927). Scores between the ends vary less than
/// those at them, so for such scores the interval is on the safe side.
pub fn rate(scores: &[f64]) -> Option<Estimate> {
    let (p, n, z2) = (mean(scores)?, scores.len() as f64, Z_95 * Z_95);
    let half = Z_95 * (p * (1.0 - p) / n + z2 / (4.0 * n * n)).max(0.0).sqrt();
    let bound = |half: f64| (p + z2 / (2.0 * n) + half) / (1.0 + z2 / n);
    let (low, high) = (bound(-half).clamp(0.0, p), bound(half).clamp(p, 1.0));
    Some(Estimate { value: p, low: Some(low), high: Some(high), n: scores.len() })
}

pub fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// Interpolates between neighbours, as R and NumPy do by default.
pub fn quantile(values: &[f64], share: f64) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    let at = share * sorted.len().checked_sub(1)? as f64;
    let (below, above) = (sorted[at.floor() as usize], sorted[at.ceil() as usize]);
    Some(below + (above - below) * at.fract())
}

/// A quantile with Woodruff's interval (1952), which counts each group once. An end that lies beyond the
/// sample is absent, as the upper end of a 95th percentile is with fewer than 73 groups.
pub fn bounded_quantile(groups: &[Vec<f64>], share: f64) -> Option<Estimate> {
    let (values, n) = (groups.concat(), groups.len());
    let half = Z_95 * (share * (1.0 - share) / n as f64).sqrt();
    let end = |share: f64| {
        Some(share).filter(|share| (0.0..=1.0).contains(share)).and_then(|share| quantile(&values, share))
    };
    Some(Estimate { value: quantile(&values, share)?, low: end(share - half), high: end(share + half), n })
}

/// A statistic with a percentile bootstrap interval. Whole groups are resampled, since repeats of one
/// case are not independent.
pub fn bootstrap(groups: &[Vec<f64>], statistic: impl Fn(&[f64]) -> Option<f64>) -> Option<Estimate> {
    let value = statistic(&groups.concat())?;
    if groups.len() < 2 {
        return Some(Estimate::point(value, groups.len()));
    }
    let mut random = fastrand::Rng::with_seed(0);
    let resample = |_| {
        let drawn = groups.iter().flat_map(|_| &groups[random.usize(..groups.len())]);
        statistic(&drawn.copied().collect::<Vec<_>>())
    };
    let values: Vec<f64> = (0..RESAMPLES).filter_map(resample).collect();
    Some(Estimate { value, low: quantile(&values, 0.025), high: quantile(&values, 0.975), n: groups.len() })
}

/// The one-sided p-value of the exact sign test that paired differences lean above zero. For right and
/// wrong answers this is McNemar's exact test.
pub fn sign_test(differences: impl IntoIterator<Item = f64>) -> f64 {
    let signs: Vec<bool> = differences.into_iter().filter(|d| d.abs() > ROUNDING).map(|d| d > 0.0).collect();
    let (n, losses) = (signs.len(), signs.iter().filter(|&&win| !win).count());
    // In logarithms, because 2 to the -n underflows beyond a thousand pairs.
    let mut log_term = -(n as f64) * std::f64::consts::LN_2;
    let mut p = log_term.exp();
    for k in 1..=losses {
        log_term += ((n - k + 1) as f64 / k as f64).ln();
        p += log_term.exp();
    }
    p.min(1.0)
}

/// The same test for a lean either way.
pub fn two_sided_sign_test(differences: &[f64]) -> f64 {
    let lean = |sign: f64| sign_test(differences.iter().map(|difference| sign * difference));
    (2.0 * lean(1.0).min(lean(-1.0))).min(1.0)
}

/// The chance of drawing one given set of `k` among `n` tools.
pub fn chance(n: usize, k: usize) -> f64 {
    (0..k).map(|drawn| (k - drawn) as f64 / (n - drawn) as f64).product()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sign_test_gives_binomial_tails() {
        let p = |wins, losses| sign_test([vec![1.0; wins], vec![-1.0; losses], vec![0.0; 7]].concat());
        for (wins, losses, tail) in
            [(0, 0, 1.0), (5, 0, 1.0 / 32.0), (8, 2, 56.0 / 1024.0), (1501, 1500, 0.5)]
        {
            assert!((p(wins, losses) - tail).abs() < 1e-9, "{wins} to {losses}");
        }
    }

    #[test]
    fn the_interval_of_a_95th_percentile_covers_it_and_needs_73_cases_for_its_upper_end() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut estimate =
            |cases| bounded_quantile(&Vec::from_iter((0..cases).map(|_| vec![random.f64()])), 0.95).unwrap();
        assert_eq!([72, 73].map(|cases| estimate(cases).high.is_some()), [false, true]);
        let intervals = (0..200).map(|_| estimate(130)).map(|one| one.low.unwrap()..one.high.unwrap());
        let covered = intervals.filter(|interval| interval.contains(&0.95)).count();
        assert!((178..198).contains(&covered), "{covered} of 200");
    }

    #[test]
    fn chance_is_one_in_the_number_of_sets() {
        assert_eq!([chance(5, 1), chance(5, 2), chance(3, 3)], [0.2, 0.1, 1.0]);
    }

    #[test]
    fn bootstrap_intervals_cover_the_true_mean_about_95_times_in_100() {
        let mut random = fastrand::Rng::with_seed(1);
        let covers = |_: &usize| {
            let groups: Vec<_> = (0..30).map(|_| vec![random.f64(); 3]).collect();
            let estimate = bootstrap(&groups, mean).unwrap();
            (estimate.low.unwrap()..estimate.high.unwrap()).contains(&0.5)
        };
        let covered = (0..200).filter(covers).count();
        assert!((178..198).contains(&covered), "{covered} of 200");
    }
}
