//! What the pipeline makes of a caller's proposals, on every front end.

use serde_json::{Value, json};

use crate::serve_client::{CHAT, Daemon, eventually, said, with};
use crate::support::{Home, error_message};

const ASK: &str = "ask --json --tools tools.json";
const STRATEGIES: [&str; 5] = ["auto", "auto --budget 60", "routed", "menu", "full"];

fn rules() -> Value {
    json!([
        {"when": "lock", "call": "lock_door", "confidence": 0.7},
        {"when": "timer", "call": "set_timer", "arguments": {"minutes": 5}, "confidence": 0.9},
        {"when": "weather", "call": "get_weather", "arguments": {"city": "{request}"}},
        {"when": "soon", "call": "set_timer", "arguments": {"minutes": "soon"}},
        {"when": "fly", "call": "take_off"},
    ])
}

fn called(answer: &Value) -> Vec<&str> {
    answer["calls"].as_array().unwrap().iter().map(|call| call["name"].as_str().unwrap()).collect()
}

fn message(reply: &Value) -> &Value {
    &reply["choices"][0]["message"]
}

#[test]
fn a_threshold_holds_under_every_strategy_and_fails_closed() {
    for strategy in STRATEGIES {
        let flags = format!("{ASK} --strategy {strategy} --min-confidence 0.8");
        let [low, high, unknown] =
            Home::scripted(rules()).run(&flags, "lock the door\nstart a timer\nget the weather").json(0);
        assert_eq!(
            [called(&low), called(&high), called(&unknown)],
            [vec![], vec!["set_timer"], vec![]],
            "{strategy}"
        );
        assert_eq!(
            low["record"]["warnings"],
            json!(["a call of `lock_door` was below the confidence threshold: 0.700 against 0.8"])
        );
        assert!(low["text"].as_str().unwrap().starts_with("I am not sure"), "{low}");
        assert_eq!(
            (&low["record"]["confidence"], &high["record"]["confidence"]),
            (&Value::Null, &json!(0.9_f32))
        );
    }
}

#[test]
fn a_call_that_breaks_its_schema_or_was_not_offered_never_leaves() {
    let home = Home::scripted(rules());
    let [broken, unknown] = home.run(ASK, "soon\nfly").json(1);
    assert!(error_message(&broken).contains("`set_timer` breaks its schema"), "{broken}");
    assert!(error_message(&unknown).contains("\"take_off\", which it was not offered"), "{unknown}");
    for flags in ["--strategy menu --top-k 1", "--strategy full --deny lock_door"] {
        let [other] = home.run(&format!("{ASK} {flags}"), "start a countdown timer on the clock").json(1);
        assert!(error_message(&other).contains("\"lock_door\", which it was not offered"), "{other}");
    }
}

#[test]
fn when_no_tool_suits_the_caller_writes_the_reply() {
    for strategy in STRATEGIES {
        let [answer] =
            Home::scripted(rules()).run(&format!("{ASK} --strategy {strategy}"), "Good evening").json(0);
        assert_eq!(
            (called(&answer), &answer["text"]),
            (vec![], &json!("You said: Good evening")),
            "{strategy}"
        );
    }
}

#[test]
fn a_request_for_a_denied_tool_gets_no_call_whatever_it_demands() {
    let home = Home::scripted(json!([{"when": "timer", "call": "lock_door", "text": "{\"done\": false}"}]));
    let daemon = Daemon::start(&home, "--tools tools.json --deny set_timer");
    let ask = |fields| daemon.post(CHAT, with(said("Start a countdown timer."), fields));
    assert_eq!(
        message(&ask(json!({})).json()),
        &json!({"role": "assistant", "content": "I am not allowed to do that."})
    );
    let formatted = ask(json!({"tool_choice": "auto", "response_format": {"type": "json_object"}})).json();
    assert_eq!(message(&formatted), &json!({"role": "assistant", "content": "{\"done\": false}"}));
    ask(json!({"tool_choice": "required"})).assert_refused(400, "out of scope");
}

#[test]
fn a_withheld_call_is_answered_in_the_format_or_with_an_error() {
    let rule = |when, text| json!({"when": when, "call": "lock_door", "confidence": 0.5, "text": text});
    let home = Home::scripted(json!([rule("front", "{\"locked\": false}"), rule("back", "No.")]));
    let daemon = Daemon::start(&home, "--tools tools.json --min-confidence 1");
    let fields = json!({"tool_choice": "auto", "response_format": {"type": "json_object"}});
    let reply = daemon.post(CHAT, with(said("Lock the front door."), fields.clone())).json();
    assert_eq!(message(&reply), &json!({"role": "assistant", "content": "{\"locked\": false}"}));
    assert!(reply["shortlist"]["warnings"][0].as_str().unwrap().contains("below the confidence threshold"));
    daemon
        .post(CHAT, with(said("Lock the back door."), fields))
        .assert_refused(422, "breaks the response format");
}

