//! The daemon's log, and what `log` makes of it.

use std::fs;

use serde_json::json;

use crate::serve_client::{CHAT, Daemon, eventually, path, said, with};
use crate::simulated::Tree;

const LOG: &str = "shortlist/log.sqlite";

#[test]
fn idle_comparisons_are_logged_without_text_and_survive_a_kill() {
    let home = super::home();
    let daemon = Daemon::start(&home, "--tools tools.json --strategy routed --compare-rate 1");
    let reply = daemon.post(CHAT, said("What is the weather in Zanzibar?")).json();
    eventually(|| home.run("log", "").stdout.contains("baseline"));
    assert_eq!(daemon.metric("comparisons_total"), 1.0);
    drop(daemon);

    for file in fs::read_dir(path(&home, "shortlist")).unwrap() {
        assert!(!String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap()).contains("Zanzibar"));
    }
    let [entry] = home.run("log", "").json(0);
    assert_eq!(entry["record"]["id"], reply["shortlist"]["id"]);
    assert_eq!(entry["calls"], json!([{"name": "get_weather", "server": null}]));
    let baseline = &entry["baseline"];
    assert_eq!((&baseline["record"]["strategy"], &baseline["same_calls"]), (&json!("full"), &json!(true)));
    home.run("log --suite suite", "").assert_refused(1, "--log-text");
}

#[test]
fn logged_text_is_exported_as_csv_and_as_a_suite() {
    let home = super::home();
    let daemon = Daemon::start(&home, "--tools tools.json --log-text");
    let request = "=1+1, \"quoted\";=2+2\nSet a timer for 5 minutes.";
    let fields = json!({"tools": [{"name": "beep"}], "tool_choice": {"function": {"name": "set_timer"}}});
    daemon.post(CHAT, with(said(request), fields)).json();
    daemon.signal(libc::SIGTERM);
    assert!(daemon.exits_cleanly());

    let csv = home.run("log --csv", "").stdout;
    let rows: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(csv.as_bytes()).deserialize().collect::<Result<_, _>>().unwrap();
    assert_eq!((rows.len(), &rows[0]["request"]), (1, &format!("'{}", request.replace(";", ";'"))));

    assert_eq!(home.run("log --tools tools.json --suite suite", "").code, 0);
    let case: serde_json::Value =
        serde_json::from_slice(&fs::read(path(&home, "suite/cases.jsonl")).unwrap()).unwrap();
    assert_eq!(case["expect"], json!([{"name": "set_timer", "arguments": {"minutes": [5]}}]));
    assert_eq!(case["messages"][0]["content"], request);
    assert_eq!(home.run("search --json --tools suite beep", "").json::<1>(0)[0]["tools"][0]["name"], "beep");
    home.run("log --tools tools.json --suite suite", "").assert_refused(1, "already holds a suite");
}

#[test]
fn a_log_that_cannot_be_written_stops_no_answer_and_resumes() {
    let home = super::home();
    fs::create_dir_all(path(&home, LOG)).unwrap();
    let daemon = Daemon::start(&home, "");
    let ask = || daemon.post(CHAT, with(said("Hello"), json!({"max_tokens": 1}))).json();
    ask();
    eventually(|| daemon.metric("unlogged_total") == 1.0);
    fs::remove_dir(path(&home, LOG)).unwrap();
    let id = ask()["shortlist"]["id"].as_str().unwrap().to_owned();
    eventually(|| home.run("log", "").stdout.contains(&id));
}

#[test]
fn an_answer_is_in_the_log_at_once_and_its_energy_settles_there_later() {
    let (home, board) = (super::home(), Tree::of("orin-nano"));
    let flags = format!("--tools tools.json --sysfs-root {}", board.folder().display());
    let ask = |daemon: &Daemon| daemon.post(CHAT, said("lock up")).json()["shortlist"]["id"].clone();
    // Dropping the daemon kills it, seconds before this board's sensor has caught up.
    let id = ask(&Daemon::start(&home, &flags));
    assert_eq!(home.run("log", "").json::<1>(0)[0]["record"]["id"], id);

    let daemon = Daemon::start(&home, &flags);
    // A starved machine loses readings, and then that request has no figure.
    eventually(|| {
        ask(&daemon);
        std::thread::sleep(std::time::Duration::from_millis(500));
        home.run("log", "").stdout.contains(r#""settled":true"#)
    });
}

#[test]
fn damage_in_the_middle_of_the_log_hides_no_other_entry() {
    let home = super::home();
    let daemon = Daemon::start(&home, "");
    (0..50).for_each(|_| drop(daemon.post(CHAT, said("Hello")).json()));
    daemon.signal(libc::SIGTERM);
    assert!(daemon.exits_cleanly());
    let whole = home.run("log", "").stdout;
    let mut bytes = fs::read(path(&home, LOG)).unwrap();
    let page = bytes.len() / 4096 - 3;
    bytes[page * 4096..][..4096].fill(0xff);
    home.write(LOG, &bytes);

    let export = home.run("log", "");
    assert!(export.code == 0 && export.stderr.contains("the log is damaged"), "{export:?}");
    assert!((40..50).contains(&export.stdout.lines().count()), "{export:?}");
    assert_eq!(export.stdout.lines().last(), whole.lines().last());

    drop(Daemon::start(&home, ""));
    let repaired = home.run("log", "");
    assert_eq!((repaired.stdout, &*repaired.stderr), (export.stdout, ""));
    let mut files = fs::read_dir(path(&home, "shortlist")).unwrap();
    assert!(files.any(|file| fs::read(file.unwrap().path()).unwrap().ends_with(&bytes[4096..])));
}
