//! Splits text and identifiers into words, and words into the terms that BM25 matches.

use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

/// Longer runs are keys and encoded data, which match nothing.
const MAX_WORD_BYTES: usize = 64;

/// English words with no topic. `on` is absent on purpose, like `off`, `up` and `down`: they tell opposites apart.
const FUNCTION_WORDS: &str = "a an the and or but if of to in at by for with from as is are was were be been \
    am do does did have has had i me my we us our you your it its this that these those he she they them their \
    his her can could would should will shall may might please what which who how there some any s t m d ll re ve";

/// Whether `word` is in a list separated by spaces, in any case.
pub fn is_listed(word: &str, list: &str) -> bool {
    list.split(' ').any(|listed| listed.eq_ignore_ascii_case(word))
}

pub fn is_function_word(word: &str) -> bool {
    is_listed(word, FUNCTION_WORDS)
}

/// The words of `text`, split at punctuation, at camelCase humps, and between letters and digits.
///
/// A run of a script without spaces is one word.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && !is_combining_mark(c)).flat_map(|mut run| {
        std::iter::from_fn(move || {
            let (word, rest) = run.split_at(first_boundary(run));
            run = rest;
            (!word.is_empty()).then_some(word)
        })
    })
}

fn first_boundary(run: &str) -> usize {
    let mut chars = run.char_indices();
    let Some((_, mut before)) = chars.next() else { return 0 };
    for (offset, c) in chars {
        // The last capital of `HTTPServer` starts a word, but not that of `URLs`.
        let starts_word = || {
            let rest = &run[offset + c.len_utf8()..];
            rest.chars().take(2).filter(|next| next.is_lowercase()).count() == 2
        };
        let is_hump = c.is_uppercase() && (before.is_lowercase() || before.is_uppercase() && starts_word());
        if is_hump || c.is_numeric() != before.is_numeric() || is_unspaced(c) != is_unspaced(before) {
            return offset;
        }
        before = c;
    }
    run.len()
}

/// `getBatteryLevel` as `get battery level`.
pub fn spoken(identifier: &str) -> String {
    words(identifier).collect::<Vec<_>>().join(" ").to_lowercase()
}

/// Thai, Lao, Myanmar, Khmer, kana and Han, and Hangul, whose particles join their words.
pub fn is_unspaced(c: char) -> bool {
    matches!(c, '\u{e00}'..='\u{eff}' | '\u{1000}'..='\u{109f}' | '\u{1780}'..='\u{17ff}' | '\u{3040}'..='\u{30ff}'
        | '\u{3400}'..='\u{9fff}' | '\u{ac00}'..='\u{d7af}' | '\u{f900}'..='\u{faff}' | '\u{ff66}'..='\u{ff9f}'
        | '\u{20000}'..='\u{3ffff}')
}

/// The terms of one word: its stem without case or accents, or for an unspaced script, its characters
/// and each pair of them.
pub fn terms(word: &str) -> Vec<String> {
    if word.starts_with(is_unspaced) {
        let chars: Vec<char> = word.nfkc().collect();
        return chars.chunks(1).chain(chars.windows(2)).map(String::from_iter).collect();
    }
    if word.len() > MAX_WORD_BYTES {
        return Vec::new();
    }
    let is_accent = |c: &char| ('\u{300}'..='\u{36f}').contains(c);
    let folded = word.nfkd().filter(|c| !is_accent(c)).collect::<String>().to_lowercase();
    vec![Stemmer::create(Algorithm::English).stem(&folded).into_owned()]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all_terms(text: &str) -> Vec<String> {
        words(text).flat_map(terms).collect()
    }

    #[test]
    fn identifiers_split_like_speech() {
        assert_eq!(spoken("getHTTPServer_v2.listURLs"), "get http server v 2 list urls");
    }

    #[test]
    fn inflection_case_accents_and_width_are_ignored() {
        assert_eq!(all_terms("Locking CAFÉ cafe\u{301} ｄｏｏｒｓ"), ["lock", "cafe", "cafe", "door"]);
    }

    #[test]
    fn unspaced_text_gives_characters_and_pairs() {
        assert_eq!(all_terms("查天气api"), ["查", "天", "气", "查天", "天气", "api"]);
    }
}
