//! Answers for `ask`: from the local model or an upstream one, and with `--execute` from the tools' results.

use std::fs::File;
use std::future::ready;
use std::io::{BufRead, BufReader, Write};
use std::sync::Arc;

use anyhow::Result;
use tokio::runtime::{self, Runtime};

use super::input::printable;
use crate::app::config::Config;
use crate::callers::upstream::Upstream;
use crate::chat::Call;
use crate::machine::measure::Meter;
use crate::mcp::{Executed, Execution, LiveToolbox, Source};
use crate::router::{Answer, Control, Request, Router, Toolbox};

pub struct Answerer {
    model: Model,
    tools: LiveToolbox,
    pub meter: Meter,
}

enum Model {
    Local(Box<Router>),
    Upstream(Box<Upstream>, Runtime),
}

impl Answerer {
    pub fn load(config: &Config) -> Result<Self> {
        let meter = Meter::start(&config.root());
        let _loading = meter.begin();
        let tools = super::live_toolbox(config)?;
        let toolbox = super::first_toolbox(&tools)?;
        let model = if let Some(upstream) = config.upstream(&meter)? {
            upstream.planner().catalog_tokens(&toolbox)?;
            let runtime = runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
            Model::Upstream(upstream.into(), runtime)
        } else {
            let router = config.router(meter.clone())?;
            router.planner().catalog_tokens(&toolbox)?;
            Model::Local(router.into())
        };
        Ok(Self { model, tools, meter })
    }

    /// The answer, and with `--execute` the calls that led to it.
    pub fn answer(&mut self, request: &Request) -> Result<(Answer, Option<Vec<Executed>>)> {
        let toolbox = self.tools.toolbox()?;
        let Some(pool) = self.tools.pool().filter(|pool| pool.settings.executes()) else {
            return Ok((self.model.answer(&toolbox, request.clone())?, None));
        };
        let model = |request| ready(tokio::task::block_in_place(|| self.model.answer(&toolbox, request)));
        let mut execution = Execution::new(pool, &toolbox, &self.meter, request.clone());
        match (pool.block_on(execution.run(model, is_confirmed)), execution.effects()) {
            (Ok(answer), _) => Ok((answer, Some(execution.executed))),
            (Err(error), Some(effects)) => Err(error.context(effects)),
            (Err(error), None) => Err(error),
        }
    }
}

impl Model {
    fn answer(&mut self, toolbox: &Arc<Toolbox>, request: Request) -> Result<Answer> {
        Ok(match self {
            Self::Local(router) => router.answer(toolbox, &request, Control::default())?,
            Self::Upstream(upstream, runtime) => {
                runtime.block_on(upstream.answer(toolbox.clone(), request, None, &|_| {}))?
            }
        })
    }
}

pub fn shown(call: &Call) -> String {
    match &call.server {
        Some(server) => format!("{server}: {}({})", call.name, call.arguments),
        None => format!("{}({})", call.name, call.arguments),
    }
}

/// Asks on the terminal itself, since stdin may hold the requests.
fn is_confirmed(call: &Call) -> bool {
    let ask = || -> std::io::Result<String> {
        let mut terminal = File::options().read(true).write(true).open("/dev/tty")?;
        write!(terminal, "Run {}? [y/N] ", printable(&shown(call)))?;
        let mut reply = String::new();
        BufReader::new(terminal).read_line(&mut reply)?;
        Ok(reply.trim().to_lowercase())
    };
    let reply = ask().inspect_err(|_| {
        let rule = format!("{}/{}", call.server.as_deref().unwrap_or("*"), call.name);
        eprintln!("warning: there is no terminal to confirm a call on; --allow {rule:?} lets it run");
    });
    reply.is_ok_and(|reply| reply == "y" || reply == "yes")
}
