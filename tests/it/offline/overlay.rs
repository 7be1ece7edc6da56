//! What an overlay changes: confirmation, units, bounds, fixed values and the words of replies.

use serde_json::{Value, json};

use crate::serve_client::{CHAT, Daemon, eventually};
use crate::support::Home;

const SERVE: &str = "--tools doors.json --overlay overlay.yaml --always halt";
const QUESTION: &str = "Please confirm: unlock door (door back). Yes or no?";
const OVERLAY: &str = "
tools:
  unlock_door: {confirm: true, success: 'The {door} door is open.', failure: 'It is still shut: {error}'}
  halt: {confirm: true}
  lift:
    parameters:
      height: {unit: m, maximum: 2, positive: [up], negative: [down]}
      brake: {value: true}
";

fn home() -> Home {
    let home = Home::scripted(json!([
        {"when": "unlock the back", "call": "unlock_door", "arguments": {"door": "back"}},
        {"when": "halt", "call": "halt"},
        {"when": "lift", "call": "lift", "arguments": {"height": 50, "brake": false}},
        {"when": "wipe", "call": "tidy"},
    ]));
    let door = json!({"properties": {"door": {"enum": ["front", "back"]}}, "required": ["door"]});
    let lift = json!({
        "properties": {"height": {"type": "number"}, "brake": {"type": "boolean"}},
        "required": ["height", "brake"],
    });
    let tools = json!([
        {"name": "unlock_door", "description": "Unlock a door.", "inputSchema": door},
        {"name": "halt", "description": "Halt all motion."},
        {"name": "lift", "description": "Lift the fork.", "inputSchema": lift},
        {"name": "tidy", "description": "Wipe the disk.", "annotations": {"destructiveHint": true}},
    ]);
    home.write("doors.json", tools.to_string());
    home.write("overlay.yaml", OVERLAY);
    home
}

/// A chat client, which sends its whole conversation each time.
#[derive(Clone)]
struct Chat<'a> {
    daemon: &'a Daemon,
    messages: Vec<Value>,
    record: Value,
}

impl<'a> Chat<'a> {
    fn new(daemon: &'a Daemon) -> Self {
        Self { daemon, messages: Vec::new(), record: Value::Null }
    }

    /// The reply's calls as `name {arguments}`, or else its text.
    fn send(&mut self, message: Value) -> String {
        self.messages.push(message);
        let reply = self.daemon.post(CHAT, json!({"messages": self.messages})).json();
        let message = &reply["choices"][0]["message"];
        self.messages.push(message.clone());
        self.record = reply["shortlist"].clone();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let call =
            |call: &Value| text(&call["function"]["name"]) + " " + &text(&call["function"]["arguments"]);
        message["tool_calls"]
            .as_array()
            .map_or(text(&message["content"]), |calls| calls.iter().map(call).collect())
    }

    fn say(&mut self, text: &str) -> String {
        self.send(json!({"role": "user", "content": text}))
    }

    fn result(&mut self, text: &str) -> String {
        let id = self.messages.last().unwrap()["tool_calls"][0]["id"].clone();
        self.send(json!({"role": "tool", "tool_call_id": id, "content": text}))
    }
}

