//! One request on its way through the router: its strategy, its ranking and its record.

use std::time::{Duration, Instant};

use super::judge::Judge;
use super::planner::most_tools;
use super::step::Step;
use super::{
    Answer, Control, Menu, Options, Planner, Request, RouteError, Router, Strategy, ToolChoice, Toolbox,
};
use crate::catalog::Catalog;
use crate::chat::{Call, Message, Role};
use crate::llm::{Engine, Gate, Lane, Run};
use crate::machine::measure::{Finish, Prefix, Record, millis};
use crate::retrieval::{Candidate, RankOptions, Ranking};

const NOT_ALLOWED: &str = "I am not allowed to do that.";
const PARTLY_ALLOWED: &str = "I am not allowed to do part of that.";

pub(super) struct Turn<'a, 'c> {
    pub engine: &'a mut Engine,
    pub planner: &'a Planner,
    pub judge: &'a Judge,
    pub toolbox: &'a Toolbox,
    pub options: &'a Options,
    /// The conversation, with past calls under the names that the model knows.
    pub messages: Vec<Message>,
    pub on_text: Option<&'c mut dyn FnMut(&str)>,
    pub run: Run,
    retrieval: Duration,
    /// The tokens of the first prompt with a menu, apart from its tools.
    pub frame_tokens: usize,
    pub answer: Answer,
}

impl<'a, 'c> Turn<'a, 'c> {
    pub fn new(
        router: &'a mut Router,
        toolbox: &'a Toolbox,
        request: &'a Request,
        control: Control<'c>,
        record: Record,
    ) -> Self {
        let mut messages = request.messages.clone();
        for call in messages.iter_mut().flat_map(|message| &mut message.calls) {
            if let Some(tool) = toolbox.catalog().find(&call.name, call.server.as_deref()) {
                call.name = toolbox.catalog().label(tool).into();
            }
        }
        Self {
            engine: &mut router.engine,
            planner: &router.planner,
            judge: &router.judge,
            toolbox,
            options: &request.options,
            messages,
            on_text: control.on_text,
            run: Run { cancel: control.cancel, fresh: request.options.fresh, ..Run::default() },
            retrieval: Duration::ZERO,
            frame_tokens: 0,
            answer: Answer { calls: Vec::new(), text: String::new(), record, reading: None },
        }
    }

