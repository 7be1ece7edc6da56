//! The request that goes to the server. The same menu and conversation always give the same bytes.

use std::collections::VecDeque;

use serde_json::{Value, json};

use crate::base::digest::Digest;
use crate::chat::{Call, Message, Role};
use crate::llm::Sampling;
use crate::router::{Menu, Task};

const MAX_NAME_BYTES: usize = 64;
const HASH_DIGITS: usize = 8;
/// A limit this high stands for none, and a server would refuse it as over its context.
const NO_LIMIT_TOKENS: usize = 1 << 20;

/// A name that OpenAI's rule allows. Any other gets a hash, so that no two become one.
pub fn wire_name(label: &str) -> String {
    let mut name = label.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    if name == label && (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return name;
    }
    name.truncate(MAX_NAME_BYTES - HASH_DIGITS - 1);
    format!("{name}_{}", &Digest::of([label]).to_string()[..HASH_DIGITS])
}

/// Always streamed, since a server notices a departed client only when it writes.
pub fn chat(model: &str, task: &Task, menu: &Menu, must_call: bool) -> Value {
    let options = task.options;
    let mut body = json!({
        "model": model,
        "messages": messages(task.conversation),
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    if options.max_tokens < NO_LIMIT_TOKENS {
        body["max_tokens"] = options.max_tokens.into();
    }
    if !menu.entries.is_empty() {
        let mut tools = menu.definitions();
        tools.iter_mut().for_each(|tool| tool.name = wire_name(&tool.name));
        body["tools"] = tools.iter().map(|tool| tool.to_json()).collect();
        body["parallel_tool_calls"] = options.parallel_calls.into();
        // A named tool is alone in the menu, and llama-server knows no named choice.
        body["tool_choice"] = if must_call { "required" } else { "auto" }.into();
    }
    if let Some(schema) = &options.format {
        body["response_format"] =
            json!({"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}});
    }
    if !options.stop.is_empty() {
        body["stop"] = options.stop.clone().into();
    }
    add_sampling(&mut body, &options.sampling);
    body
}

/// Apart from the temperature, only what was changed is sent: a strict server refuses keys it does not know.
fn add_sampling(body: &mut Value, sampling: &Sampling) {
    // By way of text, since widening 0.7 would give 0.699999988.
    let number = |value: f32| value.to_string().parse().unwrap_or(Value::Null);
    let fields = |sampling: &Sampling| {
        [
            ("top_p", number(sampling.top_p)),
            ("top_k", sampling.top_k.into()),
            ("min_p", number(sampling.min_p)),
            ("repeat_penalty", number(sampling.repeat_penalty)),
            // vLLM's name for it. It and llama-server each ignore the other's.
            ("repetition_penalty", number(sampling.repeat_penalty)),
            ("frequency_penalty", number(sampling.frequency_penalty)),
            ("presence_penalty", number(sampling.presence_penalty)),
            ("seed", sampling.seed.into()),
        ]
    };
    body["temperature"] = number(sampling.temperature);
    for ((key, value), (_, default)) in fields(sampling).into_iter().zip(fields(&Sampling::default())) {
        if value != default {
            body[key] = value;
        }
    }
}

fn messages(messages: &[Message]) -> Vec<Value> {
    let (mut made, mut unanswered) = (0, VecDeque::new());
    let turn = |message: &Message| {
        let mut turn = json!({"role": message.role, "content": message.content});
        if message.role == Role::Tool {
            let Some(id) = unanswered.pop_front() else {
                return json!({"role": "user", "content": format!("Tool result: {}", message.content)});
            };
            turn["tool_call_id"] = id;
        } else if !message.calls.is_empty() {
            // Nine letters and digits, as Mistral's templates demand.
            unanswered =
                (made..made + message.calls.len()).map(|number| json!(format!("call{number:05}"))).collect();
            made += message.calls.len();
            turn["tool_calls"] =
                message.calls.iter().zip(&unanswered).map(|(call, id)| past_call(call, id)).collect();
        }
        turn
    };
    messages.iter().map(turn).collect()
}

fn past_call(call: &Call, id: &Value) -> Value {
    // Servers fail a whole request over arguments that are no object.
    let arguments =
        if call.arguments.is_object() { call.arguments.clone() } else { json!({"raw": call.arguments}) };
    json!({"id": id, "type": "function", "function": {"name": wire_name(&call.name), "arguments": arguments.to_string()}})
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Config::default() })]

        #[test]
        fn names_obey_the_rule_and_stay_apart(stem in "[a-c_. é]{0,90}", a in "[a._]", b in "[a._]") {
            let (first, second) = (wire_name(&format!("{stem}{a}")), wire_name(&format!("{stem}{b}")));
            prop_assert!(first.len() <= 64 && first.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_'));
            prop_assert_eq!(first == second, a == b);
            prop_assert_eq!(wire_name(&first), first);
        }
    }
}
