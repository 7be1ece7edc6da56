//! Shows how far a run is, and stops it cleanly when asked.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use crate::base::cancel::Cancel;

const STEPS: f64 = 1000.0;
/// How often a line is printed where stderr is no terminal.
const LINE_EVERY: Duration = Duration::from_secs(20);

static INTERRUPT: LazyLock<Cancel> = LazyLock::new(|| {
    let cancel = Cancel::default();
    if let Err(error) = cancel_on_signal(cancel.clone()) {
        warn!("a signal will end the run at once: {error}");
    }
    cancel
});

/// Is cancelled by the first SIGINT or SIGTERM after the first call. A second one ends the process.
pub fn interrupt() -> &'static Cancel {
    &INTERRUPT
}

/// Cancelling takes a lock, so it is done on a thread and not in a signal handler.
fn cancel_on_signal(cancel: Cancel) -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _context = runtime.enter();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut next = async move || _ = tokio::select! { a = terminate.recv() => a, b = interrupt.recv() => b };
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        runtime.block_on(next());
        cancel.cancel();
        runtime.block_on(next());
        std::process::exit(128 + libc::SIGINT)
    })?;
    Ok(())
}

pub fn check_interrupt() -> Result<()> {
    ensure!(!interrupt().is_cancelled(), "the run was interrupted");
    Ok(())
}

/// Work is counted in any unit that is roughly proportional to time. The bar clears itself when dropped.
pub struct Progress {
    bar: ProgressBar,
    title: String,
    step: String,
    total: f64,
    done: f64,
    started: Instant,
    last_line: Instant,
}

impl Progress {
    pub fn new(title: &str, total: f64) -> Self {
        let style = ProgressStyle::with_template("{bar:20} {wide_msg}").expect("the template is valid");
        let (bar, now) = (ProgressBar::new(STEPS as u64).with_style(style), Instant::now());
        Self { bar, title: title.into(), step: String::new(), total, done: 0.0, started: now, last_line: now }
    }

    pub fn begin(&mut self, step: String) {
        self.step = format!(", {step}");
        self.advance(0.0);
    }

    pub fn advance(&mut self, work: f64) {
        self.done += work;
        let share = if self.total > 0.0 { (self.done / self.total).min(1.0) } else { 1.0 };
        let left = match self.started.elapsed().as_secs_f64() * (1.0 - share) / share {
            _ if share < 0.05 => String::new(),
            seconds if seconds < 90.0 => format!(", about {seconds:.0} s left"),
            seconds => format!(", about {:.0} min left", seconds / 60.0),
        };
        let line = format!("{}{}: {:.0}% done{left}", self.title, self.step, share * 100.0);
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_EVERY {
            self.last_line = Instant::now();
            info!("{line}");
        }
        self.bar.set_position((share * STEPS) as u64);
        self.bar.set_message(line);
    }
}
