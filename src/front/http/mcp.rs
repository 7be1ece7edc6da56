//! The `/mcp` route.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};

use super::body;
use super::error::ApiError;
use crate::app::{Daemon, Service};
use crate::front::mcp::Front;

/// Streamable HTTP without sessions, so that a host leaves nothing in memory and survives a restart.
pub async fn route(State(daemon): State<Arc<Daemon>>, request: Request) -> Result<Response, ApiError> {
    let (head, rest) = request.into_parts();
    let bytes = body::bytes(Request::from_parts(head.clone(), rest)).await?;
    let Service { served, model, options, meter, .. } = &daemon.service;
    let _busy = meter.begin();
    let front = Front { served: served.clone(), planner: model.planner.clone(), options: options.clone() };
    // The guard has checked `Host` and `Origin`, by the rules of every other route.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true);
    let sessions = Arc::new(NeverSessionManager::default());
    let service = StreamableHttpService::new(move || Ok(front.clone()), sessions, config);
    Ok(service.handle(Request::from_parts(head, axum::body::Body::from(bytes))).await.into_response())
}
