//! A chat request that waits on other servers: for an upstream model, or for the calls that it runs.
//!
//! It is a task of its own, and takes the model's thread only for one step at a time.

use std::future::ready;
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::{ChatEvent, ChatReply, ChatRequest, Event, Job};
use crate::front::http::error::ApiError;
use crate::front::http::{Gateway, mcp};
use crate::machine::measure::{Record, millis};
use crate::mcp::{Execution, Pool};
use crate::router::{Answer, Control, Request, Strategy};

pub(super) struct Relay {
    pub job: Job,
    /// The model that the client named.
    pub model: Option<String>,
    pub deadline: Instant,
    pub events: UnboundedSender<Event>,
}

impl Relay {
    pub async fn run(self) {
        let reply = match self.job.gateway.executor() {
            Some(pool) => self.execute(pool).await,
            None => self.while_wanted(self.forward()).await,
        };
        _ = self.events.send(reply.map(|reply| ChatEvent::Done(reply.into())));
    }

    /// Drops `work` at the deadline or when the client leaves, which cancels it on the other server too.
    async fn while_wanted<T>(&self, work: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
        tokio::select! {
            outcome = tokio::time::timeout_at(self.deadline.into(), work) => outcome.map_err(|_| ApiError::Deadline)?,
            () = self.events.closed() => Err(ApiError::bad("the client left")),
        }
    }

    async fn forward(&self) -> Result<ChatReply, ApiError> {
        let (started, mut request) = (Instant::now(), self.job.request.clone());
        let mut reply = self.reply(self.step(request.clone(), Some(&self.events)).await?, started);
        if self.job.compare {
            request.options.strategy = Strategy::Full;
            reply.baseline = Some(self.step(request, None).await);
        }
        Ok(self.logged(reply))
    }

    async fn execute(&self, pool: &Pool) -> Result<ChatReply, ApiError> {
        let (Job { gateway, request, .. }, started) = (&self.job, Instant::now());
        if self.job.compare {
            return Err(ApiError::bad(
                "`compare` would run each call twice, since this server has --execute",
            ));
        }
        let restored = Request { messages: gateway.hidden.restore(&request.messages), ..request.clone() };
        let mut execution = Execution::new(pool, &self.job.offer.toolbox, &gateway.meter, restored);
        execution.callers_tools = mcp::own_names(self.job.tools.as_ref())?;
        let run = execution.run(|request| self.step(request, Some(&self.events)), |_| false);
        match (self.while_wanted(run).await, execution.effects()) {
            (Ok(answer), _) => {
                let reply = self.reply(answer, started);
                if !reply.labels.is_empty() {
                    gateway.hidden.keep(&request.messages, reply.labels.iter(), execution.turns());
                }
                Ok(self.logged(reply))
            }
            (Err(error), Some(effects)) => {
                let mut answer = execution.answer(Vec::new());
                answer.record.warnings.push(effects.clone());
                self.logged(self.reply(answer, started));
                Err(ApiError::AfterCalls(format!("{effects}: {error}")))
            }
            (Err(error), None) => Err(error),
        }
    }

    /// One reply of the model, whose text goes to `events` as it comes.
    async fn step(
        &self,
        request: Request,
        events: Option<&UnboundedSender<Event>>,
    ) -> Result<Answer, ApiError> {
        let (gateway, toolbox, events) = (&self.job.gateway, self.job.offer.toolbox.clone(), events.cloned());
        let mut on_text =
            move |text: &str| events.iter().for_each(|to| _ = to.send(Ok(ChatEvent::Text(text.into()))));
        if let Some(upstream) = &gateway.upstream {
            let model =
                self.model.as_deref().filter(|model| !model.is_empty() && *model != gateway.model.name);
            return Ok(upstream.answer(toolbox, request, model, &on_text).await?);
        }
        let ((done, outcome), cancel, queued) = (oneshot::channel(), self.job.cancel.clone(), Instant::now());
        gateway.worker.submit(cancel.clone(), self.deadline, move |router| {
            let waited = millis(queued.elapsed());
            let mut answer =
                router.answer(&toolbox, &request, Control { cancel, on_text: Some(&mut on_text) });
            answer.iter_mut().for_each(|answer| answer.record.latency_ms.queue = waited);
            _ = done.send(answer);
        });
        let lost = |_| if self.job.cancel.is_cancelled() { ApiError::Deadline } else { ApiError::panicked() };
        Ok(outcome.await.map_err(lost)??)
    }

    fn reply(&self, mut answer: Answer, started: Instant) -> ChatReply {
        let queued = answer.record.latency_ms.queue;
        self.job.account(&mut answer, started);
        answer.record.latency_ms.queue += queued;
        ChatReply::new(answer, self.job.offer.toolbox.catalog())
    }

    fn logged(&self, reply: ChatReply) -> ChatReply {
        self.job.gateway.recorder.record(&reply, &self.job.request.messages, self.job.tools.as_ref());
        reply
    }
}

impl Gateway {
    pub(super) fn relays(&self) -> bool {
        self.upstream.is_some() || self.executor().is_some()
    }

    /// Runs a phrase's call, if it is ours to run. Its result is the reply, so no model is waited for.
    pub(super) async fn run_phrase(
        &self,
        mut reply: ChatReply,
        chat: &ChatRequest,
    ) -> Result<ChatReply, ApiError> {
        let Some(pool) = self.executor() else { return Ok(reply) };
        let (toolbox, mut first) = (self.tools.served(), Some(reply.answer.clone()));
        let silence =
            Answer { calls: Vec::new(), text: String::new(), record: Record::default(), reading: None };
        let mut execution = Execution::new(pool, &toolbox, &self.meter, Request::default());
        execution.callers_tools = mcp::own_names(chat.tools.as_ref())?;
        let model = |_| ready(Ok::<_, ApiError>(first.take().unwrap_or_else(|| silence.clone())));
        let answer = execution.run(model, |_| false).await?;
        if let Some(executed) = execution.executed.pop() {
            reply = ChatReply::new(Answer { text: executed.result, ..answer }, toolbox.catalog());
            reply.answer.record.steps.truncate(1);
        }
        Ok(reply)
    }
}
