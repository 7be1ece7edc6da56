//! Both sides of the Model Context Protocol, and the loop that carries out a model's calls.
//!
//! [`Pool`] keeps the user's servers running, and a faulty one costs only its own tools. [`Execution`]
//! feeds results back to a model, and [`Front`] shows a host two tools in place of all of them. Both find
//! a tool only in a toolbox's catalog, and neither ever sends a call twice.

mod child;
mod execute;
mod file;
mod link;
mod live;
mod pool;
mod result;
mod secrets;
mod server;
mod settings;
mod variables;

pub use execute::{Executed, Execution};
pub use live::{LiveToolbox, Source};
pub use pool::{Pool, Status};
pub use settings::Settings;

pub fn implementation() -> rmcp::model::Implementation {
    rmcp::model::Implementation::new(env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"))
}
