//! Energy as `ask` reports it, on simulated boards.

use std::process::Command;

use serde_json::{Value, json};

use crate::simulated::Tree;

/// The record's energy, and the warnings about it.
fn ask(tree: &Tree) -> (Value, Vec<String>) {
    let tools = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/robot/tools.json");
    let output = Command::new(env!("CARGO_BIN_EXE_shortlist"))
        .args(["ask", "--json", "--tools", tools, "How full is the battery?", "--sysfs-root"])
        .arg(tree.folder())
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}");
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
    let warnings = stderr.lines().filter(|line| line.contains("energy is not measured"));
    (answer["record"].get("energy").unwrap().clone(), warnings.map(str::to_owned).collect())
}

#[test]
fn a_board_at_steady_power_reports_that_power_and_nothing_above_idle() {
    let (energy, warnings) = ask(&Tree::of("agx-orin"));
    assert_eq!((&energy["mean_watts"], &energy["above_idle_joules"]), (&json!(9.0), &json!(0.0)), "{energy}");
    assert_eq!((&energy["source"], &energy["simulated"]), (&json!("ina3221"), &json!(true)));
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn a_garbled_sensor_gives_null_and_one_warning() {
    let tree = Tree::of("orin-nano");
    tree.write("/sys/class/hwmon/hwmon1/curr1_input", "garbage");
    let (energy, warnings) = ask(&tree);
    assert_eq!((energy, warnings.len()), (Value::Null, 1));
    assert!(warnings[0].contains("curr1_input"), "{warnings:?}");
}

#[test]
fn a_machine_without_a_sensor_gives_null_quietly() {
    assert_eq!(ask(&Tree::empty()), (Value::Null, vec![]));
}
