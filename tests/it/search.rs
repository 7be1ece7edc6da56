//! `shortlist search`, and through it the input and settings that it shares with `ask`.

use serde_json::{Value, json};

use crate::support::{Home, ROBOT, error_message, run};

const SEARCH: &str = "search --json --tools tools.json";

fn tools(found: &Value) -> &[Value] {
    found["tools"].as_array().unwrap_or_else(|| panic!("{found}"))
}

fn best(found: &Value) -> &Value {
    &tools(found)[0]["name"]
}

#[test]
fn the_ranking_has_scores_tokens_and_latency() {
    let [found] = run(Home::new().command("search --json battery --tools").arg(ROBOT), "").json(0);
    assert_eq!((best(&found), tools(&found).len()), (&json!("get_battery_status"), 5));
    assert!(tools(&found).iter().map(|tool| tool["score"].as_f64().unwrap()).rev().is_sorted(), "{found}");
    assert!(tools(&found).iter().all(|tool| tool.get("server").is_some()), "{found}");
    assert_eq!(
        found["tokens"],
        tools(&found).iter().map(|tool| tool["tokens"].as_u64().unwrap()).sum::<u64>()
    );
    assert!(found["latency_ms"].as_f64().unwrap() > 0.0);
}

#[test]
fn a_bad_line_gets_an_error_and_the_rest_go_on() {
    let long = "a".repeat((1 << 20) + 1);
    let lines: [&[u8]; 8] = [
        b"weather",
        b"{\"messages\": [",
        b"",
        b"\xff\xfe\xfd",
        long.as_bytes(),
        br#"{"query": "weather"}"#,
        br#"{"messages": [{"role": "robot"}]}"#,
        br#"{"messages": [{"role": "user", "content": "timer"}]}"#,
    ];
    let [first, errors @ .., last] = Home::new().run(SEARCH, lines.join(&b'\n')).json::<8>(1);
    assert_eq!([best(&first), best(&last)], ["get_weather", "set_timer"]);
    let causes = ["not valid", "empty", "UTF-8", "1048576 bytes", "`messages`", "messages[0]"];
    for (error, cause) in errors.iter().zip(causes) {
        assert!(error_message(error).contains(cause), "{error}");
    }
}

#[test]
fn stdin_reads_the_same_however_it_was_saved() {
    let (home, clean) =
        (Home::new(), "{\"messages\": [{\"role\": \"user\", \"content\": \"timer\"}]}\nweather in Zürich\n");
    let rankings = |input: &[u8]| home.run(SEARCH, input).json::<2>(0).map(|found| tools(&found).to_vec());
    let (expected, saved) = (rankings(clean.as_bytes()), format!("\u{FEFF}{}", clean.replace('\n', "\r\n")));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for input in [saved.trim_end().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(rankings(&input), expected);
    }
}

#[test]
fn without_json_results_go_to_stdout_and_errors_to_stderr() {
    let ran = Home::new().run("search -k 1 --tools tools.json", "weather\n\n{\"a\n");
    assert!(ran.code == 1 && ran.stdout.contains("get_weather") && !ran.stdout.contains("error"), "{ran:?}");
    assert!(ran.stderr.contains("line 3") && ran.stderr.contains("1 of 2 requests failed"), "{ran:?}");
}

#[test]
fn bad_usage_exits_with_2_and_a_failure_with_1() {
    let home = Home::new();
    home.write("broken.json", "[\n{\"name\": }\n]");
    for (flags, code, cause) in [
        ("search weather", 2, "--tools"),
        ("search --tools tools.json -k 0 weather", 2, "-k"),
        ("ask --tools tools.json --budget 0 weather", 2, "--budget"),
        ("ask --tools tools.json --strategy best weather", 2, "routed"),
        ("ask --tools tools.json --top-k 1,2 weather", 2, "--top-k"),
        ("search --tools tools.json --config missing.toml weather", 2, "missing.toml"),
        ("search --tools missing.json weather", 1, "missing.json"),
        ("search --tools broken.json weather", 1, "line 2"),
        ("ask --tools tools.json --model tools.json weather", 1, "not a GGUF file"),
    ] {
        home.run(flags, "").assert_refused(code, cause);
    }
}

#[test]
fn flags_override_the_environment_which_overrides_the_config_file() {
    let home = Home::new();
    // The path is relative to the file, not to the working folder.
    home.write("shortlist/config.toml", "\u{FEFF}version = 1\r\ntools = \"../tools.json\"\r\ntop_k = 1\r\n");
    home.write("other.toml", "tools = [\"tools.json\"]\ntop_k = 2\n");
    let count = |flags: &str, variable: Option<&str>| {
        let mut command = home.command(&format!("search --json weather {flags}"));
        let [found] = run(command.envs(variable.map(|k| ("SHORTLIST_TOP_K", k))), "").json(0);
        tools(&found).len()
    };
    assert_eq!([count("", None), count("", Some("2")), count("--top-k 3", Some("2"))], [1, 2, 3]);
    assert_eq!(count("--config other.toml", None), 2);
}

#[test]
fn a_newer_or_mistyped_config_file_is_refused() {
    let home = Home::new();
    for (content, cause) in
        [("version = 2\nnew_key = 1", "version 2"), ("budgit = 1", "budgit"), ("\nbudget = 0", "line 2")]
    {
        home.write("shortlist/config.toml", content);
        home.run(SEARCH, "weather").assert_refused(2, cause);
    }
}

#[test]
fn a_tool_over_the_budget_is_shortened_or_reported() {
    let home = Home::new();
    let description = "Get the weather in a city. ".repeat(100);
    home.write("tools.json", json!([{"name": "get_weather", "description": description}]).to_string());
    let ran = home.run(&format!("{SEARCH} --budget 100"), "weather");
    let [found] = ran.json(0);
    assert!(best(&found) == "get_weather" && found["tokens"].as_u64().unwrap() <= 100, "{found}");
    assert!(ran.stderr.contains("`get_weather`") && ran.stderr.contains("shortened"), "{ran:?}");

    let [error] = home.run(&format!("{SEARCH} --budget 5"), "weather").json(1);
    let (_, least) = error_message(&error).split_once("raise the budget to at least ").unwrap();
    let [found] = home.run(&format!("{SEARCH} --budget {least}"), "weather").json(0);
    assert_eq!(found["tokens"].to_string(), least);
}
