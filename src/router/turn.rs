//! One request on its way through the router: rank, prompt, decode, validate, record.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::judge::Judge;
use super::planner::most_tools;
use super::{Answer, Control, Menu, Options, Planner, Request, RouteError, Strategy, ToolChoice, Toolbox};
use super::{Router, Thresholds, unsaid};
use crate::catalog::{self, Catalog};
use crate::chat::{Call, Message, Role};
use crate::inference::{Callable, Calling, Engine, Gate, Job, Lane, Leaning, Output, Prompt, Run};
use crate::measure::{Finish, Prefix, Record, millis};
use crate::policy::{Binding, Grounding};
use crate::retrieval::{Candidate, RankOptions, Ranking};

/// The most calls in one reply.
const MAX_CALLS: usize = 8;
/// A menu is shortened to leave this much of the context for the reply.
const REPLY_ROOM_TOKENS: usize = 64;

pub(super) struct Turn<'a, 'c> {
    engine: &'a mut Engine,
    planner: &'a Planner,
    pub judge: &'a Judge,
    pub toolbox: &'a Toolbox,
    pub options: &'a Options,
    /// The conversation, with past calls under the names that the model knows.
    pub messages: Vec<Message>,
    on_text: Option<&'c mut dyn FnMut(&str)>,
    run: Run,
    retrieval: Duration,
    /// The tokens of the first prompt with a menu, apart from its tools.
    frame_tokens: usize,
    pub answer: Answer,
}

