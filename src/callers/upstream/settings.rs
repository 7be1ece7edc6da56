//! The flags about an upstream server, which are also the config file's `[upstream]` section.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::Url;
use serde::Deserialize;

use crate::base::http;
use crate::base::text;

const MAX_KEY_BYTES: u64 = 16 << 10;

#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[group(id = "upstream_settings")]
#[command(next_help_heading = "Upstream options")]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// An OpenAI-compatible server that answers in place of the local model
    #[arg(id = "upstream", long, global = true, value_name = "URL")]
    #[arg(env = "SHORTLIST_UPSTREAM", hide_env_values = true)]
    pub url: Option<String>,
    /// The model to ask it for [default: the request's, or else the first that it lists]
    #[arg(id = "upstream-model", long, global = true, value_name = "NAME", env = "SHORTLIST_UPSTREAM_MODEL")]
    pub model: Option<String>,
    /// A file that holds its API key
    #[arg(
        id = "upstream-key-file",
        long,
        global = true,
        value_name = "FILE",
        env = "SHORTLIST_UPSTREAM_KEY_FILE"
    )]
    pub key_file: Option<PathBuf>,
    /// How long it may send nothing [default: 300]
    #[arg(
        id = "upstream-timeout",
        long,
        global = true,
        value_name = "SECONDS",
        env = "SHORTLIST_UPSTREAM_TIMEOUT"
    )]
    timeout: Option<NonZeroU32>,
}

impl Settings {
    /// Fills what is open from the config file's section.
    pub fn over(self, file: Self) -> Self {
        Self {
            url: self.url.or(file.url),
            model: self.model.or(file.model),
            key_file: self.key_file.or(file.key_file),
            timeout: self.timeout.or(file.timeout),
        }
    }

    /// The same settings, for the server at `url`.
    pub fn at(&self, url: &str) -> Self {
        Self { url: Some(url.into()), ..self.clone() }
    }

    /// The API's prefix, whether the server's address, its `/v1` or its chat route was given.
    pub fn base(&self) -> Result<Option<Url>> {
        let Some(url) = &self.url else { return Ok(None) };
        let mut url = http::parse_url(url).map_err(|error| anyhow::anyhow!("--upstream: {error}"))?;
        let prefix = url.path().trim_end_matches('/').trim_end_matches("/chat/completions").to_owned();
        url.set_path(if prefix.is_empty() { "/v1" } else { &prefix });
        Ok(Some(url))
    }

    pub(super) fn key(&self) -> Result<Option<String>> {
        let Some(path) = &self.key_file else { return Ok(None) };
        let key = text::read_text(path, MAX_KEY_BYTES).context("--upstream-key-file")?.trim().to_owned();
        let is_one_word = !key.is_empty() && key.chars().all(|c| c.is_ascii_graphic());
        ensure!(is_one_word, "{} must hold one key and nothing else", path.display());
        Ok(Some(key))
    }

    pub(super) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.map_or(300, NonZeroU32::get).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_form_of_the_address_gives_the_same_prefix() {
        let base = |url: &str| Settings { url: Some(url.into()), ..Settings::default() }.base();
        for path in ["", "/", "/v1", "/v1/", "/v1/chat/completions"] {
            assert_eq!(base(&format!("http://box:80{path}")).unwrap().unwrap().as_str(), "http://box/v1");
        }
        assert_eq!(base("https://box/ai/v2/").unwrap().unwrap().path(), "/ai/v2");
        assert!(base("box:8000").unwrap_err().to_string().contains("must start with http://"));
    }
}
