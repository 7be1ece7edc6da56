//! Tests that drive the `shortlist` binary. They share one executable, which is linked once.

mod ask;
mod bench;
mod catalog;
mod doctor;
mod energy;
mod large;
mod layers;
mod models;
mod offline;
mod routing;
mod search;
mod serve;
mod serve_client;
#[path = "../../src/machine/board/simulated.rs"]
mod simulated;
mod support;
mod tuning;
