//! `shortlist man` and `shortlist completions`, both made from the definition of the command line.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Command;

#[derive(clap::Args)]
pub struct Man {
    /// Write a page for every command into this folder, instead of printing the main page
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

impl Man {
    pub fn run(self, command: Command) -> Result<()> {
        let Some(folder) = self.out else {
            return Ok(clap_mangen::Man::new(command).render(&mut io::stdout())?);
        };
        std::fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(command, &folder))
            .with_context(|| format!("cannot write to {}", folder.display()))
    }
}

#[derive(clap::Args)]
pub struct Completions {
    /// The shell that will read the script
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self, mut command: Command) -> Result<()> {
        // The generator panics if a write fails.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "shortlist", &mut script);
        Ok(io::stdout().write_all(&script)?)
    }
}
