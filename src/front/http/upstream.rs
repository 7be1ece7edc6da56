//! What the daemon has in place of a model when `--upstream` names a server.

use std::time::Duration;

use axum::http::StatusCode;

use super::error::ApiError;
use super::warm_up::Room;
use super::worker::Worker;
use super::{Gateway, Loaded, Model};
use crate::callers::upstream::{Error, Upstream};

/// Home Assistant waits five seconds for the list of models.
const LIST_TIME: Duration = Duration::from_secs(3);

/// The model is named `upstream`. A request for that name gets the configured model, or the server's first.
pub fn stand_in(upstream: &Upstream) -> Loaded {
    let model = Model { name: "upstream".into(), device: "upstream".into(), bytes: 0 };
    (model, Room { memory_tokens: 0, disk_tokens: 0 }, Worker::without_model(), upstream.planner().clone())
}

impl Gateway {
    /// Those of the upstream server while it answers, and otherwise our own.
    pub(super) async fn model_names(&self) -> Vec<String> {
        if let Some(upstream) = &self.upstream
            && let Ok(Ok(names)) = tokio::time::timeout(LIST_TIME, upstream.models()).await
        {
            return names;
        }
        vec![self.model.name.clone()]
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        let (status, retry_after) = match error {
            Error::Route(error) => return error.into(),
            Error::Refused { status, retry_after, .. }
                if status.is_client_error() || status.is_server_error() =>
            {
                (status, retry_after)
            }
            Error::Refused { .. } | Error::Faulty(_) => (StatusCode::BAD_GATEWAY, None),
            Error::Silent(_) => (StatusCode::GATEWAY_TIMEOUT, None),
        };
        Self::Upstream { status, message, retry_after }
    }
}
