//! What all the responses of one server have in common.

use std::sync::Arc;
use std::time::SystemTime;

use crate::vocabulary::TokenTable;

/// The model that a server has, as far as its responses need to know it.
#[derive(Clone, Debug)]
pub(super) struct ServedModel {
    /// The name that responses give the model.
    pub(super) name: String,
    pub(super) table: Arc<TokenTable>,
    pub(super) vocab_size: usize,
    /// The most logprobs that one response may hold at once.
    pub(super) max_held_logprobs: usize,
}

/// The time as responses give it, in seconds since 1970.
pub(super) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
