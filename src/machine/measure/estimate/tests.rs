//! Accuracy against a known true energy, on a virtual clock.
//!
//! The simulated chip steps through time by itself and shares no formula with the estimator.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const STEP_SECONDS: f64 = 0.001;
const LAG_STEPS: usize = 430;
const IDLE_WATTS: f64 = 5.0;
const QUERY_SECONDS: f64 = 0.3;
const SHAPES: [Shape; 3] = [Shape::Recursive, Shape::Block, Shape::Sliding];

#[derive(Clone, Copy, Debug)]
enum Shape {
    Recursive,
    Block,
    Sliding,
}

/// An Orin Nano's sensor, with noise and 40 mW steps, read as the sampler reads it.
struct Board {
    shape: Shape,
    lag_steps: usize,
    /// Between readings during work.
    period: f64,
    idle_watts: f64,
    trace: Trace,
    step: usize,
    recent: VecDeque<f64>,
    output: f64,
    last: (f64, f64),
    random: fastrand::Rng,
}

impl Board {
    fn new(shape: Shape, seed: u64) -> Self {
        Self {
            shape,
            lag_steps: LAG_STEPS,
            period: 0.0205,
            idle_watts: IDLE_WATTS,
            trace: Trace::default(),
            step: 0,
            recent: VecDeque::new(),
            output: IDLE_WATTS,
            last: (0.0, IDLE_WATTS),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// A board that has rested, for a time that puts the next query anywhere in a block.
    fn rested(shape: Shape, seed: u64) -> Self {
        let mut board = Self::new(shape, seed);
        let seconds = 5.0 + board.random.f64();
        board.draw(0.0, seconds);
        board
    }

    fn now(&self) -> f64 {
        self.step as f64 * STEP_SECONDS
    }

    fn draw(&mut self, extra_watts: f64, seconds: f64) {
        for _ in 0..(seconds / STEP_SECONDS).round() as usize {
            self.step += 1;
            let watts = self.idle_watts + extra_watts + (self.random.f64() - 0.5);
            self.recent.push_front(watts);
            self.recent.truncate(self.lag_steps);
            let due = self.now() - self.last.0 >= if self.trace.is_at_rest() { 0.5 } else { self.period };
            let mean = || self.recent.iter().sum::<f64>() / self.recent.len() as f64;
            match self.shape {
                Shape::Recursive => self.output += (watts - self.output) / self.lag_steps as f64,
                Shape::Block if self.step.is_multiple_of(self.lag_steps) => self.output = mean(),
                Shape::Sliding if due => self.output = mean(),
                Shape::Block | Shape::Sliding => {}
            }
            if due {
                self.sample();
            }
        }
    }

    fn sample(&mut self) {
        let (end, reading) = (self.now(), (self.output / 0.04).round() * 0.04);
        let (start, earlier) = std::mem::replace(&mut self.last, (end, reading));
        let (watts, reading) = (earlier.midpoint(reading), reading as f32);
        self.trace.push(Sample { start, end, watts, reading, other_cores: 0.0, quiet: false });
    }

    fn finish(&mut self, work: Work) -> Work {
        self.trace.end(work.id, self.now());
        Work { end: self.now(), ..work }
    }

    /// A query of `watts` on average, whose prefill draws more than its decoding.
    fn query(&mut self, watts: f64, seconds: f64) -> Work {
        let work = self.trace.begin(self.now());
        self.draw(watts * 1.2, seconds / 2.0);
        self.draw(watts * 0.8, seconds / 2.0);
        self.finish(work)
    }

    fn settle(&mut self, work: &[Work]) -> Option<Estimate> {
        let due = self.trace.settled_at(work.last().unwrap().end);
        self.draw(0.0, (due + 0.05 - self.now()).max(0.0));
        Some(Window::new(&self.trace, work)?.settled()?.0)
    }
}

#[track_caller]
fn assert_within(estimate: &Estimate, joules: f64, tolerance: f64) {
    let error = estimate.above_idle_joules.unwrap() / joules - 1.0;
    assert!(error.abs() <= tolerance, "{:+.1}% off {joules} J: {estimate:?}", error * 100.0);
}

proptest! {
    #![proptest_config(Config {
        cases: 10,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    })]

    #[test]
    fn a_single_short_query_is_within_15_percent(seed: u64, watts in 3.0..30.0) {
        for shape in SHAPES {
            let mut board = Board::rested(shape, seed);
            let query = board.query(watts, QUERY_SECONDS);
            let estimate = board.settle(&[query]).unwrap();
            assert_within(&estimate, watts * QUERY_SECONDS, 0.15);
            prop_assert!((estimate.joules / ((IDLE_WATTS + watts) * QUERY_SECONDS) - 1.0).abs() < 0.15);
            prop_assert_eq!(estimate.doubts, [Doubt::Short]);
        }
    }

    #[test]
    fn a_block_of_short_queries_is_within_5_percent(seed: u64, watts in 3.0..30.0, pause in 0.0..0.3) {
        for shape in SHAPES {
            let mut board = Board::rested(shape, seed);
            let mut block = Vec::new();
            for _ in 0..10 {
                block.push(board.query(watts, QUERY_SECONDS));
                board.draw(0.0, pause);
            }
            let estimate = board.settle(&block).unwrap();
            assert_within(&estimate, 10.0 * watts * QUERY_SECONDS, 0.05);
            prop_assert_eq!(&estimate.doubts, &[]);
            let one_by_one = block.iter().map(|query| board.settle(&[*query]).unwrap().above_idle_joules.unwrap());
            assert_within(&estimate, one_by_one.sum(), 0.05);
        }
    }

    #[test]
    fn a_block_is_within_10_percent_where_each_read_waits_for_an_average(seed: u64, watts in 3.0..30.0) {
        for shape in SHAPES {
            let mut board = Board { period: 0.45, ..Board::rested(shape, seed) };
            let block: Vec<_> = (0..20).map(|_| board.query(watts, QUERY_SECONDS)).collect();
            board.draw(0.0, 4.0);
            let estimate = board.settle(&block).unwrap();
            assert_within(&estimate, 20.0 * watts * QUERY_SECONDS, 0.1);
            prop_assert!(estimate.doubts.contains(&Doubt::Gaps));
        }
    }

    #[test]
    fn a_light_query_is_not_charged_for_heavy_neighbours(seed: u64, pause in 0.45..2.0) {
        for shape in SHAPES {
            let mut board = Board::rested(shape, seed);
            board.query(20.0, 3.0);
            board.draw(0.0, pause);
            let light = board.query(8.0, QUERY_SECONDS);
            board.draw(0.0, pause);
            board.query(20.0, 3.0);
            board.draw(0.0, 3.0);
            let estimate = board.settle(&[light]).unwrap();
            assert_within(&estimate, 8.0 * QUERY_SECONDS, 0.15);
            prop_assert!(estimate.doubts.contains(&Doubt::Apportioned));
        }
    }

    #[test]
    fn waiting_for_idle_clears_the_query_before(seed: u64) {
        for shape in SHAPES {
            let mut board = Board::rested(shape, seed);
            board.query(25.0, 4.0);
            while !board.trace.is_at_rest() {
                board.draw(0.0, 0.01);
            }
            let light = board.query(5.0, QUERY_SECONDS);
            let estimate = board.settle(&[light]).unwrap();
            assert_within(&estimate, 5.0 * QUERY_SECONDS, 0.15);
            prop_assert!(!estimate.doubts.contains(&Doubt::Apportioned));
        }
    }

    #[test]
    fn a_sensor_that_misstates_its_lag_still_settles(seed: u64, lag_steps in 1..600usize) {
        for shape in SHAPES {
            let mut board = Board::new(shape, seed);
            board.lag_steps = lag_steps;
            board.draw(0.0, 6.0);
            let query = board.query(15.0, QUERY_SECONDS);
            assert_within(&board.settle(&[query]).unwrap(), 15.0 * QUERY_SECONDS, 0.15);
        }
    }
}

