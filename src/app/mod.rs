//! The config, and the running router that is assembled from it.

pub mod config;
