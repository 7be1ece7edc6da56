//! The engine at work on one task: it renders prompts, decodes replies, and counts what they cost.

use std::borrow::Cow;

use serde_json::Value;

use super::judge::Judge;
use super::spoken_numbers;
use crate::catalog::{self, Catalog};
use crate::chat::{Conversation, Role};
use crate::llm::{Appraisal, Callable, Calling, Engine, Gate, Job, Lane, Output, Prompt, Run};
use crate::machine::measure::millis;
use crate::policy::Grounding;
use crate::router::{
    Control, Menu, Prefix, Proposal, ProposedCall, Record, RouteError, Strategy, Task, ValueProbabilities,
};

/// The most calls in one reply.
pub const MAX_CALLS: usize = 16;

pub struct Session<'a, 'c> {
    pub task: &'a Task<'a>,
    pub judge: &'a Judge,
    pub engine: &'a mut Engine,
    control: &'a mut Control<'c>,
    pub run: Run,
    pub proposal: Proposal,
}

/// What the model wrote for one prompt. Any text has gone to the session's proposal.
pub struct Decoded {
    pub calls: Vec<ProposedCall>,
    /// Present if the model was asked whether to call.
    pub appraisal: Option<Appraisal>,
}

impl<'a, 'c> Session<'a, 'c> {
    pub fn new(
        engine: &'a mut Engine,
        judge: &'a Judge,
        task: &'a Task<'a>,
        control: &'a mut Control<'c>,
    ) -> Self {
        let run = Run { cancel: control.cancel.clone(), fresh: task.options.fresh, ..Run::default() };
        Self { task, judge, engine, control, run, proposal: Proposal::default() }
    }

    /// The proposal of `calls`, with the text and the cost of everything that this session decoded.
    pub fn finish(mut self, calls: Vec<ProposedCall>) -> Proposal {
        let (record, usage) = (&mut self.proposal.record, &self.run.usage);
        record.call_format = self.engine.prompter().call_format().into();
        record.prompt_tokens = usage.prompt_tokens;
        record.cached_tokens = usage.cached_tokens;
        record.completion_tokens = usage.completion_tokens;
        record.evaluated_tokens = usage.evaluated_tokens;
        record.passes = usage.passes;
        record.prefix = if usage.cold { Prefix::Cold } else { Prefix::Warm };
        record.latency_ms.prefill = millis(usage.prefill);
        record.latency_ms.decode = millis(usage.decode);
        Proposal { calls, ..std::mem::take(&mut self.proposal) }
    }

    pub fn has_written(&self) -> bool {
        self.proposal.text.is_some()
    }

    pub fn prompt(&self, conversation: &Conversation, menu: &Menu) -> Result<Prompt, RouteError> {
        let mut prompt = self.engine.prompter().prompt(conversation, &menu.definitions())?;
        let has_system_text = conversation.iter().any(|message| message.role == Role::System);
        prompt.persistent = self.task.toolbox.is_persistent() && !has_system_text;
        Ok(prompt)
    }

    /// Caches the prefix of `menu`, and returns the tokens of it that no other menu shares.
    pub fn warm(&mut self, menu: &Menu, lane: Lane) -> Result<usize, RouteError> {
        let prompt = self.prompt(self.task.conversation, menu)?;
        self.engine.warm(lane, &prompt, &mut self.run)?;
        Ok(prompt.menu_tokens())
    }

    /// What the model makes of `tool` offered alone. With `read_words`, also the log-probability that it
    /// then gives to the words of the request.
    pub fn appraise(
        &mut self,
        conversation: &Conversation,
        tool: usize,
        read_words: bool,
    ) -> Result<(Appraisal, f32), RouteError> {
        let menu = self.task.alone(tool)?;
        let prompt = self.prompt(conversation, &menu)?;
        self.note_considered(&menu);
        let words = match read_words {
            true => self.engine.prompter().request_span(&prompt, conversation, &menu.definitions())?,
            false => 0..0,
        };
        let tool = self.needs_margin().then(|| callable(self.task.catalog(), tool));
        Ok(self.engine.appraise(&prompt, tool, words, &mut self.run)?)
    }

    /// The model's own preference for a call counts where there is no judge, and after a result.
    fn needs_margin(&self) -> bool {
        !self.judge.is_calibrated() || self.task.tools_called().next().is_some()
    }

    /// Decodes the reply to `conversation` with `menu` in the prompt. Without a gate, the reply is text.
    pub fn decode(
        &mut self,
        conversation: &Conversation,
        menu: &Menu,
        lane: Lane,
        gate: Option<Gate>,
    ) -> Result<Decoded, RouteError> {
        let prompt = self.prompt(conversation, menu)?;
        let output = self.generate(conversation, menu, &prompt, lane, gate)?;
        if matches!(gate, Some(Gate::If(_))) && !output.called && !output.cut_off {
            self.note_considered(menu);
        } else {
            self.proposal.note_menu(menu, prompt.token_count());
        }
        let mut calls: Vec<ProposedCall> = Vec::new();
        for (position, arguments) in &output.calls {
            let (tool, name) = (menu.entries[*position].tool, &menu.entries[*position].definition.name);
            let proposed = calls.last().map(|call| (&call.name, &call.arguments));
            let made = conversation.calls_made().filter(|_| !self.task.options.demands_a_call());
            // A small model tends to repeat itself, and to ask again for a result that it already has.
            // Within one reply, only a repeat right after its original is a slip.
            let mut earlier = proposed.into_iter().chain(made.map(|call| (&call.name, &call.arguments)));
            if !earlier.any(|call| call == (name, arguments)) {
                let values = arguments.as_object().into_iter().flatten();
                let weighed =
                    values.filter_map(|(key, value)| Some((key.clone(), output.probability(key, value)?)));
                let (name, arguments, odds) =
                    (name.clone(), arguments.clone(), ValueProbabilities::Stock(weighed.collect()));
                calls.push(ProposedCall { name, arguments, odds, ..ProposedCall::default() });
                self.note_loosened(tool);
            }
        }
        if calls.is_empty() && !output.calls.is_empty() && !self.has_written() {
            self.generate(conversation, menu, &prompt, lane, None)?;
        }
        Ok(Decoded { calls, appraisal: output.appraisal })
    }

