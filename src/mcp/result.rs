//! What a call comes back with, and how that is put to a model.

use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};

use crate::base::text;

/// Why a call has no result.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("{0}; the call was not made")]
    NotSent(String),
    /// The server answered with an error of the protocol.
    #[error("{0}")]
    Rejected(String),
    #[error("{0}; the call may have run, and was not repeated")]
    Unknown(String),
}

/// The result as text. Whatever is not text is named, since the model cannot read it.
pub fn as_text(result: &CallToolResult) -> String {
    let part = |block: &ContentBlock| match block {
        ContentBlock::Text(text) => text.text.clone(),
        ContentBlock::Image(image) => format!("[an image, {}]", image.mime_type),
        ContentBlock::Audio(audio) => format!("[a sound, {}]", audio.mime_type),
        ContentBlock::ResourceLink(link) => format!("[a link to {}]", link.uri),
        ContentBlock::Resource(embedded) => match &embedded.resource {
            ResourceContents::TextResourceContents { text, .. } => text.clone(),
            _ => "[a binary file]".into(),
        },
        _ => "[content that is not text]".into(),
    };
    match (&result.content[..], &result.structured_content) {
        ([], Some(structured)) => structured.to_string(),
        (content, _) => content.iter().map(part).collect::<Vec<_>>().join("\n"),
    }
}

/// At most `max_bytes` of `text`, with a note of what is missing.
pub fn bounded(text: &str, max_bytes: usize) -> String {
    match text::head(text, max_bytes) {
        head if head.len() == text.len() => head.into(),
        head => format!("{head}\n[cut off: this is {} of {} bytes]", head.len(), text.len()),
    }
}
