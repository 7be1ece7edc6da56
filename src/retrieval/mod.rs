//! Ranks a catalog's tools for a conversation, by BM25 and by embeddings.
//!
//! The same catalog and conversation always give the same ranking. `docs/retrieval.md` has the method
//! and its figures.

mod bert;
mod bm25;
mod cache;
mod clauses;
mod document;
mod effects;
mod embedder;
mod fusion;
mod index;
mod lora;
mod pieces;
mod query;
mod questions;
mod rank;
mod vectors;
mod words;

pub use self::cache::{Persist, VectorCache};
pub use self::document::passages;
pub use self::embedder::Embedder;
pub use self::fusion::Fusion;
pub use self::index::Index;
pub use self::rank::{Candidate, RankOptions};
pub use self::words::{is_function_word, is_listed, is_unspaced, spoken, terms, words};

#[cfg(test)]
mod measurements;
#[cfg(test)]
mod tests;
