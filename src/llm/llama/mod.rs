//! The calls into llama.cpp. All of this module's unsafe code is here.

pub mod context;
pub mod device;
pub mod header;
mod hooks;
pub mod logits;
pub mod model;
mod projection;
mod resident;
pub mod settings;
pub mod speed;
