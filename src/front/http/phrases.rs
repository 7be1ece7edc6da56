//! Configured phrases that are answered with a fixed call, without the model or its queue.

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use unicode_normalization::UnicodeNormalization;

use crate::base::settings::one_or_many;
use crate::catalog::Catalog;
use crate::chat::{Call, Message, Role};

/// Longer messages are not even compared.
const MAX_BYTES: usize = 1024;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Phrase {
    #[serde(deserialize_with = "one_or_many")]
    say: Vec<String>,
    pub call: String,
    server: Option<String>,
    #[serde(default)]
    arguments: Map<String, Value>,
}

impl Phrase {
    pub fn check(&self) -> Result<()> {
        let usable = |text: &String| text.len() <= MAX_BYTES && !words(text).is_empty();
        ensure!(
            !self.say.is_empty() && self.say.iter().all(usable),
            "each phrase for `{}` needs a word, and at most {MAX_BYTES} bytes",
            self.call
        );
        Ok(())
    }

    /// Whether the user has just said this phrase and nothing else, whatever the case and punctuation.
    pub fn ends(&self, messages: &[Message]) -> bool {
        let last = messages.last().filter(|last| last.role == Role::User && last.content.len() <= MAX_BYTES);
        last.map(|last| words(&last.content))
            .is_some_and(|said| self.say.iter().any(|say| words(say) == said))
    }

    /// The call and its tool's position, if `catalog` has that tool. The arguments must suit it.
    pub fn call_in(&self, catalog: &Catalog) -> Result<Option<(usize, Call)>> {
        let Some(position) = catalog.find(&self.call, self.server.as_deref()) else { return Ok(None) };
        let (tool, arguments) = (&catalog.tools()[position], Value::Object(self.arguments.clone()));
        tool.validate(&arguments)
            .map_err(|cause| anyhow!("the arguments of the phrase for {tool} break its schema: {cause}"))?;
        Ok(Some((position, Call { name: tool.name.clone(), server: tool.server.clone(), arguments })))
    }
}

fn words(text: &str) -> Vec<String> {
    let folded: String = text.nfkc().flat_map(char::to_lowercase).collect();
    folded.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_phrase_counts() {
        let phrase: Phrase = toml::from_str("say = ['stop', 'Arrête-toi']\ncall = 'halt'").unwrap();
        let said = |role, text| phrase.ends(&[Message::new(role, text)]);
        for text in ["stop", " STOP!! ", "ｓｔｏｐ。", "arre\u{302}te toi"] {
            assert!(said(Role::User, text), "{text}");
        }
        for text in ["don't stop", "stop the music", "stopwatch", "", "!"] {
            assert!(!said(Role::User, text), "{text}");
        }
        assert!(!said(Role::Tool, "stop"));
    }
}
