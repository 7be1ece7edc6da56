//! What to search for, taken from a conversation. Its size is bounded, whatever the conversation's.

use super::words::{is_unspaced, words};
use crate::chat::{Message, Role};
use crate::text::head;

const MAX_TEXT_BYTES: usize = 1200;
const MAX_CLAUSES: usize = 8;

pub(super) struct Query {
    /// The last thing that the user said.
    pub request: String,
    /// The parts of the request, if it has several.
    pub clauses: Vec<String>,
    /// The turns before the request.
    pub context: Option<String>,
}

impl Query {
    pub fn of(messages: &[Message]) -> Self {
        let mut said = messages.iter().rev().filter(|message| message.role == Role::User);
        let request =
            said.next().or(messages.last()).map(|message| bounded(&message.content)).unwrap_or_default();
        let context = said.next().map(|message| bounded(&message.content));
        Self { clauses: clauses(&request), request, context }
    }
}

/// A long message has its request at one end or the other, around whatever was pasted.
fn bounded(text: &str) -> String {
    if text.len() <= MAX_TEXT_BYTES {
        return text.trim().to_owned();
    }
    let tail = &text[text.ceil_char_boundary(text.len() - MAX_TEXT_BYTES / 2)..];
    format!("{}\n{tail}", head(text, MAX_TEXT_BYTES / 2))
}

fn clauses(request: &str) -> Vec<String> {
    let parts = [". ", "? ", "; ", " and ", " then "]
        .iter()
        .fold(vec![request], |parts, mark| parts.into_iter().flat_map(|part| part.split(mark)).collect());
    let is_long = |part: &&str| words(part).count() >= 2 || part.contains(is_unspaced);
    let parts: Vec<_> =
        parts.into_iter().filter(is_long).take(MAX_CLAUSES).map(|part| part.trim().to_owned()).collect();
    if parts.len() > 1 { parts } else { Vec::new() }
}
