//! `shortlist tune`: measures this device's rates, which decide how widely `auto` votes.

use std::io::{self, Write};

use anyhow::{Context, Result};
use serde_json::json;

use super::table::table;
use crate::app::Config;
use crate::base::{document, paths};
use crate::llm::{BATCHES, Engine};
use crate::machine::measure::millis;

#[derive(clap::Args)]
pub struct Tune {
    /// Write the rates to the config file
    #[arg(long)]
    save: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Tune {
    pub fn run(self, config: &Config) -> Result<()> {
        let (llm, plan) = config.planned_llm()?;
        let costs = Engine::load(&llm, &plan.engine_settings())?.pass_costs()?;
        let rate = |at: usize| (10.0 * BATCHES[at] as f64 / costs[at].as_secs_f64()).round() / 10.0;
        let rates = [("prefill_tokens_per_s", rate(BATCHES.len() - 1)), ("decode_tokens_per_s", rate(0))];
        let passes = BATCHES.into_iter().zip(costs.map(millis));
        let mut out = io::stdout();
        if self.json {
            let passes: Vec<_> = passes.map(|(tokens, ms)| json!({"tokens": tokens, "ms": ms})).collect();
            let mut report = json!({"model": llm.name, "passes": passes});
            rates.iter().for_each(|&(key, rate)| report[key] = rate.into());
            writeln!(out, "{report}")?;
        } else {
            let mut rows = vec![vec!["tokens in a pass".to_owned(), "ms".to_owned()]];
            rows.extend(passes.map(|(tokens, ms)| vec![tokens.to_string(), format!("{ms:.1}")]));
            write!(out, "{}\n\n{}", table(&rows, 0), with_settings("", &rates)?)?;
        }
        if self.save {
            let path = config.config.clone().unwrap_or_else(|| paths::config_dir().join("config.toml"));
            let source =
                if path.exists() { document::read(&path, u64::MAX)? } else { "version = 1\n".into() };
            // Through a link to its target, and with the permissions that it had, since it may hold a key.
            let path = path.canonicalize().unwrap_or(path);
            let permissions = path.metadata().map(|file| file.permissions());
            paths::write_atomically(&path, with_settings(&source, &rates)?.as_bytes())?;
            permissions
                .map_or(Ok(()), |kept| std::fs::set_permissions(&path, kept))
                .with_context(|| format!("cannot write {}", path.display()))?;
            eprintln!("Saved in {}", path.display());
        }
        Ok(())
    }
}

/// A TOML file with these top-level keys set, and its comments and layout kept.
fn with_settings(source: &str, settings: &[(&str, f64)]) -> Result<String> {
    let mut document: toml_edit::DocumentMut = source.parse()?;
    settings.iter().for_each(|&(key, value)| document[key] = toml_edit::value(value));
    Ok(document.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn saving_keeps_the_rest_of_the_file() {
        let saved =
            with_settings("# mine\nthreads = 2\na = 1.0\n\n[serve]\na = 3\n", &[("a", 5.5), ("b", 7.0)]);
        assert_eq!(saved.unwrap(), "# mine\nthreads = 2\na = 5.5\nb = 7.0\n\n[serve]\na = 3\n");
    }
}
