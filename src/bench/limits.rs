//! What a user asks of a catalog's speed, energy and accuracy. Limits judge a run, and change none of its trials.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
pub struct Limits {
    /// Report the largest catalog whose 95th percentile of latency is at most this
    #[arg(long, value_name = "MS", value_parser = amount)]
    pub max_p95_ms: Option<f64>,
    /// Report the largest catalog whose mean energy for a request is at most this
    #[arg(long, value_name = "JOULES", value_parser = amount)]
    pub max_joules: Option<f64>,
    /// Report the largest catalog whose right call rate is at least this: 0.8 or 80%
    #[arg(long, value_name = "RATE", value_parser = rate)]
    pub min_right: Option<f64>,
}

impl Limits {
    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }
}

fn amount(text: &str) -> Result<f64, &'static str> {
    let amount = text.trim().parse::<f64>().ok();
    amount.filter(|amount| amount.is_finite() && *amount > 0.0).ok_or("write a number over 0, without a unit")
}

pub fn rate(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let rate = number.trim().parse::<f64>().ok().map(|number| number / whole);
    rate.filter(|rate| (0.0..=1.0).contains(rate)).ok_or("write it from 0 to 1, or with a % sign")
}
