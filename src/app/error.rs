//! Why a request that reached the app got no reply.

use crate::router::{Answer, RouteError};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Route(#[from] RouteError),
    #[error("the server is busy with {0} requests; try again shortly")]
    Busy(usize),
    #[error("the server is shutting down")]
    Stopping,
    /// Calls were run before it failed. `so_far` records them.
    #[error("{message}")]
    AfterCalls { message: String, so_far: Box<Answer> },
}

impl Error {
    /// The deadline has passed, or the client has left.
    pub const CANCELLED: Self = Self::Route(RouteError::Cancelled);

    /// For use with `map_err`: the request is at fault.
    pub fn bad_request(cause: impl std::fmt::Display) -> Self {
        RouteError::BadRequest(format!("{cause:#}")).into()
    }

    pub fn panicked() -> Self {
        anyhow::anyhow!("the request met a bug in shortlist; the server's stderr has the details").into()
    }
}

impl From<anyhow::Error> for Error {
    fn from(cause: anyhow::Error) -> Self {
        RouteError::Internal(cause).into()
    }
}
