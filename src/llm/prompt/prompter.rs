//! Turns a conversation and a menu into tokens, in the model's own template.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use llama_cpp_2::model::LlamaModel;
use serde_json::{Value, json};

use super::dialect::{Dialect, TunedPrompt, VERSION};
use super::syntax::{GENERIC, Syntax};
use super::template::{Template, python_json};
use super::tool::ToolDefinition;
use super::vocab::Vocab;
use crate::base::digest::Digest;
use crate::chat::{Call, Message, Role};
use crate::llm::error::Error;
use crate::llm::llama::model::{dialect_of, load_vocabulary};
use crate::llm::token::{Token, common_prefix};
use crate::models::Llm;

/// For model files that carry no template.
const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                      <|im_start|>assistant\n{{ '' }}";
const GENERIC_BEFORE_TOOLS: &str = "You can call these tools:";
const GENERIC_AFTER_TOOLS: &str = "To call a tool, reply with only this JSON, one line for each call:\n\
    {\"name\": \"<tool name>\", \"arguments\": {<arguments>}}\nIf no tool fits, answer in plain text.";
/// Stands in for a name or a message where the template is probed. No real text is likely to start so.
const PROBE: &str = "§probe";

/// In Granite 4's template: the start and end of the instructions that follow the tools, and the text before
/// which they work as well.
const LATE_INSTRUCTIONS: [&str; 3] =
    [r"\n\nFor each tool call,", "fulfill the request.", r"\n\nYou are provided with function signatures"];

/// A tokenized prompt, with the points up to which other prompts will repeat it.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(in crate::llm) tokens: Vec<Token>,
    /// Where the text that any menu shares ends.
    pub(in crate::llm) shared: usize,
    /// Where the text that any conversation with this menu shares ends.
    pub(in crate::llm) stable: usize,
    /// The stable text holds nothing from a request, so its state may be kept on disk.
    pub persistent: bool,
}

impl Prompt {
    pub fn token_count(&self) -> usize {
        self.tokens.len()
    }

    /// The tokens of its cached prefix that no other menu shares.
    pub fn menu_tokens(&self) -> usize {
        self.stable - self.shared
    }
}

/// How much of a conversation's structure the template is given.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// Calls and results as such.
    Native,
    /// Alternating user and assistant text, which every template takes.
    Flat,
}

/// A model's vocabulary, template and call syntax.
pub struct Prompter {
    pub(in crate::llm) vocab: Arc<Vocab>,
    pub(in crate::llm) syntax: &'static Syntax,
    template: Template,
    /// For one tool, with the instructions in front of it. All tools' prefixes then share them.
    single: Option<Template>,
    /// Present if the vocabulary can express the tuned format.
    dialect: Option<Dialect>,
    renders_system: bool,
    renders_calls: bool,
    digest: Digest,
}

impl Prompter {
    /// Reads a model's vocabulary and template, but not its weights.
    pub fn load(llm: &Llm) -> Result<Self> {
        Self::of_model(load_vocabulary(&llm.path)?)
    }

    pub(in crate::llm) fn of_model(model: Arc<LlamaModel>) -> Result<Self> {
        let source = model.chat_template(Some("tool_use")).or_else(|_| model.chat_template(None));
        let source = source.map_or(Ok(CHATML.into()), |source| source.to_string())?;
        Self::new(model, &source)
    }

