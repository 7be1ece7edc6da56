//! Patterns that name tools, as `--allow`, `--deny`, the other scopes and thresholds take them.
//!
//! A tool's name may itself hold a slash, so a pattern can be ambiguous. A denial then takes the wide
//! reading and a permission the narrow one, so that a server gains nothing by how it names its tools.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;
use wildmatch::WildMatch;

use crate::catalog::Tool;

/// `NAME`, `SERVER` or `SERVER/NAME`. A `*` stands for any text and a `?` for one character.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    text: String,
    whole: WildMatch,
    /// The part before the last slash, if there is one.
    server: Option<WildMatch>,
    /// The part after the last slash, or all of the text.
    name: WildMatch,
}

impl Pattern {
    /// Takes any text. Unlike `parse`, it accepts an empty pattern, which matches no tool.
    pub fn new(text: &str) -> Self {
        let text = text.trim();
        let (server, name) =
            text.rsplit_once('/').map_or((None, text), |(server, name)| (Some(server), name));
        let (whole, server, name) = (WildMatch::new(text), server.map(WildMatch::new), WildMatch::new(name));
        Self { text: text.into(), whole, server, name }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The wide reading: the pattern fits the tool's name or `SERVER/NAME`, or it is the server's name.
    pub fn matches(&self, tool: &Tool) -> bool {
        let fits_path =
            |server| self.server.is_some() && self.whole.matches(&format!("{server}/{}", tool.name));
        self.whole.matches(&tool.name)
            || self.is_server_of(tool)
            || tool.server.as_ref().is_some_and(fits_path)
    }

    /// The narrow reading: the tool has a server, server and name each fit their own part of the pattern,
    /// and a bare word is a tool's name.
    pub fn matches_strictly(&self, tool: &Tool) -> bool {
        let fits_server = |own: &str| self.server.as_ref().is_none_or(|server| server.matches(own));
        tool.server.as_deref().is_some_and(fits_server) && self.name.matches(&tool.name)
    }

    /// Whether the pattern is exactly the name of the tool's server.
    pub fn is_server_of(&self, tool: &Tool) -> bool {
        tool.server.as_ref() == Some(&self.text)
    }
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().is_empty() { Err("a pattern of tools is empty") } else { Ok(Self::new(text)) }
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
        write!(f, "`{}`", self.text)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::json;

    use super::*;

    fn glob(pattern: &str, text: &str) -> bool {
        let (mut wanted, mut found) = (pattern.chars(), text.chars());
        match (wanted.next(), found.next()) {
            (Some('*'), next) => {
                glob(wanted.as_str(), text) || next.is_some() && glob(pattern, found.as_str())
            }
            (Some(a), Some(b)) => (a == b || a == '?') && glob(wanted.as_str(), found.as_str()),
            (a, b) => a == b,
        }
    }

    /// What `--deny` matched in release 0.1.
    fn was_denied(rule: &str, tool: &Tool) -> bool {
        let on_server = |server: &String| {
            server == rule || rule.contains('/') && glob(rule, &format!("{server}/{}", tool.name))
        };
        glob(rule, &tool.name) || tool.server.as_ref().is_some_and(on_server)
    }

    /// What `--allow` matched in release 0.1.
    fn was_allowed(rule: &str, tool: &Tool) -> bool {
        let (server, name) = rule.rsplit_once('/').unwrap_or(("*", rule));
        tool.server.as_ref().is_some_and(|own| glob(server, own)) && glob(name, &tool.name)
    }

    proptest! {
        #![proptest_config(Config { cases: 20_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn rules_allow_and_deny_what_they_did_when_released(
            rule in " ?[aé/*?]{0,5} ?",
            server in prop::option::of("[aé/]{1,3}"),
            name in "[aé/*]{1,3}",
        ) {
            let tool = Tool::from_value(&json!({"name": name, "server": server})).unwrap();
            let pattern = Pattern::new(&rule);
            prop_assert_eq!(pattern.matches(&tool), was_denied(rule.trim(), &tool));
            prop_assert_eq!(pattern.matches_strictly(&tool), was_allowed(rule.trim(), &tool));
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
