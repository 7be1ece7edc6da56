//! The ways of getting calls and text out of a model.

pub mod upstream;
