//! The prompt format that a routing adapter is trained on, token for token as in `training/dialect.py`.
//!
//! ```text
//! opening | one tool's block | context: system text, earlier turns | live part | reply
//! ```
//!
//! The format is part of the adapter: if one changes, the other must. An adapter's file names its
//! version. Version 1 is longer: a block is JSON, a header follows the request, and a reply names its tool.

use std::sync::Arc;

use serde_json::{Value, json};

use super::syntax::{Syntax, TUNED, TUNED_1};
use super::template::{compact_json, python_json};
use super::tool::ToolDefinition;
use super::vocab::Vocab;
use crate::chat::{Call, Message, Role};
use crate::llm::error::Error;
use crate::llm::token::Token;

pub const VERSION: u64 = 2;
/// Every block ends just before this position, where the context starts.
pub const TOOLS_END: usize = 2048;
/// Where the live part sees the opening end. A block or a context is computed right after the opening.
pub const OPENING_END: usize = TOOLS_END - 256;
/// The most tokens in a tool's block. The opening needs the positions that this leaves.
pub const MAX_BLOCK_TOKENS: usize = TOOLS_END - 128;

/// The text of Granite's template, with the instructions moved in front of the tool.
const INSTRUCTIONS: &str = "You are a helpful assistant with access to the following tools. \
    You may call one or more tools to assist with the user query.\n\n\
    For each tool call, return a json object with function name and arguments within \
    <tool_call></tool_call> XML tags:\n\
    <tool_call>\n{\"name\": <function-name>, \"arguments\": <args-json-object>}\n</tool_call>. \
    If a tool does not exist in the provided list of tools, \
    notify the user that you do not have the ability to fulfill the request. \n\n\
    You are provided with function signatures within <tools></tools> XML tags:\n<tools>";

/// A conversation and one tool, in the parts that are evaluated and cached separately.
#[derive(Clone, Debug)]
pub struct TunedPrompt {
    pub(in crate::llm) opening: Arc<[Token]>,
    pub(in crate::llm) block: Vec<Token>,
    /// The system text and earlier turns, cut after the header of each of the user's messages. One more
    /// exchange therefore adds a stretch and changes none.
    pub(in crate::llm) context: Vec<Vec<Token>>,
    /// How many tokens at the start of the context are the system message.
    pub(in crate::llm) system_tokens: usize,
    /// The last request, and the calls and results since.
    pub(in crate::llm) live: Vec<Token>,
    /// The tool is from a catalog file, so its block may be kept on disk.
    pub(in crate::llm) persistent: bool,
}

impl TunedPrompt {
    pub fn token_count(&self) -> usize {
        self.opening.len()
            + self.block.len()
            + self.context.iter().map(Vec::len).sum::<usize>()
            + self.live.len()
    }

    pub fn live_tokens(&self) -> usize {
        self.live.len()
    }

    pub fn block_tokens(&self) -> usize {
        self.block.len()
    }
}

