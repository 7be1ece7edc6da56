//! `shortlist models`: fetch models ahead of time, and see which are here.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::app::Config;
use crate::models::{self, Manifest};

/// What to do with models.
#[derive(clap::Subcommand, Debug)]
pub enum ModelsCommand {
    /// Download and convert a model, so that later commands work offline
    Pull {
        /// A name from `models list`, or a manifest file [default: the models in use]
        name: Option<String>,
    },
    /// Show the known models and which of them are pulled
    List {
        /// Show only this model
        name: Option<String>,
    },
    /// Print the path of a pulled model's weights
    Path {
        /// A name from `models list`, or a manifest file [default: the language model in use]
        name: Option<String>,
    },
}

impl ModelsCommand {
    pub fn run(self, config: &Config) -> Result<()> {
        let (named, device) = (config.model_name()?, config.select_device()?);
        let model = named.unwrap_or(models::default_llm(config.is_accelerated(&device)));
        let embedder = config.embedder.as_deref().unwrap_or(models::DEFAULT_EMBEDDER);
        let fallback = config.local_fallback(&device);
        match self {
            Self::Pull { name: Some(name) } if models::is_embedder(&name) => pull_embedder(&name),
            Self::Pull { name: Some(name) } => pull_llm(&name),
            Self::Pull { name: None } => {
                pull_llm(named.unwrap_or(models::SMALL_LLM))?;
                pull_embedder(embedder)?;
                fallback.map_or(Ok(()), pull_llm)
            }
            Self::List { name } => list(name.as_deref(), [model, embedder, fallback.unwrap_or(model)]),
            Self::Path { name } => {
                let path = pulled_path(name.as_deref().unwrap_or(model))?;
                Ok(writeln!(io::stdout(), "{}", path.display())?)
            }
        }
    }
}

fn pull_llm(name: &str) -> Result<()> {
    let llm = models::llm(Some(name), false)?;
    Ok(writeln!(io::stdout(), "{} is ready: {}", llm.name, llm.path.display())?)
}

fn pull_embedder(name: &str) -> Result<()> {
    let embedder = models::embedder(Some(name))?;
    Ok(writeln!(io::stdout(), "{} is ready: {}", embedder.name, embedder.weights.display())?)
}

fn pulled_path(name: &str) -> Result<PathBuf> {
    let path = if models::is_embedder(name) {
        models::pulled_embedder(Some(name))?.map(|embedder| embedder.weights)
    } else {
        models::pulled_llm(Some(name), false)?.map(|llm| llm.path)
    };
    path.with_context(|| format!("{name} is not pulled yet; run `shortlist models pull {name}`"))
}

fn list(only: Option<&str>, in_use: [&str; 3]) -> Result<()> {
    let wanted = |manifest: &&Manifest| only.is_none_or(|name| manifest.name.eq_ignore_ascii_case(name));
    let shown: Vec<_> = models::manifests().iter().filter(wanted).collect();
    let width = shown.iter().map(|manifest| manifest.name.len()).max().with_context(|| {
        format!("no model is named `{}`; `shortlist models list` shows them all", only.unwrap_or_default())
    })?;
    let mut out = io::stdout().lock();
    writeln!(out, "  {:width$}  KIND      PULLED   MEMORY  LICENSE     NOTES", "NAME")?;
    for manifest in shown {
        let Manifest { name, memory_mb, license, description, .. } = manifest;
        let mark = if in_use.iter().any(|used| used.eq_ignore_ascii_case(name)) { '*' } else { ' ' };
        let kind = if manifest.llm.is_some() { "llm" } else { "embedder" };
        let pulled = if manifest.is_pulled() { "yes" } else { "no" };
        writeln!(
            out,
            "{mark} {name:width$}  {kind:8}  {pulled:6}  {memory_mb:4} MB  {license:10}  {description}"
        )?;
    }
    Ok(())
}
