//! How `serve` stays up: its queue, deadlines, reloading and shutdown.

use std::io::Read;
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;

use serde_json::{Value, json};

use crate::serve_client::{CHAT, Daemon, PATIENCE, Reply, command, eventually, path, said, with};

/// A request that keeps the script writing for so many words.
fn long_request(words: usize) -> Value {
    with(said("Count."), json!({"max_tokens": words}))
}

/// Returns once the model is writing the reply.
fn occupy(daemon: &Daemon, words: usize) -> TcpStream {
    let request = with(long_request(words), json!({"stream": true}));
    let stream = daemon.send(&format!("POST {CHAT}"), &[], &request.to_string());
    stream.peek(&mut [0]).unwrap();
    stream
}

fn called(reply: &Value) -> &Value {
    &reply["choices"][0]["message"]["tool_calls"][0]["function"]
}

#[test]
fn a_full_queue_answers_busy_while_health_search_and_phrases_go_past_it() {
    let home = super::home();
    let phrase = "[[serve.phrases]]\nsay = 'time out'\ncall = 'set_timer'\narguments = { minutes = 2 }";
    home.write("shortlist/config.toml", format!("tools = '../tools.json'\n[serve]\nqueue = 9\n{phrase}"));
    let daemon = Daemon::start(&home, "--queue 2");
    let running = occupy(&daemon, 2000);
    let waiting = daemon.send(&format!("POST {CHAT}"), &[], &long_request(2000).to_string());
    eventually(|| daemon.health()["queue"] == 2);

    let busy = daemon.post(CHAT, said("Hello"));
    assert!(busy.status == 429 && busy.head.contains("retry-after: 1"), "{busy:?}");
    let found = daemon.post("/v1/search", json!({"query": "weather", "k": 2})).json();
    assert_eq!((&found["tools"][0]["name"], &found["tools"][2]), (&json!("get_weather"), &Value::Null));
    let fixed = daemon.post(CHAT, said("Time out!")).json();
    assert_eq!(called(&fixed), &json!({"name": "set_timer", "arguments": r#"{"minutes":2}"#}));
    assert_eq!(daemon.post(CHAT, with(said("Time out!"), json!({"tool_choice": "none"}))).status, 429);

    drop((running, waiting));
    eventually(|| daemon.health()["queue"] == 0);
    assert_eq!(called(&daemon.post(CHAT, said("Lock the door.")).json())["name"], "lock_door");
    assert!(daemon.metric(r#"tokens_total{kind="completion"}"#) < 50.0, "abandoned work was finished");
}

#[test]
fn a_reply_that_overruns_the_deadline_is_given_up() {
    let daemon = Daemon::start(&super::home(), "--timeout 0.2");
    let late = daemon.post(CHAT, long_request(2000));
    assert!(late.status == 504 && late.head.contains("x-should-retry: false"), "{late:?}");
}

#[test]
fn a_list_of_tools_is_indexed_once_and_known_by_its_whole_content() {
    let daemon = Daemon::start(&super::home(), "");
    let ask = |colour: &str| {
        let parameters = json!({"properties": {"colour": {"enum": [colour]}}, "required": ["colour"]});
        let fields =
            json!({"tools": [{"name": "paint", "parameters": parameters}], "tool_choice": "required"});
        let reply = daemon.post(CHAT, with(said(&format!("Paint it {colour}.")), fields)).json();
        assert_eq!(called(&reply)["arguments"], json!({"colour": colour}).to_string());
        daemon.metric("request_tools_bytes")
    };
    let [first, again, changed] = ["red", "red", "tan"].map(ask);
    assert!(first > 0.0 && again == first && changed > first);
}

#[test]
fn the_catalog_reloads_whole_or_not_at_all() {
    let home = super::home();
    home.write("more/a.json", r#"[{"name": "a"}]"#);
    let daemon = Daemon::start(&home, "--tools tools.json --tools more");
    home.write("more/b.json", r#"[{"name": "b"}]"#);
    eventually(|| daemon.health()["tools"] == 5);

    home.write("tools.json", r#"[{"name": "cut"#);
    home.write("more/c.json", r#"[{"name": "c"}]"#);
    assert!(daemon.says("not reloaded").contains("tools.json"));
    eventually(|| daemon.metric("catalog_stale") == 1.0);
    assert_eq!(daemon.health()["tools"], 5);

    home.write("new.json", r#"[{"name": "only"}]"#);
    std::fs::rename(path(&home, "new.json"), path(&home, "tools.json")).unwrap();
    eventually(|| daemon.health()["tools"] == 4);
}

#[test]
fn the_record_and_health_have_the_same_hashes_and_each_follows_its_own_file() {
    let home = super::home();
    let overlay =
        |confirm: bool| home.write("overlay.yaml", format!("tools: {{set_timer: {{confirm: {confirm}}}}}"));
    overlay(true);
    home.write("shortlist/config.toml", "[[serve.phrases]]\nsay = 'good night'\ncall = 'lock_door'");
    let daemon = Daemon::start(&home, "--tools tools.json --overlay overlay.yaml");
    let hashes = || {
        let hashes = daemon.health()["hashes"].take();
        for request in ["lock the door", "good night"] {
            assert_eq!(daemon.post(CHAT, said(request)).json()["shortlist"]["hashes"], hashes, "{request}");
        }
        ["catalog", "overlay"].map(|key| hashes[key].as_str().unwrap().to_owned())
    };
    let first = hashes();
    overlay(false);
    let second = hashes();
    home.write("tools.json", r#"[{"name": "lock_door"}]"#);
    eventually(|| daemon.health()["tools"] == 1);
    let third = hashes();
    assert!(first[0] == second[0] && first[1] != second[1], "{first:?} {second:?}");
    assert!(second[0] != third[0] && second[1] == third[1], "{second:?} {third:?}");
}

#[test]
fn sighup_reloads_what_no_watch_can_see() {
    let home = super::home();
    home.write("elsewhere/a.json", r#"[{"name": "a"}]"#);
    std::fs::hard_link(path(&home, "elsewhere/a.json"), path(&home, "linked.json")).unwrap();
    let daemon = Daemon::start(&home, "--tools linked.json");
    home.write("elsewhere/a.json", r#"[{"name": "a"}, {"name": "b"}]"#);
    daemon.signal(libc::SIGHUP);
    eventually(|| daemon.health()["tools"] == 2);
}

#[test]
fn systemd_hears_of_readiness_and_sigterm_lets_a_reply_finish() {
    let home = super::home();
    let systemd = UnixDatagram::bind(path(&home, "notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    // systemd sets WATCHDOG_PID to the daemon's own id, which only a shell that becomes it can know.
    let serve = command(&home, "");
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", r#"WATCHDOG_PID=$$ exec "$0" serve --script script.json"#]).arg(serve.get_program());
    for (name, value) in serve.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    shell.current_dir(path(&home, ""));
    let daemon =
        Daemon::spawn(shell.env("NOTIFY_SOCKET", path(&home, "notify")).env("WATCHDOG_USEC", "3000000"));
    let heard = || {
        let mut message = [0; 64];
        let length = systemd.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).trim().to_owned()
    };
    assert_eq!([heard(), heard(), heard()], ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]);

    let mut idle = TcpStream::connect(&daemon.address).unwrap();
    let running = occupy(&daemon, 8);
    daemon.signal(libc::SIGTERM);
    assert!(Reply::read(running).body.ends_with("data: [DONE]\n\n"));
    assert_eq!(idle.read(&mut [0]).unwrap_or(0), 0);
    assert!(daemon.exits_cleanly());
    assert_eq!(home.run("log", "").json::<1>(0)[0]["record"]["finish"], "length");
}
