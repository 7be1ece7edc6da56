//! Joins the separately cached parts of a tuned prompt in a context.
//!
//! A block, and the system text with earlier turns, are each evaluated right after the opening, with the
//! stock weights. Neither depends on the other or on the adapter, so each is computed once.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Context as _;

use super::memory::{PrefixCache, State, chain};
use crate::base::digest::Digest;
use crate::llm::error::Error;
use crate::llm::llama::context::{Context, Part, Suspended};
use crate::llm::prompt::dialect::{OPENING_END, TOOLS_END, TunedPrompt};
use crate::llm::run::Run;
use crate::llm::token::Token;

/// The system text and history are cut this often, so that a clock at the end of them costs few tokens.
const SEGMENT_TOKENS: usize = 64;

/// A part with what is needed to compute and keep it.
struct Piece<'a> {
    part: Part,
    tokens: &'a [Token],
    on_disk: bool,
    /// It is dropped when the request ends.
    temporary: bool,
}

/// The pieces of a prompt, in the order in which a context holds them. The block comes last, since
/// it is the one that changes from one appraisal to the next.
struct Layout<'a> {
    opening: Piece<'a>,
    segments: Vec<Piece<'a>>,
    block: Piece<'a>,
    /// The position after the system text.
    system_end: usize,
}

impl<'a> Layout<'a> {
    /// With a `salt`, the earlier turns get keys that no other request has.
    fn new(prompt: &'a TunedPrompt, salt: Option<u64>) -> Self {
        let piece = |before, tokens: &'a [Token], end: usize, on_disk| {
            let part = Part { key: chain(before, tokens), positions: end - tokens.len()..end };
            Piece { part, tokens, on_disk, temporary: false }
        };
        let root = Digest::of([format!("opening to {OPENING_END}, block to {TOOLS_END}")]);
        let opening = piece(root, &prompt.opening, OPENING_END, prompt.persistent);
        let after_opening = |label: &str| Digest::of([&opening.part.key.0[..], label.as_bytes()]);
        let block = piece(after_opening("block"), &prompt.block, TOOLS_END, prompt.persistent);
        // A context of only the user's header holds nothing from a request.
        let is_bare = prompt.system_tokens == 0 && prompt.context.len() == 1 && prompt.context[0].len() <= 3;
        let (mut key, mut end, mut segments) = (after_opening("context"), TOOLS_END, Vec::new());
        for (index, stretch) in prompt.context.iter().enumerate() {
            let salt = salt.filter(|_| index > 0);
            key = salt.map_or(key, |salt| Digest::of([&key.0[..], &salt.to_le_bytes()]));
            for tokens in stretch.chunks(SEGMENT_TOKENS) {
                end += tokens.len();
                let segment = piece(key, tokens, end, prompt.persistent && is_bare);
                key = segment.part.key;
                segments.push(Piece { temporary: salt.is_some(), ..segment });
            }
        }
        Self { opening, segments, block, system_end: TOOLS_END + prompt.system_tokens }
    }

    fn pieces(&self) -> impl DoubleEndedIterator<Item = &Piece<'a>> {
        [&self.opening].into_iter().chain(&self.segments).chain([&self.block])
    }

    fn parts(&self) -> Vec<Part> {
        self.pieces().map(|piece| piece.part.clone()).collect()
    }
}

/// Puts tuned prompts into a context, and remembers for one request how far each tool's had got.
#[derive(Default)]
pub struct Joiner {
    /// How many requests have ended.
    requests: u64,
    /// The prompts that this request has been charged for.
    charged: HashSet<Digest>,
    /// Live parts that made way for another tool's, by the parts beneath them. Their states are in the cache.
    suspended: HashMap<Digest, Suspended>,
    /// What to remove from the cache when the request ends.
    temporary: Vec<Digest>,
}

impl Joiner {
    pub fn end_request(&mut self, cache: &mut PrefixCache) {
        self.temporary.iter().for_each(|key| cache.remove(key));
        *self = Self { requests: self.requests + 1, ..Self::default() };
    }

    /// Whether all of `prompt` but its live part is saved, in memory or on disk.
    pub fn has(cache: &PrefixCache, prompt: &TunedPrompt) -> bool {
        Layout::new(prompt, None).pieces().all(|piece| cache.contains(&piece.part.key))
    }

    /// Evaluates and caches all of `prompt` but its live part.
    pub fn warm(
        &mut self,
        context: &mut Context,
        cache: &mut PrefixCache,
        prompt: &TunedPrompt,
        run: &mut Run,
    ) -> Result<(), Error> {
        self.assemble(context, cache, &Layout::new(prompt, None), run)
    }

