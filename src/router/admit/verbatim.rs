//! Puts the user's own characters back where a model has copied them inexactly.
//!
//! It never changes what a model may have meant: another spelling of a name, a date's format, or capitals.

use std::ops::Range;

use serde_json::Value;
use strsim::normalized_damerau_levenshtein as likeness;
use unicode_normalization::UnicodeNormalization;

use super::draft::Draft;
use super::slots::slots;
use crate::chat::{Conversation, Role};
use crate::router::record::Reason;

/// Longer texts are not compared, since that takes quadratic time.
const MAX_BYTES: usize = 4000;
const TURNS_READ: usize = 4;
/// A value that is this like a quotation or an identifier is a copy of it.
const MIN_LIKENESS: f64 = 0.75;
const MIN_IDENTIFIER_BYTES: usize = 7;
const PAIRS: [(char, char); 8] =
    [('"', '"'), ('“', '”'), ('«', '»'), ('„', '“'), ('「', '」'), ('(', ')'), ('[', ']'), ('{', '}')];
const QUOTE_PAIRS: usize = 5;

pub fn restore(draft: &mut Draft, conversation: &Conversation) {
    let turns = conversation.iter().rev().filter(|message| message.role == Role::User).take(TURNS_READ);
    let turns: Vec<_> =
        turns.map(|turn| turn.content.as_str()).filter(|text| text.len() <= MAX_BYTES).collect();
    let written = draft.arguments.to_string();
    // An identifier that a result or the system prompt holds was not copied from the user.
    let is_known = |text: &str| conversation.iter().any(|message| message.content.contains(text));
    let identifier = |text: &str| {
        let free = turns.iter().flat_map(|turn| identifiers(turn)).filter(|own| !written.contains(own));
        only(free.filter(|own| is_copy_of_identifier(text, own))).filter(|_| !is_known(text))
    };
    for mut slot in slots(draft.tool, &draft.arguments).into_iter().filter(|slot| slot.choices().is_none()) {
        let exact = match &slot.value {
            Some(Value::String(text)) if text.len() <= MAX_BYTES => {
                let text = without_stray_end(text, &is_known);
                let spoken =
                    turns.iter().find_map(|turn| quotation(text, turn).or_else(|| passage(text, turn)));
                Some(Value::from(spoken.or_else(|| identifier(text)).unwrap_or(text)))
            }
            Some(Value::Number(number))
                if number.is_f64() && slot.takes("integer") && !slot.takes("number") =>
            {
                // Beyond 64 bits, an integer has lost digits on its way here.
                if number.as_f64().is_some_and(|number| number.abs() >= i64::MAX as f64) {
                    draft.doubt(&slot, Reason::OutOfRange);
                }
                None
            }
            Some(Value::Number(number)) => {
                identifier(&number.to_string()).and_then(|own| own.parse::<u64>().ok()).map(Value::from)
            }
            _ => None,
        };
        let is_better = |exact: &Value| {
            Some(exact) != slot.value.as_ref() && crate::catalog::validate(slot.property, exact).is_ok()
        };
        if let Some(exact) = exact.filter(is_better) {
            slot.set(&mut draft.arguments, Some(exact));
        }
    }
}

fn only<'a>(mut found: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    found.next().filter(|first| found.all(|other| other == *first))
}

/// A model that forgets that it is inside a string closes the call's object there.
fn without_stray_end<'a>(text: &'a str, is_known: &dyn Fn(&str) -> bool) -> &'a str {
    let before = text.split_once('}').map(|(before, _)| before);
    before.filter(|before| !before.is_empty() && !before.contains('{') && !is_known(text)).unwrap_or(text)
}

/// The letters and digits in lower case and without accents, each with the bytes that it came from.
fn letters(text: &str) -> Vec<(char, Range<usize>)> {
    let of_char = |(at, c): (usize, char)| {
        let plain = c.nfkd().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase);
        plain.map(move |letter| (letter, at..at + c.len_utf8()))
    };
    text.char_indices().flat_map(of_char).collect()
}

fn folded(text: &str) -> String {
    letters(text).into_iter().map(|(letter, _)| letter).collect()
}

