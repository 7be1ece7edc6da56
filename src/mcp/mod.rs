//! Clients of the owner's MCP servers.
//!
//! [`Pool`] keeps the servers running, and a faulty one costs only its own tools. No call is ever sent twice.

mod child;
mod file;
mod link;
mod pool;
pub mod result;
mod secrets;
mod server;
mod settings;
mod variables;

pub use pool::{Pool, Status};
pub use settings::Settings;

pub fn implementation() -> rmcp::model::Implementation {
    rmcp::model::Implementation::new(env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"))
}
