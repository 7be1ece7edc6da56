//! The one thread that owns the model.
//!
//! It runs jobs in order of arrival, and chores only while no request is in progress: a request
//! cancels the running chore, which is taken up again later. A panic costs only its own job or chore.
//! With nothing to do, the thread sleeps without a timer.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::base::cancel::Cancel;
use crate::base::sync::lock;
use crate::machine::measure;

/// Chores wait this long after a request, since a client's next turn often follows at once.
const QUIET: Duration = Duration::from_millis(300);
/// A chore with a step that takes longer is given up.
const MAX_STEP: Duration = Duration::from_secs(600);
/// Work that goes on this long after it should have stopped is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(60);
/// llama.cpp's tokenizer and the schema compilers recurse.
const STACK_BYTES: usize = 64 << 20;

/// The kinds of chore, most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chore {
    WarmCatalog,
    WarmRequest,
    Compare,
}

impl Chore {
    /// Beyond this many of a kind, the oldest goes.
    fn most(self) -> usize {
        if self == Self::Compare { 8 } else { 1 }
    }
}

#[derive(PartialEq)]
pub enum Progress {
    /// There is more to do, or the step was cancelled.
    More,
    Done,
}

/// Takes one step of idle work.
type Step<M> = Box<dyn FnMut(&mut M, &Cancel) -> Progress + Send>;

type Run<'a, M> = Box<dyn FnOnce(&mut M) + Send + 'a>;

struct Job<M> {
    cancel: Cancel,
    run: Run<'static, M>,
}

struct Running {
    cancel: Cancel,
    due: Option<Instant>,
    chore: Option<Chore>,
}

struct State<M> {
    jobs: VecDeque<Job<M>>,
    chores: Vec<(Chore, Step<M>)>,
    running: Option<Running>,
    holds: usize,
    quiet_from: Instant,
    chore_cpu: [Duration; 3],
    stopping: bool,
}

pub struct Worker<M> {
    state: Mutex<State<M>>,
    changed: Condvar,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// Keeps chores off the machine while it lives.
pub struct Hold<M>(Arc<Worker<M>>);

impl<M> Drop for Hold<M> {
    fn drop(&mut self) {
        self.0.change(|state| {
            state.holds -= 1;
            state.quiet_from = Instant::now() + QUIET;
        });
    }
}

impl<M: 'static> Worker<M> {
    /// A worker without a thread. Nothing that it is given runs.
    pub fn without_model() -> Arc<Self> {
        let state = State {
            jobs: VecDeque::new(),
            chores: Vec::new(),
            running: None,
            holds: 0,
            quiet_from: Instant::now(),
            chore_cpu: Default::default(),
            stopping: false,
        };
        Arc::new(Self { state: state.into(), changed: Condvar::new(), thread: None.into() })
    }

    /// Starts the thread and waits for `load`, which also gives what other threads need of the model.
    /// `recover` runs after a panic.
    pub fn start<T: Send + 'static>(
        load: impl FnOnce() -> Result<(M, T)> + Send + 'static,
        recover: fn(&mut M),
    ) -> Result<(Arc<Self>, T)> {
        let worker = Self::without_model();
        let (own, (loaded, outcome)) = (worker.clone(), mpsc::channel());
        let thread = thread::Builder::new().name("model".into()).stack_size(STACK_BYTES);
        *lock(&worker.thread) = Some(thread.spawn(move || match load() {
            Ok((model, shared)) => {
                _ = loaded.send(Ok(shared));
                own.work(model, recover);
            }
            Err(error) => _ = loaded.send(Err(error)),
        })?);
        Ok((worker, outcome.recv().context("loading the model failed")??))
    }
}

impl<M> Worker<M> {
    /// Stops the running chore, and starts no other until the hold is dropped.
    pub fn hold(self: &Arc<Self>) -> Hold<M> {
        let mut state = lock(&self.state);
        state.holds += 1;
        state.interrupt();
        Hold(self.clone())
    }

