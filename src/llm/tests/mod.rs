//! Inference on each family's real template and vocabulary, and on real and tiny models.
//!
//! `tests/fixtures/make.py` writes what these tests read, and says which vocabularies are stand-ins.

mod caching;
mod calls;
mod decoding;
mod dialect;
mod guard;
mod history;
mod logits;
mod rig;
mod shelf;
mod templates;
mod tuned;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::llama::model::load_vocabulary;
use super::run::Usage;
use super::token::Token;
use super::*;
use crate::chat::{Call, Message, Role};
use crate::models::{self, Llm};

struct Family {
    name: &'static str,
    prompter: Prompter,
    /// This family's entry in `expected.json`.
    expected: &'static Value,
}

static EXPECTED: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_slice(&fs::read(fixture("expected.json")).unwrap()).unwrap());

static FAMILIES: LazyLock<Vec<Family>> = LazyLock::new(|| {
    let mut vocabularies = HashMap::new();
    let family = |(name, expected): (&'static String, &'static Value)| {
        let path = match expected["vocabulary"].as_str().unwrap() {
            "granite" => granite().path,
            other => fixture(&format!("vocabularies/{other}.gguf")),
        };
        let model = vocabularies.entry(path).or_insert_with_key(|path| load_vocabulary(path).unwrap());
        let prompter = match name.as_str() {
            "granite" => Prompter::of_model(model.clone()),
            _ => Prompter::new(model.clone(), &template_source(expected["template"].as_str().unwrap())),
        };
        Family { name, prompter: prompter.unwrap_or_else(|error| panic!("{name}: {error:#}")), expected }
    };
    EXPECTED["families"].as_object().unwrap().iter().map(family).collect()
});

impl Family {
    fn named(name: &str) -> &'static Self {
        FAMILIES.iter().find(|family| family.name == name).unwrap()
    }

    fn tokens(&self, messages: &[Message], tools: &[ToolDefinition]) -> Vec<Token> {
        self.prompter
            .prompt(messages, tools)
            .unwrap_or_else(|error| panic!("{}: {error:#}", self.name))
            .tokens
    }

    /// What the model reads.
    fn text(&self, tokens: &[Token]) -> String {
        let bytes = tokens.iter().flat_map(|&token| self.prompter.vocab.piece(token));
        String::from_utf8(bytes.copied().collect()).unwrap()
    }
}

fn fixture(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/fixtures").join(name);
    assert!(path.exists(), "{} is missing; `scripts/setup --tests` makes it", path.display());
    path
}

fn template_source(name: &str) -> String {
    fs::read_to_string(fixture(&format!("templates/{name}.jinja"))).unwrap()
}

fn granite() -> Llm {
    models::llm(None, false).unwrap()
}

fn user(text: &str) -> Message {
    Message::new(Role::User, text)
}

fn called(calls: &[(&str, Value)]) -> Message {
    let call = |(name, arguments): &(&str, Value)| Call {
        name: (*name).into(),
        server: None,
        arguments: arguments.clone(),
    };
    Message { calls: calls.iter().map(call).collect(), ..Message::new(Role::Assistant, "") }
}

fn tool(name: &str, description: &str, properties: Value) -> ToolDefinition {
    let required: Vec<_> = properties.as_object().unwrap().keys().collect();
    let parameters = json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
    ToolDefinition { name: name.into(), description: description.into(), parameters }
}
