//! `doctor` and the memory plan, on simulated boards.

use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::simulated::Tree;
use crate::support::Home;

const ROBOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/robot");

fn run(tree: &Tree, arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_shortlist"));
    command.args(arguments).env("SHORTLIST_SYSFS_ROOT", tree.folder()).env("XDG_CONFIG_HOME", tree.folder());
    command.output().unwrap()
}

fn doctor(tree: &Tree, arguments: &[&str]) -> Value {
    let output = run(tree, &[&["doctor", "--json"], arguments].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The cure of the problem whose message holds `words`.
fn cure<'a>(report: &'a Value, words: &str) -> Option<&'a str> {
    let problems = report["problems"].as_array().unwrap();
    problems.iter().find(|problem| problem["message"].as_str().unwrap().contains(words))?["cure"].as_str()
}

#[test]
fn each_board_is_named_with_its_release_mode_and_sensor() {
    for (board, name, jetpack, mode, cuda_arch) in [
        ("orin-nano", "Jetson Orin Nano", "6.2.1", "MAXN_SUPER", 87),
        ("agx-orin", "Jetson AGX Orin", "6.2", "MODE_30W", 87),
        ("xavier-nx", "Jetson Xavier NX", "5", "MODE_20W_6CORE", 72),
        ("thor", "Jetson AGX Thor", "7", "120W", 110),
    ] {
        let tree = Tree::of(board);
        let report = doctor(&tree, &[]);
        let found = ["/board/name", "/jetpack", "/power_mode/name", "/board/cuda_arch", "/simulated"];
        assert_eq!(
            json!(found.map(|key| report.pointer(key))),
            json!([name, jetpack, mode, cuda_arch, true])
        );
        assert!(report["sensor"]["source"].is_string(), "{report}");
        assert_eq!(report["plan"]["budget"]["bytes"], report["memory"]["available_bytes"]);
        assert_eq!(cure(&report, "36.4.7").is_some(), board == "orin-nano");

        let text = String::from_utf8(run(&tree, &["doctor"]).stdout).unwrap();
        for part in [name, mode, "simulated", "(counted)", "8192 tokens", "granite-4.0-350m"] {
            assert!(text.contains(part), "{part} is not in {text}");
        }
    }
}

#[test]
fn each_problem_comes_with_its_cure() {
    let tree = Tree::of("orin-nano");
    tree.write("/sys/class/thermal/cooling_device0/cur_state", "3");
    let report = doctor(&tree, &["--model", "absent.gguf"]);
    for (problem, remedy) in [
        ("36.4.7", "36.5.2"),
        ("without CUDA", "CUDA package"),
        ("heat", "fan"),
        ("7 over-current", "power supply"),
        ("absent.gguf", "models list"),
    ] {
        assert!(cure(&report, problem).is_some_and(|cure| cure.contains(remedy)), "{problem}: {report}");
    }
    assert_eq!(doctor(&Tree::of("agx-orin"), &["--device", "cpu"])["problems"], json!([]));
}

#[test]
fn a_manifests_damaged_adapter_is_a_problem_of_its_own() {
    let home = Home::new().with_format_1_adapter();
    home.write("granite-4.0-350m.router.gguf", "something else");
    let [report] = home.run("doctor --json --model old.toml", "").json(0);
    assert!(cure(&report, "router.gguf is damaged").is_some(), "{report}");
    assert!(report["plan"].is_null() && !report["problems"].to_string().contains("replace /"), "{report}");
}

#[test]
fn a_control_group_or_a_reserve_shrinks_the_plan_and_never_the_model() {
    let tree = Tree::of("orin-nano");
    let roomy = doctor(&tree, &[]);
    let reserved = doctor(&tree, &["--reserve", "5GB"]);
    assert_eq!(reserved["plan"]["budget"]["bytes"], 5_900_000 * 1024 - 5_000_000_000_u64);
    tree.write("/sys/fs/cgroup/memory.max", "1000000000");
    let capped = doctor(&tree, &[]);
    assert_eq!(capped["plan"]["budget"]["source"], "cgroup");
    for report in [reserved, capped] {
        assert_eq!((&report["plan"]["reduced"], &report["models"]), (&json!(true), &roomy["models"]));
        assert!(report["plan"]["total_bytes"].as_u64() <= report["plan"]["budget"]["bytes"].as_u64());
    }
}

#[test]
fn a_refusal_states_the_least_memory_that_is_accepted() {
    let tree = Tree::of("agx-orin");
    let output = run(&tree, &["ask", "--tools", ROBOT, "--memory", "400MB", "Stop."]);
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    assert!(stderr.contains("GPU stays idle") && stderr.contains("raise --memory"), "{stderr}");
    let least: u64 =
        stderr.split("needs at least ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    let fits = |megabytes| doctor(&tree, &["--memory", &format!("{megabytes}MB")])["plan"].is_object();
    assert_eq!([fits(least - 1), fits(least)], [false, true]);
}

#[test]
fn every_thread_follows_cpus_and_nice() {
    use std::io::{BufRead, BufReader, Write};
    use std::process::Stdio;
    let allowed = |status: &str| {
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim().to_owned()
    };
    let ours = allowed(&std::fs::read_to_string("/proc/self/status").unwrap());
    let core = ours.rsplit([',', '-']).next().unwrap();
    let mut search = Command::new(env!("CARGO_BIN_EXE_shortlist"))
        .args(["search", "--json", "--tools", ROBOT, "--cpus", core, "--nice", "19"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    writeln!(search.stdin.as_mut().unwrap(), "battery").unwrap();
    BufReader::new(search.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let threads: Vec<_> = std::fs::read_dir(format!("/proc/{}/task", search.id())).unwrap().collect();
    assert!(threads.len() > 1);
    for thread in threads {
        let read = |file| std::fs::read_to_string(thread.as_ref().unwrap().path().join(file)).unwrap();
        assert_eq!(allowed(&read("status")), core);
        assert_eq!(read("stat").rsplit(") ").next().unwrap().split(' ').nth(16), Some("19"));
    }
    assert!(search.wait().unwrap().success());
}

#[test]
fn the_manual_and_the_completions_know_the_commands() {
    for arguments in [&["man"][..], &["completions", "bash"], &["completions", "zsh"]] {
        let text = String::from_utf8(run(&Tree::empty(), arguments).stdout).unwrap();
        assert!(text.contains("doctor") && text.contains("reserve"), "{arguments:?}");
    }
}
