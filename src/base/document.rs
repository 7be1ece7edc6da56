//! Reads JSON, YAML and TOML as people write them, or paste them from a chat or a web page.
//!
//! No line moves, so a parser's line numbers are those of the file.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer};

use super::lenient::Lenient;
use super::text::read_text;

const FENCE: &str = "```";
const NO_BREAK_SPACE: char = '\u{a0}';

/// The file is from a later release, so it is neither read nor changed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NewerVersion(String);

/// The text of a file, without a Markdown fence around it or no-break spaces in its layout.
pub fn read(path: impl AsRef<Path>, max_bytes: u64) -> Result<String> {
    Ok(with_plain_layout(without_fence(read_text(path, max_bytes)?)))
}

fn without_fence(text: String) -> String {
    let Some((before, rest)) = text.split_once(FENCE).filter(|(before, _)| before.trim().is_empty()) else {
        return text;
    };
    match rest.trim_end().strip_suffix(FENCE).and_then(|inside| inside.split_once('\n')) {
        Some((_language, body)) => format!("{before}\n{body}"),
        None => text,
    }
}

/// A line's layout is its indentation, the space around the `:` or `=` after a key of one word, and the space
/// after the `:` and `,` of a list or map in brackets. Any other no-break space is part of a value.
fn with_plain_layout(text: String) -> String {
    if !text.contains(NO_BREAK_SPACE) {
        return text;
    }
    let mut plain = String::with_capacity(text.len());
    for line in text.split_inclusive('\n') {
        let content = line.trim_start_matches(|c: char| c.is_whitespace() || c == '-');
        let after_key = content.trim_start_matches(|c: char| c.is_alphanumeric() || "\"_-.$".contains(c));
        let value = after_key.trim_start().strip_prefix([':', '=']).map_or(content, str::trim_start);
        plain += &line[..line.len() - value.len()].replace(NO_BREAK_SPACE, " ");
        let (is_bracketed, mut is_quoted, mut is_escaped) = (value.starts_with(['[', '{']), false, false);
        for c in value.chars() {
            is_quoted ^= c == '"' && !is_escaped;
            is_escaped = c == '\\' && !is_escaped;
            let is_layout = is_bracketed && !is_quoted && plain.ends_with([':', ',', ' ']);
            plain.push(if c == NO_BREAK_SPACE && is_layout { ' ' } else { c });
        }
    }
    plain
}

/// Whether the text opens as JSON does, with or without comments.
pub fn starts_like_json(text: &str) -> bool {
    text.trim_start().starts_with(['[', '{', '/'])
}

/// JSON with spaces in place of its comments and trailing commas.
pub fn strict_json(text: &str) -> String {
    let mut stripped = text.to_owned();
    if json_strip_comments::strip(&mut stripped).is_err() {
        // The parser finds the stray slash too, and gives its line.
        return text.to_owned();
    }
    // The line breaks of a block comment were blanked with it.
    text.match_indices('\n').for_each(|(at, _)| stripped.replace_range(at..=at, "\n"));
    stripped
}

/// The parser's message, and the cause if that is a number as Python writes it.
pub fn json_fault(text: &str, error: &serde_json::Error) -> String {
    let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
    let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
    match ["NaN", "Infinity"].into_iter().find(|word| rest.starts_with(word)) {
        Some(word) => format!("{error}; JSON has no {word}"),
        None => error.to_string(),
    }
}

/// Deserializes a `T` leniently, for parsers that take only a type.
struct Read<T>(T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Read<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        T::deserialize(Lenient(input)).map(Self)
    }
}

pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T> {
    Ok(toml::from_str::<Read<T>>(text)?.0)
}

pub fn from_yaml_or_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    ensure!(!text.trim().is_empty(), "the file is empty");
    let json = strict_json(text);
    if let Ok(Read(value)) = serde_json::from_str(&json) {
        return Ok(value);
    }
    // Unlike JSON's parser, YAML's takes a number where text is wanted.
    let text = match serde_json::from_str::<IgnoredAny>(&json) {
        Ok(_) => &json,
        Err(error) if text.trim_start().starts_with('/') => anyhow::bail!(json_fault(&json, &error)),
        Err(_) => text,
    };
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! { max_events: 4_000_000, max_nodes: 2_000_000 },
    };
    Ok(serde_saphyr::from_str_with_options::<Read<T>>(text, options)?.0)
}

/// The `version` of a file, whatever else it holds. It is read first, since a newer file's unknown keys are
/// not the cause to report.
#[derive(Default, Deserialize)]
pub struct Header {
    pub version: Option<u32>,
}

impl Header {
    pub fn check(&self, path: &Path, newest: u32) -> Result<(), NewerVersion> {
        let Some(version) = self.version.filter(|&version| version > newest) else { return Ok(()) };
        let path = path.display();
        Err(NewerVersion(format!("{path} has version {version}, and this shortlist reads up to {newest}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default, PartialEq, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Sample {
        count: Option<u32>,
        share: f32,
        on: bool,
        names: Vec<String>,
        mode: Option<Mode>,
        parts: Vec<Sample>,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Mode {
        Fast,
    }

    fn text_of(saved: &str) -> String {
        with_plain_layout(without_fence(saved.into()))
    }

    #[test]
    fn a_value_is_read_as_the_type_that_was_meant() {
        let parts = vec![Sample { count: Some(7), ..Sample::default() }];
        let names = vec!["007".into()];
        let meant = Sample { count: Some(3), share: 1.0, on: true, names, mode: Some(Mode::Fast), parts };
        let toml =
            "count = '3'\nshare = '1'\non = 'true'\nnames = '007'\nmode = 'FAST'\n[parts]\ncount = 7.0";
        assert_eq!(from_toml::<Sample>(toml).unwrap(), meant);
        for saved in [
            "count: '3'\nshare: 1\non: yes\nnames: [007]\nmode: Fast\nparts:\n  count: 7\n  names:\n",
            "\n```yaml\ncount:\u{a0}3\nshare: 1\non: true\nnames: '007'\nmode: fast\nparts:\n\u{a0}-\u{a0}count: 7\n```\n",
            r#"/* a */ {"count": 3.0, "share": "1.0", "on": "on", "names": "007", "mode": "fast", // b
                "parts": [{"count": "7",},]}"#,
        ] {
            assert_eq!(from_yaml_or_json::<Sample>(&text_of(saved)).unwrap(), meant, "{saved}");
        }
    }

    #[test]
    fn what_could_mean_something_else_is_refused_with_its_line() {
        for value in ["count = 2.5", "count = '1,000'", "count = '-1'", "share = 'NaN'", "on = 'maybe'"] {
            let error = from_toml::<Sample>(&text_of(&format!("```toml\n\n{value}\n```"))).unwrap_err();
            assert!(error.to_string().contains("line 3"), "{error}");
        }
        let error = from_yaml_or_json::<Sample>("/* one\n two */\n{\"share\": -Infinity}").unwrap_err();
        assert!(error.to_string().ends_with("line 3 column 12; JSON has no Infinity"), "{error}");
    }

    #[test]
    fn text_keeps_what_only_looks_like_layout_or_a_comment() {
        let texts = ["5\":\u{a0}km,\u{a0}b", "http://a/*b*/ #c,]", "```"];
        let saved = serde_json::json!({"names": texts});
        for saved in [format!("{saved:#}"), saved.to_string()] {
            assert_eq!(from_yaml_or_json::<Sample>(&text_of(&saved)).unwrap().names, texts);
        }
    }
}
