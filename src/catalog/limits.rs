//! The limits that several stages of loading enforce, and the error that leaves one tool out.

/// The most tools in one catalog.
pub(super) const MAX_TOOLS: usize = 200_000;
/// Nesting of JSON objects and arrays. It bounds every recursion over a schema.
pub(super) const MAX_DEPTH: usize = 64;
/// The properties of one object. The decoder weighs all the optional ones at each key.
pub const MAX_PROPERTIES: usize = 1000;

/// A well-formed definition that cannot be served. A file's other tools load without it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Unusable(pub String);
