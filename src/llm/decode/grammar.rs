//! Compiles menus into llguidance grammars, each once.
//!
//! The matcher is driven directly: llama.cpp's sampler for it yields no forced tokens, and leaves
//! the logits unconstrained after an error.

use std::fmt::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::base::digest::Digest;
use crate::base::lru::SizedLru;
use crate::catalog::{MAX_PROPERTIES, Validator, requires};
use crate::llm::prompt::syntax::{Arguments, GENERIC, PYTHON_CONSTANTS, Syntax, keyword};
use crate::llm::prompt::vocab::Vocab;
use crate::llm::token::Token;

/// The cache is bounded by the size of the grammars' sources, each counted as at least
/// [`MIN_SOURCE_BYTES`]. A compiled grammar takes some tens of times its source.
const MAX_SOURCE_BYTES: usize = 512 * 1024;
const MIN_SOURCE_BYTES: usize = 4 * 1024;

/// A tool that the model may call.
#[derive(Clone, Copy, Debug)]
pub struct Callable<'a> {
    pub name: &'a str,
    /// A schema that llguidance can express.
    pub schema: &'a Value,
}

struct Tokenizer {
    vocab: Arc<Vocab>,
    trie: TokTrie,
}

impl TokenizerEnv for Tokenizer {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        let tokens = self.trie.tokenize_with_greedy_fallback(bytes, |text| self.vocab.tokenize_plain(text));
        // A tokenizer that normalises its input would force other bytes than the grammar's.
        if self.trie.decode_raw(&tokens) == bytes { tokens } else { self.trie.greedy_tokenize(bytes) }
    }
}

pub struct Grammars {
    vocab: Arc<Vocab>,
    syntax: &'static Syntax,
    factory: ParserFactory,
    compiled: SizedLru<Digest, Matcher>,
}

impl Grammars {
    pub fn new(vocab: Arc<Vocab>, syntax: &'static Syntax) -> Result<Self> {
        let word = |token: Token| match vocab.piece(token) {
            piece if vocab.is_special(token) => [&[TokTrie::SPECIAL_TOKEN_MARKER], piece].concat(),
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            piece => piece.to_vec(),
        };
        let words: Vec<_> = (0..vocab.size() as Token).map(word).collect();
        let end = *vocab.ends().first().context("the model has no token that ends a reply")?;
        let trie =
            TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words).with_eos_tokens(vocab.ends());
        let tokenizer: TokEnv = Arc::new(Tokenizer { vocab: vocab.clone(), trie });
        let mut factory = ParserFactory::new_simple(&tokenizer)?;
        factory.quiet();
        // An optional property takes four items of a row, and one mask makes a row for each way to end a value.
        let limits = factory.limits_mut();
        limits.max_items_in_row = 8 * MAX_PROPERTIES;
        limits.step_max_items = 100 * limits.max_items_in_row;
        limits.verbose_errors = false;
        Ok(Self { vocab, syntax, factory, compiled: SizedLru::new(MAX_SOURCE_BYTES) })
    }

    /// A matcher for one to `max_calls` calls of `tools`.
    pub fn calls(&mut self, tools: &[Callable], max_calls: usize) -> Result<Matcher> {
        self.calls_in(self.syntax, tools, max_calls)
    }

    /// A matcher for one call in the tuned format. The `nullable` parameters may be `null`, or else their
    /// required members.
    pub fn tuned_call(&mut self, syntax: &Syntax, tool: Callable, nullable: &[&str]) -> Result<Matcher> {
        let mut schema = tool.schema.clone();
        for key in nullable {
            if let Some(property) =
                schema.get_mut("properties").and_then(|properties| properties.get_mut(key))
            {
                allow_null(property);
            }
        }
        self.calls_in(syntax, &[Callable { schema: &schema, ..tool }], 1)
    }

    fn calls_in(&mut self, syntax: &Syntax, tools: &[Callable], max_calls: usize) -> Result<Matcher> {
        let more = match syntax.separator {
            Some(separator) if max_calls > 1 => {
                format!("({} call){{0,{}}}", self.markup(separator), max_calls - 1)
            }
            _ => String::new(),
        };
        let mut source =
            format!("start: {} call {more} {}\n", self.markup(syntax.open), self.markup(syntax.close));
        let choices: Vec<_> = (0..tools.len()).map(|n| format!("tool{n}")).collect();
        _ = writeln!(source, "call: {}", choices.join(" | "));
        let mut tools = tools.to_vec();
        tools.sort_by_key(|tool| tool.name);
        for (n, tool) in tools.iter().enumerate() {
            // One literal for each stretch of text, since llguidance's lexer is greedy.
            let mut head = self.vocab.split_markup(syntax.before_name);
            let name = syntax.spell(tool.name);
            head.extend((!name.is_empty()).then_some(Err(name.as_str())));
            head.extend(self.vocab.split_markup(syntax.after_name));
            _ = writeln!(
                source,
                "tool{n}: {} args{n} {}",
                terminals(&head),
                self.markup(syntax.after_arguments)
            );
            match syntax.arguments {
                Arguments::Object | Arguments::Bare => {
                    _ = writeln!(source, "args{n}: {}", json_rule(tool.schema, syntax))
                }
                Arguments::Keywords => keyword_rules(&format!("args{n}"), tool.schema, &mut source),
            }
        }
        self.compile(source).context("the menu's grammar does not compile")
    }

    /// A matcher for a reply that is one JSON value.
    pub fn json(&mut self, schema: &Value) -> Result<Matcher> {
        self.compile(format!("start: {}\n", json_rule(schema, &GENERIC)))
            .context("the response format does not compile")
    }

    fn markup(&self, markup: &str) -> String {
        terminals(&self.vocab.split_markup(markup))
    }

    fn compile(&mut self, source: String) -> Result<Matcher> {
        let key = Digest::of([&source]);
        if let Some(matcher) = self.compiled.get(&key) {
            return Ok(matcher.deep_clone());
        }
        let bytes = source.len().max(MIN_SOURCE_BYTES);
        let matcher = Matcher::new(Ok(self.factory.create_parser(TopLevelGrammar::from_lark(source))?));
        // Requests get deep copies, so that the states their lexers learn do not pile up here.
        self.compiled.insert(key, matcher.deep_clone(), bytes);
        Ok(matcher)
    }
}

