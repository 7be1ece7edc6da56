//! Owns a model's weights, contexts and caches, and runs jobs on them one at a time.

mod tuned;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use llguidance::toktrie::SimpleVob;

use super::cache::disk::PrefixDisk;
use super::cache::memory::Prefixes;
use super::cache::parts::Joiner;
use super::decode::decoder::{Decoder, Form, Openings, text_tokens};
use super::decode::grammar::{Callable, Grammars};
use super::decode::job::{Appraisal, Job, Output};
use super::error::Error;
use super::lane::{GROWTH_TOKENS, Lane, LaneState};
use super::llama::context::{BATCH_TOKENS, Context, Guess, MAX_OUTPUTS};
use super::llama::model::Model;
use super::llama::settings::EngineSettings;
use super::llama::speed::{self, BATCHES};
use super::prompt::prompter::{Prompt, Prompter};
use super::run::Run;
use super::token::Token;
use crate::base::digest::Digest;
use crate::models::Llm;

pub struct Engine {
    prompter: Arc<Prompter>,
    grammars: Grammars,
    text_tokens: SimpleVob,
    lanes: [LaneState; 2],
    joiner: Joiner,
}

impl Engine {
    pub fn load(llm: &Llm, settings: &EngineSettings) -> Result<Self> {
        let model = Model::load(llm, &settings.device)?;
        let prompter = Arc::new(Prompter::of_model(model.llama.clone())?.for_adapter_of(llm)?);
        if llm.adapter.is_some() {
            let unsuited = || format!("{} cannot take a routing adapter", llm.name);
            prompter.dialect().with_context(unsuited)?;
            ensure!(model.is_rewindable, "{}: it has recurrent layers or a sliding window", unsuited());
        }
        let identity = state_identity(llm, settings)?;
        let lane = |max_tokens, cache_bytes| {
            let disk = PrefixDisk::new(settings.prefix_folder.clone(), identity, settings.prefix_disk_bytes);
            let disk = (settings.prefix_disk_bytes > 0).then_some(disk);
            LaneState::new(&model, settings, max_tokens, cache_bytes, disk)
        };
        Ok(Self {
            grammars: Grammars::new(prompter.vocab.clone(), prompter.syntax)?,
            text_tokens: text_tokens(&prompter.vocab),
            lanes: [
                lane(settings.context_tokens, settings.prefix_cache_bytes),
                lane(settings.full_context_tokens, settings.full_prefix_cache_bytes),
            ],
            prompter,
            joiner: Joiner::default(),
        })
    }

    pub fn prompter(&self) -> &Arc<Prompter> {
        &self.prompter
    }

    /// The most tokens that a prompt and its reply may take.
    pub fn context_tokens(&self, lane: Lane) -> usize {
        self.lanes[lane as usize].max_tokens
    }

    /// The time of a pass over each of [`BATCHES`].
    pub fn pass_costs(&mut self) -> Result<[Duration; BATCHES.len()], Error> {
        speed::pass_costs(self.lanes[Lane::Short as usize].with_room(GROWTH_TOKENS / 2)?.0)
    }

