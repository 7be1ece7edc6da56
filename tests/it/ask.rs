//! `shortlist ask` with the default model, on requests whose answer is plain.

use serde_json::{Value, json};

use crate::support::{Home, ROBOT, error_message, run};

const ASK: &str = "ask --json --tools tools.json";
const WEATHER: &str = "What is the weather in Oslo?";
const TIMER: &str = "Start a timer for 12 minutes";

fn weather_call() -> Value {
    json!([{"name": "get_weather", "server": null, "arguments": {"city": "Oslo"}}])
}

fn count(answer: &Value, field: &str) -> u64 {
    answer["record"][field].as_u64().unwrap_or_else(|| panic!("no {field} in {answer}"))
}

#[track_caller]
fn assert_whole_record(answer: &Value) {
    let (record, count) = (&answer["record"], |field| count(answer, field));
    assert!(
        answer["text"].is_string() && record["id"].is_string() && record["model"].is_string(),
        "{answer}"
    );
    assert!(record["device"].is_string() && record["finish"] == "tool_calls", "{answer}");
    assert!(["confidence", "energy"].iter().all(|field| record.get(field).is_some()), "{answer}");
    assert!(count("menu_tokens") > 0 && count("menu_tokens") < count("prompt_tokens"), "{answer}");
    assert!(count("cached_tokens") < count("prompt_tokens"), "{answer}");
    assert!(count("passes") > 0 && count("completion_tokens") > 0, "{answer}");
    let ms = |stage| record["latency_ms"][stage].as_f64().unwrap();
    let stages: f64 = ["queue", "retrieval", "prefill", "decode"].map(ms).iter().sum();
    assert!(0.0 < stages && stages <= ms("total") && record["cpu_ms"].as_f64() > Some(0.0), "{answer}");
}

#[test]
fn every_strategy_makes_the_call_and_records_what_ran() {
    let home = Home::new().with_judged_model();
    let [routed, menu, full, auto] = [
        ("--strategy routed", "routed", 1),
        ("--strategy menu --top-k 2", "menu", 2),
        // The baseline is never cut to a budget.
        ("--strategy full --budget 10", "full", 3),
        // A stock model is given the whole of a catalog that fits the budget.
        ("--strategy auto --budget 400 --model judged.toml", "full", 3),
    ]
    .map(|(flags, strategy, offered)| {
        let [answer] = run(home.command(&format!("{ASK} {flags}")).arg(WEATHER), "").json(0);
        assert_eq!(answer["calls"], weather_call(), "{answer}");
        assert_whole_record(&answer);
        let record = &answer["record"];
        assert!(record["strategy"] == strategy && record["catalog_tools"] == 3, "{answer}");
        assert_eq!(record["menu"].as_array().unwrap().len(), offered, "{answer}");
        answer
    });
    // Counts are exact: what a tool is said to take is what it adds to the prompt.
    let frame = |answer| count(answer, "prompt_tokens") - count(answer, "menu_tokens");
    assert_eq!(count(&routed, "full_prompt_tokens"), count(&full, "prompt_tokens"));
    for answer in [&menu, &auto] {
        assert_eq!(
            (frame(answer), count(answer, "full_prompt_tokens")),
            (frame(&full), count(&full, "prompt_tokens"))
        );
    }
}

#[test]
fn compare_says_whether_the_full_list_was_cold_or_warm() {
    let ran = Home::new().run(&format!("{ASK} --strategy routed --compare"), format!("{WEATHER}\n{TIMER}\n"));
    let [first, second] = ran.json(0);
    assert_eq!([&first["calls"], &first["baseline"]["calls"]], [&weather_call(); 2]);
    assert_eq!(second["calls"][0]["arguments"], json!({"minutes": 12}));
    for (baseline, prefix) in [(&first["baseline"], "cold"), (&second["baseline"], "warm")] {
        assert_whole_record(baseline);
        assert_eq!([&baseline["record"]["strategy"], &baseline["record"]["prefix"]], ["full", prefix]);
        assert_eq!(count(baseline, "cached_tokens") > count(baseline, "menu_tokens"), prefix == "warm");
    }
}

