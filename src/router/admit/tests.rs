//! What the checks make of calls, whoever proposed them.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::catalog::Tool;
use crate::chat::Message;
use crate::llm::ValueOdds;
use crate::router::ProposedCall;

/// The arguments that leave for the tool `act`, or else what is said in their place.
fn outcome(properties: &Value, turns: &[Message], calls: &[Value], odds: &ValueProbabilities) -> Value {
    let keys = properties.as_object().unwrap().iter().filter(|(_, property)| property["title"] != "optional");
    let schema = json!({"properties": properties, "required": keys.map(|(key, _)| key).collect::<Vec<_>>()});
    let tool = Tool::from_value(&json!({"name": "act", "inputSchema": schema})).unwrap();
    let call = |arguments: &Value| ProposedCall {
        name: "act".into(),
        arguments: arguments.clone(),
        odds: odds.clone(),
        ..ProposedCall::default()
    };
    let rules = Rules {
        catalog: &Catalog::new(vec![Arc::new(tool)]).unwrap(),
        always: &[],
        conversation: &turns.iter().cloned().collect(),
        options: &Options::default(),
        offer: Some(&Offer::GIVEN),
        denied: Denied::Nothing,
        values: &Values::default(),
        is_verb: &|_| false,
        wording: &Wording::default(),
    };
    let admitted =
        admit(&Proposal { calls: calls.iter().map(call).collect(), ..Proposal::default() }, &rules).unwrap();
    match admitted.calls.is_empty() {
        true => admitted.sentences.join(" ").into(),
        false => admitted.calls.into_iter().map(|call| call.arguments).collect(),
    }
}

/// The same for one parameter of one call, from a model that gives no probabilities.
fn value(key: &str, property: &Value, request: &str, written: Value) -> Value {
    let turns =
        [Message::new(Role::System, "Today is Tuesday, 2026-03-31."), Message::new(Role::User, request)];
    let made =
        outcome(&json!({key: property}), &turns, &[json!({key: written})], &ValueProbabilities::Unknown);
    if made.is_string() { made } else { made[0][key].clone() }
}

#[test]
fn code_converts_what_was_said_into_the_parameters_unit() {
    let number = json!({"type": "number"});
    for (key, request, written, right) in [
        ("depth_m", "lower it 5 centimetres", json!(5), json!(0.05)),
        ("depth_m", "lower it 2 feet", json!(-0.6), json!(-0.6096)),
        ("depth_m", "lower it 5 m, no, 5 cm", json!(5), json!(0.05)),
        ("seconds", "run it for 2 hours", json!(120), json!(7200)),
        ("seconds", "run it for an hour and a half", json!(60), json!(5400)),
        ("minutes", "run it for an hour", json!(null), json!(60)),
        ("celsius", "heat it to 212 degrees Fahrenheit", json!(212), json!(100)),
        ("celsius", "heat it to 21 degrees", json!(21), json!(21)),
        ("count", "bring zwölf Stück", json!(12), json!(12)),
    ] {
        assert_eq!(value(key, &number, request, written), right, "{request}");
    }
}

#[test]
fn a_number_that_was_not_said_is_asked_for_or_left_out_and_none_is_clipped() {
    let minutes = json!({"type": "integer", "minimum": 5, "maximum": 45});
    let ask = |request, written: i32| value("minutes", &minutes, request, written.into());
    assert_eq!(
        [ask("run it", 20), ask("run it 20 metres", 20)],
        ["What should I use for minutes (5 to 45)?"; 2]
    );
    for (request, written) in
        [("run it 90 minutes", 45), ("run it for 90", 9), ("run it 2 hours", 20), ("do 90", 90)]
    {
        assert_eq!(
            ask(request, written),
            "That is out of range. What should I use for minutes (5 to 45)?",
            "{request}"
        );
    }
    let optional = json!({"type": "integer", "title": "optional"});
    assert_eq!(value("minutes", &optional, "close it, the spill was 5 minutes ago", json!(5)), Value::Null);
}

