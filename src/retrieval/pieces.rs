//! Cuts a message wherever a new request could begin. Which pieces are requests is decided by their scores.
//!
//! Punctuation works in any language. The conjunctions and the grammar of a piece's first words are
//! English, and use only closed classes of words, plus the verbs of the catalog at hand.

use std::collections::HashSet;
use std::ops::Range;

use super::words::{is_function_word, is_listed, terms, words};
use crate::catalog::Catalog;

/// Each piece costs a scan of the catalog. The last one takes whatever is left.
const MAX_PIECES: usize = 16;

const CONJUNCTIONS: &str = "and then also plus";
/// Words that only lead into a request.
const LEADS: &str = "and then also plus but so now just please first firstly second secondly third next \
    finally lastly additionally afterwards after that in addition";
const QUESTION_WORDS: &str =
    "what which who when where why how is are can could would will do does did i let";
/// Words that begin a verb's object, and so show that the word before them is a verb.
const OBJECT_WORDS: &str = "the a an my our your its their his her me us it them this that all some any \
    up down on off out back to if whether what how";
const NEGATIONS: &str = "don dont not never no without";

/// What a piece's first words say about it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Opening {
    /// A command or a question.
    Request,
    Unclear,
    /// A value, a circumstance or a prohibition.
    Detail,
}

#[derive(Debug)]
pub(super) struct Piece {
    /// Bytes of the message.
    pub span: Range<usize>,
    pub opening: Opening,
}

/// The stems that the catalog's names and descriptions begin with, which are mostly verbs.
pub(super) struct Verbs(pub HashSet<String>);

impl Verbs {
    pub fn of(catalog: &Catalog) -> Self {
        let texts =
            catalog.tools().iter().flat_map(|tool| [tool.name.rsplit('.').next(), Some(&tool.description)]);
        let first_words: HashSet<&str> = texts.filter_map(|text| words(text?).next()).collect();
        Self(first_words.into_iter().flat_map(terms).collect())
    }

    /// `None` for a piece with nothing in it but leading words.
    fn opening(&self, piece: &str) -> Option<Opening> {
        let mut rest = words(piece).skip_while(|word| is_listed(word, LEADS));
        let (first, second) = (rest.next()?, rest.next().unwrap_or_default());
        // The stemmer knows `using` from `bring`.
        let is_participle = first.ends_with("ing") && terms(first).iter().all(|stem| !stem.ends_with("ing"));
        Some(if is_listed(first, NEGATIONS) || is_listed(second, "not") {
            Opening::Detail
        } else if is_listed(first, QUESTION_WORDS) {
            Opening::Request
        } else if is_function_word(first) || is_participle || first.starts_with(char::is_numeric) {
            Opening::Detail
        } else if is_listed(second, OBJECT_WORDS) || terms(first).iter().any(|stem| self.0.contains(stem)) {
            Opening::Request
        } else {
            Opening::Unclear
        })
    }
}

/// The pieces of `message` in order, or none if it is all one piece.
pub(super) fn pieces(message: &str, verbs: &Verbs) -> Vec<Piece> {
    let mut pieces: Vec<Piece> = Vec::new();
    let (mut start, mut starts_sentence) = (0, true);
    for (end, ends_sentence) in boundaries(message).into_iter().chain([(message.len(), true)]) {
        let Some(opening) = verbs.opening(&message[start..end]) else { continue };
        let joins = pieces.len() == MAX_PIECES || opening == Opening::Detail && !starts_sentence;
        match pieces.last_mut() {
            Some(last) if joins => last.span.end = end,
            _ => pieces.push(Piece { span: start..end, opening }),
        }
        (start, starts_sentence) = (end, ends_sentence);
    }
    if pieces.len() > 1 { pieces } else { Vec::new() }
}

