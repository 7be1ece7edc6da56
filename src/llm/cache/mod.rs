//! Saves evaluated parts of prompts, in memory and on disk.

pub mod disk;
pub mod memory;
pub mod parts;
