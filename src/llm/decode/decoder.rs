//! Decodes one reply: text, calls under a grammar, or text and then calls.
//!
//! Tokens that the grammar forces, and tokens that [`draft`] guesses, ride along in the pass that has
//! to run anyway. Every open choice is still the model's, so the reply is that of plain decoding.

use anyhow::{Context as _, Result};
use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::draft::draft;
use super::grammar::Grammars;
use super::job::{Appraisal, Calling, Choice, Gate, Job, Output, Written};
use super::sampling::Sampler;
use super::text_stream::TextStream;
use crate::llm::llama::context::{Guess, MAX_OUTPUTS};
use crate::llm::llama::logits::Logits;
use crate::llm::prompt::prompter::Prompter;
use crate::llm::prompt::syntax::Syntax;
use crate::llm::prompt::vocab::Vocab;
use crate::llm::token::Token;

const MAX_GUESSED_TOKENS: usize = 64;

/// Which tokens may start a call, and which may start or continue text.
pub struct Openings {
    calls: SimpleVob,
    text: SimpleVob,
}

impl Openings {
    pub fn new(calls: Option<&mut Matcher>, text: &SimpleVob) -> Result<Self> {
        let calls = calls.map_or_else(|| Ok(SimpleVob::alloc(text.len())), Matcher::compute_mask)?;
        let mut text = text.clone();
        calls.iter_set_entries(|token| text.disallow_token(token as Token));
        Ok(Self { calls, text })
    }

    /// The best way to start a call, and its lead over the best text.
    pub fn margin(&self, logits: &Logits, weighs_text: bool) -> Option<(Token, f32)> {
        let text = weighs_text.then(|| logits.best(&self.text)).flatten();
        let (token, logit) = logits.best(&self.calls)?;
        Some((token, text.map_or(f32::INFINITY, |(_, text)| logit - text)))
    }
}

/// Every token that is text or ends a reply. So `<think>` and its kin are never chosen.
pub fn text_tokens(vocab: &Vocab) -> SimpleVob {
    let mut mask = SimpleVob::alloc(vocab.size());
    let plain = (0..vocab.size() as Token).filter(|&token| !vocab.is_special(token));
    plain.chain(vocab.ends().iter().copied()).for_each(|token| mask.allow_token(token));
    mask
}

/// The form in which a reply's calls are written.
#[derive(Clone, Copy, PartialEq)]
pub enum Form<'a> {
    /// That of the model's own template.
    Template,
    /// That of its adapter, which has one call. The `nullable` parameters may be `null`.
    Tuned { nullable: &'a [&'a str] },
}

/// The state of a reply between passes.
pub struct Decoder<'a> {
    job: &'a Job<'a>,
    vocab: &'a Vocab,
    syntax: &'static Syntax,
    text_tokens: &'a SimpleVob,
    calls: Option<Matcher>,
    format: Option<Matcher>,
    sampler: Sampler,
    stream: TextStream<'a>,
    /// The prompt and the reply so far.
    sequence: Vec<Token>,
    /// Present from the first token of the first call.
    written: Option<Written>,
    appraisal: Option<Appraisal>,
    max_length: usize,
    finished: bool,
}

impl<'a> Decoder<'a> {
    pub fn new(
        job: &'a Job<'a>,
        form: Form,
        prompter: &'a Prompter,
        grammars: &mut Grammars,
        text_tokens: &'a SimpleVob,
        context_tokens: usize,
        sink: &'a mut dyn FnMut(&str),
    ) -> Result<Self> {
        let syntax = if form == Form::Template { prompter.syntax } else { prompter.dialect()?.syntax() };
        let calls = job.calling.as_ref().map(|calling| match form {
            Form::Template => grammars.calls(&calling.tools, calling.max_calls),
            Form::Tuned { nullable } => grammars.tuned_call(syntax, calling.tools[0], nullable),
        });
        let mut decoder = Self {
            job,
            vocab: &prompter.vocab,
            syntax,
            text_tokens,
            calls: calls.transpose()?,
            format: job.format.map(|schema| grammars.json(schema)).transpose()?,
            sampler: Sampler::new(job.sampling, prompter.vocab.size()),
            stream: TextStream::new(job.stop, sink),
            sequence: job.prompt.tokens.clone(),
            written: None,
            appraisal: None,
            max_length: job.prompt.tokens.len().saturating_add(job.max_tokens).min(context_tokens),
            finished: false,
        };
        decoder.open_call()?;
        Ok(decoder)
    }

