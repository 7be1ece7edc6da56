//! `/v1/examples`: corrections, in the store that the command line uses. The next request follows them.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};

use super::body::Body;
use super::error::ApiError;
use crate::app::{Daemon, Error};
use crate::policy::{Correction, Corrections};

type Reply = Result<Json<Value>, ApiError>;

pub async fn list(State(daemon): State<Arc<Daemon>>) -> Reply {
    with_store(&daemon, |store| Ok(json!({"examples": store.list()?}))).await
}

/// The tool must be a served one or among the body's `tools`, unless there are neither.
pub async fn add(State(daemon): State<Arc<Daemon>>, body: Body) -> Reply {
    let correction = Correction::deserialize(&body.fields).map_err(ApiError::bad)?;
    let served = daemon.service.served.current().all.source().clone();
    with_store(&daemon, move |store| {
        let joined = body.tools.map(|list| list.joined(&served)).transpose().map_err(Error::bad_request)?;
        let catalog = joined.as_ref().map_or(&*served, |(catalog, _)| catalog);
        let correction = correction
            .checked(Some(catalog).filter(|catalog| !catalog.is_empty()))
            .map_err(Error::bad_request)?;
        store.add(correction.clone())?;
        Ok(json!({"added": correction}))
    })
    .await
}

pub async fn remove(State(daemon): State<Arc<Daemon>>, body: Body) -> Reply {
    let text =
        body.fields["text"].as_str().ok_or(ApiError::bad("`text` must be the request to forget"))?.to_owned();
    with_store(&daemon, move |store| Ok(json!({"removed": store.remove(&text)?}))).await
}

async fn with_store(
    daemon: &Daemon,
    work: impl FnOnce(Corrections) -> Result<Value, Error> + Send + 'static,
) -> Reply {
    Ok(Json(daemon.lookups.admit()?.blocking(|_| work(Corrections::in_state_dir())).await?))
}
