//! The normal form in which a request is compared with an example.

use crate::retrieval::spoken;

/// Words that two ways of saying one request may differ in. Any other word can turn its meaning around.
const COURTESIES: [&str; 5] = ["please", "thanks", "kindly", "hey", "the"];
const OPENINGS: [&str; 3] = ["can you ", "could you ", "would you "];

/// A request without its case, punctuation and courtesies.
///
/// Embeddings cannot stand in for this: they put "lock the door" and "unlock the door" side by side.
pub(super) fn wording(text: &str) -> String {
    let text = spoken(&text.to_lowercase());
    let text = text.split(' ').filter(|word| !COURTESIES.contains(word)).collect::<Vec<_>>().join(" ");
    OPENINGS.iter().find_map(|opening| text.strip_prefix(opening)).unwrap_or(&text).to_owned()
}
