//! What a user has said about the tools, apart from their definitions: who may see them, which requests
//! they serve, and which names their parameters take.
//!
//! Files are followed: a change holds from the next request on. `docs/tuning.md` has the formats.

mod corrections;
mod examples;
mod pattern;
mod scope;
mod values;
mod watched;
mod wording;

use std::path::PathBuf;

use anyhow::Result;

pub use self::corrections::{Correction, Corrections};
pub use self::examples::{ExampleIndex, ExampleSet, Examples, side_file};
pub use self::pattern::Pattern;
pub use self::scope::Scopes;
pub use self::values::{Binding, Grounding, ValueLists, Values};

#[derive(Default)]
pub struct Policy {
    pub scopes: Scopes,
    /// The toolset of a request that selects none.
    pub toolset: Option<String>,
    pub examples: Examples,
    pub values: std::sync::Arc<ValueLists>,
}

impl Policy {
    pub fn load(
        scopes: Scopes,
        toolset: Option<String>,
        examples: &[PathBuf],
        values: &[PathBuf],
    ) -> Result<Self> {
        let examples = Examples::load(examples, &Corrections::in_state_dir())?;
        Ok(Self { scopes, toolset, examples, values: ValueLists::load(values)?.into() })
    }
}
