//! A model that runs on this device, through llama.cpp.
//!
//! It appraises tools one at a time in `tuned` if it has a routing adapter, and otherwise in `vote`. In
//! `listed` it picks from a list. All of them decode through a `Session`.

mod choice;
#[cfg(test)]
mod evidence;
mod judge;
mod listed;
mod rewrite;
mod session;
mod spoken_numbers;
mod tuned;
mod vote;

use std::sync::Arc;

use anyhow::Result;

use self::judge::Judge;
use self::session::Session;
use crate::base::cancel::Cancel;
use crate::llm::{Engine, EngineSettings, Gate, Lane, Prefixes};
use crate::machine::measure::Meter;
use crate::models::{Calibration, Llm};
use crate::router::{
    Caller, Control, Hashes, Offer, Planner, Profile, Proposal, RouteError, Router, Task, ToolChoice,
};

pub struct Local {
    engine: Engine,
    judge: Judge,
    /// Present if the model has a routing adapter.
    calibration: Option<Calibration>,
    profile: Profile,
}

impl Local {
    /// Loads the model, and returns a router that it answers for.
    pub fn router(llm: &Llm, settings: &EngineSettings, meter: Meter) -> Result<Router> {
        let _busy = meter.begin();
        let local = Self::load(llm, settings)?;
        let planner = local.planner(llm);
        Ok(Router::new(local, Arc::new(planner), meter))
    }

    pub(super) fn planner(&self, llm: &Llm) -> Planner {
        Planner::new(self.engine.prompter().clone(), llm.budget)
    }

    pub(super) fn load(llm: &Llm, settings: &EngineSettings) -> Result<Self> {
        let judge = Judge::of(llm)?;
        let (model, device) = (llm.name.clone(), settings.device.to_string());
        let calibration = llm.adapter.as_ref().map(|adapter| adapter.calibration);
        let has_confidence = calibration.is_some() || judge.is_calibrated();
        let hashes = Hashes::of_llm(llm)?;
        let profile = Profile {
            model,
            device,
            is_remote: false,
            has_confidence,
            has_fallback: false,
            is_tuned: calibration.is_some(),
            hashes,
        };
        Ok(Self { engine: Engine::load(llm, settings)?, judge, calibration, profile })
    }
}

impl Caller for Local {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn propose(&mut self, task: &Task, offer: &Offer, control: &mut Control) -> Result<Proposal, RouteError> {
        let mut session = Session::new(&mut self.engine, &self.judge, task, control);
        let mut calls = match (offer, &self.calibration) {
            (Offer::Named(menu), Some(_)) => tuned::call(&mut session, menu.entries[0].tool)?,
            (Offer::Named(menu), None) => {
                session.decode(task.conversation, menu, Lane::Short, Some(Gate::Open))?.calls
            }
            (Offer::List(menu), _) => listed::propose(&mut session, menu, Lane::Short)?,
            (Offer::Full(menu), _) => listed::propose(&mut session, menu, Lane::Full)?,
            (Offer::OneAtATime { limit }, Some(weights)) => tuned::propose(&mut session, weights, *limit)?,
            (Offer::OneAtATime { limit }, None) => vote::propose(&mut session, *limit)?,
        };
        if let (Offer::List(_) | Offer::Full(_), Some(weights)) = (offer, &self.calibration) {
            tuned::add_confidences(&mut session, weights, &mut calls)?;
        }
        Ok(session.finish(calls))
    }

    fn write(&mut self, task: &Task, control: &mut Control) -> Result<Proposal, RouteError> {
        let mut session = Session::new(&mut self.engine, &self.judge, task, control);
        // After a result, the reply is written with that tool in the prompt. Otherwise the stock model says
        // that it has no such tool.
        let last = task.tools_called().next_back().filter(|_| task.options.tool_choice != ToolChoice::None);
        let menu = last.and_then(|tool| task.alone(tool).ok()).unwrap_or_default();
        session.decode(task.conversation, &menu, Lane::Short, None)?;
        Ok(session.finish(Vec::new()))
    }

    fn warm(&mut self, task: &Task, offer: &Offer, cancel: &Cancel) -> Result<usize, RouteError> {
        let lane = if matches!(offer, Offer::Full(_)) { Lane::Full } else { Lane::Short };
        let mut control = Control::new(cancel);
        let mut session = Session::new(&mut self.engine, &self.judge, task, &mut control);
        let Some(menu) = offer.menu() else { return Ok(0) };
        if matches!(offer, Offer::Named(_)) && self.profile.is_tuned && task.conversation.is_opening() {
            return tuned::warm(&mut session, menu.entries[0].tool);
        }
        listed::refuse_huge(&session, menu, lane)?;
        session.warm(menu, lane)
    }

    fn prefixes(&self) -> Prefixes {
        self.engine.prefixes(Lane::Short)
    }

    fn keep_prefixes(&mut self, lane: Lane, kept: &Prefixes) {
        self.engine.keep_prefixes(lane, kept);
    }
}
