//! Keeps a yes-or-no question from being taken for a command.
//!
//! "Is the valve open?" shares more words with the tool that opens it than with the one that reads it.

use super::Index;
use super::fusion::best;
use super::words::{is_listed, words};
use crate::catalog::Tool;

/// Auxiliaries that ask how things stand. "Can", "will" and their kin ask for something to be done.
const OPENERS: &str = "is are was were has does did";
/// The verbs by which interfaces name an operation that changes nothing.
const READING: &str = "get read list check query find search fetch retrieve show report return status";
/// Among this many leaders, a tool that reads goes this far ahead of any other that is this like it.
const LEADERS: usize = 5;
const LEAD: f32 = 0.15;
const MIN_SIMILARITY: f32 = 0.4;

impl Index {
    pub(super) fn favour_readers(&self, request: &str, scores: &mut [f32]) {
        if !words(request).next().is_some_and(|first| is_listed(first, OPENERS)) {
            return;
        }
        let (readers, others): (Vec<_>, Vec<_>) =
            best(scores, LEADERS).into_iter().partition(|&tool| only_reads(&self.catalog().tools()[tool]));
        for other in others {
            if let Some(&reader) =
                readers.iter().find(|&&reader| self.similarity(reader, other) > MIN_SIMILARITY)
            {
                scores[reader] = scores[reader].max(scores[other]);
                scores[other] = scores[other].min(scores[reader] - LEAD);
            }
        }
    }
}

/// Whether its name, or the first word of its description, says so.
fn only_reads(tool: &Tool) -> bool {
    let reads = |word: &str| {
        is_listed(word, READING) || word.strip_suffix('s').is_some_and(|verb| is_listed(verb, READING))
    };
    words(&tool.name).chain(words(&tool.description).take(1)).any(reads)
}
