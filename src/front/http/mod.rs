//! The daemon's HTTP front end: OpenAI's and Ollama's protocols, search, metrics and the dashboard.
//!
//! `openai` and `ollama` only translate. Both make an `app::ChatRequest` and read its events.

mod body;
mod chat;
mod dashboard;
mod error;
mod examples;
mod guard;
mod lookup;
mod mcp;
mod ollama;
mod openai;
mod server;
mod status;

pub use self::server::Server;
