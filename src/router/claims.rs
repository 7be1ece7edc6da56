//! Keeps a small model from claiming or promising an action in a reply that makes no call.
//!
//! The start of its text is held back until that can be judged. The test is of English grammar, with the
//! catalog's own verbs, and reads only what the model wrote.

use crate::retrieval::{is_listed, terms, words};

/// A claim shows within this many words.
const WORDS_HELD: usize = 12;
/// Words between a subject and its verb.
const AUXILIARIES: &str = "have ve has will ll am m is are was been being can shall now just already successfully going to \
    go ahead and certainly definitely help you";
/// Verbs of a catalog by which a reply only talks.
const TALKING: &str = "tell say give answer help provide assist show list find check get";

/// Lets text through unless it starts with a claim.
pub struct ClaimFilter<'a> {
    is_verb: &'a dyn Fn(&str) -> bool,
    held: Vec<String>,
    /// `None` until enough has been read.
    is_claim: Option<bool>,
}

impl<'a> ClaimFilter<'a> {
    pub fn new(is_verb: &'a dyn Fn(&str) -> bool) -> Self {
        Self { is_verb, held: Vec::new(), is_claim: None }
    }

    /// Takes the next piece of text, and returns those that may now be sent.
    pub fn push(&mut self, piece: &str) -> Vec<String> {
        self.held.push(piece.into());
        let is_undecided = self.is_claim.is_none() && words(&self.held.concat()).count() <= WORDS_HELD;
        if is_undecided { Vec::new() } else { self.flush() }
    }

    /// Decides on what there is, and returns the pieces that may be sent.
    pub fn flush(&mut self) -> Vec<String> {
        let held = std::mem::take(&mut self.held);
        if held.is_empty() || *self.is_claim.get_or_insert_with(|| claims(&held.concat(), self.is_verb)) {
            Vec::new()
        } else {
            held
        }
    }

    pub fn has_caught_a_claim(&self) -> bool {
        self.is_claim == Some(true)
    }
}

fn claims(text: &str, is_verb: &dyn Fn(&str) -> bool) -> bool {
    let all: Vec<_> = words(text).collect();
    let acts = |word: &str| !is_listed(word, TALKING) && terms(word).iter().any(|stem| is_verb(stem));
    let leads_to_an_action =
        |rest: &[&str]| rest.iter().find(|word| !is_listed(word, AUXILIARIES)).is_some_and(|word| acts(word));
    let is_claim_at = |at: usize| {
        let (word, rest) = (all[at], &all[at + 1..]);
        let next_is = |list| rest.first().is_some_and(|next| is_listed(next, list));
        is_listed(word, "i") && leads_to_an_action(rest)
            || is_listed(word, "is are re") && next_is("now")
            || is_listed(word, "has have") && next_is("been") && leads_to_an_action(rest)
            || word.ends_with("ing")
                && acts(word)
                && all[..at].iter().all(|lead| is_listed(lead, "ok okay sure alright"))
    };
    // The model sometimes reads its own instructions aloud.
    let is_leak = text.contains("<tool") || text.contains("\"arguments\"") || text.contains("XML tags");
    is_leak || all.first().is_some_and(|first| is_listed(first, "done")) || (0..all.len()).any(is_claim_at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_and_promises_are_told_from_refusals_and_small_talk() {
        let is_claim = |text: &str| claims(text, &|stem| ["open", "set", "tell"].contains(&stem));
        for text in
            ["Yes, I can open it for you.", "Great! I've set it.", "You are now in the hall", "Opening it."]
        {
            assert!(is_claim(text), "{text}");
        }
        for text in
            ["I can't open that.", "I did not set it.", "I can tell you a joke.", "Shops open at nine."]
        {
            assert!(!is_claim(text), "{text}");
        }
    }
}
