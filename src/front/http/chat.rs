//! One chat request, whatever its protocol: from admission, through the model thread, to its events.

mod relay;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{self, Stream, StreamExt};
use serde_json::{Value, json};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use self::relay::Relay;
use super::admission::Ticket;
use super::error::ApiError;
use super::tools::{self, Indexing, Offer, ToolList};
use super::{Gateway, compare};
use crate::base::cancel::Cancel;
use crate::catalog::Catalog;
use crate::chat::{Message, Role};
use crate::machine::measure::{Finish, Prefix, Reading, Record, millis};
use crate::router::{Answer, Control, Options, Request, Router, Strategy, ToolChoice};

/// How Open WebUI opens its requests for titles, tags and follow-ups.
const SIDE_TASK: &str = "### Task:";

/// What the client said about calling.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Choice {
    #[default]
    Unstated,
    Auto,
    None,
    Required,
    Named(String),
}

/// What every protocol's request is translated to.
pub struct ChatRequest {
    pub messages: Vec<Message>,
    pub tools: Option<ToolList>,
    pub toolset: Option<String>,
    pub choice: Choice,
    /// Its `tool_choice` is set from `choice`, once the tools are known.
    pub options: Options,
    /// Answer with the full list too.
    pub compare: bool,
    /// Only an upstream server has more than one.
    pub model: Option<String>,
}

pub enum ChatEvent {
    /// The next piece of the reply's text.
    Text(String),
    /// The last event, unless an error is.
    Done(Box<ChatReply>),
}

pub struct ChatReply {
    pub answer: Answer,
    /// For each call, the name that tells its tool from all others, and is understood in history.
    pub labels: Vec<String>,
    pub baseline: Option<Result<Answer, ApiError>>,
}

impl ChatReply {
    fn new(answer: Answer, catalog: &Catalog) -> Self {
        let labels = answer.calls.iter().map(|call| {
            let tool = catalog.find(&call.name, call.server.as_deref());
            tool.map_or(call.name.as_str(), |tool| catalog.label(tool)).to_owned()
        });
        Self { labels: labels.collect(), answer, baseline: None }
    }

    /// The name and arguments of each call, as clients get them.
    pub fn calls(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.labels.iter().zip(self.answer.calls.iter().map(|call| &call.arguments))
    }

    /// What a reply carries under `shortlist`.
    pub fn report(&self) -> Value {
        let mut report = json!(self.answer.record);
        match &self.baseline {
            Some(Ok(baseline)) => report["baseline"] = json!(baseline),
            Some(Err(error)) => report["baseline"] = error.openai_body(),
            None => {}
        }
        report
    }
}

pub type Event = Result<ChatEvent, ApiError>;

/// The events of one request. Dropping them stops its work.
pub struct ChatEvents {
    /// Unbounded so that a slow reader never holds up the model; the context bounds a reply.
    events: UnboundedReceiver<Event>,
    ticket: Option<Ticket>,
}

impl ChatEvents {
    async fn next(&mut self) -> Event {
        let Some(ticket) = &self.ticket else { return self.events.recv().await.ok_or(ApiError::Stopping)? };
        let event = ticket.within(self.events.recv()).await?;
        event.ok_or(if ticket.cancel.is_cancelled() { ApiError::Deadline } else { ApiError::Stopping })?
    }

    /// Waits for the whole reply.
    pub async fn reply(mut self) -> Result<Box<ChatReply>, ApiError> {
        loop {
            if let ChatEvent::Done(reply) = self.next().await? {
                return Ok(reply);
            }
        }
    }

    /// Waits for the first event, so that a request which cannot start still gets an HTTP status.
    pub async fn stream(self) -> Result<impl Stream<Item = Event> + Send, ApiError> {
        let step = |events: Option<Self>| async {
            let mut events = events?;
            let event = events.next().await;
            let rest = matches!(event, Ok(ChatEvent::Text(_))).then_some(events);
            Some((event, rest))
        };
        let (first, rest) = step(Some(self)).await.ok_or(ApiError::Stopping)?;
        Ok(stream::iter([Ok(first?)]).chain(stream::unfold(rest, step)))
    }
}

