//! Catalog files, as `shortlist search` reads them.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

fn search(tools: &[&Path], query: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shortlist"));
    command.args(["search", "--json", "-k", "2", query]);
    for path in tools {
        command.arg("--tools").arg(path);
    }
    command.output().unwrap()
}

/// The name and server of each tool found.
fn found(output: &Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let reply: Value = serde_json::from_slice(&output.stdout).unwrap();
    reply["tools"].as_array().unwrap().iter().map(|tool| json!([tool["name"], tool["server"]])).collect()
}

#[test]
fn files_as_windows_saves_them_keep_a_shared_name_apart() {
    let folder = tempfile::tempdir().unwrap();
    let (mail, music) = (folder.path().join("mail.yaml"), folder.path().join("music.json"));
    let yaml = "\u{feff}- name: search\r\n  description: Search the inbox for e-mails.\r\n";
    fs::write(&mail, yaml.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    let function = json!({"name": "search", "description": "Search for songs and albums."});
    fs::write(&music, format!("\u{feff}{}\r\n", json!([{"type": "function", "function": function}])))
        .unwrap();

    let output = search(&[&mail, &music], "find me some jazz");
    assert_eq!(found(&output), json!([["search", "music"], ["search", "mail"]]));
}

#[test]
fn an_awkward_tool_is_reported_and_the_rest_are_served() {
    let folder = tempfile::tempdir().unwrap();
    let tools = json!([
        {"name": "read_battery"},
        {"name": "upload", "inputSchema": {"properties": {"file": {"$ref": "file.json"}}}},
        {"name": "broken", "inputSchema": 7},
    ]);
    fs::write(folder.path().join("tools.json"), tools.to_string()).unwrap();

    let output = search(&[folder.path()], "battery");
    assert_eq!(found(&output), json!([["read_battery", null], ["upload", null]]));
    let warnings = String::from_utf8_lossy(&output.stderr);
    assert!(warnings.contains("tool `broken`") && warnings.contains("tool `upload`: `$ref`"), "{warnings}");
}

#[test]
fn a_broken_file_fails_with_its_name_and_line() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tools.json");
    fs::write(&path, "[\n  {\"name\": \"a\"}\n  {\"name\": \"b\"}\n]\n").unwrap();

    let output = search(&[&path], "anything");
    let error = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1));
    assert!(error.contains("tools.json") && error.contains("line 3"), "{error}");
}
