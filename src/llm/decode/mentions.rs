//! The words of a request that look like values, from which the rest of a call is guessed.

use serde_json::Value;
use text2num::{Language, replace_numbers_in_text};

/// A run of this many digits is more often the name of something than a quantity.
const MIN_CODE_DIGITS: usize = 5;

/// The numbers, in figures or in words, apart from those inside codes.
pub fn numbers(request: &str) -> Vec<Value> {
    let text = replace_numbers_in_text(request, &Language::english(), 0.0);
    let words = text.split_whitespace().map(bare).filter(|word| !is_code(word));
    words
        .flat_map(|word| word.split(|c: char| !(c.is_ascii_digit() || c == '.' || c == '-')))
        .filter_map(|word| word.trim_end_matches(['.', '-']).parse().ok().map(Value::Number))
        .collect()
}

/// Quotations and codes in the order in which they were said, and `with_names` also names and long numbers.
pub fn texts(request: &str, with_names: bool) -> Vec<Value> {
    let mut found = Vec::new();
    for (at, stretch) in request.split(['"', '“', '”']).enumerate() {
        if at % 2 == 1 {
            found.push(stretch.to_owned());
            continue;
        }
        let (mut starts_a_sentence, mut follows_a_name) = (at == 0, false);
        for written in stretch.split_whitespace() {
            let word = bare(written);
            let is_name = with_names && !starts_a_sentence && is_capitalised(word);
            let is_long = word.len() >= MIN_CODE_DIGITS && word.bytes().all(|byte| byte.is_ascii_digit());
            match found.last_mut() {
                Some(name) if is_name && follows_a_name => name.extend([" ", word]),
                _ if is_name || is_code(word) || with_names && is_long => found.push(word.into()),
                _ => {}
            }
            starts_a_sentence = written.ends_with(['.', '?', '!']);
            follows_a_name = is_name && written == word;
        }
    }
    found.into_iter().map(Value::from).collect()
}

/// Whether the request has the words of `option`. A longer last word may have an ending, as a plural does.
pub fn names(request: &str, option: &Value) -> bool {
    let words = |text: &str| -> Vec<String> {
        text.split(|c: char| !c.is_alphanumeric()).filter(|w| !w.is_empty()).map(str::to_lowercase).collect()
    };
    let option = words(&option.as_str().map_or_else(|| option.to_string(), str::to_owned));
    let Some((last, before)) = option.split_last() else { return false };
    let ends = |word: &String| word == last || last.len() > 3 && word.starts_with(last);
    words(request)
        .windows(option.len())
        .any(|window| window.starts_with(before) && ends(&window[before.len()]))
}

/// A word without the punctuation around it.
fn bare(word: &str) -> &str {
    word.trim_start_matches('(').trim_end_matches(['.', ',', '?', '!', ';', ':', ')'])
}

/// Such as `AB-12`, `/var/log`, `1.2.3` or an address. A number with its unit, such as `2.5kg`, is none.
fn is_code(word: &str) -> bool {
    let is_quantity = word.trim_start_matches(|c: char| !c.is_alphanumeric()).starts_with(char::is_numeric);
    word.contains(['@', '/', '_'])
        || word.matches('.').count() > usize::from(is_quantity)
        || !is_quantity && word.contains(char::is_numeric)
}

fn is_capitalised(word: &str) -> bool {
    let mut letters = word.chars();
    letters.next().is_some_and(char::is_uppercase) && letters.next().is_some_and(char::is_lowercase)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn codes_names_and_quotations_are_told_from_quantities() {
        let request =
            r#"Ship twelve of AB-7 to Ana Ruiz, Oslo, as "rush job". Bill 402211 at -2.5kg via a@b.org."#;
        assert_eq!(Value::from(numbers(request)), json!([12, 402_211, -2.5]));
        assert_eq!(Value::from(texts(request, false)), json!(["AB-7", "rush job", "a@b.org"]));
        let all = json!(["AB-7", "Ana Ruiz", "Oslo", "rush job", "402211", "a@b.org"]);
        assert_eq!(Value::from(texts(request, true)), all);
    }

    #[test]
    fn an_option_is_named_by_its_words_or_their_plural() {
        let named =
            ["dump_truck", "on", "truck_dump"].map(|option| names("Only dump trucks", &option.into()));
        assert_eq!(named, [true, false, false]);
    }
}
