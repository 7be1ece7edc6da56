//! How each model family writes its calls. One description drives the grammar, the parser and history.

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};

use super::template::python_json;

/// A reply is `open`, then calls joined by `separator`, then `close`. A call is `before_name`, the
/// name, `after_name`, the arguments and `after_arguments`.
#[derive(Debug, PartialEq)]
pub struct Syntax {
    /// What the record calls this form.
    pub name: &'static str,
    pub open: &'static str,
    pub before_name: &'static str,
    pub after_name: &'static str,
    pub arguments: Arguments,
    pub after_arguments: &'static str,
    /// `None` where the family makes one call a turn.
    pub separator: Option<&'static str>,
    pub close: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arguments {
    /// `{"a": 1, "b": true}`
    Object,
    /// `{"a":1,"b":true}`, with no name before it.
    Bare,
    /// `a=1, b=True`
    Keywords,
}

/// For models whose template has no tools, or a form of call that is not below.
pub const GENERIC: Syntax = Syntax {
    name: "generic-json",
    open: "",
    before_name: "{\"name\": \"",
    after_name: "\", \"arguments\": ",
    arguments: Arguments::Object,
    after_arguments: "}",
    separator: Some("\n"),
    close: "",
};
/// What a routing adapter writes. It has been shown one tool, so the arguments are all that is unknown.
pub const TUNED: Syntax =
    Syntax { before_name: "", after_name: "", arguments: Arguments::Bare, after_arguments: "", ..TUNED_1 };
/// What an adapter of the tuned format's version 1 writes: `<tool_call>name {…}</tool_call>`.
pub const TUNED_1: Syntax = Syntax {
    name: "tuned",
    before_name: "<tool_call>",
    after_name: " ",
    after_arguments: "</tool_call>",
    separator: None,
    ..GENERIC
};
const HERMES: Syntax = Syntax {
    name: "hermes",
    before_name: "<tool_call>\n{\"name\": \"",
    after_arguments: "}\n</tool_call>",
    ..GENERIC
};
const GRANITE_3: Syntax =
    Syntax { name: "granite-3", open: "<|tool_call|>[", separator: Some(", "), close: "]", ..GENERIC };
const LLAMA_3: Syntax =
    Syntax { name: "llama-3", after_name: "\", \"parameters\": ", separator: None, ..GENERIC };
const MISTRAL_LIST: Syntax = Syntax { name: "mistral", open: "[TOOL_CALLS][", ..GRANITE_3 };
const SPACED_GENERIC: Syntax = Syntax { open: " ", ..GENERIC };
const SPACED_MISTRAL_LIST: Syntax = Syntax { open: "[TOOL_CALLS] [", ..MISTRAL_LIST };
const MISTRAL_ARGS: Syntax = Syntax {
    name: "mistral-args",
    before_name: "[TOOL_CALLS]",
    after_name: "[ARGS]",
    after_arguments: "",
    separator: Some(""),
    ..GENERIC
};
const MISTRAL_CALL_ID: Syntax =
    Syntax { name: "mistral-call-id", after_name: "[CALL_ID]call00000[ARGS]", ..MISTRAL_ARGS };
const LFM2: Syntax = Syntax {
    name: "lfm2",
    open: "<|tool_call_start|>[",
    before_name: "",
    after_name: "(",
    arguments: Arguments::Keywords,
    after_arguments: ")",
    separator: Some(", "),
    close: "]<|tool_call_end|>",
};

/// Python's spellings of JSON's constants.
pub const PYTHON_CONSTANTS: [(&str, Value); 3] =
    [("True", Value::Bool(true)), ("False", Value::Bool(false)), ("None", Value::Null)];

impl Syntax {
    /// Recognises the family from the source of its chat template.
    pub fn of_template(source: &str) -> &'static Self {
        let has = |marker: &str| source.contains(marker);
        let xml_arguments = has("<function=") || has("<arg_key>");
        match () {
            () if has("[TOOL_CALLS]") && has("[CALL_ID]") => &MISTRAL_CALL_ID,
            () if has("[TOOL_CALLS]") && has("[ARGS]") => &MISTRAL_ARGS,
            () if has("[TOOL_CALLS]") => &MISTRAL_LIST,
            () if has("<|tool_call_start|>") || has("List of tools: ") => &LFM2,
            () if has("<|tool_call|>") && has("<|start_of_role|>") => &GRANITE_3,
            () if has("<tool_call>") && !xml_arguments => &HERMES,
            () if has("<|start_header_id|>") && has("\"parameters\"") && !xml_arguments => &LLAMA_3,
            () => &GENERIC,
        }
    }

