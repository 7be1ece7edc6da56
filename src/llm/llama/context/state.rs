//! Saves and restores what a context holds: spans of its tokens, and the parts beneath them.

use std::ops::Range;

use anyhow::{Context as _, Result, ensure};
use llama_cpp_2::context::session::LlamaStateSeqFlags;

use super::{Context, FIRST_PART, MAIN, Part, SCRATCH, Suspended};
use crate::llm::token::{Token, common_prefix};

impl Context {
    /// The state of the tokens at `span`. Without rewinding, `span` must be all that is held.
    pub fn save(&mut self, span: Range<usize>) -> Option<Vec<u8>> {
        let flags = LlamaStateSeqFlags::empty();
        let sequence = if self.model.is_rewindable { SCRATCH } else { MAIN };
        if self.model.is_rewindable {
            let [start, end] = [span.start, span.end].map(|index| Some((self.origin + index) as u32));
            self.llama.kv_cache_seq_cp(MAIN, SCRATCH, start, end).ok()?;
        }
        let mut state = vec![0; self.llama.state_seq_get_size_ext(sequence, flags)];
        // SAFETY: `state` has the size that llama.cpp has just asked for.
        let written = unsafe { self.llama.state_seq_get_data_ext(state.as_mut_ptr(), sequence, flags) };
        self.clear_sequence(SCRATCH);
        (written == state.len()).then_some(state)
    }

    /// Makes the context hold `sequence`, from the saved state of its tokens from `start` on. The
    /// tokens before `start` must be held. Returns whether llama.cpp took the state.
    pub fn restore(&mut self, sequence: &[Token], start: usize, state: &[u8]) -> bool {
        if self.keep(&sequence[..start]) != start {
            return false;
        }
        let restored = self.load(state);
        if restored {
            self.tokens.extend(&sequence[start..]);
        } else {
            self.cut_memory(0);
        }
        restored
    }

    /// Saves the tokens that follow the parts. Their logits are kept too where they are computed on
    /// demand. On a GPU they are large, and one more pass is cheap.
    pub fn suspend(&mut self) -> Option<(Suspended, Vec<u8>)> {
        if !self.adapted || self.tokens.is_empty() {
            return None;
        }
        let outputs = if self.projection.is_some() { self.outputs.clone() } else { Vec::new() };
        Some((Suspended { tokens: self.tokens.clone(), outputs }, self.save(0..self.tokens.len())?))
    }

    /// Undoes [`Self::suspend`]. The same parts must be held.
    pub fn resume(&mut self, suspended: Suspended, state: &[u8]) {
        if self.restore(&suspended.tokens, 0, state) {
            self.outputs = suspended.outputs;
        }
    }

    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// Drops the tokens, and the parts from the first that differs from `wanted`. Returns how many are left.
    /// Tokens then follow those parts, under the stock weights.
    pub fn keep_parts(&mut self, wanted: &[Part]) -> usize {
        self.truncate(0);
        let kept = common_prefix(&self.parts, wanted);
        self.parts.split_off(kept).iter().for_each(|part| self.remove(part));
        if kept == 0 {
            self.clear_sequence(FIRST_PART);
        } else {
            _ = self.llama.kv_cache_seq_cp(FIRST_PART, MAIN, None, None);
        }
        self.adapted = false;
        self.follow_parts();
        kept
    }

    /// Readies the context for an ordinary prompt, which starts at position 0 under the stock weights.
    pub fn leave_parts(&mut self) {
        if self.origin > 0 {
            self.keep_parts(&[]);
        }
    }

    /// Sets the position of the first token. The context must be empty.
    pub fn start_at(&mut self, position: usize) {
        debug_assert!(self.tokens.is_empty() && self.parts.is_empty());
        self.origin = position;
    }

    /// Has the tokens evaluated with the model's adapter, until the parts change.
    pub fn adapt(&mut self) {
        debug_assert!(self.adapted || self.tokens.is_empty());
        self.adapted = true;
    }

