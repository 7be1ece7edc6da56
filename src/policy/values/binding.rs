//! Narrows a tool's grammar to the values that a conversation speaks of, and checks what was decoded.
//!
//! A grammar of listed values alone would turn a request for an unknown device into a call for a known
//! one. So the model may always write the request's other words, and such a call becomes a question.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::Values;
use super::list::{Companion, Item, List, Unlisted, choices, is_array, is_text};
use super::mention::{IsAction, Mentions, Positions, Utterance};
use super::phrase::phrase;
use crate::base::text::head;
use crate::catalog::Tool;
use crate::chat::{Message, Role};
use crate::retrieval::spoken;

/// How many other turns are searched for what "it" means.
const EARLIER_TURNS: usize = 6;
const MAX_UNKNOWN_NAMES: usize = 8;
/// With more values than this in play, the grammar is left open and only the check applies.
const MAX_GRAMMAR_VALUES: usize = 100;
const MAX_SUGGESTIONS: usize = 4;
const MAX_QUOTED_BYTES: usize = 80;

/// A conversation and its value lists, from which each tool gets a [`Binding`].
pub struct Grounding<'a> {
    values: &'a Values,
    is_verb: IsAction<'a>,
    messages: &'a [Message],
}

/// One parameter that has a list.
struct Slot<'a> {
    parameter: &'a str,
    list: &'a List,
    /// The values that the tool can take.
    items: Vec<&'a Item>,
    mentions: Mentions<'a>,
    /// The values that the call may have.
    allowed: Vec<&'a Item>,
}

/// The values that one conversation allows for each of a tool's parameters that has a list.
pub struct Binding<'a> {
    tool: &'a Tool,
    slots: Vec<Slot<'a>>,
    request: &'a str,
    /// The schema to decode under, in place of the tool's own.
    pub schema: Value,
}

impl<'a> Grounding<'a> {
    /// `is_verb` tells the stems that name an action of any tool.
    pub fn new(values: &'a Values, is_verb: IsAction<'a>, messages: &'a [Message]) -> Self {
        Self { values, is_verb, messages }
    }

    /// `None` for a tool that no list applies to.
    pub fn bind(&self, tool: &'a Tool) -> Option<Binding<'a>> {
        let mut seen = HashSet::new();
        let lists =
            self.values.lists().flat_map(|list| list.parameters_of(tool).map(move |name| (name, list)));
        let lists: Vec<_> = lists.filter(|(name, _)| seen.insert(*name)).collect();
        if lists.is_empty() {
            return None;
        }
        let position = self.messages.iter().rposition(|message| message.role == Role::User);
        let words = position.map_or("", |position| &self.messages[position].content);
        let request = Utterance::new(words);
        let own_words = own_words(tool);
        // Particles such as "on" and "up" belong to the verb.
        let is_particle = |stem: &str| stem.len() <= 2 && stem.is_ascii();
        let is_action = |stem: &str| own_words.contains(stem) || is_particle(stem) || (self.is_verb)(stem);
        let mut slots: Vec<_> =
            lists.into_iter().map(|(name, list)| Slot::new(tool, name, list, &request, &is_action)).collect();
        drop_misplaced(&mut slots, &request);
        let is_named = slots.iter().any(|slot| !slot.allowed.is_empty());
        let has_whole_name = slots.iter().flat_map(|slot| &slot.list.items).any(|item| request.names(item));
        for slot in &mut slots {
            slot.allow_from_context(self.messages, position, is_named || has_whole_name);
        }
        let mut known: Positions = slots.iter().flat_map(|slot| &slot.mentions.positions).copied().collect();
        if is_named {
            known.extend(slots.iter().flat_map(|slot| request.companions(&slot.items)));
        }
        let mut unknown = request.unknown_names(&known, &is_action);
        unknown.truncate(MAX_UNKNOWN_NAMES);
        let mut binding =
            Binding { tool, slots, request: words, schema: tool.grammar_schema().schema.clone() };
        binding.narrow(&request, &unknown);
        Some(binding)
    }
}

/// The stems of the tool's name, description and parameters' names.
fn own_words(tool: &Tool) -> HashSet<String> {
    let parameters = tool.schema["properties"].as_object().into_iter().flat_map(Map::keys);
    let texts = [&tool.name, &tool.description].into_iter().chain(parameters);
    texts.flat_map(|text| phrase(head(text, 2000))).map(|term| term.stem).collect()
}

/// "The thermostat in the bedroom" is not the kitchen's thermostat, whatever that is called.
fn drop_misplaced(slots: &mut [Slot], request: &Utterance) {
    let named_in_full = |slot: &Slot| -> Vec<String> {
        let whole = slot.allowed.iter().filter(|item| request.names(item));
        whole.map(|item| item.value().to_owned()).collect()
    };
    let positions: Vec<_> = slots.iter().map(|slot| (slot.parameter, named_in_full(slot))).collect();
    for slot in slots {
        for (parameter, named) in positions.iter().filter(|(_, named)| !named.is_empty()) {
            let is_there = |item: &&Item| {
                item.companion(parameter).is_none_or(|own| named.iter().any(|name| name == own))
            };
            if !slot.allowed.is_empty() && !slot.allowed.iter().any(is_there) {
                let near = std::mem::take(&mut slot.allowed);
                slot.mentions = Mentions { near, is_contradicted: true, ..Mentions::default() };
            }
        }
    }
}

impl<'a> Slot<'a> {
    fn new(
        tool: &Tool,
        parameter: &'a str,
        list: &'a List,
        request: &Utterance,
        is_action: IsAction,
    ) -> Self {
        let items: Vec<_> = list.items.iter().filter(|item| item.suits(tool, parameter)).collect();
        let mentions = request.mentions(&items, is_action);
        Self { parameter, list, items, allowed: mentions.best.clone(), mentions }
    }

