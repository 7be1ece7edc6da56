//! Tells a required value that the model made up from one that the user gave.
//!
//! Absence from the conversation is not enough: "Apple" rightly gives "AAPL". But the model is sure of
//! such a value, and less so of a name that it invents. It invents numbers with full conviction, so
//! those are told by whether any quantity was spoken at all.

use serde_json::Value;

use crate::catalog::Tool;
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

/// The question to ask in place of this call, if it rests on an invented value.
pub fn question(
    tool: &Tool,
    arguments: &Value,
    messages: &[Message],
    probability: impl Fn(&str) -> Option<f32>,
) -> Option<String> {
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
    let given = arguments.as_object()?.keys().map(String::as_str);
    let missing: Vec<String> =
        given.filter(is_invented).map(|key| describe(key, &tool.schema["properties"][key])).collect();
    (!missing.is_empty()).then(|| format!("What should I use for {}?", missing.join(" and ")))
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
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_absent_and_doubtful_value_is_asked_for() {
        let properties = json!({"room_name": {"type": "string"}, "mode": {"enum": ["wet", "dry"]}, "laps": {"type": "integer"}});
        let schema = json!({"type": "object", "properties": properties, "required": ["room_name", "mode"]});
        let tool = Tool::from_value(&json!({"name": "mop", "inputSchema": schema})).unwrap();
        let arguments = json!({"room_name": "Hall", "mode": "wet", "laps": 3});
        let ask = |request: &str, probability: f32| {
            question(&tool, &arguments, &[Message::new(Role::User, request)], |_| Some(probability))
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
            question(&tool, &json!({"celsius": celsius}), &messages, |_| Some(probability))
        };
        assert_eq!(ask("heat to 50", 5, 0.1).unwrap(), "What should I use for celsius (5 to 35)?");
        assert!(ask("heat to -4.", 5, 0.1).is_some() && ask("heat to 2", 20, 0.1).is_some());
        assert_eq!([ask("heat room 101 to 20.", 20, 0.1), ask("heat to 68 F", 20, 0.9)], [None, None]);
    }

    #[test]
    fn a_number_needs_a_spoken_quantity() {
        let schema = json!({"properties": {"laps": {"type": "integer"}}, "required": ["laps"]});
        let tool = Tool::from_value(&json!({"name": "run", "inputSchema": schema})).unwrap();
        let asks = |request: &str| {
            question(&tool, &json!({"laps": 12}), &[Message::new(Role::User, request)], |_| Some(0.95))
                .is_some()
        };
        assert_eq!(["go for a run", "run a dozen laps", "lauf zwölf Runden"].map(asks), [true, false, false]);
    }
}
