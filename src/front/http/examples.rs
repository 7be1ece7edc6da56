//! `/v1/examples`: corrections, in the store that the command line uses. The next request follows them.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};

use super::body::Body;
use super::error::ApiError;
use super::{Gateway, tools};
use crate::policy::{Correction, Corrections};

type Reply = Result<Json<Value>, ApiError>;

pub async fn list(State(gateway): State<Arc<Gateway>>) -> Reply {
    with_store(&gateway, |store| Ok(json!({"examples": store.list().map_err(failed)?}))).await
}

/// The tool must be a served one or among the body's `tools`, unless there are neither.
pub async fn add(State(gateway): State<Arc<Gateway>>, body: Body) -> Reply {
    let correction = Correction::deserialize(&body.fields).map_err(ApiError::bad)?;
    let served = gateway.tools.served().source().clone();
    with_store(&gateway, move |store| {
        let joined =
            body.tools.map(|list| tools::joined(&list, &served)).transpose().map_err(ApiError::bad)?;
        let catalog = joined.as_ref().map_or(&*served, |(catalog, _)| catalog);
        let correction =
            correction.checked(Some(catalog).filter(|catalog| !catalog.is_empty())).map_err(ApiError::bad)?;
        store.add(correction.clone()).map_err(failed)?;
        Ok(json!({"added": correction}))
    })
    .await
}

pub async fn remove(State(gateway): State<Arc<Gateway>>, body: Body) -> Reply {
    let text =
        body.fields["text"].as_str().ok_or(ApiError::bad("`text` must be the request to forget"))?.to_owned();
    with_store(&gateway, move |store| Ok(json!({"removed": store.remove(&text).map_err(failed)?}))).await
}

async fn with_store(
    gateway: &Gateway,
    work: impl FnOnce(Corrections) -> Result<Value, ApiError> + Send + 'static,
) -> Reply {
    gateway.lookups.admit()?.blocking(|_| work(Corrections::in_state_dir())).await.map(Json)
}

fn failed(error: anyhow::Error) -> ApiError {
    ApiError::Internal(format!("{error:#}"))
}
