//! The sentences that shortlist itself says, and the words that it takes for yes and no.

use anyhow::{Result, bail};
use serde::Deserialize;

use super::template;
use crate::policy::phrases::words;

/// A longer reply is neither a plain yes nor a plain no.
const MAX_REPLY_BYTES: usize = 200;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Wording {
    pub not_allowed: String,
    pub partly_allowed: String,
    pub unsure: String,
    missing: String,
    pub unlisted: String,
    pub out_of_range: String,
    pub other_steps: String,
    pub incomplete: String,
    pub nothing_done: String,
    failure: String,
    confirm: String,
    pub dropped: String,
    /// What stands between two parameters, between two calls, and between the ends of a range.
    pub and: String,
    pub then: String,
    pub to: String,
    yes: Vec<String>,
    no: Vec<String>,
    /// Words that may stand beside a yes or a no, and decide nothing.
    courtesies: Vec<String>,
}

impl Default for Wording {
    fn default() -> Self {
        let list = |phrases: &str| phrases.split(", ").map(String::from).collect();
        Self {
            not_allowed: "I am not allowed to do that.".into(),
            partly_allowed: "I am not allowed to do part of that.".into(),
            unsure: "I am not sure enough of what you want. Could you put it another way?".into(),
            missing: "What should I use for {parameters}?".into(),
            unlisted: "There is no such choice.".into(),
            out_of_range: "That is out of range.".into(),
            other_steps: "I have done none of the steps.".into(),
            incomplete: "One of those steps is beyond me, so I have done none of them.".into(),
            nothing_done: "I did not take that as an order that I can carry out now, so I have done nothing."
                .into(),
            failure: "That failed, at {call}: {error}".into(),
            confirm: "Please confirm: {call}. Yes or no?".into(),
            dropped: "All right, I have not done it.".into(),
            and: "and".into(),
            then: "then".into(),
            to: "to".into(),
            yes: list(
                "yes, yeah, yep, ok, okay, sure, confirm, confirmed, i confirm, affirmative, go ahead, do it, \
                 please do, i'm sure, i am sure",
            ),
            no: list(
                "no, nope, cancel, cancel that, don't, do not, don't do it, never mind, leave it, not now",
            ),
            courtesies: list("please, thanks, thank you"),
        }
    }
}

impl Wording {
    /// Refuses a sentence that names what it will not be given, or leaves out what the user must hear.
    pub(super) fn check(&self) -> Result<()> {
        let sentences: [(_, _, &[_], _); 3] = [
            ("missing", &self.missing, &["parameters"], Some("parameters")),
            ("confirm", &self.confirm, &["call"], Some("call")),
            ("failure", &self.failure, &["call", "error"], None),
        ];
        for (key, sentence, known, needed) in sentences {
            if let Some(name) = template::names(sentence).find(|name| !known.contains(name)) {
                bail!("the message `{key}` has {{{name}}}, but is given only {known:?}");
            }
            if let Some(name) = needed.filter(|name| template::names(sentence).all(|own| own != *name)) {
                bail!("the message `{key}` must hold {{{name}}}");
            }
        }
        Ok(())
    }

    pub fn missing(&self, parameters: &str) -> String {
        template::fill(&self.missing, |_| Some(parameters.into())).unwrap_or_default()
    }

    pub fn confirm(&self, call: &str) -> String {
        template::fill(&self.confirm, |_| Some(call.into())).unwrap_or_default()
    }

    pub fn failure(&self, call: &str, error: &str) -> String {
        let value = |name: &str| Some(if name == "call" { call } else { error }.into());
        template::fill(&self.failure, value).unwrap_or_default()
    }

    /// A reply that confirms, and one that declines.
    pub fn yes_and_no(&self) -> [Option<&String>; 2] {
        [self.yes.first(), self.no.first()]
    }

    /// Whether the reply is a yes and nothing else. "Yes?" is none.
    pub fn is_yes(&self, reply: &str) -> bool {
        !reply.contains(['?', '？', '؟']) && self.is_only(reply, &self.yes)
    }

    pub fn is_no(&self, reply: &str) -> bool {
        self.is_only(reply, &self.no)
    }

    fn is_only(&self, reply: &str, phrases: &[String]) -> bool {
        if reply.len() > MAX_REPLY_BYTES {
            return false;
        }
        let (said, mut at, mut has_phrase) = (words(reply), 0, false);
        while at < said.len() {
            let longest = |phrases: &[String]| {
                let fitting =
                    phrases.iter().map(|phrase| words(phrase)).filter(|own| said[at..].starts_with(own));
                fitting.map(|own| own.len()).max().filter(|&length| length > 0)
            };
            let phrase = longest(phrases);
            let Some(length) = phrase.or_else(|| longest(&self.courtesies)) else { return false };
            (at, has_phrase) = (at + length, has_phrase || phrase.is_some());
        }
        has_phrase
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_yes_is_one() {
        let wording = Wording::default();
        for reply in ["yes", "Yes, please.", "OK, go ahead!", "please do"] {
            assert!(wording.is_yes(reply), "{reply}");
        }
        for reply in ["", "please", "Yes?", "yeah, no", "yes, but the back one", "don't do it", "not sure"] {
            assert!(!wording.is_yes(reply), "{reply}");
        }
    }
}
