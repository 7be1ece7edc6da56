//! Logs each answer before it is sent, and amends the entry once its energy has settled.
//!
//! A log that is slow or cannot be written costs entries, which are counted, and never an answer.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tokio::sync::oneshot;

use super::log::{Baseline, Entry, Failure, Foreign, LoggedCall, Writer};
use super::reply::Reply;
use super::serve_settings::ServeSettings;
use super::stats::Stats;
use super::tool_list::ToolList;
use crate::base::sync::lock;
use crate::chat::Message;
use crate::machine::measure::Reading;
use crate::router::{Answer, Record};

const BACKLOG: usize = 256;

pub struct Recorder {
    pub stats: Arc<Stats>,
    writer: Arc<Background<LogThread>>,
    /// Waits for the sensor, which takes seconds, so that the writer does not.
    settler: Background<()>,
    logs_text: bool,
    /// Whether an answer has waited for the log in vain, and no write has succeeded since.
    is_stalled: Arc<AtomicBool>,
}

/// An entry on its way into the log.
#[must_use = "an answer that is sent without waiting may be missing from the log after a crash"]
pub struct Pending {
    written: oneshot::Receiver<()>,
    is_stalled: Arc<AtomicBool>,
}

impl Pending {
    /// Waits until the entry would outlast the process. Once the log has stalled, no answer waits for it.
    pub async fn written_within(self, patience: Duration) {
        if !self.is_stalled.load(Relaxed) && tokio::time::timeout(patience, self.written).await.is_err() {
            self.is_stalled.store(true, Relaxed);
        }
    }
}

impl Recorder {
    pub fn start(settings: &ServeSettings) -> Result<Self> {
        let log = (settings.log_bytes() > 0).then(|| Writer::new(settings.log_path(), settings.log_bytes()));
        let (stats, is_stalled) = (Arc::new(Stats::default()), Arc::<AtomicBool>::default());
        let mut log_thread =
            LogThread { log, stats: stats.clone(), is_failing: false, is_stalled: is_stalled.clone() };
        match log_thread.log.as_mut().map_or(Ok(()), Writer::open) {
            Err(error) if error.is::<Foreign>() => return Err(error),
            outcome => log_thread.report(outcome),
        }
        let (writer, settler) =
            (Background::start("recorder", log_thread)?, Background::start("settler", ())?);
        Ok(Self { stats, writer: writer.into(), settler, logs_text: settings.logs_text(), is_stalled })
    }

    pub fn record(&self, reply: &Reply, messages: &[Message], tools: Option<&ToolList>) -> Pending {
        let answer = &reply.answer;
        self.stats.count_answer(&answer.record, &reply.labels);
        let mut entry =
            Entry::now(logged_record(answer, self.logs_text), logged_calls(answer, self.logs_text));
        if self.logs_text {
            entry.messages = Some(messages.iter().map(Message::to_json).collect());
            entry.text = Some(answer.text.clone());
        }
        let (tools, (done, written)) = (tools.filter(|_| self.logs_text).cloned(), oneshot::channel());
        let append = move |thread: &mut LogThread| {
            thread.write(|log| log.append(&entry, tools.as_ref()), || _ = done.send(()));
        };
        if !self.writer.send(append) {
            self.stats.count_unlogged();
        }
        self.settle(answer);
        if let Some(baseline) = &reply.baseline {
            self.compare(answer, baseline.as_ref().cloned().map_err(ToString::to_string));
        }
        Pending { written, is_stalled: self.is_stalled.clone() }
    }

    /// If a backlog is full, the entry keeps its provisional energy, which is marked as such.
    fn settle(&self, answer: &Answer) {
        let (mut record, reading) = (answer.record.clone(), answer.reading.clone());
        let (stats, writer) = (self.stats.clone(), self.writer.clone());
        self.settler.send(move |()| {
            let logged = std::mem::replace(&mut record.energy, reading.as_ref().and_then(Reading::settle));
            stats.count_energy(&record);
            if record.energy != logged {
                writer.send(move |thread| {
                    thread.write(|log| log.set_energy(&record.id, record.energy.as_ref()), || ())
                });
            }
        });
    }

