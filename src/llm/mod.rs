//! Runs the language model through llama.cpp: prompts, grammars, the prefix cache and decoding.
//!
//! [`Prompter`] needs only a vocabulary and may be shared between threads. [`Engine`] holds the
//! weights and belongs to one thread. Neither knows about retrieval or HTTP.

mod cache;
mod decode;
mod engine;
mod error;
mod lane;
mod llama;
pub mod plan;
mod prompt;
mod run;
#[cfg(test)]
mod tests;
mod token;

pub use cache::memory::Prefixes;
pub use decode::grammar::Callable;
pub use decode::job::{Appraisal, Calling, Gate, Job, Output};
pub use decode::sampling::Sampling;
pub use decode::tuned::{TunedAppraisal, TunedCall, TunedOutput, ValueOdds};
pub use engine::Engine;
pub use error::Error;
pub use lane::Lane;
pub use llama::device::{Device, DeviceChoice};
pub use llama::model::dialect_of;
pub use llama::settings::{EngineSettings, KvType};
pub use llama::speed::BATCHES;
pub use prompt::dialect::{MAX_BLOCK_TOKENS, TunedPrompt};
pub use prompt::prompter::{Prompt, Prompter};
pub use prompt::tool::ToolDefinition;
pub use run::Run;
