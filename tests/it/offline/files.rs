//! Files as people write them, stored files that are damaged, and schemas that cannot be kept to.

use std::fs;

use serde_json::json;

use crate::serve_client::{CHAT, Daemon, path, said, with};
use crate::support::run;

const CONFIG: &str = "shortlist/config.toml";
const CORRECTIONS: &str = "shortlist/examples.json";

#[test]
fn a_config_may_quote_a_number_give_one_value_for_a_list_and_start_a_path_at_home() {
    let home = super::home();
    home.write(CONFIG, "version = '1'\ntools = '~/tools.json'\ntop_k = '5'\n[scopes]\ndeny = 'lock_door'\n");
    let [found] = run(home.command("search --json lock").env("HOME", path(&home, "")), "").json(0);
    let names: Vec<_> = found["tools"].as_array().unwrap().iter().map(|tool| &tool["name"]).collect();
    assert!(names.len() == 2 && !names.contains(&&json!("lock_door")), "{found}");
}

#[test]
fn a_config_that_cannot_be_read_says_what_to_change() {
    let home = super::home();
    for (text, cause) in [
        ("version = '2'\nnew_key = 1", "has version 2"),
        ("deny = 'lock_door'", "`deny` belongs under the heading [scopes]"),
        ("[serve]\nqueue = 2\nthreads = 2", "`threads` belongs at the top"),
        ("threads = '2'\nbudget = 'many'", "line 2"),
    ] {
        home.write(CONFIG, text);
        home.run("examples list", "").assert_refused(2, cause);
    }
}

#[test]
fn a_list_of_values_may_have_comments_and_unquoted_numbers() {
    let home = super::home();
    let lists = r#"[{"parameters": "city", "values": [102, "ZNZ",], "aliases": {"ZNZ": "Zanzibar"}}]"#;
    home.write("values.json", format!("// Mine\n{{\"version\": \"1\", \"lists\": {lists}}}"));
    let ran = home.run("ask --json --tools tools.json --values values.json", "weather in Zanzibar");
    assert_eq!(ran.json::<1>(0)[0]["calls"][0]["arguments"], json!({"city": "ZNZ"}));
}

#[test]
fn an_overlay_may_quote_a_number_or_leave_text_unquoted() {
    let home = super::home();
    let overlay = "tools:
  get_weather: {parameters: {city: {value: 102}}}
  set_timer: {parameters: {minutes: {minimum: '1', maximum: '4', required: yes}}}
  lock_door: {confirm: true}
messages: {yes: oui}";
    home.write("overlay.yaml", overlay);
    let ran =
        home.run("ask --json --tools tools.json --overlay overlay.yaml", "weather\ntimer for 5 minutes");
    let [weather, timer] = ran.json(0);
    assert_eq!(weather["calls"][0]["arguments"], json!({"city": "102"}));
    assert!(
        timer["text"].as_str().unwrap().contains("(1 to 4)") && !ran.stderr.contains("overlay"),
        "{ran:?}"
    );
}

#[test]
fn damaged_corrections_are_set_aside_and_the_readable_ones_kept() {
    let home = super::home();
    for text in ["first", "second", "third"] {
        assert_eq!(home.run(&format!("examples add lock_door {text}"), "").code, 0);
    }
    let whole = fs::read(path(&home, CORRECTIONS)).unwrap();
    let at = |word: &str| String::from_utf8_lossy(&whole).find(word).unwrap();
    let mut garbled = whole.clone();
    garbled[at("second")..][..12].fill(0xff);
    for (damaged, kept) in [(&[][..], ""), (&whole[..at("third")], "first second"), (&garbled, "first third")]
    {
        home.write(CORRECTIONS, damaged);
        let started = home.run("ask --tools tools.json lock", "");
        assert!(started.code == 0 && started.stderr.contains("it is set aside"), "{started:?}");
        let listed = home.run("examples list", "");
        let texts: Vec<_> = listed.stdout.split_whitespace().filter(|word| *word != "lock_door").collect();
        assert_eq!((&*texts.join(" "), &*listed.stderr), (kept, ""));
        let mut files = fs::read_dir(path(&home, "shortlist")).unwrap().map(|file| file.unwrap().path());
        assert!(
            files.any(
                |file| file.to_string_lossy().contains(".damaged-") && fs::read(file).unwrap() == damaged
            )
        );
    }
}

#[test]
fn a_schema_that_cannot_be_kept_to_gets_400_with_its_cause() {
    let home = super::home();
    let daemon = Daemon::start(&home, "");
    let endless = json!({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]});
    for (schema, cause) in [
        (json!({"properties": {"code": {"pattern": "^(ab$"}}}), "`pattern` of `/properties/code`"),
        (json!({"patternProperties": {"(": {}}}), "`patternProperties` of the schema"),
        (json!({"maximum": "lots"}), "`maximum` of the schema"),
        (endless.clone(), "no value of it ends"),
    ] {
        let format = json!({"type": "json_schema", "json_schema": {"name": "c", "schema": schema}});
        daemon
            .post(CHAT, with(said("a code"), json!({"response_format": format})))
            .assert_refused(400, cause);
    }
    let tools = json!({"tools": [{"name": "nest", "parameters": endless}]});
    daemon.post(CHAT, with(said("nest"), tools)).assert_refused(400, "tool `nest`");
}
