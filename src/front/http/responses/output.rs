//! Words a reply as a response object, or as the events that build one.

use serde_json::{Value, json};

use crate::app::{ChatEvent, Event, Reply};
use crate::front::http::body::{self, Body};
use crate::front::http::chat;
use crate::front::http::error::ApiError;
use crate::router::Finish;

/// The fields of a request that its response repeats.
const REPEATED: [&str; 7] =
    ["instructions", "max_output_tokens", "metadata", "previous_response_id", "temperature", "text", "top_p"];

pub struct Output {
    /// The response while it is in progress.
    response: Value,
    message_id: String,
    /// The number of the next event.
    sequence: usize,
    /// Whether events have announced the message, which is then the first item.
    has_message: bool,
}

impl Output {
    pub fn new(id: &str, body: &Body, loaded_model: &str) -> Self {
        let fields = &body.fields;
        let tools = body.tools.as_ref().and_then(|list| serde_json::from_str(&list.json).ok());
        let mut response = json!({
            "id": format!("resp_{id}"),
            "object": "response",
            "created_at": jiff::Timestamp::now().as_second(),
            "model": body.model(loaded_model),
            "status": "in_progress",
            "output": [],
            "error": null,
            "incomplete_details": null,
            "usage": null,
            "parallel_tool_calls": fields["parallel_tool_calls"] != false,
            "tool_choice": if fields["tool_choice"].is_null() { json!("auto") } else { fields["tool_choice"].clone() },
            "tools": tools.unwrap_or(json!([])),
        });
        REPEATED.into_iter().for_each(|key| response[key] = fields[key].clone());
        Self { response, message_id: format!("msg_{id}"), sequence: 0, has_message: false }
    }

    pub fn id(&self) -> String {
        self.response["id"].as_str().unwrap_or_default().into()
    }

    pub fn whole(&self, reply: &Reply) -> Value {
        let (mut response, record) = (self.response.clone(), &reply.answer.record);
        let status = if record.finish == Finish::Length { "incomplete" } else { "completed" };
        let has_message = self.has_message || !reply.answer.text.is_empty() || reply.labels.is_empty();
        let message = has_message.then(|| self.message(status, json!([text_part(&reply.answer.text)])));
        let calls = reply.calls().map(|(id, name, arguments)| {
            json!({
                "type": "function_call",
                "id": id.replacen("call_", "fc_", 1),
                "call_id": id,
                "name": name,
                "arguments": arguments.to_string(),
                "status": "completed",
            })
        });
        response["status"] = status.into();
        response["output"] = message.into_iter().chain(calls).collect();
        if record.finish == Finish::Length {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["usage"] = json!({
            "input_tokens": record.prompt_tokens,
            // Writing to the cache is not counted apart from reading the prompt.
            "input_tokens_details": {"cached_tokens": record.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": record.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": record.prompt_tokens + record.completion_tokens,
        });
        response["shortlist"] = chat::report(reply);
        response
    }

    pub fn opening(&mut self) -> String {
        let fields = json!({"response": self.response});
        self.event("response.created", fields.clone()) + &self.event("response.in_progress", fields)
    }

    pub fn frames(&mut self, event: Event) -> String {
        match event {
            Ok(ChatEvent::Text(text)) => self.text(&text),
            Ok(ChatEvent::Preview(_)) => String::new(),
            Ok(ChatEvent::Done(reply)) => self.ending(&reply),
            Err(error) => self.failure(&error.into()),
        }
    }

    fn message(&self, status: &str, content: Value) -> Value {
        json!({"type": "message", "id": self.message_id, "role": "assistant", "status": status, "content": content})
    }

    fn text(&mut self, text: &str) -> String {
        let mut frames = String::new();
        if !std::mem::replace(&mut self.has_message, true) {
            let item = self.message("in_progress", json!([]));
            frames += &self.event("response.output_item.added", json!({"output_index": 0, "item": item}));
            frames += &self.text_event("response.content_part.added", json!({"part": text_part("")}));
        }
        frames + &self.text_event("response.output_text.delta", json!({"delta": text, "logprobs": []}))
    }

    fn ending(&mut self, reply: &Reply) -> String {
        let (response, text, mut frames) = (self.whole(reply), &reply.answer.text, String::new());
        for (index, item) in response["output"].as_array().into_iter().flatten().enumerate() {
            if item["type"] == "message" {
                if !self.has_message {
                    frames += &self.text(text);
                }
                frames +=
                    &self.text_event("response.output_text.done", json!({"text": text, "logprobs": []}));
                frames += &self.text_event("response.content_part.done", json!({"part": text_part(text)}));
            } else {
                frames += &self.call(index, item);
            }
            frames += &self.event("response.output_item.done", json!({"output_index": index, "item": item}));
        }
        let kind =
            if response["status"] == "completed" { "response.completed" } else { "response.incomplete" };
        frames + &self.event(kind, json!({"response": response}))
    }

    /// A call's arguments come whole, in one delta.
    fn call(&mut self, index: usize, call: &Value) -> String {
        let (mut begun, id, arguments) = (call.clone(), &call["id"], &call["arguments"]);
        (begun["status"], begun["arguments"]) = ("in_progress".into(), "".into());
        let delta = json!({"item_id": id, "output_index": index, "delta": arguments});
        let done =
            json!({"item_id": id, "output_index": index, "name": call["name"], "arguments": arguments});
        self.event("response.output_item.added", json!({"output_index": index, "item": begun}))
            + &self.event("response.function_call_arguments.delta", delta)
            + &self.event("response.function_call_arguments.done", done)
    }

    /// The `openai` package raises an event's `error` object. Other clients read the fields beside it, or
    /// wait for the response to fail.
    fn failure(&mut self, error: &ApiError) -> String {
        let (mut fields, mut response) = (error.openai_body(), self.response.clone());
        for key in ["code", "message", "param"] {
            fields[key] = fields["error"][key].clone();
        }
        response["status"] = "failed".into();
        response["error"] = json!({"code": "server_error", "message": fields["message"]});
        self.event("error", fields) + &self.event("response.failed", json!({"response": response}))
    }

    fn text_event(&mut self, kind: &str, mut fields: Value) -> String {
        fields["item_id"] = self.message_id.clone().into();
        (fields["output_index"], fields["content_index"]) = (0.into(), 0.into());
        self.event(kind, fields)
    }

    fn event(&mut self, kind: &str, mut fields: Value) -> String {
        (fields["type"], fields["sequence_number"]) = (kind.into(), self.sequence.into());
        self.sequence += 1;
        format!("event: {kind}\ndata: {}\n\n", body::one_line(&fields))
    }
}

fn text_part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": []})
}
