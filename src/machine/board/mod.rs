//! Facts about the machine: which board it is, how it is set up, and what it has free.
//!
//! Every file is read under a [`Root`], so a folder can stand in for a board. A fact that cannot be
//! read is absent, never guessed, and nothing here writes. Only a CPU that cannot run this binary
//! is a failure.

mod cpu;
mod instructions;
mod jetson;
mod memory;
mod root;
#[cfg(test)]
pub mod simulated;
mod thermal;

pub use cpu::{Cpu, Kernels, cpu, kernels};
pub use jetson::{Jetson, PowerMode, Release, is_jetson, jetson, power_mode, release};
pub use memory::{Memory, memory};
pub use root::{Root, entries, read_text};
pub use thermal::{over_current_events, temperatures, throttled};
