//! shortlist routes a request to a valid tool call on a small local model.
//!
//! The product is the `shortlist` binary: its commands, routes and JSON are the stable interface.
//! `docs/architecture.md` follows one request through these modules.

mod board;
mod catalog;
mod chat;
mod digest;
mod measure;
mod models;
mod paths;
mod retrieval;
mod text;
