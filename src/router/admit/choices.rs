//! Finds the choices of a call that stand in for something else: a value that the schema does not list.

use serde_json::Value;

use super::draft::Draft;
use super::said;
use super::slots::{Slot, slots};
use crate::catalog;
use crate::chat::{Conversation, Message, Role};
use crate::retrieval::{terms, words};
use crate::router::caller::ValueProbabilities;
use crate::router::record::Reason;

/// A value counts as bent by the grammar if the model gave more than this to what the schema forbids.
const MAX_FORBIDDEN: f32 = 0.5;
/// A choice for a tool that acts, which nobody named, needs this probability.
const MIN_PROBABILITY: f32 = 0.6;
/// Between two values, such as on and off, an unnamed one is a paraphrase far more often than a swap.
const MIN_CHOICES: usize = 3;
const BOUNDS: [&str; 4] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];

pub fn check(draft: &mut Draft, conversation: &Conversation) {
    for slot in slots(draft.tool, &draft.arguments) {
        let Some(value) = slot.value.as_ref().filter(|_| !slot.is_empty()) else { continue };
        let is_bent = draft.forbidden(&slot).is_some_and(|chance| chance > MAX_FORBIDDEN);
        if let Some(choices) = slot.choices() {
            let (chosen, forbidden) = (draft.probability(&slot), draft.forbidden(&slot));
            tracing::debug!("{value} has {chosen:?}, and what was forbidden {forbidden:?}");
            let is_swapped =
                || !draft.is_settled(&slot) && (is_bent || is_unsure(draft, &slot, choices, conversation));
            if !choices.contains(value) || is_swapped() && !is_named(value, choices, conversation) {
                draft.doubt(&slot, Reason::UnlistedValue);
            }
        } else if value.is_number() && BOUNDS.iter().any(|bound| slot.property.get(bound).is_some()) {
            // 50 that was cut to 5 may have been said of something else, so being said does not clear it.
            // A default that was written out although nobody said any number was cut from nothing.
            let says_numbers = |message: &Message| !said::quantities(&message.content).is_empty();
            let is_unasked =
                || slot.property.get("default") == Some(value) && !conversation.iter().any(says_numbers);
            if is_bent && !is_unasked() && !draft.is_settled(&slot)
                || catalog::validate(slot.property, value).is_err()
            {
                draft.doubt(&slot, Reason::OutOfRange);
            }
        }
    }
}

fn is_unsure(draft: &Draft, slot: &Slot, choices: &[Value], conversation: &Conversation) -> bool {
    let is_doubtful = match draft.call.odds {
        // Without probabilities, only the words can tell, and those only where they can be read.
        ValueProbabilities::Unknown => !conversation.request().is_some_and(said::is_in_another_script),
        _ => draft.probability(slot).is_some_and(|chance| chance < MIN_PROBABILITY),
    };
    let is_default = slot.value.as_ref() == slot.property.get("default");
    is_doubtful
        && slot.is_required
        && slot.is_top_level()
        && choices.len() >= MIN_CHOICES
        && !is_default
        && !draft.tool.only_reads()
}

/// Whether a turn has the words that tell `value` from the other choices, in any form.
fn is_named(value: &Value, choices: &[Value], conversation: &Conversation) -> bool {
    let stems = |text: &str| words(text).flat_map(terms).collect::<Vec<_>>();
    let of_value = |value: &Value| stems(&value.as_str().map_or_else(|| value.to_string(), str::to_owned));
    let all: Vec<_> = choices.iter().map(of_value).collect();
    let own = of_value(value);
    let is_telling = |stem: &&String| all.iter().filter(|other| other.contains(stem)).count() == 1;
    conversation.iter().filter(|message| message.role != Role::System).any(|message| {
        let mut heard = stems(&message.content);
        heard.extend(message.calls.iter().flat_map(|call| stems(&call.arguments.to_string())));
        heard.extend(said::quantities(&message.content).iter().map(|said| said.value.to_string()));
        own.iter().all(|stem| heard.contains(stem))
            || own.len() > 1 && own.iter().take(1).filter(is_telling).any(|stem| heard.contains(stem))
    })
}