/// An object whose members may be `null` may not be so itself. The model gives up on a whole object too readily,
/// and a question about one member is clearer.
fn allow_null(property: &mut Value) {
    if !allow_null_members(property) {
        *property = json!({"anyOf": [property.take(), {"type": "null"}]});
    }
}

/// Returns whether `schema` is an object with such members.
fn allow_null_members(schema: &mut Value) -> bool {
    schema.get_mut("items").map(allow_null_members);
    let (required, mut has_any) = (schema["required"].as_array().cloned().unwrap_or_default(), false);
    for (key, member) in schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flatten() {
        if member["type"].is_string() && required.contains(&key.as_str().into()) {
            allow_null(member);
            has_any = true;
        } else {
            allow_null_members(member);
        }
    }
    has_any
}

fn terminals(parts: &[Result<Token, &str>]) -> String {
    let terminal = |run: &[Result<Token, &str>]| match run {
        [Ok(token)] => format!("<[{token}]>"),
        _ => Value::from(run.iter().filter_map(|part| part.err()).collect::<String>()).to_string(),
    };
    parts.chunk_by(|a, b| a.is_err() && b.is_err()).map(terminal).collect::<Vec<_>>().join(" ")
}

/// Whitespace is fixed to the template's, so that punctuation and keys are forced.
fn json_rule(schema: &Value, syntax: &Syntax) -> String {
    let [comma, colon] = syntax.separators();
    let mut schema = if schema.is_object() { schema.clone() } else { json!({}) };
    // Without `\u`, a model copies a letter such as "ö". With it, it guesses at the code point.
    schema["x-guidance"] = json!({
        "item_separator": comma, "key_separator": colon, "whitespace_flexible": false, "coerce_one_of": true,
        "json_allowed_escapes": r#"nrbtf"\"#,
    });
    format!("%json {schema}")
}

/// Rules for `a=1, b=True`: the schema's properties in order, the optional ones skippable.
fn keyword_rules(rule: &str, schema: &Value, source: &mut String) {
    let properties = schema["properties"].as_object().into_iter().flatten();
    let properties: Vec<_> = properties.filter(|(_, property)| **property != false).collect();
    _ = writeln!(source, "{rule}: {rule}_first0");
    for (n, (key, property)) in properties.iter().enumerate() {
        _ = writeln!(source, "{rule}_value{n}: {}", keyword_value(property, schema));
        for (state, comma) in [("first", ""), ("rest", ", ")] {
            let (next, keyword) = (n + 1, Value::from(format!("{comma}{}", keyword(key))));
            let skip = if requires(schema, key) { String::new() } else { format!(" | {rule}_{state}{next}") };
            _ = writeln!(source, "{rule}_{state}{n}: {keyword} {rule}_value{n} {rule}_rest{next}{skip}");
        }
    }
    _ = writeln!(source, "{rule}_first{0}: \"\"\n{rule}_rest{0}: \"\"", properties.len());
}

/// A keyword's value: JSON, or Python's spelling of a constant that the property allows.
fn keyword_value(property: &Value, root: &Value) -> String {
    // References are relative to the root, so each value keeps the root's definitions.
    let mut schema = if property.is_object() { property.clone() } else { json!({}) };
    if let Some(definitions) = root.get("$defs") {
        schema["$defs"] = definitions.clone();
    }
    let validator = Validator::new(&schema).ok();
    let allowed = |value| validator.as_ref().is_some_and(|validator| validator.validate(value).is_ok());
    let constants = PYTHON_CONSTANTS;
    let mut choices: Vec<_> =
        constants.iter().filter(|(_, value)| allowed(value)).map(|(name, _)| format!("\"{name}\"")).collect();
    if property["type"] != "boolean" || choices.is_empty() {
        choices.push(json_rule(&schema, &GENERIC));
    }
    choices.join(" | ")
}