    /// Starts a call that must be made and can start only one way. A call without choices then takes no pass.
    fn open_call(&mut self) -> Result<()> {
        let is_certain = |calling: &Calling| matches!(calling.gate, Gate::Open) && !calling.weighs_text;
        let Some(calls) = self.calls.as_mut().filter(|_| self.job.calling.as_ref().is_some_and(is_certain))
        else {
            return Ok(());
        };
        match calls.compute_mask()?.iter().take(2).collect::<Vec<_>>()[..] {
            [only] => self.push_call(only),
            _ => Ok(()),
        }
    }

    pub fn sequence(&self) -> &[Token] {
        &self.sequence
    }

    pub fn is_done(&self) -> bool {
        self.finished || self.sequence.len() >= self.max_length
    }

    /// Whether the reply came to its end, rather than to its limit.
    pub fn is_finished(&self) -> bool {
        self.finished
    }

    /// Takes the model's choice of the next token, and any that the grammar then forces.
    pub fn step(&mut self, logits: &Logits, state: impl FnOnce() -> Vec<f32>) -> Result<()> {
        match (&mut self.written, &mut self.calls) {
            (Some(written), Some(calls)) => {
                let mut allowed = calls.compute_mask_or_eos()?;
                // A model that was refused a `null` writes the key's last token again, which here would open a
                // string with a colon.
                let token = loop {
                    let (token, _) = logits.best(&allowed).context("no token can continue the call")?;
                    if !(written.bytes.ends_with(b"\":") && self.vocab.piece(token).starts_with(b"\":")) {
                        break token;
                    }
                    allowed.disallow_token(token);
                };
                // In place of a word that nobody said, the model may have wanted any other, however rare.
                let word = String::from_utf8_lossy(self.vocab.piece(token)).to_lowercase();
                let request =
                    self.job.calling.as_ref().and_then(|calling| calling.request).unwrap_or_default();
                if word.starts_with(char::is_alphabetic)
                    && written
                        .bytes
                        .strip_suffix(b"\"")
                        .is_some_and(|before| before.trim_ascii_end().ends_with(b":"))
                    && !request.to_lowercase().contains(&word)
                {
                    logits.all();
                }
                let bytes = written.bytes.len()..written.bytes.len() + self.vocab.piece(token).len();
                written.choices.push(Choice { bytes, odds: logits.odds(token, Some(&allowed)) });
                self.push_call(token)
            }
            _ => self.step_in_text(logits, state),
        }
    }

    fn step_in_text(&mut self, logits: &Logits, state: impl FnOnce() -> Vec<f32>) -> Result<()> {
        let formatted = self.format.as_mut().map(Matcher::compute_mask_or_eos).transpose()?;
        let text = formatted.as_ref().unwrap_or(self.text_tokens);
        let at_start = self.stream.is_blank();
        let mut openings = Openings::new(self.calls.as_mut(), text)?;
        if let Some(calling) = &self.job.calling
            && let Some((token, margin)) =
                openings.margin(logits, calling.weighs_text || matches!(calling.gate, Gate::Model))
        {
            let appraisal = self.appraisal.get_or_insert_with(|| Appraisal { margin, hidden_state: state() });
            // After some text, only a special token is unmistakably a call.
            let may_call = at_start || (self.vocab.is_special(token) && formatted.is_none());
            let calls = match calling.gate {
                Gate::Model => may_call && margin >= 0.0,
                Gate::Open => true,
                Gate::If(test) => test(appraisal),
            };
            if calls {
                return self.push_call(token);
            }
            if matches!(calling.gate, Gate::If(_)) {
                self.finished = true;
                return Ok(());
            }
        }
        if !at_start || openings.text.is_zero() {
            openings.text = text.clone();
        }
        if self.job.reports && formatted.is_none() && self.ends_on_colon() {
            self.vocab.ends().iter().for_each(|&end| openings.text.disallow_token(end));
        }
        let token = self.sampler.choose(logits, &openings.text).context("no token can continue the text")?;
        self.sequence.push(token);
        self.finished = self.vocab.ends().contains(&token) || self.stream.push(self.vocab.piece(token));
        if let Some(format) = self.format.as_mut().filter(|_| !self.finished) {
            format.consume_token(token)?;
            self.finished = format.is_stopped();
        }
        Ok(())
    }