/// The quotation of `turn` that `text` is a near copy of.
fn quotation<'a>(text: &str, turn: &'a str) -> Option<&'a str> {
    let within = |&(open, close): &(char, char)| {
        let mut rest = turn;
        std::iter::from_fn(move || {
            let quoted;
            (quoted, rest) = rest.split_once(open)?.1.split_once(close)?;
            Some(quoted.trim())
        })
    };
    let quotations: Vec<_> = PAIRS[..QUOTE_PAIRS].iter().flat_map(within).collect();
    let copy = folded(text);
    // A part of a quotation, or a name in another style, may be meant. A sentence with other letters is not.
    let is_source = |quoted: &&str| {
        let own = folded(quoted);
        let is_sentence = text.contains(' ') && quoted.contains(' ');
        if own == copy {
            is_sentence || !quoted.is_ascii()
        } else {
            is_sentence && !turn.contains(text) && likeness(&own, &copy) >= MIN_LIKENESS
        }
    };
    only(quotations.iter().copied().filter(is_source))
        .filter(|_| !copy.is_empty() && !quotations.contains(&text))
}

/// The stretch of `turn` with the letters of `text`, if that has accents, signs or quotes which `text` lost.
fn passage<'a>(text: &str, turn: &'a str) -> Option<&'a str> {
    let (copy, all) = (letters(text), letters(turn));
    let is_copied = |window: &&[(char, Range<usize>)]| {
        let starts_a_word = !turn[..window[0].1.start].ends_with(|c: char| c.is_ascii_alphanumeric());
        starts_a_word && window.iter().map(|letter| letter.0).eq(copy.iter().map(|letter| letter.0))
    };
    let window = all.windows(copy.len().max(1)).find(is_copied)?;
    let (mut start, mut end) = (window[0].1.start, window[window.len() - 1].1.end);
    let run = |from: usize, is_in: fn(char) -> bool| {
        from + turn[from..].find(|c| !is_in(c)).unwrap_or(turn.len() - from)
    };
    // The model stopped before an accented letter, or left out the emoji at the end.
    let is_accented = |c: char| ('\u{c0}'..='\u{36f}').contains(&c);
    if turn[end..].starts_with(is_accented) {
        end = run(end, |c| c.is_alphabetic() || ('\u{300}'..='\u{36f}').contains(&c));
    }
    if turn[end..].starts_with(|c: char| c.is_ascii_alphanumeric()) {
        return None;
    }
    let tail = turn[end..].trim_end();
    let is_pictograph = |c: char| c >= '\u{1f000}' || ('\u{2600}'..='\u{27bf}').contains(&c);
    if text.contains(' ')
        && tail.contains(is_pictograph)
        && !tail.contains(|c: char| c.is_alphanumeric() || c == '"')
    {
        end += tail.len();
    }
    // Brackets and quotes that open inside it close with it.
    let surplus = |range: Range<usize>, (open, close): (char, char)| {
        let count = |mark| turn[range.clone()].matches(mark).count() as isize;
        if open == close { count(open) % 2 } else { count(open) - count(close) }
    };
    while let Some(next) = turn[end..].chars().next()
        && PAIRS.iter().any(|&pair| pair.1 == next && surplus(start..end, pair) > 0)
    {
        end += next.len_utf8();
    }
    while let Some(last) = turn[..start].chars().next_back()
        && PAIRS.iter().any(|&pair| pair.0 == last && surplus(start..end, pair) != 0)
    {
        start -= last.len_utf8();
    }
    let found = &turn[start..end];
    let is_lost =
        |c: char| (!c.is_ascii() || c == '"') && !text.to_lowercase().contains(&c.to_lowercase().to_string());
    (found.contains(is_lost) && PAIRS.iter().all(|&pair| surplus(start..end, pair) == 0)).then_some(found)
}

/// Addresses, and long words with digits in them.
fn identifiers(turn: &str) -> impl Iterator<Item = &str> {
    let tokens = turn.split_whitespace().map(|token| token.trim_matches(|c: char| !c.is_alphanumeric()));
    let is_code = |token: &str| {
        token.contains(|c: char| c.is_ascii_digit()) && token.chars().all(char::is_alphanumeric)
    };
    tokens.filter(move |token| token.len() >= MIN_IDENTIFIER_BYTES && (token.contains('@') || is_code(token)))
}

fn is_copy_of_identifier(text: &str, own: &str) -> bool {
    let is_same_kind = text.contains('@') == own.contains('@') && !text.contains(' ');
    let has_only_letters = own.contains('@') || text.chars().all(char::is_alphanumeric);
    is_same_kind && has_only_letters && folded(text) != folded(own) && likeness(text, own) >= MIN_LIKENESS
}
