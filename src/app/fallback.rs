//! Which larger model stands behind the first, if any, and how the two share the memory.

use anyhow::Result;

use super::config::Config;
use crate::callers::{FallbackSettings, LargerModel};
use crate::llm::Device;
use crate::llm::plan::{Plan, Shape};
use crate::models::{self, Llm};

/// Below this, the first model itself thinks that it is more likely wrong than right.
const DEFAULT_BELOW: f32 = 0.5;

impl Config {
    /// The fallback's server, if `--fallback` is an address.
    pub(super) fn remote_fallback(&self) -> Option<FallbackSettings> {
        Some(self.fallback_of(LargerModel::Remote(self.upstream.at(self.fallback_url()?))))
    }

    /// The name or file of a fallback that runs here. Only the default model has one by default.
    pub fn local_fallback(&self, device: &Device) -> Option<&str> {
        match self.fallback.as_deref() {
            Some(spec) => {
                Some(spec).filter(|spec| !spec.eq_ignore_ascii_case("none") && self.fallback_url().is_none())
            }
            None => {
                let is_default = self.model.is_empty() && self.upstream.url.is_none();
                (is_default && self.is_accelerated(device)).then_some(models::LARGE_LLM)
            }
        }
    }

    /// The fallback of `first`, pulled if it is missing, and `plan` again with room for it.
    ///
    /// One that the user named must work. The default is left out, with a warning, if it cannot be had.
    pub fn with_fallback(&self, first: &Llm, plan: Plan) -> Result<(Plan, Option<FallbackSettings>)> {
        let is_named = self.fallback.is_some();
        let spec = self.local_fallback(plan.device()).filter(|&spec| is_named || spec != first.name);
        let Some(spec) = spec else { return Ok((plan, self.remote_fallback())) };
        let shared = || {
            let larger = models::llm(Some(spec), false)?;
            let (plan, engine) =
                plan.shared(&Shape::of_llm(first)?, &larger.name, &Shape::of_llm(&larger)?)?;
            anyhow::Ok((plan, Some(self.fallback_of(LargerModel::Local(larger.into(), engine)))))
        };
        match shared() {
            Err(error) if !is_named => {
                tracing::warn!("{} answers alone, as it does with `--fallback none`: {error:#}", first.name);
                Ok((plan, None))
            }
            shared => shared,
        }
    }

    fn fallback_of(&self, model: LargerModel) -> FallbackSettings {
        FallbackSettings { model, below: self.fallback_below.unwrap_or(DEFAULT_BELOW) }
    }
}
