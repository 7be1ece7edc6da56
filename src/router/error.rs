//! Why a request got no answer.

use crate::llm;

#[derive(Debug, thiserror::Error)]
pub enum RouteError {
    #[error("the request was cancelled")]
    Cancelled,
    #[error("the prompt takes {prompt_tokens} tokens, which does not fit a context of {context_tokens}")]
    DoesNotFit { prompt_tokens: usize, context_tokens: usize },
    /// The request cannot be served as it stands.
    #[error("{0}")]
    BadRequest(String),
    /// The model's reply broke its schema, or another rule of the request.
    #[error("{0}")]
    InvalidReply(String),
    /// The server that runs the model failed. `status` is the HTTP status to pass on.
    #[error("the upstream server {cause}")]
    Upstream { status: u16, cause: String, retry_after: Option<u64> },
    #[error("{0:#}")]
    Internal(#[from] anyhow::Error),
}

impl RouteError {
    /// The upstream server cannot be reached, or its reply cannot be used.
    pub fn bad_gateway(cause: impl Into<String>) -> Self {
        Self::Upstream { status: 502, cause: cause.into(), retry_after: None }
    }
}

impl From<llm::Error> for RouteError {
    fn from(error: llm::Error) -> Self {
        match error {
            llm::Error::Cancelled => Self::Cancelled,
            llm::Error::DoesNotFit { prompt_tokens, context_tokens } => {
                Self::DoesNotFit { prompt_tokens, context_tokens }
            }
            llm::Error::Failed(cause) => Self::Internal(cause),
        }
    }
}
