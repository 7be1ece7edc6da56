//! Gathers the server's reply, passes on its text as it comes, and checks its calls.

use futures_util::StreamExt;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Response, StatusCode};
use serde_json::Value;
use sse_stream::SseStream;

use super::body::wire_name;
use super::{Error, MAX_BODY_BYTES, MAX_MESSAGE_BYTES, Upstream};
use crate::base::text;
use crate::catalog::{self, Catalog};
use crate::chat::Call;
use crate::machine::measure::{Finish, Prefix, Record};
use crate::router::{Menu, Options, ToolChoice};

/// A token arrives in about 250 bytes of framing.
const MAX_STREAM_BYTES: usize = 4 * MAX_BODY_BYTES;

#[derive(Default)]
pub struct Reply {
    text: String,
    calls: Vec<PartialCall>,
    finish_reason: Option<String>,
    usage: Value,
    /// Only llama-server sends these.
    timings: Value,
}

#[derive(Default)]
struct PartialCall {
    index: Option<u64>,
    id: Option<String>,
    name: String,
    arguments: String,
}

impl Reply {
    pub async fn receive(
        &mut self,
        upstream: &Upstream,
        response: Response,
        on_text: &(dyn Fn(&str) + Sync),
    ) -> Result<(), Error> {
        let kind = response.headers().get(CONTENT_TYPE);
        if kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream")) {
            self.stream(upstream, response, on_text).await?;
        } else {
            self.add(upstream, &upstream.read(response).await?, on_text)?;
        }
        match self.finish_reason {
            Some(_) => Ok(()),
            None => Err(Error::Faulty("ended its reply before it was complete".into())),
        }
    }

    async fn stream(
        &mut self,
        upstream: &Upstream,
        response: Response,
        on_text: &(dyn Fn(&str) + Sync),
    ) -> Result<(), Error> {
        let mut received = 0;
        let bounded = response.bytes_stream().map(move |chunk| {
            let chunk = chunk.map_err(|error| super::faulty("broke off", error))?;
            received += chunk.len();
            let endless = || Error::Faulty(format!("sent more than {MAX_STREAM_BYTES} bytes"));
            if received <= MAX_STREAM_BYTES { Ok(chunk) } else { Err(endless()) }
        });
        let mut events = SseStream::from_bytes_stream(bounded).boxed();
        while let Some(event) = upstream.patiently(events.next()).await? {
            match event.map_err(stream_error)?.data.as_deref().map(str::trim) {
                Some("[DONE]") => break,
                Some("") | None => {}
                Some(data) => self.add(upstream, data.as_bytes(), on_text)?,
            }
        }
        Ok(())
    }

    /// Takes one chunk of a stream, or a whole reply.
    fn add(&mut self, upstream: &Upstream, json: &[u8], on_text: &dyn Fn(&str)) -> Result<(), Error> {
        let chunk: Value = serde_json::from_slice(json).map_err(|_| {
            Error::Faulty("did not answer with JSON; is --upstream an OpenAI-compatible API?".into())
        })?;
        if !chunk["error"].is_null() {
            let code = chunk["error"]["code"]
                .as_u64()
                .and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
            let status = code.unwrap_or(StatusCode::BAD_GATEWAY);
            return Err(Error::Refused { status, message: upstream.message(&chunk), retry_after: None });
        }
        let choice = &chunk["choices"][0];
        let delta = choice.get("delta").unwrap_or(&choice["message"]);
        if let Some(text) =
            delta["content"].as_str().or(delta["refusal"].as_str()).filter(|text| !text.is_empty())
        {
            on_text(text);
            self.text += text;
        }
        delta["tool_calls"].as_array().into_iter().flatten().for_each(|part| self.add_call(part));
        if let Some(reason) = choice["finish_reason"].as_str() {
            self.finish_reason = Some(reason.into());
        }
        for (kept, key) in [(&mut self.usage, "usage"), (&mut self.timings, "timings")] {
            if chunk[key].is_object() {
                *kept = chunk[key].clone();
            }
        }
        Ok(())
    }

    /// Some servers give every call the index 0, so a new id starts a new call too.
    fn add_call(&mut self, part: &Value) {
        let (index, id) = (part["index"].as_u64(), part["id"].as_str().filter(|id| !id.is_empty()));
        let continues =
            |call: &PartialCall| call.index == index && id.is_none_or(|id| call.id.as_deref() == Some(id));
        let position = self.calls.iter().rposition(continues).unwrap_or_else(|| {
            self.calls.push(PartialCall { index, id: id.map(String::from), ..PartialCall::default() });
            self.calls.len() - 1
        });
        let (call, function) = (&mut self.calls[position], &part["function"]);
        call.name.extend(function["name"].as_str().filter(|name| *name != call.name));
        match &function["arguments"] {
            Value::Null => {}
            Value::String(text) => call.arguments += text,
            whole => call.arguments = whole.to_string(),
        }
    }

    /// The checked calls and the text. Fills in the record with what the server reported.
    pub fn finish(
        self,
        catalog: &Catalog,
        menu: &Menu,
        options: &Options,
        record: &mut Record,
    ) -> Result<(Vec<Call>, String), Error> {
        self.report(record);
        if self.finish_reason.as_deref() == Some("length") {
            record.finish = Finish::Length;
            if !self.calls.is_empty() {
                record.warnings.push("a call was cut off at the token limit, so none is returned".into());
            }
            return Ok((Vec::new(), self.text));
        }
        let mut calls: Vec<_> =
            self.calls.iter().map(|call| call.checked(catalog, menu)).collect::<Result<_, _>>()?;
        calls.truncate(if options.parallel_calls { usize::MAX } else { 1 });
        if !calls.is_empty() {
            record.finish = Finish::ToolCalls;
        } else if matches!(options.tool_choice, ToolChoice::Required | ToolChoice::Named(_)) {
            return Err(Error::Faulty("answered in text, though a call was required".into()));
        } else if let Some(schema) = &options.format {
            let reply = serde_json::from_str(&self.text).map_err(|error| error.to_string());
            let broken = |cause| Error::Faulty(format!("broke the response format: {cause}"));
            reply.and_then(|reply| catalog::validate(schema, &reply)).map_err(broken)?;
        }
        Ok((calls, self.text))
    }

    fn report(&self, record: &mut Record) {
        let count = |value: &Value| value.as_u64().map(|count| count.min(u32::MAX.into()) as usize);
        let (usage, timings) = (&self.usage, &self.timings);
        if count(&usage["prompt_tokens"]).is_none() {
            record.warnings.push("the upstream server reported no token counts".into());
        }
        record.prompt_tokens = count(&usage["prompt_tokens"]).unwrap_or(0);
        record.completion_tokens = count(&usage["completion_tokens"]).unwrap_or(0);
        let cached = count(&usage["prompt_tokens_details"]["cached_tokens"]).or(count(&timings["cache_n"]));
        record.cached_tokens = cached.unwrap_or(0);
        record.evaluated_tokens =
            record.prompt_tokens.saturating_sub(record.cached_tokens) + record.completion_tokens;
        record.prefix =
            if 2 * record.cached_tokens > record.prompt_tokens { Prefix::Warm } else { Prefix::Cold };
        record.latency_ms.prefill = timings["prompt_ms"].as_f64().unwrap_or(0.0);
        record.latency_ms.decode = timings["predicted_ms"].as_f64().unwrap_or(0.0);
    }
}

impl PartialCall {
    fn checked(&self, catalog: &Catalog, menu: &Menu) -> Result<Call, Error> {
        let Some(entry) = menu.entries.iter().find(|entry| wire_name(&entry.shown.name) == self.name) else {
            let name = text::head(&self.name, MAX_MESSAGE_BYTES);
            return Err(Error::Faulty(format!("called {name:?}, which it was not offered")));
        };
        let tool = &catalog.tools()[entry.tool];
        let broken = |cause| Error::Faulty(format!("made a call of {tool} that breaks its schema: {cause}"));
        let text = if self.arguments.trim().is_empty() { "{}" } else { &self.arguments };
        let arguments = serde_json::from_str(text).map_err(|error| broken(error.to_string()))?;
        tool.validate(&arguments).map_err(broken)?;
        Ok(Call { name: tool.name.clone(), server: tool.server.clone(), arguments })
    }
}

fn stream_error(error: sse_stream::Error) -> Error {
    match error {
        sse_stream::Error::Body(cause) => {
            cause.downcast().map_or_else(|other| Error::Faulty(other.to_string()), |own| *own)
        }
        other => Error::Faulty(format!("sent a malformed stream: {other}")),
    }
}
