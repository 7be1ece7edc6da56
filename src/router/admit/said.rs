//! Reads the numbers that someone said, with their units. `text2num` turns number words into digits.

use text2num::{Language, replace_numbers_in_text};

use crate::base::text::head;
use crate::policy::{MAX_UNIT_WORDS, Unit, spelled_out};
use crate::retrieval::{is_listed, words};

/// Only this much of a turn is read for number words and units.
const MAX_BYTES: usize = 8000;
/// English's words for amounts that are no numerals.
const AMOUNTS: [(&str, f64); 8] = [
    ("half", 0.5),
    ("quarter", 0.25),
    ("quarters", 0.25),
    ("couple", 2.0),
    ("dozen", 12.0),
    ("once", 1.0),
    ("twice", 2.0),
    ("thrice", 3.0),
];
/// Words that stand for 1 before a unit, as in "an hour".
const ARTICLES: &str = "a an full last past next";
const PREPOSITIONS: &str = "for in after by to at of with";

/// One number, or one quantity such as "an hour and a half".
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Said {
    pub value: f64,
    pub unit: Option<Unit>,
    /// The numbers that it was made of, any of which a model may have copied.
    pub parts: Vec<f64>,
    /// Its unit was one letter, which may have meant something else.
    pub is_abbreviated: bool,
    /// The preposition before it.
    pub after: Option<String>,
    /// It tells how long ago something was.
    pub is_past: bool,
}

#[derive(Debug, PartialEq)]
enum Token {
    Number(f64),
    Word(String),
}

/// The numbers of an English text, in order, and those in digits of any other.
pub fn quantities(text: &str) -> Vec<Said> {
    // To `text2num`, "second" is always the ordinal.
    let text = head(text, MAX_BYTES).to_lowercase().replace("the second", "the 2").replace("second", "sec");
    let tokens = tokens(&replace_numbers_in_text(&text, &Language::english(), 0.0));
    let (mut reader, mut found) = (Reader { tokens: &tokens, at: 0 }, Vec::new());
    while reader.at < tokens.len() {
        let start = reader.at;
        match reader.quantity() {
            Some(said) => found.push(said),
            None => reader.at = start + 1,
        }
    }
    found
}

/// The numbers of a text that are written in digits, without their signs.
pub fn digits(text: &str) -> Vec<f64> {
    let numbers = tokens(text).into_iter().filter_map(|token| match token {
        Token::Number(number) => Some(number.abs()),
        Token::Word(_) => None,
    });
    // "1,250" may be one number or two, and "1,5" a decimal.
    let runs = text.split(|c: char| !c.is_ascii_digit() && c != ',').filter(|run| run.contains(','));
    let others = runs.flat_map(|run| run.split(',').map(String::from).chain([run.replace(',', ".")]));
    numbers.chain(others.filter_map(|number| number.parse().ok())).collect()
}

/// The numbers that a text would hold in the other languages that `text2num` reads.
pub fn in_other_languages(text: &str) -> Vec<f64> {
    let languages = [
        Language::german(),
        Language::french(),
        Language::spanish(),
        Language::italian(),
        Language::dutch(),
        Language::portugese(),
    ];
    languages
        .iter()
        .flat_map(|one| digits(&replace_numbers_in_text(head(text, MAX_BYTES), one, 0.0)))
        .collect()
}

fn tokens(text: &str) -> Vec<Token> {
    let text = spelled_out(text);
    let (mut tokens, mut rest) = (Vec::new(), text.as_str());
    while let Some(first) = rest.chars().next() {
        let before = &text[..text.len() - rest.len()];
        let is_in_a_word = before.ends_with(char::is_alphanumeric);
        let length = number_length(rest, is_in_a_word);
        if let Ok(number) = rest[..length].replace(',', "").parse::<f64>() {
            let sign = before.strip_suffix(['-', '−']).filter(|more| !more.ends_with(char::is_alphanumeric));
            let is_negative = sign.is_some() || before.ends_with("minus ") || before.ends_with("negative ");
            tokens.push(Token::Number(if is_negative { -number } else { number }));
            rest = &rest[length..];
        } else {
            let end = rest.find(|c: char| !c.is_alphabetic()).unwrap_or(rest.len()).max(first.len_utf8());
            // A mark is a word too, so that no quantity runs across it.
            if !first.is_whitespace() && first != '-' {
                tokens.push(Token::Word(rest[..end].into()));
            }
            rest = &rest[end..];
        }
    }
    tokens
}

