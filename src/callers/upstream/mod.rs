//! Plans a menu on this device, and has an OpenAI-compatible server run it.
//!
//! Only a vocabulary is loaded, and nothing is kept between requests. The server's calls are held to the
//! same rule as a local model's: they name an offered tool and satisfy its schema.

mod body;
mod menu;
mod reply;
mod settings;

use std::sync::Arc;
use std::time::Instant;

use reqwest::header::RETRY_AFTER;
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;
use tokio::sync::OnceCell;

use self::reply::Reply;
pub use self::settings::Settings;
use crate::base::http;
use crate::base::text;
use crate::machine::measure::{self, Meter, Record, Remote};
use crate::router::{Answer, Planner, Request, RouteError, Toolbox};

const MAX_BODY_BYTES: usize = 16 << 20;
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It went wrong on this device.
    #[error(transparent)]
    Route(#[from] RouteError),
    /// The server's own error, to be passed on.
    #[error("the upstream server answered {status}: {message}")]
    Refused { status: StatusCode, message: String, retry_after: Option<u64> },
    #[error("the upstream server sent nothing for {0} s (--upstream-timeout)")]
    Silent(u64),
    /// It cannot be reached, or its reply cannot be used.
    #[error("the upstream server {0}")]
    Faulty(String),
}

pub struct Upstream {
    client: Client,
    /// Ends in the API's prefix, such as `/v1`.
    base: Url,
    key: Option<String>,
    settings: Settings,
    first_model: OnceCell<String>,
    planner: Arc<Planner>,
    meter: Meter,
}

impl Upstream {
    /// Does not contact the server, which may start later.
    pub fn new(base: Url, settings: &Settings, planner: Arc<Planner>, meter: Meter) -> anyhow::Result<Self> {
        let (client, key) = (http::client(&base)?, settings.key()?);
        Ok(Self {
            client,
            base,
            key,
            settings: settings.clone(),
            first_model: OnceCell::new(),
            planner,
            meter,
        })
    }

    pub fn planner(&self) -> &Arc<Planner> {
        &self.planner
    }

    /// The configured model, or else those that the server lists.
    pub async fn models(&self) -> Result<Vec<String>, Error> {
        if let Some(model) = &self.settings.model {
            return Ok(vec![model.clone()]);
        }
        let response = self.send(self.client.get(self.url("models"))).await?;
        let list: Value = serde_json::from_slice(&self.read(response).await?).unwrap_or_default();
        let listed = list["data"].as_array().into_iter().flatten();
        let models: Vec<_> = listed.filter_map(|model| model["id"].as_str().map(String::from)).collect();
        match models.is_empty() {
            true => Err(Error::Faulty("lists no model; name one with --upstream-model".into())),
            false => Ok(models),
        }
    }

    /// Answers with `model`, unless one is configured. Dropping the future hangs up on the server.
    pub async fn answer(
        &self,
        toolbox: Arc<Toolbox>,
        request: Request,
        model: Option<&str>,
        on_text: &(dyn Fn(&str) + Sync),
    ) -> Result<Answer, Error> {
        let (started, cpu, span) = (Instant::now(), measure::cpu_time(), self.meter.begin());
        let (planner, catalog) = (self.planner.clone(), toolbox.catalog().clone());
        let planning = move || menu::plan(&planner, &toolbox, &request).map(|plan| (plan, request));
        let (plan, request) = tokio::task::spawn_blocking(planning)
            .await
            .map_err(|panic| RouteError::Internal(panic.into()))??;
        let retrieval = started.elapsed();
        let model = match self.settings.model.as_deref().or(model) {
            Some(model) => model,
            None => {
                self.first_model
                    .get_or_try_init(async || self.models().await.map(|mut all| all.swap_remove(0)))
                    .await?
            }
        };
        let body = body::chat(model, &catalog, &plan.menu, &request);
        let response = self.send(self.client.post(self.url("chat/completions")).json(&body)).await?;
        let mut reply = Reply::default();
        reply.receive(self, response, on_text).await?;
        let mut record = Record {
            id: uuid::Uuid::new_v4().simple().to_string(),
            model: model.into(),
            device: "upstream".into(),
            call_format: "openai".into(),
            upstream: Some(Remote::at(self.base.origin().ascii_serialization())),
            ..Record::default()
        };
        let (calls, text) = reply.finish(&catalog, &plan.menu, &request.options, &mut record)?;
        plan.describe(&catalog, &mut record);
        let reading = span.end();
        record.latency_ms.retrieval = measure::millis(retrieval);
        record.latency_ms.total = measure::millis(started.elapsed());
        record.cpu_ms = measure::millis(measure::cpu_time().saturating_sub(cpu));
        record.energy = reading.provisional();
        Ok(Answer { calls, text, record, reading: Some(reading) })
    }

    fn url(&self, route: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{route}", self.base.path()));
        url
    }

    async fn send(&self, mut request: RequestBuilder) -> Result<Response, Error> {
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        let response =
            self.patiently(request.send()).await?.map_err(|error| faulty("cannot be reached", error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let retry_after =
            response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let body = self.read(response).await.unwrap_or_default();
        let body = serde_json::from_slice(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into());
        Err(Error::Refused { status, message: self.message(&body), retry_after })
    }

    async fn read(&self, mut response: Response) -> Result<Vec<u8>, Error> {
        let mut body = Vec::new();
        while let Some(chunk) =
            self.patiently(response.chunk()).await?.map_err(|error| faulty("broke off", error))?
        {
            body.extend(chunk);
            if body.len() > MAX_BODY_BYTES {
                return Err(Error::Faulty(format!("sent more than {MAX_BODY_BYTES} bytes")));
            }
        }
        Ok(body)
    }

    async fn patiently<T>(&self, future: impl Future<Output = T>) -> Result<T, Error> {
        let limit = self.settings.timeout();
        tokio::time::timeout(limit, future).await.map_err(|_| Error::Silent(limit.as_secs()))
    }

    /// The words of an error body in any server's shape, without our key.
    fn message(&self, body: &Value) -> String {
        let places = [&body["error"]["message"], &body["error"], &body["message"], &body["detail"], body];
        let message =
            places.iter().find_map(|place| place.as_str()).map_or_else(|| body.to_string(), String::from);
        let message = self.key.iter().fold(message, |message, key| message.replace(key, "[hidden]"));
        text::head(message.trim(), MAX_MESSAGE_BYTES).replace(char::is_control, " ")
    }
}

/// The URL is left out, since it may hold a password.
fn faulty(what: &str, error: reqwest::Error) -> Error {
    Error::Faulty(format!("{what}: {}", anyhow::Error::from(error.without_url()).root_cause()))
}
