//! Finds the values of a call that the user did not give, and words the question about them.

use serde_json::{Value, json};

use crate::catalog::{self, Tool};
use crate::chat::{Message, Role};
use crate::retrieval::{is_function_word, words};

/// The probability below which a value that nobody said counts as a guess: for free text, and for a
/// choice among few.
const MIN_TEXT_PROBABILITY: f32 = 0.85;
const MIN_CHOICE_PROBABILITY: f32 = 0.4;
/// English's closed class of words for quantities.
const QUANTITIES: &str = "zero one two three four five six seven eight nine ten eleven twelve thirteen \
    fourteen fifteen sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty \
    ninety hundred thousand million billion first second third fourth fifth sixth seventh eighth ninth \
    tenth half quarter dozen couple once twice none nothing";

/// A value counts as bent by the grammar if the model gave more than this to what the schema forbids.
const MAX_FORBIDDEN_PROBABILITY: f32 = 0.5;
const BOUNDS: [&str; 4] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];

/// The question to ask in place of a call whose values for `keys` are in doubt, if there are any.
pub fn question(tool: &Tool, keys: &[&str]) -> Option<String> {
    let described: Vec<_> = keys.iter().map(|key| describe(key, &tool.schema["properties"][key])).collect();
    (!keys.is_empty()).then(|| format!("What should I use for {}?", described.join(" and ")))
}

/// Puts a parameter's default in place of a `null` that means "not given".
pub fn fill_defaults(tool: &Tool, arguments: &mut Value) {
    let keys: Vec<String> = missing(tool, arguments).into_iter().map(String::from).collect();
    for key in keys {
        arguments[&key] = tool.schema["properties"][&key]["default"].clone();
    }
}

/// The required parameters that are `null`, where the schema does not take that as a value.
pub fn missing<'a>(tool: &Tool, arguments: &'a Value) -> Vec<&'a str> {
    let is_required =
        |key: &str| tool.schema["required"].as_array().is_some_and(|all| all.contains(&key.into()));
    // For a parameter without a type, `null` still means that the value is missing.
    let takes = |key: &str, value: Value| catalog::validate(&tool.schema["properties"][key], &value).is_ok();
    let takes_null =
        |key: &str| takes(key, Value::Null) && !(takes(key, json!([])) && takes(key, json!(true)));
    keys(arguments).filter(|key| arguments[key].is_null() && is_required(key) && !takes_null(key)).collect()
}

/// The values that the model wrote only because an enum or a range forbids what it wanted.
///
/// It may have wanted only another spelling of what the user said. A number with bounds gets no such benefit
/// of the doubt, since 50 that was cut to 5 may have been said of something else.
pub fn bent<'a>(
    tool: &Tool,
    arguments: &'a Value,
    messages: &[Message],
    forbidden: impl Fn(&str) -> Option<f32>,
) -> Vec<&'a str> {
    let turns = || messages.iter().filter(|message| message.role != Role::System);
    let lower_words = |text: &str| words(text).map(str::to_lowercase).collect::<Vec<_>>();
    let is_spoken = |value: &Value| {
        let value = lower_words(&value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        turns().any(|turn| lower_words(&turn.content).windows(value.len().max(1)).any(|said| said == value))
    };
    let is_in_doubt = |key: &&str| match (&tool.schema["properties"][key], &arguments[key]) {
        (_, Value::Null) => false,
        (list, Value::Array(items)) => list["items"].get("enum").is_some() && !items.iter().all(is_spoken),
        (choice, value) if choice.get("enum").is_some() => !is_spoken(value),
        (other, _) => BOUNDS.iter().any(|bound| other.get(bound).is_some()),
    };
    let is_forced = |key: &&str| forbidden(key).is_some_and(|chance| chance > MAX_FORBIDDEN_PROBABILITY);
    keys(arguments).filter(is_forced).filter(is_in_doubt).collect()
}

fn keys(arguments: &Value) -> impl Iterator<Item = &str> {
    arguments.as_object().into_iter().flatten().map(|(key, _)| key.as_str())
}