    /// Restores a part at the positions where it was computed. Only the first part may share any of them.
    pub fn add_part(&mut self, part: &Part, state: &[u8]) -> Result<()> {
        let sequences = if self.parts.is_empty() { &[MAIN, FIRST_PART][..] } else { &[MAIN] };
        self.load_part(part, state, sequences)?;
        self.seal([part.clone()]);
        Ok(())
    }

    /// Records that the tokens, or what was just restored, are these parts from now on.
    pub fn seal(&mut self, parts: impl IntoIterator<Item = Part>) {
        self.tokens.clear();
        self.parts.extend(parts);
        self.follow_parts();
    }

    /// Moves the first part so that it ends at `end`. llama.cpp rotates its keys in the next pass.
    pub fn move_first_part(&mut self, end: usize) -> Result<()> {
        let positions = &mut self.parts.first_mut().context("there is no part to move")?.positions;
        self.llama.kv_cache_seq_add(FIRST_PART, None, None, end as i32 - positions.end as i32)?;
        *positions = end - positions.len()..end;
        self.follow_parts();
        Ok(())
    }

    /// No other part may share positions with the first one.
    pub fn replace_first_part(&mut self, part: &Part, state: &[u8]) -> Result<()> {
        let old =
            std::mem::replace(self.parts.first_mut().context("there is no part to replace")?, part.clone());
        self.remove(&old);
        self.clear_sequence(FIRST_PART);
        self.load_part(part, state, &[MAIN, FIRST_PART])?;
        self.follow_parts();
        Ok(())
    }

    fn follow_parts(&mut self) {
        self.origin = self.parts.iter().map(|part| part.positions.end).max().unwrap_or(0);
    }

    fn remove(&mut self, Part { positions, .. }: &Part) {
        // Only a model that cannot be rewound refuses this, and such a model has no parts.
        _ = self.llama.kv_cache_seq_rm(MAIN, Some(positions.start as u32), Some(positions.end as u32));
    }

    /// Adds a saved state to the evaluated sequence. Without rewinding, it replaces what is held.
    fn load(&mut self, state: &[u8]) -> bool {
        if !self.model.is_rewindable {
            return self.load_from_host(state, MAIN);
        }
        let loaded = self.load_from_host(state, SCRATCH);
        self.hand_out(loaded, &[MAIN])
    }

    /// Adds a part to each of `sequences`: from the device if it is kept there, and otherwise from `state`.
    fn load_part(&mut self, part: &Part, state: &[u8], sequences: &[i32]) -> Result<()> {
        let loaded =
            self.shelf.restore(&mut self.llama, &part.key, SCRATCH) || self.load_from_host(state, SCRATCH);
        if loaded {
            self.shelf.keep(&mut self.llama, part.key, state.len(), SCRATCH);
        }
        ensure!(self.hand_out(loaded, sequences), "llama.cpp refused a saved part of the prompt");
        Ok(())
    }

    fn load_from_host(&mut self, state: &[u8], sequence: i32) -> bool {
        // SAFETY: states come from `save` under the same model and settings, and from disk only with
        // a matching checksum. llama.cpp reads no further than the slice's length.
        unsafe { self.llama.state_seq_set_data_ext(state, sequence, LlamaStateSeqFlags::empty()) }
    }

    /// Gives the scratch sequence to each of `sequences` if it was `loaded`, and empties it.
    fn hand_out(&mut self, loaded: bool, sequences: &[i32]) -> bool {
        let given =
            loaded && sequences.iter().all(|&to| self.llama.kv_cache_seq_cp(SCRATCH, to, None, None).is_ok());
        self.clear_sequence(SCRATCH);
        given
    }

    fn clear_sequence(&mut self, sequence: i32) {
        if self.model.is_rewindable {
            // Removing a whole sequence cannot fail.
            _ = self.llama.kv_cache_seq_rm(sequence, None, None);
        }
    }
}