/// A message without a closing ", not ...". That names the very tool that is not wanted.
pub(super) fn without_rejected_alternative(message: &str) -> &str {
    let last = boundaries(message).into_iter().map(|(offset, _)| offset).next_back();
    let is_rejection = |&offset: &usize| {
        words(standalone(&message[offset..])).next().is_some_and(|word| is_listed(word, "not"))
    };
    last.filter(is_rejection).map_or(message, |offset| message[..offset].trim_end_matches(is_joint))
}

/// A run of pieces as a request by itself, without the words and marks that joined it to the others.
pub(super) fn standalone(text: &str) -> &str {
    let mut text = text.trim_matches(is_joint);
    while let Some((first, rest)) = text.split_once(is_joint)
        && is_listed(first, CONJUNCTIONS)
    {
        text = rest.trim_start_matches(is_joint);
    }
    text
}

fn is_joint(c: char) -> bool {
    c.is_whitespace() || ",;，；、".contains(c)
}

/// Each offset outside quotes and brackets where a piece may end, and whether a sentence ends there.
fn boundaries(text: &str) -> Vec<(usize, bool)> {
    let mut found = Vec::new();
    let mut quoted_until = 0;
    for (offset, c) in text.char_indices() {
        if offset < quoted_until {
            continue;
        }
        let after = offset + c.len_utf8();
        let rest = &text[after..];
        if let Some(length) = quotation(&text[..offset], c, rest) {
            quoted_until = after + length;
            continue;
        }
        let is_spaced = rest.starts_with(char::is_whitespace);
        match c {
            ';' | '\n' | '。' | '！' | '？' | '；' => found.push((after, true)),
            '?' | '!' if is_spaced => found.push((after, true)),
            // Before a small letter, a full stop may be an abbreviation's.
            '.' if is_spaced => found.push((after, !rest.trim_start().starts_with(char::is_lowercase))),
            ',' if is_spaced => found.push((after, false)),
            '，' => found.push((after, false)),
            ' ' if rest.split_once(' ').is_some_and(|(word, _)| is_listed(word, CONJUNCTIONS)) => {
                found.push((after, false))
            }
            _ => {}
        }
    }
    found
}

/// If `c` opens a quotation or bracket that closes, the bytes of `rest` up to and with the closing mark.
fn quotation(before: &str, c: char, rest: &str) -> Option<usize> {
    let close = match c {
        // After a letter or digit, these are an apostrophe or inches.
        '"' | '\'' | '`' if !before.ends_with(char::is_alphanumeric) => c,
        '“' => '”',
        '‘' => '’',
        '«' => '»',
        '「' => '」',
        '(' => ')',
        '[' => ']',
        '{' => '}',
        _ => return None,
    };
    let mut ends = rest.match_indices(close).map(|(offset, mark)| offset + mark.len());
    ends.find(|&end| !matches!(close, '\'' | '’') || !rest[end..].starts_with(char::is_alphanumeric))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(message: &str) -> Vec<&str> {
        let pieces = pieces(message, &Verbs(HashSet::new()));
        pieces.into_iter().map(|piece| standalone(&message[piece.span])).collect()
    }

    #[test]
    fn sentences_conjunctions_and_commas_cut() {
        assert_eq!(
            cut("First, feed the cat and then lock the door, dim the lamp. What's the time? 开灯，关门"),
            ["First, feed the cat", "lock the door", "dim the lamp.", "What's the time?", "开灯", "关门"]
        );
    }

    #[test]
    fn a_rejected_alternative_is_dropped() {
        assert_eq!(without_rejected_alternative("Wash the car, not the van."), "Wash the car");
        assert_eq!(without_rejected_alternative("Say \"yes, not no\""), "Say \"yes, not no\"");
    }

    #[test]
    fn values_quotations_and_prohibitions_do_not_cut() {
        for message in [
            "Add 1,000.5 and 40, using the fast method",
            "Turn on the lamp and the fan",
            "Say \"sit down and close the door\" twice",
            "Say 'it's late, close the door' twice",
            "Wash the car and don't wax it",
        ] {
            assert_eq!(cut(message), [""; 0]);
        }
    }
}
