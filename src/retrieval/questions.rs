//! Keeps a yes-or-no question from being taken for a command.
//!
//! "Is the valve open?" shares more words with the tool that opens it than with the one that reads it.

use super::words::{is_listed, words};
use crate::catalog::Catalog;

/// Auxiliaries that ask how things stand. "Can", "will" and their kin ask for something to be done.
const OPENERS: &str = "is are was were has does did";
/// The verbs by which interfaces name an operation that changes nothing.
const READING: &str = "get read list check query find search fetch retrieve show report return status";
/// What is left of the score of a tool that is not named so.
const DISCOUNT: f32 = 0.7;

/// For each tool, whether its name or the first word of its description says that it only reads.
pub(super) struct Readers(Vec<bool>);

impl Readers {
    pub fn of(catalog: &Catalog) -> Self {
        let reads = |word: &str| {
            is_listed(word, READING) || word.strip_suffix('s').is_some_and(|verb| is_listed(verb, READING))
        };
        let tools = catalog.tools().iter();
        Self(tools.map(|tool| words(&tool.name).chain(words(&tool.description).take(1)).any(reads)).collect())
    }

    pub fn favour(&self, request: &str, scores: &mut [f32]) {
        if words(request).next().is_some_and(|first| is_listed(first, OPENERS)) {
            let others = scores.iter_mut().zip(&self.0).filter(|(score, reads)| !**reads && **score > 0.0);
            others.for_each(|(score, _)| *score *= DISCOUNT);
        }
    }
}
