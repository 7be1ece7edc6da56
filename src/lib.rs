//! shortlist routes a request to a valid tool call on a small local model.
//!
//! The product is the `shortlist` binary: its commands, routes and JSON are the stable interface.
//! `docs/architecture.md` follows one request through these modules.

mod bench;
mod board;
mod catalog;
mod chat;
mod cli;
mod config;
mod digest;
mod gateway;
mod http;
mod inference;
mod mcp;
mod measure;
mod models;
mod paths;
mod plan;
mod policy;
mod retrieval;
mod router;
mod text;
mod upstream;

pub use cli::run;
