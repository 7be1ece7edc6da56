//! Chooses a reply's tokens.

pub mod decoder;
mod draft;
pub mod grammar;
pub mod job;
#[cfg(test)]
mod measurements;
mod mentions;
pub mod sampling;
mod text_stream;
pub mod tuned;