    pub fn catalog(&self) -> &'a Catalog {
        self.toolbox.catalog()
    }

    pub fn run(mut self, catalog_tokens: usize) -> Result<Answer, RouteError> {
        if !self.judge.is_calibrated() && self.options.min_confidence.is_set() {
            return Err(RouteError::BadRequest(format!(
                "confidence is not calibrated for {}, so no threshold can be set",
                self.answer.record.model
            )));
        }
        let strategy = self.route(catalog_tokens)?;
        let (record, usage) = (&mut self.answer.record, &self.run.usage);
        record.strategy = strategy.to_string();
        record.considered.retain(|tool| !record.menu.contains(tool));
        record.full_prompt_tokens =
            self.frame_tokens + if record.menu.is_empty() { 0 } else { catalog_tokens };
        record.prompt_tokens = usage.prompt_tokens;
        record.cached_tokens = usage.cached_tokens;
        record.completion_tokens = usage.completion_tokens;
        record.evaluated_tokens = usage.evaluated_tokens;
        record.passes = usage.passes;
        record.prefix = if usage.cold { Prefix::Cold } else { Prefix::Warm };
        record.latency_ms.retrieval = millis(self.retrieval);
        record.latency_ms.prefill = millis(usage.prefill);
        record.latency_ms.decode = millis(usage.decode);
        if record.finish == Finish::Length {
            self.answer.calls.clear();
        } else if !self.answer.calls.is_empty() {
            record.finish = Finish::ToolCalls;
        }
        record.confidence = record.confidence.filter(|_| !self.answer.calls.is_empty());
        Ok(self.answer)
    }

    /// Answers, and returns the strategy that ran.
    fn route(&mut self, catalog_tokens: usize) -> Result<Strategy, RouteError> {
        let (options, catalog) = (self.options, self.catalog());
        let fits = catalog_tokens <= self.budget() && options.top_k.is_none_or(|k| catalog.len() <= k);
        let is_open = matches!(options.tool_choice, ToolChoice::Auto | ToolChoice::Required)
            && options.strategy != Strategy::Full
            && options.ranking.is_none();
        if is_open && let Some(tool) = self.toolbox.taught(&self.messages) {
            return self.call(tool);
        }
        if is_open && !self.drop_withheld_parts()? {
            return Ok(Strategy::Routed);
        }
        let (strategy, lane, menu) = match (&options.tool_choice, options.strategy) {
            (ToolChoice::Required, _) if catalog.is_empty() => {
                return Err(RouteError::BadRequest("a tool call is required, but there are no tools".into()));
            }
            (choice, _) if catalog.is_empty() || *choice == ToolChoice::None => {
                (Strategy::Menu, Lane::Short, Menu::default())
            }
            (&ToolChoice::Named(tool), _) => return self.call(tool),
            (_, Strategy::Full) => (Strategy::Full, Lane::Full, self.full_menu(catalog_tokens)?),
            (_, Strategy::Auto) if fits => return self.listed_whole(),
            (_, Strategy::Auto) => return self.auto(),
            (_, Strategy::Routed) if self.toolbox.always().is_empty() => return self.routed(),
            (_, strategy) => {
                let k = if strategy == Strategy::Routed { 1 } else { most_tools(self.budget()) };
                let ranking = self.rank(k)?;
                (strategy, Lane::Short, self.menu(ranking.candidates.iter().map(|candidate| candidate.tool))?)
            }
        };
        let messages = self.messages.clone();
        self.reply(Step { lane, ..self.step(&messages, menu) })?;
        self.withhold_doubtful_calls(&messages)?;
        Ok(strategy)
    }

    /// Refuses what the request asks of tools that are out of scope. Returns whether anything is left.
    fn drop_withheld_parts(&mut self) -> Result<bool, RouteError> {
        let may_refuse = self.options.tool_choice == ToolChoice::Auto && self.options.format.is_none();
        let Some(withheld) = self.toolbox.withheld.as_ref().filter(|_| may_refuse) else { return Ok(true) };
        let started = Instant::now();
        let remainder = withheld.remainder(&self.messages)?;
        self.retrieval += started.elapsed();
        let Some(parts) = remainder else { return Ok(true) };
        self.answer.record.warnings.push("the request is for a tool that is out of scope".into());
        if parts.is_empty() {
            self.say(NOT_ALLOWED);
        } else if self.messages.last().is_some_and(|last| last.role == Role::User) {
            self.say(PARTLY_ALLOWED);
        }
        if let Some(request) = self.messages.iter_mut().rfind(|message| message.role == Role::User) {
            request.content = parts.join(". ");
        }
        Ok(!parts.is_empty())
    }

    /// Calls `tool`, which the request or an example has named, so that no vote can overrule it.
    fn call(&mut self, tool: usize) -> Result<Strategy, RouteError> {
        let messages = self.messages.clone();
        let step = self.step(&messages, self.menu([tool])?);
        self.reply_to_menu(Step { gate: Some(Gate::Open), ..step })?;
        Ok(Strategy::Routed)
    }

    pub fn budget(&self) -> usize {
        self.options.budget.unwrap_or(self.planner.default_budget())
    }

    pub fn rank(&mut self, k: usize) -> Result<Ranking, RouteError> {
        let k = k.min(self.options.top_k.unwrap_or(usize::MAX));
        if let Some(tools) = &self.options.ranking {
            let candidate = |&tool| Candidate { tool, score: 1.0, dense: 1.0, lexical: 1.0 };
            return Ok(Ranking {
                candidates: tools.iter().take(k).map(candidate).collect(),
                ..Ranking::default()
            });
        }
        let started = Instant::now();
        let ranking = self.toolbox.rank(&self.messages, &RankOptions { k, fusion: self.options.fusion });
        self.retrieval += started.elapsed();
        Ok(ranking?)
    }

    pub fn menu(&self, ranked: impl IntoIterator<Item = usize>) -> Result<Menu, RouteError> {
        self.planner.menu(self.catalog(), ranked, self.budget())
    }

    /// A catalog far beyond the context is refused from its count, without being rendered.
    fn full_menu(&self, catalog_tokens: usize) -> Result<Menu, RouteError> {
        let context_tokens = self.engine.context_tokens(Lane::Full);
        if catalog_tokens > 2 * context_tokens {
            let one = self.planner.menu(self.catalog(), [0], usize::MAX)?;
            let frame = self.planner.prompt(self.toolbox, &self.messages, &one)?.token_count() - one.tokens();
            return Err(RouteError::DoesNotFit { prompt_tokens: frame + catalog_tokens, context_tokens });
        }
        Ok(self.planner.whole(self.toolbox)?)
    }

    /// The calls made since the user last spoke.
    pub fn answered(&self) -> impl Iterator<Item = (usize, &Call)> {
        let since_user = self.messages.iter().rev().take_while(|message| message.role != Role::User);
        since_user
            .flat_map(|message| &message.calls)
            .filter_map(|call| Some((self.catalog().find(&call.name, None)?, call)))
    }
}
