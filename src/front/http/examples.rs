//! `/v1/examples`: corrections, in the store that the command line uses. The next request follows them.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};

use super::body::Body;
use super::error::{ApiError, JsonReply};
use crate::app::{Daemon, Error};
use crate::policy::corrections::{self, Correction};

pub async fn list(State(daemon): State<Arc<Daemon>>) -> JsonReply {
    blocking(&daemon, || Ok(json!({"examples": corrections::list()?}))).await
}

/// The tool must be a served one or among the body's `tools`, unless there are neither.
pub async fn add(State(daemon): State<Arc<Daemon>>, body: Body) -> JsonReply {
    let correction = Correction::deserialize(&body.fields).map_err(ApiError::bad)?;
    let served = daemon.service.served.current().all.source().clone();
    blocking(&daemon, move || {
        let joined = body.tools.map(|list| list.joined(&served)).transpose().map_err(Error::bad_request)?;
        let catalog = joined.as_ref().map_or(&*served, |(catalog, _)| catalog);
        let catalog = Some(catalog).filter(|catalog| !catalog.is_empty());
        let correction = correction.checked(catalog).map_err(Error::bad_request)?;
        corrections::add(correction.clone())?;
        Ok(json!({"added": correction}))
    })
    .await
}

pub async fn remove(State(daemon): State<Arc<Daemon>>, body: Body) -> JsonReply {
    let text =
        body.fields["text"].as_str().ok_or(ApiError::bad("`text` must be the request to forget"))?.to_owned();
    blocking(&daemon, move || Ok(json!({"removed": corrections::remove(&text)?}))).await
}

async fn blocking(
    daemon: &Daemon,
    work: impl FnOnce() -> Result<Value, Error> + Send + 'static,
) -> JsonReply {
    Ok(Json(daemon.lookups.enter()?.blocking(|_| work()).await?))
}
