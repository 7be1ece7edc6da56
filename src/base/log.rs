//! Sends `tracing` events to stderr, or to the journal when systemd runs the process.
//!
//! Only this crate's events are shown, whatever `RUST_LOG` says. The MCP and HTTP libraries log whole
//! messages and URLs, which may hold a server's secrets.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::{env, fmt, io};

use tracing::{Event, Level, Subscriber, warn};
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, Registry};

/// The target of the lines that llama.cpp logs.
pub const LLAMA: &str = "shortlist::llama";

type Output = Box<dyn Layer<Registry> + Send + Sync>;

/// Starts logging. Only the first call has an effect.
pub fn init() {
    let requested = levels(&env::var("RUST_LOG").unwrap_or_default());
    let mut enabled = requested.clone().unwrap_or_else(|| Targets::new().with_default(Level::INFO));
    if env::var_os("SHORTLIST_DEBUG").is_some_and(|value| value == "1") {
        enabled = enabled.with_target(LLAMA, Level::DEBUG);
    }
    let output = journal().unwrap_or_else(|| plain_lines(io::stderr));
    _ = tracing::subscriber::set_global_default(subscriber(enabled, output));
    if requested.is_none() {
        warn!("RUST_LOG is ignored; write it as LEVEL or MODULE=LEVEL, such as shortlist::mcp=debug");
    }
}

/// Reads `RUST_LOG`. What it does not mention stays at `info`, so a setting for another program hides nothing.
fn levels(rust_log: &str) -> Option<Targets> {
    let directives = ["info"].into_iter().chain(rust_log.split(',').map(str::trim));
    directives.filter(|directive| !directive.is_empty()).collect::<Vec<_>>().join(",").parse().ok()
}

fn subscriber(levels: Targets, output: Output) -> impl Subscriber + Send + Sync {
    let is_ours = filter_fn(|event| event.target().starts_with(env!("CARGO_CRATE_NAME")));
    Registry::default().with(output).with(levels).with(is_ours)
}

/// Child processes inherit `JOURNAL_STREAM` even if their stderr goes elsewhere, so it must name our stderr.
fn journal() -> Option<Output> {
    let stream = env::var("JOURNAL_STREAM").ok()?;
    let stderr = File::from(io::stderr().as_fd().try_clone_to_owned().ok()?).metadata().ok()?;
    if stream != format!("{}:{}", stderr.dev(), stderr.ino()) {
        return None;
    }
    let priorities =
        PriorityMappings { info: Priority::Informational, debug: Priority::Debug, ..Default::default() };
    Some(tracing_journald::layer().ok()?.with_priority_mappings(priorities).boxed())
}

fn plain_lines(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) -> Output {
    // A failed write would be reported with `eprintln!`, which panics if stderr is closed or full.
    tracing_subscriber::fmt::layer()
        .log_internal_errors(false)
        .event_format(Plain)
        .with_writer(writer)
        .boxed()
}

/// The message alone, after its level unless that is `info`.
struct Plain;

impl<F: for<'a> FormatFields<'a> + 'static> FormatEvent<Registry, F> for Plain {
    fn format_event(
        &self,
        context: &FmtContext<'_, Registry, F>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        line.write_str(match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            Level::INFO => "",
            _ => "debug: ",
        })?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

#[cfg(test)]
mod tests {
    use tracing::{debug, error, info};

    use super::*;

    fn logged(rust_log: &str) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let subscriber = subscriber(levels(rust_log).unwrap(), plain_lines(file.reopen().unwrap()));
        tracing::subscriber::with_default(subscriber, || {
            error!("a");
            warn!("b");
            info!("c");
            debug!(target: LLAMA, "d");
            error!(target: "rmcp::service", "a secret");
        });
        std::fs::read_to_string(file).unwrap()
    }

    #[test]
    fn rust_log_chooses_among_our_own_events_only() {
        for (rust_log, expected) in [
            ("", "error: a\nwarning: b\nc\n"),
            ("rmcp=trace,", "error: a\nwarning: b\nc\n"),
            ("trace", "error: a\nwarning: b\nc\ndebug: d\n"),
            ("error, shortlist::llama=debug", "error: a\ndebug: d\n"),
        ] {
            assert_eq!(logged(rust_log), expected, "{rust_log:?}");
        }
    }
}
