//! How a front end wants a request handled, and what it gets back.

use std::collections::HashSet;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use super::error::Error;
use crate::base::cancel::Cancel;
use crate::catalog::Catalog;
use crate::chat::Call;
use crate::router::{Answer, Outcome};

/// Whether to answer with the full list too.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Compare {
    #[default]
    No,
    /// With its prefix cached or not, as it happens to be.
    AsFound,
    /// With its prefix cached first, as a server that had been running would have it.
    Warmed,
}

#[derive(Clone, Default)]
pub struct Job {
    pub cancel: Cancel,
    pub compare: Compare,
    /// Gets the reply's text as it is decoded.
    pub on_text: Option<Arc<OnText>>,
    /// Gets the answer before it is compared.
    pub on_preview: Option<Arc<OnPreview>>,
    /// The names of tools that the client brought. Their calls are returned, whatever a server offers.
    pub clients_tools: HashSet<String>,
    /// Asks a person about each call that no `--allow` rule names. Without it, such a call is refused.
    pub confirm: Option<fn(&Call) -> bool>,
}

type OnText = dyn Fn(&str) + Send + Sync;
type OnPreview = dyn Fn(&Answer) + Send + Sync;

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