impl Gateway {
    /// Starts answering `chat`.
    pub async fn chat(self: &Arc<Self>, chat: ChatRequest) -> Result<ChatEvents, ApiError> {
        let (sender, events) = mpsc::unbounded_channel();
        if let Some(reply) = self.fixed_reply(&chat)? {
            let reply = self.run_phrase(reply, &chat).await?;
            self.recorder.record(&reply, &chat.messages, chat.tools.as_ref());
            if !reply.answer.text.is_empty() {
                _ = sender.send(Ok(ChatEvent::Text(reply.answer.text.clone())));
            }
            _ = sender.send(Ok(ChatEvent::Done(reply.into())));
            return Ok(ChatEvents { events, ticket: None });
        }
        let ticket = self.chats.admit()?;
        let (offer, indexing) =
            self.tools.offer(chat.tools.as_ref(), self.offers(), chat.toolset.clone(), &ticket).await?;
        let (tools, compare, model) = (chat.tools.clone(), chat.compare, chat.model.clone());
        let job = Job {
            gateway: self.clone(),
            request: chat.into_request(offer.toolbox.catalog())?,
            offer,
            tools,
            indexing,
            compare,
            arrived: ticket.arrived,
            cancel: ticket.cancel.clone(),
        };
        if self.relays() {
            tokio::spawn(Relay { job, model, deadline: ticket.deadline, events: sender }.run());
        } else {
            self.worker
                .submit(ticket.cancel.clone(), ticket.deadline, move |router| job.run(router, &sender));
        }
        Ok(ChatEvents { events, ticket: Some(ticket) })
    }

    /// The call of a configured phrase, if the request may have it. Nothing is indexed for this.
    fn fixed_reply(&self, chat: &ChatRequest) -> Result<Option<ChatReply>, ApiError> {
        let started = Instant::now();
        let mut said = self.settings.phrases.iter().filter(|phrase| phrase.ends(&chat.messages)).peekable();
        if said.peek().is_none() {
            return Ok(None);
        }
        let served = self.tools.served();
        let joined = chat.tools.as_ref().map(|list| tools::joined(list, served.catalog()));
        let joined = joined.transpose().map_err(ApiError::bad)?;
        let catalog = joined.as_ref().map_or(&**served.catalog(), |(catalog, _)| catalog);
        let allowed = |tool: usize| match &chat.choice {
            _ if !self.tools.is_in_scope(&catalog.tools()[tool], chat.toolset.as_deref()) => false,
            Choice::None => false,
            Choice::Named(name) => catalog.find(name, None) == Some(tool),
            _ => true,
        };
        // Where a client's own tool takes other arguments, the model fills them in.
        let mut calls = said.filter_map(|phrase| phrase.call_in(catalog).ok().flatten());
        let Some((_, call)) = calls.find(|(tool, _)| allowed(*tool)) else { return Ok(None) };
        let mut record = Record {
            id: uuid::Uuid::new_v4().simple().to_string(),
            strategy: "phrase".into(),
            model: self.model.name.clone(),
            device: self.model.device.clone(),
            finish: Finish::ToolCalls,
            catalog_tools: catalog.len(),
            prefix: Prefix::Warm,
            ..Record::default()
        };
        record.latency_ms.total = millis(started.elapsed());
        let answer = Answer { calls: vec![call], text: String::new(), record, reading: None };
        Ok(Some(ChatReply::new(answer, catalog)))
    }
}

