//! Value lists, scopes, examples, thresholds and `check`, through the binary.

use serde_json::{Value, json};

use crate::serve_client::{Daemon, Reply, with};
use crate::support::{Home, ROBOT, run};

const SCOPES: &str = "[scopes]\ndeny = ['*_weather']\ntoolsets.owner = ['lock_door']\n";

fn names(found: &Value) -> Vec<&str> {
    found["tools"].as_array().unwrap().iter().map(|tool| tool["name"].as_str().unwrap()).collect()
}

fn send(daemon: &Daemon, route: &str, body: Value) -> (u16, Value) {
    let reply = Reply::read(daemon.send(route, &[], &body.to_string()));
    (reply.status, serde_json::from_str(&reply.body).unwrap())
}

fn chat(daemon: &Daemon, text: &str, fields: Value) -> (u16, Value) {
    let body = json!({"messages": [{"role": "user", "content": text}], "max_tokens": 40});
    send(daemon, "POST /v1/chat/completions", with(body, fields))
}

#[test]
fn scopes_decide_what_search_finds() {
    let home = Home::new();
    home.write("shortlist/config.toml", SCOPES);
    let search = |flags: &str| home.run(&format!("search --tools tools.json --json {flags}"), "lock up\n");
    assert_eq!(names(&search("--always get_weather").json::<1>(0)[0]), ["set_timer"]);
    assert_eq!(names(&search("--toolset owner --deny set_timer").json::<1>(0)[0]), ["lock_door"]);
    assert_eq!(
        names(&search("--toolset owner -k 1 --always set_*").json::<1>(0)[0]),
        ["lock_door", "set_timer"]
    );
    assert!(search("--deny set_timr").stderr.contains("`set_timr` matches no tool"));
    search("--toolset guest").assert_refused(2, "the toolsets are [\"owner\"]");
}

#[test]
fn an_always_offered_tool_is_in_the_menu_and_a_denied_one_not_in_the_baseline() {
    let flags =
        "ask --tools tools.json --json --compare --strategy routed --always lock_door --deny get_weather";
    let [answer] = Home::new().run(flags, "Set a timer for 5 minutes\n").json(0);
    assert_eq!(answer["record"]["menu"], json!(["set_timer", "lock_door"]));
    assert_eq!(answer["baseline"]["record"]["menu"], json!(["set_timer", "lock_door"]));
}

#[test]
fn a_request_for_a_denied_tool_does_not_go_to_its_opposite() {
    let home = Home::new();
    let tools = json!([
        {"name": "unlock_door", "description": "Unlock the front door."},
        {"name": "old_timer", "description": "Start a countdown timer."},
    ]);
    home.write("more.json", tools.to_string());
    let flags = "ask --json --tools tools.json --tools more.json --deny unlock_door,old_timer";
    let requests = "Unlock the door.\nLock the door.\nStart a timer for 5 minutes.\n\
                    Unlock the door and then get the weather in Oslo.";
    let answers: [Value; 4] = home.run(flags, requests).json(0);
    let called = answers.each_ref().map(|answer| names(&json!({"tools": answer["calls"]})).join(" "));
    assert_eq!(called, ["", "lock_door", "set_timer", ""]);
    assert!(answers[3]["text"].as_str().unwrap().contains("not allowed"), "{}", answers[3]);
    assert_eq!(answers[0]["text"], "I am not allowed to do that.");
    assert!(!json!(answers).to_string().contains("unlock_door"));
}

#[test]
fn an_always_offered_tool_is_appraised_whatever_its_rank() {
    let flags = "ask --tools tools.json --json --budget 130 --top-k 1 --always lock_door";
    let [answer] = Home::new().run(flags, "Set a timer for 5 minutes\n").json(0);
    assert_eq!(answer["calls"][0]["name"], "set_timer");
    assert_eq!(answer["record"]["considered"], json!(["lock_door"]));
}

#[test]
fn an_alias_among_80_values_comes_back_as_its_value_and_an_unknown_name_as_a_question() {
    let home = Home::new();
    let schema = json!({"properties": {"waypoint": {"type": "string"}}, "required": ["waypoint"]});
    home.write(
        "go.json",
        json!([{"name": "go_to", "description": "Drive to a waypoint.", "inputSchema": schema}]).to_string(),
    );
    let values: Vec<_> = (1..=80).map(|n| format!("bay_{n}")).collect();
    let list =
        json!({"parameters": ["go_to.waypoint"], "values": values, "aliases": {"bay_61": ["canteen"]}});
    home.write("values.json", json!({"lists": [list]}).to_string());
    let requests = "Drive to the canteen\nDrive to bay seven\nDrive to the rooftop\n";
    let [alias, number, unknown] =
        home.run("ask --tools go.json --values values.json --json", requests).json(0);
    assert_eq!(alias["calls"][0]["arguments"], json!({"waypoint": "bay_61"}), "{alias}");
    assert_eq!(number["calls"][0]["arguments"], json!({"waypoint": "bay_7"}), "{number}");
    assert_eq!(unknown["calls"], json!([]));
    assert!(unknown["text"].as_str().unwrap().ends_with("Which waypoint do you mean?"), "{unknown}");
    let [plain] = home.run("ask --tools go.json --json", "Drive to the canteen\n").json(0);
    assert_eq!(alias["record"]["menu_tokens"], plain["record"]["menu_tokens"]);
}