/// The bytes of the number that `text` starts with, such as 1,250.5 or .5.
fn number_length(text: &str, is_in_a_word: bool) -> usize {
    let run = |from: usize| text[from..].bytes().take_while(u8::is_ascii_digit).count();
    let mut end = run(0);
    while end > 0 && text[end..].starts_with(',') && run(end + 1) == 3 {
        end += 4;
    }
    let has_decimals = (end > 0 || !is_in_a_word) && text[end..].starts_with('.') && run(end + 1) > 0;
    if has_decimals { end + 1 + run(end + 1) } else { end }
}

struct Reader<'a> {
    tokens: &'a [Token],
    at: usize,
}

impl<'a> Reader<'a> {
    fn word(&self, at: usize) -> Option<&'a str> {
        match self.tokens.get(at)? {
            Token::Word(word) => Some(word),
            Token::Number(_) => None,
        }
    }

    /// Passes over the next word if `list` has it.
    fn skip(&mut self, list: &str) -> bool {
        let is_there = self.word(self.at).is_some_and(|word| is_listed(word, list));
        self.at += usize::from(is_there);
        is_there
    }

    /// Reads something, or else stays in place.
    fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let start = self.at;
        read(self).or_else(|| {
            self.at = start;
            None
        })
    }

    fn numeral(&mut self) -> Option<f64> {
        let &Token::Number(number) = self.tokens.get(self.at)? else { return None };
        self.at += 1;
        Some(number)
    }

    fn amount_word(&mut self) -> Option<f64> {
        let &(_, value) = AMOUNTS.iter().find(|(word, _)| Some(*word) == self.word(self.at))?;
        self.at += 1;
        Some(value)
    }

    /// "and a half", "and three quarters".
    fn added_fraction(&mut self) -> Option<f64> {
        self.attempt(|reader| {
            reader.skip("and").then_some(())?;
            let count = if reader.skip("a") { 1.0 } else { reader.numeral()? };
            let fraction = count * reader.amount_word()?;
            (fraction < 1.0).then_some(fraction)
        })
    }

    /// "3", "1/2", "three quarters", "half a dozen", "two and a half".
    fn amount(&mut self, parts: &mut Vec<f64>) -> Option<f64> {
        let mut value = self.numeral().or_else(|| self.amount_word())?;
        parts.push(value);
        // In "50 million", only the word has become digits.
        value *=
            self.attempt(|reader| reader.numeral().filter(|scale| [1e6, 1e9].contains(scale))).unwrap_or(1.0);
        let divisor = self.attempt(|reader| reader.skip("per").then(|| reader.numeral())?);
        if let Some(divisor) = divisor.filter(|&divisor| divisor != 0.0) {
            parts.push(divisor);
            value /= divisor;
        }
        let factor = self.attempt(|reader| {
            let is_multiplied = !reader.skip("a") || value < 1.0;
            let is_unit_of_count = reader.word(reader.at).is_some_and(|word| !word.ends_with("ce"));
            reader.amount_word().filter(|_| is_multiplied && is_unit_of_count)
        });
        Some(value * factor.unwrap_or(1.0) + self.added_fraction().unwrap_or(0.0))
    }

    /// The unit with the longest name here, and whether that is one letter.
    fn unit(&mut self) -> Option<(Unit, bool)> {
        let next: Vec<_> = (self.at..self.at + MAX_UNIT_WORDS).map_while(|at| self.word(at)).collect();
        let named = |length: usize| Some((Unit::of_words(&next[..length])?, length));
        let (unit, length) = (1..=next.len()).rev().find_map(named)?;
        self.at += length;
        Some((unit, length == 1 && next[0].len() == 1))
    }

    fn quantity(&mut self) -> Option<Said> {
        let leads = (self.at.saturating_sub(2)..self.at).rev().filter_map(|at| self.word(at));
        let after = leads
            .filter(|word| !is_listed(word, "a the about"))
            .take(1)
            .find(|word| is_listed(word, PREPOSITIONS));
        let mut said = Said { after: after.map(String::from), ..Said::default() };
        let amount = self.amount(&mut said.parts);
        let unit = self.attempt(|reader| {
            // A unit follows a whole number at once, but a fraction or an article may come before it.
            if amount.is_none_or(|amount| amount.abs() < 1.0 || said.parts == [2.0]) {
                reader.skip("of");
            }
            let has_article = amount.is_none_or(|amount| amount.abs() < 1.0) && reader.skip(ARTICLES);
            reader.unit().filter(|&(_, is_letter)| if has_article { !is_letter } else { amount.is_some() })
        });
        said.value = amount.or(unit.map(|_| 1.0))?;
        if let Some((unit, is_abbreviated)) = unit {
            said.parts.push(said.value);
            said.value += self.added_fraction().unwrap_or(0.0);
            while let Some((value, smaller)) = self.smaller_part(unit) {
                said.parts.push(value);
                said.value += smaller.convert_difference(value, unit);
            }
            (said.unit, said.is_abbreviated, said.is_past) = (Some(unit), is_abbreviated, self.skip("ago"));
        }
        said.parts.push(said.value);
        Some(said)
    }

    /// The "30 minutes" of "an hour and 30 minutes".
    fn smaller_part(&mut self, larger: Unit) -> Option<(f64, Unit)> {
        self.attempt(|reader| {
            reader.skip("and");
            let (value, (unit, _)) = (reader.numeral()?, reader.unit()?);
            let is_part = unit.dimension == larger.dimension && unit.name != larger.name;
            (is_part && unit.convert_difference(value, larger) < 1.0).then_some((value, unit))
        })
    }
}