#[test]
fn a_provisional_figure_undoes_the_lag_and_the_previous_tail() {
    let mut board = Board::rested(Shape::Recursive, 1);
    for watts in [20.0, 8.0] {
        let query = board.query(watts, QUERY_SECONDS);
        let estimate =
            Window::new(&board.trace, &[query]).unwrap().provisional(Filter::Recursive(0.43)).unwrap();
        assert_within(&estimate, watts * QUERY_SECONDS, 0.25);
        assert_eq!(estimate.doubts[0], Doubt::Unsettled);
    }
}

#[test]
fn overlapping_queries_share_their_energy() {
    let mut board = Board::rested(Shape::Recursive, 1);
    let waiting = board.trace.begin(board.now());
    let first = board.query(10.0, 1.0);
    board.draw(10.0, 1.0);
    let second = board.finish(waiting);
    for (query, joules) in [(first, 5.0), (second, 15.0)] {
        let estimate = board.settle(&[query]).unwrap();
        assert_within(&estimate, joules, 0.05);
        assert!(estimate.doubts.contains(&Doubt::Apportioned));
    }
}

#[test]
fn a_block_is_not_charged_for_background_work_between_its_queries() {
    for shape in SHAPES {
        let mut board = Board::rested(shape, 1);
        let mut block = Vec::new();
        for _ in 0..60 {
            board.query(20.0, 0.2);
            block.push(board.query(8.0, QUERY_SECONDS));
            board.draw(0.0, 0.1);
        }
        let estimate = board.settle(&block).unwrap();
        assert_within(&estimate, 60.0 * 8.0 * QUERY_SECONDS, 0.15);
        assert!(estimate.doubts.contains(&Doubt::Apportioned));
    }
}

#[test]
fn without_an_idle_level_only_gross_energy_is_given() {
    let mut board = Board::new(Shape::Block, 1);
    let queries: Vec<_> = (0..40).map(|_| board.query(10.0, QUERY_SECONDS)).collect();
    let estimate = board.settle(&queries[20..21]).unwrap();
    assert_eq!(estimate.above_idle_joules, None);
    assert!((estimate.joules / (15.0 * QUERY_SECONDS) - 1.0).abs() < 0.15, "{estimate:?}");
    assert!(estimate.doubts.contains(&Doubt::NoIdle));
}

#[test]
fn a_drifting_idle_level_and_other_load_are_flagged() {
    for shape in SHAPES {
        let mut board = Board::rested(shape, 1);
        let query = board.query(10.0, 3.0);
        board.idle_watts += 2.0;
        assert!(board.settle(&[query]).unwrap().doubts.contains(&Doubt::IdleDrift), "{shape:?}");

        let mut board = Board::rested(shape, 1);
        let query = board.query(10.0, QUERY_SECONDS);
        board.draw(0.0, 1.0);
        board.draw(5.0, 0.3);
        assert!(board.settle(&[query]).unwrap().doubts.contains(&Doubt::OtherLoad), "{shape:?}");
    }
}

#[test]
fn missed_readings_give_a_doubt_and_then_no_figure() {
    let with_gap = |steps| {
        let mut board = Board::rested(Shape::Recursive, 1);
        let query = board.query(10.0, QUERY_SECONDS);
        board.step += steps;
        board.settle(&[query])
    };
    assert!(with_gap(400).unwrap().doubts.contains(&Doubt::Gaps));
    assert!(with_gap(1500).is_none());
}