/// The values that a stock model seems to have made up.
///
/// Absence from the conversation is not enough: "Apple" rightly gives "AAPL". But the model is sure of
/// such a value, and less so of a name that it invents. It invents numbers with full conviction, so
/// those are told by whether any quantity was spoken at all.
pub fn guessed<'a>(
    tool: &Tool,
    arguments: &'a Value,
    messages: &[Message],
    probability: impl Fn(&str) -> Option<f32>,
) -> Vec<&'a str> {
    let required = tool.schema["required"].as_array().map_or(&[][..], Vec::as_slice);
    let is_invented = |key: &&str| {
        let (value, property) = (&arguments[key], &tool.schema["properties"][key]);
        let below = |least: f32| probability(key).is_some_and(|chance| chance < least);
        let is_choice =
            property.get("enum").is_some() || [&property["minimum"], &property["maximum"]].contains(&value);
        let is_guess = match value {
            _ if is_choice => below(MIN_CHOICE_PROBABILITY),
            Value::Number(_) => {
                speaks_of_quantity(messages).map_or_else(|| below(MIN_CHOICE_PROBABILITY), |spoken| !spoken)
            }
            _ => value == "" || below(MIN_TEXT_PROBABILITY),
        };
        let is_needed = required.contains(&Value::from(*key)) && property.get("default").is_none();
        // The grammar cuts or pads the digits of a number that is out of range, against the model's will.
        let is_bent = is_out_of_range(property, arguments, messages) && below(MIN_TEXT_PROBABILITY);
        (is_needed && is_guess || is_bent) && !was_said(value, messages)
    };
    keys(arguments).filter(is_invented).collect()
}

pub fn is_quantity(word: &str) -> bool {
    word.contains(char::is_numeric)
        || QUANTITIES.split(' ').any(|quantity| quantity.eq_ignore_ascii_case(word))
}

/// The numbers that are written in digits.
fn numbers(text: &str) -> impl Iterator<Item = f64> {
    let runs = text.match_indices(|c: char| c.is_ascii_digit()).map(|(at, _)| at);
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    runs.filter(move |&at| !text[..at].ends_with(in_number)).filter_map(move |at| {
        let number: f64 = text[at..].split(|c| !in_number(c)).next()?.trim_end_matches('.').parse().ok()?;
        Some(if text[..at].ends_with(" -") { -number } else { number })
    })
}

/// Whether the user's last words have a number that `property` does not allow, and that no argument took.
fn is_out_of_range(property: &Value, arguments: &Value, messages: &[Message]) -> bool {
    let bound = |keys: [&str; 2]| keys.into_iter().find_map(|key| property[key].as_f64());
    let least = bound(["minimum", "exclusiveMinimum"]).unwrap_or(f64::MIN);
    let most = bound(["maximum", "exclusiveMaximum"]).unwrap_or(f64::MAX);
    let request = messages.iter().rfind(|message| message.role == Role::User);
    let taken: Vec<_> = numbers(&arguments.to_string()).map(f64::abs).collect();
    let mut spoken = request.into_iter().flat_map(|request| numbers(&request.content));
    spoken.any(|number| (number < least || number > most) && !taken.contains(&number.abs()))
}

/// Whether the conversation has digits or a word for a quantity. `None` if it does not look English.
fn speaks_of_quantity(messages: &[Message]) -> Option<bool> {
    let turns = messages.iter().filter(|message| message.role != Role::System);
    let spoken: Vec<&str> = turns.flat_map(|message| words(&message.content)).collect();
    let is_english = spoken.iter().all(|word| word.is_ascii())
        && 4 * spoken.iter().filter(|word| is_function_word(word)).count() >= spoken.len();
    if spoken.iter().any(|word| is_quantity(word)) { Some(true) } else { is_english.then_some(false) }
}

/// Whether a number, or any word of a string, occurs in the conversation. Other values are taken on trust.
fn was_said(value: &Value, messages: &[Message]) -> bool {
    let said = |message: &Message| {
        let calls = message.calls.iter().map(|call| call.arguments.to_string());
        calls.chain([message.content.clone()]).collect::<Vec<_>>().join(" ").to_lowercase()
    };
    let conversation: Vec<String> = messages.iter().map(said).collect();
    let text = match value {
        Value::String(text) => text.to_lowercase(),
        Value::Number(number) => {
            let is_it = |said: f64| Some(said) == number.as_f64();
            return conversation.iter().any(|turn| numbers(turn).any(is_it));
        }
        _ => return true,
    };
    let mut words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.any(|word| conversation.iter().any(|turn| turn.contains(word)))
}