    fn ends_on_colon(&self) -> bool {
        let mut pieces = self.sequence[self.job.prompt.tokens.len()..].iter().rev();
        pieces.find_map(|&token| self.vocab.piece(token).trim_ascii().last()) == Some(&b':')
    }

    fn push_call(&mut self, token: Token) -> Result<()> {
        if self.vocab.ends().contains(&token) {
            self.sequence.push(token);
            self.finished = true;
            return Ok(());
        }
        let calls = self.calls.as_mut().context("no call is allowed")?;
        let tokens = advance(calls, token)?;
        self.finished = calls.is_stopped();
        let bytes = &mut self.written.get_or_insert_default().bytes;
        tokens.iter().for_each(|&token| bytes.extend(self.vocab.piece(token)));
        self.sequence.extend(tokens);
        if self.sequence.len() > self.max_length {
            self.sequence.truncate(self.max_length);
            self.finished = false;
        }
        Ok(())
    }

    /// The tokens that probably come next, to be evaluated in the coming pass.
    pub fn guesses(&self) -> Vec<Guess> {
        let mut guesses = Vec::new();
        // Any error only ends the guessing.
        _ = self.guess(&mut guesses);
        guesses
    }

    fn guess(&self, guesses: &mut Vec<Guess>) -> Option<()> {
        let calling = self.job.calling.as_ref()?;
        let at_start = self.sequence.len() == self.job.prompt.tokens.len();
        let reply = self.written.as_ref().map(|written| &written.bytes[..]).or(at_start.then_some(&[]))?;
        let draft = draft(self.syntax, &calling.tools, calling.request?, str::from_utf8(reply).ok()?);
        let (mut matcher, mut rest) = (self.calls.clone()?, draft.text.as_str());
        let room = MAX_GUESSED_TOKENS.min(self.max_length - self.sequence.len());
        // The token after a tuned call says whether another follows, so that call's end is evaluated too.
        let needs_end = self.syntax.is_tuned();
        // The logits after the sequence are wanted as well, and in an appraisal those after the prompt.
        for _ in 2..MAX_OUTPUTS {
            let token = match *self.vocab.split_markup(rest).first()? {
                Ok(special) => special,
                Err(text) => *self.vocab.tokenize_plain(text).first()?,
            };
            let tokens = advance(&mut matcher, token).ok()?;
            if (matcher.is_stopped() && !needs_end) || guesses.len() + tokens.len() >= room {
                break;
            }
            guesses.extend(tokens.iter().map(|&token| Guess { token, open: false }));
            guesses.last_mut()?.open = true;
            let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.vocab.piece(token)).copied().collect();
            rest = rest.strip_prefix(str::from_utf8(&bytes).ok()?)?;
        }
        Some(())
    }

    pub fn finish(self) -> Result<Output> {
        let (cut_off, called) = (!self.finished, self.written.is_some());
        let written = self.written.unwrap_or_default();
        let calls = match &self.job.calling {
            Some(calling) if called && !cut_off => {
                let names: Vec<_> = calling.tools.iter().map(|tool| tool.name).collect();
                self.syntax.parse(str::from_utf8(&written.bytes)?, &names)?
            }
            _ => Vec::new(),
        };
        Ok(Output { text: self.stream.finish(), calls, cut_off, called, appraisal: self.appraisal, written })
    }
}

/// Consumes `token` and whatever it forces, and returns them all.
fn advance(matcher: &mut Matcher, token: Token) -> Result<Vec<Token>> {
    let (mut tokens, mut next) = (Vec::new(), vec![token]);
    while !next.is_empty() {
        matcher.consume_tokens(&next)?;
        tokens.append(&mut next);
        if !matcher.is_stopped() {
            next = matcher.compute_ff_tokens();
        }
    }
    Ok(tokens)
}
