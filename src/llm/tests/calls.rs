//! Each family's grammar, fed token by token as decoding feeds it.

use llguidance::Matcher;

use super::super::decode::grammar::Grammars;
use super::*;
use crate::catalog::Tool;

const LAMP: &str = r#"{"on": true, "level": 3, "note": "a \"b\" </tool_call> 東京"}"#;

struct Checker {
    family: &'static Family,
    tools: Vec<Tool>,
    matcher: Matcher,
}

impl Checker {
    fn new(family: &'static Family, tools: Value) -> Self {
        let tools: Vec<_> = tools.as_array().unwrap().iter().map(|t| Tool::from_value(t).unwrap()).collect();
        let callable: Vec<_> = tools
            .iter()
            .map(|tool| Callable { name: &tool.name, schema: &tool.grammar_schema().schema })
            .collect();
        let mut grammars = Grammars::new(family.prompter.vocab.clone(), family.prompter.syntax).unwrap();
        Self { family, matcher: grammars.calls(&callable, 2).unwrap(), tools }
    }

    /// Plays a model that wants to write `reply`: at each open choice it takes the longest allowed
    /// token that goes on with it. Gives the calls and the number of choices, or `None` if it cannot.
    fn decode(&self, reply: &str) -> Option<(Vec<(usize, Value)>, usize)> {
        let (vocab, mut matcher) = (&self.family.prompter.vocab, self.matcher.deep_clone());
        let trie = matcher.tok_env().unwrap();
        let (mut rest, mut choices) = (reply.as_bytes(), 0);
        while !rest.is_empty() {
            if matcher.is_stopped() {
                return None;
            }
            let mut tokens = matcher.compute_ff_tokens();
            if tokens.is_empty() {
                let mask = matcher.compute_mask().unwrap();
                let mut options = trie.tok_trie().all_prefixes(rest);
                options.extend(vocab.split_markup(&String::from_utf8_lossy(rest))[0].ok());
                tokens.push(options.into_iter().rfind(|&token| mask.is_allowed(token))?);
                choices += 1;
            }
            rest = tokens.iter().try_fold(rest, |rest, &token| rest.strip_prefix(vocab.piece(token)))?;
            matcher.consume_tokens(&tokens).unwrap();
        }
        let names: Vec<_> = self.tools.iter().map(|tool| tool.name.as_str()).collect();
        let may_end = matcher.compute_mask_or_eos().unwrap();
        let ends = vocab.ends().iter().all(|&end| may_end.is_allowed(end));
        (matcher.is_stopped() || ends)
            .then(|| (self.family.prompter.syntax.parse(reply, &names).unwrap(), choices))
    }

    fn arguments(&self, reply: &str) -> Option<Value> {
        self.decode(reply).map(|(mut calls, _)| calls.remove(0).1)
    }
}

fn lamp_tools() -> Value {
    let properties = json!({"on": {"type": "boolean"}, "level": {"type": "integer", "maximum": 5}, "note": {"type": "string"}});
    json!([{"name": "lamp.set", "inputSchema": {"properties": properties, "required": ["on"]}}, {"name": "lamp"}])
}