    /// Leaves `context` holding the parts of `prompt`, with the adapter on, and whatever is known of the
    /// live part. It accounts for the prompt in `run`.
    pub fn join(
        &mut self,
        context: &mut Context,
        cache: &mut PrefixCache,
        prompt: &TunedPrompt,
        run: &mut Run,
    ) -> Result<(), Error> {
        let layout = Layout::new(prompt, run.fresh.then_some(self.requests));
        let (parts, evaluated_before) = (layout.parts(), run.usage.evaluated_tokens);
        let is_first = self.charged.is_empty();
        let key = key_of(&parts);
        let prompt_key = chain(key, &prompt.live);
        if !self.charged.contains(&prompt_key) {
            layout.pieces().filter(|piece| piece.on_disk).for_each(|piece| cache.note_use(&piece.part.key));
        }
        if context.parts() != parts {
            if !is_first {
                self.suspend(context, cache);
            }
            self.assemble(context, cache, &layout, run)?;
        } else if is_first && run.fresh {
            context.keep(&[]);
        }
        context.adapt();
        if let Some(suspended) = self.suspended.remove(&key)
            && let Some(state) = cache.get(&key)
        {
            context.resume(suspended, &state);
        }
        if self.charged.insert(prompt_key) {
            let live_missing =
                prompt.live.len() - context.common_tokens(&prompt.live[..prompt.live.len() - 1]);
            let missing = run.usage.evaluated_tokens - evaluated_before + live_missing;
            run.usage.prompt_tokens += prompt.token_count();
            run.usage.cached_tokens += prompt.token_count().saturating_sub(missing);
        }
        Ok(())
    }

    fn suspend(&mut self, context: &mut Context, cache: &mut PrefixCache) {
        if let Some((suspended, state)) = context.suspend() {
            let key = key_of(context.parts());
            cache.put(key, Arc::new(state), false);
            self.suspended.insert(key, suspended);
            self.temporary.push(key);
        }
    }

    fn assemble(
        &mut self,
        context: &mut Context,
        cache: &mut PrefixCache,
        layout: &Layout,
        run: &mut Run,
    ) -> Result<(), Error> {
        let assembled = self.try_assemble(context, cache, layout, run);
        if assembled.is_err() {
            // The opening may have been moved only in part.
            context.keep_parts(&[]);
        }
        // Last to first, so that a segment is never evicted before those that continue it.
        layout.pieces().rev().for_each(|piece| cache.touch(&piece.part.key));
        assembled
    }

    fn try_assemble(
        &mut self,
        context: &mut Context,
        cache: &mut PrefixCache,
        layout: &Layout,
        run: &mut Run,
    ) -> Result<(), Error> {
        let Layout { opening, segments, block, .. } = layout;
        let opening_state = cached_or(cache, opening, run, |run| {
            context.keep_parts(&[]);
            context.start_at(opening.part.positions.start);
            evaluate(context, opening.tokens, run)
        })?;
        let block_state = cached_or(cache, block, run, |run| {
            if context.keep_parts(std::slice::from_ref(&opening.part)) == 0 {
                context.add_part(&opening.part, &opening_state)?;
            }
            context.move_first_part(block.part.positions.start)?;
            evaluate(context, block.tokens, run)
        })?;
        if context.keep_parts(&layout.parts()[..=segments.len()]) == 0 {
            context.add_part(&opening.part, &opening_state)?;
        }
        let mut missing = &segments[context.parts().len() - 1..];
        while let [segment, rest @ ..] = missing
            && let Some(state) = cache.get(&segment.part.key)
        {
            context.add_part(&segment.part, &state)?;
            missing = rest;
        }
        if let Some(segment) = missing.first() {
            run.usage.cold |= segment.part.positions.start < layout.system_end;
            context.move_first_part(TOOLS_END)?;
            self.evaluate_segments(context, cache, missing, run)?;
            context.replace_first_part(&opening.part, &opening_state)?;
        }
        Ok(context.add_part(&block.part, &block_state)?)
    }

    /// Evaluates consecutive segments in as few passes as possible. Those that were finished before an
    /// error are cached too, so that a long system prompt gets through after a few timeouts.
    fn evaluate_segments(
        &mut self,
        context: &mut Context,
        cache: &mut PrefixCache,
        segments: &[Piece],
        run: &mut Run,
    ) -> Result<(), Error> {
        let tokens: Vec<_> = segments.iter().flat_map(|segment| segment.tokens).copied().collect();
        let evaluated = context.extend(&tokens, run);
        let origin = segments[0].part.positions.start;
        for Piece { part, on_disk, temporary, .. } in segments.iter().rev() {
            let span = part.positions.start - origin..part.positions.end - origin;
            if span.end <= context.tokens().len()
                && let Some(state) = context.save(span)
            {
                cache.put(part.key, Arc::new(state), *on_disk);
                self.temporary.extend(temporary.then_some(part.key));
            }
        }
        evaluated?;
        context.seal(segments.iter().map(|segment| segment.part.clone()));
        Ok(())
    }
}

fn cached_or(
    cache: &mut PrefixCache,
    piece: &Piece,
    run: &mut Run,
    compute: impl FnOnce(&mut Run) -> Result<State, Error>,
) -> Result<State, Error> {
    if let Some(state) = cache.get(&piece.part.key) {
        return Ok(state);
    }
    run.usage.cold = true;
    let state = compute(run)?;
    cache.put(piece.part.key, state.clone(), piece.on_disk);
    Ok(state)
}

fn evaluate(context: &mut Context, tokens: &[Token], run: &mut Run) -> Result<State, Error> {
    context.extend(tokens, run)?;
    Ok(Arc::new(context.save(0..tokens.len()).context("llama.cpp could not save a part of the prompt")?))
}

fn key_of(parts: &[Part]) -> Digest {
    Digest::of(parts.iter().map(|part| part.key.0))
}
