//! Retrieval alone: how high each method ranks the wanted tools in the whole catalog.

mod metrics;

use std::collections::HashSet;
use std::time::Instant;

use anyhow::Result;
use fastrand::Rng;

pub use self::metrics::{Measure, Method, Ranked, Retrieval, by_method, summarise};
use super::plan::shuffled;
use super::progress::{Progress, check_interrupt};
use super::store::{Settings, Store};
use super::suite::Suite;
use crate::machine::measure::millis;
use crate::retrieval::RankOptions;
use crate::router::{Toolbox, rank};

const DEPTH: usize = 10;
const WEIGHTS: [f32; 4] = [0.25, 0.5, 0.75, 0.9];
/// A run with a model ranks at least this many cases, since they are cheap beside its own.
const CASES_BESIDE_A_MODEL: usize = 200;

/// The case and method of each ranking in a run. Cases that want no call have nothing to find.
pub fn plan(suite: &Suite, settings: &Settings) -> Vec<(usize, Method)> {
    let mut weights: Vec<_> = WEIGHTS.into_iter().chain(settings.dense_weight).collect();
    weights.sort_by(f32::total_cmp);
    weights.dedup();
    let methods = [Method::Random, Method::Bm25, Method::Dense, Method::RankFusion].into_iter();
    let methods = methods.chain(weights.into_iter().map(Method::Weighted));
    let limit = settings.design.limit.max(if settings.models.is_empty() { 0 } else { CASES_BESIDE_A_MODEL });
    let cases = shuffled(suite.cases.len(), &mut Rng::with_seed(settings.design.seed)).into_iter();
    let cases = cases.filter(|&case| !suite.cases[case].expect.is_empty()).take(limit);
    cases.flat_map(|case| methods.clone().map(move |method| (case, method))).collect()
}

/// Makes the rankings that the store lacks.
pub fn run(suite: &Suite, toolbox: &Toolbox, store: &mut Store) -> Result<()> {
    let done: HashSet<_> =
        store.results.rankings.iter().map(|one| (one.case.clone(), one.method.to_string())).collect();
    let mut pending = plan(suite, &store.results.header.settings);
    pending.retain(|&(case, method)| !done.contains(&(suite.cases[case].id.clone(), method.to_string())));
    let mut progress = Progress::new("retrieval", pending.len() as f64);
    let label = |tool: usize| suite.catalog.label(tool).to_owned();
    for (number, method) in pending {
        check_interrupt()?;
        let (case, started) = (&suite.cases[number], Instant::now());
        let tools = match method.fusion() {
            Some(fusion) => {
                let ranking = rank(toolbox, &case.conversation, RankOptions { k: DEPTH, fusion })?;
                ranking.whole.candidates.iter().map(|candidate| candidate.tool).collect()
            }
            None => {
                let seed = store.results.header.settings.design.seed.wrapping_add(number as u64 + 1);
                shuffled(suite.catalog.len(), &mut Rng::with_seed(seed))
            }
        };
        store.add_ranking(Ranked {
            method,
            latency_ms: millis(started.elapsed()),
            case: case.id.clone(),
            tag: case.tag.clone(),
            expected: case.tools().into_iter().map(label).collect(),
            ranking: tools.into_iter().take(DEPTH).map(label).collect(),
        })?;
        progress.advance(1.0);
    }
    Ok(())
}
