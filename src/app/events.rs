//! What the daemon sends a client while it answers: pieces of text, and then the reply.

use futures_util::stream::{self, Stream, StreamExt};
use tokio::sync::mpsc::UnboundedReceiver;

use super::error::Error;
use super::queue::Ticket;
use super::reply::Reply;
use crate::router::Answer;

pub enum ChatEvent {
    /// The next piece of the reply's text.
    Text(String),
    /// The answer, while its comparison with the full list is still to come.
    Preview(Box<Answer>),
    /// The last event, unless an error is.
    Done(Box<Reply>),
}

pub type Event = Result<ChatEvent, Error>;

/// The events of one request. Dropping them stops its work.
pub struct ChatEvents {
    /// Unbounded so that a slow reader never holds up the model; the context bounds a reply.
    pub(super) events: UnboundedReceiver<Event>,
    /// A fixed phrase needs none.
    pub(super) ticket: Option<Ticket>,
}

impl ChatEvents {
    async fn next(&mut self) -> Event {
        let Some(ticket) = &self.ticket else { return self.events.recv().await.ok_or(Error::Stopping)? };
        ticket.within(self.events.recv()).await?.ok_or_else(Error::panicked)?
    }

    /// Waits for the whole reply.
    pub async fn reply(mut self) -> Result<Box<Reply>, Error> {
        loop {
            if let ChatEvent::Done(reply) = self.next().await? {
                return Ok(reply);
            }
        }
    }

    /// Waits for the first event, so that a request which cannot start still gets an HTTP status.
    pub async fn stream(self) -> Result<impl Stream<Item = Event> + Send, Error> {
        let step = |events: Option<Self>| async {
            let mut events = events?;
            let event = events.next().await;
            let rest = matches!(event, Ok(ChatEvent::Text(_) | ChatEvent::Preview(_))).then_some(events);
            Some((event, rest))
        };
        let (first, rest) = step(Some(self)).await.ok_or(Error::Stopping)?;
        Ok(stream::iter([Ok(first?)]).chain(stream::unfold(rest, step)))
    }
}
