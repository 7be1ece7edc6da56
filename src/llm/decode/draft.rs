//! Guesses how a call goes on, from the schema and the request's own words.
//!
//! A guess only saves passes: each of its tokens is checked against the model's own choice, so a
//! wrong one costs time and nothing else.

use serde_json::Value;

use super::grammar::Callable;
use super::mentions;
use crate::catalog::requires;
use crate::llm::prompt::syntax::{Arguments, Syntax, read_json};

/// Words guessed at once inside a free string. Each wrong one is evaluated for nothing.
const WORDS_AHEAD: usize = 3;
/// Items guessed for one array. Some guesses, such as a choice that is itself an array, are never used up.
const MAX_ITEMS: usize = 256;

/// The likely rest of a reply.
#[derive(Debug, Default, PartialEq)]
pub struct Draft {
    pub text: String,
    /// The reply ends after `text`.
    pub complete: bool,
}

/// Continues `reply`, whose likeliest tool is the first of `tools`.
pub fn draft(syntax: &Syntax, tools: &[Callable], request: &str, reply: &str) -> Draft {
    let names: Vec<_> = tools.iter().map(|tool| tool.name).collect();
    let (finished, rest) = syntax.parse_finished(reply, &names);
    let first = finished.is_empty();
    if !first && let Some(close) = syntax.close.strip_prefix(rest) {
        return Draft { text: close.into(), complete: true };
    }
    let (tool, mut text, written) = match syntax.call_head(rest, first, &names) {
        Some((tool, written)) => (tool, String::new(), written),
        None => {
            let head = |tool: usize| {
                Some((tool, syntax.head(first, names[tool]).strip_prefix(rest)?.to_owned(), ""))
            };
            let Some(start) = (0..names.len()).find_map(head) else { return Draft::default() };
            start
        }
    };
    if syntax.arguments == Arguments::Keywords {
        return Draft { text, complete: false };
    }
    let mut guesser = Guesser {
        separators: syntax.separators(),
        request,
        written,
        text: String::new(),
        values: Vec::new(),
    };
    finished.iter().for_each(|(_, arguments)| guesser.use_up(arguments));
    let complete = guesser.object(tools[tool].schema).is_some();
    if complete {
        guesser.text.extend([syntax.after_arguments, syntax.close]);
    }
    match guesser.text.strip_prefix(written) {
        Some(rest) => text.push_str(rest),
        None => return Draft::default(),
    }
    Draft { text, complete }
}

/// Writes the whole arguments object again: what the model has written so far, then guesses.
struct Guesser<'a> {
    separators: [&'static str; 2],
    request: &'a str,
    written: &'a str,
    text: String,
    /// Values that are used up.
    values: Vec<Value>,
}

impl<'a> Guesser<'a> {
    /// Returns `None` where it runs out of guesses.
    fn object(&mut self, schema: &Value) -> Option<()> {
        self.text.push('{');
        for (key, property) in schema["properties"].as_object().into_iter().flatten() {
            let [comma, colon] = self.separators;
            let comma = if self.text.ends_with('{') { "" } else { comma };
            let member = format!("{comma}{}{colon}", Value::from(key.as_str()));
            let ahead = self.ahead();
            let started = !ahead.is_empty() && (ahead.starts_with(&member) || member.starts_with(ahead));
            let likely = ahead.is_empty() && self.guess(property, "", false).is_some();
            if started || requires(schema, key) || likely {
                self.text.push_str(&member);
                self.value(property)?;
            }
        }
        self.text.push('}');
        Some(())
    }

    /// Takes as many items as the request has values for.
    fn array(&mut self, items: &Value) -> Option<()> {
        self.text.push('[');
        for _ in 0..MAX_ITEMS {
            self.value(items)?;
            if self.ahead().is_empty() && self.guess(items, "", false).is_none() {
                self.text.push(']');
                return Some(());
            }
            self.text.push_str(self.separators[0]);
        }
        None
    }

    fn value(&mut self, property: &Value) -> Option<()> {
        let ahead = self.ahead();
        let (value, text) = match read_json(ahead) {
            // A number at the very end may have more digits to come.
            Ok((value, rest)) if !(rest.is_empty() && value.is_number()) => {
                (value, ahead[..ahead.len() - rest.len()].to_owned())
            }
            _ if property["properties"].is_object() => return self.object(property),
            _ if property["items"].is_object() => return self.array(&property["items"]),
            read => match (self.guess(property, ahead, true), read) {
                (Some(value), _) => (value.clone(), value.to_string()),
                (None, Ok((number, _))) => (number, ahead.to_owned()),
                (None, Err(_)) if ahead.is_empty() && property["type"] == "string" => {
                    return self.free_string("\"");
                }
                (None, Err(_)) => return self.free_string(ahead),
            },
        };
        self.text.push_str(&text);
        self.use_up(&value);
        Some(())
    }

