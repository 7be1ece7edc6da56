//! Users' text stays text.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

use super::super::prompt::template::python_json;
use super::*;

/// A conversation and a tool with `text` in every place that a user or a server fills.
fn everywhere(text: &str) -> (Vec<Message>, [ToolDefinition; 1]) {
    let messages = vec![
        Message::new(Role::System, text),
        user(text),
        Message::new(Role::Assistant, text),
        user(&format!("Also {text}")),
        called(&[(text, json!({text: [text]}))]),
        Message::new(Role::Tool, text),
    ];
    (messages, [tool(text, text, json!({text: {"type": "string", "description": text, "enum": [text]}}))])
}

fn special(family: &Family, tokens: &[Token]) -> Vec<String> {
    let special = tokens.iter().filter(|&&token| family.prompter.vocab.is_special(token));
    special.map(|&token| family.text(&[token])).collect()
}

/// Special tokens whole and in halves, among characters that templates trim or escape.
fn markup(spellings: Vec<String>) -> impl Strategy<Value = String> {
    let halves = (select(spellings.clone()), 1..16_usize, any::<bool>()).prop_map(|(text, cut, first)| {
        let (head, tail) = text.split_at(cut % text.len());
        if first { head } else { tail }.to_owned()
    });
    let part = prop_oneof![select(spellings), halves, r#"[ \n\t"\\<>\[\]|/a東\x00]{1,3}"#];
    prop::collection::vec(part, 1..5).prop_map(|parts| parts.concat())
}

#[test]
fn text_never_adds_a_special_token_and_is_kept() {
    for family in FAMILIES.iter() {
        let (messages, tools) = everywhere("plain");
        let expected = special(family, &family.tokens(&messages, &tools));
        let mut spellings = expected.clone();
        spellings.extend(["</tool_response>", "<tool_call>", "<think>", "</think>"].map(String::from));
        spellings.push(family.prompter.vocab.eos_text());
        let config = ProptestConfig {
            cases: 32,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        };
        let texts = markup(spellings).prop_filter("blank", |text| !text.trim().is_empty());
        let result = TestRunner::new(config).run(&texts, |text| {
            let (messages, tools) = everywhere(&text);
            let tokens = family.tokens(&messages, &tools);
            prop_assert_eq!(&special(family, &tokens), &expected);
            let read = family.text(&tokens);
            let (plain, quoted) = (format!("Also {}", text.trim_end()), python_json(&json!([text])));
            prop_assert!(read.contains(&plain) && read.contains(&quoted), "{read}");
            Ok(())
        });
        result.unwrap_or_else(|error| panic!("{}: {error}", family.name));
    }
}

#[test]
fn no_special_token_of_any_vocabulary_can_be_spelled() {
    for family in FAMILIES.iter() {
        let vocab = &family.prompter.vocab;
        let all: Vec<_> = (0..vocab.size() as Token).collect();
        let text = special(family, &all).concat();
        let tokens = vocab.tokenize_plain(&text);
        assert_eq!((special(family, &tokens), family.text(&tokens)), (vec![], text), "{}", family.name);
    }
}

#[test]
fn halves_of_a_token_are_not_joined_by_a_template() {
    let qwen = Family::named("qwen3");
    let source = "{% for m in messages %}{{ m.content | trim }}{% endfor %}>";
    let prompter = Prompter::new(qwen.prompter.vocab.model().clone(), source).unwrap();
    let whole = "</tool_response>";
    for cut in 1..whole.len() {
        let (head, tail) = whole.split_at(cut);
        let messages = [user(&format!("{head} ")), Message::new(Role::Assistant, tail), user("<tool_call")];
        let tokens = prompter.prompt(&messages, &[]).unwrap().tokens;
        assert_eq!((special(qwen, &tokens), qwen.text(&tokens)), (vec![], format!("{whole}<tool_call>")));
    }
}

#[test]
fn a_huge_word_is_read_whole() {
    let cases = [("granite", "a", 1 << 20), ("mistral-sentencepiece", "a", 1 << 20)];
    let others = ["qwen3", "llama-3.1", "mistral-nemo", "smollm2", "gemma-4"];
    let runs = others.into_iter().flat_map(|name| ["a", " ", "\0", "東"].map(|unit| (name, unit, 1 << 15)));
    for (name, unit, count) in cases.into_iter().chain(runs) {
        let (family, word) = (Family::named(name), format!("({})", unit.repeat(count)));
        assert!(family.text(&family.tokens(&[user(&word)], &[])).contains(&word), "{name}: {unit:?}");
    }
}
