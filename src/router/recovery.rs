//! After a lookup has failed, goes back to the request and guesses the next-best call.
//!
//! Nobody asked for that call, so only a tool that is marked read-only may be guessed.

use std::sync::Arc;

use super::request::{Options, Strategy, ToolChoice};
use crate::catalog::{Catalog, Tool};
use crate::chat::Call;

/// The options for a guess among the tools that `is_allowed` and that were not `tried`. `None` if there are none.
pub fn guessing(
    options: &Options,
    catalog: &Catalog,
    tried: &[&Call],
    is_allowed: impl Fn(&Tool) -> bool,
) -> Option<Options> {
    let tried: Vec<_> =
        tried.iter().filter_map(|call| catalog.find(&call.name, call.server.as_deref())).collect();
    let may_be_guessed = |position: &usize| {
        let tool = &catalog.tools()[*position];
        tool.hints.read_only == Some(true) && is_allowed(tool) && !tried.contains(position)
    };
    let among: Arc<[usize]> = (0..catalog.len()).filter(may_be_guessed).collect();
    (!among.is_empty()).then(|| Options {
        guess_among: Some(among),
        strategy: if options.strategy == Strategy::Full { Strategy::Menu } else { options.strategy },
        tool_choice: ToolChoice::Auto,
        phrases: Arc::default(),
        pending: Arc::default(),
        oracle: None,
        ..options.clone()
    })
}