impl ChatRequest {
    fn into_request(self, catalog: &Catalog) -> Result<Request, ApiError> {
        let Self { messages, tools, choice, mut options, compare, .. } = self;
        let is_side_task = tools.is_none()
            && messages.last().is_some_and(|m| m.role == Role::User && m.content.starts_with(SIDE_TASK));
        // Such a client did not ask for the served tools, and could do nothing with a call.
        let wants_text = is_side_task || (tools.is_none() && options.format.is_some());
        options.tool_choice = match choice {
            Choice::Unstated if wants_text => ToolChoice::None,
            Choice::Unstated | Choice::Auto => ToolChoice::Auto,
            Choice::None => ToolChoice::None,
            Choice::Required => ToolChoice::Required,
            Choice::Named(name) => ToolChoice::Named(catalog.find(&name, None).ok_or_else(|| {
                ApiError::BadRequest(format!("`tool_choice` names `{name}`, which is not among the tools"))
            })?),
        };
        // A side task's words never come again, so they should not push others out of the cache.
        options.fresh = compare || is_side_task;
        Ok(Request { messages, options })
    }
}

/// A request's work on the model thread.
struct Job {
    gateway: Arc<Gateway>,
    request: Request,
    offer: Offer,
    tools: Option<ToolList>,
    indexing: Option<Indexing>,
    compare: bool,
    arrived: Instant,
    cancel: Cancel,
}

impl Job {
    fn run(self, router: &mut Router, events: &UnboundedSender<Event>) {
        let mut on_text = |text: &str| _ = events.send(Ok(ChatEvent::Text(text.into())));
        match catch_unwind(AssertUnwindSafe(|| self.reply(router, &mut on_text))) {
            Ok(reply) => _ = events.send(reply.map(|reply| ChatEvent::Done(reply.into()))),
            Err(panic) => {
                _ = events.send(Err(ApiError::panicked()));
                resume_unwind(panic);
            }
        }
    }

    fn reply(&self, router: &mut Router, on_text: &mut dyn FnMut(&str)) -> Result<ChatReply, ApiError> {
        let (Self { gateway, request, .. }, toolbox) = (self, &self.offer.toolbox);
        let started = Instant::now();
        let control = Control { cancel: self.cancel.clone(), on_text: Some(on_text) };
        let mut reply = ChatReply::new(router.answer(toolbox, request, control)?, toolbox.catalog());
        self.account(&mut reply.answer, started);
        let had_tools = !reply.answer.record.menu.is_empty();
        if self.compare {
            // Waiting for the sensor keeps either side from being charged for the other.
            reply.answer.settle();
            let mut baseline = compare::baseline(router, toolbox, request, &self.cancel);
            baseline.iter_mut().for_each(Answer::settle);
            reply.baseline = Some(baseline.map_err(ApiError::from));
        }
        gateway.recorder.record(&reply, &request.messages, self.tools.as_ref());
        let is_shortened = had_tools
            && request.options.strategy != Strategy::Full
            && !matches!(request.options.tool_choice, ToolChoice::Named(_));
        if is_shortened {
            gateway.warm_up.after_request(toolbox, request, self.tools.is_some());
            if !self.compare && fastrand::f64() < gateway.settings.compare_rate() {
                compare::when_idle(gateway, toolbox.clone(), request.clone(), reply.answer.clone());
            }
        }
        Ok(reply)
    }

    /// Adds what the request cost before the router `started` on it.
    fn account(&self, answer: &mut Answer, started: Instant) {
        let (record, mut waited) = (&mut answer.record, started - self.arrived);
        record.warnings.splice(..0, self.offer.warnings.iter().cloned());
        record.latency_ms.total = millis(self.arrived.elapsed());
        if let Some(indexing) = &self.indexing {
            waited = waited.saturating_sub(indexing.time);
            record.latency_ms.retrieval += millis(indexing.time);
            record.cpu_ms += millis(indexing.cpu);
            answer.reading = Reading::block([&indexing.reading].into_iter().chain(&answer.reading));
            record.energy = answer.reading.as_ref().and_then(Reading::provisional);
        }
        record.latency_ms.queue = millis(waited);
    }
}