    /// Adds the values that tools have returned since the request. If the request leaves the value open,
    /// adds those of the latest turn that has any, or else the implied one, or the only one.
    fn allow_from_context(&mut self, messages: &[Message], request: Option<usize>, names_another: bool) {
        let (before, since) = messages.split_at(request.unwrap_or(0));
        let results = since.iter().filter(|message| message.role == Role::Tool).take(EARLIER_TURNS);
        let mut found: Vec<_> = results.flat_map(|message| self.mentioned_in(message)).collect();
        if self.allowed.is_empty() && !self.mentions.is_contradicted {
            let near = &self.mentions.near;
            let agrees =
                |item: &&Item| near.is_empty() || near.iter().any(|near| near.value() == item.value());
            let earlier =
                before.iter().rev().filter(|message| message.role != Role::System).take(EARLIER_TURNS);
            let recalled = earlier
                .map(|message| self.mentioned_in(message).into_iter().filter(agrees).collect::<Vec<_>>());
            let is_implied =
                |item: &&Item| self.list.implied.as_deref() == Some(item.value()) || self.items.len() == 1;
            let implied = self.items.iter().copied().filter(is_implied).filter(|_| !names_another).collect();
            found.extend(recalled.chain([implied]).find(|items| !items.is_empty()).unwrap_or_default());
        }
        self.allowed.extend(found);
    }

    fn mentioned_in(&self, message: &Message) -> Vec<&'a Item> {
        let arguments = message.calls.iter().map(|call| call.arguments.to_string());
        let text = arguments.chain([message.content.clone()]).collect::<Vec<_>>().join("\n");
        let utterance = Utterance::new(&text);
        self.items.iter().copied().filter(|item| utterance.names(item)).collect()
    }

    /// Whether the request names its values, so that selectors such as `area` are not needed.
    fn is_selected_by_name(&self) -> bool {
        !self.mentions.best.is_empty() && !self.mentions.may_be_group
    }