    fn use_up(&mut self, value: &Value) {
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.use_up(item)),
            Value::Object(members) => members.values().for_each(|member| self.use_up(member)),
            _ => self.values.push(value.clone()),
        }
    }

    /// What the model has written beyond this point.
    fn ahead(&self) -> &'a str {
        self.written.get(self.text.len()..).unwrap_or_default()
    }

    /// An unused value from the request that suits `property` and is written starting with `start`. Weaker signs
    /// count if the value `is_due` in any case.
    fn guess(&self, property: &Value, start: &str, is_due: bool) -> Option<Value> {
        let candidates = match (&property["enum"], property["type"].as_str()) {
            (Value::Array(options), _) => {
                let (mut said, others): (Vec<_>, Vec<_>) =
                    options.iter().cloned().partition(|option| mentions::names(self.request, option));
                said.extend(others.into_iter().filter(|_| start.len() > 1));
                said
            }
            (_, Some("integer" | "number")) => mentions::numbers(self.request),
            (_, Some("string")) => mentions::texts(self.request, is_due),
            _ => Vec::new(),
        };
        candidates
            .into_iter()
            .find(|value| !self.values.contains(value) && value.to_string().starts_with(start))
    }

    /// Continues a string that is being copied from the request, up to the next punctuation.
    fn free_string(&mut self, ahead: &str) -> Option<()> {
        self.text.push_str(ahead);
        let copied = ahead.strip_prefix('"').filter(|copied| !copied.is_empty())?;
        let at = self.request.to_ascii_lowercase().find(&copied.to_ascii_lowercase())?;
        let rest = &self.request[at + copied.len()..];
        let mut words = rest.split_inclusive(' ');
        let mut end = 0;
        for word in words.by_ref().take(WORDS_AHEAD + 1) {
            let bare = word.trim_end().trim_end_matches(['.', ',', '?', '!', ';', ':', '"', '\'', ')']);
            if bare.len() < word.trim_end().len() || end + word.len() == rest.len() {
                self.text.extend([&rest[..end + bare.len()], "\""]);
                return Some(());
            }
            end += word.len();
        }
        self.text.push_str(rest[..end].trim_end());
        rest.is_empty().then(|| self.text.push('"'))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::llm::prompt::syntax::GENERIC;

    fn continues(request: &str, arguments: &str) -> (String, bool) {
        let schema = json!({"required": ["note"], "properties": {
            "size": {"enum": ["small", "extra_large"]}, "count": {"type": "integer"}, "note": {"type": "string"},
        }});
        let reply = format!("{}{arguments}", GENERIC.head(true, "order"));
        let draft = draft(&GENERIC, &[Callable { name: "order", schema: &schema }], request, &reply);
        (draft.text, draft.complete)
    }

    #[test]
    fn values_come_from_the_request() {
        let whole = r#"{"size": "extra_large", "count": 12, "note": "no ice"}}"#;
        for cut in 0..whole.len() {
            let draft = continues(r#"12 extra large, with the note "no ice"."#, &whole[..cut]);
            assert_eq!(draft, (whole[cut..].to_owned(), true));
        }
    }

    #[test]
    fn arrays_and_nested_objects_are_guessed_too() {
        let schema = json!({"required": ["to", "at"], "properties": {
            "to": {"items": {"type": "string"}},
            "at": {"required": ["x"], "properties": {"x": {"type": "number"}, "y": {"type": "number"}}},
        }});
        let whole = r#"{"to": ["a@b.org", "c@d.org"], "at": {"x": 1.5, "y": 20}}}"#;
        for cut in 0..whole.len() {
            let reply = format!("{}{}", GENERIC.head(true, "meet"), &whole[..cut]);
            let tools = [Callable { name: "meet", schema: &schema }];
            assert_eq!(
                draft(&GENERIC, &tools, "Meet a@b.org and c@d.org at 1.5, 20", &reply).text,
                whole[cut..]
            );
        }
    }

    #[test]
    fn guessing_ends_though_an_item_is_never_used_up() {
        let schema = json!({"required": ["pairs"], "properties": {"pairs": {"items": {"enum": [[1, 2]]}}}});
        let tools = [Callable { name: "link", schema: &schema }];
        assert!(!draft(&GENERIC, &tools, "link 1 2", &GENERIC.head(true, "link")).complete);
    }

    #[test]
    fn the_model_s_own_choices_are_followed() {
        assert_eq!(continues("twenty five of them", "{").0, r#""count": 25, "note": ""#);
        assert_eq!(continues("a small one", r#"{"count": 1"#), (r#", "note": ""#.into(), false));
        assert_eq!(
            continues("Say hold the ice, thanks", r#"{"note": "Hold"#),
            (r#" the ice"}}"#.into(), true)
        );
    }
}
