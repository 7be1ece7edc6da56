//! The record of one request. Replies, the log and benchmarks all carry this one shape.

use serde::{Deserialize, Serialize};

use super::hashes::Hashes;
use crate::chat::Call;
use crate::machine::measure::Energy;

/// How one request was answered and what it cost. Token counts cover every pass that it made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub id: String,
    /// The strategy that ran: never `auto`.
    pub strategy: String,
    /// The model that answered.
    pub model: String,
    /// Present if that is the larger model of a cascade.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handover: Option<Handover>,
    pub device: String,
    pub hashes: Hashes,
    pub finish: Finish,
    /// The chance that the right tool was called. Absent where that is not calibrated.
    pub confidence: Option<f32>,
    pub catalog_tools: usize,
    /// The tools that the model was shown.
    pub menu: Vec<String>,
    /// Other tools that the model appraised, one at a time, before it answered.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub considered: Vec<String>,
    /// `--rewrite` searched again, by the model's description of the tool that it needed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub rewritten: bool,
    pub menu_tokens: usize,
    /// What the prompt would have held with every tool in it.
    pub full_prompt_tokens: usize,
    /// Includes the cached ones.
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Tokens that really went through the model.
    pub evaluated_tokens: usize,
    /// Forward passes of the model.
    pub passes: usize,
    pub prefix: Prefix,
    /// The syntax in which the model wrote its calls.
    pub call_format: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Calls that were proposed and are not made.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<Withheld>,
    /// Calls that are made if the user's next words are a yes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pending: Vec<Call>,
    pub latency_ms: Latency,
    /// CPU time of the whole process, over all its threads.
    pub cpu_ms: f64,
    /// Absent without a working sensor.
    pub energy: Option<Energy>,
    /// Present if another server ran the model. The token counts are then its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream: Option<Remote>,
    /// Present if calls could be run. The figures above are then sums over these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Withheld {
    #[serde(flatten)]
    pub call: Call,
    pub reason: Reason,
    /// The reason as a sentence.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// Its confidence is below its threshold.
    Unsure,
    MissingValue,
    UnlistedValue,
    OutOfRange,
    /// A tool's result asked for it, and the user did not.
    Denied,
    /// Another step of the same request cannot be made.
    OtherStep,
    /// The request has a step that no tool suited.
    Incomplete,
}

/// Why the first model of a cascade left a request to the larger one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handover {
    pub from: String,
    pub reason: HandoverReason,
    /// How sure it was of its own calls, or of making none.
    pub confidence: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HandoverReason {
    Unsure,
    /// The first model settled the calls, and only the words are the larger one's.
    Text,
}

/// The server that ran the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Remote {
    pub server: String,
    pub energy_covers: String,
}

impl Remote {
    pub fn at(server: String) -> Self {
        Self { server, energy_covers: "this device only".into() }
    }
}

/// Why the model stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    ToolCalls,
    #[default]
    Stop,
    Length,
}

/// Whether the tools in the prompt were already cached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prefix {
    #[default]
    Cold,
    Warm,
}

/// Wall-clock milliseconds, in all and by stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Latency {
    pub total: f64,
    pub queue: f64,
    pub retrieval: f64,
    pub prefill: f64,
    pub decode: f64,
}

/// One reply of the model, and the calls of it that were dealt with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    pub model: String,
    pub strategy: String,
    pub menu: Vec<String>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// The model's part.
    pub latency_ms: Latency,
    /// `--recover` made this step, after a lookup had failed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub guess: bool,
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn unmeasured_figures_are_null_and_empty_warnings_are_left_out() {
        let record = Record { finish: Finish::ToolCalls, ..Record::default() };
        let wire = serde_json::to_value(&record).unwrap();
        assert_eq!((&wire["finish"], &wire["prefix"]), (&json!("tool_calls"), &json!("cold")));
        assert_eq!((wire.get("energy"), wire.get("confidence")), (Some(&Value::Null), Some(&Value::Null)));
        assert_eq!(wire.get("warnings"), None);
        assert_eq!(serde_json::from_value::<Record>(wire).unwrap(), record);
    }
}