#[test]
fn the_caller_gets_the_users_own_words() {
    let pasted = format!("get the weather in {} Oslo", "very ".repeat(400));
    for words in ["get the weather in Oslo, not Bergen", &pasted] {
        let request = format!("Lock the front door, then {words}");
        let [answer] = Home::scripted(rules()).run(&format!("{ASK} --budget 60"), &request).json(0);
        assert!(answer["calls"][1]["arguments"]["city"].as_str().unwrap().ends_with(words), "{answer}");
    }
}

#[test]
fn a_listed_value_replaces_its_alias_and_another_becomes_a_question() {
    let rule = |city| json!({"when": city, "call": "get_weather", "arguments": {"city": city}});
    let home = Home::scripted(json!([rule("Christiania"), rule("Atlantis")]));
    home.write(
        "values.yaml",
        "lists: [{parameters: [city], values: [Oslo, Rome], aliases: {Oslo: [Christiania]}}]",
    );
    let [alias, other] = home
        .run(&format!("{ASK} --values values.yaml"), "weather in Christiania\nweather in Atlantis")
        .json(0);
    assert_eq!(alias["calls"][0]["arguments"], json!({"city": "Oslo"}));
    assert!(called(&other).is_empty() && other["text"].as_str().unwrap().contains("\"Atlantis\""), "{other}");
}

#[test]
fn phrases_and_examples_hold_in_ask_and_the_daemon_alike() {
    let home = Home::scripted(json!([]));
    let phrase = "[[serve.phrases]]\nsay = 'time out'\ncall = 'set_timer'\narguments = { minutes = 2 }";
    home.write(
        "shortlist/config.toml",
        format!("examples = '../examples.yaml'\nmin_confidence = 1\n{phrase}"),
    );
    home.write("examples.yaml", "examples: {lock_door: [good night]}");
    let [fixed, taught] = home.run(ASK, "Time out!\nGood night, please").json(0);
    assert_eq!(
        (&fixed["calls"][0]["arguments"], &fixed["record"]["strategy"]),
        (&json!({"minutes": 2}), &json!("phrase"))
    );
    assert_eq!(called(&taught), ["lock_door"]);
    let daemon = Daemon::start(&home, "--tools tools.json");
    let call =
        |text| message(&daemon.post(CHAT, said(text)).json())["tool_calls"][0]["function"]["name"].clone();
    assert_eq!([call("Time out!"), call("Good night, please")], ["set_timer", "lock_door"]);
    let [denied] = home.run(&format!("{ASK} --deny set_timer"), "Time out!").json(0);
    assert_eq!(denied["calls"], json!([]));
}

#[test]
fn a_comparison_is_the_same_request_with_every_tool() {
    let home = Home::scripted(rules());
    let [asked] = home.run(&format!("{ASK} --strategy routed --compare"), "lock the door").json(0);
    let daemon = Daemon::start(&home, "--tools tools.json --strategy routed");
    let served =
        daemon.post(CHAT, with(said("lock the door"), json!({"shortlist": {"compare": true}}))).json();
    for (short, full) in
        [(&asked["record"], &asked["baseline"]), (&served["shortlist"], &served["shortlist"]["baseline"])]
    {
        assert_eq!((&short["menu"], called(full)), (&json!(["lock_door"]), vec!["lock_door"]));
        assert_eq!(full["record"]["menu"], json!(["get_weather", "set_timer", "lock_door"]));
        assert_eq!(short["full_prompt_tokens"], full["record"]["prompt_tokens"]);
    }
}

#[test]
fn warm_up_caches_the_prompts_that_requests_use_beside_always() {
    let home = Home::scripted(rules());
    let daemon = Daemon::start(&home, "--tools tools.json --budget 100 --always get_weather --warm-up");
    eventually(|| daemon.health()["warm"] == true);
    let prefix = |text| daemon.post(CHAT, said(text)).json()["shortlist"]["prefix"].clone();
    assert_eq!([prefix("lock the door"), prefix("start a timer")], ["warm", "warm"]);
}
