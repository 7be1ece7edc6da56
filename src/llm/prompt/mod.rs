//! Turns conversations and tools into tokens.

pub mod dialect;
pub mod prompter;
pub mod syntax;
pub mod template;
pub mod tool;
pub mod vocab;
