//! Measures how accuracy and cost change with the number of tools. `docs/bench.md` gives the method.

pub mod score;
mod sheet;
pub mod suite;
