//! Answers one request, for `ask` and the daemon alike: it runs the router, with `--execute` also the
//! calls, and on request the full list beside it.

use std::future::ready;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::error::Error;
use super::execute::Execution;
use super::model::Model;
use super::reply::{Compare, Job, Reply};
use super::served::Served;
use crate::base::cancel::Cancel;
use crate::catalog::Catalog;
use crate::chat::Message;
use crate::machine::board::Root;
use crate::machine::measure::{Meter, millis};
use crate::router::{Answer, Control, Options, Request, RouteError, Router, Toolbox, Warm, phrase_answer};

/// How long earlier work lingers in the readings of the slowest sensor.
const SENSOR_LAG: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(5);

pub struct Service {
    pub model: Model,
    pub served: Arc<Served>,
    pub meter: Meter,
    /// Where the board's sensors are read.
    pub root: Root,
    /// The router's options where a request gives none.
    pub options: Options,
}

impl Service {
    /// The reply, and the turns that running calls added to the conversation.
    pub async fn answer(
        &self,
        toolbox: &Arc<Toolbox>,
        request: &Request,
        job: &Job,
    ) -> Result<(Reply, Vec<Message>), Error> {
        if job.compare != Compare::No && self.served.executor().is_some() {
            return Err(Error::bad_request(
                "`compare` would run each call twice, since this server has --execute",
            ));
        }
        let step = |request| self.step(toolbox.clone(), request, job);
        let (mut reply, turns) = self.carry_out(toolbox.catalog(), request, job, step).await?;
        if job.compare != Compare::No {
            job.on_preview.iter().for_each(|on_preview| on_preview(&reply.answer));
            let (toolbox, request, cancel) = (toolbox.clone(), request.clone(), job.cancel.clone());
            let (mut short, warm) = (reply.answer, job.compare == Compare::Warmed);
            let both = move |router: &mut _| {
                let full = with_full_list(router, &toolbox, &request, &mut short, warm, &cancel);
                (short, full)
            };
            let ((short, full), _) = self.model.run(&job.cancel, both).await?;
            (reply.answer, reply.baseline) = (short, Some(full.map_err(Error::from)));
        }
        Ok((reply, turns))
    }

    /// The reply to a fixed phrase, which does not wait for the model.
    pub async fn answer_phrase(
        &self,
        tools: &Arc<Catalog>,
        toolset: Option<&str>,
        request: &Request,
        job: &Job,
    ) -> Result<Option<Reply>, Error> {
        let (catalog, profile) = (&self.served.indexer.in_scope(tools, toolset)?, &self.model.profile);
        let Some(mut answer) = phrase_answer(catalog, request, profile)? else { return Ok(None) };
        answer.record.hashes = self.served.indexer.hashes(tools, &profile.hashes);
        Ok(Some(self.carry_out(catalog, request, job, |_| ready(Ok(answer.clone()))).await?.0))
    }

    /// Takes one `step`, or with `--execute` as many as it takes to reach an answer.
    async fn carry_out<F: Future<Output = Result<Answer, Error>>>(
        &self,
        catalog: &Catalog,
        request: &Request,
        job: &Job,
        mut step: impl FnMut(Request) -> F,
    ) -> Result<(Reply, Vec<Message>), Error> {
        let Some(pool) = self.served.executor() else {
            return Ok((Reply::new(step(request.clone()).await?, catalog), Vec::new()));
        };
        let mut execution = Execution::new(pool, catalog, &self.meter, job);
        // Dropping the run at the deadline, or when the client leaves, cancels a call on its server too.
        let ran = job.cancel.run(execution.run(request, step)).await.unwrap_or(Err(Error::CANCELLED));
        let answer = ran.map_err(|error| execution.failed(error))?;
        Ok((Reply { executed: Some(execution.executed), ..Reply::new(answer, catalog) }, execution.turns))
    }

    /// One reply of the model. It takes the model's thread only for that long.
    async fn step(&self, toolbox: Arc<Toolbox>, request: Request, job: &Job) -> Result<Answer, Error> {
        let (cancel, on_text) =
            (job.cancel.clone(), job.on_text.clone().filter(|_| request.options.guess_among.is_none()));
        let answering = self.model.run(&job.cancel, move |router| {
            let mut send = |text: &str| on_text.iter().for_each(|on_text| on_text(text));
            router.answer(&toolbox, &request, Control { cancel, on_text: Some(&mut send) })
        });
        let (answer, waited) = answering.await?;
        let mut answer = answer?;
        answer.record.latency_ms.queue = millis(waited);
        answer.record.latency_ms.total += millis(waited);
        Ok(answer)
    }

    /// Frees the model, and stops the MCP servers.
    pub fn stop(&self) {
        self.model.worker.stop();
        self.served.stop();
    }
}

/// The full list's answer to the request that `short` answered. Each side's energy is settled before the
/// other's work starts, so that neither is charged for the other.
pub fn with_full_list(
    router: &mut Router,
    toolbox: &Toolbox,
    request: &Request,
    short: &mut Answer,
    warm_first: bool,
    cancel: &Cancel,
) -> Result<Answer, RouteError> {
    short.settle();
    let request =
        Request { conversation: request.conversation.clone(), options: request.options.for_full_list() };
    if warm_first && !router.profile().is_remote {
        router.warm(toolbox, Warm::FullList, &request, cancel)?;
        // The meter's own wait cannot be cancelled, and this one must give way to a live request.
        let rested = Instant::now() + SENSOR_LAG;
        while router.meter().watts().is_some() && Instant::now() < rested && !cancel.is_cancelled() {
            thread::sleep(POLL);
        }
    }
    router.answer(toolbox, &request, Control::new(cancel))
}
