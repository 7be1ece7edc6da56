//! One request's cancellation and costs.

use std::time::Duration;

use crate::base::cancel::Cancel;

/// What a request has cost the model so far, over all of its prompts.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Tokens that went through the model, rejected guesses included.
    pub evaluated_tokens: usize,
    pub passes: usize,
    /// Some prompt's system text or tools had to be evaluated.
    pub cold: bool,
    pub prefill: Duration,
    pub decode: Duration,
}

/// The state of one request while the engine works on it.
#[derive(Debug, Default)]
pub struct Run {
    pub cancel: Cancel,
    /// Evaluate the conversation even if it is cached, as a benchmark must.
    pub fresh: bool,
    pub usage: Usage,
}
