//! Measures what a forward pass costs on this device.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::context::{Context, Guess};
use crate::llm::error::Error;
use crate::llm::run::Run;
use crate::llm::token::Token;

/// About the length of a prompt with one tool.
const PREFIX_TOKENS: usize = 200;
pub const BATCHES: [usize; 5] = [1, 4, 16, 32, 64];
const ROUNDS: usize = 5;

/// The median time of a pass over each of [`BATCHES`], after a short prefix, with one row of logits.
pub fn pass_costs(context: &mut Context) -> Result<[Duration; BATCHES.len()], Error> {
    // Any tokens cost the same, and every vocabulary has these.
    let tokens: Vec<Token> = (0..=PREFIX_TOKENS as Token).map(|n| 10 + n % 100).collect();
    context.leave_parts();
    let mut run = Run::default();
    let mut times = BATCHES.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (batch, times) in BATCHES.into_iter().zip(&mut times) {
            context.extend(&tokens[..PREFIX_TOKENS], &mut run)?;
            let rest = vec![Guess { token: tokens[0], open: false }; batch - 1];
            let started = Instant::now();
            context.evaluate(&tokens, &rest, &mut run)?;
            black_box(context.logits_after(&tokens).map(|logits| logits.all().len()));
            times.push(started.elapsed());
        }
    }
    Ok(times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1))
}
