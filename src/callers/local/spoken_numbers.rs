//! Keeps the model from leaving out an optional number that the user stated.
//!
//! "For 10 minutes" names its unit. If exactly one of a tool's numbers speaks of that unit, the call must
//! have it. The model still writes the value.

use serde_json::Value;

use crate::retrieval::{is_function_word, terms, words};
use crate::router::quantities;

/// `schema` with those parameters required, or `None` if there are none.
pub fn requiring(schema: &Value, request: &str) -> Option<Value> {
    let is_number = |property: &Value| property["type"] == "integer" || property["type"] == "number";
    let numbers: Vec<_> = schema["properties"].as_object()?.iter().filter(|(_, p)| is_number(p)).collect();
    let mut required = schema["required"].as_array().cloned().unwrap_or_default();
    let is_quantity = |word: &str| !quantities(word).is_empty();
    let (before, spoken) = (required.len(), words(request).collect::<Vec<_>>());
    for pair in spoken.windows(2) {
        let &[quantity, unit] = pair else { continue };
        // An ordinal or "one" is seldom an amount: "the first results", "one more".
        let is_amount =
            quantity.starts_with(char::is_numeric) || is_quantity(quantity) && unit.ends_with('s');
        if !is_amount || is_quantity(unit) || is_function_word(unit) {
            continue;
        }
        let unit = terms(unit);
        let mut fitting = numbers.iter().filter(|(key, property)| {
            let description = property["description"].as_str().unwrap_or_default();
            words(key).chain(words(description)).any(|word| terms(word) == unit)
        });
        if let (Some((key, _)), None) = (fitting.next(), fitting.next())
            && !required.contains(&key.as_str().into())
        {
            required.push(key.as_str().into());
        }
    }
    (required.len() > before).then(|| {
        let mut schema = schema.clone();
        schema["required"] = required.into();
        schema
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_number_is_required_where_only_it_has_the_unit() {
        let number = |description: &str| json!({"type": "integer", "description": description});
        let properties =
            json!({"copies": number(""), "wait": number("In seconds"), "limit": number("Seconds")});
        let required =
            |request| requiring(&json!({"properties": properties}), request).map(|s| s["required"].clone());
        assert_eq!(required("print 1 copy"), Some(json!(["copies"])));
        assert_eq!(required("print three copies"), Some(json!(["copies"])));
        assert_eq!(
            ["print copies", "print the first copy", "print in 5 seconds"].map(required),
            [None, None, None]
        );
    }
}
