//! Turns a conversation and a catalog into valid calls or text, and a record of what that cost.
//!
//! Start at `pipeline.rs`, which runs the stages in order. Which model proposes the calls is not known
//! here: it is whatever implements [`Caller`].

mod admit;
mod caller;
mod error;
mod indexer;
mod menu;
mod offer;
mod phrase;
mod pipeline;
mod planner;
mod rank;
mod record;
mod request;
mod scope;
mod search;
mod shorten;
mod steps;
mod task;
mod toolbox;

pub use self::admit::is_quantity;
pub use self::caller::{Caller, Profile, Proposal, ProposedCall, TunedFor, ValueProbabilities};
pub use self::error::RouteError;
pub use self::indexer::Indexer;
pub use self::menu::{Menu, Offer};
pub use self::phrase::{PHRASE_STRATEGY, phrase_answer};
pub use self::pipeline::{Router, Warm};
pub use self::planner::{Planner, TokenCounter};
pub use self::rank::{Ranked, Ranking, rank};
pub use self::record::{Finish, Outcome, Prefix, Record, Remote, StepCall};
pub use self::request::{Answer, Control, Options, Request, Strategy, ToolChoice};
pub use self::search::{Found, search};
pub use self::task::Task;
pub use self::toolbox::Toolbox;
