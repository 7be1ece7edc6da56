//! Copies of prompt parts in the device's own memory, so that a warm request sends none of them through the host.
//!
//! llama.cpp keeps one such copy for each sequence number, until that is written again or the context ends.
//! The prefix cache on the host stays the source, so whatever is missing here only costs a copy.

use llama_cpp_2::context::LlamaContext;
use llama_cpp_2::context::session::LlamaStateSeqFlags;

use crate::base::digest::Digest;

/// The context's own sequences come first, and llama.cpp has 256 in all.
const FIRST_SLOT: i32 = 3;
const SLOTS: usize = 253;
/// A state that is kept on the device starts with a magic number, and then the sequence that holds its data.
const SLOT_BYTES: std::ops::Range<usize> = 4..8;

struct Entry {
    key: Digest,
    slot: i32,
    bytes: usize,
    /// The positions and shapes, which stay on the host.
    outline: Vec<u8>,
}

pub struct Shelf {
    max_bytes: usize,
    /// The least recently used first.
    entries: Vec<Entry>,
}

impl Shelf {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, entries: Vec::new() }
    }

    /// Puts the part with `key` into `sequence`. Returns whether it was here.
    pub fn restore(&mut self, llama: &mut LlamaContext, key: &Digest, sequence: i32) -> bool {
        let Some(at) = self.entries.iter().position(|entry| entry.key == *key) else { return false };
        self.entries[at..].rotate_left(1);
        let outline = &self.entries[self.entries.len() - 1].outline;
        // SAFETY: `keep` took the outline from this context, and its slot has not been written since.
        unsafe { llama.state_seq_set_data_ext(outline, sequence, LlamaStateSeqFlags::ON_DEVICE) }
    }

    /// Copies `sequence`, whose state takes `bytes`, if there is room or a part that can make way.
    pub fn keep(&mut self, llama: &mut LlamaContext, key: Digest, bytes: usize, sequence: i32) {
        let Some(slot) = self.slot_for(&key, bytes) else { return };
        let copied =
            llama.kv_cache_seq_cp(sequence, slot, None, None).ok().and_then(|()| outline(llama, slot));
        _ = llama.kv_cache_seq_rm(slot, None, None);
        // llama.cpp outlines only the sequences that a context was made for, and each of those costs a row of
        // logits. So the outline is that of `sequence`, with the number of the slot put in.
        let outline = copied.and_then(|_| outline(llama, sequence)).filter(|all| all.len() > SLOT_BYTES.end);
        if let Some(mut outline) = outline {
            outline[SLOT_BYTES].copy_from_slice(&slot.to_ne_bytes());
            self.entries.push(Entry { key, slot, bytes, outline });
        }
    }

    /// A slot that no entry has. Its memory is freed only by writing to it, so at most one entry makes way.
    fn slot_for(&mut self, key: &Digest, bytes: usize) -> Option<i32> {
        if self.entries.iter().any(|entry| entry.key == *key) {
            return None;
        }
        let free = self.max_bytes - self.entries.iter().map(|entry| entry.bytes).sum::<usize>();
        if bytes <= free && self.entries.len() < SLOTS {
            return (FIRST_SLOT..).find(|&slot| self.entries.iter().all(|entry| entry.slot != slot));
        }
        let at = self.entries.iter().position(|entry| bytes <= free + entry.bytes)?;
        Some(self.entries.remove(at).slot)
    }
}

/// Copies the data of `sequence` into its slot on the device, and returns the rest of its state.
fn outline(llama: &mut LlamaContext, sequence: i32) -> Option<Vec<u8>> {
    let mut outline = vec![0; llama.state_seq_get_size_ext(sequence, LlamaStateSeqFlags::ON_DEVICE)];
    // SAFETY: `outline` has the size that llama.cpp has just asked for.
    let written = unsafe {
        llama.state_seq_get_data_ext(outline.as_mut_ptr(), sequence, LlamaStateSeqFlags::ON_DEVICE)
    };
    (written == outline.len()).then_some(outline)
}
