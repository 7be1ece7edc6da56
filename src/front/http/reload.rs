//! Reloads the catalog's files when they change or on request: whole, or not at all.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use notify::{RecommendedWatcher, RecursiveMode, Watcher};

use super::{Gateway, lock, say};
use crate::catalog::Catalog;

/// An editor saves in several steps, so a reload waits until the files have been still this long.
const STILL: Duration = Duration::from_millis(200);
/// It waits for that at most this many times.
const MAX_WAITS: usize = 25;

pub struct Reloader(SyncSender<()>);

impl Reloader {
    /// Watches `paths` from now on. Nothing is reloaded before [`Watch::follow`].
    pub fn watch(paths: &[PathBuf]) -> (Self, Watch) {
        let (trigger, triggers) = mpsc::sync_channel(1);
        let mut watch = Watch { paths: paths.into(), trigger: trigger.clone(), triggers, watcher: None };
        watch.renew();
        (Self(trigger), watch)
    }

    pub fn reload(&self) {
        _ = self.0.try_send(());
    }
}

pub struct Watch {
    paths: Vec<PathBuf>,
    trigger: SyncSender<()>,
    triggers: Receiver<()>,
    watcher: Option<RecommendedWatcher>,
}

impl Watch {
    /// Keeps the gateway's catalog in step with the files, from a thread of its own.
    pub fn follow(mut self, gateway: Arc<Gateway>) -> Result<()> {
        thread::Builder::new().name("reload".into()).spawn(move || {
            while self.triggers.recv().is_ok() {
                (0..MAX_WAITS).take_while(|_| self.triggers.recv_timeout(STILL).is_ok()).for_each(drop);
                self.renew();
                let outcome = Catalog::load(&self.paths).and_then(|catalog| gateway.serve_files(catalog));
                let error = outcome.err().map(|error| format!("{error:#}"));
                if let Some(error) = &error {
                    say(format_args!("warning: the tools were not reloaded, and stay as they were: {error}"));
                }
                *lock(&gateway.reload_error) = error;
            }
        })?;
        Ok(())
    }

    /// A replaced folder or link needs new watches.
    fn renew(&mut self) {
        match watcher(&self.paths, self.trigger.clone()) {
            Ok(watcher) => self.watcher = watcher,
            Err(error) => {
                say(format_args!("warning: the tools are not watched; SIGHUP reloads them: {error}"))
            }
        }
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
