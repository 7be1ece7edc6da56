//! Appraises and calls one tool at a time with the model's routing adapter, on the short lane.

use std::time::Instant;

use anyhow::Context as _;

use super::Engine;
use crate::chat::Message;
use crate::llm::cache::parts::Joiner;
use crate::llm::decode::decoder::{Decoder, Form};
use crate::llm::decode::job::Job;
use crate::llm::decode::sampling::Sampling;
use crate::llm::decode::tuned::{TunedAppraisal, TunedCall, TunedOutput};
use crate::llm::error::Error;
use crate::llm::lane::Lane;
use crate::llm::llama::context::{BATCH_TOKENS, Guess};
use crate::llm::prompt::dialect::TunedPrompt;
use crate::llm::prompt::prompter::Prompt;
use crate::llm::prompt::tool::ToolDefinition;
use crate::llm::run::Run;

const SHORT: usize = Lane::Short as usize;
/// As long as the descriptions that the adapter learns to write.
const MAX_NEEDED_TOKENS: usize = 16;

impl Engine {
    /// Evaluates and caches the block of `tool` and the `system` messages, unless they are cached already.
    /// Returns the tokens of the block.
    pub fn warm_tuned(
        &mut self,
        tool: &ToolDefinition,
        system: &[Message],
        persistent: bool,
        run: &mut Run,
    ) -> Result<usize, Error> {
        let (prompt, lane) = (self.prompter.tuned_prompt(system, tool, persistent)?, &mut self.lanes[SHORT]);
        if !Joiner::has(&lane.cache, &prompt) {
            let (context, cache) = lane.with_room_for_prompt(prompt.token_count())?;
            self.joiner.warm(context, cache, &prompt, run)?;
        }
        Ok(prompt.block_tokens())
    }

    /// Whether the prompt's tool is called next.
    ///
    /// With `ahead`, that call's forced and guessed tokens ride along in the same pass, unless they are more than
    /// the number beside it. If they prove right, [`Self::call_tuned`] then needs no pass, on a CPU even after
    /// other tools were appraised.
    pub fn appraise_tuned(
        &mut self,
        prompt: &TunedPrompt,
        ahead: Option<(&TunedCall, usize)>,
        run: &mut Run,
    ) -> Result<TunedAppraisal, Error> {
        let (started, describes_needs) = (Instant::now(), self.describes_needs());
        let mut guesses = Vec::new();
        if let Some((call, most)) = ahead {
            guesses = self.tokens_ahead(prompt, call)?;
            if guesses.len() > most {
                guesses.clear();
            }
        }
        let context = self.lanes[SHORT].join(&mut self.joiner, prompt, guesses.len(), run)?;
        if context.logits_after(&prompt.live).is_none() {
            context.evaluate(&prompt.live, &guesses, run)?;
        }
        let dialect = self.prompter.dialect()?;
        let logits = context.logits_after(&prompt.live).context("the model gave no logits")?;
        let need = describes_needs.then(|| logits.log_odds(dialect.need, dialect.end));
        let appraisal = TunedAppraisal { call: logits.log_odds(dialect.call, dialect.end), need };
        run.usage.prefill += started.elapsed();
        Ok(appraisal)
    }

    /// Writes the call of the prompt's tool, going on from its appraisal in this request if there was one.
    pub fn call_tuned(
        &mut self,
        prompt: &TunedPrompt,
        call: &TunedCall,
        run: &mut Run,
    ) -> Result<TunedOutput, Error> {
        let started = Instant::now();
        let (live, sampling, mut sink) = (live_prompt(prompt), Sampling::default(), |_: &str| {});
        let (job, form) = job(&live, call, &sampling);
        let (room, lane) = (self.room_from_live_part(prompt), &mut self.lanes[SHORT]);
        let mut decoder =
            Decoder::new(&job, form, &self.prompter, &mut self.grammars, &self.text_tokens, room, &mut sink)?;
        let dialect = self.prompter.dialect()?;
        let mut context = lane.join(&mut self.joiner, prompt, 0, run)?;
        let another_follows = loop {
            if decoder.is_done() && !decoder.is_finished() {
                break f32::NEG_INFINITY;
            }
            match context.logits_after(decoder.sequence()) {
                Some(logits) if decoder.is_finished() => break logits.log_odds(dialect.newline, dialect.end),
                Some(logits) => decoder.step(&logits, Vec::new)?,
                None => {
                    let guesses = decoder.guesses();
                    let reply_tokens = decoder.sequence().len() + guesses.len() - prompt.live.len();
                    if prompt.token_count() + reply_tokens > context.capacity() {
                        context = lane.join(&mut self.joiner, prompt, reply_tokens, run)?;
                    }
                    context.evaluate(decoder.sequence(), &guesses, run)?;
                }
            }
        };
        run.usage.completion_tokens += decoder.sequence().len() - prompt.live.len();
        run.usage.decode += started.elapsed();
        Ok(TunedOutput::new(dialect.syntax(), call.name, decoder.finish()?, another_follows))
    }

