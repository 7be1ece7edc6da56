//! What `auto` makes of requests.

use serde_json::{Value, json};

use crate::serve_client::path;
use crate::support::{Home, ROBOT};

/// Answers on the three small tools, with room for only one in a prompt.
fn ask<const N: usize>(flags: &str, requests: [Value; N]) -> [Value; N] {
    let line = |request: Value| {
        request.as_str().map_or_else(|| json!({"messages": request}).to_string(), str::to_owned)
    };
    let command = format!("ask --tools tools.json --budget 80 --max-tokens 80 --json {flags}");
    Home::new().run(&command, requests.map(line).join("\n")).json(0)
}

fn calls(answer: &Value) -> Value {
    answer["calls"].as_array().unwrap().iter().map(|call| json!([call["name"], call["arguments"]])).collect()
}

#[test]
fn each_request_of_a_sentence_gets_its_call_in_order() {
    let [answer] = ask("", [json!("Start a timer for 7 minutes and then get the weather in Oslo.")]);
    assert_eq!(calls(&answer), json!([["set_timer", {"minutes": 7}], ["get_weather", {"city": "Oslo"}]]));
}

#[test]
fn small_talk_gets_text_and_a_plain_request_a_confident_call() {
    let [talk, plain] = ask("", [json!("Good evening, nice to meet you!"), json!("Lock the front door.")]);
    assert_eq!((calls(&talk), &talk["record"]["confidence"]), (json!([]), &Value::Null));
    assert_ne!(talk["text"], "");
    assert_eq!(calls(&plain), json!([["lock_door", {}]]));
    assert!(plain["record"]["confidence"].as_f64().unwrap() > 0.8, "{plain}");
    assert_eq!(plain["record"]["passes"], 1, "{plain}");
}

#[test]
fn a_manifests_judge_votes_and_gives_a_confidence() {
    let requests = "Start a timer for 7 minutes and then get the weather in Oslo.\nGet the weather.";
    let flags = "ask --tools tools.json --json --model judged.toml --budget 80 --min-confidence 0.5";
    let [both, vague] = Home::new().with_judged_model().run(flags, requests).json(0);
    assert_eq!(calls(&both), json!([["set_timer", {"minutes": 7}], ["get_weather", {"city": "Oslo"}]]));
    assert_eq!((calls(&vague), &vague["text"]), (json!([]), &json!("What should I use for city?")));
}

#[test]
fn small_talk_gets_no_call_from_a_catalog_that_is_listed_whole() {
    let requests = "Thanks a lot!\nWho wrote Hamlet?\nWill I need an umbrella in Oslo?";
    let [thanks, trivia, rain] = Home::new()
        .with_judged_model()
        .run("ask --tools tools.json --json --model judged.toml", requests)
        .json(0);
    assert_eq!([calls(&thanks), calls(&trivia)], [json!([]), json!([])]);
    assert_eq!(calls(&rain), json!([["get_weather", {"city": "Oslo"}]]));
    assert_eq!(rain["record"]["strategy"], "full");
}

#[test]
fn a_reply_to_a_question_completes_the_earlier_request() {
    let [answer] = ask(
        "",
        [json!([
            {"role": "user", "content": "What's the weather like?"},
            {"role": "assistant", "content": "In which city?"},
            {"role": "user", "content": "Nairobi"},
        ])],
    );
    assert_eq!(calls(&answer), json!([["get_weather", {"city": "Nairobi"}]]));
    assert!(answer["record"]["confidence"].is_number(), "{answer}");
}

#[test]
fn a_missing_value_is_asked_for() {
    let [answer] = ask("", [json!("Get the weather.")]);
    assert_eq!(calls(&answer), json!([]));
    assert!(answer["text"].as_str().unwrap().contains("city"), "{answer}");
}

