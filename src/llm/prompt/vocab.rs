//! The model's tokenizer, and the guard that keeps users' text from becoming a special token.
//!
//! llama.cpp matches user-defined tokens such as `<tool_call>` even with `parse_special` off. So
//! [`Vocab::guard`] puts a seam inside every such spelling before the template sees it, and
//! [`Vocab::tokenize`] tokenizes the two sides of a seam apart.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use aho_corasick::AhoCorasick;
use anyhow::Result;
use clru::CLruCache;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::token::LlamaToken;
use llama_cpp_2::token_type::LlamaTokenAttr;
use serde_json::Value;

use crate::base::digest::Digest;
use crate::base::sync::lock;
use crate::llm::token::Token;

/// A Unicode noncharacter, reserved for a program's internal use.
const SEAM: char = '\u{FDD0}';
/// Some pre-tokenizers are recursive regular expressions, which a long enough word overflows.
const MAX_RUN_CHARS: usize = 512;
/// Stretches of a prompt within these sizes are tokenized once: the system text and the tools.
const MEMO_BYTES: std::ops::Range<usize> = 256..256 * 1024;
const MEMO_ENTRIES: NonZeroUsize = NonZeroUsize::new(64).unwrap();

pub struct Vocab {
    model: Arc<LlamaModel>,
    pieces: Vec<Vec<u8>>,
    special: Vec<bool>,
    spellings: AhoCorasick,
    /// The token of each pattern in `spellings`.
    spelled: Vec<Token>,
    /// The bytes that start and end those patterns.
    first_bytes: BTreeSet<u8>,
    last_bytes: BTreeSet<u8>,
    ends: Vec<Token>,
    memo: Mutex<CLruCache<Digest, Vec<Token>>>,
}

impl Vocab {
    pub fn new(model: Arc<LlamaModel>) -> Result<Self> {
        let vocab = model.vocab();
        let pieces: Vec<_> = vocab.tokens().map(|token| vocab.token_to_piece(token, true, None)).collect();
        let marked = LlamaTokenAttr::Control | LlamaTokenAttr::UserDefined | LlamaTokenAttr::Unknown;
        // Some vocabularies define runs of whitespace or single characters as tokens; those are text.
        let is_special = |(token, piece): (LlamaToken, &Vec<u8>)| {
            let markup = || String::from_utf8_lossy(piece).trim().chars().count() > 1;
            piece.is_empty() || vocab.is_eog(token) || (vocab.attr(token).intersects(marked) && markup())
        };
        let special: Vec<bool> = vocab.tokens().zip(&pieces).map(is_special).collect();
        let all = 0..pieces.len() as Token;
        let spelled: Vec<Token> =
            all.clone().filter(|&t| special[t as usize] && pieces[t as usize].len() > 1).collect();
        let spellings = AhoCorasick::new(spelled.iter().map(|&t| &pieces[t as usize]))?;
        let edges = |pick: fn(&[u8]) -> Option<&u8>| {
            spelled.iter().filter_map(|&t| pick(&pieces[t as usize])).copied().collect()
        };
        let (first_bytes, last_bytes) = (edges(<[u8]>::first), edges(<[u8]>::last));
        let ends = all.filter(|&t| vocab.is_eog(LlamaToken(t as i32))).collect();
        Ok(Self {
            model,
            pieces,
            special,
            spellings,
            spelled,
            first_bytes,
            last_bytes,
            ends,
            memo: Mutex::new(CLruCache::new(MEMO_ENTRIES)),
        })
    }

    #[cfg(test)]
    pub fn model(&self) -> &Arc<LlamaModel> {
        &self.model
    }

    pub fn size(&self) -> usize {
        self.pieces.len()
    }

    pub fn piece(&self, token: Token) -> &[u8] {
        &self.pieces[token as usize]
    }

    pub fn is_special(&self, token: Token) -> bool {
        self.special[token as usize]
    }

    /// The tokens that end a reply.
    pub fn ends(&self) -> &[Token] {
        &self.ends
    }

    pub fn bos_text(&self) -> String {
        self.spelling(self.model.vocab().bos())
    }

    pub fn eos_text(&self) -> String {
        self.spelling(self.model.vocab().eos())
    }

    fn spelling(&self, token: LlamaToken) -> String {
        let piece = usize::try_from(token.0).ok().and_then(|index| self.pieces.get(index));
        piece.map(|piece| String::from_utf8_lossy(piece).into_owned()).unwrap_or_default()
    }