    /// Queues `run`, which is dropped unrun if `cancel` comes first. Callers bound how many they queue.
    pub fn submit(&self, cancel: Cancel, run: impl FnOnce(&mut M) + Send + 'static) {
        self.change(|state| {
            state.jobs.retain(|job| !job.cancel.is_cancelled());
            state.jobs.push_back(Job { cancel, run: Box::new(run) });
            state.interrupt();
        });
    }

    pub fn add_chore(&self, kind: Chore, step: impl FnMut(&mut M, &Cancel) -> Progress + Send + 'static) {
        self.change(|state| state.insert_chore(|other| other <= kind, kind, Box::new(step)));
    }

    /// The kinds of the chores that are running or waiting.
    pub fn chores(&self) -> Vec<Chore> {
        let state = lock(&self.state);
        let running = state.running.as_ref().and_then(|running| running.chore);
        running.into_iter().chain(state.chores.iter().map(|(kind, _)| *kind)).collect()
    }

    /// The process's CPU time while chores of this kind ran.
    pub fn chore_cpu(&self, kind: Chore) -> Duration {
        lock(&self.state).chore_cpu[kind as usize]
    }

    /// Whether the thread has died, or has long ignored a deadline.
    pub fn is_stuck(&self) -> bool {
        let overdue = |running: &Running| running.due.is_some_and(|due| Instant::now() > due + STUCK_AFTER);
        let dead = lock(&self.thread).as_ref().is_some_and(JoinHandle::is_finished);
        dead || lock(&self.state).running.as_ref().is_some_and(overdue)
    }

    /// Cancels all work and, unless the thread is stuck, waits for it to free the model.
    pub fn stop(&self) {
        let stuck = self.is_stuck();
        self.change(|state| {
            state.stopping = true;
            state.jobs.clear();
            state.chores.clear();
            state.running.iter().for_each(|running| running.cancel.cancel());
        });
        let thread = lock(&self.thread).take();
        _ = thread.filter(|_| !stuck).map(JoinHandle::join);
    }

    fn change(&self, change: impl FnOnce(&mut State<M>)) {
        change(&mut lock(&self.state));
        self.changed.notify_one();
    }

    fn work(&self, mut model: M, recover: fn(&mut M)) {
        while let Some(run) = self.next() {
            if catch_unwind(AssertUnwindSafe(|| run(&mut model))).is_err() {
                recover(&mut model);
            }
            lock(&self.state).running = None;
        }
    }

    fn take_step(&self, kind: Chore, mut step: Step<M>, cancel: &Cancel, model: &mut M) {
        let (started, cpu) = (Instant::now(), measure::cpu_time());
        let progress = step(model, cancel);
        let mut state = lock(&self.state);
        state.chore_cpu[kind as usize] += measure::cpu_time().saturating_sub(cpu);
        state.running = None;
        if progress == Progress::More && started.elapsed() < MAX_STEP && !state.stopping {
            state.insert_chore(|other| other < kind, kind, step);
        }
    }

    /// Waits for the next job, or the next step of a chore.
    fn next(&self) -> Option<Run<'_, M>> {
        let mut state = lock(&self.state);
        while !state.stopping {
            let now = Instant::now();
            if let Some(job) = state.jobs.pop_front() {
                if !job.cancel.is_cancelled() {
                    state.running =
                        Some(Running { cancel: job.cancel.clone(), due: job.cancel.deadline(), chore: None });
                    return Some(job.run);
                }
            } else if state.holds > 0 || state.chores.is_empty() {
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
            } else if now < state.quiet_from {
                let wait = state.quiet_from - now;
                state = self.changed.wait_timeout(state, wait).unwrap_or_else(PoisonError::into_inner).0;
            } else {
                let ((kind, step), cancel) = (state.chores.remove(0), Cancel::at(now + MAX_STEP));
                let due = cancel.deadline();
                state.running = Some(Running { cancel: cancel.clone(), due, chore: Some(kind) });
                return Some(Box::new(move |model| self.take_step(kind, step, &cancel, model)));
            }
        }
        None
    }
}

