//! What `serve` does with a real model: deadlines, warm-up and formats. The rest is tested offline.

use serde_json::{Value, json};

use crate::serve_client::{CHAT, Daemon, eventually, said, with};
use crate::support::Home;

/// A request whose schema keeps the model writing for `items` numbers.
fn long_request(items: usize) -> Value {
    // In rows, because a grammar enforces no count over 64, and the reply could then end at any time.
    let array = |items, count| json!({"type": "array", "items": items, "minItems": count, "maxItems": count});
    let width = items.min(32);
    let schema = array(array(json!({"enum": [1, 2, 3, 4, 5, 6, 7]}), width), items / width);
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    with(said("List numbers."), json!({"response_format": format, "max_tokens": 8000}))
}

#[test]
fn the_deadline_covers_decoding_and_indexing() {
    let daemon = Daemon::start(&Home::new(), "--timeout 0.2");
    let late = daemon.post(CHAT, long_request(2000));
    assert!(late.status == 504 && late.head.contains("x-should-retry: false"), "{late:?}");
    let tool = |n| json!({"name": format!("tool{n}"), "description": format!("{n} {}", "word ".repeat(200))});
    let tools: Value = (0..2000).map(tool).collect();
    daemon.post("/v1/search", json!({"query": "hi", "tools": tools})).assert_refused(504, "deadline");
}

#[test]
fn warm_up_caches_the_served_tools_and_those_of_recent_requests() {
    let home = Home::new();
    let daemon = Daemon::start(&home, "--tools tools.json --strategy routed --warm-up");
    let prefix = |request: Value| {
        let reply = daemon.post(CHAT, with(request, json!({"max_tokens": 1}))).json();
        reply["shortlist"]["prefix"].as_str().unwrap().to_owned()
    };
    eventually(|| daemon.health()["warm"] == true);
    assert_eq!(["Lock the door.", "Start a timer."].map(|text| prefix(said(text))), ["warm"; 2]);
    assert!(daemon.metric("warm_up_cpu_seconds_total") > 0.0);

    let instructed = |text| json!({"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]});
    assert_eq!(prefix(instructed("Lock the door.")), "cold");
    eventually(|| daemon.health()["background"] == 0);
    assert_eq!(prefix(instructed("Start a timer.")), "warm");
}

#[test]
fn a_declined_tool_still_gives_the_response_format() {
    let daemon = Daemon::start(&Home::new(), "");
    let tools = json!([{"name": "lock_door", "description": "Lock the front door."}]);
    let schema = json!({"properties": {"mood": {"const": "fine"}}, "required": ["mood"], "type": "object"});
    let format = json!({"type": "json_schema", "json_schema": {"name": "mood", "schema": schema}});
    let routing = json!({"strategy": "routed", "min_confidence": 1});
    let fields = json!({"tools": tools, "response_format": format, "shortlist": routing});
    let reply = daemon.post("/v1/chat/completions", with(said("How are you?"), fields)).json();
    assert_eq!(reply["choices"][0]["message"]["content"], "{\"mood\": \"fine\"}");
}

#[test]
fn a_denied_or_withheld_call_still_gives_the_response_format() {
    let daemon = Daemon::start(&Home::new(), "--deny unlock_door");
    let door = |verb: &str| json!({"name": format!("{verb}_door"), "description": format!("{verb} the front door.")});
    let schema = json!({"properties": {"mood": {"const": "fine"}}, "required": ["mood"], "type": "object"});
    let format = json!({"type": "json_schema", "json_schema": {"name": "mood", "schema": schema}});
    for (request, threshold, cause) in
        [("Unlock the front door", 0, "out of scope"), ("Lock the front door", 1, "threshold")]
    {
        let tools = [door("unlock"), door("lock")];
        let fields =
            json!({"tools": tools, "response_format": format, "shortlist": {"min_confidence": threshold}});
        let reply = daemon.post(CHAT, with(said(request), fields)).json();
        let message = &reply["choices"][0]["message"];
        let content: Value = serde_json::from_str(message["content"].as_str().unwrap()).unwrap();
        assert_eq!((content, message.get("tool_calls")), (json!({"mood": "fine"}), None));
        assert!(reply["shortlist"]["warnings"][0].as_str().unwrap().contains(cause), "{reply}");
    }
}

#[test]
fn warm_up_holds_beside_an_always_offered_tool() {
    let daemon =
        Daemon::start(&Home::new(), "--tools tools.json --budget 110 --always get_weather --warm-up");
    eventually(|| daemon.health()["warm"] == true);
    let record = &daemon.post(CHAT, said("Lock the front door.")).json()["shortlist"];
    assert_eq!((&record["prefix"], &record["menu"]), (&json!("warm"), &json!(["lock_door"])));
}
