//! What the settings types of all modules share.

use serde::Deserialize;

use super::lenient::Lenient;

/// A usage error that only shows once flags and config are put together. The exit code is 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

pub fn list_or<T>(given: Vec<T>, fallback: Vec<T>) -> Vec<T> {
    if given.is_empty() { fallback } else { given }
}

/// Lets a key that takes a list take one bare value too.
pub fn one_or_many<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    Vec::deserialize(Lenient(input))
}
