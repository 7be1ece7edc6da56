//! The steps of a request whose calls were run. They hold no arguments and no results.

use serde::{Deserialize, Serialize};

use super::{Latency, Prefix, Record};

/// One reply of the model, and the calls of it that were dealt with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    pub strategy: String,
    pub menu: Vec<String>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// The model's part.
    pub latency_ms: Latency,
    pub calls: Vec<StepCall>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepCall {
    pub name: String,
    pub server: Option<String>,
    pub outcome: Outcome,
    /// Before it was cut to size.
    pub result_bytes: usize,
    pub latency_ms: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Ok,
    /// The tool or its server answered with an error.
    Error,
    /// It was sent, and no answer came.
    Unknown,
    /// Its server was down, or the time was up.
    NotSent,
    /// The user did not allow it.
    Refused,
    /// It was made before, and not again.
    Repeated,
}

impl Outcome {
    pub fn may_have_run(self) -> bool {
        matches!(self, Self::Ok | Self::Error | Self::Unknown)
    }
}

impl Step {
    fn of(record: &Record) -> Self {
        Self {
            strategy: record.strategy.clone(),
            menu: record.menu.clone(),
            prompt_tokens: record.prompt_tokens,
            cached_tokens: record.cached_tokens,
            completion_tokens: record.completion_tokens,
            latency_ms: record.latency_ms,
            calls: Vec::new(),
        }
    }
}

impl Record {
    /// Adds the record of one step. The first gives the id and strategy, and the last the finish.
    pub fn add_step(&mut self, cost: Self) {
        let step = Step::of(&cost);
        if self.steps.is_empty() {
            *self = Self { steps: vec![step], ..cost };
            return;
        }
        self.steps.push(step);
        self.finish = cost.finish;
        extend_distinct(&mut self.menu, cost.menu);
        extend_distinct(&mut self.considered, cost.considered);
        extend_distinct(&mut self.warnings, cost.warnings);
        self.menu_tokens = self.menu_tokens.max(cost.menu_tokens);
        self.full_prompt_tokens += cost.full_prompt_tokens;
        self.prompt_tokens += cost.prompt_tokens;
        self.cached_tokens += cost.cached_tokens;
        self.completion_tokens += cost.completion_tokens;
        self.evaluated_tokens += cost.evaluated_tokens;
        self.passes += cost.passes;
        if cost.prefix == Prefix::Cold {
            self.prefix = Prefix::Cold;
        }
        self.latency_ms.queue += cost.latency_ms.queue;
        self.latency_ms.retrieval += cost.latency_ms.retrieval;
        self.latency_ms.prefill += cost.latency_ms.prefill;
        self.latency_ms.decode += cost.latency_ms.decode;
    }
}

fn extend_distinct(list: &mut Vec<String>, more: Vec<String>) {
    for item in more {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}
