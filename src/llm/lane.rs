//! A context with its prefix cache.

use std::sync::Arc;

use anyhow::Result;

use super::cache::disk::PrefixDisk;
use super::cache::memory::PrefixCache;
use super::cache::parts::Joiner;
use super::error::Error;
use super::llama::context::Context;
use super::llama::model::Model;
use super::llama::settings::EngineSettings;
use super::prompt::dialect::TunedPrompt;
use super::prompt::prompter::Prompt;
use super::run::Run;

/// A context is first made this much larger than its prompt, and grows in steps of this size.
pub const GROWTH_TOKENS: usize = 1024;

/// The full list has a context and a cache of its own, so that neither lane slows or evicts the other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Short,
    Full,
}

/// A lane's context, which is made on first use and only as large as its prompts need.
pub struct LaneState {
    pub model: Arc<Model>,
    settings: EngineSettings,
    pub max_tokens: usize,
    pub context: Option<Context>,
    pub cache: PrefixCache,
}

impl LaneState {
    pub fn new(
        model: &Arc<Model>,
        settings: &EngineSettings,
        max_tokens: usize,
        cache_bytes: usize,
        disk: Option<PrefixDisk>,
    ) -> Self {
        Self {
            model: model.clone(),
            settings: settings.clone(),
            max_tokens: max_tokens.min(model.llama.n_ctx_train() as usize),
            context: None,
            cache: PrefixCache::new(model.is_rewindable, cache_bytes, disk),
        }
    }

    /// The context, remade if it cannot hold `tokens`, and the cache.
    pub fn with_room(&mut self, tokens: usize) -> Result<(&mut Context, &mut PrefixCache)> {
        let context = match self.context.take().filter(|context| context.capacity() >= tokens) {
            Some(context) => context,
            None => {
                let capacity = (tokens + GROWTH_TOKENS).next_multiple_of(GROWTH_TOKENS).min(self.max_tokens);
                Context::new(&self.model, &self.settings, capacity)?
            }
        };
        Ok((self.context.insert(context), &mut self.cache))
    }

    pub fn load(
        &mut self,
        prompt: &Prompt,
        run: &mut Run,
    ) -> Result<(&mut Context, &mut PrefixCache), Error> {
        let (context, cache) = self.with_room_for_prompt(prompt.tokens.len())?;
        cache.load(context, prompt, run)?;
        Ok((context, cache))
    }

    /// The context, with the parts of `prompt` in it and room for `reply_tokens` after its live part.
    pub fn join(
        &mut self,
        joiner: &mut Joiner,
        prompt: &TunedPrompt,
        reply_tokens: usize,
        run: &mut Run,
    ) -> Result<&mut Context, Error> {
        self.with_room_for_prompt(prompt.token_count())?;
        let (context, cache) = self.with_room((prompt.token_count() + reply_tokens).min(self.max_tokens))?;
        joiner.join(context, cache, prompt, run)?;
        Ok(context)
    }

    /// As [`Self::with_room`], for a prompt and the start of its reply.
    pub fn with_room_for_prompt(
        &mut self,
        prompt_tokens: usize,
    ) -> Result<(&mut Context, &mut PrefixCache), Error> {
        if prompt_tokens >= self.max_tokens {
            return Err(Error::DoesNotFit { prompt_tokens, context_tokens: self.max_tokens });
        }
        Ok(self.with_room((prompt_tokens + GROWTH_TOKENS / 4).min(self.max_tokens))?)
    }
}
