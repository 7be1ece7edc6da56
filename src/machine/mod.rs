//! The machine that shortlist runs on: its board, sensors, cores and memory.

pub mod board;
pub mod budget;
pub mod measure;
pub mod scheduling;