#[test]
fn a_result_leads_to_the_next_part_and_then_to_an_answer() {
    let step = |name: &str, arguments: Value, result: &str| {
        let calls = json!([{"function": {"name": name, "arguments": arguments}}]);
        [json!({"role": "assistant", "tool_calls": calls}), json!({"role": "tool", "content": result})]
    };
    let mut messages =
        vec![json!({"role": "user", "content": "Lock the front door and then get the weather in Oslo."})];
    messages.extend(step("lock_door", json!({}), "locked"));
    let halfway = json!(messages);
    messages.extend(step("get_weather", json!({"city": "Oslo"}), "{\"celsius\": 14}"));
    let [next, last] = ask("", [halfway, json!(messages)]);
    assert_eq!(calls(&next), json!([["get_weather", {"city": "Oslo"}]]));
    assert_eq!(calls(&last), json!([]));
    assert!(last["text"].as_str().unwrap().contains("14"), "{last}");
}

#[test]
fn a_threshold_holds_under_every_strategy() {
    for strategy in ["auto", "routed", "menu", "full"] {
        let flags = format!("--strategy {strategy} --min-confidence get_weather=1");
        let [withheld, timed] =
            ask(&flags, [json!("What is the weather in Oslo?"), json!("Start a timer for 7 minutes.")]);
        assert_eq!(
            (calls(&withheld), calls(&timed)),
            (json!([]), json!([["set_timer", {"minutes": 7}]])),
            "{strategy}"
        );
    }
}

#[test]
fn a_threshold_takes_a_pattern_and_says_what_it_withheld() {
    let flags = "ask --tools tools.json --budget 80 --json --min-confidence lock_*=1,set_timr=1";
    let ran = Home::new().run(flags, "Lock the front door.");
    let [answer] = ran.json(0);
    assert_eq!(calls(&answer), json!([]));
    assert!(answer["record"]["warnings"][0].as_str().unwrap().contains("`lock_door` was below"), "{answer}");
    assert!(ran.stderr.contains("`set_timr` matches no tool"), "{}", ran.stderr);
    let upstream = "ask --tools tools.json --min-confidence 0.5 --upstream http://127.0.0.1:9/v1 hello";
    Home::new().run(upstream, "").assert_refused(1, "no threshold can be set");
}

#[test]
fn a_stated_number_is_kept_and_one_out_of_range_is_asked_for() {
    let home = Home::new();
    let minutes = json!({"type": "integer", "minimum": 5, "maximum": 45});
    let schema =
        json!({"properties": {"dish": {"type": "string"}, "minutes": minutes}, "required": ["dish"]});
    home.write(
        "oven.json",
        json!([{"name": "bake", "description": "Bake a dish.", "inputSchema": schema}]).to_string(),
    );
    let requests = "bake the pie for 20 minutes\nbake the pie for 90 minutes";
    let [kept, asked] = home.run("ask --tools oven.json --json", requests).json(0);
    assert_eq!(calls(&kept), json!([["bake", {"dish": "pie", "minutes": 20}]]));
    assert_eq!(
        (calls(&asked), &asked["text"]),
        (json!([]), &json!("That is out of range. What should I use for minutes (5 to 45)?"))
    );
}

#[test]
fn an_accented_name_arrives_whole() {
    let [answer] = ask("", [json!("What is the weather in Malmö?")]);
    assert_eq!(calls(&answer), json!([["get_weather", {"city": "Malmö"}]]));
}

#[test]
fn the_model_settles_what_retrieval_cannot() {
    let requests = "how much battery is left?\nSwitch the work light on.";
    let [battery, light] = Home::new().run(&format!("ask --tools {ROBOT} --json"), requests).json(0);
    assert_eq!(calls(&battery), json!([["get_battery_status", {}]]));
    assert_eq!(light["calls"][0]["name"], "worklight_on");
    assert!(light["record"]["considered"].as_array().unwrap().contains(&json!("worklight_off")), "{light}");
}

#[test]
fn most_requests_to_the_robot_get_the_right_call() {
    let home = Home::new();
    let ran = home.run("bench --sizes all --strategies auto --limit 40 --warm 0 --out run", "");
    assert_eq!(ran.code, 0, "{ran:?}");
    let results = std::fs::read_to_string(path(&home, "run/results.jsonl")).unwrap();
    let trials: Vec<Value> = results.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let warm: Vec<_> = trials.iter().filter(|trial| trial["sweep"] == "size").collect();
    let right = warm.iter().filter(|trial| trial["right_call"] == true).count();
    assert!(warm.len() == 40 && right >= 26, "{right} right of {}", warm.len());
}

