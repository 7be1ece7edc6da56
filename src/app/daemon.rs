//! A chat request to the daemon, whatever its protocol: from its place in the queue to its entry in the log.
//!
//! Whatever a request leaves in memory is bounded, and no request can stop the daemon.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::mpsc;

use super::error::Error;
use super::events::{ChatEvent, ChatEvents};
use super::hidden::HiddenTurns;
use super::queue::Queue;
use super::recorder::Recorder;
use super::reply::{Compare, Job, Reply};
use super::request_tools::{RequestTools, ResolvedTools};
use super::serve_settings::ServeSettings;
use super::service::{Service, with_full_list};
use super::tool_list::ToolList;
use super::warm_up::{Room, WarmUp};
use super::worker::{Chore, Progress};
use crate::machine::measure::{Reading, millis};
use crate::router::{Answer, Request, RouteError, Strategy, ToolChoice, Toolbox};

/// The most searches and embedding requests in progress or waiting.
const MAX_LOOKUPS: usize = 32;
/// How long an answer waits for its entry in the log. A fixed phrase may be an emergency stop, so it waits less.
const LOG_PATIENCE: Duration = Duration::from_secs(1);
const PHRASE_LOG_PATIENCE: Duration = Duration::from_millis(50);

pub struct Daemon {
    pub service: Service,
    pub chats: Queue,
    pub lookups: Queue,
    pub request_tools: Arc<RequestTools>,
    pub recorder: Recorder,
    pub started: jiff::Timestamp,
    warm_up: WarmUp,
    hidden: HiddenTurns,
    compare_rate: f64,
}

/// What every protocol's request is translated to.
pub struct ChatRequest {
    pub request: Request,
    pub tools: Option<ToolList>,
    pub toolset: Option<String>,
    /// Answer with the full list too.
    pub compare: bool,
    /// The client did not ask for the served tools and could do nothing with a call, so only a phrase gets one.
    pub wants_text: bool,
}

impl Daemon {
    pub fn new(service: Service, recorder: Recorder, settings: &ServeSettings) -> Self {
        let (model, meter) = (&service.model, service.meter.clone());
        let room = if settings.warms_up() { model.room } else { Room::default() };
        Self {
            chats: Queue::new(settings.queue(), settings.timeout(), &model.worker),
            lookups: Queue::new(MAX_LOOKUPS, settings.timeout(), &model.worker),
            request_tools: RequestTools::new(service.served.clone(), model.planner.clone(), meter).into(),
            warm_up: WarmUp::new(&model.worker, room),
            hidden: HiddenTurns::default(),
            compare_rate: settings.compare_rate(),
            started: jiff::Timestamp::now(),
            recorder,
            service,
        }
    }

    /// Counts and warms the served tools. It is called at the start, and whenever they have changed.
    pub fn prepare_tools(&self) -> Result<()> {
        let Service { model, served, options, .. } = &self.service;
        let tools = served.current();
        model.planner.catalog_tokens(&tools.without_client_tools)?;
        tracing::info!("serving {} tools with {}", tools.all.catalog().len(), model.profile.model);
        self.warm_up.catalog(tools.without_client_tools, options);
        Ok(())
    }

    /// Starts answering `chat`.
    pub async fn chat(self: &Arc<Self>, mut chat: ChatRequest) -> Result<ChatEvents, Error> {
        let (sender, events) = mpsc::unbounded_channel();
        // Names matter only where a server's tool could be run in place of the client's.
        let own = chat.tools.as_ref().filter(|_| self.service.served.executor().is_some());
        let clients_tools =
            own.map(ToolList::names).transpose().map_err(Error::bad_request)?.unwrap_or_default();
        let job = Job { clients_tools, ..Job::default() };
        if let Some(reply) = self.phrase(&chat, &job).await? {
            let entry = self.recorder.record(&reply, &chat.request.conversation, chat.tools.as_ref());
            entry.written_within(PHRASE_LOG_PATIENCE).await;
            let text = Some(reply.answer.text.clone()).filter(|text| !text.is_empty());
            text.map(ChatEvent::Text).into_iter().for_each(|event| _ = sender.send(Ok(event)));
            _ = sender.send(Ok(ChatEvent::Done(reply.into())));
            return Ok(ChatEvents { events, ticket: None });
        }
        if chat.wants_text {
            chat.request.options.tool_choice = ToolChoice::None;
        }
        let (ticket, served) = (self.chats.enter()?, self.service.served.current());
        let (list, toolset) = (chat.tools.as_ref(), chat.toolset.clone());
        let offered = self
            .request_tools
            .offer(list, served.without_client_tools, served.beside_client_tools, toolset, &ticket)
            .await?;
        let (daemon, arrived, texts, previews) =
            (self.clone(), ticket.arrived, sender.clone(), sender.clone());
        let job = Job {
            cancel: ticket.cancel.clone(),
            compare: if chat.compare { Compare::Warmed } else { Compare::No },
            on_text: Some(Arc::new(move |text| _ = texts.send(Ok(ChatEvent::Text(text.into()))))),
            on_preview: Some(Arc::new(move |answer| {
                _ = previews.send(Ok(ChatEvent::Preview(answer.clone().into())))
            })),
            ..job
        };
        tokio::spawn(async move {
            let reply = daemon.answer(&chat, &offered, &job, arrived).await;
            _ = sender.send(reply.map(|reply| ChatEvent::Done(reply.into())));
        });
        Ok(ChatEvents { events, ticket: Some(ticket) })
    }