/// `lamp.set` and then, if the family can, `lamp`, as its makers document their calls.
fn own_reply(family: &str) -> String {
    let (first, second) =
        (format!(r#"{{"name": "lamp.set", "arguments": {LAMP}}}"#), r#"{"name": "lamp", "arguments": {}}"#);
    match family {
        "granite" | "qwen3" => {
            format!("<tool_call>\n{first}\n</tool_call>\n<tool_call>\n{second}\n</tool_call>")
        }
        "llama-3.1" | "llama-3.2" => format!(r#"{{"name": "lamp.set", "parameters": {LAMP}}}"#),
        "mistral-nemo" => format!("[TOOL_CALLS][{first}, {second}]"),
        "mistral-sentencepiece" => format!("[TOOL_CALLS] [{first}, {second}]"),
        "mistral-small" => format!(
            "[TOOL_CALLS]lamp.set[CALL_ID]call00000[ARGS]{LAMP}[TOOL_CALLS]lamp[CALL_ID]call00000[ARGS]{{}}"
        ),
        "ministral" => format!("[TOOL_CALLS]lamp.set[ARGS]{LAMP}[TOOL_CALLS]lamp[ARGS]{{}}"),
        "lfm2" | "lfm2.5" => lfm2(r#"lamp.set(on=True, level=3, note="a \"b\" </tool_call> 東京"), lamp()"#),
        // A SentencePiece model starts its reply with a space.
        "phi-3.5" => format!(" {first}\n{second}"),
        _ => format!("{first}\n{second}"),
    }
}

fn lfm2(calls: &str) -> String {
    format!("<|tool_call_start|>[{calls}]<|tool_call_end|>")
}

#[test]
fn a_grammar_takes_its_family_s_calls_and_nothing_else() {
    let expected = [(0, serde_json::from_str(LAMP).unwrap()), (1, json!({}))];
    for family in FAMILIES.iter() {
        let (checker, name, reply) =
            (Checker::new(family, lamp_tools()), family.name, own_reply(family.name));
        let (calls, choices) = checker.decode(&reply).unwrap_or_else(|| panic!("{name} refuses {reply}"));
        assert_eq!(calls, expected[..if name.starts_with("llama") { 1 } else { 2 }], "{name}");
        assert!(choices < family.prompter.vocab.tokenize(&reply).len(), "{name}: nothing was forced");

        let breaks = [
            ("lamp.set", "lamp.get"),
            ("3", "6"),
            ("3", "\"3\""),
            ("level", "lever"),
            ("rue", "rust"),
            ("京\"", "京"),
        ];
        let broken = breaks.map(|(right, wrong)| reply.replacen(right, wrong, 1));
        let no_required = reply.replace("\"on\": true, ", "").replace("on=True, ", "");
        let cut_off = reply[..reply.len() - 1].to_owned();
        let foreign = FAMILIES.iter().map(|other| own_reply(other.name)).filter(|other| *other != reply);
        for wrong in broken.into_iter().chain([no_required, cut_off, reply.repeat(2)]).chain(foreign) {
            assert_eq!(checker.decode(&wrong), None, "{name} takes {wrong}");
        }
    }
}

#[test]
fn keywords_follow_references_enums_and_optional_keys() {
    let schema = json!({
        "properties": {
            "mode": {"enum": ["fast", "slow", 2]},
            "to": {"$ref": "#/$defs/point"},
            "sure": {"type": "boolean", "const": true},
            "speed": {"type": ["number", "null"]},
            "a=b": {"type": "integer"},
            "never": false,
        },
        "required": ["to"],
        "$defs": {"point": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}},
    });
    let checker = Checker::new(Family::named("lfm2"), json!([{"name": "go", "inputSchema": schema}]));
    let arguments = |keywords: &str| checker.arguments(&lfm2(&format!("go({keywords})")));
    assert_eq!(arguments(r#"to={"x": 1}"#), Some(json!({"to": {"x": 1}})));
    assert_eq!(
        arguments(r#"mode=2, to={"x": -1.5}, sure=True, speed=None"#),
        Some(json!({"mode": 2, "to": {"x": -1.5}, "sure": true, "speed": null}))
    );
    assert_eq!(
        arguments(r#"mode="slow", to={"x": 0}, speed=12.5, "a=b"=1"#),
        Some(json!({"mode": "slow", "to": {"x": 0}, "speed": 12.5, "a=b": 1}))
    );
    for wrong in [
        "",
        r#"mode="fast""#,
        r#"to={}"#,
        r#", to={"x": 1}"#,
        r#"mode="medium", to={"x": 1}"#,
        r#"to={"x": 1}, to={"x": 1}"#,
        r#"to={"x": 1}, sure=False"#,
        r#"to={"x": 1}, never=1"#,
    ] {
        assert_eq!(arguments(wrong), None, "{wrong}");
    }
}

#[test]
fn awkward_names_can_be_called() {
    let names = ["a b", "say \"hi\"", "back\\slash", "天気", "f(x)", "f", "<tool_call>", "[ARGS]", "%json"];
    for family in ["granite", "mistral-sentencepiece", "ministral", "lfm2"].map(Family::named) {
        let checker = Checker::new(family, names.iter().map(|name| json!({"name": name})).collect());
        for (index, name) in names.into_iter().enumerate() {
            let reply = family.prompter.syntax.write(&[(name.into(), json!({}))]);
            let calls = checker.decode(&reply).map(|(calls, _)| calls);
            assert_eq!(calls, Some(vec![(index, json!({}))]), "{}: {reply}", family.name);
        }
    }
}

#[test]
fn a_tool_with_the_most_properties_can_be_called() {
    let properties =
        (0..crate::catalog::MAX_PROPERTIES).map(|n| (format!("p{n}"), json!({"type": "string"})));
    let tools = json!([{"name": "set", "inputSchema": {"properties": properties.collect::<Value>()}}]);
    let arguments = json!({"p1": "a", "p900": "b"});
    let call_in_each_syntax = move || {
        for family in ["granite", "lfm2"].map(Family::named) {
            let reply = family.prompter.syntax.write(&[("set".into(), arguments.clone())]);
            assert_eq!(Checker::new(family, tools.clone()).arguments(&reply), Some(arguments.clone()));
        }
    };
    // The compiler recurses for each property. A test's stack is smaller than that of any thread that decodes.
    std::thread::Builder::new().stack_size(8 << 20).spawn(call_in_each_syntax).unwrap().join().unwrap();
}
