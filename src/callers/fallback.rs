//! The larger model of a cascade, before it is loaded.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::local::Local;
use super::upstream::{Settings, Upstream};
use crate::base::settings::Usage;
use crate::llm::EngineSettings;
use crate::models::Llm;
use crate::router::{Caller, Cascade, Fallback, Router};

#[derive(Clone)]
pub enum LargerModel {
    Local(Box<Llm>, EngineSettings),
    Remote(Settings),
}

#[derive(Clone)]
pub struct FallbackSettings {
    pub model: LargerModel,
    /// The confidence under which it takes a request.
    pub below: f32,
}

impl FallbackSettings {
    /// Loads the larger model, and puts it behind the router's own.
    pub fn behind(&self, router: Router) -> Result<Router> {
        let (first, _busy) = (router.profile(), router.meter().begin());
        let no_confidence = format!("{} gives no confidence, so it cannot have a --fallback", first.model);
        ensure!(first.has_confidence, Usage(no_confidence));
        let (caller, planner): (Box<dyn Caller>, _) = match &self.model {
            LargerModel::Local(llm, engine) => {
                let local = Local::load(llm, engine)?;
                let planner = local.planner(llm);
                (Box::new(local), planner)
            }
            LargerModel::Remote(settings) => {
                let upstream = Upstream::new(settings)?.context("the fallback has no address")?;
                (
                    Box::new(upstream.with_runtime()?),
                    router.planner().with_budget(Upstream::DEFAULT_BUDGET_TOKENS),
                )
            }
        };
        let fallback = Fallback { caller, planner: Arc::new(planner), below: self.below };
        Ok(router.wrapped(|first| Cascade::new(first, fallback)))
    }

    /// What a benchmark's results depend on. It holds no secret of an address.
    pub fn identity(&self) -> Result<Value> {
        Ok(match &self.model {
            LargerModel::Local(llm, _) => {
                json!({"model": llm.name, "sha256": llm.sha256()?, "below": self.below})
            }
            LargerModel::Remote(settings) => {
                let server = settings.base()?.map(|base| base.origin().ascii_serialization());
                json!({"model": settings.model, "server": server, "below": self.below})
            }
        })
    }
}
