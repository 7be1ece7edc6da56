//! Why a prompt was not answered.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the request was cancelled")]
    Cancelled,
    #[error("the prompt takes {prompt_tokens} tokens, which does not fit a context of {context_tokens}")]
    DoesNotFit { prompt_tokens: usize, context_tokens: usize },
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}