    /// The allowed values that `text` is a name of. The value itself comes before an alias.
    fn named(&self, text: &str) -> Vec<&'a Item> {
        let among = |is_name: &dyn Fn(&Item) -> bool| -> Vec<_> {
            self.allowed.iter().copied().filter(|item| is_name(item)).collect()
        };
        let exact = among(&|item| item.value() == text);
        if !exact.is_empty() {
            return exact;
        }
        let words = phrase(text);
        let whole = among(&|item| item.phrases.contains(&words));
        if whole.is_empty() { Utterance::new(text).mentions(&self.allowed, &|_| false).best } else { whole }
    }

    /// Whether `text` stands as the model wrote it, though it names no allowed value.
    fn passes(&self, text: &str, request: &str) -> bool {
        let is_ambiguous = !self.mentions.near.is_empty() && !self.mentions.is_contradicted;
        match self.list.unlisted {
            Unlisted::Ask => false,
            Unlisted::PassIfSaid => {
                !is_ambiguous && !Utterance::new(request).exact_matches(&[phrase(text)]).is_empty()
            }
            Unlisted::Pass => true,
        }
    }

    fn question(&self, written: &str) -> String {
        let mut seen = HashSet::new();
        let near = self.allowed.iter().chain(&self.mentions.near).map(|item| item.value());
        let near: Vec<_> = near.filter(|value| seen.insert(*value)).collect();
        let subject = if self.parameter == "name" { "one".into() } else { spoken(self.parameter) };
        let is_listed = self.list.items.iter().any(|item| item.phrases.contains(&phrase(written)));
        let is_ambiguous = near.len() > 1 && !self.mentions.is_contradicted;
        let opening = match is_listed || is_ambiguous || written.trim().is_empty() {
            true => String::new(),
            false => format!("I do not know \"{}\". ", head(written, MAX_QUOTED_BYTES)),
        };
        match &near[..] {
            [one] => format!("{opening}Do you mean {one}?"),
            [some @ .., last] if near.len() <= MAX_SUGGESTIONS => {
                format!("{opening}Do you mean {} or {last}?", some.join(", "))
            }
            _ => format!("{opening}Which {subject} do you mean?"),
        }
    }
}