/// One prompt, and what its reply may be.
pub(super) struct Step<'a> {
    pub messages: &'a [Message],
    pub menu: Menu,
    pub lane: Lane,
    /// `None` allows only text.
    pub gate: Option<Gate<'a>>,
    pub max_calls: usize,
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
        let Thresholds { all, by_tool } = &self.options.min_confidence;
        if !self.judge.is_calibrated() && by_tool.values().chain([all]).any(|&threshold| threshold > 0.0) {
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
        let (strategy, lane, menu) = match (&options.tool_choice, options.strategy) {
            (ToolChoice::Required, _) if catalog.is_empty() => {
                return Err(RouteError::BadRequest("a tool call is required, but there are no tools".into()));
            }
            (choice, _) if catalog.is_empty() || *choice == ToolChoice::None => {
                (Strategy::Menu, Lane::Short, Menu::default())
            }
            (&ToolChoice::Named(tool), _) => return self.call(tool),
            (_, Strategy::Full) => (Strategy::Full, Lane::Full, self.full_menu(catalog_tokens)?),
            (_, Strategy::Auto) if fits => (Strategy::Full, Lane::Short, self.planner.whole(self.toolbox)?),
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

    /// Calls `tool`, which the request or an example has named, so that no vote can overrule it.
    fn call(&mut self, tool: usize) -> Result<Strategy, RouteError> {
        let messages = self.messages.clone();
        let step = self.step(&messages, self.menu([tool])?);
        self.reply_to_menu(Step { gate: Some(Gate::Open), ..step })?;
        Ok(Strategy::Routed)
    }

    fn budget(&self) -> usize {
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

    /// A step that leaves the choice to the model, as far as the request does.
    pub fn step<'m>(&self, messages: &'m [Message], menu: Menu) -> Step<'m> {
        let gate = match self.options.tool_choice {
            _ if menu.entries.is_empty() => None,
            ToolChoice::Auto | ToolChoice::None => Some(Gate::Model),
            ToolChoice::Required | ToolChoice::Named(_) => Some(Gate::Open),
        };
        // One tool without parameters has one possible call, which is then known without being decoded.
        let takes_nothing = |tool: usize| {
            self.catalog().tools()[tool].schema["properties"].as_object().is_none_or(|map| map.is_empty())
        };
        let only_call = matches!(&menu.entries[..], [entry] if takes_nothing(entry.tool));
        let max_calls = if self.options.parallel_calls && !only_call { MAX_CALLS } else { 1 };
        Step { messages, menu, lane: Lane::Short, gate, max_calls }
    }

    /// How the model leans with `tool` offered alone, and if asked, how likely that makes the request's words.
    pub fn appraise(
        &mut self,
        messages: &[Message],
        tool: usize,
        read_words: bool,
    ) -> Result<(Leaning, f32), RouteError> {
        let menu = self.menu([tool])?;
        let prompt = self.planner.prompt(self.toolbox, messages, &menu)?;
        self.note_considered(&menu);
        let words = if read_words {
            self.engine.prompter().request_span(&prompt, messages, &menu.shown())?
        } else {
            0..0
        };
        Ok(self.engine.appraise(&prompt, callable(self.toolbox.catalog(), tool), words, &mut self.run)?)
    }

    /// Runs `step` and adds its text and calls to the answer. Returns how the model leant.
    pub fn reply(&mut self, mut step: Step) -> Result<Option<Leaning>, RouteError> {
        let offered = || step.menu.entries.iter().map(|entry| entry.tool);
        if step.gate.is_some() && !self.toolbox.always().iter().all(|&tool| offered().any(|t| t == tool)) {
            step.menu = self.planner.menu_with_always(self.toolbox, offered(), self.budget())?;
        }
        self.reply_to_menu(step)
    }

    /// The same, without adding the always-offered tools.
    pub fn reply_to_menu(&mut self, mut step: Step) -> Result<Option<Leaning>, RouteError> {
        let prompt = self.fitting_prompt(&mut step)?;
        let output = self.generate(&step, &prompt)?;
        if output.called || !matches!(step.gate, Some(Gate::If(_))) || output.cut_off {
            self.record_menu(&step.menu, &prompt);
        } else {
            self.note_considered(&step.menu);
        }
        let mut repeated = false;
        for (position, arguments) in &output.calls {
            let tool = step.menu.entries[*position].tool;
            if self.asks_for_values()
                && let Some(question) = unsaid::question(
                    &self.catalog().tools()[tool],
                    arguments,
                    &self.messages,
                    |key, value| output.certainty(key, value),
                )
            {
                self.say(&question);
                continue;
            }
            let call = self.validated(tool, arguments.clone())?;
            let again = self.options.tool_choice == ToolChoice::Auto && self.is_answered(&call);
            repeated |= again;
            if !again && !self.answer.calls.contains(&call) {
                self.answer.calls.push(call);
            }
        }
        if repeated && self.answer.calls.is_empty() && self.answer.text.is_empty() {
            // The model asked again for a result that it has; all that is left to do is to say it.
            self.generate(&Step { gate: None, ..step }, &prompt)?;
        }
        Ok(output.leaning)
    }

    /// Drops the worst tools of a short menu until the prompt fits the context.
    fn fitting_prompt(&mut self, step: &mut Step) -> Result<Prompt, RouteError> {
        let room = self.engine.context_tokens(step.lane).saturating_sub(REPLY_ROOM_TOKENS);
        loop {
            let prompt = self.planner.prompt(self.toolbox, step.messages, &step.menu)?;
            let mut excess = prompt.token_count().saturating_sub(room);
            if excess == 0 || step.lane == Lane::Full || step.menu.entries.len() <= 1 {
                return Ok(prompt);
            }
            while excess > 0 && step.menu.entries.len() > 1 {
                let dropped = step.menu.entries.remove(step.menu.entries.len() - 1);
                excess = excess.saturating_sub(dropped.tokens);
                step.menu
                    .warnings
                    .push(format!("tool `{}` was left out to fit the context", dropped.shown.name));
            }
        }
    }

    /// Records `tool` as the menu, for a request that was offered it and declined.
    pub fn record_offer(&mut self, messages: &[Message], tool: usize) -> Result<(), RouteError> {
        let menu = self.menu([tool])?;
        self.record_menu(&menu, &self.planner.prompt(self.toolbox, messages, &menu)?);
        Ok(())
    }

    fn record_menu(&mut self, menu: &Menu, prompt: &Prompt) {
        if self.answer.record.menu.is_empty() {
            self.frame_tokens = prompt.token_count().saturating_sub(menu.tokens());
        }
        let record = &mut self.answer.record;
        record.menu_tokens = record.menu_tokens.max(menu.tokens());
        record.warnings.extend(menu.warnings.iter().cloned());
        for entry in &menu.entries {
            if !record.menu.contains(&entry.shown.name) {
                record.menu.push(entry.shown.name.clone());
            }
        }
    }

    fn generate(&mut self, step: &Step, prompt: &Prompt) -> Result<Output, RouteError> {
        let (options, catalog) = (self.options, self.catalog());
        let bad_format =
            |error| RouteError::BadRequest(format!("the response format cannot be used: {error:#}"));
        let format = options.format.as_ref().map(catalog::grammar_schema).transpose().map_err(bad_format)?;
        // After a tool's result the reply is usually text, so no call is guessed.
        let request =
            step.messages.last().filter(|last| last.role == Role::User).map(|last| last.content.as_str());
        let values = self.toolbox.values(step.messages);
        let index = self.toolbox.index();
        let is_verb = |stem: &str| index.is_verb(stem);
        let grounding = Grounding::new(&values, &is_verb, step.messages);
        let bindings: Vec<_> =
            step.menu.entries.iter().map(|entry| grounding.bind(&catalog.tools()[entry.tool])).collect();
        let tools = step.menu.entries.iter().zip(&bindings).map(|(entry, binding)| match binding {
            Some(binding) => Callable { name: catalog.label(entry.tool), schema: &binding.schema },
            None => callable(catalog, entry.tool),
        });
        let calling = step.gate.map(|gate| Calling {
            tools: tools.collect(),
            max_calls: step.max_calls,
            gate,
            request,
        });
        let job = Job {
            prompt,
            calling,
            format: format.as_ref().map(|format| &format.schema),
            sampling: &options.sampling,
            stop: &options.stop,
            max_tokens: options.max_tokens.saturating_sub(self.run.usage.completion_tokens),
        };
        let on_text = &mut self.on_text;
        let mut sink = |text: &str| on_text.iter_mut().for_each(|sink| sink(text));
        let mut output = self.engine.generate(step.lane, &job, &mut self.run, &mut sink)?;
        self.answer.text.push_str(&output.text);
        self.resolve_values(&bindings, &mut output)?;
        if output.cut_off {
            self.answer.record.finish = Finish::Length;
            if output.called {
                self.answer
                    .record
                    .warnings
                    .push("a call was cut off at the token limit, so none is returned".into());
            }
        } else if let Some(schema) = options.format.as_ref().filter(|_| !output.called) {
            let reply = serde_json::from_str(&output.text).map_err(|error| error.to_string());
            let broken =
                |cause| RouteError::InvalidReply(format!("the reply breaks the response format: {cause}"));
            reply.and_then(|reply| catalog::validate(schema, &reply)).map_err(broken)?;
        }
        Ok(output)
    }

    /// A call that names a value outside its list is dropped, and the user is asked for the value.
    fn resolve_values(
        &mut self,
        bindings: &[Option<Binding>],
        output: &mut Output,
    ) -> Result<(), RouteError> {
        let mut question = None;
        output.calls.retain_mut(|(position, arguments)| {
            let resolved = bindings[*position].as_ref().map_or(Ok(()), |binding| binding.resolve(arguments));
            resolved.map_err(|asked| question = Some(asked)).is_ok()
        });
        let Some(question) = question else { return Ok(()) };
        if self.options.tool_choice != ToolChoice::Auto || self.options.format.is_some() {
            return Err(RouteError::BadRequest(format!("the request names no listed value: {question}")));
        }
        self.say(&question);
        Ok(())
    }

    /// Whether a question may stand in for a call. The other strategies leave all to the model.
    fn asks_for_values(&self) -> bool {
        let Options { strategy, tool_choice, format, .. } = self.options;
        *strategy == Strategy::Auto && *tool_choice == ToolChoice::Auto && format.is_none()
    }

    /// Adds a sentence of the router's own to the reply.
    pub fn say(&mut self, sentence: &str) {
        let sentence = format!("{}{sentence}", if self.answer.text.is_empty() { "" } else { " " });
        self.on_text.iter_mut().for_each(|sink| sink(&sentence));
        self.answer.text.push_str(&sentence);
    }

    fn note_considered(&mut self, menu: &Menu) {
        let considered = &mut self.answer.record.considered;
        for entry in &menu.entries {
            if !considered.contains(&entry.shown.name) {
                considered.push(entry.shown.name.clone());
            }
        }
    }

    fn validated(&mut self, tool: usize, arguments: Value) -> Result<Call, RouteError> {
        let tool = &self.catalog().tools()[tool];
        let broken =
            |cause| RouteError::InvalidReply(format!("the call of {tool} breaks its schema: {cause}"));
        tool.validate(&arguments).map_err(broken)?;
        for loosened in &tool.grammar_schema().loosened {
            let warning =
                format!("tool {tool}: `{}` was checked after decoding, not during it", loosened.keyword);
            if !self.answer.record.warnings.contains(&warning) {
                self.answer.record.warnings.push(warning);
            }
        }
        Ok(Call { name: tool.name.clone(), server: tool.server.clone(), arguments })
    }

    /// The calls made since the user last spoke.
    pub fn answered(&self) -> impl Iterator<Item = (usize, &Call)> {
        let since_user = self.messages.iter().rev().take_while(|message| message.role != Role::User);
        since_user
            .flat_map(|message| &message.calls)
            .filter_map(|call| Some((self.catalog().find(&call.name, None)?, call)))
    }

    fn is_answered(&self, call: &Call) -> bool {
        let tool = self.catalog().find(&call.name, call.server.as_deref());
        self.answered().any(|(made, earlier)| Some(made) == tool && earlier.arguments == call.arguments)
    }
}

fn callable(catalog: &Catalog, tool: usize) -> Callable<'_> {
    Callable { name: catalog.label(tool), schema: &catalog.tools()[tool].grammar_schema().schema }
}
