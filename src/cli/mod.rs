//! The command line. Results go to stdout; progress and warnings go to stderr.

mod ask;
mod doctor;
mod input;
mod manual;
mod models;
mod search;
mod table;

use std::io;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};

use crate::config::{Config, Usage};
use crate::inference::Cancel;
use crate::retrieval::Persist;
use crate::router::Toolbox;

/// Routes a request to a valid tool call on a small local model.
#[derive(Parser)]
#[command(name = "shortlist", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    config: Config,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a request with tool calls or text
    Ask(ask::Ask),
    /// Rank the tools for a query, without loading the language model's weights
    Search(search::Search),
    /// Fetch and locate models
    #[command(subcommand)]
    Models(models::ModelsCommand),
    /// Describe this machine and the memory plan, and list each problem with its cure
    Doctor(doctor::Doctor),
    /// Print the manual page
    Man(manual::Man),
    /// Print a shell's completion script
    Completions(manual::Completions),
}

/// Runs the command that the process's arguments name.
///
/// The exit code is 0 on success, 2 on bad usage, and 1 if anything failed.
pub fn run() -> ExitCode {
    let Err(error) = Cli::parse().run() else { return ExitCode::SUCCESS };
    // Whoever closed the pipe, such as `head`, has all that they want.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {error:#}");
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}

impl Cli {
    fn run(self) -> Result<()> {
        let config = self.config.resolve()?;
        config.schedule()?;
        match self.command {
            Command::Ask(ask) => ask.run(&config),
            Command::Search(search) => search.run(&config),
            Command::Doctor(doctor) => doctor.run(&config),
            Command::Man(man) => man.run(),
            Command::Completions(completions) => completions.run(),
            Command::Models(models) => {
                let accelerated = config.is_accelerated(&config.select_device()?);
                models.run(config.model_name()?, config.embedder.as_deref(), accelerated)
            }
        }
    }
}

/// Indexes the configured tools, for a command that is of no use without any.
fn toolbox(config: &Config) -> Result<Toolbox> {
    ensure!(!config.tools.is_empty(), Usage("no tools were given; add --tools PATH".into()));
    let catalog = config.catalog()?;
    ensure!(!catalog.is_empty(), "--tools names no tools");
    config.indexer()?.toolbox(catalog, Persist::Disk, &Cancel::default())
}