    /// A fixed phrase goes past the queue, and nothing is indexed for it.
    async fn phrase(&self, chat: &ChatRequest, job: &Job) -> Result<Option<Reply>, Error> {
        if chat.request.phrases().next().is_none() {
            return Ok(None);
        }
        let served = &self.service.served;
        let mut tools = served.current().all.source().clone();
        if let Some(list) = &chat.tools {
            tools = list.joined(&tools).map_err(Error::bad_request)?.0.into();
        }
        self.service.answer_phrase(&tools, chat.toolset.as_deref(), &chat.request, job).await
    }

    async fn answer(
        self: &Arc<Self>,
        chat: &ChatRequest,
        offered: &ResolvedTools,
        job: &Job,
        arrived: Instant,
    ) -> Result<Reply, Error> {
        let (history, toolbox, started) = (&chat.request.conversation, &offered.toolbox, Instant::now());
        let request =
            Request { conversation: self.hidden.restore(history), options: chat.request.options.clone() };
        let log = |reply: &mut Reply| {
            account(&mut reply.answer, offered, started - arrived);
            self.recorder.record(reply, history, chat.tools.as_ref()).written_within(LOG_PATIENCE)
        };
        let outcome = self.service.answer(toolbox, &request, job).await;
        if let Err(Error::AfterCalls { so_far, .. }) = &outcome {
            log(&mut Reply::new(*so_far.clone(), toolbox.catalog())).await;
        }
        let (mut reply, turns) = outcome?;
        if reply.executed.is_some() {
            self.hidden.keep(history, &reply, turns);
        }
        log(&mut reply).await;
        let is_shortened = !reply.answer.record.menu.is_empty()
            && request.options.strategy != Strategy::Full
            && !matches!(request.options.tool_choice, ToolChoice::Named(_));
        if is_shortened {
            self.warm_up.after_request(toolbox, &request, chat.tools.is_some());
            if !chat.compare && fastrand::f64() < self.compare_rate {
                self.compare_when_idle(toolbox.clone(), request, reply.answer.clone());
            }
        }
        Ok(reply)
    }

    fn compare_when_idle(self: &Arc<Self>, toolbox: Arc<Toolbox>, request: Request, mut short: Answer) {
        let daemon = self.clone();
        self.service.model.worker.add_chore(Chore::Compare, move |router, cancel| {
            match with_full_list(router, &toolbox, &request, &mut short, true, cancel) {
                Err(RouteError::Cancelled) => return Progress::More,
                outcome => daemon.recorder.compare(&short, outcome.map_err(|error| error.to_string())),
            }
            Progress::Done
        });
    }

    /// Ends all work, and writes what is still waiting for the log.
    pub fn stop(&self) {
        self.service.stop();
        self.recorder.stop();
    }
}

/// Adds what the request cost in the time `before` it reached the service.
fn account(answer: &mut Answer, offered: &ResolvedTools, mut before: Duration) {
    let record = &mut answer.record;
    record.warnings.splice(..0, offered.warnings.iter().cloned());
    record.latency_ms.total += millis(before);
    if let Some(indexing) = &offered.indexing {
        before = before.saturating_sub(indexing.time);
        record.latency_ms.retrieval += millis(indexing.time);
        record.cpu_ms += millis(indexing.cpu);
        answer.reading = Reading::block([&indexing.reading].into_iter().chain(&answer.reading));
        record.energy = answer.reading.as_ref().and_then(Reading::provisional);
    }
    record.latency_ms.queue += millis(before);
}
