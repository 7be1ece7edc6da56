//! Tests that need no network and no weights: a script stands in for the model.

mod routing;