#[derive(Clone, Copy)]
enum Turn<'a> {
    User(&'a str),
    Reply(&'a str),
    Call(&'a Call),
    Result(&'a str),
}

pub struct Dialect {
    vocab: Arc<Vocab>,
    pub version: u64,
    opening: Arc<[Token]>,
    pub end: Token,
    /// After it, the model describes the tool that it needs. Version 1 was not trained to.
    pub need: Token,
    pub newline: Token,
    pub call: Token,
    call_end: Token,
    result: Token,
    result_end: Token,
    role: Token,
    role_end: Token,
    tools_end: Token,
}

impl Dialect {
    /// `None` unless the vocabulary has the control tokens of Granite 4.
    pub fn new(vocab: &Arc<Vocab>) -> Option<Self> {
        let token = |spelling| <[Token; 1]>::try_from(vocab.tokenize(spelling)).ok().map(|[token]| token);
        Some(Self {
            version: VERSION,
            end: token("<|end_of_text|>")?,
            need: token("<tools>")?,
            newline: token("\n")?,
            call: token("<tool_call>")?,
            call_end: token("</tool_call>")?,
            result: token("<tool_response>")?,
            result_end: token("</tool_response>")?,
            role: token("<|start_of_role|>")?,
            role_end: token("<|end_of_role|>")?,
            tools_end: token("</tools>")?,
            opening: vocab.tokenize(&format!("<|start_of_role|>system<|end_of_role|>{INSTRUCTIONS}")).into(),
            vocab: vocab.clone(),
        })
        .filter(|dialect| dialect.opening.len() + MAX_BLOCK_TOKENS <= TOOLS_END)
    }

    pub fn syntax(&self) -> &'static Syntax {
        if self.version == 1 { &TUNED_1 } else { &TUNED }
    }

    pub fn prompt(
        &self,
        messages: &[Message],
        tool: &ToolDefinition,
        persistent: bool,
    ) -> Result<TunedPrompt, Error> {
        let block = self.block(tool);
        if block.len() > MAX_BLOCK_TOKENS {
            return Err(Error::DoesNotFit { prompt_tokens: block.len(), context_tokens: MAX_BLOCK_TOKENS });
        }
        let system = messages.iter().filter(|message| message.role == Role::System);
        let system = system.map(|message| message.content.as_str()).collect::<Vec<_>>().join("\n");
        let system = if system.is_empty() { Vec::new() } else { self.message("system", &self.text(&system)) };
        let turns: Vec<_> = messages.iter().flat_map(turns_of).collect();
        // Without a user's message, everything is taken to follow an empty request.
        let (earlier, request, since) = (turns.iter().enumerate().rev())
            .find_map(|(at, turn)| match turn {
                Turn::User(request) => Some((&turns[..at], *request, &turns[at + 1..])),
                _ => None,
            })
            .unwrap_or((&[], "", &turns));
        Ok(TunedPrompt {
            opening: self.opening.clone(),
            block,
            system_tokens: system.len(),
            context: self.context(system, earlier),
            live: self.live(request, since),
            persistent,
        })
    }

    pub fn block(&self, tool: &ToolDefinition) -> Vec<Token> {
        match self.version {
            1 => [self.line(&python_json(&tool.to_json())), vec![self.tools_end, self.end, self.newline]]
                .concat(),
            _ => [self.line(&tool.signature()), vec![self.tools_end]].concat(),
        }
    }

    /// Earlier turns are written as Granite's own template writes them.
    fn context(&self, system: Vec<Token>, earlier: &[Turn]) -> Vec<Vec<Token>> {
        let (mut stretches, mut stretch) = (Vec::new(), system);
        let share_a_message = |a: &Turn, b: &Turn| {
            matches!((a, b), (Turn::Call(_), Turn::Call(_)) | (Turn::Result(_), Turn::Result(_)))
        };
        for group in earlier.chunk_by(share_a_message) {
            let body: Vec<_> = group.iter().flat_map(|&turn| self.earlier_turn(turn)).collect();
            match group[0] {
                Turn::User(_) => {
                    stretch.extend(self.header("user"));
                    stretches.push(std::mem::replace(&mut stretch, body));
                    stretch.extend([self.end, self.newline]);
                }
                Turn::Reply(_) => stretch.extend(self.message("assistant", &body)),
                // No line break comes before the first call.
                Turn::Call(_) => stretch.extend(self.message("assistant", &body[1..])),
                Turn::Result(_) => stretch.extend(self.message("user", &body)),
            }
        }
        stretch.extend(self.header("user"));
        stretches.push(stretch);
        stretches
    }

    fn earlier_turn(&self, turn: Turn) -> Vec<Token> {
        let tagged = |start, text: &str, end| [&[self.newline, start][..], &self.line(text), &[end]].concat();
        match turn {
            Turn::User(text) | Turn::Reply(text) => self.text(text),
            Turn::Call(call) => {
                let entry = python_json(&json!({"name": call.name, "arguments": call.arguments}));
                tagged(self.call, &entry, self.call_end)
            }
            Turn::Result(text) => tagged(self.result, text, self.result_end),
        }
    }

    fn live(&self, request: &str, since: &[Turn]) -> Vec<Token> {
        let (after_request, after_call) = match self.version {
            1 => (
                [vec![self.end, self.newline], self.header("assistant")].concat(),
                vec![self.call_end, self.newline],
            ),
            _ => (vec![self.role_end], vec![self.role_end]),
        };
        let mut tokens = [self.text(request), after_request].concat();
        for &turn in since {
            tokens.extend(match turn {
                Turn::User(text) | Turn::Reply(text) => [self.text(text), vec![self.newline]].concat(),
                Turn::Call(Call { name, arguments, .. }) => {
                    let arguments = match arguments {
                        Value::String(raw) => raw.clone(),
                        _ if self.version == 1 => python_json(arguments),
                        _ => compact_json(arguments),
                    };
                    let entry = [name, self.syntax().after_name, &arguments].concat();
                    [&[self.call][..], &self.text(&entry), &after_call].concat()
                }
                Turn::Result(text) => [vec![self.result], self.text(text), vec![self.result_end]].concat(),
            });
        }
        tokens
    }

    fn message(&self, role: &str, body: &[Token]) -> Vec<Token> {
        [&self.header(role), body, &[self.end, self.newline]].concat()
    }

    fn header(&self, role: &str) -> Vec<Token> {
        [vec![self.role], self.text(role), vec![self.role_end]].concat()
    }

    /// Text with a line break on each side.
    fn line(&self, text: &str) -> Vec<Token> {
        self.text(&format!("\n{text}\n"))
    }

    /// Anyone's text. It never becomes a control token.
    fn text(&self, text: &str) -> Vec<Token> {
        self.vocab.tokenize_plain(text)
    }
}

fn turns_of(message: &Message) -> impl Iterator<Item = Turn<'_>> {
    let text = match (message.role, message.content.as_str()) {
        (Role::System, _) | (_, "") => None,
        (Role::User, text) => Some(Turn::User(text)),
        (Role::Assistant, text) => Some(Turn::Reply(text)),
        (Role::Tool, text) => Some(Turn::Result(text)),
    };
    text.into_iter().chain(message.calls.iter().map(Turn::Call))
}
