//! Takes each answer off the request's path, waits for its energy to settle, and logs it.
//!
//! A log that is slow or cannot be written costs entries, which are counted, and never an answer.

use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use anyhow::Result;

use super::log::{Baseline, Entry, Failure, Foreign, LoggedCall, Writer};
use super::reply::Reply;
use super::serve_settings::ServeSettings;
use super::stats::Stats;
use super::tool_list::ToolList;
use crate::base::sync::lock;
use crate::chat::Message;
use crate::machine::measure::Reading;
use crate::router::Answer;

const BACKLOG: usize = 256;

/// Work for the log's thread.
type Task = Box<dyn FnOnce(&mut LogThread) + Send>;

pub struct Recorder {
    pub stats: Arc<Stats>,
    /// `None` stops the thread.
    tasks: SyncSender<Option<Task>>,
    logs_text: bool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Recorder {
    pub fn start(settings: &ServeSettings) -> Result<Self> {
        let log = (settings.log_bytes() > 0).then(|| Writer::new(settings.log_path(), settings.log_bytes()));
        let (stats, logs_text) = (Arc::new(Stats::default()), settings.logs_text());
        let mut log_thread = LogThread { log, stats: stats.clone(), logs_text, is_failing: false };
        match log_thread.log.as_mut().map_or(Ok(()), Writer::open) {
            Err(error) if error.is::<Foreign>() => return Err(error),
            outcome => log_thread.report(outcome),
        }
        let (tasks, inbox) = mpsc::sync_channel::<Option<Task>>(BACKLOG);
        let run = move || inbox.iter().map_while(|task| task).for_each(|task| task(&mut log_thread));
        let thread = thread::Builder::new().name("recorder".into()).spawn(run)?;
        Ok(Self { stats, tasks, logs_text, thread: Some(thread).into() })
    }

    pub fn record(&self, reply: &Reply, messages: &[Message], tools: Option<&ToolList>) {
        let answer = &reply.answer;
        self.stats.count_answer(&answer.record, &reply.labels);
        let mut entry = Entry::now(answer.record.clone(), logged_calls(answer, self.logs_text));
        if self.logs_text {
            entry.messages = Some(messages.iter().map(Message::to_json).collect());
            entry.text = Some(answer.text.clone());
        }
        let (tools, reading) = (tools.filter(|_| self.logs_text).cloned(), answer.reading.clone());
        self.send(move |thread| {
            entry.record.energy = reading.as_ref().and_then(Reading::settle);
            thread.stats.count_energy(&entry.record);
            thread.write(|log| log.append(&entry, tools.as_ref()));
        });
        if let Some(baseline) = &reply.baseline {
            self.compare(answer, baseline.as_ref().cloned().map_err(ToString::to_string));
        }
    }

    pub fn compare(&self, short: &Answer, full: Result<Answer, String>) {
        let mut short = short.clone();
        self.send(move |thread| {
            let baseline = match full {
                Ok(full) => thread.compared(&mut short, full),
                Err(message) => Baseline::Failed { error: Failure { message } },
            };
            thread.write(|log| log.add_baseline(&short.record.id, &baseline));
        });
    }

    /// Writes what is still waiting.
    pub fn stop(&self) {
        _ = self.tasks.send(None);
        _ = lock(&self.thread).take().map(JoinHandle::join);
    }

    fn send(&self, task: impl FnOnce(&mut LogThread) + Send + 'static) {
        if self.tasks.try_send(Some(Box::new(task))).is_err() {
            self.stats.count_unlogged();
        }
    }
}

fn logged_calls(answer: &Answer, with_arguments: bool) -> Vec<LoggedCall> {
    let calls = answer.calls.iter().map(|call| LoggedCall {
        name: call.name.clone(),
        server: call.server.clone(),
        arguments: with_arguments.then(|| call.arguments.clone()),
    });
    calls.collect()
}

struct LogThread {
    log: Option<Writer>,
    stats: Arc<Stats>,
    logs_text: bool,
    is_failing: bool,
}

impl LogThread {
    fn compared(&self, short: &mut Answer, mut full: Answer) -> Baseline {
        short.settle();
        full.settle();
        let same_calls =
            short.calls.len() == full.calls.len() && short.calls.iter().all(|call| full.calls.contains(call));
        self.stats.count_comparison(&short.record, &full.record, same_calls);
        Baseline::Answered {
            calls: logged_calls(&full, self.logs_text),
            record: full.record.into(),
            same_calls,
        }
    }

    fn write(&mut self, write: impl FnOnce(&mut Writer) -> Result<()>) {
        let outcome = self.log.as_mut().map_or(Ok(()), write);
        if outcome.is_err() {
            self.stats.count_unlogged();
        }
        self.report(outcome);
    }

    /// Warns once for each run of failures.
    fn report(&mut self, outcome: Result<()>) {
        let was_failing = std::mem::replace(&mut self.is_failing, outcome.is_err());
        if let (Err(error), false) = (outcome, was_failing) {
            tracing::warn!("requests are answered but not logged: {error:#}");
        }
    }
}