#[test]
fn each_quantity_serves_one_step_and_a_duration_is_split_over_its_fields() {
    let (unknown, user) = (&ValueProbabilities::Unknown, |text| [Message::new(Role::User, text)]);
    let (depth, five) = (json!({"depth_m": {"type": "number"}}), json!({"depth_m": 5}));
    assert_eq!(
        outcome(&depth, &user("5 cm, then 5 m"), &[five.clone(), five.clone()], unknown),
        json!([{"depth_m": 0.05}, five])
    );
    let depths = |said, written: [f64; 2]| {
        outcome(&depth, &user(said), &written.map(|number| json!({"depth_m": number})), unknown)
    };
    assert_eq!(depths("5 cm, then 5 m", [500.0, 5.0]), json!([{"depth_m": 0.05}, five]));
    assert_eq!(depths("7 m, but first 5 cm", [5.0, 7.0]), json!([{"depth_m": 0.05}, {"depth_m": 7.0}]));
    let question = "What should I use for depth m? I have done none of the steps.";
    assert_eq!(
        outcome(&depth, &user("5 m, then more"), &[five, json!({"depth_m": null})], unknown),
        question
    );
    let field = json!({"type": "integer", "title": "optional"});
    let timer = json!({"hours": field, "minutes": field});
    assert_eq!(
        outcome(&timer, &user("an hour and a half"), &[json!({"hours": 1})], unknown),
        json!([{"hours": 1, "minutes": 30}])
    );
    assert_eq!(
        outcome(&json!({"delay_min": field}), &user("do it in 2 hours"), &[json!({})], unknown),
        json!([{"delay_min": 120}])
    );
}

#[test]
fn millions_and_percentages_that_the_model_has_converted_are_kept() {
    let share = json!({"type": "number", "description": "As a decimal, so 20% is 0.2"});
    assert_eq!(value("mix", &share, "blend in 15%", json!(0.15)), 0.15);
    assert_eq!(value("cycles", &json!({"type": "integer"}), "run 3 million", json!(3_000_000)), 3_000_000);
}

#[test]
fn a_relative_day_follows_from_the_system_prompts_date() {
    for (request, right) in [
        ("book it tomorrow", "2026-04-01"),
        ("book it on Friday", "2026-04-03"),
        ("book it the day after tomorrow", "2026-04-02"),
        ("book it in two weeks", "2026-04-14"),
        ("book it on 31 March, not tomorrow", "2026-03-31"),
    ] {
        assert_eq!(
            value("day", &json!({"type": "string"}), request, json!("2026-03-31T09:00")),
            format!("{right}T09:00")
        );
    }
    for (format, written, right) in [
        ("DD/MM/YYYY", "31/03/2026", "01/04/2026"),
        ("%m.%d.%Y %H:%M", "03.31.2026 09:00", "04.01.2026 09:00"),
        ("yyyymmdd", "20260331", "20260401"),
    ] {
        let day = json!({"type": "string", "description": format!("Written as {format}.")});
        assert_eq!(value("day", &day, "book it tomorrow", json!(written)), right);
    }
}

#[test]
fn text_is_restored_to_the_users_characters_but_not_to_their_style() {
    for (request, written, right) in [
        ("weather in Plzeň?", "Plzen", "Plzeň"),
        ("ring Chloë now", "Chlo", "Chloë"),
        ("send see you soon 🎉", "see you soon", "see you soon 🎉"),
        ("run: print(\"it's ok\")", "print('it\\'s ok')", "print(\"it's ok\")"),
        (
            "say \"Mind the gap, s'il vous plaît !\"",
            "Mind the gap s'il vous plait",
            "Mind the gap, s'il vous plaît !",
        ),
        ("write to ines@example.org.", "esin@example.org", "ines@example.org"),
        ("work out (2+3)*5", "(2+3)*5}", "(2+3)*5"),
        ("dim the living room", "living_room", "living_room"),
        ("weather in paris", "Paris", "Paris"),
    ] {
        assert_eq!(value("text", &json!({"type": "string"}), request, written.into()), right);
    }
    let id = json!({"type": "integer"});
    assert_eq!(
        value("id", &id, "drop 1234567890123456789", json!(1234567890123456780_u64)),
        1234567890123456789_u64
    );
    assert_eq!(
        value("id", &id, "drop 31415926535897932384626", json!(3.14e22)),
        "That is out of range. What should I use for id?"
    );
}