    /// Marks `text` so that it tokenizes as plain text wherever a template puts it.
    pub fn guard<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let mut seams = self.inner_seams(text);
        seams.extend(self.edge_seams(text));
        if seams.is_empty() {
            return Cow::Borrowed(text);
        }
        let (mut guarded, mut from) = (String::new(), 0);
        for at in seams {
            guarded.push_str(&text[from..at]);
            guarded.push(SEAM);
            from = at;
        }
        Cow::Owned(guarded + &text[from..])
    }

    /// Seams inside each spelling of a special token, and in very long words.
    fn inner_seams(&self, text: &str) -> BTreeSet<usize> {
        let mut seams = BTreeSet::new();
        for found in self.spellings.find_overlapping_iter(text) {
            seams.insert(text.ceil_char_boundary(found.start() + 1));
        }
        if text.len() >= MAX_RUN_CHARS {
            let (mut run, mut blank) = (0, false);
            for (at, c) in text.char_indices() {
                run = if c.is_whitespace() == blank { run + 1 } else { 1 };
                blank = c.is_whitespace();
                if run % MAX_RUN_CHARS == 0 {
                    seams.insert(at);
                }
            }
        }
        seams
    }

    /// Seams inside the halves of spellings at the ends of `text`, which a template could complete.
    fn edge_seams(&self, text: &str) -> impl Iterator<Item = usize> {
        let (inner, offset) = (text.trim().as_bytes(), text.len() - text.trim_start().len());
        let spellings = || self.spelled.iter().map(|&token| self.piece(token));
        let lengths = 1..=inner.len().min(self.spellings.max_pattern_len());
        let mut heads = lengths.clone().map(|length| &inner[..length]);
        let head = heads.find(|head| {
            self.last_bytes.contains(&head[head.len() - 1]) && spellings().any(|s| s.ends_with(head))
        });
        let mut tails = lengths.map(|length| &inner[inner.len() - length..]);
        let tail = tails
            .find(|tail| self.first_bytes.contains(&tail[0]) && spellings().any(|s| s.starts_with(tail)));
        // Beside the text, a seam parts it from the template's half and leaves its own tokens alone.
        [head.map(|_| offset), tail.map(|_| offset + inner.len())].into_iter().flatten()
    }

    /// Guards every string and key of a JSON value.
    pub fn guard_json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.guard(text).into(),
            Value::Array(items) => items.iter().map(|item| self.guard_json(item)).collect(),
            Value::Object(map) => map.iter().map(|(k, v)| (self.guard(k), self.guard_json(v))).collect(),
            other => other.clone(),
        }
    }

    /// Tokenizes a whole rendered prompt, adding the model's start token if the template did not.
    pub fn tokenize_prompt(&self, text: &str) -> Vec<Token> {
        let mut tokens = self.tokenize(text);
        let vocab = self.model.vocab();
        if let Ok(bos) = Token::try_from(vocab.bos().0)
            && vocab.should_add_bos()
            && tokens.first() != Some(&bos)
        {
            tokens.insert(0, bos);
        }
        tokens
    }

    /// Tokenizes template output: spellings of special tokens count, unless they were guarded.
    pub fn tokenize(&self, text: &str) -> Vec<Token> {
        let mut tokens = Vec::new();
        for (index, side) in text.split(SEAM).enumerate() {
            let mut cuts: Vec<usize> = self.spellings.find_iter(side).map(|found| found.start()).collect();
            cuts.push(side.len());
            let mut from = 0;
            for cut in cuts {
                let stretch = &side[from..cut];
                if index > 0 && from == 0 {
                    tokens.extend(self.continuation(stretch));
                } else {
                    tokens.extend(self.memoised(stretch));
                }
                from = cut;
            }
        }
        tokens
    }

    /// Tokenizes plain text that follows other tokens. The tokens spell exactly `text`.
    pub fn tokenize_plain(&self, text: &str) -> Vec<Token> {
        let cuts: Vec<_> = [0].into_iter().chain(self.inner_seams(text)).chain([text.len()]).collect();
        cuts.windows(2).flat_map(|cut| self.continuation(&text[cut[0]..cut[1]])).collect()
    }

    /// Splits the project's own markup into plain text and special tokens.
    pub fn split_markup<'a>(&self, markup: &'a str) -> Vec<Result<Token, &'a str>> {
        let (mut parts, mut from) = (Vec::new(), 0);
        for found in self.spellings.find_iter(markup) {
            parts.extend([Err(&markup[from..found.start()]), Ok(self.spelled[found.pattern()])]);
            from = found.end();
        }
        parts.push(Err(&markup[from..]));
        parts.retain(|part| *part != Err(""));
        parts
    }

    /// SentencePiece puts a space before whatever it tokenizes; a line break in front takes it instead.
    fn continuation(&self, text: &str) -> Vec<Token> {
        let tokens = self.memoised(text);
        let spelled: usize = tokens.iter().map(|&token| self.piece(token).len()).sum();
        if spelled == text.len() {
            return tokens;
        }
        let (lead, longer) = (self.raw("\n"), self.raw(&format!("\n{text}")));
        longer.strip_prefix(lead.as_slice()).map_or(tokens, <[Token]>::to_vec)
    }

    fn memoised(&self, text: &str) -> Vec<Token> {
        if !MEMO_BYTES.contains(&text.len()) {
            return self.raw(text);
        }
        let key = Digest::of([text]);
        if let Some(tokens) = lock(&self.memo).get(&key) {
            return tokens.clone();
        }
        let tokens = self.raw(text);
        lock(&self.memo).put(key, tokens.clone());
        tokens
    }

    fn raw(&self, text: &str) -> Vec<Token> {
        if text.is_empty() {
            return Vec::new();
        }
        let tokens = self.model.vocab().tokenize(text.as_bytes(), false, true);
        tokens.into_iter().map(|token| token.0 as Token).collect()
    }
}