fn describe(key: &str, property: &Value) -> String {
    let name = key.replace('_', " ");
    match property["enum"].as_array().filter(|options| options.len() <= 6) {
        Some(options) => {
            let option = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            format!("{name} ({})", options.iter().map(option).collect::<Vec<_>>().join(", "))
        }
        None => match (&property["minimum"], &property["maximum"]) {
            (Value::Number(least), Value::Number(most)) => format!("{name} ({least} to {most})"),
            (Value::Number(least), _) => format!("{name} (at least {least})"),
            (_, Value::Number(most)) => format!("{name} (at most {most})"),
            _ => name,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_absent_and_doubtful_value_is_asked_for() {
        let properties = json!({"room_name": {"type": "string"}, "mode": {"enum": ["wet", "dry"]}, "laps": {"type": "integer"}});
        let schema = json!({"type": "object", "properties": properties, "required": ["room_name", "mode"]});
        let tool = Tool::from_value(&json!({"name": "mop", "inputSchema": schema})).unwrap();
        let arguments = json!({"room_name": "Hall", "mode": "wet", "laps": 3});
        let ask = |request: &str, probability: f32| {
            question(
                &tool,
                &guessed(&tool, &arguments, &[Message::new(Role::User, request)], |_| Some(probability)),
            )
        };
        assert_eq!(ask("mop", 0.1).unwrap(), "What should I use for room name and mode (wet, dry)?");
        assert_eq!(ask("wet mop the hall", 0.1), None);
        assert_eq!(ask("soak the corridor", 0.9), None);
    }

    #[test]
    fn a_number_that_the_grammar_bent_into_range_is_asked_for() {
        let schema = json!({"properties": {"celsius": {"type": "integer", "minimum": 5, "maximum": 35}}});
        let tool = Tool::from_value(&json!({"name": "heat", "inputSchema": schema})).unwrap();
        let ask = |request: &str, celsius: i32, probability: f32| {
            let messages = [Message::new(Role::User, request)];
            question(&tool, &guessed(&tool, &json!({"celsius": celsius}), &messages, |_| Some(probability)))
        };
        assert_eq!(ask("heat to 50", 5, 0.1).unwrap(), "What should I use for celsius (5 to 35)?");
        assert!(ask("heat to -4.", 5, 0.1).is_some() && ask("heat to 2", 20, 0.1).is_some());
        assert_eq!([ask("heat room 101 to 20.", 20, 0.1), ask("heat to 68 F", 20, 0.9)], [None, None]);
    }

    #[test]
    fn a_null_is_asked_for_unless_it_is_a_value_or_has_a_default() {
        let properties = json!({
            "room": {"type": "string"},
            "laps": {"type": "integer", "default": 1},
            "until": {"type": ["string", "null"]},
        });
        let schema = json!({"properties": properties, "required": ["room", "laps", "until"]});
        let tool = Tool::from_value(&json!({"name": "mop", "inputSchema": schema})).unwrap();
        let mut arguments = json!({"room": null, "laps": null, "until": null});
        fill_defaults(&tool, &mut arguments);
        assert_eq!((missing(&tool, &arguments), &arguments["laps"]), (vec!["room"], &json!(1)));
    }

    #[test]
    fn a_value_is_bent_if_the_model_wanted_something_other_than_its_spelling() {
        let choice = json!({"enum": ["living_room", "north_wing", "on"]});
        let celsius = json!({"type": "integer", "maximum": 35});
        let schema =
            json!({"properties": {"room": choice, "fan": choice, "zone": choice, "celsius": celsius}});
        let tool = Tool::from_value(&json!({"name": "heat", "inputSchema": schema})).unwrap();
        let arguments =
            json!({"room": "living_room", "fan": "on", "zone": "north_wing", "minutes": 5, "celsius": 5});
        let messages = [
            Message::new(Role::System, "There is a living room."),
            Message::new(Role::User, "Heat the front bathroom in the North Wing to 50 for 5 minutes"),
        ];
        assert_eq!(bent(&tool, &arguments, &messages, |_| Some(0.9)), ["room", "fan", "celsius"]);
        assert!(bent(&tool, &arguments, &messages, |_| Some(0.1)).is_empty());
    }

    #[test]
    fn a_number_needs_a_spoken_quantity() {
        let schema = json!({"properties": {"laps": {"type": "integer"}}, "required": ["laps"]});
        let tool = Tool::from_value(&json!({"name": "run", "inputSchema": schema})).unwrap();
        let asks = |request: &str| {
            !guessed(&tool, &json!({"laps": 12}), &[Message::new(Role::User, request)], |_| Some(0.95))
                .is_empty()
        };
        assert_eq!(["go for a run", "run a dozen laps", "lauf zwölf Runden"].map(asks), [true, false, false]);
    }
}
