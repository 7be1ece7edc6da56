//! Turns a conversation and a catalog into valid calls or text, and a record of what that cost.
//!
//! Every front end goes through here, so a benchmark measures what the daemon serves. [`Planner`]
//! makes menus and needs only a vocabulary; [`Router`] runs them and needs the weights.

mod auto;
#[cfg(test)]
mod evidence;
mod judge;
#[cfg(test)]
mod measurements;
mod planner;
mod request;
mod search;
mod shown;
mod stated;
mod step;
mod threshold;
mod toolbox;
mod turn;
mod unsaid;
mod withheld;

use std::sync::Arc;
use std::time::Instant;

use self::judge::Judge;
pub use self::planner::{Menu, Planner};
pub use self::request::{Answer, Control, Options, Request, RouteError, Strategy, Thresholds, ToolChoice};
pub use self::search::Found;
pub use self::threshold::Threshold;
pub use self::toolbox::{Indexer, Toolbox};
use self::turn::Turn;
use crate::base::cancel::Cancel;
use crate::chat::{Message, Role};
use crate::llm::{Engine, EngineSettings, Lane, Prefixes, Run};
use crate::machine::measure::{self, Meter, Record};
use crate::models::Llm;

/// A loaded model. It serves one request at a time.
pub struct Router {
    engine: Engine,
    judge: Judge,
    planner: Arc<Planner>,
    meter: Meter,
    model: String,
    device: String,
}

impl Router {
    pub fn load(llm: &Llm, settings: &EngineSettings, meter: Meter) -> anyhow::Result<Self> {
        let _busy = meter.begin();
        let engine = Engine::load(llm, settings)?;
        let planner = Arc::new(Planner::new(engine.prompter().clone(), llm.budget));
        let judge = Judge::of_model(&engine.model_name());
        Ok(Self {
            engine,
            judge,
            planner,
            meter,
            model: llm.name.clone(),
            device: settings.device.to_string(),
        })
    }

    pub fn planner(&self) -> &Arc<Planner> {
        &self.planner
    }

    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    /// Answers with calls that name offered tools and satisfy their schemas, or with text.
    pub fn answer(
        &mut self,
        toolbox: &Toolbox,
        request: &Request,
        control: Control,
    ) -> Result<Answer, RouteError> {
        // Counted once for each catalog, so not a cost of this request.
        let catalog_tokens = self.planner.catalog_tokens(toolbox)?;
        let (started, cpu, span) = (Instant::now(), measure::cpu_time(), self.meter.begin());
        let record = Record {
            id: uuid::Uuid::new_v4().simple().to_string(),
            model: self.model.clone(),
            device: self.device.clone(),
            catalog_tools: toolbox.catalog().len(),
            call_format: self.engine.prompter().call_format().into(),
            ..Record::default()
        };
        let answered = Turn::new(self, toolbox, request, control, record).run(catalog_tokens);
        self.engine.end_request();
        let reading = span.end();
        let mut answer = answered?;
        answer.record.latency_ms.total = measure::millis(started.elapsed());
        answer.record.cpu_ms = measure::millis(measure::cpu_time().saturating_sub(cpu));
        answer.record.energy = reading.provisional();
        answer.reading = Some(reading);
        Ok(answer)
    }

    /// Caches the prefix that offers only `tool` under the system prompt of `messages`, unless it is.
    pub fn warm_tool(
        &mut self,
        toolbox: &Toolbox,
        tool: usize,
        messages: &[Message],
        cancel: &Cancel,
    ) -> Result<(), RouteError> {
        let menu = self.planner.menu_with_always(toolbox, [tool], self.planner.default_budget())?;
        self.warm(Lane::Short, toolbox, &menu, messages, cancel)
    }

    /// The tokens that [`Self::warm_tool`] adds to the cache.
    pub fn warmed_tokens(&self, toolbox: &Toolbox, tool: usize) -> Result<usize, RouteError> {
        let menu = self.planner.menu_with_always(toolbox, [tool], self.planner.default_budget())?;
        Ok(self.planner.prompt(toolbox, &[Message::new(Role::User, "")], &menu)?.menu_tokens())
    }

    /// Caches the prefix of [`Strategy::Full`] in the same way.
    pub fn warm_full(
        &mut self,
        toolbox: &Toolbox,
        messages: &[Message],
        cancel: &Cancel,
    ) -> Result<(), RouteError> {
        let menu = self.planner.whole(toolbox)?;
        self.warm(Lane::Full, toolbox, &menu, messages, cancel)
    }

    /// Forgets the prefixes held in memory, so that the next request starts cold.
    pub fn forget_prefixes(&mut self) {
        self.keep_prefixes(&Prefixes::default());
        self.forget_full_prefix();
    }

    /// The same for [`Strategy::Full`] alone.
    pub fn forget_full_prefix(&mut self) {
        self.engine.keep_prefixes(Lane::Full, &Prefixes::default());
    }

    /// The prefixes that the other strategies have in memory.
    pub fn prefixes(&self) -> Prefixes {
        self.engine.prefixes(Lane::Short)
    }

    /// Forgets those that are not in `kept`, so that a benchmark's request leaves nothing for its repeat.
    pub fn keep_prefixes(&mut self, kept: &Prefixes) {
        self.engine.keep_prefixes(Lane::Short, kept);
    }

    fn warm(
        &mut self,
        lane: Lane,
        toolbox: &Toolbox,
        menu: &Menu,
        messages: &[Message],
        cancel: &Cancel,
    ) -> Result<(), RouteError> {
        let _busy = self.meter.begin();
        let mut messages: Vec<_> = messages.iter().take_while(|m| m.role == Role::System).cloned().collect();
        messages.push(Message::new(Role::User, ""));
        let prompt = self.planner.prompt(toolbox, &messages, menu)?;
        Ok(self.engine.warm(lane, &prompt, &mut Run { cancel: cancel.clone(), ..Run::default() })?)
    }
}
