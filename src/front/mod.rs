//! The front ends. Each translates its own protocol, and leaves the routing to `app`.

pub mod cli;
pub mod http;
mod mcp;
