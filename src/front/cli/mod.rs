//! The command line. Results go to stdout; progress and warnings go to stderr.

mod ask;
mod asker;
mod bench;
mod check;
mod doctor;
mod examples;
mod help;
mod input;
mod log;
mod manual;
mod mcp;
mod models;
mod search;
mod setup;
mod table;
mod training;
mod tune;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::app::{Config, ServeSettings};
use crate::base::settings::Usage;
use crate::front::http::Server;

const MANUAL: &str = "\
Every command accepts the options above, and its own --help lists those that affect it.
Settings come from flags, then from SHORTLIST_* variables such as SHORTLIST_MODEL, then from
~/.config/shortlist/config.toml. Models and caches are in ~/.cache, the log and corrections in ~/.local/state.

Examples:
  shortlist ask --tools tools.json \"lock the door\"
  shortlist serve --mcp mcp.json";

/// Routes a request to a valid tool call on a small local model.
#[derive(Parser)]
#[command(name = "shortlist", version, max_term_width = 110, after_long_help = MANUAL)]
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
    /// Be an MCP server on stdio, with one tool that finds tools and one that calls them
    Mcp,
    /// Serve OpenAI's and Ollama's protocols, and the dashboard
    Serve(ServeSettings),
    /// Export the records that `serve` has logged
    Log(log::Log),
    /// Measure accuracy, latency, tokens and energy against the number of tools
    Bench(Box<bench::Bench>),
    /// Report what in a catalog will confuse a model, and what to change
    Check(check::Check),
    /// Teach the router which tool serves a request
    #[command(subcommand)]
    Examples(examples::ExamplesCommand),
    /// Fetch and locate models
    #[command(subcommand)]
    Models(models::ModelsCommand),
    /// Describe this machine and the memory plan, and list each problem with its cure
    Doctor(doctor::Doctor),
    /// Measure the model's speed on this device, which `auto` then takes into account
    Tune(tune::Tune),
    /// Print the manual page
    Man(manual::Man),
    /// Print a shell's completion script
    Completions(manual::Completions),
    /// For `scripts/train`: its inputs and its verdict
    #[command(subcommand, hide = true)]
    Training(training::TrainingCommand),
}

/// Runs the command that the process's arguments name.
///
/// The exit code is 0 on success, 2 on bad usage, and 1 if anything failed.
pub fn run() -> ExitCode {
    crate::base::log::init();
    let cli = Cli::from_arg_matches(&Cli::definition().get_matches()).unwrap_or_else(|error| error.exit());
    let Err(error) = cli.run() else { return ExitCode::SUCCESS };
    // Whoever closed the pipe, such as `head`, has all that they want.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    tracing::error!("{error:#}");
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}

impl Cli {
    fn definition() -> clap::Command {
        help::with_flags_that_matter(Self::command())
    }

    fn run(self) -> Result<()> {
        let config = self.config.resolve()?;
        config.schedule()?;
        match self.command {
            Command::Ask(ask) => ask.run(&config),
            Command::Search(search) => search.run(&config),
            Command::Check(check) => check.run(&config),
            Command::Examples(examples) => examples.run(&config),
            Command::Training(training) => training.run(&config),
            Command::Doctor(doctor) => doctor.run(&config),
            Command::Tune(tune) => tune.run(&config),
            Command::Man(man) => man.run(Self::definition()),
            Command::Completions(completions) => completions.run(Self::definition()),
            Command::Mcp => mcp::run(&config),
            Command::Serve(flags) => {
                let settings = config.serve_settings(flags)?;
                Server::bind(&settings)?.run(&config.daemon(&settings)?)
            }
            Command::Log(log) => log.run(&config),
            Command::Bench(bench) => bench.run(&config),
            Command::Models(models) => models.run(&config),
        }
    }
}