    /// The same form for a model that starts each stretch of text with a space, as SentencePiece does.
    pub fn spaced(&'static self) -> &'static Self {
        [&SPACED_GENERIC, &SPACED_MISTRAL_LIST]
            .into_iter()
            .find(|spaced| spaced.name == self.name)
            .unwrap_or(self)
    }

    pub fn is_generic(&self) -> bool {
        self.name == GENERIC.name
    }

    pub fn is_tuned(&self) -> bool {
        self.name == TUNED.name
    }

    /// What stands between two members of an object, and between a key and its value.
    pub fn separators(&self) -> [&'static str; 2] {
        if self.arguments == Arguments::Bare { [",", ":"] } else { [", ", ": "] }
    }

    /// A name as it stands in a reply.
    pub fn spell(&self, name: &str) -> String {
        if self.arguments == Arguments::Bare {
            return String::new();
        }
        if !self.before_name.ends_with('"') {
            return name.to_owned();
        }
        let quoted = Value::from(name).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    }

    /// Writes calls as the model would have.
    pub fn write(&self, calls: &[(String, Value)]) -> String {
        let call = |(name, arguments): &(String, Value)| {
            let arguments = match (arguments, self.arguments) {
                (Value::String(raw), _) => raw.clone(),
                (Value::Object(map), Arguments::Keywords) => write_keywords(map),
                _ => python_json(arguments),
            };
            [self.before_name, &self.spell(name), self.after_name, &arguments, self.after_arguments].concat()
        };
        let calls: Vec<_> = calls.iter().map(call).collect();
        [self.open, &calls.join(self.separator.unwrap_or("\n")), self.close].concat()
    }

    /// Reads a complete reply into positions in `names` and arguments.
    pub fn parse(&self, reply: &str, names: &[&str]) -> Result<Vec<(usize, Value)>> {
        let (calls, rest) = self.parse_finished(reply, names);
        if calls.is_empty() || rest != self.close {
            bail!("the model's call could not be read: {reply}");
        }
        Ok(calls)
    }

    /// The finished calls at the start of a reply, and the text after them.
    pub fn parse_finished<'a>(&self, reply: &'a str, names: &[&str]) -> (Vec<(usize, Value)>, &'a str) {
        let (mut calls, mut rest) = (Vec::new(), reply);
        while let Some((tool, arguments)) = self.call_head(rest, calls.is_empty(), names) {
            let read = match self.arguments {
                Arguments::Object | Arguments::Bare => read_json(arguments),
                Arguments::Keywords => read_keywords(arguments),
            };
            let Ok((arguments, after)) = read else { break };
            let Some(after) = after.strip_prefix(self.after_arguments) else { break };
            calls.push((tool, arguments));
            rest = after;
        }
        (calls, rest)
    }

    /// What stands before a call's arguments.
    pub fn head(&self, first: bool, name: &str) -> String {
        let lead = if first { self.open } else { self.separator.unwrap_or_default() };
        [lead, self.before_name, &self.spell(name), self.after_name].concat()
    }

    /// The tool that `text` starts to call, and the text from its arguments on.
    pub fn call_head<'a>(&self, text: &'a str, first: bool, names: &[&str]) -> Option<(usize, &'a str)> {
        let after_head =
            |(tool, name): (usize, &&str)| Some((tool, text.strip_prefix(&self.head(first, name))?));
        names.iter().enumerate().filter_map(after_head).min_by_key(|(_, rest)| rest.len())
    }
}

/// A key and its `=`. A key that could be taken for punctuation is quoted.
pub fn keyword(key: &str) -> String {
    if key.contains(['=', '"', ')', ',']) { format!("{}=", Value::from(key)) } else { format!("{key}=") }
}

fn write_keywords(arguments: &Map<String, Value>) -> String {
    let argument = |(key, value): (&String, &Value)| match PYTHON_CONSTANTS.iter().find(|(_, c)| c == value) {
        Some((constant, _)) => keyword(key) + constant,
        None => keyword(key) + &python_json(value),
    };
    arguments.iter().map(argument).collect::<Vec<_>>().join(", ")
}

/// Reads one JSON value from the start of `text`.
pub fn read_json(text: &str) -> Result<(Value, &str)> {
    // serde_json wants a delimiter that it knows after a bare value, which `)` is not.
    let end = if text.starts_with(['{', '[', '"']) { None } else { text.find([',', ')', '}']) };
    let mut values = serde_json::Deserializer::from_str(&text[..end.unwrap_or(text.len())]).into_iter();
    let value = values.next().context("a value is missing")??;
    Ok((value, &text[values.byte_offset()..]))
}

fn read_keywords(mut text: &str) -> Result<(Value, &str)> {
    let mut arguments = Map::new();
    while !text.starts_with(')') {
        let (key, rest) = match text.starts_with('"').then(|| read_json(text)).transpose()? {
            Some((Value::String(key), rest)) => rest.strip_prefix('=').map(|rest| (key, rest)),
            _ => text.split_once('=').map(|(key, rest)| (key.to_owned(), rest)),
        }
        .context("a keyword is missing")?;
        let constant = |(name, value): &(&str, Value)| Some((value.clone(), rest.strip_prefix(name)?));
        let (value, rest) = PYTHON_CONSTANTS.iter().find_map(constant).map_or_else(|| read_json(rest), Ok)?;
        arguments.insert(key, value);
        text = rest.strip_prefix(", ").unwrap_or(rest);
    }
    Ok((Value::Object(arguments), text))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    const ALL: [&Syntax; 8] =
        [&GENERIC, &HERMES, &GRANITE_3, &LLAMA_3, &MISTRAL_LIST, &MISTRAL_ARGS, &MISTRAL_CALL_ID, &LFM2];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn written_calls_read_back(text in r#"[a-z ,=()\]"\\}\n]{0,12}(</tool_call>)?"#, number: i32, flag: bool) {
            let arguments = json!({"text": text, "flag": flag, "list": [1.5, null], "number": number});
            for syntax in ALL {
                let mut calls = vec![("a.b".to_owned(), arguments.clone())];
                calls.extend(syntax.separator.map(|_| ("a".to_owned(), json!({}))));
                let reply = syntax.write(&calls);
                let expected = [(1, arguments.clone()), (0, json!({}))];
                prop_assert_eq!(&syntax.parse(&reply, &["a", "a.b"]).unwrap(), &expected[..calls.len()]);
                prop_assert!(syntax.parse(&reply[..reply.len() - 1], &["a", "a.b"]).is_err());
            }
        }
    }
}
