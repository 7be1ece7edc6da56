//! The methods that are compared, the ranking that each made, and the metrics of those rankings.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::bench::stats::{self, Estimate};
use crate::bench::trial::group;
use crate::retrieval::Fusion;

const CUTOFFS: [usize; 4] = [1, 3, 5, 10];

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(tag = "method", content = "dense_weight", rename_all = "snake_case")]
pub enum Method {
    Random,
    Bm25,
    Dense,
    RankFusion,
    Weighted(f32),
}

impl Method {
    pub(super) fn fusion(self) -> Option<Fusion> {
        match self {
            Self::Random => None,
            Self::Bm25 => Some(Fusion::Lexical),
            Self::Dense => Some(Fusion::Dense),
            Self::RankFusion => Some(Fusion::Rank),
            Self::Weighted(weight) => Some(Fusion::Weighted(weight)),
        }
    }

    /// The value of `--dense-weight` that selects this method.
    pub fn dense_weight(self) -> Option<f32> {
        match self {
            Self::Random | Self::RankFusion => None,
            Self::Bm25 => Some(0.0),
            Self::Dense => Some(1.0),
            Self::Weighted(weight) => Some(weight),
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Random => f.write_str("random"),
            Self::Bm25 => f.write_str("BM25"),
            Self::Dense => f.write_str("dense"),
            Self::RankFusion => f.write_str("rank fusion"),
            Self::Weighted(weight) => write!(f, "weighted {weight}"),
        }
    }
}

/// A line of `retrieval.jsonl`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ranked {
    #[serde(flatten)]
    pub method: Method,
    pub case: String,
    pub tag: Option<String>,
    pub expected: Vec<String>,
    /// The first ten, best first.
    pub ranking: Vec<String>,
    pub latency_ms: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Hit,
    Recall,
    AllFound,
    SetF1,
    Ndcg,
    Mrr,
}

impl Ranked {
    /// The measure over the first `k` places.
    pub fn score(&self, measure: Measure, k: usize) -> f64 {
        let retrieved = k.min(self.ranking.len());
        let places: Vec<_> =
            (0..retrieved).filter(|&place| self.expected.contains(&self.ranking[place])).collect();
        let (found, wanted) = (places.len(), self.expected.len());
        let gain = |place: usize| 1.0 / (place as f64 + 2.0).log2();
        match measure {
            Measure::Hit => f64::from(found > 0),
            Measure::Recall => found as f64 / wanted as f64,
            Measure::AllFound => f64::from(found == wanted),
            Measure::SetF1 => 2.0 * found as f64 / (retrieved + wanted) as f64,
            Measure::Ndcg => {
                places.into_iter().map(gain).fold(0.0, |sum, gain| sum + gain)
                    / (0..wanted.min(k)).map(gain).sum::<f64>()
            }
            Measure::Mrr => places.first().map_or(0.0, |&place| 1.0 / (place + 1) as f64),
        }
    }
}

/// The figures of one method at one cutoff, over all cases or those of one tag.
#[derive(Debug, Serialize)]
pub struct Retrieval {
    #[serde(flatten)]
    pub method: Method,
    pub tag: Option<String>,
    pub k: usize,
    pub metrics: BTreeMap<Measure, Estimate>,
    pub latency_p50_ms: Option<f64>,
}

pub fn summarise(rankings: &[Ranked]) -> Vec<Retrieval> {
    use Measure::{AllFound, Hit, Mrr, Ndcg, Recall, SetF1};
    let mut rows = Vec::new();
    for (method, ranked) in by_method(rankings) {
        let tagged = group(ranked.iter().copied(), |ranked| ranked.tag.clone().map(Some));
        for (tag, ranked) in [(None, ranked)].into_iter().chain(tagged) {
            let values =
                |value: &dyn Fn(&Ranked) -> f64| ranked.iter().map(|one| value(one)).collect::<Vec<_>>();
            let latency_p50_ms = stats::quantile(&values(&|one| one.latency_ms), 0.5);
            for k in CUTOFFS {
                let estimate = |measure| Some((measure, stats::rate(&values(&|one| one.score(measure, k)))?));
                let metrics =
                    [Hit, Recall, AllFound, SetF1, Ndcg, Mrr].into_iter().filter_map(estimate).collect();
                rows.push(Retrieval { method, tag: tag.clone(), k, metrics, latency_p50_ms });
            }
        }
    }
    rows
}

/// In the order in which the methods ran.
pub fn by_method(rankings: &[Ranked]) -> Vec<(Method, Vec<&Ranked>)> {
    let first = |ranked: &&Ranked| rankings.iter().position(|other| other.method == ranked.method);
    group(rankings, first).into_values().map(|ranked| (ranked[0].method, ranked)).collect()
}
