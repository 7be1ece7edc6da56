//! Measures how accuracy and cost change with the number of tools. `docs/bench.md` gives the method.
//!
//! A [`plan`] of stages is [`run`] through the real router, and each trial goes to the [`store`] at once.
//! The [`summary`] and every [`report`] are computed from what is stored, so they can be made again,
//! from half a run or from several.

mod advice;
mod attempt;
mod capacity;
mod case;
mod changes;
mod faults;
pub mod figures;
pub mod gates;
pub mod import;
pub mod label;
pub mod limits;
pub mod plan;
mod progress;
pub mod ranking;
pub mod report;
mod run;
mod score;
pub mod session;
mod sheet;
mod stats;
pub mod store;
pub mod suite;
pub mod summary;
pub mod trial;
