//! Gathers the server's reply, and passes on its text as it comes.

use futures_util::StreamExt;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Response, StatusCode};
use serde_json::{Value, json};
use sse_stream::SseStream;

use super::body::wire_name;
use super::client::{Client, MAX_BODY_BYTES, faulty};
use crate::router::{Control, Menu, Prefix, Proposal, ProposedCall, Record, RouteError};

/// A token arrives in about 250 bytes of framing.
const MAX_STREAM_BYTES: usize = 4 * MAX_BODY_BYTES;

#[derive(Default)]
pub struct Reply {
    text: String,
    calls: Vec<PartialCall>,
    finish_reason: Option<String>,
    has_reasoned: bool,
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
        client: &Client,
        response: Response,
        control: &mut Control<'_>,
    ) -> Result<Self, RouteError> {
        let (mut reply, kind) = (Self::default(), response.headers().get(CONTENT_TYPE));
        if kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream")) {
            reply.stream(client, response, control).await?;
        } else {
            reply.add(client, &client.read(response).await?, control)?;
        }
        match reply.finish_reason {
            Some(_) => Ok(reply),
            None => Err(RouteError::bad_gateway("ended its reply before it was complete")),
        }
    }

    async fn stream(
        &mut self,
        client: &Client,
        response: Response,
        control: &mut Control<'_>,
    ) -> Result<(), RouteError> {
        let mut received = 0;
        let bounded = response.bytes_stream().map(move |chunk| {
            let chunk = chunk.map_err(|error| faulty("broke off", error))?;
            received += chunk.len();
            let endless = || RouteError::bad_gateway(format!("sent more than {MAX_STREAM_BYTES} bytes"));
            if received <= MAX_STREAM_BYTES { Ok(chunk) } else { Err(endless()) }
        });
        let mut events = SseStream::from_bytes_stream(bounded).boxed();
        while let Some(event) = client.patiently(events.next()).await? {
            match event.map_err(stream_error)?.data.as_deref().map(str::trim) {
                Some("[DONE]") => break,
                Some("") | None => {}
                Some(data) => self.add(client, data.as_bytes(), control)?,
            }
        }
        Ok(())
    }

    /// Takes one chunk of a stream, or a whole reply.
    fn add(&mut self, client: &Client, json: &[u8], control: &mut Control) -> Result<(), RouteError> {
        let chunk: Value = serde_json::from_slice(json).map_err(|_| {
            RouteError::bad_gateway("did not answer with JSON; is --upstream an OpenAI-compatible API?")
        })?;
        if !chunk["error"].is_null() {
            let code = chunk["error"]["code"]
                .as_u64()
                .and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
            let status = code.unwrap_or(StatusCode::BAD_GATEWAY);
            return Err(client.refusal(status, &chunk, None));
        }
        let choice = &chunk["choices"][0];
        let delta = choice.get("delta").unwrap_or(&choice["message"]);
        if let Some(text) =
            delta["content"].as_str().or(delta["refusal"].as_str()).filter(|text| !text.is_empty())
        {
            control.send(text);
            self.text += text;
        }
        let is_written = |key: &&str| delta[key].as_str().is_some_and(|text| !text.is_empty());
        self.has_reasoned |= ["reasoning", "reasoning_content"].iter().any(is_written);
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

    /// Reads the text as a call's `name` and `arguments`, unless the server has read it so already.
    pub fn text_as_call(mut self) -> Self {
        let function: Value = serde_json::from_str(&std::mem::take(&mut self.text)).unwrap_or_default();
        if self.calls.is_empty() && function["name"].is_string() {
            self.add_call(&json!({"function": function}));
        }
        self
    }

    /// The reply, with the figures that the server reported.
    pub fn proposal(self, menu: &Menu) -> Proposal {
        let calls = self.calls.iter().map(|call| call.proposed(menu)).collect();
        let mut proposal = Proposal { calls, ..Proposal::default() };
        self.report(&mut proposal.record);
        proposal.note_menu(menu, proposal.record.prompt_tokens);
        if self.finish_reason.as_deref() == Some("length") {
            proposal.note_cut_off(!self.calls.is_empty());
            if self.has_reasoned && self.text.is_empty() {
                proposal.record.warnings.push("the upstream model spent the token limit on thinking".into());
            }
        }
        Proposal { text: Some(self.text), ..proposal }
    }

    fn report(&self, record: &mut Record) {
        let count = |value: &Value| value.as_u64().map(|count| count.min(u32::MAX.into()) as usize);
        let (usage, timings) = (&self.usage, &self.timings);
        let cached = count(&usage["prompt_tokens_details"]["cached_tokens"]).or(count(&timings["cache_n"]));
        if count(&usage["prompt_tokens"]).is_none() {
            record.warnings.push("the upstream server reported no token counts".into());
        } else if cached.is_none() {
            record
                .warnings
                .push("the upstream server did not say what it had cached, so that counts as 0".into());
        }
        record.call_format = "openai".into();
        record.prompt_tokens = count(&usage["prompt_tokens"]).unwrap_or(0);
        record.completion_tokens = count(&usage["completion_tokens"]).unwrap_or(0);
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
    /// A name or arguments that make no sense stay as they were written, for `admit` to refuse.
    fn proposed(&self, menu: &Menu) -> ProposedCall {
        let mut labels = menu.entries.iter().map(|entry| &entry.definition.name);
        let name = labels.find(|label| wire_name(label) == self.name).unwrap_or(&self.name).clone();
        let text = if self.arguments.trim().is_empty() { "{}" } else { &self.arguments };
        let arguments = serde_json::from_str(text).unwrap_or_else(|_| text.into());
        ProposedCall { name, arguments, ..ProposedCall::default() }
    }
}

fn stream_error(error: sse_stream::Error) -> RouteError {
    match error {
        sse_stream::Error::Body(cause) => {
            cause.downcast().map_or_else(|other| RouteError::bad_gateway(other.to_string()), |own| *own)
        }
        other => RouteError::bad_gateway(format!("sent a malformed stream: {other}")),
    }
}
