//! Tests that drive the `shortlist` binary. They share one executable, which is linked once.

mod ask;
mod catalog;
mod energy;
mod models;
mod search;
mod support;
