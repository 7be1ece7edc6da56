//! What a user has said about the tools, apart from their definitions: who may see them, which requests
//! they serve, which names their parameters take, and which calls need confirming.
//!
//! Files are followed: a change holds from the next request on. `docs/tuning.md` has the formats.

pub mod corrections;
mod examples;
mod history;
mod overlay;
mod pattern;
mod phrases;
mod scope;
mod thresholds;
mod units;
mod values;
mod watched;

pub use self::examples::{ExampleIndex, ExampleSet, Examples, side_file};
pub use self::history::{History, Sets, Use};
pub use self::overlay::{Overlay, OverlayFiles, Wording, template};
pub use self::pattern::Pattern;
pub use self::phrases::{Phrase, words as phrase_words};
pub use self::scope::Scopes;
pub use self::thresholds::{Threshold, Thresholds};
pub use self::units::{Dimension, MAX_UNIT_WORDS, Unit, spelled_out};
pub use self::values::{Grounding, ValueLists, Values};

use crate::catalog::Catalog;

const CHANGED_SINCE_TRAINING: &str = "the tools are not those that --adapter was trained on; new and changed \
    ones work untrained until you train again";

#[derive(Default)]
pub struct Policy {
    pub scopes: Scopes,
    /// The toolset of a request that selects none.
    pub toolset: Option<String>,
    pub examples: Examples,
    pub overlay: OverlayFiles,
    pub values: std::sync::Arc<ValueLists>,
    pub thresholds: Thresholds,
    pub phrases: Vec<Phrase>,
    pub history: History,
    /// Tools that were called together lift one another.
    pub uses_sets: bool,
    /// The digest of the tools that the adapters of `--adapter` were trained on.
    pub trained_on: Option<String>,
}

impl Policy {
    /// A warning for each setting that names no tool of `catalog`, and so is probably misspelt.
    pub fn warnings(&self, catalog: &Catalog) -> Vec<String> {
        let mut warnings = self.scopes.warnings(catalog);
        warnings.extend(self.examples.current().warnings(catalog));
        warnings.extend(self.overlay.current().warnings(catalog));
        warnings.extend(self.values.warnings(catalog));
        warnings.extend(self.thresholds.warnings(catalog));
        for phrase in self.phrases.iter().filter(|phrase| matches!(phrase.call_in(catalog), Ok(None))) {
            warnings.push(format!("a phrase calls `{}`, which is not a served tool", phrase.call));
        }
        if self.trained_on.as_ref().is_some_and(|digest| *digest != catalog.definitions_digest().to_string())
        {
            warnings.push(CHANGED_SINCE_TRAINING.into());
        }
        warnings
    }
}