impl<M> State<M> {
    fn interrupt(&mut self) {
        if let Some(running) = self.running.as_mut().filter(|running| running.chore.is_some()) {
            running.cancel.cancel();
            running.due = running.due.min(Some(Instant::now()));
        }
    }

    /// Puts a chore after those that are `ahead` of it.
    fn insert_chore(&mut self, ahead: impl Fn(Chore) -> bool, kind: Chore, step: Step<M>) {
        self.chores.insert(self.chores.partition_point(|(other, _)| ahead(*other)), (kind, step));
        let oldest = self.chores.partition_point(|(other, _)| *other < kind);
        if self.chores.get(oldest + kind.most()).is_some_and(|(other, _)| *other == kind) {
            drop(self.chores.remove(oldest));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(30);
    type Notes = Vec<&'static str>;

    fn worker() -> Arc<Worker<Notes>> {
        Worker::start(|| Ok((Notes::new(), ())), |notes| notes.push("recovered")).unwrap().0
    }

    fn notes(worker: &Worker<Notes>) -> Notes {
        let (send, receive) = mpsc::channel();
        worker.submit(Cancel::default(), move |notes| send.send(notes.clone()).unwrap());
        receive.recv_timeout(PATIENCE).unwrap()
    }

    #[test]
    fn a_panic_or_a_cancellation_costs_only_its_own_job() {
        let (worker, cancelled) = (worker(), Cancel::default());
        cancelled.cancel();
        worker.submit(Cancel::default(), |_| panic!("on purpose"));
        worker.submit(cancelled, |notes| notes.push("abandoned"));
        assert_eq!(notes(&worker), ["recovered"]);
        assert!(!worker.is_stuck());
    }

    #[test]
    fn a_chore_gives_way_to_a_request_and_is_taken_up_again() {
        let (worker, (started, steps)) = (worker(), mpsc::channel());
        worker.add_chore(Chore::Compare, move |notes, cancel| {
            started.send(()).unwrap();
            while !cancel.is_cancelled() {
                thread::sleep(Duration::from_millis(1));
            }
            notes.push("gave way");
            Progress::More
        });
        steps.recv_timeout(PATIENCE).unwrap();
        let hold = worker.hold();
        assert_eq!(notes(&worker), ["gave way"]);
        assert!(steps.recv_timeout(2 * QUIET).is_err(), "the chore ran during a request");
        drop(hold);
        steps.recv_timeout(PATIENCE).unwrap();
        worker.stop();
    }

    #[test]
    fn waiting_chores_are_bounded_and_ordered_by_kind() {
        let worker = worker();
        let _hold = worker.hold();
        for kind in [Chore::Compare, Chore::WarmRequest, Chore::WarmCatalog].repeat(20) {
            worker.add_chore(kind, |_, _| Progress::Done);
        }
        let expected = [&[Chore::WarmCatalog, Chore::WarmRequest][..], &[Chore::Compare; 8]].concat();
        assert_eq!(worker.chores(), expected);
    }

    #[test]
    fn a_job_far_past_its_deadline_is_stuck() {
        let (worker, (started, running), (release, held)) =
            (worker(), mpsc::channel(), mpsc::channel::<()>());
        worker.submit(Cancel::default(), move |_| {
            started.send(()).unwrap();
            _ = held.recv();
        });
        running.recv_timeout(PATIENCE).unwrap();
        assert!(!worker.is_stuck());
        lock(&worker.state).running.as_mut().unwrap().due = Some(Instant::now() - 2 * STUCK_AFTER);
        assert!(worker.is_stuck());
        drop(release);
        notes(&worker);
        assert!(!worker.is_stuck());
    }
}