    pub(in crate::llm) fn new(model: Arc<LlamaModel>, source: &str) -> Result<Self> {
        let vocab = Arc::new(Vocab::new(model)?);
        let template = Template::new(source, &vocab.bos_text(), &vocab.eos_text())?;
        let single = with_instructions_first(source)
            .map(|source| Template::new(&source, &vocab.bos_text(), &vocab.eos_text()))
            .transpose()?;
        let pieces = (0..vocab.size() as Token).map(|token| vocab.piece(token));
        let digest = Digest::of(pieces.chain([source.as_bytes()]));
        let syntax = Syntax::of_template(source);
        let dialect = Dialect::new(&vocab);
        let mut prompter = Self {
            vocab,
            syntax,
            template,
            single,
            dialect,
            renders_system: true,
            renders_calls: true,
            digest,
        };

        let user = Message::new(Role::User, "Hello");
        let shows_probe = |prompter: &Self, messages: &[Message], tools: &[ToolDefinition]| {
            prompter.render_as(Form::Native, messages, tools).is_ok_and(|text| text.contains(PROBE))
        };
        prompter.renders_system =
            shows_probe(&prompter, &[Message::new(Role::System, PROBE), user.clone()], &[]);
        if !shows_probe(&prompter, std::slice::from_ref(&user), &[probe_tool()]) {
            prompter.syntax = &GENERIC;
        }
        if prompter.replies_with_space() {
            prompter.syntax = prompter.syntax.spaced();
        }
        let call = Call { name: PROBE.into(), server: None, arguments: json!({}) };
        let called = Message { calls: vec![call], ..Message::new(Role::Assistant, "") };
        let mut history = vec![user.clone(), called, Message::new(Role::Tool, "1")];
        prompter.renders_calls = shows_probe(&prompter, &history, &[]);
        // Mistral Nemo's template loses the system text unless the user spoke last.
        history[1].calls[0].name = "tool".into();
        history.insert(0, Message::new(Role::System, PROBE));
        prompter.renders_system &=
            prompter.render_as(Form::Native, &history, &[]).ok().is_none_or(|text| text.contains(PROBE));
        prompter.render(&[user], &[])?;
        Ok(prompter)
    }

    /// Whether a past reply, once tokenized, starts with a space that the prompt before it lacks.
    fn replies_with_space(&self) -> bool {
        let read = |messages: &[Message]| -> Option<String> {
            let tokens = self.vocab.tokenize(&self.render_as(Form::Flat, messages, &[]).ok()?);
            String::from_utf8(tokens.iter().flat_map(|&token| self.vocab.piece(token)).copied().collect())
                .ok()
        };
        let turns = [(Role::User, "Hello"), (Role::Assistant, PROBE), (Role::User, "Hello")];
        let turns = turns.map(|(role, text)| Message::new(role, text));
        read(&turns).is_some_and(|text| text.contains(&format!(" {PROBE}")))
            && read(&turns[..1]).is_some_and(|text| !text.ends_with(' '))
    }

