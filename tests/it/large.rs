//! What serves a catalog that the caches cannot hold: past use, the disk's budget, and a second search.

use std::fs;

use serde_json::{Value, json};

use crate::serve_client::{CHAT, Daemon, command, eventually, path, said, with};
use crate::support::{Home, run};

/// Leaves a log in which one request has called the weather and the door.
fn with_a_past(home: &Home) {
    let rules = json!([
        {"when": "leaving", "call": "lock_door"},
        {"when": "leaving", "call": "get_weather", "arguments": {"city": "Oslo"}},
    ]);
    home.write("past.json", rules.to_string());
    let daemon = Daemon::start(home, "--tools tools.json --script past.json --budget 60");
    let reply = daemon.post(CHAT, said("I am leaving for Oslo")).json();
    assert_eq!(reply["choices"][0]["message"]["tool_calls"].as_array().unwrap().len(), 2, "{reply}");
}

#[test]
fn with_sets_a_tool_lifts_those_that_the_log_has_called_with_it() {
    let home = Home::new();
    with_a_past(&home);
    let scores = |flags: &str| {
        let [found] = home.run(&format!("search --json --tools tools.json {flags}"), "Lock the door").json(0);
        let tools = found["tools"].as_array().unwrap();
        ["lock_door", "get_weather", "set_timer"]
            .map(|name| tools.iter().find(|tool| tool["name"] == name).unwrap()["score"].as_f64().unwrap())
    };
    let (plain, lifted) = (scores(""), scores("--sets"));
    assert!(
        lifted[1] > plain[1] + 0.05 && [lifted[0], lifted[2]] == [plain[0], plain[2]],
        "{plain:?} {lifted:?}"
    );
}

#[test]
fn warm_up_starts_with_the_most_used_tool_and_stops_at_the_budget() {
    let home = Home::new();
    with_a_past(&home);
    let tools: Value = serde_json::from_slice(&fs::read(path(&home, "tools.json")).unwrap()).unwrap();
    let filler = |n| json!({"name": format!("hum{n}"), "description": "Hum a long, slow tune. ".repeat(12)});
    home.write(
        "many.json",
        Value::from_iter((0..8).map(filler).chain(tools.as_array().unwrap().clone())).to_string(),
    );
    let daemon = Daemon::spawn(&mut command(
        &home,
        "--tools many.json --strategy routed --warm-up --prefix-cache 12MB",
    ));
    eventually(|| daemon.health()["warm"] == true);
    let prefix = |text| {
        daemon.post(CHAT, with(said(text), json!({"max_tokens": 8}))).json()["shortlist"]["prefix"].clone()
    };
    assert_eq!(["Lock the door.", "Start a timer."].map(prefix), ["warm", "cold"]);
}

#[test]
fn doctor_says_what_a_catalog_takes_and_how_much_of_it_is_kept() {
    let home = Home::new();
    let tool = |n| json!({"name": format!("tool{n}"), "description": "Sing a song.", "inputSchema": {"type": "object"}});
    home.write("many.json", Value::from_iter((1000..3000).map(tool)).to_string());
    let [report] = home.run("doctor --json --tools many.json --prefix-disk 100MB", "").json(0);
    let [tools, tokens, bytes, on_disk] =
        ["tools", "tokens", "bytes", "on_disk"].map(|key| report["catalog"][key].as_u64().unwrap());
    assert!(tools == 2000 && (8..16).contains(&(tokens / tools)) && bytes == tokens * 28_672, "{report}");
    assert!((80_000_000..=100_000_000).contains(&(on_disk * bytes / tools)), "{report}");
    assert!(home.run("doctor --tools many.json", "").stdout.contains("the most used are kept"));
}

#[test]
fn with_rewrite_the_model_describes_a_tool_only_when_none_suits() {
    let home = Home::new();
    let mut ask = home.command("ask --json --tools tools.json --rewrite --max-tokens 16");
    let asked = run(
        ask.env("RUST_LOG", "shortlist=debug"),
        "Translate good morning into Finnish\nLock the front door.",
    );
    let (_, need) = asked.stderr.split_once("the model needs a tool to: ").unwrap();
    let need = need.lines().next().unwrap().to_lowercase();
    assert!(need.contains("translat") || need.contains("language"), "{need}");
    let [unserved, served] = asked.json(0);
    assert!(unserved["record"]["rewritten"] == true && served["record"]["rewritten"].is_null(), "{served}");
}

#[test]
fn an_adapter_of_format_1_gets_its_longer_prompt_and_cannot_describe_a_tool() {
    let home = Home::new().with_format_1_adapter();
    let flags = "ask --json --tools tools.json --strategy auto --rewrite --max-tokens 32";
    let [usual] = home.run(flags, "Good evening!").json(0);
    let [old] = home.run(&format!("{flags} --model old.toml"), "Good evening!").json(0);
    let tokens = |answer: &Value| answer["record"]["prompt_tokens"].as_u64().unwrap();
    assert!(tokens(&old) > tokens(&usual) && usual["record"]["warnings"].is_null(), "{usual}");
    assert!(old["record"]["warnings"].to_string().contains("format 2"), "{old}");
}
