//! Gives a number the sign of the direction that was said, where an overlay lists the words for each.
//!
//! A small model copies "90 degrees" well, but guesses whether "left" is plus or minus.

use super::draft::Draft;
use super::slots::slots;
use crate::chat::Conversation;
use crate::policy::phrase_words;
use crate::router::record::Reason;

pub fn apply(drafts: &mut [Draft], conversation: &Conversation) {
    let heard = phrase_words(conversation.request().unwrap_or_default());
    let names: Vec<_> = drafts.iter().map(|draft| draft.call.name.clone()).collect();
    for (at, draft) in drafts.iter_mut().enumerate() {
        let Some(declared) = draft.tool.declared() else { continue };
        let made = conversation.calls_made().filter(|call| call.name == names[at]).count();
        let count = |names: &[String]| made + names.iter().filter(|name| **name == draft.call.name).count();
        let (earlier, all) = (count(&names[..at]), count(&names));
        for mut slot in slots(draft.tool, &draft.arguments) {
            let (Some(words), Some(number)) = (declared.signs.get(&slot.pointer), slot.number()) else {
                continue;
            };
            let said = directions(&heard, words);
            // With several directions, each call of the tool takes its own, in order.
            let is_negative = match said.first() {
                None => continue,
                Some(first) if said.iter().all(|other| other == first) => *first,
                Some(_) if said.len() == all => said[earlier],
                Some(_) => {
                    draft.doubt(&slot, Reason::MissingValue);
                    continue;
                }
            };
            if number != 0.0 && (number < 0.0) != is_negative {
                let whole = slot.value.as_ref().and_then(|value| value.as_i64()?.checked_neg());
                slot.set(&mut draft.arguments, Some(whole.map_or((-number).into(), Into::into)));
            }
        }
    }
}

/// For each direction in `heard`, whether it is the negative one. "Counter clockwise" is not also "clockwise".
fn directions(heard: &[String], phrases: &[(String, bool)]) -> Vec<bool> {
    let phrases: Vec<_> = phrases.iter().map(|(phrase, sign)| (phrase_words(phrase), *sign)).collect();
    let (mut found, mut rest) = (Vec::new(), heard);
    while !rest.is_empty() {
        let fitting = phrases.iter().filter(|(words, _)| !words.is_empty() && rest.starts_with(words));
        let longest = fitting.max_by_key(|(words, _)| words.len());
        found.extend(longest.map(|&(_, is_negative)| is_negative));
        rest = &rest[longest.map_or(1, |(words, _)| words.len())..];
    }
    found
}
