//! Reduces names and requests to terms, so that they match whatever their case, inflection or numerals.

use std::ops::Range;

use crate::retrieval::{is_function_word, is_unspaced, terms, words};

/// Speech recognition spells small numbers out, and names seldom do.
const NUMBERS: &str = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen \
    fifteen sixteen seventeen eighteen nineteen twenty";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Term {
    pub stem: String,
    /// A number, or a word such as "the". It counts as a match only after another word of the same name.
    pub is_stop_word: bool,
}

impl Term {
    pub fn is_number(&self) -> bool {
        self.stem.starts_with(char::is_numeric)
    }
}

pub(super) fn phrase(text: &str) -> Vec<Term> {
    split(text).into_iter().map(|(term, _)| term).collect()
}

/// The terms of `text`, each with the bytes that it comes from.
pub(super) fn split(text: &str) -> Vec<(Term, Range<usize>)> {
    let mut all = Vec::new();
    for word in words(text).flat_map(|word| word.split_inclusive(is_unspaced)) {
        let start = word.as_ptr().addr() - text.as_ptr().addr();
        let is_possessive = word == "s" && text[..start].ends_with(['\'', '’']);
        let number = NUMBERS.split(' ').position(|number| number.eq_ignore_ascii_case(word));
        let stem =
            number.or(word.parse().ok()).map(|n| n.to_string()).or_else(|| terms(word).into_iter().next());
        if let Some(stem) = stem.filter(|_| !is_possessive) {
            let is_stop_word = is_function_word(word) || stem.starts_with(char::is_numeric);
            all.push((Term { stem, is_stop_word }, start..start + word.len()));
        }
    }
    all
}
