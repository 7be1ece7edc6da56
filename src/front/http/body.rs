//! Reads a request's JSON body within its limits, and the fields that the protocols share.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::error::ApiError;
use crate::app::ToolList;
use crate::base::text::head;
use crate::llm::Sampling;
use crate::policy::Threshold;
use crate::router::{Options, Strategy};

pub const MAX_BODY_BYTES: usize = 4 << 20;
const BODY_TIME: Duration = Duration::from_secs(15);
const MAX_DEPTH: usize = 100;
/// Each takes about 100 bytes once parsed, and may be sent in two.
const MAX_VALUES: usize = 200_000;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;
const MAX_MODEL_BYTES: usize = 256;
/// The length of a reply when the request sets no limit.
const DEFAULT_MAX_TOKENS: usize = 1024;
/// Far beyond any context, and safe to add to.
pub const MAX_COUNT: f64 = 1e9;

/// A JSON object. Its tools stay text, since most lists have been seen before.
pub struct Body {
    pub fields: Value,
    pub tools: Option<ToolList>,
}

impl<S: Sync> FromRequest<S> for Body {
    type Rejection = ApiError;

    /// The content type is not checked: `curl -d` sends a wrong one, and the guard keeps web pages out.
    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        Self::parse(&bytes(request).await?).map_err(ApiError::bad)
    }
}

/// A body within the limits on size and time.
pub async fn bytes(request: Request) -> Result<Vec<u8>, ApiError> {
    tokio::time::timeout(BODY_TIME, read(request)).await.map_err(|_| {
        let message = format!("the request's body did not arrive within {} s", BODY_TIME.as_secs());
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "slow_body", message)
    })?
}

async fn read(request: Request) -> Result<Vec<u8>, ApiError> {
    let message = format!("the request's body is over the limit of {MAX_BODY_BYTES} bytes");
    let too_large = ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message);
    let length = request.headers().get(header::CONTENT_LENGTH).and_then(|n| n.to_str().ok()?.parse().ok());
    if length.is_some_and(|length: usize| length > 4 * MAX_BODY_BYTES) {
        return Err(too_large);
    }
    // A body a little over the limit is read to its end, or the client would get a reset, not the reason.
    let (mut chunks, mut bytes, mut total) = (request.into_body().into_data_stream(), Vec::new(), 0);
    while total <= 4 * MAX_BODY_BYTES
        && let Some(chunk) = chunks.next().await
    {
        let chunk = chunk.map_err(ApiError::bad)?;
        total += chunk.len();
        if total <= MAX_BODY_BYTES {
            bytes.extend_from_slice(&chunk);
        }
    }
    if total > MAX_BODY_BYTES { Err(too_large) } else { Ok(bytes) }
}

impl Body {
    fn parse(bytes: &[u8]) -> Result<Self> {
        let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
        check_shape(bytes)?;
        let mut raw: HashMap<String, &RawValue> =
            serde_json::from_slice(bytes).context("the body is not a JSON object")?;
        let tools = raw.remove("tools").map(|tools| ToolList::new(tools.get())).transpose()?.flatten();
        let parse = |(key, value): (String, &RawValue)| {
            let value: Value = serde_json::from_str(value.get()).with_context(|| format!("in `{key}`"))?;
            Ok((key, value))
        };
        Ok(Self { fields: Value::Object(raw.into_iter().map(parse).collect::<Result<_>>()?), tools })
    }

    /// The name to answer under. Any name is served by the one model.
    pub fn model(&self, loaded: &str) -> String {
        let named = self.fields["model"].as_str().filter(|name| !name.is_empty());
        head(named.unwrap_or(loaded), MAX_MODEL_BYTES).into()
    }

    /// The toolset that the request's `shortlist` object selects.
    pub fn toolset(&self) -> Result<Option<String>> {
        Option::deserialize(&self.fields["shortlist"]["toolset"]).context("in `shortlist.toolset`")
    }

    /// The daemon's options under the request's `shortlist` object, and whether that asks to compare.
    pub fn options(&self, defaults: &Options) -> Result<(Options, bool)> {
        #[derive(Default, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Extension {
            strategy: Option<Strategy>,
            budget: Option<Value>,
            top_k: Option<Value>,
            compare: Option<bool>,
            #[serde(default, deserialize_with = "Threshold::list")]
            min_confidence: Vec<Threshold>,
            #[serde(rename = "toolset")]
            _toolset: Option<String>,
        }
        let given = &self.fields["shortlist"];
        let extension =
            Option::<Extension>::deserialize(given).context("in `shortlist`")?.unwrap_or_default();
        let options = Options {
            strategy: extension.strategy.unwrap_or(defaults.strategy),
            budget: count(&extension.budget.unwrap_or_default(), "budget")?.or(defaults.budget),
            top_k: count(&extension.top_k.unwrap_or_default(), "top_k")?.or(defaults.top_k),
            min_confidence: defaults.min_confidence.clone().with(&extension.min_confidence),
            max_tokens: DEFAULT_MAX_TOKENS,
            ..defaults.clone()
        };
        Ok((options, extension.compare.unwrap_or(false)))
    }
}

