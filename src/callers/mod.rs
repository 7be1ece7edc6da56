//! The implementations of `router::Caller`: a model on this device, one on another server, and a script.

mod fallback;
mod local;
mod scripted;
mod upstream;

pub use self::fallback::{FallbackSettings, LargerModel};
pub use self::local::Local;
pub use self::scripted::{LengthCounter, Scripted};
pub use self::upstream::{Settings as UpstreamSettings, Upstream};
