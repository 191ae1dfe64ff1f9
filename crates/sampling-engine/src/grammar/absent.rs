//! The compiler that is built without the `guided` feature. It refuses every grammar.

use std::sync::Arc;

use sampling_params::ParamsError;

use super::{Budget, CacheLimits, Origin, Source};
use crate::vocabulary::TokenTable;

#[derive(Debug)]
pub(crate) struct Compiler;

impl Compiler {
    pub(crate) fn new(_: Arc<TokenTable>, _vocab_size: usize) -> Self {
        Self
    }

    pub(crate) fn origin(
        &self,
        source: Source,
        _triggers: Option<&[String]>,
        _stop_tokens: &[u32],
        _: Budget,
        _: CacheLimits,
    ) -> Result<Arc<dyn Origin>, ParamsError> {
        let expected = "unset, as sampling-engine was built without its guided feature";
        Err(ParamsError::invalid(source.field(), "set", expected))
    }
}
