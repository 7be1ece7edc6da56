use std::fmt::Write;

use serde_json::{Value, json};

use super::*;

const ROOMS: &str = "Kitchen,Living Room,Bedroom 1,Bedroom 2,Office,Hall,Porch,Pantry,Nursery,Cellar";
const DEVICES: [(&str, &str); 8] = [
    ("Light", "light"),
    ("Fan", "fan"),
    ("Blind", "cover"),
    ("Blind Battery", "sensor"),
    ("Speaker", "media_player"),
    ("Thermostat", "climate"),
    ("Thermostat Humidity", "sensor"),
    ("Socket", "switch"),
];

/// 80 entities and `more`, as Home Assistant writes them.
fn prompt(more: &str) -> Message {
    let mut text =
        "Static Context: An overview of the areas and the devices in this smart home:\n".to_owned();
    for room in ROOMS.split(',') {
        for (device, domain) in DEVICES {
            writeln!(text, "- names: {room} {device}\n  domain: {domain}\n  areas: {room}").unwrap();
        }
    }
    Message::new(Role::System, format!("{text}{more}\nCurrent time is 10:00:00."))
}

fn intent(name: &str, domains: Option<Value>) -> Tool {
    let (text, items) = (json!({"type": "string"}), domains.unwrap_or(json!({"type": "string"})));
    let properties =
        json!({"name": text, "area": text, "floor": text, "domain": {"type": "array", "items": items}});
    Tool::from_value(&json!({"name": name, "inputSchema": {"properties": properties}})).unwrap()
}

/// The schema that `HassTurnOff` is decoded under, and what becomes of `arguments`.
fn decode(messages: &[Message], mut arguments: Value) -> (Value, Result<Value, String>) {
    let (values, tool) = (ValueLists::default().current(messages), intent("HassTurnOff", None));
    let binding = Grounding::new(&values, &|_| false, messages).bind(&tool).unwrap();
    let resolved = binding.resolve(&mut arguments).map(|()| arguments);
    (binding.schema, resolved)
}

fn turn_off(request: &str, name: &str) -> Result<Value, String> {
    decode(&[prompt(""), Message::new(Role::User, request)], json!({"name": name})).1
}

#[test]
fn each_of_80_entities_is_the_only_one_that_its_name_allows() {
    let lists = ValueLists::default();
    let tool = intent("HassTurnOff", None);
    for (room, (device, domain)) in ROOMS.split(',').flat_map(|room| DEVICES.map(|device| (room, device))) {
        let name = format!("{room} {device}");
        let messages =
            [prompt(""), Message::new(Role::User, format!("turn off the {}", name.to_lowercase()))];
        let values = lists.current(&messages);
        let binding = Grounding::new(&values, &|_| false, &messages).bind(&tool).unwrap();
        let allowed = binding.schema["properties"]["name"]["enum"].as_array().unwrap();
        assert!(allowed.iter().all(|one| one.as_str().unwrap().eq_ignore_ascii_case(&name)), "{allowed:?}");
        let mut arguments = json!({"name": name.to_lowercase()});
        binding.resolve(&mut arguments).unwrap();
        assert_eq!(arguments, json!({"name": name, "area": room, "domain": [domain]}));
    }
}

#[test]
fn a_device_that_was_not_asked_for_is_never_called() {
    for request in ["turn off the attic light", "turn off the sauna", "turn off the bedroom 7 light"] {
        for name in ["Kitchen Light", "Bedroom 1 Light", "attic light"] {
            assert!(turn_off(request, name).is_err(), "{request}: {name}");
        }
    }
    let question = turn_off("turn off the bedroom fan", "Bedroom 1 Fan").unwrap_err();
    assert_eq!(question, "Do you mean Bedroom 1 Fan or Bedroom 2 Fan?");
}

#[test]
fn the_model_can_always_write_an_unknown_name_and_cannot_widen_it_to_a_room() {
    for request in ["turn off the hall light and the sauna", "turn off the sauna in the cellar"] {
        let (schema, _) = decode(&[prompt(""), Message::new(Role::User, request)], json!({}));
        let names = schema["properties"]["name"]["enum"].as_array().unwrap();
        assert!(names.contains(&json!("Sauna")), "{schema}");
        assert_eq!(schema["required"], json!(["name"]));
    }
}

#[test]
fn aliases_spelled_numbers_and_earlier_turns_give_the_value() {
    let more = "- names: 'TV: Den, Telly, a third name so long that the dump\n    folds it'\n  domain: switch\n  areas: Den, Snug";
    let messages = [prompt(more), Message::new(Role::User, "telly off")];
    assert_eq!(
        decode(&messages, json!({"name": "Telly"})).1,
        Ok(json!({"name": "TV: Den", "area": "Den", "domain": ["switch"]}))
    );
    assert_eq!(turn_off("turn off the fan in bedroom two", "fan").unwrap()["name"], "Bedroom 2 Fan");
    let said = |text| Message::new(Role::User, text);
    let messages = [prompt(""), said("is the porch light on?"), said("turn it off")];
    assert!(decode(&messages, json!({"name": "Porch Light"})).1.is_ok());
    assert!(decode(&messages, json!({"name": "Hall Light"})).1.is_err());
}

#[test]
fn a_room_s_devices_of_one_kind_can_be_called_together() {
    let messages = [
        prompt("- names: Reading Lamp\n  domain: light\n  areas: Office"),
        Message::new(Role::User, "turn off the lights in the office"),
    ];
    let (schema, resolved) = decode(&messages, json!({"area": "office", "domain": ["light"]}));
    assert_eq!(schema["required"], json!(["domain"]));
    assert_eq!(schema["properties"]["domain"]["items"]["enum"], json!(["light"]));
    assert_eq!(resolved, Ok(json!({"area": "Office", "domain": ["light"]})));
}

#[test]
fn tools_that_can_take_the_named_entity_are_favoured() {
    let only = |domain| Some(json!({"type": "string", "enum": [domain]}));
    let tools = [
        intent("HassFanSetSpeed", only("fan")),
        intent("HassMediaPause", only("media_player")),
        intent("Other", None),
    ];
    let catalog = Catalog::new(tools.map(Arc::new).into()).unwrap();
    let mut scores = [0.0; 3];
    ValueLists::default().current(&[prompt("")]).boost("stop the hall speaker", &catalog, &mut scores);
    assert_eq!(scores, [REFUSES_VALUE, TAKES_VALUE, 0.0]);
}

#[test]
fn a_file_is_followed_and_a_broken_edit_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("values.yaml");
    let write = |text: &str| crate::base::paths::write_atomically(&path, text.as_bytes()).unwrap();
    write("lists:\n- parameters: [go.name]\n  values: [007, no]\n");
    let lists = ValueLists::load(std::slice::from_ref(&path)).unwrap();
    let listed = || -> Vec<String> {
        lists.current(&[]).lists().flat_map(|list| &list.items).map(|item| item.value().into()).collect()
    };
    assert_eq!(listed(), ["007", "no"]);
    write(r#"{"lists": [{"parameters": ["name"], "values": ["dock"]}]}"#);
    assert_eq!(listed(), ["dock"]);
    for broken in [
        "",
        "lists: [",
        "version: 2\nlists: []",
        "lists: [{parameters: [a], values: [b], aliases: {c: [d]}}]",
    ] {
        write(broken);
        assert_eq!(listed(), ["dock"]);
        assert!(ValueLists::load(std::slice::from_ref(&path)).is_err(), "{broken}");
    }
}
