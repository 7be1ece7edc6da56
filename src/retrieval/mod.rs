//! Ranks a catalog's tools for a conversation, by BM25 and by embeddings.
//!
//! The same catalog and conversation always give the same ranking. `docs/retrieval.md` has the method
//! and its figures.

mod bert;
mod bm25;
mod cache;
mod document;
mod embedder;
mod index;
mod query;
mod rank;
mod vectors;
mod words;

pub use self::cache::{Persist, VectorCache};
pub use self::embedder::Embedder;
pub use self::index::Index;
pub use self::rank::{Candidate, Clause, Fusion, RankOptions, Ranking};

#[cfg(test)]
mod tests;
