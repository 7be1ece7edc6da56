//! The calls that the daemon ran before it handed a turn back to its client.
//!
//! The client's history lacks them, so its next request would have the model ask for them again. They are
//! kept in memory, by the content of the conversation, and put back in their place.

use std::sync::Mutex;

use lru::LruCache;

use super::lock;
use crate::base::digest::Digest;
use crate::chat::{Call, Message, Role};

const MAX_BYTES: usize = 8 << 20;
/// What a message holds apart from its text.
const BYTES_PER_MESSAGE: usize = 256;

pub struct Hidden(Mutex<Kept>);

struct Kept {
    turns: LruCache<Digest, Vec<Message>>,
    bytes: usize,
}

impl Default for Hidden {
    fn default() -> Self {
        Self(Kept { turns: LruCache::unbounded(), bytes: 0 }.into())
    }
}

impl Hidden {
    /// Notes what came between `history`, as the client sent it, and the calls that it got.
    pub fn keep<'a>(
        &self,
        history: &[Message],
        returned: impl Iterator<Item = &'a String>,
        turns: &[Message],
    ) {
        let key = with_calls(history.iter().fold(START, advance), returned);
        let mut kept = lock(&self.0);
        // Even with nothing to keep: an earlier conversation may have had the same words.
        kept.bytes -= kept.turns.pop(&key).map_or(0, |old| bytes(&old));
        if !turns.is_empty() {
            kept.bytes += bytes(turns);
            kept.turns.put(key, turns.into());
        }
        while kept.bytes > MAX_BYTES && kept.turns.len() > 1 {
            kept.bytes -= kept.turns.pop_lru().map_or(0, |(_, old)| bytes(&old));
        }
    }

    /// `history` with the daemon's own turns put back.
    pub fn restore(&self, history: &[Message]) -> Vec<Message> {
        let (mut key, mut restored) = (START, Vec::new());
        for message in history {
            key = advance(key, message);
            if !message.calls.is_empty() {
                restored.extend(lock(&self.0).turns.get(&key).into_iter().flatten().cloned());
            }
            restored.push(message.clone());
        }
        restored
    }
}

const START: Digest = Digest([0; 32]);

/// Leaves out what clients rewrite between requests: the system prompt, arguments, and the model's text.
fn advance(key: Digest, message: &Message) -> Digest {
    match message.role {
        Role::User | Role::Tool => Digest::of([&key.0, message.content.as_bytes()]),
        Role::Assistant => with_calls(key, message.calls.iter().map(|call| &call.name)),
        Role::System => key,
    }
}

fn with_calls<'a>(key: Digest, names: impl Iterator<Item = &'a String>) -> Digest {
    names.fold(key, |key, name| Digest::of([&key.0, &b"call"[..], name.as_bytes()]))
}

fn bytes(turns: &[Message]) -> usize {
    let call = |call: &Call| BYTES_PER_MESSAGE + call.arguments.to_string().len();
    turns
        .iter()
        .map(|turn| BYTES_PER_MESSAGE + turn.content.len() + turn.calls.iter().map(call).sum::<usize>())
        .sum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn conversation(system: &str, request: &str) -> [Message; 3] {
        let calls = vec![Call { name: "wave".into(), server: None, arguments: json!({}) }];
        let called = Message { calls, ..Message::new(Role::Assistant, "") };
        [Message::new(Role::System, system), Message::new(Role::User, request), called]
    }

    fn keep(hidden: &Hidden, request: &str, turns: &[Message]) {
        hidden.keep(&conversation("9:00", request)[..2], ["wave".to_owned()].iter(), turns);
    }

    #[test]
    fn turns_come_back_only_to_their_own_conversation() {
        let (hidden, turn) = (Hidden::default(), [Message::new(Role::Tool, "ours")]);
        keep(&hidden, "Hi", &turn);
        assert_eq!(hidden.restore(&conversation("9:01", "Hi"))[2], turn[0]);
        assert_eq!(hidden.restore(&conversation("9:00", "Bye")).len(), 3);
        keep(&hidden, "Hi", &[]);
        assert_eq!(hidden.restore(&conversation("9:00", "Hi")).len(), 3);
    }

    #[test]
    fn the_oldest_turns_go_first() {
        let (hidden, turn) = (Hidden::default(), [Message::new(Role::Tool, "x".repeat(MAX_BYTES / 3))]);
        ["a", "b", "c"].into_iter().for_each(|request| keep(&hidden, request, &turn));
        assert_eq!(
            ["a", "b", "c"].map(|request| hidden.restore(&conversation("", request)).len()),
            [3, 4, 4]
        );
    }
}
