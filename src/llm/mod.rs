//! Runs the language model through llama.cpp: prompts, grammars, the prefix cache and decoding.
//!
//! [`Prompter`] needs only a vocabulary and may be shared between threads. [`Engine`] holds the
//! weights and belongs to one thread. Neither knows about retrieval or HTTP.

mod context;
mod decode;
mod device;
mod draft;
mod engine;
mod grammar;
mod hooks;
mod logits;
#[cfg(test)]
mod measurements;
pub mod plan;
mod prefix_cache;
mod prefix_disk;
mod projection;
mod prompt;
mod sampling;
mod speed;
mod syntax;
mod template;
#[cfg(test)]
mod tests;
mod text_stream;
mod vocab;

use std::time::Duration;

pub use context::{BATCH_TOKENS, MAX_OUTPUTS};
pub use decode::{Calling, Gate, Job, Leaning, Output};
pub use device::{Device, DeviceChoice};
pub use engine::{Engine, EngineSettings, KvType, Lane};
pub use grammar::Callable;
pub use prefix_cache::Prefixes;
pub use prompt::{Prompt, Prompter, ShownTool};
pub use sampling::Sampling;
pub use speed::BATCHES;

use crate::base::cancel::Cancel;

type Token = u32;

/// Why a prompt was not answered.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the request was cancelled")]
    Cancelled,
    #[error("the prompt takes {prompt_tokens} tokens, which does not fit a context of {context_tokens}")]
    DoesNotFit { prompt_tokens: usize, context_tokens: usize },
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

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

fn common_prefix<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
