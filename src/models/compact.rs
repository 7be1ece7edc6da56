//! The default model's second routing adapter, which reads a shorter prompt and can describe a tool that it needs.

use std::borrow::Cow;

use super::{Adapter, Llm, SMALL_LLM, manifests};

static WEIGHTS: &[u8] = include_bytes!("../../models/compact/router.gguf");

impl Llm {
    /// The same model with the compact adapter. `None` unless it has the default one.
    pub fn compact(&self) -> Option<Self> {
        let default = manifests().iter().find(|one| one.name == SMALL_LLM)?.llm.as_ref()?.adapter.as_ref()?;
        self.adapter.as_ref().filter(|own| own.sha256 == default.sha256)?;
        let described = toml::from_str(include_str!("../../models/compact/adapter.toml"));
        let adapter = Adapter { bytes: Cow::Borrowed(WEIGHTS), ..described.expect("a built-in adapter") };
        Some(Self { adapter: Some(adapter), ..self.clone() })
    }
}
