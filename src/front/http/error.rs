//! Why a request was not served, and how each protocol says so.

use axum::Json;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::app::Error;
use crate::router::RouteError;

const DEADLINE: &str = "the request was not answered within the server's deadline; --timeout sets it";

pub type JsonReply = Result<Json<Value>, ApiError>;

/// An error as HTTP tells it.
#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    pub code: &'static str,
    message: String,
    header: Option<Box<(HeaderName, HeaderValue)>>,
    /// The tokens of a prompt that does not fit, and of the context.
    tokens: Option<(usize, usize)>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string(), header: None, tokens: None }
    }

    /// For use with `map_err`: the request is at fault.
    pub fn bad(cause: impl std::fmt::Display) -> Self {
        Error::bad_request(cause).into()
    }

    pub fn with_header(self, name: HeaderName, value: HeaderValue) -> Self {
        Self { header: Some((name, value).into()), ..self }
    }

    pub fn openai_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let mut error = json!({"message": self.message, "type": kind, "param": null, "code": self.code});
        if let Some((prompt_tokens, context_tokens)) = self.tokens {
            error["prompt_tokens"] = prompt_tokens.into();
            error["context_tokens"] = context_tokens.into();
        }
        json!({"error": error})
    }

    pub fn ollama_body(&self) -> Value {
        json!({"error": self.message})
    }

    /// The reply to a request for `path`, in that route's protocol.
    pub fn response(self, path: &str) -> Response {
        let body = if path.starts_with("/api/") { self.ollama_body() } else { self.openai_body() };
        let mut response = (self.status, Json(body)).into_response();
        response.headers_mut().extend(self.header.map(|header| *header));
        response
    }
}

/// The error travels in the response, and the guard words it for the route.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        response.extensions_mut().insert(self);
        response
    }
}

impl From<&Error> for ApiError {
    fn from(error: &Error) -> Self {
        let with_status = |status, code| Self::new(status, code, error);
        let retry_after = |error: Self, seconds: u64| error.with_header(header::RETRY_AFTER, seconds.into());
        // OpenAI's clients would repeat the same costly failure twice more.
        let no_retry = |error: Self| {
            error.with_header(HeaderName::from_static("x-should-retry"), HeaderValue::from_static("false"))
        };
        match error {
            Error::Busy(_) => retry_after(with_status(StatusCode::TOO_MANY_REQUESTS, "busy"), 1),
            Error::Stopping => retry_after(with_status(StatusCode::SERVICE_UNAVAILABLE, "stopping"), 5),
            // No client retries this status, so the calls are not made twice.
            Error::AfterCalls { .. } => with_status(StatusCode::FAILED_DEPENDENCY, "failed_after_calls"),
            // The other cause is that the client left, and then nobody reads this.
            Error::Route(RouteError::Cancelled) => {
                no_retry(Self::new(StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded", DEADLINE))
            }
            Error::Route(RouteError::BadRequest(_)) => {
                with_status(StatusCode::BAD_REQUEST, "invalid_request")
            }
            Error::Route(RouteError::InvalidReply(_)) => {
                with_status(StatusCode::UNPROCESSABLE_ENTITY, "invalid_reply")
            }
            Error::Route(RouteError::Internal(_)) => {
                no_retry(with_status(StatusCode::INTERNAL_SERVER_ERROR, "internal"))
            }
            &Error::Route(RouteError::DoesNotFit { prompt_tokens, context_tokens }) => Self {
                tokens: Some((prompt_tokens, context_tokens)),
                ..with_status(StatusCode::BAD_REQUEST, "context_length_exceeded")
            },
            &Error::Route(RouteError::Upstream { status, retry_after: seconds, .. }) => {
                let error = with_status(
                    StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY),
                    "upstream_error",
                );
                seconds.into_iter().fold(error, retry_after)
            }
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self::from(&error)
    }
}
