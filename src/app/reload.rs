//! Watches the catalog files and the MCP servers, and has the served tools follow them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use notify::{RecommendedWatcher, RecursiveMode, Watcher};

use super::served::Served;
use crate::base::sync::lock;
use crate::machine::measure::Meter;

/// An editor saves in several steps, so a reload waits until the files have been still this long.
const STILL: Duration = Duration::from_millis(200);
/// It waits for that at most this many times.
const MAX_WAITS: usize = 25;

pub struct Reloader(SyncSender<()>);

impl Reloader {
    /// Keeps `served` in step with its files and its servers, from threads of their own. `changed` runs after
    /// each change. Indexing counts as work on `meter`, so that it does not pass for idle power.
    pub fn start(
        served: &Arc<Served>,
        meter: Option<Meter>,
        changed: impl Fn() -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (trigger, triggers) = mpsc::sync_channel(1);
        let (paths, on_change, mut current) = (served.paths.clone(), trigger.clone(), None);
        // A replaced folder or link needs new watches.
        let mut renew_watches = move || match watcher(&paths, on_change.clone()) {
            Ok(watcher) => drop(std::mem::replace(&mut current, watcher)),
            Err(error) => tracing::warn!("the tools are not watched; SIGHUP reloads them: {error}"),
        };
        renew_watches();
        if let Some(pool) = served.pool.clone() {
            let (trigger, mut changes) = (trigger.clone(), pool.generation());
            thread::Builder::new().name("mcp-tools".into()).spawn(move || {
                while pool.block_on(changes.changed()).is_ok() {
                    _ = trigger.try_send(());
                }
            })?;
        }
        let served = served.clone();
        let mut last = served.current().all.source().digest();
        thread::Builder::new().name("reload".into()).spawn(move || {
            while triggers.recv().is_ok() {
                (0..MAX_WAITS).take_while(|_| triggers.recv_timeout(STILL).is_ok()).for_each(drop);
                let _busy = meter.as_ref().map(Meter::begin);
                renew_watches();
                let mut outcome = served.refresh().and(served.reload());
                let now = served.current().all.source().digest();
                if std::mem::replace(&mut last, now) != now {
                    outcome = outcome.and(changed());
                }
                let error = outcome.err().map(|error| format!("{error:#}"));
                if let Some(error) = &error {
                    tracing::warn!("the tools were not reloaded, and stay as they were: {error}");
                }
                *lock(&served.reload_error) = error;
            }
        })?;
        let reloader = Self(trigger);
        // A file may have changed between being read and being watched.
        reloader.reload();
        Ok(reloader)
    }

    pub fn reload(&self) {
        _ = self.0.try_send(());
    }
}

/// Watches each path's folder, since saving often replaces the file, and the same for a link's target.
fn watcher(paths: &[PathBuf], trigger: SyncSender<()>) -> Result<Option<RecommendedWatcher>> {
    let named = paths.iter().flat_map(|path| [std::path::absolute(path), path.canonicalize()]);
    let paths: Vec<_> = named.flatten().collect();
    if paths.is_empty() {
        return Ok(None);
    }
    let ours = paths.clone();
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
        let is_ours = |changed: &PathBuf| ours.iter().any(|path| changed.starts_with(path));
        let matters = |event: notify::Event| {
            event.need_rescan() || (!event.kind.is_access() && event.paths.iter().any(is_ours))
        };
        if event.is_ok_and(matters) {
            _ = trigger.try_send(());
        }
    })?;
    for folder in paths.iter().filter_map(|path| path.parent()).filter(|folder| Path::is_dir(folder)) {
        watcher.watch(folder, RecursiveMode::NonRecursive)?;
    }
    for folder in paths.iter().filter(|path| path.is_dir()) {
        watcher.watch(folder, RecursiveMode::Recursive)?;
    }
    Ok(Some(watcher))
}
