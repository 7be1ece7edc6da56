//! What a tool does, as far as its hints and the customs of naming tell. Nothing here reads a request.

use super::words::{is_listed, words};
use crate::catalog::Tool;

/// The verbs by which interfaces name an operation that changes nothing.
const READING: &str = "get read list check query find search fetch retrieve show report return status";

impl Tool {
    /// Whether the tool changes nothing: by its hint, or else by its name or its description's first word.
    pub fn only_reads(&self) -> bool {
        let reads = |word: &str| {
            is_listed(word, READING) || word.strip_suffix('s').is_some_and(|verb| is_listed(verb, READING))
        };
        let named = || words(&self.name).chain(words(&self.description).take(1)).any(reads);
        self.hints.read_only.unwrap_or_else(named)
    }
}
