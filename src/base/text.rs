//! Reads users' text files as editors and shells really save them.
//!
//! The result never starts with a byte order mark, and its lines end in `\n`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};
use tracing::warn;

/// Reads and decodes a file or pipe of at most `max_bytes`. Errors name the file.
pub fn read_text(path: impl AsRef<Path>, max_bytes: u64) -> Result<String> {
    let path = path.as_ref();
    let decoded = read_bounded(path, max_bytes).and_then(|bytes| decode(&bytes));
    let (text, encoding) = decoded.with_context(|| format!("cannot read {}", path.display()))?;
    if encoding.output_encoding() != UTF_8 {
        warn!("{} is read as {}; if that is wrong, save it as UTF-8", path.display(), encoding.name());
    }
    Ok(text)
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

/// Decodes as a browser does: by the byte order mark, or else by the likeliest encoding.
fn decode(bytes: &[u8]) -> Result<(String, &'static Encoding)> {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    // One accented letter fits many code pages. A western domain settles that for Excel's Windows-1252.
    let (text, encoding, is_damaged) = detector.guess(Some(b"fr"), Utf8Detection::Allow).decode(bytes);
    ensure!(
        !is_damaged && !text.contains('\0'),
        "it is binary, or text in an unknown encoding; save it as UTF-8"
    );
    Ok((text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n"), encoding))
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
            let plain = clean.replace('\n', ending);
            let marked = format!("\u{feff}{plain}");
            let utf_16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
            let (little, big): (Vec<u8>, Vec<u8>) = (utf_16(u16::to_le_bytes), utf_16(u16::to_be_bytes));
            for bytes in [plain.as_bytes(), marked.as_bytes(), &little, &big] {
                assert_eq!(decode(bytes).unwrap().0, clean, "{bytes:?}");
            }
        }
    }

    #[test]
    fn a_short_csv_from_excel_keeps_its_accented_letter() {
        for word in "café Müller mañana à crème Åse Søren Straße não £5 €5 20° it’s".split(' ')
        {
            let text = format!("request,tool\nGo to {word},navigate\n");
            assert_eq!(decode(&encoding_rs::WINDOWS_1252.encode(&text).0).unwrap().0, text);
        }
    }

    #[test]
    fn what_is_not_text_is_refused() {
        // A spreadsheet's own format, UTF-16 without a mark, and UTF-16 that was cut short.
        for bytes in [&b"PK\x03\x04\x14\x00\x08\xe9"[..], b"h\0i\0", b"\xff\xfeh\0i"] {
            assert!(decode(bytes).unwrap_err().to_string().ends_with("save it as UTF-8"), "{bytes:?}");
        }
    }

    #[test]
    fn an_endless_file_is_refused() {
        let error = read_text("/dev/zero", 100).unwrap_err();
        assert_eq!(format!("{error:#}"), "cannot read /dev/zero: it is over the limit of 100 bytes");
    }
}
