//! The calls that wait for their user's yes.
//!
//! A chat client sends the whole conversation again, so a question is found by its own words and those of the
//! request that it answered. The calls themselves are kept here, and no later text can change them.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::base::digest::Digest;
use crate::base::sync::lock;
use crate::chat::{Call, Conversation, Message, Role};

/// After this long a yes releases nothing.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// Beyond this many open questions, the oldest is dropped.
const MAX_QUESTIONS: usize = 256;

#[derive(Debug, Default)]
pub struct Pending(Mutex<VecDeque<Question>>);

#[derive(Debug)]
struct Question {
    request: Digest,
    text: String,
    calls: Vec<Call>,
    asked: Instant,
}

impl Pending {
    /// Notes that the reply to `conversation` reads `calls` back in the words `text`.
    pub fn keep(&self, conversation: &Conversation, text: &str, calls: Vec<Call>, asked: Instant) {
        self.push(Digest::of(conversation.request()), text, calls, asked);
    }

    /// Keeps `call` under a new ticket, for a protocol that brings the ticket back with the answer.
    pub fn issue(&self, call: Call, asked: Instant) -> String {
        let ticket = uuid::Uuid::new_v4().to_string();
        self.push(Digest::of([&ticket]), &ticket, vec![call], asked);
        ticket
    }

    /// The call of `ticket`. It is given out only once.
    pub fn redeem(&self, ticket: &str, now: Instant) -> Option<Call> {
        self.remove(now, |question| question.request == Digest::of([ticket]) && question.text == ticket)?
            .pop()
    }

    fn remove(&self, now: Instant, is_it: impl Fn(&Question) -> bool) -> Option<Vec<Call>> {
        let mut questions = lock(&self.0);
        questions.retain(|question| now.duration_since(question.asked) < PATIENCE);
        let at = questions.iter().rposition(is_it)?;
        questions.remove(at).map(|question| question.calls)
    }

    fn push(&self, request: Digest, text: &str, calls: Vec<Call>, asked: Instant) {
        let mut questions = lock(&self.0);
        // A request that is sent again must not earn a second release.
        questions.retain(|old| (old.request, &*old.text) != (request, text));
        if questions.len() == MAX_QUESTIONS {
            questions.pop_front();
        }
        questions.push_back(Question { request, text: text.into(), calls, asked });
    }

    /// The calls whose question the user's new words answer, whatever those say. Each is given out only once.
    pub fn take(&self, conversation: &Conversation, now: Instant) -> Option<Vec<Call>> {
        conversation.new_request()?;
        if lock(&self.0).is_empty() {
            return None;
        }
        let before: Conversation = conversation[..conversation.len() - 1].iter().cloned().collect();
        let request = Digest::of(before.request());
        let replies = || before.since_request().iter().filter(|message| message.role == Role::Assistant);
        let was_asked = |question: &Question| {
            question.request == request && replies().any(|reply| holds(reply, &question.text))
        };
        self.remove(now, was_asked)
    }
}

/// The question may have been sent as text, inside JSON, or in a call that hands in the answer.
fn holds(reply: &Message, question: &str) -> bool {
    let is_in = |value: &Value| {
        value
            .as_object()
            .into_iter()
            .flatten()
            .any(|(_, text)| text.as_str().is_some_and(|text| text.contains(question)))
    };
    reply.content.contains(question)
        || serde_json::from_str(&reply.content).is_ok_and(|value| is_in(&value))
        || reply.calls.iter().any(|call| is_in(&call.arguments))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minutes_silence_drops_the_calls() {
        let (pending, asked, request) = (Pending::default(), Instant::now(), Conversation::of("Open it"));
        let answered =
            request.followed_by([Message::new(Role::Assistant, "Open?"), Message::new(Role::User, "Yes")]);
        let is_found = |seconds| {
            pending.keep(&request, "Open?", Vec::new(), asked);
            pending.take(&answered, asked + Duration::from_secs(seconds)).is_some()
        };
        assert_eq!([59, 60].map(is_found), [true, false]);
    }
}
