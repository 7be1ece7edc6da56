//! `shortlist serve`: the daemon.

use anyhow::Result;

use crate::app::config::Config;
use crate::front::http::{self, Settings};

#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    settings: Settings,
}

impl Serve {
    pub fn run(self, config: &Config) -> Result<()> {
        http::serve(config, self.settings.resolve(config)?)
    }
}
