//! Adds up the records of a request's several replies.

use super::record::{HandoverReason, Prefix, Record, Step};

impl Record {
    /// Adds one step of a request whose calls are run. The first gives the id and the strategy.
    pub fn add_step(&mut self, cost: Self, is_guess: bool) {
        let step = Step {
            model: cost.model.clone(),
            strategy: cost.strategy.clone(),
            menu: cost.menu.clone(),
            prompt_tokens: cost.prompt_tokens,
            cached_tokens: cost.cached_tokens,
            completion_tokens: cost.completion_tokens,
            latency_ms: cost.latency_ms,
            guess: is_guess,
            calls: Vec::new(),
        };
        if self.steps.is_empty() {
            *self = cost;
        } else {
            self.add(cost);
        }
        self.steps.push(step);
    }

    /// Adds the cost of a later reply, which also gives the finish.
    pub fn add(&mut self, cost: Self) {
        if self.prompt_tokens == 0 || cost.prefix == Prefix::Cold {
            self.prefix = cost.prefix;
        }
        if self.call_format.is_empty() {
            (self.model, self.call_format) = (cost.model.clone(), cost.call_format.clone());
            self.upstream.clone_from(&cost.upstream);
        }
        if let Some(handover) = &cost.handover {
            (self.model, self.upstream) = (cost.model.clone(), cost.upstream.clone());
            if self.handover.as_ref().is_none_or(|earlier| earlier.reason == HandoverReason::Text) {
                self.handover = Some(handover.clone());
            }
        }
        self.finish = cost.finish;
        self.withheld.extend_from_slice(&cost.withheld);
        self.pending.extend_from_slice(&cost.pending);
        self.full_prompt_tokens += cost.full_prompt_tokens;
        self.prompt_tokens += cost.prompt_tokens;
        self.cached_tokens += cost.cached_tokens;
        self.completion_tokens += cost.completion_tokens;
        self.evaluated_tokens += cost.evaluated_tokens;
        self.passes += cost.passes;
        self.latency_ms.queue += cost.latency_ms.queue;
        self.latency_ms.retrieval += cost.latency_ms.retrieval;
        self.latency_ms.prefill += cost.latency_ms.prefill;
        self.latency_ms.decode += cost.latency_ms.decode;
        self.rewritten |= cost.rewritten;
        self.merge_lists(cost);
    }

    /// Adds the tools and warnings of `other` that are new.
    pub fn merge_lists(&mut self, other: Self) {
        extend_distinct(&mut self.menu, other.menu);
        extend_distinct(&mut self.considered, other.considered);
        extend_distinct(&mut self.warnings, other.warnings);
        self.menu_tokens = self.menu_tokens.max(other.menu_tokens);
    }
}

fn extend_distinct(list: &mut Vec<String>, more: Vec<String>) {
    let mut seen: std::collections::HashSet<_> = list.iter().cloned().collect();
    list.extend(more.into_iter().filter(|item| seen.insert(item.clone())));
}
