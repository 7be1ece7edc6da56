//! Saved states of prompt prefixes, least recently used first out.
//!
//! A prompt is cut into segments, each keyed by every token up to its end, so only exact prefixes
//! are reused, and prompts that start alike hold their common start once. Models that cannot be
//! rewound save whole states instead.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::disk::PrefixDisk;
use crate::base::digest::Digest;
use crate::base::lru::SizedLru;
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

/// Attention keys and values, as llama.cpp saves them.
pub type State = Arc<Vec<u8>>;

pub struct PrefixCache {
    rewindable: bool,
    states: SizedLru<Digest, State>,
    /// The last segment of each prompt of the current request, so that a later step can resume from it.
    brief: HashMap<Digest, State>,
    /// Whole states that were taken on the way through a prompt, kept only if it succeeds.
    uncommitted: HashMap<Digest, Vec<u8>>,
    disk: Option<PrefixDisk>,
}

impl PrefixCache {
    pub fn new(rewindable: bool, max_bytes: usize, disk: Option<PrefixDisk>) -> Self {
        let (brief, uncommitted) = Default::default();
        Self { rewindable, states: SizedLru::new(max_bytes), brief, uncommitted, disk }
    }

    pub fn forget_request(&mut self) {
        self.brief.clear();
    }

    pub fn held(&self) -> Prefixes {
        Prefixes(self.states.keys().copied().collect())
    }

    pub fn keep_only(&mut self, kept: &Prefixes) {
        self.held().0.difference(&kept.0).for_each(|key| self.remove(key));
    }

    /// Whether the system text and tools of `prompt` are saved, in memory or on disk.
    pub fn has(&self, prompt: &Prompt) -> bool {
        self.segments(prompt, true)
            .iter()
            .filter(|segment| segment.keep != Keep::Briefly)
            .all(|segment| self.contains(&segment.key))
    }

    /// Puts the longest known prefix of `prompt` into `context`, and accounts for the prompt in `run`.
    pub fn load(&mut self, context: &mut Context, prompt: &Prompt, run: &mut Run) -> Result<(), Error> {
        self.uncommitted.clear();
        context.leave_parts();
        let mut segments = self.segments(prompt, run.fresh);
        let resumed = segments.last().is_some_and(|last| self.brief.contains_key(&last.key));
        let reusable = if run.fresh && !resumed { prompt.stable } else { prompt.tokens.len() - 1 };
        context.keep(&prompt.tokens[..reusable]);
        for segment in &segments {
            let held = context.tokens().len();
            if segment.span.start <= held
                && held < segment.span.end
                && let Some(state) = self.state_of(segment)
            {
                context.restore(&prompt.tokens[..segment.span.end], segment.span.start, &state);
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
            match keep {
                Keep::Briefly => _ = self.brief.insert(key, Arc::new(state)),
                _ => self.put(key, Arc::new(state), keep == Keep::OnDisk),
            }
        }
    }

    /// Whether a state is saved, in memory or on disk.
    pub fn contains(&self, key: &Digest) -> bool {
        self.states.contains(key) || self.disk.as_ref().is_some_and(|disk| disk.has(key))
    }

    /// A request may bring the very tools of a catalog file, so any prompt may read from the disk.
    pub fn get(&mut self, key: &Digest) -> Option<State> {
        if let Some(state) = self.states.get(key) {
            return Some(state.clone());
        }
        let state = Arc::new(self.disk.as_ref()?.read(key)?);
        self.put(*key, state.clone(), false);
        Some(state)
    }

    pub fn put(&mut self, key: Digest, state: State, on_disk: bool) {
        if let Some(disk) = self.disk.as_mut().filter(|_| on_disk) {
            disk.write(&key, &state);
        }
        // An older state must not outlive a newer one that is too large to keep.
        self.remove(&key);
        self.states.insert(key, state.clone(), state.len());
    }

    /// Counts a request's use of a state that belongs on disk.
    pub fn note_use(&mut self, key: &Digest) {
        self.disk.iter_mut().for_each(|disk| disk.note_use(key));
    }

    /// Makes a state in memory the last to be evicted.
    pub fn touch(&mut self, key: &Digest) {
        self.states.get(key);
    }

    pub fn remove(&mut self, key: &Digest) {
        self.states.remove(key);
    }

    fn state_of(&mut self, segment: &Segment) -> Option<State> {
        match segment.keep {
            Keep::Briefly => self.brief.get(&segment.key).cloned(),
            _ => self.get(&segment.key),
        }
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

/// The key of `tokens` after whatever has the key `before`.
pub fn chain(before: Digest, tokens: &[Token]) -> Digest {
    let bytes: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
    Digest::of([&before.0[..], &bytes])
}
