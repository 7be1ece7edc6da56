//! Talks HTTP to the server, within limits on time and size.

use reqwest::header::RETRY_AFTER;
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::settings::Settings;
use crate::base::{http, text};
use crate::router::RouteError;

pub const MAX_BODY_BYTES: usize = 16 << 20;
const MAX_MESSAGE_BYTES: usize = 1000;

pub struct Client {
    client: reqwest::Client,
    /// Ends in the API's prefix, such as `/v1`.
    base: Url,
    key: Option<String>,
    settings: Settings,
    first_model: OnceCell<String>,
    is_ollama: OnceCell<bool>,
}

impl Client {
    pub fn new(base: Url, settings: &Settings) -> anyhow::Result<Self> {
        let (client, key) = (http::client(&base)?, settings.key()?);
        Ok(Self {
            client,
            base,
            key,
            settings: settings.clone(),
            first_model: OnceCell::new(),
            is_ollama: OnceCell::new(),
        })
    }

    pub fn origin(&self) -> String {
        self.base.origin().ascii_serialization()
    }

    /// The configured model, or else those that the server lists.
    pub async fn models(&self) -> Result<Vec<String>, RouteError> {
        if let Some(model) = &self.settings.model {
            return Ok(vec![model.clone()]);
        }
        let response = self.send(self.client.get(self.url("models"))).await?;
        let list: Value = serde_json::from_slice(&self.read(response).await?).unwrap_or_default();
        let listed = list["data"].as_array().into_iter().flatten();
        let models: Vec<_> = listed.filter_map(|model| model["id"].as_str().map(String::from)).collect();
        match models.is_empty() {
            true => Err(RouteError::bad_gateway("lists no model; name one with --upstream-model")),
            false => Ok(models),
        }
    }

    /// The configured model, or else the one that the request names, or else the server's first.
    pub async fn model(&self, named: Option<&str>) -> Result<String, RouteError> {
        match self.settings.model.as_deref().or(named) {
            Some(model) => Ok(model.into()),
            None => self
                .first_model
                .get_or_try_init(async || Ok(self.models().await?.swap_remove(0)))
                .await
                .cloned(),
        }
    }

    /// Only Ollama has this route beside `/v1`. The first answer of a server that is up is remembered.
    pub async fn is_ollama(&self) -> Result<bool, RouteError> {
        let ask = async || {
            let response = self.reach(self.client.get(self.url("../api/version"))).await?;
            if response.status().is_server_error() {
                return Err(None);
            }
            let body: Value = serde_json::from_slice(&self.read(response).await?).unwrap_or_default();
            Ok(body["version"].is_string() && body["shortlist"].is_null())
        };
        self.is_ollama.get_or_try_init(ask).await.copied().or_else(|error| error.map_or(Ok(false), Err))
    }

    pub async fn chat(&self, body: &Value) -> Result<Response, RouteError> {
        self.send(self.client.post(self.url("chat/completions")).json(body)).await
    }

    fn url(&self, route: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{route}", self.base.path()));
        url
    }

    async fn reach(&self, mut request: RequestBuilder) -> Result<Response, RouteError> {
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        let unreachable = |error| faulty(&format!("cannot be reached at {}", self.origin()), error);
        self.patiently(request.send()).await?.map_err(unreachable)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, RouteError> {
        let response = self.reach(request).await?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let retry_after =
            response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let body = self.read(response).await.unwrap_or_default();
        let body = serde_json::from_slice(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into());
        Err(self.refusal(status, &body, retry_after))
    }

    pub async fn read(&self, mut response: Response) -> Result<Vec<u8>, RouteError> {
        let mut body = Vec::new();
        while let Some(chunk) =
            self.patiently(response.chunk()).await?.map_err(|error| faulty("broke off", error))?
        {
            body.extend(chunk);
            if body.len() > MAX_BODY_BYTES {
                return Err(RouteError::bad_gateway(format!("sent more than {MAX_BODY_BYTES} bytes")));
            }
        }
        Ok(body)
    }

    pub async fn patiently<T>(&self, future: impl Future<Output = T>) -> Result<T, RouteError> {
        let limit = self.settings.timeout();
        tokio::time::timeout(limit, future).await.map_err(|_| {
            let cause = format!("sent nothing for {} s (--upstream-timeout)", limit.as_secs());
            RouteError::Upstream { status: StatusCode::GATEWAY_TIMEOUT.into(), cause, retry_after: None }
        })
    }

    /// The server's own error, to be passed on. Its body may have any server's shape, and may quote our key.
    pub fn refusal(&self, status: StatusCode, body: &Value, retry_after: Option<u64>) -> RouteError {
        let places = [&body["error"]["message"], &body["error"], &body["message"], &body["detail"], body];
        let message =
            places.iter().find_map(|place| place.as_str()).map_or_else(|| body.to_string(), String::from);
        let message = self.key.iter().fold(message, |message, key| message.replace(key, "[hidden]"));
        let message = text::head(message.trim(), MAX_MESSAGE_BYTES).replace(char::is_control, " ");
        let cause = format!("answered {status}: {message}");
        match status.is_client_error() || status.is_server_error() {
            true => RouteError::Upstream { status: status.into(), cause, retry_after },
            false => RouteError::bad_gateway(cause),
        }
    }
}

/// The URL is left out, since it may hold a password.
pub fn faulty(what: &str, error: reqwest::Error) -> RouteError {
    RouteError::bad_gateway(format!("{what}: {}", anyhow::Error::from(error.without_url()).root_cause()))
}
