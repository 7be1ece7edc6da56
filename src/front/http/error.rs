//! Why a request was not served, and how each protocol says so.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::router::RouteError;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    BadRequest(String),
    #[error("this server needs its API key, sent as `Authorization: Bearer KEY`")]
    Unauthorized,
    #[error("{0}")]
    Forbidden(String),
    #[error("there is no such route; chat is at /v1/chat/completions and /api/chat")]
    NotFound,
    #[error("this route does not take that method")]
    WrongMethod,
    #[error("the request's body did not arrive within {0} s")]
    SlowBody(u64),
    #[error("the request's body is over the limit of {0} bytes")]
    TooLarge(usize),
    #[error("the server is busy with {0} requests; try again shortly")]
    Busy(usize),
    #[error("the request was not answered within the server's deadline; --timeout sets it")]
    Deadline,
    #[error("the server is shutting down")]
    Stopping,
    #[error("the prompt takes {prompt_tokens} tokens, which does not fit a context of {context_tokens}")]
    DoesNotFit { prompt_tokens: usize, context_tokens: usize },
    #[error("{0}")]
    InvalidReply(String),
    #[error("{0}")]
    Internal(String),
    #[error("{message}")]
    Upstream { status: StatusCode, message: String, retry_after: Option<u64> },
    /// Calls were run before it failed, so its status is one that no client retries.
    #[error("{0}")]
    AfterCalls(String),
}

impl ApiError {
    /// For use with `map_err`: the request is at fault.
    pub fn bad(cause: impl std::fmt::Display) -> Self {
        Self::BadRequest(format!("{cause:#}"))
    }

    pub fn panicked() -> Self {
        Self::Internal("the request met a bug in shortlist; the server's stderr has the details".into())
    }

    pub fn status_and_code(&self) -> (StatusCode, &'static str) {
        match self {
            Self::BadRequest(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Self::DoesNotFit { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::Forbidden(_) => (StatusCode::FORBIDDEN, "forbidden"),
            Self::NotFound => (StatusCode::NOT_FOUND, "not_found"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed"),
            Self::SlowBody(_) => (StatusCode::REQUEST_TIMEOUT, "slow_body"),
            Self::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::InvalidReply(_) => (StatusCode::UNPROCESSABLE_ENTITY, "invalid_reply"),
            Self::Busy(_) => (StatusCode::TOO_MANY_REQUESTS, "busy"),
            Self::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
            Self::Upstream { status, .. } => (*status, "upstream_error"),
            Self::AfterCalls(_) => (StatusCode::FAILED_DEPENDENCY, "failed_after_calls"),
            Self::Stopping => (StatusCode::SERVICE_UNAVAILABLE, "stopping"),
            Self::Deadline => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
        }
    }

    pub fn openai_body(&self) -> Value {
        let (status, code) = self.status_and_code();
        let kind = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let mut error = json!({"message": self.to_string(), "type": kind, "param": null, "code": code});
        if let Self::DoesNotFit { prompt_tokens, context_tokens } = *self {
            error["prompt_tokens"] = prompt_tokens.into();
            error["context_tokens"] = context_tokens.into();
        }
        json!({"error": error})
    }

    pub fn ollama_body(&self) -> Value {
        json!({"error": self.to_string()})
    }

    /// The reply to a request for `path`, in that route's protocol.
    pub fn response(&self, path: &str) -> Response {
        let body = if path.starts_with("/api/") { self.ollama_body() } else { self.openai_body() };
        let mut response = (self.status_and_code().0, Json(body)).into_response();
        if let Self::Upstream { retry_after: Some(seconds), .. } = self {
            response.headers_mut().insert(header::RETRY_AFTER, (*seconds).into());
        }
        let (name, value) = match self {
            Self::Busy(_) => (header::RETRY_AFTER, "1"),
            Self::Stopping => (header::RETRY_AFTER, "5"),
            Self::Unauthorized => (header::WWW_AUTHENTICATE, "Bearer"),
            // OpenAI's clients would repeat the same costly failure twice more.
            Self::Deadline | Self::Internal(_) => {
                (header::HeaderName::from_static("x-should-retry"), "false")
            }
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

/// The error travels in the response, and the guard words it for the route.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = self.status_and_code().0.into_response();
        response.extensions_mut().insert(std::sync::Arc::new(self));
        response
    }
}

impl From<RouteError> for ApiError {
    fn from(error: RouteError) -> Self {
        match error {
            // The other cause is that the client left, and then nobody reads this.
            RouteError::Cancelled => Self::Deadline,
            RouteError::DoesNotFit { prompt_tokens, context_tokens } => {
                Self::DoesNotFit { prompt_tokens, context_tokens }
            }
            RouteError::BadRequest(message) => Self::BadRequest(message),
            RouteError::InvalidReply(message) => Self::InvalidReply(message),
            RouteError::Internal(cause) => cause.into(),
        }
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(cause: anyhow::Error) -> Self {
        Self::Internal(format!("{cause:#}"))
    }
}
