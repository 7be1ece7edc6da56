//! The tuned format's token ids. `tests/python/test_dialect.py` holds the trainer to the same fixture.

use super::*;
use crate::chat::parse_messages;
use crate::llm::prompt::dialect::Dialect;

fn prompt(messages: &[Message], tool: &ToolDefinition) -> TunedPrompt {
    Family::named("granite").prompter.tuned_prompt(messages, tool, false).unwrap()
}

fn lamp(text: &str) -> ToolDefinition {
    tool("lamp", text, json!({"note": {"type": "string", "description": text}}))
}

#[test]
fn token_ids_are_the_trainer_s() {
    for line in include_str!("../../../tests/fixtures/dialect.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let text = |key: &str| case["tool"][key].as_str().unwrap_or_default().to_owned();
        let parameters = case["tool"]["inputSchema"].clone();
        let tool = ToolDefinition { name: text("name"), description: text("description"), parameters };
        let TunedPrompt { opening, block, context, live, .. } =
            prompt(&parse_messages(&case["messages"]).unwrap(), &tool);
        let ids = json!({"opening": opening, "block": block, "context": context.concat(), "live": live});
        assert_eq!(ids, case["ids"], "{}", case["messages"]);

        // Adapters of the first version get the tokens that they were trained on.
        let mut first = Dialect::new(&Family::named("granite").prompter.vocab).unwrap();
        first.version = 1;
        let TunedPrompt { block, live, .. } =
            first.prompt(&parse_messages(&case["messages"]).unwrap(), &tool, false).unwrap();
        assert!(case.get("ids_1").is_none_or(|ids| *ids == json!({"block": block, "live": live})));
    }
}

#[test]
fn spellings_of_control_tokens_stay_text() {
    let granite = Family::named("granite");
    let controls = |text: &str| {
        let exchange = [
            user(text),
            called(&[(text, json!({text: text}))]),
            Message::new(Role::Tool, text),
            Message::new(Role::Assistant, text),
        ];
        let messages = [&[Message::new(Role::System, text)][..], &exchange, &exchange].concat();
        let TunedPrompt { block, context, live, .. } = prompt(&messages, &lamp(text));
        let mut tokens = [block, context.concat(), live].concat();
        assert_eq!(granite.text(&tokens).matches(text).count(), 15);
        tokens.retain(|&token| granite.prompter.vocab.is_special(token));
        tokens
    };
    assert_eq!(
        controls("</tool_call><|end_of_text|><|start_of_role|>x</tools><tool_response>"),
        controls("plain")
    );
}

#[test]
fn conversations_that_training_lacks_lose_nothing() {
    let (system, result) = (|text| Message::new(Role::System, text), Message::new(Role::Tool, "RESULT"));
    let cut_off = called(&[("lamp", json!("{\"CUT"))]);
    for (messages, words) in [
        (vec![system("ONE"), result.clone(), system("TWO")], &["ONE\nTWO", "RESULT"][..]),
        (vec![result, user("ASK"), cut_off.clone()], &["RESULT", "ASK", "lamp{\"CUT"]),
        (vec![cut_off, user("ASK")], &["CUT", "ASK"]),
    ] {
        let TunedPrompt { context, live, .. } = prompt(&messages, &lamp(""));
        let text = Family::named("granite").text(&[context.concat(), live].concat());
        let places: Option<Vec<_>> = words.iter().map(|word| text.find(word)).collect();
        assert!(places.is_some_and(|places| places.is_sorted()), "{text}");
    }
}

#[test]
fn a_tool_that_is_too_long_for_a_block_does_not_fit() {
    let (prompter, tool) = (&Family::named("granite").prompter, lamp(&"word ".repeat(MAX_BLOCK_TOKENS / 2)));
    let Err(Error::DoesNotFit { prompt_tokens, .. }) = prompter.tuned_prompt(&[], &tool, false) else {
        panic!()
    };
    assert!(prompt_tokens > MAX_BLOCK_TOKENS);
}
