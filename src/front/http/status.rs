//! `/health`, `/v1/stats` and `/metrics`. None of them waits for the model.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde::Serialize;
use serde_json::{Value, json};

use super::error::ApiError;
use crate::app::{Chore, Daemon, Error};
use crate::base::sync::lock;
use crate::machine::board;
use crate::machine::measure;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// It needs no key, so it names nothing.
pub async fn health(State(daemon): State<Arc<Daemon>>) -> impl IntoResponse {
    let status =
        if daemon.service.model.worker.is_stuck() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
    (status, Json(condition(&daemon)))
}

fn condition(daemon: &Daemon) -> Value {
    let chores = daemon.service.model.worker.chores();
    json!({
        "status": if daemon.service.model.worker.is_stuck() { "stuck" } else { "ok" },
        "warm": !chores.contains(&Chore::WarmCatalog),
        "tools": daemon.service.served.current().all.catalog().len(),
        "queue": daemon.chats.in_progress(),
        "background": chores.len(),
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
            resident_bytes: resident_bytes(),
            available_bytes: board::memory(&daemon.service.root).usable_bytes(),
        };
        tokio::task::spawn_blocking(read).await.map_err(|_| Error::panicked().into())
    }
}

fn resident_bytes() -> Option<u64> {
    let status = board::read_text(Path::new("/proc/self/status")).ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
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
        "machine": machine,
        "totals": daemon.recorder.stats.totals(),
    })))
}

pub async fn metrics(State(daemon): State<Arc<Daemon>>) -> Result<impl IntoResponse, ApiError> {
    let mut scrape = Scrape(Registry::default());
    scrape.requests(&daemon);
    scrape.daemon(&daemon);
    scrape.machine(Machine::read(daemon).await?);
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &scrape.0)
        .map_err(|cause| Error::from(anyhow::Error::from(cause)))?;
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text))
}

type Real = Counter<f64, AtomicU64>;
type Level = Gauge<f64, AtomicU64>;
type Label = [(&'static str, String); 1];

/// The metrics at one moment. One that is not measured is left out.
struct Scrape(Registry);

impl Scrape {
    fn requests(&mut self, daemon: &Daemon) {
        let stats = &daemon.recorder.stats;
        let totals = stats.totals();
        let real = |(name, count): (&str, u64)| (name.to_owned(), count as f64);
        let answers = totals.requests.iter().map(|(name, &count)| real((name, count)));
        self.counters("requests", "Chat requests answered", "strategy", answers);
        self.counters("errors", "Requests refused or failed", "code", totals.errors.into_iter().map(real));
        self.0.register("shortlist_latency_seconds", "Time to answer", stats.latency_seconds.clone());
        self.0.register("shortlist_queue_seconds", "Time waiting for the model", stats.queue_seconds.clone());
        let tokens = [
            ("prompt", totals.prompt_tokens),
            ("cached", totals.cached_tokens),
            ("completion", totals.completion_tokens),
            ("full_prompt", totals.full_prompt_tokens),
        ];
        self.counters(
            "tokens",
            "Tokens, and those that the full list would have taken",
            "kind",
            tokens.map(real),
        );
        let offered = totals.tools.iter().map(|(name, uses)| real((name, uses.offered)));
        self.counters("tool_offers", "Times that a tool was in the menu", "tool", offered);
        let called = totals.tools.iter().map(|(name, uses)| real((name, uses.called)));
        self.counters("tool_calls", "Times that a tool was called", "tool", called);
        self.counter("energy_joules", "Settled energy of the answers", totals.joules);
        self.counter("unlogged", "Entries that the log could not take", Some(totals.unlogged as f64));

        let compared = totals.compared;
        self.counter(
            "comparisons",
            "Requests also answered with the full list",
            Some(compared.requests as f64),
        );
        self.counter("comparisons_agreed", "Those with the same calls", Some(compared.same_calls as f64));
        let sides = [("shortlist", &compared.shortlist), ("full", &compared.full)];
        let seconds = sides.map(|(side, cost)| (side.into(), cost.latency_ms / 1e3));
        self.counters("compared_seconds", "Time of the compared requests", "side", seconds);
        let joules = sides.iter().filter_map(|&(side, cost)| Some((side.into(), cost.joules?)));
        self.counters("compared_joules", "Energy of the compared requests", "side", joules);
    }

    fn daemon(&mut self, daemon: &Daemon) {
        let cpu = |kind| daemon.service.model.worker.chore_cpu(kind).as_secs_f64();
        let warm_up = cpu(Chore::WarmCatalog) + cpu(Chore::WarmRequest);
        self.counter("warm_up_cpu_seconds", "CPU time spent on warm-up", Some(warm_up));
        self.counter("compare_cpu_seconds", "CPU time spent on idle comparisons", Some(cpu(Chore::Compare)));
        self.counter("cpu_seconds", "CPU time of the process", Some(measure::cpu_time().as_secs_f64()));
        let is_warm = !daemon.service.model.worker.chores().contains(&Chore::WarmCatalog);
        let levels = [
            ("warm", "Whether the served catalog's warm-up is over", is_warm.into()),
            ("queue", "Chat requests in progress or waiting", daemon.chats.in_progress()),
            ("catalog_tools", "Tools served", daemon.service.served.current().all.catalog().len()),
            (
                "catalog_stale",
                "Whether the last reload failed",
                lock(&daemon.service.served.reload_error).is_some().into(),
            ),
            (
                "request_tools_bytes",
                "Estimated memory of remembered tool lists",
                daemon.request_tools.cached_bytes(),
            ),
        ];
        for (name, help, level) in levels {
            self.gauge(name, help, Some(level as f64));
        }
    }

    fn machine(&mut self, machine: Machine) {
        self.gauge(
            "simulated",
            "Whether sensors are read under --sysfs-root",
            Some(u8::from(machine.simulated).into()),
        );
        self.gauge("power_watts", "The sensor's latest reading", machine.watts);
        self.gauge(
            "resident_bytes",
            "Memory of the process",
            machine.resident_bytes.map(|bytes| bytes as f64),
        );
        let zones = Family::<Label, Level>::default();
        for (zone, celsius) in machine.celsius {
            zones.get_or_create(&[("zone", zone)]).set(celsius);
        }
        self.0.register("shortlist_temperature_celsius", "Thermal zones", zones);
    }

    fn counter(&mut self, name: &str, help: &str, value: Option<f64>) {
        if let Some(value) = value {
            let counter = Real::default();
            counter.inc_by(value);
            self.0.register(format!("shortlist_{name}"), help, counter);
        }
    }

    fn gauge(&mut self, name: &str, help: &str, value: Option<f64>) {
        if let Some(value) = value {
            let gauge = Level::default();
            gauge.set(value);
            self.0.register(format!("shortlist_{name}"), help, gauge);
        }
    }

    fn counters(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: impl IntoIterator<Item = (String, f64)>,
    ) {
        let family = Family::<Label, Real>::default();
        for (key, value) in values {
            family.get_or_create(&[(label, key)]).inc_by(value);
        }
        self.0.register(format!("shortlist_{name}"), help, family);
    }
}
