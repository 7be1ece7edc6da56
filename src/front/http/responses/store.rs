//! The conversations that `previous_response_id` continues. They stay in memory, and the oldest go first.

use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::base::lru::SizedLru;
use crate::base::sync::lock;
use crate::front::http::body::MAX_BODY_BYTES;
use crate::front::http::error::ApiError;

const MAX_BYTES: usize = 8 << 20;
/// What an entry holds apart from its text.
const BYTES_PER_ENTRY: usize = 256;

/// By a response's id, the JSON of every message up to and including it.
pub struct Store(Mutex<SizedLru<String, Arc<str>>>);

impl Default for Store {
    fn default() -> Self {
        Self(SizedLru::new(MAX_BYTES).into())
    }
}

impl Store {
    /// A conversation that one request could not hold is not kept, so that chaining gets round no limit.
    pub fn keep(&self, id: &str, messages: &[Value]) {
        let text = json!(messages).to_string();
        if text.len() <= MAX_BODY_BYTES {
            let bytes = BYTES_PER_ENTRY + text.len();
            lock(&self.0).insert(id.into(), text.into(), bytes);
        }
    }

    /// The messages that a request with this `previous_response_id` starts from.
    pub fn recall(&self, id: &Value) -> Result<Vec<Value>, ApiError> {
        let text = match id {
            Value::Null => return Ok(Vec::new()),
            Value::String(id) => lock(&self.0).get(id).cloned().ok_or_else(not_found)?,
            _ => return Err(ApiError::bad("`previous_response_id` must be text")),
        };
        serde_json::from_str(&text).map_err(ApiError::bad)
    }
}

fn not_found() -> ApiError {
    let message = format!(
        "`previous_response_id` names no stored response. Only the latest {} MiB of conversations are kept, \
         each of at most {} MiB, until the server stops; send the whole conversation as `input`",
        MAX_BYTES >> 20,
        MAX_BODY_BYTES >> 20
    );
    ApiError::new(StatusCode::BAD_REQUEST, "previous_response_not_found", message)
}
