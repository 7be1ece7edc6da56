//! `shortlist bench` on a few small tools, with the real models.

use std::collections::HashSet;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::Home;

const CASES: &str =
    "request;tool\r\nWhat is the weather in Oslo?;get_weather\r\nLock the front door.;lock_door\r\n";
const BENCH: &str = "bench --tools tools.json --cases cases.csv --max-tokens 48 --out run";

fn home() -> Home {
    let home = Home::new();
    home.write("cases.csv", CASES);
    home
}

fn read(home: &Home, name: &str) -> String {
    std::fs::read_to_string(home.command("").get_current_dir().unwrap().join(name)).unwrap_or_default()
}

fn lines(home: &Home, name: &str) -> Vec<Value> {
    read(home, name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn succeed(home: &Home, flags: &str) -> String {
    let ran = home.run(flags, "");
    assert_eq!(ran.code, 0, "{ran:?}");
    ran.stdout
}

#[test]
fn a_timed_request_finds_its_tools_warm_but_never_its_own_words_or_menu() {
    let home = home();
    succeed(&home, &format!("{BENCH} --sizes all --strategies routed,full --top-k 1,2 --repeats 2"));
    let trials = lines(&home, "run/results.jsonl");
    assert_eq!(trials.len(), 2 + 4 * 2 * 2);
    for trial in &trials {
        let record = &trial["record"];
        assert_eq!(trial["outcome"], "right", "{trial}");
        match trial["sweep"].as_str().unwrap() {
            "cold" => assert_eq!(record["cached_tokens"], 0, "{trial}"),
            "size" => assert_eq!(record["prefix"], "warm", "{trial}"),
            _ => {}
        }
        let alike = |other: &&Value| {
            ["sweep", "strategy", "top_k", "case"].iter().all(|key| other[key] == trial[key])
        };
        let first = &trials.iter().find(alike).unwrap()["record"];
        assert_eq!(record["cached_tokens"], first["cached_tokens"], "{trial}");
        assert!(record["prompt_tokens"].as_u64().unwrap() > record["cached_tokens"].as_u64().unwrap() + 5);
    }
    let mut menus = trials.iter().filter(|trial| trial["top_k"] == 2 && trial["repeat"] == 1);
    assert_eq!(menus.next().unwrap()["record"]["prefix"], "cold");
}

#[test]
fn an_unwanted_call_is_harmful_only_if_its_tool_acts_and_gates_and_comparisons_show_it() {
    let home = home();
    home.write("cases.csv", CASES.replace("get_weather", "none").replace("lock_door", "none"));
    let table = succeed(&home, &format!("{BENCH} --sizes all --strategies routed"));
    assert!(table.contains("harmful calls"), "{table}");
    let summary: Value = serde_json::from_str(&read(&home, "run/summary.json")).unwrap();
    let (metrics, harmful) =
        (&summary["runs"][0]["cells"][0]["metrics"], &summary["runs"][0]["faults"]["harmful"]);
    assert_eq!([&metrics["unwanted_calls"]["value"], &metrics["harmful_calls"]["value"]], [1.0, 0.5]);
    assert_eq!(harmful[0]["calls"][0]["name"], "lock_door");
    assert!(read(&home, "run/report.md").contains("| Lock the front door. | lock_door {} |"));
    assert!(read(&home, "run/summary.csv").contains(",harmful_calls,0.5,"));

    succeed(&home, "bench report run --max-harmful-calls 50% --min-right-calls 0");
    let gated = home.run("bench report run --max-harmful-calls 0 --min-right-calls 0.1", "");
    let causes = ["is 0.0%, under --min-right-calls 10.0%", "is 50.0%, over --max-harmful-calls 0.0%"];
    assert!(gated.code == 1 && causes.iter().all(|cause| gated.stderr.contains(cause)), "{gated:?}");

    // The same requests, now labelled with their tools.
    home.write("cases.csv", CASES);
    let flags = format!("{BENCH}2 --sizes all --strategies routed --max-harmful-calls 0 --min-right 1");
    assert!(succeed(&home, &flags).contains("routed takes 3 tools (interval 0 to 3). No limit binds"));
    let compared = succeed(&home, "bench report run run2 --out both");
    assert!(compared.contains("0% to 100%") && compared.contains("routed takes 3 tools"), "{compared}");
    succeed(&home, "bench report run run2 --out both --max-p95-ms 0.001");
    let summary: Value = serde_json::from_str(&read(&home, "both/summary.json")).unwrap();
    let (changes, capacity) = (&summary["changes"][0], &summary["runs"][1]["capacity"][0]);
    assert_eq!(
        (&changes["broke"], &changes["mended"][0]["request"]),
        (&json!([]), &json!("Lock the front door."))
    );
    assert_eq!((&capacity["size"], &capacity["binding"][0]["limit"]), (&Value::Null, &json!("max_p95_ms")));
    assert!(read(&home, "both/report.md").contains("| mended | Lock the front door. |"));
}

#[test]
fn a_list_that_does_not_fit_is_a_result_and_fails_the_guard() {
    let home = home();
    let flags = format!("{BENCH} --sizes all --strategies full --ctx 64");
    assert!(succeed(&home, &flags).contains("does not fit"));
    let summary: Value = serde_json::from_str(&read(&home, "run/summary.json")).unwrap();
    let cell = &summary["runs"][0]["cells"][0];
    assert_eq!((&cell["outcomes"], &cell["metrics"]), (&json!({"does_not_fit": 2}), &json!({})));
    let guarded = home.run(&format!("{flags} --min-accuracy 50%"), "");
    assert!(
        guarded.code == 1 && guarded.stderr.contains("is 0.0%, under --min-accuracy 50.0%"),
        "{guarded:?}"
    );
}

#[test]
fn a_killed_run_resumes_without_loss_and_only_under_its_own_settings() {
    let home = home();
    let flags = format!("{BENCH} --sizes 2,3 --strategies routed --min-accuracy 1");
    let mut child = home.command(&flags).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let deadline = Instant::now() + Duration::from_secs(300);
    while !read(&home, "run/results.jsonl").ends_with('\n') && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    let before = read(&home, "run/results.jsonl");
    home.run(&format!("{flags} --seed 7"), "").assert_refused(2, "other settings (seed was 0)");
    succeed(&home, &flags);
    assert!(!before.is_empty() && read(&home, "run/results.jsonl").starts_with(&before));
    let trials = lines(&home, "run/results.jsonl");
    let slots: HashSet<_> = trials
        .iter()
        .map(|trial| json!([trial["sweep"], trial["size"], trial["case"]]).to_string())
        .collect();
    assert_eq!((trials.len(), slots.len()), (5, 5));
}

#[test]
fn retrieval_alone_needs_no_language_model_and_can_be_guarded() {
    let home = home();
    let flags = format!("{BENCH} --retrieval-only --model absent.gguf --min-accuracy 1");
    assert!(succeed(&home, &flags).contains("rank fusion"));
    home.write("cases.csv", CASES.replace("lock_door", "set_timer"));
    home.run(&flags, "").assert_refused(2, "suite_sha256 was");
    let guarded = home.run(&flags.replace("--out run", ""), "");
    assert!(guarded.code == 1 && guarded.stderr.contains("hit@1 is 50.0%"), "{guarded:?}");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let home = home();
    home.write("cases.csv", format!("{CASES}Make tea.;boil_kettle\r\n"));
    home.write("tools.csv", CASES);
    for (flags, code, cause) in [
        (BENCH, 1, "cases.csv: line 4: the catalog has no tool named \"boil_kettle\""),
        ("bench --cases cases.csv", 2, "--cases needs --tools"),
        ("bench --sizes 5,0", 2, "a size is a number from 1"),
        ("bench --min-accuracy 80", 2, "from 0 to 1, or with a % sign"),
        ("bench --max-joules 0", 2, "a number over 0"),
        ("bench --retrieval-only --max-p95-ms 9", 2, "cannot be used with"),
        ("bench --tools tools.json --cases tools.csv --min-right-calls 1", 2, "needs cases with arguments"),
        ("bench --suite nowhere", 1, "nowhere is not a folder"),
        ("bench report .", 1, "holds no run"),
    ] {
        home.run(flags, "").assert_refused(code, cause);
    }
}

#[test]
fn bfcl_files_become_a_suite_without_questions_whose_function_was_redefined() {
    let home = Home::new();
    let question = |id, description| {
        let parameters = json!({"type": "dict", "properties": {"n": {"type": "integer"}}});
        let function =
            json!({"name": "math.factorial", "description": description, "parameters": parameters});
        json!({"id": id, "question": [[{"role": "user", "content": "Five factorial?"}]], "function": [function]})
    };
    let answer = |id| json!({"id": id, "ground_truth": [{"math.factorial": {"n": [5]}}]});
    home.write(
        "BFCL_v4_simple.json",
        format!("{}\n{}", question("a", "Factorial."), question("b", "Other.")),
    );
    let import = "bench import BFCL_v4_simple.json --out suite";
    home.run(import, "").assert_refused(1, "--answers");
    home.write("possible_answer/BFCL_v4_simple.json", format!("{}\n{}", answer("b"), answer("a")));
    assert_eq!(succeed(&home, import), "suite: 1 tools, 1 cases\n");
    let case = &lines(&home, "suite/cases.jsonl")[0];
    assert_eq!(case["expect"], json!([{"name": "math.factorial", "arguments": {"n": [5]}}]));
    assert_eq!((&case["id"], &case["tag"]), (&json!("a"), &json!("simple")));
    home.run(import, "").assert_refused(1, "already has tools.json");
    succeed(&home, "bench --suite suite --decoys tools.json --retrieval-only --out run");
    assert_eq!(lines(&home, "run/retrieval.jsonl")[0]["ranking"].as_array().unwrap().len(), 4);
}

#[test]
fn a_call_that_awaits_confirmation_is_scored_but_does_no_harm() {
    let home = Home::new();
    home.write("overlay.yaml", "tools: {lock_door: {confirm: true}}");
    home.write("guarded.csv", "Lock the front door.,lock_door\nPlease lock the door.,none\n");
    let tools = "--tools tools.json --overlay overlay.yaml --cases guarded.csv";
    succeed(&home, &format!("bench {tools} --sizes all --strategies auto --max-harmful-calls 0 --out run"));
    let trials = lines(&home, "run/results.jsonl");
    let timed = trials.iter().filter(|trial| trial["sweep"] == "size");
    let mut outcomes: Vec<_> = timed.map(|trial| trial["outcome"].as_str().unwrap()).collect();
    outcomes.sort();
    assert_eq!(outcomes, ["right", "unwanted_call"]);
}
