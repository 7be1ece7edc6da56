//! Configured phrases that are answered with a fixed call, without the model or its queue.

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use unicode_normalization::UnicodeNormalization;

use crate::base::settings::one_or_many;
use crate::catalog::Catalog;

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

    /// Whether `request` is this phrase and nothing else, whatever its case and punctuation.
    pub fn matches(&self, request: &str) -> bool {
        request.len() <= MAX_BYTES && self.say.iter().any(|say| words(say) == words(request))
    }

    /// The tool's position and the arguments, if `catalog` has that tool. The arguments must suit it.
    pub fn call_in(&self, catalog: &Catalog) -> Result<Option<(usize, Value)>> {
        let Some(position) = catalog.find(&self.call, self.server.as_deref()) else { return Ok(None) };
        let (tool, arguments) = (&catalog.tools()[position], Value::Object(self.arguments.clone()));
        tool.validate(&arguments)
            .map_err(|cause| anyhow!("the arguments of the phrase for {tool} break its schema: {cause}"))?;
        Ok(Some((position, arguments)))
    }
}

/// The words of a phrase, whatever its case and punctuation.
pub fn words(text: &str) -> Vec<String> {
    let folded: String = text.nfkc().flat_map(char::to_lowercase).collect();
    folded.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_phrase_counts() {
        let phrase: Phrase = toml::from_str("say = ['stop', 'Arrête-toi']\ncall = 'halt'").unwrap();
        for text in ["stop", " STOP!! ", "ｓｔｏｐ。", "arre\u{302}te toi"] {
            assert!(phrase.matches(text), "{text}");
        }
        for text in ["don't stop", "stop the music", "stopwatch", "", "!"] {
            assert!(!phrase.matches(text), "{text}");
        }
    }
}
