//! The adapters that manifests name: small sets of weights that were trained on top of a model's own.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::base::digest::Digest;

/// A LoRA beside a manifest: a GGUF file for a language model, and safetensors for an embedder.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Adapter {
    pub file: String,
    pub sha256: String,
    /// Only a routing adapter uses it.
    #[serde(default)]
    pub calibration: Calibration,
    /// Read when the manifest is. Hashing them waits until they are used.
    #[serde(skip)]
    pub(super) bytes: Cow<'static, [u8]>,
}

/// The weights of a tool's logit against "no call", which `training/calibrate.py` fits for one adapter.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Calibration {
    /// Of the model's log-odds that the tool is called next.
    pub odds: f32,
    /// Of the tool's distance behind retrieval's best score. It is subtracted.
    pub gap: f32,
    /// Of that best score.
    pub score: f32,
    pub bias: f32,
}

impl Default for Calibration {
    fn default() -> Self {
        Self { odds: 1.0, gap: 10.0, score: 0.0, bias: 0.0 }
    }
}

impl Adapter {
    /// The file's content, if it has the manifest's checksum.
    pub fn read(&self) -> Result<&[u8]> {
        let (file, expected) = (&self.file, &self.sha256);
        let found = Digest(Sha256::digest(&self.bytes).into()).to_string();
        ensure!(
            found == *expected,
            "the adapter {file} is damaged or was replaced: its SHA-256 is {found}, and the manifest says \
             {expected}; restore the file, or correct `adapter.sha256`"
        );
        Ok(&self.bytes)
    }

    /// The memory that it takes: the file's content, and the copy that is loaded from that.
    pub fn memory_bytes(&self) -> u64 {
        2 * self.bytes.len() as u64
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.file, self.sha256)
    }
}