#[test]
fn tune_saves_rates_that_later_commands_accept() {
    let home = Home::new();
    home.write("shortlist/config.toml", "tools = \"../tools.json\"\n");
    let [rates] = home.run("tune --save --json", "").json(0);
    let saved = std::fs::read_to_string(path(&home, "shortlist/config.toml")).unwrap();
    let saved: Value = toml::from_str(&saved).unwrap();
    for (rate, pass) in
        [("decode_tokens_per_s", &rates["passes"][0]), ("prefill_tokens_per_s", &rates["passes"][4])]
    {
        let measured = 1000.0 * pass["tokens"].as_f64().unwrap() / pass["ms"].as_f64().unwrap();
        assert!((saved[rate].as_f64().unwrap() - measured).abs() < 0.1, "{saved} from {rates}");
    }
    let [answer] = home.run("ask --json", "Lock the front door.").json(0);
    assert_eq!(calls(&answer), json!([["lock_door", {}]]));
}

#[test]
fn no_option_raises_a_confidence() {
    let confidence = |flags: &str| {
        let [answer] = Home::new()
            .run(&format!("ask --tools {ROBOT} --json {flags}"), "Switch the work light on.")
            .json(0);
        answer["record"]["confidence"].as_f64().unwrap_or(0.0)
    };
    // Float noise between two runs is far below this.
    let noise = 0.02;
    for strategy in ["--strategy routed", "--strategy auto"] {
        let plain = confidence(strategy);
        assert!(plain > 0.0, "{strategy} made no call");
        for option in ["--top-k 1", "--deny worklight_off", "--always emergency_stop"] {
            let limited = confidence(&format!("{strategy} {option}"));
            assert!(limited <= plain + noise, "{strategy} {option}: {limited} against {plain}");
        }
    }
}

#[test]
fn an_always_offered_tool_is_not_called_on_small_talk_and_is_dropped_last() {
    let ask = |flags, request| {
        Home::new().run(&format!("ask --tools {ROBOT} --json --always emergency_stop {flags}"), request)
    };
    let [thanks] = ask("--strategy routed", "Thanks, that is all").json(0);
    assert_eq!(calls(&thanks), json!([]));
    let [tight] = ask("--strategy menu --budget 800 --ctx 512 --max-tokens 40", "Drive to the dock").json(0);
    let record = &tight["record"];
    assert!(record["warnings"][0].as_str().unwrap().contains("left out to fit the context"), "{record}");
    assert!(record["menu"].as_array().unwrap().contains(&json!("emergency_stop")), "{record}");
}

#[test]
fn each_step_is_written_from_the_users_own_words() {
    let home = Home::new();
    let text = json!({"properties": {"to": {"type": "string"}, "message": {"type": "string"}}, "required": ["to", "message"]});
    let tools = json!([
        {"name": "take_photo", "description": "Take a photo."},
        {"name": "send_text", "description": "Send a text message to someone.", "inputSchema": text},
    ]);
    home.write("phone.json", tools.to_string());
    let request = "Take a photo, then text Ann that the meeting is on Monday, not Tuesday";
    let [answer] = home.run("ask --json --tools phone.json --tools tools.json --budget 90", request).json(0);
    assert_eq!(answer["calls"][0]["name"], "take_photo");
    assert!(answer["calls"][1]["arguments"]["message"].as_str().unwrap().contains("not Tuesday"), "{answer}");
}

#[test]
fn a_model_without_a_judge_routes_and_takes_no_threshold() {
    // One more byte at its end makes this another file, though it still gives itself the default's name.
    let home = Home::new();
    let mut weights = std::fs::read(home.run("models path", "").stdout.trim()).unwrap();
    weights.push(0);
    home.write("other.gguf", weights);
    let flags = "--tools tools.json --model other.gguf --budget 80";
    let [answer] = home.run(&format!("ask --json {flags}"), "What is the weather in Oslo?").json(0);
    assert_eq!(calls(&answer), json!([["get_weather", {"city": "Oslo"}]]));
    assert_eq!(answer["record"]["confidence"], Value::Null);
    for command in ["ask hello", "serve --listen 127.0.0.1:0"] {
        home.run(&format!("{command} {flags} --min-confidence 0.6"), "")
            .assert_refused(1, "no threshold can be set");
    }
}
