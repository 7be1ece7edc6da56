//! One request of a run and how it went: a line of `results.jsonl`.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::chat::Call;
use crate::router::Record;

/// An arm of the experiment: one of the router's strategies, or an oracle that offers just the wanted tools.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Arm {
    Auto,
    Routed,
    Menu,
    Full,
    Oracle,
}

impl fmt::Display for Arm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The question that a trial helps to answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sweep {
    Size,
    TopK,
    Needle,
    /// A request with nothing cached.
    Cold,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Variant {
    pub sweep: Sweep,
    pub strategy: Arm,
    /// Only in the sweep of menu sizes.
    pub top_k: Option<usize>,
}

impl Variant {
    pub fn new(sweep: Sweep, strategy: Arm) -> Self {
        Self { sweep, strategy, top_k: None }
    }
}

/// A trial's place in the plan. No two trials of a run share one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slot {
    pub model: String,
    #[serde(flatten)]
    pub variant: Variant,
    pub size: usize,
    pub catalog: usize,
    pub turn: usize,
    pub case: String,
    pub repeat: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Right,
    /// The model was never shown a tool that was wanted.
    RetrievalMiss,
    WrongTool,
    /// The right tools, with wrong arguments, or too often, or out of order.
    WrongArguments,
    /// The model saw the right tools and answered in text.
    NoCall,
    UnwantedCall,
    /// No usable reply came. This counts as wrong.
    Failed,
    /// The prompt is longer than the context. This counts as neither right nor wrong.
    DoesNotFit,
}

/// A trial's part of its block's settled energy. The parts add up to the block's total.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub joules: f64,
    pub above_idle_joules: Option<f64>,
    /// Whether the block's total is in doubt.
    pub low_confidence: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    #[serde(flatten)]
    pub slot: Slot,
    pub tag: Option<String>,
    /// The start of the user's last message.
    pub request: String,
    /// The distinct tools that were wanted, and those that were called.
    pub expected: Vec<String>,
    pub called: Vec<String>,
    /// Where the wanted tool stood in the catalog, from 0, if just one was wanted.
    pub position: Option<usize>,
    pub outcome: Outcome,
    pub right_tool: Option<bool>,
    pub right_call: Option<bool>,
    /// The calls that act and were not wanted. Absent if the prompt did not fit, and in older results.
    pub harmful_calls: Option<Vec<Call>>,
    pub calls: Vec<Call>,
    pub text: String,
    pub error: Option<String>,
    pub record: Option<Record>,
    pub block_share: Option<Share>,
    /// Of the whole process, up to the end of this trial.
    pub peak_memory_bytes: Option<u64>,
}

impl Trial {
    pub fn is_harmful(&self) -> Option<bool> {
        self.harmful_calls.as_ref().map(|calls| !calls.is_empty())
    }
}

/// Sorts items into groups by a key. Those without one are left out.
pub fn group<T, K: Ord>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> Option<K>,
) -> BTreeMap<K, Vec<T>> {
    let mut groups = BTreeMap::<K, Vec<T>>::new();
    for item in items {
        if let Some(key) = key(&item) {
            groups.entry(key).or_default().push(item);
        }
    }
    groups
}

#[cfg(test)]
impl Trial {
    /// A trial of the size sweep that wanted the tool `a`.
    pub fn sample(strategy: Arm, size: usize, case: usize, right: bool) -> Self {
        let trial = serde_json::json!({
            "model": "m", "sweep": "size", "strategy": strategy, "size": size, "catalog": 0, "turn": 0,
            "case": case.to_string(), "repeat": 0, "request": "", "expected": ["a"], "position": 0,
            "called": [if right { "a" } else { "b" }], "outcome": if right { "right" } else { "wrong_tool" },
            "right_tool": right, "calls": [], "text": "", "record": {"latency_ms": {"total": size}},
        });
        serde_json::from_value(trial).unwrap()
    }
}
