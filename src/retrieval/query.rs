//! What to search for, taken from a conversation. Its size is bounded, whatever the conversation's.

use std::ops::Range;

use super::pieces::without_rejected_alternative;
use super::words::spoken;
use crate::base::text::head;
use crate::catalog::Catalog;
use crate::chat::{Message, Role};

const MAX_REQUEST_BYTES: usize = 1200;
/// Earlier turns are embedded with every request, and more of them measured no better.
const CONTEXT_BYTES: usize = 400;
const TURN_BYTES: usize = 200;
const MAX_TURNS: usize = 8;
const MAX_CALLS: usize = 16;

pub(super) struct Query<'a> {
    /// The last thing that the user said, whole.
    words: &'a str,
    /// What is searched for: those words, cut to size and without a closing ", not ...".
    pub request: String,
    /// The latest of the other turns, in order. System prompts and tool results are left out.
    pub context: String,
    /// The assistant had just asked the user something.
    pub is_reply: bool,
    /// That reply has gone into a call, and the context is only the request that the questions were for.
    pub is_spent: bool,
    /// The tools called since the request, in order.
    pub called_since: Vec<usize>,
    /// The tools of the last exchange before the request that called any, latest first.
    pub called_before: Vec<usize>,
}

impl<'a> Query<'a> {
    pub fn of(messages: &'a [Message], catalog: &Catalog) -> Self {
        let last_of = |role| messages.iter().rposition(|message| message.role == role);
        let position = last_of(Role::User).or(last_of(Role::System)).unwrap_or(0);
        let (before, rest) = messages.split_at(position);
        let (request, since) =
            rest.split_first().map_or(("", rest), |(first, since)| (&first.content, since));
        let mut exchanges = before.rsplit(|message| message.role == Role::User).take(MAX_TURNS);
        let mut called_before =
            exchanges.find_map(|turns| Some(called(turns, catalog)).filter(|tools| !tools.is_empty()));
        called_before.iter_mut().for_each(|tools| tools.reverse());
        let has_results = since.iter().any(|message| message.role == Role::Tool);
        let errand = errand(before).filter(|_| has_results);
        Self {
            words: request.trim(),
            request: without_rejected_alternative(&bounded(request)).to_owned(),
            context: errand.map_or_else(|| context(before, since), |words| head(words, TURN_BYTES).into()),
            is_reply: ends_in_a_question(before),
            is_spent: errand.is_some(),
            called_since: called(since, catalog),
            called_before: called_before.unwrap_or_default(),
        }
    }

    /// The user's own words for a span of `request`, with whatever the search left out of it.
    pub fn own_words(&self, span: Range<usize>) -> &'a str {
        let cut_length = bounded(self.words).len();
        let first_end = head(self.words, MAX_REQUEST_BYTES / 2).len();
        let place = |at: usize| match at {
            _ if at >= self.request.len() => self.words.len(),
            _ if at <= first_end => at,
            _ => self.words.len() - (cut_length - at),
        };
        &self.words[place(span.start)..place(span.end)]
    }
}

/// A long message has its request at one end or the other, around whatever was pasted.
fn bounded(text: &str) -> String {
    let text = text.trim();
    if text.len() <= MAX_REQUEST_BYTES {
        return text.to_owned();
    }
    let tail = &text[text.ceil_char_boundary(text.len() - MAX_REQUEST_BYTES / 2)..];
    format!("{}\n{tail}", head(text, MAX_REQUEST_BYTES / 2))
}

fn ends_in_a_question(turns: &[Message]) -> bool {
    let last = turns.iter().rfind(|message| message.role != Role::System);
    last.is_some_and(|last| last.role == Role::Assistant && last.content.contains(['?', '？', '؟']))
}

/// The request that the assistant has answered with nothing but questions, up to the end of `turns`.
fn errand(turns: &[Message]) -> Option<&str> {
    let mut end = turns.len();
    let requests = turns.iter().enumerate().rev().filter(|(_, turn)| turn.role == Role::User);
    let open = requests.take(MAX_TURNS).map_while(|(at, request)| {
        let answers = &turns[at..std::mem::replace(&mut end, at)];
        let has_acted = answers.iter().any(|turn| turn.role == Role::Tool || !turn.calls.is_empty());
        (ends_in_a_question(answers) && !has_acted).then(|| request.content.trim())
    });
    open.last()
}

fn context(before: &[Message], since: &[Message]) -> String {
    // Calls made before the request say what "it" and "again" mean. Those made since are done with.
    let turns =
        before.iter().map(|turn| (turn, &turn.calls[..])).chain(since.iter().map(|turn| (turn, &[][..])));
    let spoken_turns = turns.rev().filter(|(turn, _)| matches!(turn.role, Role::User | Role::Assistant));
    let mut texts = Vec::new();
    let (mut bytes, mut has_user) = (0, false);
    for (turn, calls) in spoken_turns.take(MAX_TURNS) {
        let names = calls.iter().take(MAX_CALLS).map(|call| spoken(head(&call.name, TURN_BYTES)) + ". ");
        let text = names.collect::<String>() + head(turn.content.trim(), TURN_BYTES);
        let text = head(&text, TURN_BYTES).trim();
        bytes += text.len();
        if bytes > CONTEXT_BYTES && has_user {
            break;
        }
        has_user |= turn.role == Role::User;
        texts.extend((!text.is_empty()).then(|| text.to_owned()));
    }
    texts.reverse();
    texts.join(" ")
}

fn called(messages: &[Message], catalog: &Catalog) -> Vec<usize> {
    let calls = messages.iter().flat_map(|message| &message.calls).take(MAX_CALLS);
    calls.filter_map(|call| catalog.find(&call.name, call.server.as_deref())).collect()
}
