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

/// A tool of Home Assistant 2026.12 whose `parameters` are all text.
fn assist_tool(name: &str, parameters: &str) -> Tool {
    let properties: Value = parameters.split(' ').map(|key| (key, json!({"type": "string"}))).collect();
    Tool::from_value(&json!({"name": name, "inputSchema": {"properties": properties}})).unwrap()
}

/// What becomes of `arguments` for `tool`, in a home with `more`.
fn resolve(tool: &Tool, more: &str, request: &str, mut arguments: Value) -> Result<Value, String> {
    let messages = [prompt(more), Message::new(Role::User, request)];
    let values = ValueLists::default().current(&messages);
    Grounding::new(&values, &|_| false, &messages).bind(tool).unwrap().resolve(&mut arguments)?;
    Ok(arguments)
}

#[test]
fn a_vacuum_cleans_the_area_that_is_said_wherever_it_is_kept() {
    let tool = assist_tool("vacuum__HassVacuumCleanArea", "area name");
    let clean = |request, arguments| {
        resolve(&tool, "- names: Dusty\n  domain: vacuum\n  areas: Hall", request, arguments)
    };
    assert_eq!(
        clean("have dusty clean the kitchen", json!({"area": "kitchen", "name": "dusty"})),
        Ok(json!({"area": "Kitchen", "name": "Dusty"}))
    );
    assert_eq!(clean("send dusty out to clean", json!({"name": "dusty"})), Ok(json!({"name": "Dusty"})));
    assert_eq!(clean("clean the garage", json!({"area": "Garage"})), Ok(json!({"area": "Garage"})));
    assert!(clean("clean the garage", json!({"area": "Kitchen"})).is_err());
    assert!(clean("clean the kitchen", json!({"area": "Kitchen", "name": "Kitchen Fan"})).is_err());
    let question = clean("clean the bedroom", json!({"area": "bedroom"})).unwrap_err();
    assert_eq!(question, "Do you mean Bedroom 1 or Bedroom 2?");
}

#[test]
fn media_plays_only_on_a_player_that_was_asked_for() {
    for name in ["media_player__search_media", "media_player__play_media"] {
        let tool = assist_tool(name, "search_query player_name player_area player_floor");
        let play = |request, player| resolve(&tool, "", request, json!({"player_name": player}));
        assert_eq!(
            play("play jazz on the hall speaker", "hall speaker"),
            Ok(json!({"player_name": "Hall Speaker", "player_area": "Hall"}))
        );
        assert!(play("play jazz on the attic speaker", "Hall Speaker").is_err());
        assert!(play("play jazz", "Hall Speaker").is_err());
        assert_eq!(resolve(&tool, "", "play jazz", json!({})), Ok(json!({})));
    }
}

#[test]
fn a_broadcast_is_not_narrowed_to_the_speaker_s_own_area() {
    let tool = assist_tool("assist_satellite__broadcast", "message area floor");
    let here = "You are in area Office and all generic commands should target this area.";
    let broadcast = |request, area| resolve(&tool, here, request, json!({"area": area}));
    assert_eq!(broadcast("announce lunch in bedroom two", "bedroom two"), Ok(json!({"area": "Bedroom 2"})));
    assert!(broadcast("announce lunch", "Office").is_err());
}

#[test]
fn reading_the_state_takes_listed_names_and_never_needs_a_question() {
    let tool = assist_tool("homeassistant__GetLiveContext", "name area");
    assert_eq!(
        resolve(&tool, "", "is the fan in bedroom two on?", json!({"name": "fan"})),
        Ok(json!({"name": "Bedroom 2 Fan", "area": "Bedroom 2"}))
    );
    let (request, inferred) = ("is it warm in the hall?", json!({"name": "Hall Thermostat"}));
    assert_eq!(resolve(&tool, "", request, inferred.clone()), Ok(inferred));
    let messages = [prompt(""), Message::new(Role::User, request)];
    let values = ValueLists::default().current(&messages);
    let schema = Grounding::new(&values, &|_| false, &messages).bind(&tool).unwrap().schema;
    assert_eq!(schema["properties"]["name"], json!({"type": "string"}));
}

#[test]
fn a_name_with_a_comma_is_kept_whole() {
    let tool = assist_tool("intent__HassTurnOff", "name area");
    let off = |more, request, name| resolve(&tool, more, request, json!({"name": name})).unwrap();
    let said = "- names: Sconce, north, Wall lamp\n  domain: light";
    assert_eq!(off(said, "turn off sconce north", "sconce north"), json!({"name": "Sconce, north"}));
    let pair = "- names: Sconce, north\n  domain: light\n- names: Sconce, south\n  domain: light";
    assert_eq!(off(pair, "turn off the south sconce", "south sconce"), json!({"name": "Sconce, south"}));
    let areas = "- names: Heater\n  areas: Loft, east, Studio\n- names: Pump\n  areas: Loft, west";
    assert_eq!(off(areas, "turn off the heater", "heater")["area"], "Loft, east");
    let here = "- names: Heater\n  areas: Loft, east\nYou are in area Loft, east and all generic commands";
    assert_eq!(off(here, "turn off the heater", "heater")["area"], "Loft, east");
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