#[test]
fn corrections_from_many_writers_are_all_kept() {
    let home = Home::new();
    std::thread::scope(|scope| {
        for n in 0..8 {
            let mut command = home.command(&format!("examples add set_timer egg-{n}"));
            scope.spawn(move || assert_eq!(run(&mut command, "").code, 0));
        }
    });
    assert_eq!(home.run("examples add lock_door EGG-3!", "").code, 0);
    assert_eq!(home.run("examples remove egg-0", "").code, 0);
    let kept: [Value; 7] = home.run("examples list --json", "").json(0);
    assert_eq!(kept[6], json!({"text": "EGG-3!", "tool": "lock_door", "server": null}));
    home.run("examples add --tools tools.json open_door hi", "").assert_refused(1, "no tool `open_door`");
    home.write("shortlist/examples.json", r#"{"version": 2}"#);
    home.run("examples add lock_door hi", "").assert_refused(1, "has version 2");
}

#[test]
fn examples_are_exported_with_their_menus() {
    let home = Home::new();
    home.write("examples.yaml", "examples:\n  set_timer: [Wake me in 20 minutes]\n");
    let [line] = home.run("examples export --tools tools.json --examples examples.yaml", "").json(0);
    let call = json!({"name": "set_timer", "arguments": "{\"minutes\":20}"});
    assert_eq!(line["messages"][1]["tool_calls"][0]["function"], call);
    assert_eq!(line["tools"][1]["function"]["name"], "set_timer");
}

#[test]
fn a_daemon_follows_scopes_and_corrections() {
    let home = Home::new();
    home.write("shortlist/config.toml", SCOPES);
    let daemon = Daemon::start(&home, "--tools tools.json");
    let own = json!([{"name": "storm_weather"}, {"name": "feed_cat"}]);
    let (_, found) = send(&daemon, "POST /v1/search", json!({"query": "feed the cat", "tools": own}));
    assert_eq!(names(&found), ["feed_cat", "set_timer"]);
    for name in ["storm_weather", "get_weather", "lock_door"] {
        let choice = json!({"type": "function", "function": {"name": name}});
        assert_eq!(chat(&daemon, "go", json!({"tools": own, "tool_choice": choice})).0, 400, "{name}");
    }
    assert_eq!(chat(&daemon, "go", json!({"shortlist": {"toolset": "guest"}})).0, 400);
    assert_eq!(chat(&daemon, "go", json!({"shortlist": {"min_confidence": {"feed_cat": 2}}})).0, 400);

    let called = |daemon: &Daemon, body| {
        let (_, reply) = chat(daemon, "Good night, please.", body);
        reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"].clone()
    };
    let owner = || json!({"shortlist": {"toolset": "owner"}, "tools": own});
    let correction = json!({"text": "good night", "tool": "lock_door"});
    assert_eq!(send(&daemon, "POST /v1/examples", correction).0, 200);
    assert_eq!(called(&daemon, owner()), "lock_door");
    assert_ne!(called(&daemon, json!({})), "lock_door");
    assert_eq!(run(home.command("examples add feed_cat").arg("Good night"), "").code, 0);
    assert_eq!(called(&daemon, owner()), "feed_cat");

    drop(daemon);
    let daemon = Daemon::start(&home, "--tools tools.json");
    assert_eq!(called(&daemon, owner()), "feed_cat");
    let (_, reply) = send(&daemon, "DELETE /v1/examples", json!({"text": "good night"}));
    assert_eq!(reply["removed"]["tool"], "feed_cat");
    assert_eq!(send(&daemon, "GET /v1/examples", json!({})).1, json!({"examples": []}));
}

#[test]
fn check_names_each_kind_of_fault() {
    let home = Home::new();
    let unique = json!({"properties": {"tags": {"type": "array", "uniqueItems": true}}});
    let faulty = json!([
        {"name": "forecast", "description": "Get the weather in a city."},
        {"name": "lock_doors", "description": "Lock all the front doors."},
        {"name": "frob"},
        {"name": "tag", "description": "Label a photograph. ".repeat(400), "inputSchema": unique},
    ]);
    home.write("faulty.json", faulty.to_string());
    let [clean] = home.run("check --json --tools tools.json", "").json(0);
    assert_eq!(clean["findings"], json!([]));
    let [report] = home.run("check --json --tools tools.json --tools faulty.json", "").json(0);
    let findings = report["findings"].as_array().unwrap().iter();
    let found: Vec<_> = findings
        .map(|finding| format!("{} {}", finding["kind"].as_str().unwrap(), names(finding).join(" ")))
        .collect();
    let expected = [
        "duplicate get_weather forecast",
        "confusable lock_door lock_doors",
        "empty_description frob",
        "bloated_description tag",
        "token_cost tag",
        "loosened tag",
    ];
    assert_eq!(found, expected);
}

#[test]
fn the_robot_s_examples_all_name_its_tools() {
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/robot-examples.yaml");
    let ran = run(
        Home::new().command("search --json -k 1").args(["--tools", ROBOT, "--examples", examples]),
        "let go\n",
    );
    assert_eq!(names(&ran.json::<1>(0)[0]), ["open_gripper"]);
    assert!(!ran.stderr.contains("name no tool"), "{}", ran.stderr);
}
