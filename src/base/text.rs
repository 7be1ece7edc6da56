//! Reads users' text files as editors and shells really save them.
//!
//! The result never starts with a byte order mark, and its lines end in `\n`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

/// Reads and decodes a file or pipe of at most `max_bytes`. Errors name the file.
pub fn read_text(path: impl AsRef<Path>, max_bytes: u64) -> Result<String> {
    let path = path.as_ref();
    read_bounded(path, max_bytes)
        .and_then(decode_owned)
        .with_context(|| format!("cannot read {}", path.display()))
}

fn read_bounded(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    ensure!(size <= max_bytes, "it has {size} bytes, and the limit is {max_bytes}");
    // Pipes and devices report no size, so the read is bounded too.
    let mut bytes = Vec::with_capacity(size as usize);
    file.take(max_bytes.saturating_add(1)).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_bytes, "it is over the limit of {max_bytes} bytes");
    Ok(bytes)
}

/// Decodes UTF-8 or UTF-16, with or without a byte order mark.
///
/// Anything else is an error that names the line: a guessed code page would corrupt names silently.
pub fn decode(bytes: &[u8]) -> Result<String> {
    decode_owned(bytes.to_vec())
}

fn decode_owned(bytes: Vec<u8>) -> Result<String> {
    let encoding = Encoding::for_bom(&bytes).map_or_else(|| sniff(&bytes), |(encoding, _)| encoding);
    let mut text = if encoding == UTF_8 { from_utf8(bytes)? } else { from_utf16(encoding, &bytes)? };
    ensure!(!text.contains('\0'), "it has a zero byte, like a binary or UTF-32 file; save it as UTF-8 text");
    if text.contains('\r') {
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    }
    if text.contains('\u{feff}') {
        // Files joined with `cat` have a mark at the start of each part.
        text = text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n");
    }
    Ok(text)
}

/// UTF-8 text has no zero bytes. In UTF-16 they are the high halves of spaces, digits and punctuation.
fn sniff(bytes: &[u8]) -> &'static Encoding {
    let zeros = |offset| bytes.iter().take(4096).skip(offset).step_by(2).filter(|&&byte| byte == 0).count();
    match (zeros(0), zeros(1)) {
        // A stray zero or two is damage to UTF-8, not a sign of UTF-16.
        (even, odd) if (even + odd) * 32 < bytes.len().min(4096) => UTF_8,
        (even, odd) if odd > 2 * even => UTF_16LE,
        (even, odd) if even > 2 * odd => UTF_16BE,
        _ => UTF_8,
    }
}

fn from_utf8(bytes: Vec<u8>) -> Result<String> {
    String::from_utf8(bytes).or_else(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
        bail!("line {line} is not valid UTF-8; save the file as UTF-8")
    })
}

fn from_utf16(encoding: &'static Encoding, bytes: &[u8]) -> Result<String> {
    let text = encoding.decode_without_bom_handling_and_without_replacement(bytes);
    Ok(text.context("it is binary or damaged UTF-16; save it as UTF-8 text")?.into_owned())
}

/// The longest start of `text` that has at most `max_bytes` and ends between characters.
pub fn head(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_reads_the_same() {
        let clean = "name: café 一\nnext: 🙂\n";
        for ending in ["\n", "\r\n", "\r"] {
            for mark in ["", "\u{feff}"] {
                let saved = format!("{mark}{}", clean.replace('\n', ending));
                let little: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
                let big: Vec<u8> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
                for bytes in [saved.as_bytes(), &little, &big] {
                    assert_eq!(decode(bytes).unwrap(), clean, "{bytes:?}");
                }
            }
        }
    }

    #[test]
    fn a_legacy_code_page_is_refused_with_its_line() {
        assert!(decode(b"one\ncaf\xe9\n").unwrap_err().to_string().starts_with("line 2 is not valid UTF-8"));
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = read_text("/dev/zero", 100).unwrap_err();
        assert_eq!(format!("{error:#}"), "cannot read /dev/zero: it is over the limit of 100 bytes");
    }
}
