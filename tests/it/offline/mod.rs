//! Tests that need no network and no weights: a script stands in for the model.

mod files;
mod guards;
mod help;
mod log;
mod overlay;
mod routing;
mod serve;

use serde_json::json;

use crate::support::Home;

/// A home whose script calls each of its three tools on one word, and takes its time over a count.
fn home() -> Home {
    Home::scripted(json!([
        {"when": "lock", "call": "lock_door"},
        {"when": "timer", "call": "set_timer", "arguments": {"minutes": 5}},
        {"when": "weather", "call": "get_weather", "arguments": {"city": "Zanzibar"}},
        {"when": "paint it red", "call": "paint", "arguments": {"colour": "red"}},
        {"when": "paint it tan", "call": "paint", "arguments": {"colour": "tan"}},
        {"when": "count", "text": "more ".repeat(5000), "word_ms": 50},
    ]))
}
