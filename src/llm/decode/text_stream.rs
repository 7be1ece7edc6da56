//! Assembles a text reply from token bytes, and passes on only what is final.
//!
//! It holds back half a character and whatever could still become a stop sequence, and drops leading
//! blanks and a leading `<think>` block.

const THINK: [&str; 2] = ["<think>", "</think>"];

pub struct TextStream<'a> {
    stops: &'a [String],
    sink: &'a mut dyn FnMut(&str),
    undecoded: Vec<u8>,
    held: String,
    sent: String,
}

impl<'a> TextStream<'a> {
    pub fn new(stops: &'a [String], sink: &'a mut dyn FnMut(&str)) -> Self {
        Self { stops, sink, undecoded: Vec::new(), held: String::new(), sent: String::new() }
    }

    /// Whether nothing but blanks has come yet.
    pub fn is_blank(&self) -> bool {
        self.sent.is_empty() && self.held.is_empty() && self.undecoded.is_empty()
    }

    /// Adds a token's bytes, and returns whether a stop sequence has ended the reply.
    pub fn push(&mut self, bytes: &[u8]) -> bool {
        self.decode(bytes);
        if self.sent.is_empty() && self.drop_preamble() {
            return false;
        }
        let stops = || self.stops.iter().filter(|stop| !stop.is_empty());
        if let Some(at) = stops().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(at);
            return true;
        }
        let may_stop = |&at: &usize| stops().any(|stop| stop.starts_with(&self.held[at..]));
        let end = self.held.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(self.held.len());
        self.send(end);
        false
    }

    /// Sends what was held back, and returns the whole text.
    pub fn finish(mut self) -> String {
        if !(self.sent.is_empty() && self.held.starts_with(THINK[0])) {
            self.send(self.held.len());
        }
        self.sent
    }

    fn decode(&mut self, bytes: &[u8]) {
        self.undecoded.extend(bytes);
        let unfinished = self.undecoded.utf8_chunks().last().map_or(0, |chunk| {
            let cut_off = str::from_utf8(chunk.invalid()).is_err_and(|error| error.error_len().is_none());
            if cut_off { chunk.invalid().len() } else { 0 }
        });
        let finished = self.undecoded.len() - unfinished;
        self.held.push_str(&String::from_utf8_lossy(&self.undecoded[..finished]));
        self.undecoded.drain(..finished);
    }

    /// Returns whether the reply proper has yet to start.
    fn drop_preamble(&mut self) -> bool {
        let mut rest = self.held.trim_start();
        while let Some((_, after)) =
            rest.strip_prefix(THINK[0]).and_then(|thought| thought.split_once(THINK[1]))
        {
            rest = after.trim_start();
        }
        self.held = rest.to_owned();
        self.held.starts_with(THINK[0]) || THINK[0].starts_with(&self.held)
    }

    fn send(&mut self, end: usize) {
        if end > 0 {
            (self.sink)(&self.held[..end]);
            self.sent.extend(self.held.drain(..end));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds `reply` in pieces of every size, which must all stream and return `expected`.
    fn check(reply: &str, stop: &str, expected: &str) {
        for size in 1..=reply.len() {
            let (stops, mut streamed) = ([stop.to_owned()], String::new());
            let mut sink = |text: &str| streamed.push_str(text);
            let mut stream = TextStream::new(&stops, &mut sink);
            _ = reply.as_bytes().chunks(size).any(|piece| stream.push(piece));
            assert_eq!(stream.finish(), expected, "pieces of {size}");
            assert_eq!(streamed, expected, "pieces of {size}");
        }
    }

    #[test]
    fn characters_and_stop_sequences_survive_any_split() {
        check("\n héllo 世界 EN END more", "END", "héllo 世界 EN ");
        check("ends with EN", "END", "ends with EN");
    }

    #[test]
    fn thoughts_never_reach_the_text() {
        check("<think>secret</think>\n\nHi <b>", "", "Hi <b>");
        check("<think>cut off", "", "");
        check("<th>", "", "<th>");
    }
}
