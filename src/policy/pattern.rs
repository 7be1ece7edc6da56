//! Names tools by name, server or glob.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

use crate::catalog::Tool;

/// `NAME`, `SERVER` or `SERVER/NAME`. A `*` stands for any text and a `?` for one character.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(String);

impl Pattern {
    pub fn matches(&self, tool: &Tool) -> bool {
        let on_server = |server: &String| {
            *server == self.0 || self.0.contains('/') && glob(&self.0, &format!("{server}/{}", tool.name))
        };
        glob(&self.0, &tool.name) || tool.server.as_ref().is_some_and(on_server)
    }
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().is_empty() { Err("a pattern of tools is empty") } else { Ok(Self(text.trim().into())) }
    }
}

impl TryFrom<String> for Pattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.0)
    }
}

/// Only the latest star is ever retried, so no pattern takes more than quadratic time.
fn glob(mut pattern: &str, mut text: &str) -> bool {
    let mut retry = None;
    loop {
        let (mut wanted, mut found) = (pattern.chars(), text.chars());
        match (wanted.next(), found.next()) {
            (None, None) => return true,
            (Some('*'), _) => {
                pattern = wanted.as_str();
                retry = Some((pattern, text.chars()));
            }
            (Some(a), Some(b)) if a == b || a == '?' => (pattern, text) = (wanted.as_str(), found.as_str()),
            _ => {
                let Some((after_star, rest)) = &mut retry else { return false };
                if rest.next().is_none() {
                    return false;
                }
                (pattern, text) = (after_star, rest.as_str());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::json;

    use super::*;

    fn by_definition(pattern: &[char], text: &[char]) -> bool {
        match (pattern, text) {
            (['*', rest @ ..], _) => (0..=text.len()).any(|skipped| by_definition(rest, &text[skipped..])),
            ([a, rest @ ..], [b, more @ ..]) => (a == b || *a == '?') && by_definition(rest, more),
            _ => pattern.is_empty() && text.is_empty(),
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn globs_follow_their_definition(pattern in prop::collection::vec(0..4usize, 0..6), text in prop::collection::vec(0..2usize, 0..6)) {
            let spell = |letters: Vec<usize>| letters.into_iter().map(|n| ['a', 'é', '*', '?'][n]).collect::<Vec<_>>();
            let (pattern, text) = (spell(pattern), spell(text));
            prop_assert_eq!(glob(&String::from_iter(&pattern), &String::from_iter(&text)), by_definition(&pattern, &text));
        }
    }

    #[test]
    fn a_glob_for_names_does_not_take_in_servers() {
        let tool = Tool::from_value(&json!({"name": "delete_repo", "server": "github"})).unwrap();
        let matches = |pattern: &str| pattern.parse::<Pattern>().unwrap().matches(&tool);
        assert!(["delete_repo", "delete_*", "github", "github/*", "git*/*_repo"].into_iter().all(matches));
        assert!(!["git*", "delete", "gitlab/delete_repo"].into_iter().any(matches));
    }
}
