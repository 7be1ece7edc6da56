//! The daemon: OpenAI's and Ollama's protocols, search, metrics and the dashboard, over one router.
//!
//! `openai` and `ollama` only translate. Both make a `ChatRequest` and read `ChatEvent`s, and `chat`
//! takes the request through admission and indexing to the `worker` thread that owns the model.
//! Whatever a request leaves in memory is bounded, and no request can stop the daemon.

mod admission;
mod body;
mod chat;
mod compare;
mod dashboard;
mod error;
mod examples;
mod guard;
mod hidden;
pub mod log;
mod lookup;
mod mcp;
mod ollama;
mod openai;
mod phrases;
mod recorder;
mod reload;
mod server;
mod settings;
mod stats;
mod status;
mod tools;
mod upstream;
mod warm_up;
mod worker;

use std::fmt;
use std::io::{self, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};

use self::admission::Admission;
use self::guard::Guard;
use self::hidden::Hidden;
use self::mcp::Servers;
use self::recorder::Recorder;
use self::reload::Reloader;
pub use self::settings::Settings;
use self::tools::Tools;
use self::warm_up::{Room, WarmUp};
use self::worker::Worker;
use crate::app::config::Config;
use crate::callers::upstream::Upstream;
use crate::catalog::Catalog;
use crate::llm::plan::Shape;
use crate::machine::board::Root;
use crate::machine::measure::Meter;
use crate::mcp::Pool;
use crate::router::{Options, Planner, Router};

/// The most searches and embedding requests in progress or waiting.
const MAX_LOOKUPS: usize = 32;
/// These threads only move bytes; the cores belong to the model.
const NETWORK_THREADS: usize = 2;
const COMPUTE_THREADS: usize = 4;

/// The loaded language model.
struct Model {
    name: String,
    device: String,
    bytes: u64,
}

/// What every route shares.
struct Gateway {
    settings: Settings,
    /// The router's options where a request gives none.
    options: Options,
    model: Model,
    started: jiff::Timestamp,
    root: Root,
    meter: Meter,
    guard: Guard,
    chats: Admission,
    lookups: Admission,
    worker: Arc<Worker<Router>>,
    planner: Arc<Planner>,
    tools: Arc<Tools>,
    warm_up: WarmUp,
    recorder: Recorder,
    servers: Option<Servers>,
    hidden: Hidden,
    /// With one, no model is loaded and the worker has no thread.
    upstream: Option<Upstream>,
    /// Why the files on disk are not what is served.
    reload_error: Mutex<Option<String>>,
}

/// Runs the daemon until it is told to stop.
pub fn serve(config: &Config, settings: Settings) -> Result<()> {
    // What can be refused quickly comes before the model is loaded.
    let guard = Guard::new(&settings)?;
    let address = settings.address()?;
    let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    let (reloader, watch) = Reloader::watch(&config.tools);
    let catalog = Catalog::load(&config.tools)?;
    let gateway = Arc::new(Gateway::start(config, settings, guard)?);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(NETWORK_THREADS)
        .max_blocking_threads(COMPUTE_THREADS)
        .enable_all()
        .build()?;
    let outcome = gateway.start_serving(catalog).and_then(|()| {
        watch.follow(gateway.clone())?;
        runtime.block_on(server::serve(&gateway, listener, &reloader))
    });
    gateway.worker.stop();
    gateway.servers.iter().for_each(|servers| servers.pool.stop());
    gateway.recorder.stop();
    runtime.shutdown_background();
    outcome
}

impl Gateway {
    fn start(config: &Config, settings: Settings, guard: Guard) -> Result<Self> {
        let (options, root, recorder) = (config.options()?, config.root(), Recorder::start(&settings)?);
        let meter = Meter::start(&root);
        let _busy = meter.begin();
        let servers = Pool::start(&config.mcp)?.map(Servers::new).transpose()?;
        let (indexer, upstream) = (config.indexer()?, config.upstream(&meter)?);
        let (model, room, worker, planner) = match &upstream {
            Some(upstream) => upstream::stand_in(upstream),
            None => load_model(config, &settings, &meter)?,
        };
        Ok(Self {
            chats: Admission::new(settings.queue(), settings.timeout(), &worker),
            lookups: Admission::new(MAX_LOOKUPS, settings.timeout(), &worker),
            tools: Arc::new(Tools::new(indexer, planner.clone(), meter.clone())?),
            warm_up: WarmUp::new(&worker, room),
            started: jiff::Timestamp::now(),
            reload_error: None.into(),
            hidden: Hidden::default(),
            settings,
            options,
            model,
            root,
            meter,
            guard,
            worker,
            planner,
            recorder,
            servers,
            upstream,
        })
    }

    /// The one place where the served catalog changes. It indexes, so it blocks; on an error, the old stays.
    /// Others go through `serve_files`, which adds the MCP servers' tools.
    fn serve_catalog(&self, catalog: Catalog) -> Result<()> {
        if !catalog.is_empty() && catalog.digest() == self.tools.served().source().digest() {
            return Ok(());
        }
        catalog.warnings().iter().for_each(|warning| say(format_args!("warning: {warning}")));
        for phrase in &self.settings.phrases {
            if phrase.call_in(&catalog)?.is_none() && !catalog.is_empty() {
                say(format_args!("warning: a phrase calls `{}`, which is not a served tool", phrase.call));
            }
        }
        let toolbox = self.tools.replace(Arc::new(catalog))?;
        say(format_args!("serving {} tools with {}", toolbox.catalog().len(), self.model.name));
        self.warm_up.catalog(toolbox, &self.options);
        Ok(())
    }
}

type Loaded = (Model, Room, Arc<Worker<Router>>, Arc<Planner>);

fn load_model(config: &Config, settings: &Settings, meter: &Meter) -> Result<Loaded> {
    let (llm, plan) = config.planned_llm()?;
    say(format_args!("memory plan: {plan}"));
    let (engine, own_meter) = (plan.engine_settings(), meter.clone());
    let (name, device) = (llm.name.clone(), engine.device.to_string());
    let model = Model { name, device, bytes: llm.path.metadata()?.len() };
    let token_bytes = Shape::read(&llm.path)?.kv_bytes(1, engine.kv_type).max(1) as usize;
    let room = Room {
        memory_tokens: if settings.warms_up() { engine.prefix_cache_bytes / token_bytes } else { 0 },
        disk_tokens: engine.prefix_disk_bytes as usize / token_bytes,
    };
    let load = move || {
        let router = Router::load(&llm, &engine, own_meter)?;
        let planner = router.planner().clone();
        Ok((router, planner))
    };
    let (worker, planner) = Worker::start(load, Router::forget_prefixes)?;
    Ok((model, room, worker, planner))
}

/// Writes a line to stderr. Unlike `eprintln!`, it survives a full disk or a closed pipe.
fn say(line: fmt::Arguments) {
    _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// A panic under one of the gateway's locks leaves nothing half-changed that is worth refusing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
