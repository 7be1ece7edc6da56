//! The normal form of a conversation, shared by every front end.

mod conversation;
mod message;

pub use self::conversation::Conversation;
pub use self::message::{Call, Message, Role, parse_messages};
