//! What a front end gets for a request.

use serde::Serialize;
use serde_json::Value;

use super::error::Error;
use crate::catalog::Catalog;
use crate::chat::Call;
use crate::router::{Answer, Outcome};

pub struct Reply {
    pub answer: Answer,
    /// For each call, the name that tells its tool from all others, and is understood in history.
    pub labels: Vec<String>,
    /// With `--execute`, the calls that led to the answer.
    pub executed: Option<Vec<Executed>>,
    /// The full list's answer, if a comparison was asked for.
    pub baseline: Option<Result<Answer, Error>>,
}

/// A call that was dealt with here, and what the model read of it.
#[derive(Clone, Serialize)]
pub struct Executed {
    #[serde(flatten)]
    pub call: Call,
    pub outcome: Outcome,
    pub result: String,
}

impl Reply {
    pub fn new(answer: Answer, catalog: &Catalog) -> Self {
        let labels = answer.calls.iter().map(|call| {
            let tool = catalog.find(&call.name, call.server.as_deref());
            tool.map_or(call.name.as_str(), |tool| catalog.label(tool)).to_owned()
        });
        Self { labels: labels.collect(), answer, executed: None, baseline: None }
    }

    /// The id, name and arguments of each call, as clients get them.
    pub fn calls(&self) -> impl Iterator<Item = (String, &String, &Value)> {
        let calls = self.labels.iter().zip(&self.answer.calls).enumerate();
        calls.map(|(n, (name, call))| {
            (format!("call_{:.24}{n}", self.answer.record.id), name, &call.arguments)
        })
    }
}
