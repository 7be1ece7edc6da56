//! Keeps a yes-or-no question from being taken for a command.
//!
//! "Is the valve open?" shares more words with the tool that opens it than with the one that reads it.

use super::Index;
use super::fusion::best;
use super::words::{is_listed, words};

/// Auxiliaries that ask how things stand. "Can", "will" and their kin ask for something to be done.
const OPENERS: &str = "is are was were has does did";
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
            best(scores, LEADERS).into_iter().partition(|&tool| self.catalog().tools()[tool].only_reads());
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
