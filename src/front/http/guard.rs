//! What stands before every route: the checks of `Host`, `Origin` and the key, and a net for panics.

use std::net::IpAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use subtle::ConstantTimeEq;

use super::dashboard;
use super::error::ApiError;
use crate::app::{Daemon, Error, ServeSettings};
use crate::base::digest::Digest;
use crate::base::text::{head, read_text};

const MAX_KEY_FILE_BYTES: u64 = 4096;
/// How much of a refused header an error repeats.
const QUOTED_BYTES: usize = 256;

pub struct Guard {
    /// A digest, so that comparing takes the same time for a guess of any length.
    key: Option<Digest>,
    hosts: Vec<String>,
    origins: Vec<String>,
}

impl Guard {
    pub fn new(settings: &ServeSettings) -> Result<Self> {
        let read_key = |path: &std::path::PathBuf| {
            let text = read_text(path, MAX_KEY_FILE_BYTES)?;
            let key = text.trim();
            ensure!(
                !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()),
                "{} must hold one key of printable ASCII, without spaces",
                path.display()
            );
            Ok(Digest::of([key]))
        };
        let own = sysinfo::System::host_name().into_iter().flat_map(|name| [format!("{name}.local"), name]);
        let hosts = own.chain(["localhost".into()]).chain(settings.allow_host.iter().cloned());
        Ok(Self {
            key: settings.api_key_file.as_ref().map(read_key).transpose()?,
            hosts: hosts.filter_map(|host| host_name(&host)).collect(),
            origins: settings.allow_origin.iter().map(|origin| origin.trim_end_matches('/').into()).collect(),
        })
    }

    /// A page can point its own domain at this machine, but then that domain is in `Host`.
    fn check_host(&self, host: &str) -> Result<(), ApiError> {
        let is_address = |name: &str| name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if host_name(host).is_some_and(|name| is_address(&name) || self.hosts.contains(&name)) {
            return Ok(());
        }
        let host = head(host, QUOTED_BYTES);
        Err(forbidden(format!("the host {host:?} is not allowed; --allow-host adds one")))
    }

    /// Checks `Host` and `Origin`. Returns the origin if it is a foreign one that is allowed.
    fn check_source(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>, ApiError> {
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        self.check_host(host)?;
        let Some(value) = headers.get(header::ORIGIN) else { return Ok(None) };
        let origin = value.to_str().unwrap_or_default();
        if self.origins.iter().any(|allowed| allowed.eq_ignore_ascii_case(origin)) {
            return Ok(Some(value.clone()));
        }
        let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        if authority.is_some_and(|authority| authority.eq_ignore_ascii_case(host)) {
            return Ok(None);
        }
        let origin = head(origin, QUOTED_BYTES);
        Err(forbidden(format!("the origin {origin:?} is not allowed; --allow-origin adds one")))
    }

    /// Without a key of our own any token passes, since clients send a dummy.
    fn check_key(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let Some(key) = &self.key else { return Ok(()) };
        let sent = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = sent.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
        let is_right = token.is_some_and(|token| Digest::of([token.trim()]).0.ct_eq(&key.0).into());
        if is_right { Ok(()) } else { Err(unauthorized()) }
    }
}

fn forbidden(message: String) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, "forbidden", message)
}

fn unauthorized() -> ApiError {
    let message = "this server needs its API key, sent as `Authorization: Bearer KEY`";
    let error = ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message);
    error.with_header(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))
}

fn host_name(host: &str) -> Option<String> {
    let authority: Authority = host.parse().ok().filter(|_| !host.contains('@'))?;
    Some(authority.host().trim_end_matches('.').to_ascii_lowercase())
}

pub async fn guard(
    State((guard, daemon)): State<(Arc<Guard>, Arc<Daemon>)>,
    request: Request,
    next: Next,
) -> Response {
    let uri = request.uri().clone();
    // This is how the dashboard learns that a key is needed.
    let is_probe = uri.path() == "/v1/stats" && !request.headers().contains_key(header::AUTHORIZATION);
    let (outcome, foreign) = match guard.check_source(request.headers()) {
        Err(error) => (Err(error), None),
        Ok(Some(origin)) if request.method() == Method::OPTIONS => (Ok(preflight(&request)), Some(origin)),
        Ok(foreign) => (serve(&guard, request, next).await, foreign),
    };
    let mut response = outcome.unwrap_or_else(IntoResponse::into_response);
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        if !is_probe || response.status() != StatusCode::UNAUTHORIZED {
            daemon.recorder.stats.count_error(error.code);
        }
        response = error.response(uri.path());
    }
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if let Some(origin) = foreign {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
    response
}

async fn serve(guard: &Guard, request: Request, next: Next) -> Result<Response, ApiError> {
    // Probes send no key, and neither does a browser that loads the page which asks for it.
    let path = request.uri().path();
    if path != "/health" && !dashboard::is_asset(path) {
        guard.check_key(request.headers())?;
    }
    AssertUnwindSafe(next.run(request)).catch_unwind().await.map_err(|_| Error::panicked().into())
}

fn preflight(request: &Request) -> Response {
    let mut response = StatusCode::NO_CONTENT.into_response();
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, DELETE"));
    if let Some(asked) = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
    }
    response
}
