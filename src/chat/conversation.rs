//! A list of messages, with the questions that every stage asks of it answered in one place.

use std::ops::Deref;

use super::message::{Call, Message, Role};

/// "The request" is the last thing that the user said. Calls and their results may follow it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation(Vec<Message>);

impl Conversation {
    /// A conversation that is only this request.
    pub fn of(request: impl Into<String>) -> Self {
        Self(vec![Message::new(Role::User, request)])
    }

    /// The system messages that it starts with.
    pub fn system(&self) -> &[Message] {
        &self[..self.iter().take_while(|message| message.role == Role::System).count()]
    }

    pub fn request(&self) -> Option<&str> {
        self.iter().rfind(|message| message.role == Role::User).map(|request| &*request.content)
    }

    /// The request, if nothing has followed it yet.
    pub fn new_request(&self) -> Option<&str> {
        self.last().filter(|last| last.role == Role::User).map(|request| &*request.content)
    }

    /// Whether only system messages came before the request.
    pub fn is_opening(&self) -> bool {
        self.len() - self.since_request().len() <= self.system().len() + 1
    }

    /// What has followed the request: calls, results and replies.
    pub fn since_request(&self) -> &[Message] {
        self.rsplit(|message| message.role == Role::User).next().unwrap_or_default()
    }

    /// The calls made since the request, in order.
    pub fn calls_made(&self) -> impl DoubleEndedIterator<Item = &Call> {
        self.since_request().iter().flat_map(|message| &message.calls)
    }

    /// The same conversation with other words for its request.
    pub fn with_request(&self, words: &str) -> Self {
        let mut messages = self.0.clone();
        if let Some(request) = messages.iter_mut().rfind(|message| message.role == Role::User) {
            request.content = words.into();
        }
        Self(messages)
    }

    /// The same conversation with one more system message.
    pub fn with_instruction(&self, instruction: &str) -> Self {
        let mut messages = self.0.clone();
        messages.insert(self.system().len(), Message::new(Role::System, instruction));
        Self(messages)
    }

    /// The same conversation, followed by `more`.
    pub fn followed_by(&self, more: impl IntoIterator<Item = Message>) -> Self {
        self.iter().cloned().chain(more).collect()
    }
}

impl Deref for Conversation {
    type Target = [Message];

    fn deref(&self) -> &[Message] {
        &self.0
    }
}

impl FromIterator<Message> for Conversation {
    fn from_iter<I: IntoIterator<Item = Message>>(messages: I) -> Self {
        Self(Vec::from_iter(messages))
    }
}
