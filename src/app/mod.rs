//! The config, and the running router that is assembled from it.
//!
//! A [`Service`] answers requests for `ask` and the daemon alike. A [`Daemon`] adds what many clients need:
//! a bounded queue, requests' own tools, warm-up and the log. Only `config`, `setup` and `fallback` see the whole config.

mod config;
mod daemon;
mod error;
mod events;
mod execute;
mod fallback;
mod footprint;
mod hidden;
pub mod log;
mod model;
mod queue;
mod recorder;
mod reload;
mod reply;
mod request_tools;
mod serve_settings;
mod served;
mod service;
mod setup;
mod stats;
mod tool_list;
mod warm_up;
mod worker;

pub use self::config::Config;
pub use self::daemon::{ChatRequest, Daemon};
pub use self::error::Error;
pub use self::events::{ChatEvent, Event};
pub use self::footprint::Footprint;
pub use self::reload::Reloader;
pub use self::reply::{Compare, Executed, Job, Reply};
pub use self::serve_settings::ServeSettings;
pub use self::served::Served;
pub use self::service::Service;
pub use self::tool_list::ToolList;
pub use self::worker::Chore;
