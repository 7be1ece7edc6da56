//! A model that runs on this device, through llama.cpp.
//!
//! `listed` has it pick from a list of tools, and `vote` has it appraise tools one at a time. Both decode
//! through a `Session`.

#[cfg(test)]
mod evidence;
mod judge;
mod listed;
mod session;
mod spoken_numbers;
mod vote;

use std::sync::Arc;

use anyhow::Result;

use self::judge::Judge;
use self::session::Session;
use crate::base::cancel::Cancel;
use crate::llm::{Engine, EngineSettings, Gate, Lane, Prefixes};
use crate::machine::measure::Meter;
use crate::models::Llm;
use crate::router::{Caller, Control, Menu, Offer, Planner, Profile, Proposal, RouteError, Router, Task};

pub struct Local {
    engine: Engine,
    judge: Judge,
    profile: Profile,
}

impl Local {
    /// Loads the model, and returns a router that it answers for.
    pub fn router(llm: &Llm, settings: &EngineSettings, meter: Meter) -> Result<Router> {
        let _busy = meter.begin();
        let local = Self::load(llm, settings)?;
        let planner = Planner::new(local.engine.prompter().clone(), llm.budget);
        Ok(Router::new(local, Arc::new(planner), meter))
    }

    fn load(llm: &Llm, settings: &EngineSettings) -> Result<Self> {
        let judge = Judge::of(llm)?;
        let (model, device) = (llm.name.clone(), settings.device.to_string());
        let profile = Profile { model, device, is_remote: false, has_confidence: judge.is_calibrated() };
        Ok(Self { engine: Engine::load(llm, settings)?, judge, profile })
    }
}

impl Caller for Local {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn propose(&mut self, task: &Task, offer: &Offer, control: &mut Control) -> Result<Proposal, RouteError> {
        let mut session = Session::new(&mut self.engine, &self.judge, task, control);
        let calls = match offer {
            Offer::Named(menu) => {
                session.decode(task.conversation, menu, Lane::Short, Some(Gate::Open))?.calls
            }
            Offer::List(menu) => listed::propose(&mut session, menu, Lane::Short)?,
            Offer::Full(menu) => listed::propose(&mut session, menu, Lane::Full)?,
            Offer::OneAtATime { limit } => vote::propose(&mut session, *limit)?,
        };
        Ok(session.finish(calls))
    }

    fn write(&mut self, task: &Task, control: &mut Control) -> Result<Proposal, RouteError> {
        let mut session = Session::new(&mut self.engine, &self.judge, task, control);
        session.decode(task.conversation, &Menu::default(), Lane::Short, None)?;
        Ok(session.finish(Vec::new()))
    }

    fn warm(&mut self, task: &Task, offer: &Offer, cancel: &Cancel) -> Result<usize, RouteError> {
        let lane = if matches!(offer, Offer::Full(_)) { Lane::Full } else { Lane::Short };
        let mut control = Control::new(cancel);
        let mut session = Session::new(&mut self.engine, &self.judge, task, &mut control);
        let Some(menu) = offer.menu() else { return Ok(0) };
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