    fn generate(
        &mut self,
        conversation: &Conversation,
        menu: &Menu,
        prompt: &Prompt,
        lane: Lane,
        gate: Option<Gate>,
    ) -> Result<Output, RouteError> {
        let (options, catalog) = (self.task.options, self.task.catalog());
        let bad_format =
            |error| RouteError::BadRequest(format!("the response format cannot be used: {error:#}"));
        let format = options.format.as_ref().map(catalog::grammar_schema).transpose().map_err(bad_format)?;
        let schemas: Vec<_> =
            menu.entries.iter().map(|entry| self.schema(conversation, entry.tool)).collect();
        let tools = menu.entries.iter().zip(&schemas);
        let tools = tools.map(|(entry, schema)| Callable { name: catalog.label(entry.tool), schema });
        // One tool without parameters has one possible call, which is then known without being decoded.
        let takes_nothing =
            |schema: &Value| schema["properties"].as_object().is_none_or(|all| all.is_empty());
        let only_call =
            matches!(&menu.entries[..], [one] if takes_nothing(&catalog.tools()[one.tool].schema));
        // After a tool's result the reply is usually text, so no call is guessed.
        let words = conversation.new_request().map(|_| recent_words(conversation));
        let calling = gate.map(|gate| Calling {
            tools: tools.collect(),
            max_calls: if options.parallel_calls && !only_call { MAX_CALLS } else { 1 },
            gate,
            request: words.as_deref(),
            weighs_text: self.needs_margin(),
        });
        let job = Job {
            prompt,
            calling,
            format: format.as_ref().map(|format| &format.schema),
            sampling: &options.sampling,
            stop: &options.stop,
            reports: conversation.last().is_some_and(|last| last.role == Role::Tool),
            max_tokens: self.tokens_left(),
        };
        let output = self.engine.generate(lane, &job, &mut self.run, &mut |text| self.control.send(text))?;
        let was_text = !output.called && !matches!(gate, Some(Gate::If(_)));
        if was_text || !output.text.is_empty() {
            self.proposal.text.get_or_insert_default().push_str(&output.text);
        }
        if output.cut_off {
            self.proposal.note_cut_off(output.called);
        }
        Ok(output)
    }

    /// How many more tokens the reply may take.
    pub fn tokens_left(&self) -> usize {
        self.task.options.max_tokens.saturating_sub(self.run.usage.completion_tokens)
    }

    /// The schema to decode a call of `tool` under: its own, narrowed by value lists.
    pub fn bound_schema(&self, conversation: &Conversation, tool: usize) -> Cow<'a, Value> {
        let (toolbox, tool) = (self.task.toolbox, &self.task.catalog().tools()[tool]);
        let (values, is_verb) = (toolbox.values(conversation), |stem: &str| toolbox.index().is_verb(stem));
        let bound = Grounding::new(&values, &is_verb, conversation).bind(tool).map(|binding| binding.schema);
        bound.map_or(Cow::Borrowed(&tool.grammar_schema().schema), Cow::Owned)
    }

    /// The same for a stock model, which must also be kept from dropping a number that was spoken.
    fn schema(&self, conversation: &Conversation, tool: usize) -> Cow<'a, Value> {
        let schema = self.bound_schema(conversation, tool);
        let request = conversation.new_request().filter(|_| self.task.options.strategy == Strategy::Auto);
        request.and_then(|request| spoken_numbers::requiring(&schema, request)).map_or(schema, Cow::Owned)
    }

    /// Records `tool` as the menu, for a request that was offered it and made no call of it.
    pub fn note_offered(&mut self, tool: usize) -> Result<(), RouteError> {
        self.note_menu(&self.task.alone(tool)?)
    }

    /// Records `menu`, with the length of its prompt in the model's own template, as the full list's would be.
    pub fn note_menu(&mut self, menu: &Menu) -> Result<(), RouteError> {
        self.proposal.note_menu(menu, self.prompt(self.task.conversation, menu)?.token_count());
        Ok(())
    }

    pub fn warn(&mut self, warning: String) {
        self.proposal.record.merge_lists(Record { warnings: vec![warning], ..Record::default() });
    }

    pub fn note_considered(&mut self, menu: &Menu) {
        let considered = menu.entries.iter().map(|entry| entry.definition.name.clone()).collect();
        self.proposal.record.merge_lists(Record { considered, ..Record::default() });
    }

    pub fn note_loosened(&mut self, tool: usize) {
        let tool = &self.task.catalog().tools()[tool];
        for loosened in &tool.grammar_schema().loosened {
            self.warn(format!(
                "tool {tool}: `{}` was checked after decoding, not during it",
                loosened.keyword
            ));
        }
    }
}

impl Drop for Session<'_, '_> {
    fn drop(&mut self) {
        self.engine.end_request();
    }
}

/// What the user said last, and before that: a follow-up takes its values from both.
pub fn recent_words(conversation: &Conversation) -> String {
    let said = conversation.iter().rev().filter(|message| message.role == Role::User).take(2);
    said.map(|message| message.content.as_str()).collect::<Vec<_>>().join(". ")
}

fn callable(catalog: &Catalog, tool: usize) -> Callable<'_> {
    Callable { name: catalog.label(tool), schema: &catalog.tools()[tool].grammar_schema().schema }
}