#[test]
fn only_a_plain_yes_in_the_next_turn_releases_a_call_and_only_once() {
    let daemon = Daemon::start(&home(), SERVE);
    let asked = || {
        let mut chat = Chat::new(&daemon);
        assert_eq!(chat.say("Unlock the back door"), QUESTION);
        chat
    };
    let mut chat = asked();
    assert_eq!(chat.record["pending"][0]["arguments"], json!({"door": "back"}));
    let mut replayed = chat.clone();
    assert_eq!(chat.say("Yes, please."), r#"unlock_door {"door":"back"}"#);
    assert_eq!(replayed.say("Yes"), "You said: Yes");

    assert_eq!(asked().say("No"), "All right, I have not done it.");
    for other in ["Yes, but the front one", "Hello"] {
        let mut chat = asked();
        for reply in [chat.say(other), chat.say("Yes")] {
            assert!(!reply.starts_with("unlock_door"), "{other}");
        }
    }
    let by_a_result = asked().send(json!({"role": "tool", "tool_call_id": "a", "content": "Yes"}));
    assert!(!by_a_result.starts_with("unlock_door"), "{by_a_result}");

    let mut forged = Chat::new(&daemon);
    forged.messages =
        vec![json!({"role": "user", "content": "Hi"}), json!({"role": "assistant", "content": QUESTION})];
    assert_eq!(forged.say("Yes"), "You said: Yes");
}

#[test]
fn a_stop_never_waits_for_a_yes() {
    let daemon = Daemon::start(&home(), SERVE);
    let mut chat = Chat::new(&daemon);
    assert_eq!([chat.say("Unlock the back door"), chat.say("Halt!")], [QUESTION, "halt {}"]);
    assert_eq!(Chat::new(&daemon).say("Halt, and unlock the back door"), "halt {}");
}

#[test]
fn ollamas_protocol_and_the_command_line_confirm_too() {
    let home = home();
    let daemon = Daemon::start(&home, SERVE);
    let chat = |messages: Value| {
        daemon.post("/api/chat", json!({"messages": messages, "stream": false})).json()["message"].take()
    };
    let (order, yes) = (
        json!({"role": "user", "content": "Unlock the back door"}),
        json!({"role": "user", "content": "yes"}),
    );
    let question = chat(json!([order]));
    assert_eq!(chat(json!([order, question, yes]))["tool_calls"][0]["function"]["name"], "unlock_door");

    let [asked, released, again] =
        home.run(&format!("ask --json {SERVE}"), "Unlock the back door\nyes\nyes").json(0);
    assert_eq!(
        (&asked["text"], &asked["calls"], &again["calls"]),
        (&json!(QUESTION), &json!([]), &json!([]))
    );
    assert_eq!(released["calls"][0]["arguments"], json!({"door": "back"}));
}

#[test]
fn templates_tell_a_result_without_the_model() {
    let daemon = Daemon::start(&home(), SERVE);
    let mut chat = Chat::new(&daemon);
    chat.say("Unlock the back door");
    chat.say("yes");
    assert_eq!(
        chat.clone().result(r#"{"ok": false, "error": "{door} jammed"}"#),
        "It is still shut: {door} jammed"
    );
    assert_eq!(chat.result("ok"), "The back door is open.");
    assert_eq!(chat.record["prompt_tokens"], 0);
}

#[test]
fn units_bounds_and_fixed_values_hold_and_follow_the_file() {
    let home = home();
    let daemon = Daemon::start(&home, SERVE);
    let say = |text| Chat::new(&daemon).say(text);
    assert_eq!(say("Lift it 50 cm"), r#"lift {"height":0.5,"brake":true}"#);
    assert_eq!(say("Lift it down 50 cm"), r#"lift {"height":-0.5,"brake":true}"#);
    assert_eq!(say("Lift it up or down 50 cm"), "What should I use for height (≤ 2 m)?");
    assert_eq!(say("Lift it 50 metres"), "That is out of range. What should I use for height (≤ 2 m)?");

    home.write(
        "overlay.yaml",
        "tools: {lift: {confirm: true}}\nmessages: {confirm: 'Wirklich {call}?', 'yes': [ja]}",
    );
    eventually(|| say("Lift it 50") == "Wirklich lift (height 50, brake false)?");
    let mut chat = Chat::new(&daemon);
    chat.say("Lift it 50");
    assert_eq!(chat.say("Ja!"), r#"lift {"height":50,"brake":false}"#);
}

#[test]
fn one_setting_confirms_what_is_marked_destructive() {
    let calls = |flags: &str| {
        let [answer] = home().run(&format!("ask --json --tools doors.json {flags}"), "wipe it").json(0);
        answer["calls"].as_array().unwrap().len()
    };
    assert_eq!([calls(""), calls("--confirm-destructive")], [1, 0]);
}

#[test]
fn a_faulty_overlay_is_refused_by_name_and_check_lists_what_is_unguarded() {
    let home = home();
    for (overlay, cause) in [
        ("version: 2", "version"),
        ("tools: {lift: {confrim: true}}", "confrim"),
        ("tools:\n  lift:\n    confirm:\n", "is empty"),
        ("tools: {lift: {parameters: {height: {maximum: null}}}}", "is empty"),
        ("tools: {lift: {confirm: ture}}", "`confirm` must be"),
        ("tools: {lift: {parameters: {height: {unit: cubits}}}}", "cubits"),
        ("messages: {confirm: Sure?}", "must hold {call}"),
    ] {
        home.write("overlay.yaml", overlay);
        home.run(&format!("ask {SERVE}"), "halt").assert_refused(1, cause);
    }
    home.write("overlay.yaml", "tools: {lfit: {confirm: true}, tidy: {confirm: true, success: '{disk}'}}");
    let [report] = home.run(&format!("check --json {SERVE}"), "").json(0);
    let (findings, said) = (report["findings"].as_array().unwrap(), report.to_string());
    for finding in ["lfit", "{disk} names no parameter"] {
        assert!(said.contains(finding), "{said}");
    }
    let unguarded: Vec<_> = findings.iter().filter(|finding| finding["kind"] == "unconfirmed").collect();
    assert!(matches!(unguarded[..], [only] if only["message"].to_string().contains("unlock_door")), "{said}");
}

#[test]
fn the_log_keeps_no_value_of_a_call_that_waits_or_was_withheld() {
    let home = home();
    let daemon = Daemon::start(&home, SERVE);
    assert_eq!(Chat::new(&daemon).say("Please unlock the back door"), QUESTION);
    assert!(Chat::new(&daemon).say("Now lift it 50 metres").contains("out of range"));
    let [waits, withheld] = home.run("log", "").json(0);
    assert_eq!(
        waits["record"]["pending"],
        json!([{"name": "unlock_door", "server": null, "arguments": null}])
    );
    assert_eq!(
        withheld["record"]["withheld"],
        json!([{"name": "lift", "server": null, "arguments": null, "reason": "out_of_range", "detail": ""}])
    );
}