/// Bounds what parsing can cost, before any is done.
fn check_shape(json: &[u8]) -> Result<()> {
    let (mut depth, mut values, mut in_string, mut escaped) = (0usize, 0usize, false, false);
    for &byte in json {
        match byte {
            _ if escaped => escaped = false,
            b'"' => in_string = !in_string,
            b'\\' => escaped = in_string,
            _ if in_string => {}
            b'[' | b'{' => {
                (depth, values) = (depth + 1, values + 1);
                ensure!(depth <= MAX_DEPTH, "the body is nested more than {MAX_DEPTH} levels deep");
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
    }
    ensure!(values <= MAX_VALUES, "the body holds more than {MAX_VALUES} values");
    Ok(())
}

pub fn flag(object: &Value, key: &str) -> Result<Option<bool>> {
    let value = &object[key];
    ensure!(value.is_null() || value.is_boolean(), "`{key}` must be true or false");
    Ok(value.as_bool())
}

pub fn number(object: &Value, key: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
    match object[key].as_f64() {
        None if object[key].is_null() => Ok(None),
        Some(number) if range.contains(&number) => Ok(Some(number)),
        _ => bail!("`{key}` must be a number from {} to {}", range.start(), range.end()),
    }
}

/// A positive whole number, which a form may have written as `8.0`.
pub fn count(value: &Value, name: &str) -> Result<Option<usize>> {
    match value.as_f64() {
        None if value.is_null() => Ok(None),
        Some(number) if number >= 1.0 && number.fract() == 0.0 => Ok(Some(number.min(MAX_COUNT) as usize)),
        _ => bail!("`{name}` must be a whole number above 0"),
    }
}

/// OpenAI, llama-server and Ollama give these settings the same names.
pub fn sampling(object: &Value) -> Result<Sampling> {
    let default = Sampling::default();
    let real = |key, range, default| anyhow::Ok(number(object, key, range)?.map_or(default, |n| n as f32));
    let seed = &object["seed"];
    ensure!(seed.is_null() || seed.is_number(), "`seed` must be a number");
    // A negative seed asks for a random one, and so does the largest in llama.cpp.
    let seed = seed.as_f64().filter(|&n| n >= 0.0).map(|n| seed.as_u64().unwrap_or(n as u64));
    Ok(Sampling {
        temperature: real("temperature", 0.0..=100.0, default.temperature)?,
        top_k: number(object, "top_k", -1.0..=MAX_COUNT)?.map_or(default.top_k, |k| k as u32),
        top_p: real("top_p", 0.0..=1.0, default.top_p)?,
        min_p: real("min_p", 0.0..=1.0, default.min_p)?,
        // Ollama's clients turn the penalty off with 0 as well as with 1.
        repeat_penalty: Some(real("repeat_penalty", 0.0..=10.0, 1.0)?).filter(|&p| p > 0.0).unwrap_or(1.0),
        frequency_penalty: real("frequency_penalty", -2.0..=2.0, default.frequency_penalty)?,
        presence_penalty: real("presence_penalty", -2.0..=2.0, default.presence_penalty)?,
        seed: seed.map(|n| (n % u64::from(u32::MAX)) as u32),
    })
}

pub fn stop(object: &Value) -> Result<Vec<String>> {
    let stops = texts(&object["stop"]).context("`stop` must be text or an array of texts")?;
    ensure!(
        stops.len() <= MAX_STOPS && stops.iter().all(|stop| stop.len() <= MAX_STOP_BYTES),
        "`stop` takes at most {MAX_STOPS} texts of {MAX_STOP_BYTES} bytes"
    );
    Ok(stops.into_iter().filter(|stop| !stop.is_empty()).collect())
}

/// Nothing, one text, or an array of them.
pub fn texts(value: &Value) -> Option<Vec<String>> {
    match value {
        Value::Null => Some(Vec::new()),
        Value::Array(items) => items.iter().map(|item| item.as_str().map(Into::into)).collect(),
        one => Some(vec![one.as_str()?.into()]),
    }
}

/// JSON for a line-based stream. Python's clients also split lines at these three characters.
pub fn one_line(value: &Value) -> String {
    let json = value.to_string();
    json.replace('\u{85}', "\\u0085").replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_real_nesting_counts(text in r#"[\[\]{}"\\,a]{0,300}"#, depth in MAX_DEPTH - 2..MAX_DEPTH + 2) {
            let nested = (1..depth).fold(json!(text), |inner, _| json!([text, inner]));
            let body = Body::parse(json!({"x": nested}).to_string().as_bytes());
            prop_assert_eq!(body.is_ok(), depth <= MAX_DEPTH);
        }
    }

    #[test]
    fn sampling_settings_are_read_or_named() {
        let read =
            sampling(&json!({"temperature": 0.5, "top_k": 5.0, "seed": 7, "repeat_penalty": 0})).unwrap();
        assert_eq!(read, Sampling { temperature: 0.5, top_k: 5, seed: Some(7), ..Sampling::default() });
        assert_eq!(sampling(&json!({"seed": -1, "top_p": null})).unwrap(), Sampling::default());
        assert!(sampling(&json!({"top_p": "high"})).unwrap_err().to_string().contains("`top_p`"));
    }
}
