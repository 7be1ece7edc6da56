//! Finds the values of a call that the user did not give.

use serde_json::{Value, json};

use super::draft::Draft;
use super::said;
use super::slots::{Slot, slots};
use crate::catalog::{self, Tool};
use crate::chat::{Conversation, Message, Role};
use crate::retrieval::{is_function_word, words};
use crate::router::caller::{ProposedCall, ValueProbabilities};
use crate::router::record::Reason;

/// The probability below which a value that nobody said counts as a guess: for free text, and for a
/// choice among few.
const MIN_TEXT_PROBABILITY: f32 = 0.85;
const MIN_CHOICE_PROBABILITY: f32 = 0.4;
/// The same for free text that the model need not have written: it is optional, or `null` was allowed.
const MIN_UNFORCED_PROBABILITY: f32 = 0.4;

/// Whether the call lacks a required value, or holds one that was made up.
pub fn is_unfounded(call: &ProposedCall, tool: &Tool, conversation: &Conversation) -> bool {
    let mut draft = Draft::new(tool, call);
    missing(&mut draft);
    guessed(&mut draft, conversation);
    draft.has_doubts() || !draft.dropped.is_empty()
}

/// Questions each required value that is `null`, or puts its default there. A tuned model writes `null` for
/// what it was not told.
pub fn missing(draft: &mut Draft) {
    for mut slot in slots(draft.tool, &draft.arguments) {
        // For a parameter without a type, `null` still means that the value is missing.
        let takes = |value: Value| catalog::validate(slot.property, &value).is_ok();
        let takes_null = || takes(Value::Null) && !(takes(json!([])) && takes(json!(true)));
        let is_known = slot.is_top_level() || slot.property["type"].is_string();
        if slot.is_required && is_known && slot.value == Some(Value::Null) && !takes_null() {
            match slot.property.get("default").filter(|default| !default.is_null()) {
                Some(default) => slot.set(&mut draft.arguments, Some(default.clone())),
                None => draft.doubt(&slot, Reason::MissingValue),
            }
        }
    }
}

/// Questions the values that a local model seems to have made up, or leaves them out if they are optional.
///
/// Absence from the conversation is not enough: "Apple" rightly gives "AAPL". But the model is sure of
/// such a value, and less so of a name that it invents. A stock model invents numbers with full conviction,
/// so those are told by whether any quantity was spoken at all.
pub fn guessed(draft: &mut Draft, conversation: &Conversation) {
    let is_stock = matches!(draft.call.odds, ValueProbabilities::Stock(_));
    let is_local = is_stock || matches!(draft.call.odds, ValueProbabilities::Tuned(_));
    for mut slot in slots(draft.tool, &draft.arguments) {
        let Some(value) = slot.value.as_ref().filter(|_| !draft.is_settled(&slot)) else { continue };
        let is_due = slot.is_required && slot.property.get("default").is_none();
        let is_guess = match value {
            _ if value == "" && is_local && is_due && slot.choices().is_none() => true,
            // Only a tuned model may decline an object's member, and no model an item of an array.
            _ if !slot.is_top_level() && (is_stock || !slot.pointer.ends_with(&slot.name)) => false,
            _ if is_stock && is_due => is_forced_guess(draft, &slot, value, conversation),
            Value::String(text) => is_unforced_guess(draft, &slot, text, conversation),
            _ => false,
        };
        if !is_guess || was_said(value, conversation) {
            continue;
        }
        if slot.is_required {
            draft.doubt(&slot, Reason::MissingValue);
        } else {
            draft.leave_out(&mut slot);
        }
    }
}

/// For a value that the grammar made a stock model write.
fn is_forced_guess(draft: &Draft, slot: &Slot, value: &Value, conversation: &Conversation) -> bool {
    let below = |least: f32| draft.probability(slot).is_some_and(|chance| chance < least);
    let is_bound = [&slot.property["minimum"], &slot.property["maximum"]].contains(&value);
    match value {
        _ if is_bound || slot.choices().is_some() => below(MIN_CHOICE_PROBABILITY),
        Value::Number(_) => {
            speaks_of_quantity(conversation).map_or_else(|| below(MIN_CHOICE_PROBABILITY), |spoken| !spoken)
        }
        _ => below(MIN_TEXT_PROBABILITY),
    }
}

/// For text that the model need not have written. Figures, as in a time, may stand for a quantity said in words.
fn is_unforced_guess(draft: &Draft, slot: &Slot, text: &str, conversation: &Conversation) -> bool {
    draft.probability(slot).is_some_and(|chance| chance < MIN_UNFORCED_PROBABILITY)
        && slot.choices().is_none()
        && slot.property["default"] != text
        && (text.contains(char::is_alphabetic) || speaks_of_quantity(conversation) == Some(false))
}

/// Whether the conversation has digits or a word for a quantity. `None` if it does not look English.
fn speaks_of_quantity(messages: &[Message]) -> Option<bool> {
    let turns = || messages.iter().filter(|message| message.role != Role::System);
    let spoken: Vec<&str> = turns().flat_map(|message| words(&message.content)).collect();
    let is_english = spoken.iter().all(|word| word.is_ascii())
        && 4 * spoken.iter().filter(|word| is_function_word(word)).count() >= spoken.len();
    if turns().any(|turn| !said::quantities(&turn.content).is_empty()) {
        Some(true)
    } else {
        is_english.then_some(false)
    }
}

/// Whether a number, or any word of a string, occurs in the conversation. Other values are taken on trust.
fn was_said(value: &Value, messages: &[Message]) -> bool {
    let text_of = |message: &Message| {
        let calls = message.calls.iter().map(|call| call.arguments.to_string());
        calls.chain([message.content.clone()]).collect::<Vec<_>>().join(" ").to_lowercase()
    };
    let conversation: Vec<String> = messages.iter().map(text_of).collect();
    let text = match value {
        Value::String(text) => text.to_lowercase(),
        Value::Number(number) => {
            let number = number.as_f64().unwrap_or_default().abs();
            return conversation.iter().any(|turn| said::digits(turn).contains(&number));
        }
        _ => return true,
    };
    let mut words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.any(|word| conversation.iter().any(|turn| turn.contains(word)))
}
