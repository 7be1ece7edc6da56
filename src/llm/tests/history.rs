//! Conversations as clients really send them, which templates often refuse or silently cut.

use super::*;

/// Every family's prompt holds each of `words` once, in order, and the tool.
fn shows(messages: &[Message], words: &[&str]) {
    let tools = [tool("forecast", "Looks at the sky.", json!({"city": {"type": "string"}}))];
    for family in FAMILIES.iter() {
        let text = family.text(&family.tokens(messages, &tools));
        let once = |word: &str| text.matches(word).count() == 1;
        assert!(once("Looks at the sky.") && words.iter().copied().all(once), "{}: {text}", family.name);
        assert!(words.iter().map(|word| text.find(word)).is_sorted(), "{}: {text}", family.name);
    }
}

fn forecast(city: &str) -> (&'static str, Value) {
    ("forecast", json!({"city": city}))
}

fn said(role: Role, text: &str) -> Message {
    Message::new(role, text)
}

#[test]
fn a_call_and_its_result_under_a_system_prompt() {
    let messages =
        [said(Role::System, "RULES"), user("ASK"), called(&[forecast("Oslo")]), said(Role::Tool, "RAIN")];
    shows(&messages, &["RULES", "ASK", "Oslo", "RAIN"]);
}

#[test]
fn several_calls_in_one_turn() {
    let calls = called(&[forecast("Oslo"), forecast("Rome")]);
    let messages = [user("ASK"), calls, said(Role::Tool, "RAIN"), said(Role::Tool, "SUN")];
    shows(&messages, &["ASK", "Oslo", "Rome", "RAIN", "SUN"]);
}

#[test]
fn a_call_that_got_no_result() {
    shows(&[user("ASK"), called(&[forecast("Oslo")]), user("AGAIN")], &["ASK", "Oslo", "AGAIN"]);
}

#[test]
fn results_without_a_call() {
    shows(&[user("ASK"), said(Role::Tool, "RAIN"), user("AGAIN")], &["ASK", "RAIN", "AGAIN"]);
    shows(&[said(Role::Tool, "RAIN")], &["RAIN"]);
}

#[test]
fn a_history_whose_start_was_trimmed() {
    shows(&[called(&[forecast("Oslo")]), said(Role::Tool, "RAIN"), user("ASK")], &["Oslo", "RAIN", "ASK"]);
    shows(
        &[said(Role::System, "RULES"), said(Role::Assistant, "HELLO"), user("ASK")],
        &["RULES", "HELLO", "ASK"],
    );
}

#[test]
fn cut_off_arguments() {
    let cut_off = called(&[("forecast", json!("{\"city\": \"Osl"))]);
    shows(&[user("ASK"), cut_off, said(Role::Tool, "OOPS")], &["ASK", "Osl", "OOPS"]);
}

#[test]
fn two_user_turns_in_a_row() {
    shows(&[user("ASK"), user("AGAIN")], &["ASK", "AGAIN"]);
    shows(&[user("ASK"), said(Role::Assistant, ""), user("AGAIN")], &["ASK", "AGAIN"]);
}

#[test]
fn system_messages_anywhere() {
    shows(&[said(Role::System, "RULES"), said(Role::System, "MORE"), user("ASK")], &["RULES", "MORE", "ASK"]);
    shows(&[user("ASK"), said(Role::System, "LATE"), user("AGAIN")], &["ASK", "LATE", "AGAIN"]);
    shows(&[said(Role::System, "RULES")], &["RULES"]);
}

#[test]
fn the_cached_prefix_holds_the_tools_and_nothing_of_the_request() {
    let tools = [tool("forecast", "Looks at the sky.", json!({}))];
    for family in FAMILIES.iter() {
        let prompt = family.prompter.prompt(&[user("ASK")], &tools).unwrap();
        let [shared, stable] = [prompt.shared, prompt.stable].map(|end| family.text(&prompt.tokens[..end]));
        assert!(!shared.contains("forecast"), "{}: {shared}", family.name);
        assert!(stable.contains("Looks at the sky.") && !stable.contains("ASK"), "{}: {stable}", family.name);
    }
}