impl Binding<'_> {
    fn narrow(&mut self, request: &Utterance, unknown: &[&str]) {
        let slots = std::mem::take(&mut self.slots);
        let has_target = slots.iter().any(|slot| !slot.allowed.is_empty());
        let is_free = |slot: &Slot| slot.list.unlisted == Unlisted::Pass && slot.mentions.best.is_empty();
        for slot in slots.iter().filter(|slot| slot.allowed.len() <= MAX_GRAMMAR_VALUES && !is_free(slot)) {
            let names = slot.allowed.iter().flat_map(|item| &item.names).map(String::as_str);
            let names: Vec<_> = names.chain(unknown.iter().copied()).flat_map(spellings).collect();
            if !names.is_empty() {
                self.restrict(slot.parameter, names);
            } else if has_target && !slot.mentions.is_partly_named {
                self.forbid(slot.parameter);
            }
        }
        for slot in slots.iter().filter(|slot| !slot.list.selectors.is_empty()) {
            if slot.is_selected_by_name() {
                self.select_by_name(slot);
            } else {
                let is_free = |selector: &&String| slots.iter().all(|other| other.parameter != *selector);
                self.select_a_group(slot, slot.list.selectors.iter().filter(is_free), request, unknown);
            }
        }
        self.slots = slots;
    }

    /// Leaves only the name, and what tells apart two things that share it.
    fn select_by_name(&mut self, slot: &Slot) {
        let best = &slot.mentions.best;
        for selector in &slot.list.selectors {
            let differ =
                |a: &Item, b: &Item| a.value() == b.value() && a.companion(selector) != b.companion(selector);
            if best.iter().any(|a| best.iter().any(|b| differ(a, b))) {
                let values = best.iter().filter_map(|item| item.companion(selector));
                self.restrict(selector, values.map(String::from).collect());
                self.require(selector);
            } else {
                self.forbid(selector);
            }
        }
        self.require(slot.parameter);
    }

    /// A call without a name acts on everything that its selectors match, so they must say what the request
    /// says. If the request means one thing and leaves open which, the name is required. That leads to a question.
    fn select_a_group<'s>(
        &mut self,
        slot: &Slot,
        selectors: impl Iterator<Item = &'s String>,
        request: &Utterance,
        unknown: &[&str],
    ) {
        let mut is_too_wide = false;
        for selector in selectors {
            let kinds =
                slot.items.iter().flat_map(|item| &item.with).filter(|with| with.parameter == *selector);
            let (mentioned, others): (Vec<_>, Vec<_>) =
                kinds.partition(|with| !request.exact_matches(&with.phrases).is_empty());
            let values = |kinds: &[&Companion]| kinds.iter().map(|with| with.value.clone()).collect();
            if !mentioned.is_empty() {
                self.restrict(selector, values(&mentioned));
                self.require(selector);
            } else if let Some(first) = others.first() {
                self.restrict(selector, values(&others));
                is_too_wide |= others.iter().any(|with| with.value != first.value);
            } else if choices(&self.tool.schema["properties"][selector]).is_none() {
                // Nothing lists its values, so the request's own words are all that it can take.
                self.restrict(selector, unknown.iter().copied().flat_map(spellings).collect());
                if unknown.is_empty() {
                    self.forbid(selector);
                }
            }
        }
        if slot.mentions.is_contradicted
            || is_too_wide && (!unknown.is_empty() || slot.mentions.is_partly_named)
        {
            self.require(slot.parameter);
        }
    }

    fn restrict(&mut self, parameter: &str, mut choices: Vec<String>) {
        let mut seen = HashSet::new();
        choices.retain(|choice| seen.insert(choice.clone()));
        let original = &self.tool.schema["properties"][parameter];
        let Some(property) = self.schema.get_mut("properties").and_then(|all| all.get_mut(parameter)) else {
            return;
        };
        if !choices.is_empty() && is_text(original) {
            let (most, one) = (choices.len().min(8), json!({"enum": choices}));
            *property = match is_array(original) {
                true => json!({"type": "array", "items": one, "minItems": 1, "maxItems": most}),
                false => one,
            };
        }
    }

    fn is_required(&self, parameter: &str) -> bool {
        self.schema["required"].as_array().is_some_and(|names| names.iter().any(|name| name == parameter))
    }

    fn forbid(&mut self, parameter: &str) {
        if !self.is_required(parameter)
            && let Some(Value::Object(properties)) = self.schema.get_mut("properties")
        {
            properties.shift_remove(parameter);
        }
    }

    fn require(&mut self, parameter: &str) {
        if !self.is_required(parameter) && !self.schema["properties"][parameter].is_null() {
            let earlier = self.schema["required"].as_array().into_iter().flatten().cloned();
            self.schema["required"] = earlier.chain([parameter.into()]).collect();
        }
    }

    /// Lets [`Self::resolve`] accept the listed values in `arguments`, even if the conversation lacks them.
    pub fn allow_listed_values(&mut self, arguments: &Value) {
        for slot in &mut self.slots {
            let given = &arguments[slot.parameter];
            let given = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
            let names: Vec<_> = given.iter().filter_map(Value::as_str).map(phrase).collect();
            slot.allowed.extend(
                slot.items.iter().filter(|item| item.phrases.iter().any(|name| names.contains(name))),
            );
        }
    }

    /// Puts each value in place of its alias, and adds what goes with it. The error is a question for the user.
    pub fn resolve(&self, arguments: &mut Value) -> Result<(), String> {
        let mut companions = Vec::new();
        for slot in &self.slots {
            // Words that the model also gave to another parameter are no attempt at a name.
            let others = arguments.as_object().into_iter().flatten();
            let others = others.filter(|(key, _)| {
                self.slots.iter().all(|slot| slot.parameter != *key) && !slot.list.selectors.contains(key)
            });
            let used_elsewhere: Vec<_> = others.filter_map(|(_, value)| value.as_str()).map(phrase).collect();
            let written = match arguments.get_mut(slot.parameter) {
                Some(Value::Array(values)) => &mut values[..],
                Some(value) => std::slice::from_mut(value),
                None => continue,
            };
            let is_single = written.len() == 1;
            for value in written {
                let Some(text) = value.as_str() else { continue };
                let mut items = slot.named(text);
                if items.is_empty() && used_elsewhere.contains(&phrase(text)) {
                    items.clone_from(&slot.mentions.best);
                }
                let item =
                    items.first().filter(|first| items.iter().all(|item| item.value() == first.value()));
                if item.is_none() && slot.passes(text, self.request) {
                    continue;
                }
                let item = item.ok_or_else(|| slot.question(text))?;
                *value = item.value().into();
                let is_shared = |with: &&Companion| {
                    is_single
                        && items.iter().all(|other| other.companion(&with.parameter) == Some(&with.value))
                };
                companions.extend(item.with.iter().filter(is_shared));
            }
        }
        for with in companions {
            let property = &self.tool.schema["properties"][&with.parameter];
            if is_text(property) && arguments.get(&with.parameter).is_none() {
                arguments[&with.parameter] =
                    if is_array(property) { json!([with.value]) } else { json!(with.value) };
            }
        }
        Ok(())
    }
}

/// A model that has not seen a name writes it in a style of its own, and its first token must be allowed.
fn spellings(name: &str) -> [String; 3] {
    let lower = name.replace('_', " ").to_lowercase();
    let capitalised = |word: &str| {
        let mut letters = word.chars();
        letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect::<String>()
    };
    [name.to_owned(), lower.split(' ').map(capitalised).collect::<Vec<_>>().join(" "), lower]
}
