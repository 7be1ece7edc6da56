//! One prompt of a request: render it, decode the reply, and admit only the calls that are sound.

use std::borrow::Cow;

use serde_json::Value;

use super::turn::Turn;
use super::{Menu, Options, RouteError, Strategy, ToolChoice, stated, unsaid};
use crate::catalog::{self, Catalog};
use crate::chat::{Call, Message, Role};
use crate::llm::{Appraisal, Callable, Calling, Gate, Job, Lane, Output, Prompt};
use crate::machine::measure::Finish;
use crate::policy::{Binding, Grounding};

/// The most calls in one reply.
const MAX_CALLS: usize = 8;
/// A menu is shortened to leave this much of the context for the reply.
const REPLY_ROOM_TOKENS: usize = 64;

/// One prompt, and what its reply may be.
pub(super) struct Step<'a> {
    pub messages: &'a [Message],
    pub menu: Menu,
    pub lane: Lane,
    /// `None` allows only text.
    pub gate: Option<Gate<'a>>,
    pub max_calls: usize,
    /// Decline a call that has nothing to do with the request.
    pub screened: bool,
}

impl Step<'_> {
    /// The gate let no call through, so there is no reply yet.
    fn was_refused(&self, output: &Output) -> bool {
        matches!(self.gate, Some(Gate::If(_))) && !output.called && !output.cut_off
    }
}

impl Turn<'_, '_> {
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
        Step { messages, menu, lane: Lane::Short, gate, max_calls, screened: false }
    }

    /// How the model leans with `tool` offered alone, and if asked, how likely that makes the request's words.
    pub fn appraise(
        &mut self,
        messages: &[Message],
        tool: usize,
        read_words: bool,
    ) -> Result<(Appraisal, f32), RouteError> {
        let menu = self.menu([tool])?;
        let prompt = self.planner.prompt(self.toolbox, messages, &menu)?;
        self.note_considered(&menu);
        let words = if read_words {
            self.engine.prompter().request_span(&prompt, messages, &menu.shown())?
        } else {
            0..0
        };
        let tool = self.needs_margin().then(|| callable(self.toolbox.catalog(), tool));
        Ok(self.engine.appraise(&prompt, tool, words, &mut self.run)?)
    }

    /// The model's own preference for a call counts where there is no judge, and after a result.
    fn needs_margin(&self) -> bool {
        !self.judge.is_calibrated() || self.answered().next().is_some()
    }

    /// Runs `step` and adds its text and calls to the answer. Returns how the model leant.
    pub fn reply(&mut self, mut step: Step) -> Result<Option<Appraisal>, RouteError> {
        let offered = || step.menu.entries.iter().map(|entry| entry.tool);
        if step.gate.is_some() && !self.toolbox.always().iter().all(|&tool| offered().any(|t| t == tool)) {
            step.menu = self.planner.menu_with_always(self.toolbox, offered(), self.budget())?;
        }
        self.reply_to_menu(step)
    }

    /// The same, without adding the always-offered tools.
    pub fn reply_to_menu(&mut self, mut step: Step) -> Result<Option<Appraisal>, RouteError> {
        let prompt = self.fitting_prompt(&mut step)?;
        let output = self.generate(&step, &prompt)?;
        if step.was_refused(&output) {
            self.note_considered(&step.menu);
        } else {
            self.record_menu(&step.menu, &prompt);
        }
        if let [(position, _)] = output.calls[..]
            && step.screened
            && self.is_off_topic(step.messages, step.menu.entries[position].tool)?
        {
            if output.text.is_empty() {
                self.decline(step.messages, step.menu.entries[position].tool)?;
            }
            return Ok(output.appraisal);
        }
        let mut repeated = false;
        for (position, arguments) in &output.calls {
            let tool = step.menu.entries[*position].tool;
            if self.asks_for_values()
                && let Some(question) = unsaid::question(
                    &self.catalog().tools()[tool],
                    arguments,
                    &self.messages,
                    |key, value| output.probability(key, value),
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
        Ok(output.appraisal)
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
            step.messages.last().filter(|last| last.role == Role::User).map(|_| recent_words(step.messages));
        let values = self.toolbox.values(step.messages);
        let index = self.toolbox.index();
        let is_verb = |stem: &str| index.is_verb(stem);
        let grounding = Grounding::new(&values, &is_verb, step.messages);
        let bindings: Vec<_> =
            step.menu.entries.iter().map(|entry| grounding.bind(&catalog.tools()[entry.tool])).collect();
        let spoken =
            step.messages.last().filter(|last| last.role == Role::User && options.strategy == Strategy::Auto);
        let schemas = step.menu.entries.iter().zip(&bindings).map(|(entry, binding)| {
            let schema =
                binding.as_ref().map_or(callable(catalog, entry.tool).schema, |binding| &binding.schema);
            spoken
                .and_then(|last| stated::requiring(schema, &last.content))
                .map_or(Cow::Borrowed(schema), Cow::Owned)
        });
        let schemas: Vec<_> = schemas.collect();
        let tools = step
            .menu
            .entries
            .iter()
            .zip(&schemas)
            .map(|(entry, schema)| Callable { name: catalog.label(entry.tool), schema });
        let calling = step.gate.map(|gate| Calling {
            tools: tools.collect(),
            max_calls: step.max_calls,
            gate,
            request: request.as_deref(),
            weighs_text: self.needs_margin(),
        });
        let job = Job {
            prompt,
            calling,
            format: format.as_ref().map(|format| &format.schema),
            sampling: &options.sampling,
            stop: &options.stop,
            reports: step.messages.last().is_some_and(|last| last.role == Role::Tool),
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
        } else if let Some(schema) =
            options.format.as_ref().filter(|_| !output.called && !step.was_refused(&output))
        {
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

    /// Adds a sentence of the router's own to the reply, once.
    pub fn say(&mut self, sentence: &str) {
        if self.answer.text.contains(sentence) {
            return;
        }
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

    fn is_answered(&self, call: &Call) -> bool {
        let tool = self.catalog().find(&call.name, call.server.as_deref());
        self.answered().any(|(made, earlier)| Some(made) == tool && earlier.arguments == call.arguments)
    }
}

/// What the user said last, and before that: a follow-up takes its values from both.
fn recent_words(messages: &[Message]) -> String {
    let said = messages.iter().rev().filter(|message| message.role == Role::User).take(2);
    said.map(|message| message.content.as_str()).collect::<Vec<_>>().join(". ")
}

fn callable(catalog: &Catalog, tool: usize) -> Callable<'_> {
    Callable { name: catalog.label(tool), schema: &catalog.tools()[tool].grammar_schema().schema }
}
