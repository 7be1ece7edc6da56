//! The calls that the daemon ran before it handed a turn back to its client.
//!
//! The client's history lacks them, so its next request would have the model ask for them again. They are
//! kept in memory and put back in their place. The id of the call that the client got says whose they are.
//! Some clients drop ids. Their conversations are known by their words, and where two conversations have
//! the same words, neither gets the results.

use std::sync::Mutex;

use super::reply::Reply;
use crate::base::digest::Digest;
use crate::base::lru::SizedLru;
use crate::base::sync::lock;
use crate::chat::{Call, Conversation, Message, Role};

const MAX_BYTES: usize = 8 << 20;
/// What a message holds apart from its text.
const BYTES_PER_MESSAGE: usize = 256;
const RESULT_NOT_KEPT: &str = "This call was made, and its result is no longer available.";
const START: Digest = Digest([0; 32]);

pub struct HiddenTurns(Mutex<SizedLru<Digest, Kept>>);

#[derive(Clone)]
struct Kept {
    turns: Vec<Message>,
    /// Several conversations have had these words.
    is_shared: bool,
}

impl Default for HiddenTurns {
    fn default() -> Self {
        Self(SizedLru::new(MAX_BYTES).into())
    }
}

impl HiddenTurns {
    /// Notes the `turns` that came between `history`, as the client sent it, and the reply that it got.
    pub fn keep(&self, history: &Conversation, reply: &Reply, turns: Vec<Message>) {
        let mut kept = lock(&self.0);
        let Some((id, _, _)) = reply.calls().next() else {
            // The turn is over, so its words are free for another conversation.
            for key in keys_by_words(history).into_iter().flatten() {
                if kept.get(&key).is_some_and(|old| !old.is_shared) {
                    kept.remove(&key);
                }
            }
            return;
        };
        let words = with_calls(history.iter().fold(START, advance), reply.labels.iter());
        let own = Kept { turns, is_shared: false };
        let by_words = kept.get(&words).map_or(own.clone(), |other| common(&other.turns, &own.turns));
        for (key, entry) in [(Digest::of([id]), own), (words, by_words)] {
            let bytes = BYTES_PER_MESSAGE + entry.turns.iter().map(bytes).sum::<usize>();
            kept.insert(key, entry, bytes);
        }
    }

    /// `history` with the daemon's own turns put back.
    pub fn restore(&self, history: &Conversation) -> Conversation {
        let (mut kept, mut restored) = (lock(&self.0), Vec::new());
        for (message, words) in history.iter().zip(keys_by_words(history)) {
            let mut keys = message.call_id.iter().map(|id| Digest::of([id])).chain(words);
            restored.extend(
                keys.find_map(|key| kept.get(&key).cloned()).into_iter().flat_map(|found| found.turns),
            );
            restored.push(message.clone());
        }
        restored.into_iter().collect()
    }
}

/// For each message with calls since the user last spoke, the key of the words up to it.
fn keys_by_words(history: &Conversation) -> Vec<Option<Digest>> {
    let (mut key, first) = (START, history.len() - history.since_request().len());
    let keys = history.iter().enumerate().map(|(position, message)| {
        key = advance(key, message);
        (position >= first && !message.calls.is_empty()).then_some(key)
    });
    keys.collect()
}

/// What is true of both conversations: the calls that they share, and only results that are the same.
fn common(theirs: &[Message], ours: &[Message]) -> Kept {
    let pairs = theirs.iter().zip(ours).take_while(|(a, b)| (a.role, &a.calls) == (b.role, &b.calls));
    let turn = |(a, b): (&Message, &Message)| match a.role {
        _ if a == b => a.clone(),
        Role::Tool => Message::new(Role::Tool, RESULT_NOT_KEPT),
        _ => Message { content: String::new(), ..a.clone() },
    };
    Kept { turns: pairs.map(turn).collect(), is_shared: true }
}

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

fn bytes(turn: &Message) -> usize {
    let call = |call: &Call| BYTES_PER_MESSAGE + call.arguments.to_string().len();
    BYTES_PER_MESSAGE + turn.content.len() + turn.calls.iter().map(call).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::catalog::Catalog;
    use crate::router::{Answer, Record};

    /// Runs a turn with `result`, and returns the history that the client then sends.
    fn hand_back(hidden: &HiddenTurns, id: &str, request: &str, result: &str) -> Vec<Message> {
        let calls = vec![Call { name: "wave".into(), server: None, arguments: json!({}) }];
        let record = Record { id: id.into(), ..Record::default() };
        let answer = Answer { calls: calls.clone(), text: String::new(), record, reading: None };
        let reply = Reply::new(answer, &Catalog::new(Vec::new()).unwrap());
        hidden.keep(&Conversation::of(request), &reply, vec![Message::new(Role::Tool, result)]);
        let call_id = reply.calls().next().map(|(id, _, _)| id);
        vec![
            Message::new(Role::User, request),
            Message { calls, call_id, ..Message::new(Role::Assistant, "") },
        ]
    }

    fn result(hidden: &HiddenTurns, history: &[Message], keeps_ids: bool) -> Option<String> {
        let sent =
            |turn: &Message| Message { call_id: turn.call_id.clone().filter(|_| keeps_ids), ..turn.clone() };
        let restored = hidden.restore(&history.iter().map(sent).collect());
        restored.iter().find(|turn| turn.role == Role::Tool).map(|turn| turn.content.clone())
    }

    #[test]
    fn results_never_cross_conversations() {
        let hidden = HiddenTurns::default();
        let first = hand_back(&hidden, "a", "Hi", "first");
        assert_eq!(result(&hidden, &first, false).unwrap(), "first");
        let second = hand_back(&hidden, "b", "Hi", "second");
        let results =
            |keeps_ids| [&first, &second].map(|history| result(&hidden, history, keeps_ids).unwrap());
        assert_eq!(results(true), ["first", "second"]);
        assert_eq!(results(false), [RESULT_NOT_KEPT; 2]);
    }

    #[test]
    fn the_oldest_turns_go_first() {
        let (hidden, large) = (HiddenTurns::default(), "x".repeat(MAX_BYTES / 5));
        let histories = ["a", "b", "c"].map(|words| hand_back(&hidden, words, words, &large));
        assert_eq!(histories.map(|history| result(&hidden, &history, true).is_some()), [false, true, true]);
    }
}
