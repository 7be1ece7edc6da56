//! What each command's help lists.

#[test]
fn a_command_lists_the_flags_that_affect_it_and_accepts_the_rest() {
    let home = super::home();
    let flags = |command: &str| -> Vec<String> {
        let help = home.run(&format!("{command} --help"), "").stdout;
        let entries = help.lines().filter_map(|line| line.strip_prefix("      --"));
        entries.map(|entry| entry.split([' ', '[']).next().unwrap().to_owned()).collect()
    };
    // A new flag shows here until the table in `src/front/cli/help.rs` says which commands it affects.
    assert_eq!(flags("examples remove"), ["config"]);
    assert_eq!(flags("man"), ["out"]);
    let own = "out max-p95-ms max-joules min-right min-accuracy min-right-calls max-harmful-calls";
    assert_eq!(flags("bench report").join(" "), own);
    let (all, serve, search) = (flags(""), flags("serve"), flags("search"));
    assert!(all.len() > 30 && all.iter().all(|flag| serve.contains(flag)), "{all:?} {serve:?}");
    assert!(search.contains(&"top-k".into()) && !search.contains(&"kv-type".into()), "{search:?}");

    // A flag holds before the command and after it, whether or not it is listed.
    let [found] = home.run("--top-k 1 search --json --tools tools.json --kv-type q8 lock", "").json(0);
    assert_eq!(found["tools"].as_array().unwrap().len(), 1);
    home.run("examples list --threads 9999", "").assert_refused(2, "--threads must be at most");
}
