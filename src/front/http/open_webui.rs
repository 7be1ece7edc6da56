//! The two kinds of message that Open WebUI writes in the user's name. Both open with the same heading.

use crate::chat::Conversation;

const HEADING: &str = "### Task:";
/// A side task quotes the chat under this tag, and the chat may hold anything.
const HISTORY: &str = "<chat_history>";
const DOCUMENTS_START: &str = "<context>";
const DOCUMENTS_END: &str = "</context>";

/// Whether the request asks for a title, tags or follow-ups. Documents must have been set apart before.
pub fn is_side_task(conversation: &Conversation) -> bool {
    conversation.new_request().is_some_and(|words| words.starts_with(HEADING))
}

/// Open WebUI puts the documents that it found ahead of the user's words. They become a system message, as
/// under its own `RAG_SYSTEM_CONTEXT`, so that only the user's words are routed.
pub fn with_documents_apart(conversation: Conversation) -> Conversation {
    match conversation.request().and_then(documents_and_words) {
        Some((documents, words)) => conversation.with_request(words).with_instruction(documents),
        None => conversation,
    }
}

fn documents_and_words(request: &str) -> Option<(&str, &str)> {
    let (task, _) = request.strip_prefix(HEADING)?.split_once(DOCUMENTS_START)?;
    // The last such tag, since a document may hold one too.
    let (documents, words) = request.split_at(request.rfind(DOCUMENTS_END)? + DOCUMENTS_END.len());
    (!task.contains(HISTORY) && !words.trim().is_empty()).then_some((documents, words.trim()))
}