    /// The name of the form in which this model writes calls.
    pub fn call_format(&self) -> &'static str {
        self.syntax.name
    }

    /// Changes whenever token counts could.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// The tokens that `tool` adds to a list of tools.
    pub fn tool_tokens(&self, tool: &ToolDefinition) -> Result<usize> {
        let messages = [Message::new(Role::User, PROBE)];
        let tools = [probe_tool(), probe_tool(), tool.clone()];
        let (without, with) = (self.render(&messages, &tools[..2])?, self.render(&messages, &tools)?);
        let start = with.floor_char_boundary(common_prefix(without.as_bytes(), with.as_bytes()));
        let end = with.ceil_char_boundary(start + with.len().saturating_sub(without.len()));
        Ok(self.vocab.tokenize(&with[start..end]).len())
    }

    pub fn prompt(&self, messages: &[Message], tools: &[ToolDefinition]) -> Result<Prompt> {
        let tokens = self.vocab.tokenize_prompt(&self.render(messages, tools)?);
        let mut other: Vec<_> = messages.iter().take_while(|m| m.role == Role::System).cloned().collect();
        other.push(Message::new(Role::User, PROBE));
        let repeated = |tools: &[ToolDefinition]| -> Result<usize> {
            let other = self.vocab.tokenize_prompt(&self.render(&other, tools)?);
            Ok(common_prefix(&tokens[..tokens.len().saturating_sub(1)], &other))
        };
        let stable = repeated(tools)?;
        let probes = vec![probe_tool(); tools.len().min(2)];
        let shared = if tools.is_empty() { stable } else { repeated(&probes)?.min(stable) };
        Ok(Prompt { tokens, shared, stable, persistent: false })
    }

    /// The prompt in which a tuned model appraises and calls `tool`. Calls that were already made in this
    /// reply are a trailing assistant message. With `persistent`, the tool's block may be kept on disk.
    ///
    /// A tool of more than [`MAX_BLOCK_TOKENS`](super::dialect::MAX_BLOCK_TOKENS) does not fit.
    pub fn tuned_prompt(
        &self,
        messages: &[Message],
        tool: &ToolDefinition,
        persistent: bool,
    ) -> Result<TunedPrompt, Error> {
        self.dialect()?.prompt(messages, tool, persistent)
    }

    /// Has tuned prompts written in the version of the format that the model's adapter was trained on.
    pub fn for_adapter_of(mut self, llm: &Llm) -> Result<Self> {
        if let Some((dialect, adapter)) = self.dialect.as_mut().zip(llm.adapter.as_ref()) {
            dialect.version = dialect_of(adapter)?;
            let (file, version) = (&adapter.file, dialect.version);
            ensure!(
                (1..=VERSION).contains(&version),
                "the adapter {file} has format {version}, which needs a newer shortlist"
            );
        }
        Ok(self)
    }

    pub(in crate::llm) fn dialect(&self) -> Result<&Dialect> {
        self.dialect
            .as_ref()
            .context("the model lacks the control tokens of Granite 4, which the tuned format needs")
    }

    /// Where the last user message lies in `prompt`, which was made of these messages and tools.
    pub fn request_span(
        &self,
        prompt: &Prompt,
        messages: &[Message],
        tools: &[ToolDefinition],
    ) -> Result<Range<usize>> {
        let mut other = messages.to_vec();
        if let Some(request) = other.iter_mut().rfind(|message| message.role == Role::User) {
            request.content = PROBE.into();
        }
        let other = self.vocab.tokenize_prompt(&self.render(&other, tools)?);
        let start = common_prefix(&prompt.tokens, &other);
        let same_end =
            prompt.tokens[start..].iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b);
        Ok(start..prompt.tokens.len() - same_end.count())
    }

    pub(in crate::llm) fn render(&self, messages: &[Message], tools: &[ToolDefinition]) -> Result<String> {
        // Templates refuse much that clients send: results without calls, two user turns in a row.
        let native = (!self.syntax.is_generic()).then(|| self.render_as(Form::Native, messages, tools).ok());
        let mut text = match native.flatten() {
            Some(text) => text,
            None => {
                self.render_as(Form::Flat, messages, tools).context("the model's chat template failed")?
            }
        };
        // Some templates open a thought whatever `enable_thinking` says.
        if text.trim_end().ends_with("<think>") {
            text.push_str("\n</think>\n\n");
        }
        Ok(text)
    }

    fn render_as(&self, form: Form, messages: &[Message], tools: &[ToolDefinition]) -> Result<String> {
        let mut tools: Vec<Value> = tools.iter().map(|tool| self.vocab.guard_json(&tool.to_json())).collect();
        let leading = messages.iter().take_while(|message| message.role == Role::System).count();
        let mut system: Vec<String> =
            messages[..leading].iter().map(|message| self.vocab.guard(&message.content).into()).collect();
        if self.syntax.is_generic() && !tools.is_empty() {
            let listed: Vec<_> = tools.drain(..).map(|tool| python_json(&tool["function"])).collect();
            system.push([GENERIC_BEFORE_TOOLS, &listed.join("\n"), GENERIC_AFTER_TOOLS].join("\n"));
        }
        let mut turns = match form {
            Form::Native => self.native_turns(&messages[leading..]),
            Form::Flat => self.flat_turns(&messages[leading..]),
        };
        // Some templates put the tools in a user's turn, or take the first turn for one.
        let greets = form == Form::Native
            && turns.iter().any(|turn| turn["role"] == "user")
            && turns[0].get("tool_calls").is_none();
        if turns.first().is_none_or(|turn| turn["role"] != "user") && !greets {
            turns.insert(0, json!({"role": "user", "content": ""}));
        }
        let system = system.join("\n\n");
        if self.renders_system && !system.is_empty() {
            turns.insert(0, json!({"role": "system", "content": system}));
        } else if !system.is_empty() {
            prepend(&mut turns[0], &system);
        }
        self.single.as_ref().filter(|_| tools.len() == 1).unwrap_or(&self.template).render(&turns, &tools)
    }

    fn native_turns(&self, messages: &[Message]) -> Vec<Value> {
        // Nine letters and digits, as Mistral's templates demand.
        let id = |number: usize| format!("call{number:05}");
        let (mut made, mut answered) = (0, 0);
        let turn = |message: &Message| {
            if !message.calls.is_empty() && !self.renders_calls {
                return json!({"role": message.role, "content": self.with_calls(message)});
            }
            let mut turn = json!({"role": message.role, "content": self.vocab.guard(&message.content)});
            if message.role == Role::Tool {
                turn["tool_call_id"] = id(answered).into();
                answered += 1;
            } else if !message.calls.is_empty() {
                let call = |((name, arguments), number): ((String, Value), usize)| json!({"id": id(number), "type": "function", "function": {"name": name, "arguments": arguments}});
                turn["tool_calls"] = self.guarded_calls(message).into_iter().zip(made..).map(call).collect();
                answered = made;
                made += message.calls.len();
            }
            turn
        };
        messages.iter().map(turn).collect()
    }

    fn flat_turns(&self, messages: &[Message]) -> Vec<Value> {
        let mut turns: Vec<Value> = Vec::new();
        for message in messages {
            let (role, content) = match message.role {
                Role::Assistant => ("assistant", self.with_calls(message)),
                Role::Tool => ("user", format!("Tool result: {}", self.vocab.guard(&message.content))),
                Role::User | Role::System => ("user", self.vocab.guard(&message.content).into()),
            };
            if role == "assistant" && content.is_empty() {
                continue;
            }
            let mut turn = json!({"role": role, "content": content});
            if let Some(previous) = turns.pop_if(|previous| previous["role"] == role) {
                prepend(&mut turn, previous["content"].as_str().unwrap_or_default());
            }
            turns.push(turn);
        }
        turns
    }

    fn guarded_calls(&self, message: &Message) -> Vec<(String, Value)> {
        let guarded =
            |call: &Call| (self.vocab.guard(&call.name).into(), self.vocab.guard_json(&call.arguments));
        message.calls.iter().map(guarded).collect()
    }

    /// A message's text, followed by its calls in the model's syntax.
    fn with_calls(&self, message: &Message) -> String {
        let text = self.vocab.guard(&message.content).into_owned();
        if message.calls.is_empty() {
            return text;
        }
        let calls = self.syntax.write(&self.guarded_calls(message)).trim_start().to_owned();
        if text.is_empty() { calls } else { format!("{text}\n{calls}") }
    }
}

fn with_instructions_first(source: &str) -> Option<String> {
    let [first, last, place] = LATE_INSTRUCTIONS;
    let (start, place) = (source.find(first)?, source.find(place)?);
    let end = start + source[start..].find(last)? + last.len();
    // The space keeps the full stop a token of its own, so that the prompt has as many tokens as before.
    Some([&source[..place], &source[start..end], " ", source.get(place..start)?, &source[end..]].concat())
}

fn prepend(turn: &mut Value, text: &str) {
    turn["content"] = format!("{text}\n\n{}", turn["content"].as_str().unwrap_or_default()).into();
}

fn probe_tool() -> ToolDefinition {
    let parameters = json!({"type": "object", "properties": {}});
    ToolDefinition { name: PROBE.into(), description: String::new(), parameters }
}
