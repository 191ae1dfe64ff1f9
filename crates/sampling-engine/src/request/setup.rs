//! What a sampler's builder has been told about the model and about its operator's wishes.

use std::sync::Arc;

use super::marking::Marking;
use super::policy::Policy;
use crate::grammar::Compiler;
use crate::tools::format::Declaration;
use crate::vocabulary::TokenTable;

/// What a sampler compiles requests against.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    pub(crate) vocab_size: usize,
    pub(crate) table: Option<Arc<TokenTable>>,
    /// The compiler of grammars. A sampler has one exactly if it has a `table`.
    pub(crate) compiler: Option<Arc<Compiler>>,
    pub(crate) tool_format: Option<Arc<Declaration>>,
    /// The markers that open and end the thinking of a request that has no end marker of its own.
    pub(crate) thinking_markers: Option<Arc<(String, String)>>,
    /// The width of the model's logits with their padding, for callers whose logits do not show it.
    pub(crate) padded_size: Option<usize>,
    pub(crate) marking: Option<Arc<Marking>>,
    pub(crate) policy: Policy,
}
