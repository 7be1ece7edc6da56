//! The daemon's HTTP front end: OpenAI's and Ollama's protocols, search, metrics and the dashboard.
//!
//! `openai`, `responses` and `ollama` only translate. Each makes an `app::ChatRequest` and reads its events.

mod body;
mod chat;
mod dashboard;
mod error;
mod examples;
mod guard;
mod lookup;
mod mcp;
mod ollama;
mod open_webui;
mod openai;
mod responses;
mod server;
mod status;

pub use self::server::Server;
