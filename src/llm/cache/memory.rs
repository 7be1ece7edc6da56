//! Saved states of prompt prefixes, least recently used first out.
//!
//! A prompt is cut into segments, each keyed by every token up to its end, so only exact prefixes
//! are reused, and prompts that start alike hold their common start once. Models that cannot be
//! rewound save whole states instead.

use std::collections::{HashMap, HashSet};
use std::hash::RandomState;
use std::num::NonZeroUsize;
use std::ops::Range;

use clru::{CLruCache, CLruCacheConfig, WeightScale};

use super::disk::PrefixDisk;
use crate::base::digest::Digest;
use crate::llm::error::Error;
use crate::llm::llama::context::Context;
use crate::llm::prompt::prompter::Prompt;
use crate::llm::run::Run;
use crate::llm::token::Token;

/// Long stretches are cut this often, so that a clock at the end of a system prompt, or one more
/// turn of a conversation, costs only the last segment.
const SEGMENT_TOKENS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Keep {
    OnDisk,
    InMemory,
    /// Until the next request.
    Briefly,
}

struct Segment {
    key: Digest,
    span: Range<usize>,
    keep: Keep,
}

/// Which prefixes a cache held at one moment.
#[derive(Default)]
pub struct Prefixes(HashSet<Digest>);

struct Bytes;

impl WeightScale<Digest, Vec<u8>> for Bytes {
    fn weight(&self, _: &Digest, state: &Vec<u8>) -> usize {
        state.len()
    }
}

pub struct PrefixCache {
    rewindable: bool,
    states: CLruCache<Digest, Vec<u8>, RandomState, Bytes>,
    /// The last segment of each prompt of the current request, so that a later step can resume from it.
    brief: HashMap<Digest, Vec<u8>>,
    /// Whole states that were taken on the way through a prompt, kept only if it succeeds.
    uncommitted: HashMap<Digest, Vec<u8>>,
    disk: Option<PrefixDisk>,
}

impl PrefixCache {
    pub fn new(rewindable: bool, max_bytes: usize, disk: Option<PrefixDisk>) -> Self {
        let (brief, uncommitted) = Default::default();
        let config = CLruCacheConfig::new(NonZeroUsize::MIN.saturating_add(max_bytes)).with_scale(Bytes);
        Self { rewindable, states: CLruCache::with_config(config), brief, uncommitted, disk }
    }

    pub fn forget_request(&mut self) {
        self.brief.clear();
    }

    pub fn held(&self) -> Prefixes {
        Prefixes(self.states.iter().map(|(key, _)| *key).collect())
    }

    pub fn keep_only(&mut self, kept: &Prefixes) {
        self.states.retain(|key, _| kept.0.contains(key));
    }

    /// Whether the system text and tools of `prompt` are saved, in memory or on disk.
    pub fn has(&self, prompt: &Prompt) -> bool {
        let on_disk = |key| self.disk.as_ref().is_some_and(|disk| disk.has(key));
        self.segments(prompt, true)
            .iter()
            .filter(|segment| segment.keep != Keep::Briefly)
            .all(|segment| self.states.contains(&segment.key) || on_disk(&segment.key))
    }

    /// Puts the longest known prefix of `prompt` into `context`, and accounts for the prompt in `run`.
    pub fn load(&mut self, context: &mut Context, prompt: &Prompt, run: &mut Run) -> Result<(), Error> {
        self.uncommitted.clear();
        let mut segments = self.segments(prompt, run.fresh);
        let resumed = segments.last().is_some_and(|last| self.brief.contains_key(&last.key));
        let reusable = if run.fresh && !resumed { prompt.stable } else { prompt.tokens.len() - 1 };
        context.keep(&prompt.tokens[..reusable]);
        for segment in &segments {
            let held = context.tokens().len();
            if segment.span.start <= held
                && held < segment.span.end
                && let Some(state) = self.get(segment)
            {
                context.restore(&prompt.tokens[..segment.span.end], segment.span.start, state);
            }
        }
        let held = context.tokens().len();
        run.usage.cold |= held < prompt.stable;
        if !resumed {
            run.usage.prompt_tokens += prompt.tokens.len();
            run.usage.cached_tokens += held;
        }
        if !self.rewindable {
            segments.retain(|segment| segment.span.end > held);
            for segment in segments {
                context.extend(&prompt.tokens[..segment.span.end], run)?;
                self.uncommitted.extend(context.save(segment.span).map(|state| (segment.key, state)));
            }
        }
        Ok(())
    }

    /// Saves the segments of `prompt`, which `context` has evaluated without error. With
    /// `resumable`, its last words are kept too, for later in the same request.
    pub fn store(&mut self, context: &mut Context, prompt: &Prompt, run: &Run, resumable: bool) {
        // Last to first, so that a segment is never evicted before those that continue it.
        for Segment { key, span, keep } in self.segments(prompt, run.fresh).into_iter().rev() {
            if (keep == Keep::Briefly && !resumable) || self.states.get(&key).is_some() {
                continue;
            }
            let held = self.rewindable && context.tokens().starts_with(&prompt.tokens[..span.end]);
            let state = if held { context.save(span) } else { self.uncommitted.remove(&key) };
            let Some(state) = state else { continue };
            if let (Keep::OnDisk, Some(disk)) = (keep, &mut self.disk) {
                disk.write(&key, &state);
            }
            match keep {
                Keep::Briefly => _ = self.brief.insert(key, state),
                _ => _ = self.states.put_with_weight(key, state),
            }
        }
    }

    fn get(&mut self, segment: &Segment) -> Option<&Vec<u8>> {
        if segment.keep == Keep::Briefly {
            return self.brief.get(&segment.key);
        }
        // A request may bring the very tools of a catalog file, so any prompt may read from the disk.
        if !self.states.contains(&segment.key) {
            let state = self.disk.as_ref()?.read(&segment.key)?;
            _ = self.states.put_with_weight(segment.key, state);
        }
        self.states.get(&segment.key)
    }

    fn segments(&self, prompt: &Prompt, fresh: bool) -> Vec<Segment> {
        let lasting = if prompt.persistent { Keep::OnDisk } else { Keep::InMemory };
        let mut ends = Vec::new();
        for (from, to) in [(0, prompt.shared), (prompt.shared, prompt.stable)] {
            if self.rewindable {
                ends.extend((from..to).step_by(SEGMENT_TOKENS).skip(1).map(|end| (end, lasting)));
            }
            ends.extend((from < to).then_some((to, lasting)));
        }
        let last = prompt.tokens.len() - 1;
        if self.rewindable && prompt.stable < last {
            if !fresh {
                ends.extend(
                    (prompt.stable..last).step_by(SEGMENT_TOKENS).skip(1).map(|end| (end, Keep::InMemory)),
                );
            }
            ends.push((last, Keep::Briefly));
        }
        let (mut key, mut start) = (Digest([0; 32]), 0);
        let segment = |(end, keep)| {
            key = chain(key, &prompt.tokens[start..end]);
            let span = if self.rewindable { start..end } else { 0..end };
            start = end;
            Segment { key, span, keep }
        };
        ends.into_iter().map(segment).collect()
    }
}

fn chain(before: Digest, tokens: &[Token]) -> Digest {
    let bytes: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
    Digest::of([&before.0[..], &bytes])
}