    /// Drops what was kept for the request that has ended.
    pub fn end_request(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.cache.forget_request());
        self.joiner.end_request(&mut self.lanes[Lane::Short as usize].cache);
    }

    /// The prefixes that a lane holds in memory.
    pub fn prefixes(&self, lane: Lane) -> Prefixes {
        self.lanes[lane as usize].cache.held()
    }

    /// Forgets what a lane holds in memory, but for `kept`.
    pub fn keep_prefixes(&mut self, lane: Lane, kept: &Prefixes) {
        let lane = &mut self.lanes[lane as usize];
        lane.cache.keep_only(kept);
        lane.context.iter_mut().for_each(|context| _ = context.keep_parts(&[]));
    }

    /// Evaluates and caches the system text and tools of `prompt`, unless they are cached already.
    pub fn warm(&mut self, lane: Lane, prompt: &Prompt, run: &mut Run) -> Result<(), Error> {
        let lane = &mut self.lanes[lane as usize];
        if lane.cache.has(prompt) {
            return Ok(());
        }
        let (context, cache) = lane.load(prompt, run)?;
        context.extend(&prompt.tokens[..prompt.stable], run)?;
        cache.store(context, prompt, run, false);
        Ok(())
    }

    /// Evaluates `prompt`, and returns its appraisal for `tool` and the log-probability of the tokens at
    /// `words`. A later job on the same prompt in this request does not evaluate it again.
    pub fn appraise(
        &mut self,
        prompt: &Prompt,
        tool: Option<Callable>,
        words: Range<usize>,
        run: &mut Run,
    ) -> Result<(Appraisal, f32), Error> {
        let started = Instant::now();
        let (context, cache) = self.lanes[Lane::Short as usize].load(prompt, run)?;
        let likelihood = read_words(context, &prompt.tokens, words, run)?;
        if context.logits_after(&prompt.tokens).is_none() {
            context.evaluate(&prompt.tokens, &[], run)?;
        }
        let mut margin = f32::INFINITY;
        if let Some(tool) = tool {
            let openings = Openings::new(Some(&mut self.grammars.calls(&[tool], 1)?), &self.text_tokens)?;
            let weighed =
                context.logits_after(&prompt.tokens).and_then(|logits| openings.margin(&logits, true));
            (_, margin) = weighed.context("the model gave no usable logits")?;
        }
        let appraisal = Appraisal { margin, hidden_state: context.state_after(&prompt.tokens) };
        cache.store(context, prompt, run, true);
        run.usage.prefill += started.elapsed();
        Ok((appraisal, likelihood))
    }

    /// Decodes a reply, passing its text to `sink` as it comes.
    pub fn generate(
        &mut self,
        lane: Lane,
        job: &Job,
        run: &mut Run,
        sink: &mut dyn FnMut(&str),
    ) -> Result<Output, Error> {
        let started = Instant::now();
        let lane = &mut self.lanes[lane as usize];
        let guessing = lane.model.is_rewindable;
        let mut decoder = Decoder::new(
            job,
            Form::Template,
            &self.prompter,
            &mut self.grammars,
            &self.text_tokens,
            lane.max_tokens,
            sink,
        )?;
        let (mut context, _) = lane.load(job.prompt, run)?;
        let mut prefill = None;
        while !decoder.is_done() {
            if let Some(logits) = context.logits_after(decoder.sequence()) {
                decoder.step(&logits, || context.state_after(&job.prompt.tokens))?;
                continue;
            }
            let guesses = if guessing { decoder.guesses() } else { Vec::new() };
            (context, _) = lane.with_room(decoder.sequence().len() + guesses.len())?;
            context.evaluate(decoder.sequence(), &guesses, run)?;
            prefill.get_or_insert(started.elapsed());
        }
        run.usage.completion_tokens += decoder.sequence().len() - job.prompt.tokens.len();
        let output = decoder.finish()?;
        let (context, cache) = lane.with_room(0)?;
        // If the gate refused a call, the router asks the same prompt for text next, so its state is kept.
        cache.store(context, job.prompt, run, !output.called && output.text.is_empty());
        let prefill = prefill.unwrap_or_default();
        run.usage.prefill += prefill;
        run.usage.decode += started.elapsed() - prefill;
        Ok(output)
    }
}

/// The log-probability of the tokens at `words`, from one pass that also covers the rest of `prompt` if
/// it can. The first is left out, since its logits lie inside the cached prefix.
fn read_words(
    context: &mut Context,
    prompt: &[Token],
    words: Range<usize>,
    run: &mut Run,
) -> Result<f32, Error> {
    let scored = words.start + 1..words.end.min(words.start + MAX_OUTPUTS);
    if scored.is_empty() {
        return Ok(0.0);
    }
    let end = if prompt.len() - words.start <= BATCH_TOKENS { prompt.len() } else { scored.end };
    let guess = |at: usize| Guess { token: prompt[at], open: at + 1 < scored.end || at + 1 == prompt.len() };
    let rest: Vec<_> = (scored.start..end).map(guess).collect();
    context.evaluate(&prompt[..scored.start], &rest, run)?;
    let score = |at: usize| Some(context.logits_after(&prompt[..at])?.odds(prompt[at], None).chosen);
    Ok(scored.map(score).sum::<Option<f32>>().context("the model gave no logits for the request")?)
}

/// Everything that a saved state depends on besides its tokens.
fn state_identity(llm: &Llm, settings: &EngineSettings) -> Result<Digest> {
    let file = std::fs::metadata(&llm.path)?;
    let path = std::fs::canonicalize(&llm.path)?;
    let model = format!("{path:?} {} {:?}", file.len(), file.modified()?);
    let EngineSettings { device, kv_type, .. } = settings;
    let layout = format!("{device} {kv_type:?} {}", kv_type.uses_flash_attention(device));
    Ok(Digest::of([
        &model,
        &layout,
        env!("CARGO_PKG_VERSION"),
        crate::machine::measure::LLAMA_CPP_CRATE_VERSION,
    ]))
}
