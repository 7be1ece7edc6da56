//! Plumbing that every other module may use. Nothing here knows about tools or models.

pub mod cancel;
pub mod csv;
pub mod digest;
pub mod document;
pub mod http;
pub mod lenient;
pub mod log;
pub mod lru;
pub mod paths;
pub mod settings;
pub mod sync;
pub mod text;
