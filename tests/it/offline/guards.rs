//! Whom `serve` lets in, and what it refuses.

use serde_json::{Value, json};

use crate::serve_client::{CHAT, Daemon, Reply, said, with};

#[test]
fn unsafe_or_mistaken_settings_are_refused_before_anything_listens() {
    let home = super::home();
    home.write("empty", "\n");
    home.write("typo.toml", "[serve]\nlisen = 1");
    home.write("phrase.toml", "[[serve.phrases]]\nsay = 'wait'\ncall = 'set_timer'");
    for (flags, code, cause) in [
        ("--listen 0.0.0.0:0", 2, "--api-key-file"),
        ("--listen 8080", 2, "not an address and port"),
        ("--compare-rate 2", 2, "from 0 to 1"),
        ("--timeout NaN", 2, "--timeout"),
        ("--config typo.toml", 2, "lisen"),
        ("--listen 127.0.0.1:0 --api-key-file empty", 1, "must hold one key"),
        ("--listen 127.0.0.1:0 --tools tools.json --config phrase.toml", 1, "minutes"),
    ] {
        home.run(&format!("serve {flags}"), "").assert_refused(code, cause);
    }
}

#[test]
fn the_key_host_and_origin_are_checked() {
    const KEY: &str = "Authorization: Bearer sesame";
    let home = super::home();
    home.write("key", "\u{feff}sesame\r\n");
    let daemon =
        Daemon::start(&home, "--api-key-file key --allow-host Robot.test --allow-origin http://ui.test");
    for path in ["/v1/models", "/api/tags", "/metrics", "/v1/stats", "/missing"] {
        daemon.get(path, &[]).assert_refused(401, "API key");
        daemon.get(path, &["Authorization: Bearer sesam"]).assert_refused(401, "API key");
    }
    daemon.post(CHAT, said("Hello")).assert_refused(401, "invalid_api_key");
    assert_eq!(["/", "/health"].map(|path| daemon.get(path, &[]).status), [200; 2]);

    let status = |header: &str| daemon.get("/v1/models", &[KEY, header]).status;
    for host in ["localhost:1", "[::1]:8080", "robot.test", "ROBOT.test.:80"] {
        assert_eq!(status(&format!("Host: {host}")), 200, "{host}");
    }
    for host in ["other.test", "localhost.other.test", "127.0.0.1.other.test", "other.test@localhost", ""] {
        assert_eq!(status(&format!("Host: {host}")), 403, "{host}");
    }
    assert_eq!(status(&format!("Origin: http://{}", daemon.address)), 200);
    for origin in ["null", "http://other.test", "http://127.0.0.1:1", "http://ui.test.other.test"] {
        assert_eq!(status(&format!("Origin: {origin}")), 403, "{origin}");
    }
    let preflight = Reply::read(daemon.send(&format!("OPTIONS {CHAT}"), &["Origin: http://ui.test"], ""));
    assert!(preflight.status == 204 && preflight.head.contains("allow-origin: http://ui.test"));
    assert!(preflight.head.to_lowercase().contains("allow-methods: get, post, delete"));
}

#[test]
fn bad_and_oversized_requests_are_told_why() {
    let daemon = Daemon::start(&super::home(), "");
    let slow = daemon.send(&format!("POST {CHAT}"), &["Content-Length: 100"], "{");
    let many: Value = (0..2049).map(|n| json!({"name": format!("tool{n}")})).collect();
    for (fields, cause) in [
        (json!({"messages": []}), "`messages` is empty"),
        (json!({"max_tokens": 0}), "`max_tokens`"),
        (json!({"temperature": "hot"}), "`temperature`"),
        (json!({"n": 2}), "`n` must be 1"),
        (json!({"tools": {}}), "`tools` must be an array"),
        (json!({"tools": [{"type": "function"}]}), "tools[0]"),
        (json!({"tools": many}), "over the limit of 2048"),
        (json!({"tool_choice": "required"}), "there are no tools"),
        (json!({"response_format": {"type": "yaml"}}), "`response_format`"),
        (json!({"shortlist": {"strategy": "best"}}), "best"),
        (json!({"user": vec![0; 200_001]}), "200000 values"),
    ] {
        daemon.post(CHAT, with(said("Hello"), fields)).assert_refused(400, cause);
    }
    daemon.post(CHAT, "[".repeat(100_000)).assert_refused(400, "100 levels");
    daemon.post(CHAT, " ".repeat(5 << 20)).assert_refused(413, "4194304 bytes");
    daemon.post("/v1/search", json!({"query": "hi"})).assert_refused(400, "no tools");
    daemon.post("/api/chat", "{").assert_refused(400, r#"{"error":"the body is not"#);
    daemon.get(CHAT, &[]).assert_refused(405, r#"{"error":{"message":"#);
    daemon.get("/api/missing", &[]).assert_refused(404, r#"{"error":"there is no"#);
    assert_eq!(daemon.post(CHAT, with(said("Hello"), json!({"max_tokens": 1, "tools": []}))).status, 200);
    Reply::read(slow).assert_refused(408, "15 s");
}
