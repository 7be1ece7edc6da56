//! Caches each tool's prefix while the daemon is idle, so that its first call is as quick as the rest.
//!
//! A warm-up takes no more tools than the caches can keep. One for a request's tools or system prompt
//! stays in memory, and runs once.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use clru::CLruCache;

use super::worker::{Chore, Progress, Worker};
use crate::base::cancel::Cancel;
use crate::base::digest::Digest;
use crate::base::sync::lock;
use crate::chat::Conversation;
use crate::router::{Control, Options, Request, RouteError, Router, Toolbox, Warm};

/// Warm-up fills this share of a cache, and leaves the rest to conversations.
const SHARE: f64 = 0.9;
/// It also leaves room for the opening that all tools share and for the tool that crosses the limit, which
/// would otherwise push the most used tools out of a small cache.
const RESERVED_TOKENS: usize = 256;
/// Few texts have fewer bytes to a token.
const BYTES_PER_TOKEN: usize = 3;
const REMEMBERED_SETUPS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// A setup that has come only once may never come again, as when its system prompt holds a clock.
/// Only one of those is warmed in this time.
const GUESS_EVERY: Duration = Duration::from_secs(3600);

/// How many tokens of prefixes each cache holds.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub memory_tokens: usize,
    pub disk_tokens: usize,
}

/// How many of a cache's tokens warm-up gives to tools.
pub(super) fn room_for_tools(cache_tokens: usize) -> usize {
    ((cache_tokens as f64 * SHARE) as usize).saturating_sub(RESERVED_TOKENS)
}

/// The pairs of tools and system prompt that requests have brought.
struct Setups {
    is_warmed: CLruCache<Digest, bool>,
    last_guess: Option<Instant>,
}

impl Setups {
    fn new() -> Self {
        Self { is_warmed: CLruCache::new(REMEMBERED_SETUPS), last_guess: None }
    }

    /// Notes a sighting, and says whether to warm the setup now.
    fn see(&mut self, setup: Digest, now: Instant) -> bool {
        let known = self.is_warmed.get(&setup).copied();
        let guess = known.is_none() && self.last_guess.is_none_or(|last| now - last >= GUESS_EVERY);
        if guess {
            self.last_guess = Some(now);
        }
        self.is_warmed.put(setup, guess || known.is_some());
        guess || known == Some(false)
    }
}

pub struct WarmUp {
    worker: Arc<Worker<Router>>,
    room: Room,
    setups: Mutex<Setups>,
}

impl WarmUp {
    pub fn new(worker: &Arc<Worker<Router>>, room: Room) -> Self {
        Self { worker: worker.clone(), room, setups: Setups::new().into() }
    }

    /// Warms the served catalog, in place of any earlier one.
    pub fn catalog(&self, toolbox: Arc<Toolbox>, options: &Options) {
        if self.room.memory_tokens > 0 {
            let room = self.room.memory_tokens.max(self.room.disk_tokens);
            let plan = Plan { rehearse: true, ..Plan::new(toolbox, Conversation::default(), options, room) };
            plan.schedule(&self.worker, Chore::WarmCatalog);
        }
    }

    /// Warms the other tools under the system prompt of a request that was just answered.
    pub fn after_request(&self, toolbox: &Arc<Toolbox>, request: &Request, has_own_tools: bool) {
        let system = request.conversation.system();
        // The rounds of one tool loop are one sighting.
        let is_new_turn = request.conversation.new_request().is_some();
        if !is_new_turn || (system.is_empty() && !has_own_tools) || self.room.memory_tokens == 0 {
            return;
        }
        let (tools, texts) = (toolbox.catalog().digest(), system.iter().map(|m| m.content.as_bytes()));
        if lock(&self.setups).see(Digest::of(texts.clone().chain([&tools.0[..]])), Instant::now()) {
            let system_tokens = texts.map(<[u8]>::len).sum::<usize>() / BYTES_PER_TOKEN;
            let room = self.room.memory_tokens.saturating_sub(system_tokens);
            let plan = Plan::new(toolbox.clone(), system.iter().cloned().collect(), &request.options, room);
            plan.schedule(&self.worker, Chore::WarmRequest);
        }
    }
}

struct Plan {
    toolbox: Arc<Toolbox>,
    /// The system prompt and the options to warm for.
    request: Request,
    /// Start with a throwaway request. It pages the weights in, and caches a list that is offered whole.
    rehearse: bool,
    /// The prefixes yet to be warmed, once the router has listed them.
    prefixes: Option<VecDeque<Warm>>,
    room_tokens: usize,
}

impl Plan {
    fn new(toolbox: Arc<Toolbox>, system: Conversation, options: &Options, room: usize) -> Self {
        let options = Options {
            strategy: options.strategy,
            budget: options.budget,
            max_tokens: 1,
            ..Options::default()
        };
        let request = Request { conversation: system, options };
        Self { toolbox, request, rehearse: false, prefixes: None, room_tokens: room_for_tools(room) }
    }

    fn schedule(mut self, worker: &Worker<Router>, kind: Chore) {
        worker.add_chore(kind, move |router, cancel| match self.step(router, cancel) {
            Ok(progress) => progress,
            Err(RouteError::Cancelled) => Progress::More,
            Err(error) => {
                tracing::warn!("warm-up ended early: {error}");
                Progress::Done
            }
        });
    }

    fn step(&mut self, router: &mut Router, cancel: &Cancel) -> Result<Progress, RouteError> {
        let options = &self.request.options;
        if self.rehearse {
            let request = Request {
                conversation: Conversation::of("Hello"),
                options: Options { is_rehearsal: true, ..options.clone() },
            };
            router.answer(&self.toolbox, &request, Control::new(cancel))?;
            self.rehearse = false;
        }
        let prefixes = match &mut self.prefixes {
            Some(prefixes) => prefixes,
            None => self.prefixes.insert(router.worth_warming(&self.toolbox, options)?.into()),
        };
        let Some(&prefix) = prefixes.front().filter(|_| self.room_tokens > 0) else {
            return Ok(Progress::Done);
        };
        match router.warm(&self.toolbox, prefix, &self.request, cancel) {
            Ok(tokens) => self.room_tokens = self.room_tokens.saturating_sub(tokens),
            // A request that reaches this tool is told so.
            Err(RouteError::BadRequest(_) | RouteError::DoesNotFit { .. }) => {}
            Err(error) => return Err(error),
        }
        prefixes.pop_front();
        Ok(Progress::More)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setups_are_warmed_once_and_ever_new_ones_seldom() {
        let (mut setups, start) = (Setups::new(), Instant::now());
        let mut see = |name: &str, at| setups.see(Digest::of([name]), at);
        assert_eq!(
            ["a", "a", "b", "b", "b", "a"].map(|name| see(name, start)),
            [true, false, false, true, false, false]
        );
        assert!((0..1000).all(|clock| !see(&clock.to_string(), start)));
        assert!(see("new", start + GUESS_EVERY));
    }
}
