//! Turns a conversation and a catalog into valid calls or text, and a record of what that cost.
//!
//! Start at `pipeline.rs`, which runs the stages in order. Which model proposes the calls is not known
//! here: it is whatever implements [`Caller`].

mod admit;
mod caller;
mod cascade;
mod claims;
mod error;
mod hashes;
mod indexer;
mod menu;
mod offer;
mod pending;
mod phrase;
mod pipeline;
mod planner;
mod rank;
mod read_back;
mod record;
mod recovery;
mod reply;
mod request;
mod results;
mod scope;
mod search;
mod shortcut;
mod shorten;
mod steps;
mod structured;
mod task;
mod toolbox;

pub use self::admit::{is_unfounded, quantities};
pub use self::caller::{Caller, Profile, Proposal, ProposedCall, ValueProbabilities};
pub use self::cascade::{Cascade, Fallback};
pub use self::error::RouteError;
pub use self::hashes::Hashes;
pub use self::indexer::Indexer;
pub use self::menu::{Menu, Offer};
pub use self::pending::{PATIENCE, Pending};
pub use self::phrase::{PHRASE_STRATEGY, phrase_answer};
pub use self::pipeline::{Router, Warm};
pub use self::planner::{Planner, TokenCounter};
pub use self::rank::{Ranked, Ranking, rank};
pub use self::read_back::question as read_back;
pub use self::record::{Finish, HandoverReason, Outcome, Prefix, Record, Remote, StepCall};
pub use self::recovery::guessing;
pub use self::request::{Answer, Control, Options, Request, Strategy, ToolChoice};
pub use self::results::is_failure;
pub use self::search::{Found, search};
pub use self::task::Task;
pub use self::toolbox::Toolbox;
