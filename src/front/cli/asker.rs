//! Puts requests to the service for a command, which waits for each reply.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::sync::Arc;

use anyhow::Result;
use tokio::runtime::{self, Runtime};

use super::input::printable;
use super::setup;
use crate::app::{Compare, Config, Job, Reply, Service};
use crate::chat::Call;
use crate::router::{Request, Toolbox};

pub struct Asker {
    pub service: Service,
    runtime: Runtime,
}

impl Asker {
    pub fn load(config: &Config) -> Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let asker = Self { service: config.service(setup::served(config)?, false)?, runtime };
        asker.service.model.planner.catalog_tokens(&*asker.toolbox()?)?;
        Ok(asker)
    }

    pub fn toolbox(&self) -> Result<Arc<Toolbox>> {
        setup::toolbox(&self.service.served)
    }

    pub fn ask(&self, request: &Request, compare: Compare) -> Result<Reply> {
        let (toolbox, job) =
            (self.service.served.latest()?, Job { compare, confirm: Some(is_confirmed), ..Job::default() });
        Ok(self.runtime.block_on(self.service.answer(&toolbox, request, &job))?.0)
    }
}

impl Drop for Asker {
    fn drop(&mut self) {
        self.service.stop();
    }
}

/// A call as a person reads it.
pub fn call_text(call: &Call) -> String {
    match &call.server {
        Some(server) => format!("{server}: {}({})", call.name, call.arguments),
        None => format!("{}({})", call.name, call.arguments),
    }
}

/// Asks on the terminal itself, since stdin may hold the requests.
fn is_confirmed(call: &Call) -> bool {
    let ask = || -> std::io::Result<String> {
        let mut terminal = File::options().read(true).write(true).open("/dev/tty")?;
        write!(terminal, "Run {}? [y/N] ", printable(&call_text(call)))?;
        let mut reply = String::new();
        BufReader::new(terminal).read_line(&mut reply)?;
        Ok(reply.trim().to_lowercase())
    };
    let reply = ask().inspect_err(|_| {
        let rule = format!("{}/{}", call.server.as_deref().unwrap_or("*"), call.name);
        tracing::warn!("there is no terminal to confirm a call on; --allow {rule:?} lets it run");
    });
    reply.is_ok_and(|reply| reply == "y" || reply == "yes")
}
