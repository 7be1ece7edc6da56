//! What a tool does, as far as its hints and the customs of naming tell. Nothing here reads a request.

use super::words::{is_listed, words};
use crate::catalog::Tool;

/// The verbs by which interfaces name an operation that changes nothing.
const READING: &str = "get read list check query find search fetch retrieve show view report status";
/// Those for one that changes something. After one of them, "list" or "status" is a noun.
const CHANGING: &str =
    "set add put update change edit create make send post save write clear reset start run";
/// Those for one that brings a machine to rest, and for one that undoes that.
const STOPPING: &str = "stop estop halt abort";
const RESUMING: &str = "release reset clear cancel resume disengage";
/// Those for one that is hard to take back.
const DANGEROUS: &str = "unlock disarm release delete remove erase wipe drop format overwrite kill shutdown \
    poweroff reboot install flash pay transfer purchase ignite fire cut";
/// The whole names that agent libraries give to the tool through which a model hands in its answer.
const ANSWERING: &str = "answer respond response finish done output result";

impl Tool {
    /// Whether the tool changes nothing: by its hint, or else by the verb of its name or its description.
    pub fn only_reads(&self) -> bool {
        let reads = |word: &str| {
            is_listed(word, READING) || word.strip_suffix('s').is_some_and(|verb| is_listed(verb, READING))
        };
        let by_verbs = || {
            let (mut said, first) = (words(&self.description), words(&self.name).next().unwrap_or_default());
            let (verb, object) = (said.next().unwrap_or_default(), said.next().unwrap_or_default());
            // "Returns the level" reads, and "Return to the dock" drives.
            let returns_a_value = is_listed(verb, "return returns") && !is_listed(object, "to home");
            let name_acts = [CHANGING, DANGEROUS, STOPPING].iter().any(|list| is_listed(first, list))
                || first.eq_ignore_ascii_case(verb) && !reads(verb) && !returns_a_value;
            !name_acts && (reads(verb) || returns_a_value || words(&self.name).any(reads))
        };
        self.hints.read_only.unwrap_or_else(by_verbs)
    }

    pub fn stops(&self) -> bool {
        let ends = [words(&self.name).next(), words(&self.name).last()];
        ends.into_iter().flatten().any(|word| is_listed(word, STOPPING)) && !self.is_named(RESUMING)
    }

    pub fn stops_in_an_emergency(&self) -> bool {
        self.stops() && self.is_named("emergency estop e")
    }

    /// Whether it is a stop that must not wait: an emergency's, or any that `--always` keeps at hand.
    pub fn stops_urgently(&self, is_always_offered: bool) -> bool {
        self.stops_in_an_emergency() || is_always_offered && self.stops()
    }

    pub fn is_marked_destructive(&self) -> bool {
        self.hints.destructive == Some(true) && self.hints.read_only != Some(true)
    }

    pub fn looks_dangerous(&self) -> bool {
        let is_said = words(&self.description).take(1).any(|verb| is_listed(verb, DANGEROUS));
        self.is_marked_destructive() || !self.only_reads() && (is_said || self.is_named(DANGEROUS))
    }

    /// Whether a call of it is the model's answer to the user, and no action.
    pub fn takes_the_answer(&self) -> bool {
        let is_final_answer = |text: &str| {
            let mut pairs = words(text).zip(words(text).skip(1));
            pairs.any(|(first, next)| is_listed(first, "final") && is_listed(next, ANSWERING))
        };
        is_listed(&self.name, ANSWERING) || is_final_answer(&self.name) || is_final_answer(&self.description)
    }

    fn is_named(&self, list: &str) -> bool {
        words(&self.name).any(|word| is_listed(word, list))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_noun_in_a_name_does_not_make_a_tool_a_reader() {
        for (name, description, reads) in [
            ("add_to_guest_list", "Put someone on the list.", false),
            ("print_report", "Print the report.", false),
            ("set_status", "Show others that you are away.", false),
            ("return_to_base", "Return to the base.", false),
            ("pump_status", "Whether the pump runs.", true),
            ("guests", "View the guest list.", true),
            ("level", "Returns the tank's level.", true),
            ("gpio_read", "", true),
        ] {
            let tool = Tool::from_value(&json!({"name": name, "description": description})).unwrap();
            assert_eq!(tool.only_reads(), reads, "{name}");
        }
    }
}