    pub fn compare(&self, short: &Answer, full: Result<Answer, String>) {
        let (mut short, logs_text) = (short.clone(), self.logs_text);
        let (stats, writer) = (self.stats.clone(), self.writer.clone());
        let is_taken = self.settler.send(move |()| {
            let baseline = match full {
                Ok(full) => compared(&mut short, full, &stats, logs_text),
                Err(message) => Baseline::Failed { error: Failure { message } },
            };
            if !writer
                .send(move |thread| thread.write(|log| log.add_baseline(&short.record.id, &baseline), || ()))
            {
                stats.count_unlogged();
            }
        });
        if !is_taken {
            self.stats.count_unlogged();
        }
    }

    /// Writes what is still waiting.
    pub fn stop(&self) {
        self.settler.stop();
        self.writer.stop();
    }
}

type Task<T> = Box<dyn FnOnce(&mut T) + Send>;

/// A thread that owns a `T`, and runs tasks on it in order.
struct Background<T> {
    /// `None` stops the thread.
    tasks: SyncSender<Option<Task<T>>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl<T: Send + 'static> Background<T> {
    fn start(name: &str, mut state: T) -> Result<Self> {
        let (tasks, inbox) = mpsc::sync_channel::<Option<Task<T>>>(BACKLOG);
        let run = move || inbox.iter().map_while(|task| task).for_each(|task| task(&mut state));
        Ok(Self { tasks, thread: Some(thread::Builder::new().name(name.into()).spawn(run)?).into() })
    }

    /// Returns whether the backlog had room.
    fn send(&self, task: impl FnOnce(&mut T) + Send + 'static) -> bool {
        self.tasks.try_send(Some(Box::new(task))).is_ok()
    }

    fn stop(&self) {
        _ = self.tasks.send(None);
        _ = lock(&self.thread).take().map(JoinHandle::join);
    }
}

/// The calls that wait or were withheld hold the user's values, and so do our questions about them. Under a
/// response format, those questions are among the warnings.
fn logged_record(answer: &Answer, with_text: bool) -> Record {
    let mut record = answer.record.clone();
    if !with_text {
        let is_question = |warning: &String| record.withheld.iter().any(|one| one.detail == *warning);
        record.warnings.retain(|warning| record.pending.is_empty() && !is_question(warning));
        record.pending.iter_mut().for_each(|call| call.arguments = Value::Null);
        for withheld in &mut record.withheld {
            (withheld.call.arguments, withheld.detail) = (Value::Null, String::new());
        }
    }
    record
}

fn logged_calls(answer: &Answer, with_arguments: bool) -> Vec<LoggedCall> {
    let calls = answer.calls.iter().map(|call| LoggedCall {
        name: call.name.clone(),
        server: call.server.clone(),
        arguments: with_arguments.then(|| call.arguments.clone()),
    });
    calls.collect()
}

fn compared(short: &mut Answer, mut full: Answer, stats: &Stats, logs_text: bool) -> Baseline {
    short.settle();
    full.settle();
    let same_calls =
        short.calls.len() == full.calls.len() && short.calls.iter().all(|call| full.calls.contains(call));
    stats.count_comparison(&short.record, &full.record, same_calls);
    let (calls, record) = (logged_calls(&full, logs_text), logged_record(&full, logs_text).into());
    Baseline::Answered { calls, record, same_calls }
}

struct LogThread {
    log: Option<Writer>,
    stats: Arc<Stats>,
    is_failing: bool,
    is_stalled: Arc<AtomicBool>,
}

impl LogThread {
    /// Calls `done` after the write, whatever came of it, and before the slow work that it leaves.
    fn write(&mut self, write: impl FnOnce(&mut Writer) -> Result<()>, done: impl FnOnce()) {
        let Some(log) = &mut self.log else { return done() };
        let outcome = write(log);
        match outcome {
            Ok(()) => self.is_stalled.store(false, Relaxed),
            Err(_) => self.stats.count_unlogged(),
        }
        done();
        let outcome = outcome.and_then(|()| log.tidy());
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
