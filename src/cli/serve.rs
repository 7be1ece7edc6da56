//! `shortlist serve`: the daemon.

use anyhow::Result;

use crate::config::Config;
use crate::gateway::{self, Settings};

#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    settings: Settings,
}

impl Serve {
    pub fn run(self, config: &Config) -> Result<()> {
        gateway::serve(config, self.settings.resolve(config)?)
    }
}
