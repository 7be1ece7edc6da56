//! Templates and token ids against Python's.

use std::sync::LazyLock;

use serde_json::Value;

use super::super::prompt::template::Template;
use super::*;
use crate::chat::parse_messages;

/// The messages and tools of each rendering in `expected.json`.
static CASES: LazyLock<Vec<(Vec<Value>, Vec<Value>)>> = LazyLock::new(|| {
    let file: Value =
        serde_json::from_str(include_str!("../../../tests/fixtures/conversations.json")).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    let both = |messages: &Value| [(list(messages), Vec::new()), (list(messages), list(&file["tools"]))];
    list(&file["conversations"]).iter().flat_map(both).collect()
});

fn parsed((messages, tools): &(Vec<Value>, Vec<Value>)) -> (Vec<Message>, Vec<ToolDefinition>) {
    let shown = |tool: &Value| ToolDefinition {
        name: tool["function"]["name"].as_str().unwrap().into(),
        description: tool["function"]["description"].as_str().unwrap().into(),
        parameters: tool["function"]["parameters"].clone(),
    };
    (parse_messages(&messages.clone().into()).unwrap(), tools.iter().map(shown).collect())
}

#[test]
fn each_family_gets_its_own_syntax() {
    let formats: Vec<_> =
        FAMILIES.iter().map(|family| (family.name, family.prompter.call_format())).collect();
    let expected = [
        ("granite", "hermes"),
        ("qwen3", "hermes"),
        ("llama-3.1", "llama-3"),
        ("llama-3.2", "llama-3"),
        ("mistral-nemo", "mistral"),
        ("mistral-sentencepiece", "mistral"),
        ("mistral-small", "mistral-call-id"),
        ("ministral", "mistral-args"),
        ("lfm2", "lfm2"),
        ("lfm2.5", "lfm2"),
        ("smollm2", "generic-json"),
        ("gemma-4", "generic-json"),
        ("phi-3.5", "generic-json"),
    ];
    assert_eq!(formats, expected);
}

#[test]
fn granite_s_instructions_come_before_a_single_tool() {
    let prompter = &FAMILIES.iter().find(|family| family.name == "granite").unwrap().prompter;
    let (messages, tools) =
        ([user("Hello")], [tool("a", "Does a.", json!({})), tool("b", "Does b.", json!({}))]);
    let [one, two] = [&tools[..1], &tools].map(|tools| prompter.render(&messages, tools).unwrap());
    let instructs_first =
        |text: &str| text.find("For each tool call").unwrap() < text.find("Does a.").unwrap();
    assert_eq!((instructs_first(&one), instructs_first(&two)), (true, false));
    let tokens = |text: &str| prompter.vocab.tokenize(text).len();
    assert_eq!(tokens(&one) + prompter.tool_tokens(&tools[1]).unwrap(), tokens(&two));
}

#[test]
fn prompts_are_those_of_python() {
    for family in FAMILIES.iter() {
        for (index, case) in CASES.iter().enumerate() {
            let (messages, tools) = parsed(case);
            let has_calls = messages.iter().any(|message| !message.calls.is_empty());
            // Where a template has no place for tools or calls, they are written out for it.
            let generic = family.prompter.call_format() == "generic-json" && (has_calls || !tools.is_empty());
            // Nemo's template moves the system text to the last turn, and loses it after a tool's result.
            let moved = family.prompter.call_format() == "mistral" && messages[0].role == Role::System;
            if generic || moved || (has_calls && family.name == "lfm2") {
                continue;
            }
            let text = family.prompter.render(&messages, &tools).unwrap();
            assert_eq!(text, family.expected["texts"][index].as_str().unwrap(), "{}", family.name);
        }
    }
}

#[test]
fn token_ids_are_those_of_the_reference_tokenizers() {
    let mut compared = 0;
    for family in FAMILIES.iter() {
        for index in 0..CASES.len() {
            let Some(text) = family.expected["texts"][index].as_str() else { continue };
            let vocab = &family.prompter.vocab;
            let tokens = vocab.tokenize(text);
            let whole = vocab.model().vocab().tokenize(text.as_bytes(), false, true);
            assert!(whole.iter().map(|token| token.0 as Token).eq(tokens.clone()), "{}: {text}", family.name);
            if let Some(expected) = family.expected["tokens"][index].as_array() {
                assert_eq!(&tokens, expected, "{}: {text}", family.name);
                compared += 1;
            }
        }
    }
    assert_eq!(compared, 9 * CASES.len());
}

#[test]
fn a_prompt_has_one_start_token_where_the_model_wants_it() {
    for name in ["llama-3.1", "mistral-nemo", "mistral-small", "mistral-sentencepiece", "lfm2", "gemma-4"] {
        let family = Family::named(name);
        let (text, bos) = (family.text(&family.tokens(&[user("Hi")], &[])), family.prompter.vocab.bos_text());
        assert!(text.starts_with(&bos) && text.matches(&bos).count() == 1, "{name}: {text}");
    }
}

#[test]
fn known_templates_render_as_in_python() {
    // Jinja2 keeps one more blank line in the first, and escapes the tools as HTML in the second.
    let exceptions = ["CohereForAI-c4ai-command-r-plus-tool_use", "meetkai-functionary-medium-v3.1"];
    let templates = EXPECTED["templates"].as_object().unwrap();
    assert!(templates.len() > 80);
    for (name, texts) in templates.iter().filter(|(name, _)| !exceptions.contains(&name.as_str())) {
        for ((messages, tools), expected) in CASES.iter().zip(texts.as_array().unwrap()) {
            let Some(expected) = expected.as_str() else { continue };
            let template = Template::new(&template_source(name), "<s>", "</s>");
            let text = template.and_then(|template| template.render(messages, tools));
            assert_eq!(text.unwrap_or_else(|error| format!("{error:#}")), expected, "{name}");
        }
    }
}

#[test]
fn known_templates_offer_the_tools_with_no_thought_left_open_or_fail_cleanly() {
    let model = crate::llm::llama::model::load_vocabulary(&fixture("weights/llama.gguf")).unwrap();
    let (messages, tools) = parsed(&CASES[1]);
    for name in EXPECTED["templates"].as_object().unwrap().keys() {
        let prompter = Prompter::new(model.clone(), &template_source(name));
        match prompter.and_then(|prompter| prompter.render(&messages, &tools)) {
            Ok(text) => {
                let whole = text.contains("lamp.set") && text.contains("Is it raining");
                assert!(whole && !text.trim_end().ends_with("<think>"), "{name}: {text}");
            }
            Err(error) => {
                // Speech, translation, and one that wants variables of its own.
                let no_chat =
                    ["-tts", "translategemma", "firefunction"].iter().any(|part| name.contains(part));
                assert!(no_chat && error.to_string().contains("chat template"), "{name}: {error:#}");
            }
        }
    }
}

#[test]
fn thinking_is_off() {
    let qwen = Family::named("qwen3");
    assert!(qwen.text(&qwen.tokens(&[user("Hi")], &[])).ends_with("assistant\n<think>\n\n</think>\n\n"));
    for (name, opening) in [("qwen3", "<think>"), ("ministral", "[THINK]"), ("gemma-4", "<|channel>")] {
        let vocab = &Family::named(name).prompter.vocab;
        let [token] = vocab.tokenize(opening)[..] else { panic!("{opening} is not one token") };
        assert!(!crate::llm::decode::decoder::text_tokens(vocab).is_allowed(token), "{name}");
    }
}
