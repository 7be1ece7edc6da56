//! `/health`, `/v1/stats` and `/metrics`. None of them waits for the model.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use serde::Serialize;
use serde_json::{Value, json};

use super::error::ApiError;
use crate::app::{Chore, Daemon, Error};
use crate::base::sync::lock;
use crate::machine::{board, measure};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// It needs no key, so it names nothing.
pub async fn health(State(daemon): State<Arc<Daemon>>) -> impl IntoResponse {
    let status =
        if daemon.service.model.worker.is_stuck() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
    (status, Json(condition(&daemon)))
}

fn condition(daemon: &Daemon) -> Value {
    let (chores, served) = (daemon.service.model.worker.chores(), &daemon.service.served);
    json!({
        "status": if daemon.service.model.worker.is_stuck() { "stuck" } else { "ok" },
        "warm": !chores.contains(&Chore::WarmCatalog),
        "tools": daemon.service.served.current().all.catalog().len(),
        "queue": daemon.chats.in_progress(),
        "background": chores.len(),
        "hashes": served.indexer.hashes(served.current().all.source(), &daemon.service.model.profile.hashes),
    })
}

#[derive(Serialize)]
struct Machine {
    simulated: bool,
    watts: Option<f64>,
    celsius: BTreeMap<String, f64>,
    resident_bytes: Option<u64>,
    available_bytes: u64,
}

impl Machine {
    /// Some thermal zones are slow to read.
    async fn read(daemon: Arc<Daemon>) -> Result<Self, ApiError> {
        let read = move || Self {
            simulated: daemon.service.root.is_simulated(),
            watts: daemon.service.meter.watts(),
            celsius: board::temperatures(&daemon.service.root),
            resident_bytes: measure::resident_bytes(),
            available_bytes: board::memory(&daemon.service.root).usable_bytes(),
        };
        tokio::task::spawn_blocking(read).await.map_err(|_| Error::panicked().into())
    }
}

/// What the dashboard shows.
pub async fn stats(State(daemon): State<Arc<Daemon>>) -> Result<Json<Value>, ApiError> {
    let machine = Machine::read(daemon.clone()).await?;
    Ok(Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "model": daemon.service.model.profile.model,
        "device": daemon.service.model.profile.device,
        "started": daemon.started.to_string(),
        "health": condition(&daemon),
        "reload_error": *lock(&daemon.service.served.reload_error),
        "mcp": daemon.service.served.pool.iter().flat_map(|pool| pool.status()).collect::<Vec<_>>(),
        "executes": daemon.service.served.executor().is_some(),
        "yes_and_no": daemon.service.served.indexer.wording().yes_and_no(),
        "machine": machine,
        "totals": daemon.recorder.stats.totals(),
    })))
}

pub async fn metrics(State(daemon): State<Arc<Daemon>>) -> Result<impl IntoResponse, ApiError> {
    let mut registry = Registry::with_prefix("shortlist");
    register_requests(&mut registry, &daemon);
    register_state(&mut registry, &daemon, Machine::read(daemon.clone()).await?);
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(|cause| Error::from(anyhow::Error::from(cause)))?;
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text))
}