#[test]
fn a_listed_value_never_stands_in_for_one_that_is_not() {
    let bay = json!({"enum": ["north_bay", "south_bay", "quay"]});
    let question = "There is no such choice. What should I use for bay (north_bay, south_bay, quay)?";
    assert_eq!(
        [json!("quay"), json!("roof")].map(|written| value("bay", &bay, "sweep the roof", written)),
        [question; 2]
    );
    assert_eq!(value("bay", &bay, "sweep up north", json!("north_bay")), "north_bay");
    let tuned = |chosen, forbidden| {
        let odds =
            ValueProbabilities::Tuned(HashMap::from([("bay".into(), ValueOdds { chosen, forbidden })]));
        outcome(
            &json!({"bay": bay}),
            &[Message::new(Role::User, "sweep the wharf")],
            &[json!({"bay": "quay"})],
            &odds,
        )
    };
    assert_eq!([tuned(0.95, 0.01), tuned(0.3, 0.6)], [json!([{"bay": "quay"}]), json!(question)]);
}

#[test]
fn a_default_that_was_written_out_is_in_doubt_only_if_a_number_was_said() {
    let speed = json!({"speed": {"type": "integer", "minimum": 1, "maximum": 60, "default": 30}});
    let odds = ValueProbabilities::Tuned(HashMap::from([(
        "speed".into(),
        ValueOdds { chosen: 0.3, forbidden: 0.6 },
    )]));
    let sweep =
        |request| outcome(&speed, &[Message::new(Role::User, request)], &[json!({"speed": 30})], &odds);
    assert!(sweep("sweep").is_array(), "{}", sweep("sweep"));
    assert!(sweep("sweep at 300").as_str().is_some_and(|question| question.contains("out of range")));
}

#[test]
fn a_null_is_asked_for_unless_it_is_a_value_or_has_a_default() {
    let ask = |property| value("room", &property, "mop", Value::Null);
    let properties = [
        json!({"type": "string"}),
        json!({"type": "string", "default": "hall"}),
        json!({"type": ["string", "null"]}),
    ];
    assert_eq!(properties.map(ask), [json!("What should I use for room?"), json!("hall"), Value::Null]);
}

#[test]
fn a_stock_models_value_is_asked_for_if_it_is_both_absent_and_doubtful() {
    let ask = |request, probability| {
        let odds = ValueProbabilities::Stock(HashMap::from([("room".into(), probability)]));
        outcome(
            &json!({"room": {"type": "string"}}),
            &[Message::new(Role::User, request)],
            &[json!({"room": "Hall"})],
            &odds,
        )
        .is_string()
    };
    assert_eq!(
        [ask("mop", 0.1), ask("mop the hall", 0.1), ask("soak the corridor", 0.9)],
        [true, false, false]
    );
}

#[test]
fn text_that_a_tuned_model_made_up_is_asked_for_or_left_out() {
    let mop = |title: &str, request, chosen| {
        let odds =
            ValueProbabilities::Tuned(HashMap::from([("room".into(), ValueOdds { chosen, forbidden: 0.0 })]));
        let properties = json!({"room": {"type": "string", "title": title}});
        outcome(&properties, &[Message::new(Role::User, request)], &[json!({"room": "Hall"})], &odds)
    };
    assert_eq!(mop("required", "mop", 0.1), "What should I use for room?");
    assert_eq!(mop("optional", "mop", 0.1), json!([{}]));
    for kept in [mop("optional", "mop the hall", 0.1), mop("required", "soak the corridor", 0.6)] {
        assert_eq!(kept, json!([{"room": "Hall"}]));
    }
    let odds =
        ValueProbabilities::Tuned(HashMap::from([("at".into(), ValueOdds { chosen: 0.1, forbidden: 0.0 })]));
    let (turns, call) = ([Message::new(Role::User, "mop at ten to nine")], [json!({"at": "08:50"})]);
    assert_eq!(outcome(&json!({"at": {"type": "string"}}), &turns, &call, &odds), json!(call));
}

#[test]
fn a_required_member_of_an_object_that_is_null_empty_or_made_up_is_asked_for() {
    let text = json!({"type": "string"});
    let to =
        json!({"to": {"type": "object", "properties": {"street": text, "city": text}, "required": ["city"]}});
    let (turns, odds) = (
        [Message::new(Role::User, "send it to Elm Road")],
        ValueProbabilities::Tuned(HashMap::from([("to".into(), ValueOdds { chosen: 0.1, forbidden: 0.0 })])),
    );
    for city in [json!(null), json!(""), json!("Springfield")] {
        let call = json!({"to": {"street": "Elm Road", "city": city}});
        assert_eq!(outcome(&to, &turns, &[call], &odds), "What should I use for city?");
    }
}
