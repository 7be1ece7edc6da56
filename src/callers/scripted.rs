//! A caller that follows a script, so that everything around the model can be tested without weights.
//!
//! `docs/architecture.md` describes the script.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::base::cancel::Cancel;
use crate::base::digest::Digest;
use crate::base::text::read_text;
use crate::chat::Conversation;
use crate::llm::ToolDefinition;
use crate::router::{
    Caller, Control, Hashes, Menu, Offer, Prefix, Profile, Proposal, ProposedCall, RouteError, Task,
    TokenCounter, ValueProbabilities,
};

const MAX_SCRIPT_BYTES: u64 = 1 << 20;
const BYTES_PER_TOKEN: usize = 4;

/// What to do with a request that holds the words `when`.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    when: String,
    call: Option<String>,
    arguments: Value,
    confidence: Option<f32>,
    text: String,
    /// The time that each word of the text takes.
    word_ms: u64,
}

impl Default for Rule {
    fn default() -> Self {
        let text = "You said: {request} {results}".into();
        Self { when: String::new(), call: None, arguments: json!({}), confidence: None, text, word_ms: 0 }
    }
}

pub struct Scripted {
    rules: Vec<Rule>,
    profile: Profile,
    /// The system prompts and menus that a real model would have cached.
    cached: HashSet<Digest>,
}

impl Scripted {
    pub fn load(path: &Path) -> Result<Self> {
        let rules = serde_json::from_str(&read_text(path, MAX_SCRIPT_BYTES)?);
        let profile = Profile {
            model: "scripted".into(),
            device: "none".into(),
            is_remote: false,
            has_confidence: true,
            has_fallback: false,
            is_tuned: false,
            hashes: Hashes::default(),
        };
        Ok(Self {
            rules: rules.with_context(|| format!("in the script {}", path.display()))?,
            profile,
            cached: HashSet::new(),
        })
    }

    fn rules_for(&self, request: &str) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(move |rule| request.to_lowercase().contains(&rule.when.to_lowercase()))
    }

    /// A proposal without calls yet, from a prompt with `menu`.
    fn read(&mut self, conversation: &Conversation, menu: &Menu) -> Proposal {
        let system = conversation.system().iter().map(|message| &message.content);
        let is_new = self
            .cached
            .insert(Digest::of(system.chain(menu.entries.iter().map(|entry| &entry.definition.name))));
        let (mut proposal, bytes) =
            (Proposal::default(), conversation.iter().map(|m| m.content.len()).sum::<usize>());
        proposal.record.prompt_tokens = menu.tokens() + bytes.div_ceil(BYTES_PER_TOKEN);
        proposal.record.prefix = if is_new { Prefix::Cold } else { Prefix::Warm };
        proposal.record.call_format = "scripted".into();
        proposal.note_menu(menu, proposal.record.prompt_tokens);
        proposal
    }
}

impl Caller for Scripted {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn propose(&mut self, task: &Task, offer: &Offer, _: &mut Control) -> Result<Proposal, RouteError> {
        let (request, parts) = (task.conversation.request().unwrap_or_default(), &task.ranking.parts);
        let mut calls = Vec::new();
        for rule in self.rules_for(request) {
            let is_new = |name: &String| task.conversation.calls_made().all(|made| made.name != *name);
            let Some(name) = rule.call.clone().filter(is_new) else { continue };
            let part = parts.iter().find(|part| part.text.to_lowercase().contains(&rule.when.to_lowercase()));
            let mut arguments = rule.arguments.clone();
            for value in arguments.as_object_mut().into_iter().flat_map(|all| all.values_mut()) {
                if value == "{request}" {
                    *value = part.map_or(request, |part| &part.text).into();
                }
            }
            calls.push(ProposedCall {
                name,
                arguments,
                confidence: rule.confidence,
                odds: ValueProbabilities::Certain,
                ..ProposedCall::default()
            });
        }
        let called = calls.first().and_then(|call| task.catalog().find(&call.name, None));
        let menu = match offer.menu() {
            Some(menu) => menu.clone(),
            None => task.alone(called.unwrap_or(task.ranking.whole.candidates[0].tool))?,
        };
        if calls.is_empty() && (task.options.demands_a_call() || matches!(offer, Offer::Named(_))) {
            let name = menu.entries[0].definition.name.clone();
            calls.push(ProposedCall { name, arguments: json!({}), ..ProposedCall::default() });
        }
        let declining = self.rules_for(request).find(|rule| rule.call.is_none());
        let no_call_confidence = declining.and_then(|rule| rule.confidence);
        Ok(Proposal { calls, no_call_confidence, ..self.read(task.conversation, &menu) })
    }

    fn write(&mut self, task: &Task, control: &mut Control) -> Result<Proposal, RouteError> {
        let request = task.conversation.request().unwrap_or_default();
        let rule = self.rules_for(request).next().cloned().unwrap_or_default();
        let results: Vec<_> =
            task.conversation.since_request().iter().map(|message| &*message.content).collect();
        let text = rule.text.replace("{results}", results.join(" ").trim()).replace("{request}", request);
        let mut proposal =
            Proposal { text: Some(String::new()), ..self.read(task.conversation, &Menu::default()) };
        for word in text.trim_end().split_inclusive(' ') {
            std::thread::sleep(Duration::from_millis(rule.word_ms));
            if control.cancel.is_cancelled() {
                return Err(RouteError::Cancelled);
            }
            if proposal.record.completion_tokens == task.options.max_tokens {
                proposal.note_cut_off(false);
                break;
            }
            control.send(word);
            proposal.text.get_or_insert_default().push_str(word);
            proposal.record.completion_tokens += 1;
        }
        Ok(proposal)
    }

    fn warm(&mut self, task: &Task, offer: &Offer, _: &Cancel) -> Result<usize, RouteError> {
        Ok(offer.menu().map_or(0, |menu| self.read(task.conversation, menu).record.menu_tokens))
    }
}

/// Counts tokens by length, in place of a vocabulary.
pub struct LengthCounter;

impl TokenCounter for LengthCounter {
    fn tool_tokens(&self, tool: &ToolDefinition) -> Result<usize> {
        Ok(tool.to_json().to_string().len().div_ceil(BYTES_PER_TOKEN))
    }

    fn digest(&self) -> Digest {
        Digest::of(["length"])
    }
}