type Label = [(&'static str, String); 1];
type Counters = Family<Label, Counter<f64, AtomicU64>>;

fn register_requests(registry: &mut Registry, daemon: &Daemon) {
    let (stats, totals) = (&daemon.recorder.stats, daemon.recorder.stats.totals());
    let answers = totals.requests.iter().map(|(name, &count)| (name, count as f64));
    registry.register("requests", "Chat requests answered", counters("strategy", answers));
    let errors = totals.errors.iter().map(|(code, &count)| (code, count as f64));
    registry.register("errors", "Requests refused or failed", counters("code", errors));
    registry.register("latency_seconds", "Time to answer", stats.latency_seconds.clone());
    registry.register("queue_seconds", "Time waiting for the model", stats.queue_seconds.clone());
    let tokens = [
        ("prompt", totals.prompt_tokens as f64),
        ("cached", totals.cached_tokens as f64),
        ("completion", totals.completion_tokens as f64),
        ("full_prompt", totals.full_prompt_tokens as f64),
    ];
    registry.register(
        "tokens",
        "Tokens, and those that the full list would have taken",
        counters("kind", tokens),
    );
    let offered = totals.tools.iter().map(|(name, uses)| (name, uses.offered as f64));
    registry.register("tool_offers", "Times that a tool was in the menu", counters("tool", offered));
    let called = totals.tools.iter().map(|(name, uses)| (name, uses.called as f64));
    registry.register("tool_calls", "Times that a tool was called", counters("tool", called));

    let compared = &totals.compared;
    let sides = [("shortlist", &compared.shortlist), ("full", &compared.full)];
    let seconds = sides.map(|(side, cost)| (side, cost.latency_ms / 1e3));
    registry.register("compared_seconds", "Time of the compared requests", counters("side", seconds));
    let joules = sides.iter().filter_map(|&(side, cost)| Some((side, cost.joules?)));
    registry.register("compared_joules", "Energy of the compared requests", counters("side", joules));

    let cpu = |kind| daemon.service.model.worker.chore_cpu(kind).as_secs_f64();
    let warm_up = cpu(Chore::WarmCatalog) + cpu(Chore::WarmRequest);
    for (name, help, value) in [
        ("energy_joules", "Settled energy of the answers", totals.joules),
        ("unlogged", "Entries that the log could not take", Some(totals.unlogged as f64)),
        ("comparisons", "Requests also answered with the full list", Some(compared.requests as f64)),
        ("comparisons_agreed", "Those with the same calls", Some(compared.same_calls as f64)),
        ("warm_up_cpu_seconds", "CPU time spent on warm-up", Some(warm_up)),
        ("compare_cpu_seconds", "CPU time spent on idle comparisons", Some(cpu(Chore::Compare))),
        ("cpu_seconds", "CPU time of the process", Some(measure::cpu_time().as_secs_f64())),
    ] {
        // What is not measured is left out.
        value.into_iter().for_each(|value| registry.register(name, help, ConstCounter::new(value)));
    }
}

fn register_state(registry: &mut Registry, daemon: &Daemon, machine: Machine) {
    let (served, list_bytes) = (&daemon.service.served, daemon.request_tools.cached_bytes());
    let is_warm = !daemon.service.model.worker.chores().contains(&Chore::WarmCatalog);
    let is_stale = lock(&served.reload_error).is_some();
    for (name, help, value) in [
        ("warm", "Whether the served catalog's warm-up is over", Some(f64::from(is_warm))),
        ("queue", "Chat requests in progress or waiting", Some(daemon.chats.in_progress() as f64)),
        ("catalog_tools", "Tools served", Some(served.current().all.catalog().len() as f64)),
        ("catalog_stale", "Whether the last reload of the tools failed", Some(is_stale.into())),
        ("request_tools_bytes", "Estimated memory of remembered tool lists", Some(list_bytes as f64)),
        ("simulated", "Whether sensors are read under --sysfs-root", Some(machine.simulated.into())),
        ("power_watts", "The sensor's latest reading", machine.watts),
        ("resident_bytes", "Memory of the process", machine.resident_bytes.map(|bytes| bytes as f64)),
    ] {
        value.into_iter().for_each(|value| registry.register(name, help, ConstGauge::new(value)));
    }
    let zones = Family::<Label, Gauge<f64, AtomicU64>>::default();
    for (zone, celsius) in machine.celsius {
        zones.get_or_create(&[("zone", zone)]).set(celsius);
    }
    registry.register("temperature_celsius", "Thermal zones", zones);
}

fn counters(label: &'static str, values: impl IntoIterator<Item = (impl ToString, f64)>) -> Counters {
    let family = Counters::default();
    for (key, value) in values {
        family.get_or_create(&[(label, key.to_string())]).inc_by(value);
    }
    family
}
