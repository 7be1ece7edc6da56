//! shortlist routes a request to a valid tool call on a small local model.
//!
//! The product is the `shortlist` binary: its commands, routes and JSON are the stable interface.
//! `docs/architecture.md` follows one request through these modules.

mod app;
mod base;
mod bench;
mod callers;
mod catalog;
mod chat;
mod front;
mod llm;
mod machine;
mod mcp;
mod models;
mod policy;
mod retrieval;
mod router;

pub use front::cli::run;