/// Whether a text has any word in a script whose number words cannot be read here.
pub fn is_in_another_script(text: &str) -> bool {
    words(text).any(|word| word.chars().all(|c| c.is_alphabetic() && c > '\u{24f}'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn read(text: &str) -> Vec<(f64, &'static str)> {
        quantities(text).iter().map(|said| (said.value, said.unit.map_or("", |unit| unit.name))).collect()
    }

    #[test]
    fn quantities_are_read_as_people_say_them() {
        for (text, value, unit) in [
            ("wait an hour and a half.", 1.5, "hour"),
            ("two and a half metres", 2.5, "meter"),
            ("three quarters of an hour", 0.75, "hour"),
            ("half a litre", 0.5, "liter"),
            ("a couple of minutes", 2.0, "minute"),
            ("a thirty second burst", 30.0, "second"),
            ("1 hour and 15 minutes", 1.25, "hour"),
            ("1,250.5mm", 1250.5, "millimeter"),
            ("to -4°F", -4.0, "degree fahrenheit"),
            ("five kilometres an hour", 5.0, "kilometer per hour"),
            ("1/2 inch", 0.5, "inch"),
            ("half a dozen eggs", 6.0, ""),
            ("bay twenty-one", 21.0, ""),
        ] {
            assert_eq!(read(text), [(value, unit)], "{text}");
        }
        assert_eq!(read("bay 3, a metre on"), [(3.0, ""), (1.0, "meter")]);
        assert_eq!(read("it's a plan, I'm sure"), []);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_quantity_is_found_after_any_text(noise in "\\PC{0,30}", value in 1u32..100_000) {
            prop_assert_eq!(read(&format!("{noise} ; go {value} cm")).pop(), Some((value.into(), "centimeter")));
        }
    }
}
