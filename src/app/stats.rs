//! Running totals since the daemon started. They are bounded, and hold no text of any request.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use serde::Serialize;

use crate::base::sync::lock;
use crate::router::{Prefix, Record};

const RECENT: usize = 60;
/// Clients choose tools' names, and each name is a series in Prometheus. Later names go uncounted.
const MAX_TOOLS: usize = 1000;

#[derive(Clone, Default, Serialize)]
pub struct Totals {
    /// Answers, by the strategy that gave them.
    pub requests: BTreeMap<String, u64>,
    /// Refusals and failures, by their code.
    pub errors: BTreeMap<&'static str, u64>,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub completion_tokens: u64,
    pub full_prompt_tokens: u64,
    pub joules: Option<f64>,
    /// Entries that the log could not take.
    pub unlogged: u64,
    pub compared: Compared,
    pub tools: BTreeMap<String, Uses>,
    pub recent: VecDeque<Recent>,
}

/// Sums over the requests that were also answered with the full list.
#[derive(Clone, Default, Serialize)]
pub struct Compared {
    pub requests: u64,
    pub same_calls: u64,
    pub shortlist: Cost,
    pub full: Cost,
}

#[derive(Clone, Default, Serialize)]
pub struct Cost {
    /// Without time in the queue.
    pub latency_ms: f64,
    /// The requests whose tools were not cached.
    pub cold: u64,
    /// Over the requests that have a figure on both sides.
    pub joules: Option<f64>,
}

#[derive(Clone, Default, Serialize)]
pub struct Uses {
    pub offered: u64,
    pub called: u64,
}

#[derive(Clone, Serialize)]
pub struct Recent {
    id: String,
    latency_ms: f64,
    prompt_tokens: usize,
    joules: Option<f64>,
}

pub struct Stats {
    totals: Mutex<Totals>,
    pub latency_seconds: Histogram,
    pub queue_seconds: Histogram,
}

impl Default for Stats {
    fn default() -> Self {
        let histogram = || Histogram::new(exponential_buckets(0.025, 2.0, 13));
        Self { totals: Mutex::default(), latency_seconds: histogram(), queue_seconds: histogram() }
    }
}

impl Stats {
    pub fn totals(&self) -> Totals {
        lock(&self.totals).clone()
    }

    pub fn count_answer(&self, record: &Record, called: &[String]) {
        self.latency_seconds.observe(record.latency_ms.total / 1e3);
        self.queue_seconds.observe(record.latency_ms.queue / 1e3);
        let totals = &mut *lock(&self.totals);
        *totals.requests.entry(record.strategy.clone()).or_default() += 1;
        totals.prompt_tokens += record.prompt_tokens as u64;
        totals.cached_tokens += record.cached_tokens as u64;
        totals.completion_tokens += record.completion_tokens as u64;
        totals.full_prompt_tokens += record.full_prompt_tokens as u64;
        record.menu.iter().for_each(|name| totals.count_tool(name, |uses| uses.offered += 1));
        called.iter().for_each(|name| totals.count_tool(name, |uses| uses.called += 1));
        if totals.recent.len() == RECENT {
            totals.recent.pop_front();
        }
        let (id, latency_ms, prompt_tokens) =
            (record.id.clone(), record.latency_ms.total, record.prompt_tokens);
        totals.recent.push_back(Recent { id, latency_ms, prompt_tokens, joules: None });
    }

    /// Adds the settled energy of an answer that was counted before.
    pub fn count_energy(&self, record: &Record) {
        let Some(energy) = &record.energy else { return };
        let totals = &mut *lock(&self.totals);
        *totals.joules.get_or_insert(0.0) += energy.joules;
        if let Some(recent) = totals.recent.iter_mut().find(|recent| recent.id == record.id) {
            recent.joules = Some(energy.joules);
        }
    }

    pub fn count_comparison(&self, short: &Record, full: &Record, same_calls: bool) {
        let compared = &mut lock(&self.totals).compared;
        compared.requests += 1;
        compared.same_calls += u64::from(same_calls);
        let both_measured = short.energy.is_some() && full.energy.is_some();
        for (cost, record) in [(&mut compared.shortlist, short), (&mut compared.full, full)] {
            cost.latency_ms += record.latency_ms.total - record.latency_ms.queue;
            cost.cold += u64::from(record.prefix == Prefix::Cold);
            if let Some(energy) = record.energy.as_ref().filter(|_| both_measured) {
                *cost.joules.get_or_insert(0.0) += energy.joules;
            }
        }
    }

    pub fn count_error(&self, code: &'static str) {
        *lock(&self.totals).errors.entry(code).or_default() += 1;
    }

    pub fn count_unlogged(&self) {
        lock(&self.totals).unlogged += 1;
    }
}

impl Totals {
    fn count_tool(&mut self, name: &str, count: fn(&mut Uses)) {
        if self.tools.len() < MAX_TOOLS || self.tools.contains_key(name) {
            count(self.tools.entry(name.into()).or_default());
        }
    }
}