#[test]
fn a_full_list_that_does_not_fit_is_reported_beside_the_answer() {
    let ask = |flags| run(Home::new().command(flags).args([ROBOT, "How much battery is left?"]), "");
    let [answer] = ask("ask --json --ctx 1024 --budget 200 --compare --tools").json(0);
    assert_eq!(answer["calls"][0]["name"], "get_battery_status");
    assert!(count(&answer, "menu_tokens") <= 200 && answer["record"]["strategy"] != "auto", "{answer}");
    let message = error_message(&answer["baseline"]);
    assert!(message.contains(&count(&answer, "full_prompt_tokens").to_string()), "{answer}");
    assert!(message.contains("does not fit a context of 1024"), "{message}");
    ask("ask --ctx 4096 --strategy full --tools").assert_refused(1, "does not fit a context of 4096");
}

#[test]
fn without_json_the_call_comes_before_the_comparison() {
    let ran = Home::new().run("ask --tools tools.json --strategy routed --compare", WEATHER);
    assert!(ran.code == 0 && ran.stdout.starts_with("get_weather({\"city\":\"Oslo\"})\n"), "{ran:?}");
    let tools = ran.stdout.lines().find(|line| line.starts_with("tools")).unwrap();
    assert_eq!(tools.split_whitespace().collect::<Vec<_>>(), ["tools", "1", "3", "3.0x"]);
}

#[test]
fn a_result_is_answered_in_text_and_a_bad_line_stops_nothing() {
    let history = json!({"messages": [
        {"role": "user", "content": WEATHER},
        {"role": "assistant", "tool_calls": [{"function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}]},
        {"role": "tool", "content": "17 degrees"},
    ]});
    let ran =
        Home::new().run(&format!("{ASK} --strategy routed"), format!("{{\"messages\": 1}}\n{history}\n"));
    let [error, answer] = ran.json(1);
    assert_eq!(error, json!({"error": {"message": "`messages` must be an array"}}));
    assert!(answer["calls"] == json!([]) && answer["text"].as_str().unwrap().contains("17"), "{answer}");
    assert_eq!(answer["record"]["finish"], "stop");
}

#[test]
fn a_cut_off_call_is_a_failure() {
    let [error] = Home::new().run(&format!("{ASK} --strategy routed --max-tokens 3"), WEATHER).json(1);
    assert!(error_message(&error).contains("cut off after 3 tokens"), "{error}");
}

#[test]
fn one_name_on_two_servers_stays_two_tools() {
    let home = Home::new();
    let tool = |server, description| json!({"name": "status", "server": server, "description": description});
    let tools =
        [tool("printer", "Get the printer's ink level."), tool("oven", "Get the oven's temperature.")];
    home.write("tools.json", json!(tools).to_string());
    let requests = "Get the printer's ink level\nGet the oven's temperature\n";
    let answers = home.run(&format!("{ASK} --strategy full"), requests).json::<2>(0);
    let call = |server| json!([{"name": "status", "server": server, "arguments": {}}]);
    assert_eq!(answers.map(|answer| answer["calls"].clone()), [call("printer"), call("oven")]);
}

#[test]
fn a_keyword_beyond_the_grammar_is_named_and_checked_afterwards() {
    let home = Home::new();
    let city = json!({"type": "string", "not": {"pattern": "lo$"}});
    let schema = json!({"properties": {"city": city}, "required": ["city"]});
    let tool =
        json!({"name": "get_weather", "description": "Get the weather in a city.", "inputSchema": schema});
    home.write("tools.json", json!([tool]).to_string());
    let ran = home.run(ASK, format!("What is the weather in Rome?\n{WEATHER}\n"));
    let [rome, oslo] = ran.json(1);
    assert_eq!(rome["calls"][0]["arguments"], json!({"city": "Rome"}));
    assert!(ran.stderr.contains("tool `get_weather`: `not`"), "{ran:?}");
    assert!(error_message(&oslo).contains("`get_weather` breaks its schema"), "{oslo}");
}