    /// Whether the adapter was trained for [`Self::describe_need`].
    pub fn describes_needs(&self) -> bool {
        self.prompter.dialect().is_ok_and(|dialect| dialect.version > 1)
    }

    /// What the model says of the tool that the request needs, if that is not the prompt's and the log-odds that
    /// there is one are above `least`.
    pub fn describe_need(
        &mut self,
        prompt: &TunedPrompt,
        least: f32,
        run: &mut Run,
    ) -> Result<Option<String>, Error> {
        let (started, dialect) = (Instant::now(), self.prompter.dialect()?);
        let context = self.lanes[SHORT].join(&mut self.joiner, prompt, MAX_NEEDED_TOKENS + 1, run)?;
        let room = context.capacity().saturating_sub(prompt.token_count() + 1).min(MAX_NEEDED_TOKENS);
        if context.logits_after(&prompt.live).is_none() {
            context.evaluate(&prompt.live, &[], run)?;
        }
        let logits = context.logits_after(&prompt.live).context("the model gave no logits")?;
        if logits.log_odds(dialect.need, dialect.end) <= least {
            return Ok(None);
        }
        let (mut sequence, mut text) = ([&prompt.live[..], &[dialect.need]].concat(), Vec::new());
        for _ in 0..room {
            context.evaluate(&sequence, &[], run)?;
            let best = context.logits_after(&sequence).and_then(|logits| logits.best(&self.text_tokens));
            let Some((token, _)) = best.filter(|&(token, _)| token != dialect.end) else { break };
            sequence.push(token);
            text.extend(self.prompter.vocab.piece(token));
        }
        run.usage.decode += started.elapsed();
        Ok(Some(String::from_utf8_lossy(&text).into()))
    }

    /// The tokens that `call` must start with, and those that it probably goes on with.
    fn tokens_ahead(&mut self, prompt: &TunedPrompt, call: &TunedCall) -> Result<Vec<Guess>, Error> {
        let (live, sampling, mut sink) = (live_prompt(prompt), Sampling::default(), |_: &str| {});
        let ((job, form), room) = (job(&live, call, &sampling), self.room_from_live_part(prompt));
        let decoder =
            Decoder::new(&job, form, &self.prompter, &mut self.grammars, &self.text_tokens, room, &mut sink)?;
        let forced = &decoder.sequence()[prompt.live.len()..];
        let guess = |(index, &token)| Guess { token, open: index + 1 == forced.len() };
        let tokens = forced.iter().enumerate().map(guess).chain(decoder.guesses());
        Ok(tokens.take(BATCH_TOKENS / 2).collect())
    }

    /// The most tokens that the live part and the reply may take together. If the live part alone takes more,
    /// joining the prompt fails.
    fn room_from_live_part(&self, prompt: &TunedPrompt) -> usize {
        self.lanes[SHORT].max_tokens.saturating_sub(prompt.token_count()) + prompt.live.len()
    }
}

/// The decoder sees only the live part, since the other parts are already in the context as cached states.
fn live_prompt(prompt: &TunedPrompt) -> Prompt {
    Prompt { tokens: prompt.live.clone(), shared: 0, stable: 0, persistent: false }
}

fn job<'a>(prompt: &'a Prompt, call: &TunedCall<'a>, sampling: &'a Sampling) -> (Job<'a>, Form<'a>) {
    let (calling, max_tokens) = (Some(call.calling()), call.max_tokens);
    let job = Job { prompt, calling, format: None, sampling, stop: &[], reports: false, max_tokens };
    (job, Form::Tuned { nullable: call.nullable })
}
