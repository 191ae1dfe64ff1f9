//! What a grammar is compiled from.

use sampling_params::{Grammar, JsonText};

use crate::tools::notation::Notation;

/// All that decides a compiled grammar, for one vocabulary.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Source {
    pub(crate) kind: SourceKind,
    /// The request's `closed_objects`.
    pub(crate) closes_objects: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SourceKind {
    /// The grammar of the answer. If the model could call a tool instead, the answer `takes_leading_space`, as a call
    /// does. White space would otherwise leave the model nothing but a call.
    Answer { grammar: Grammar, takes_leading_space: bool },
    /// The grammar of the arguments of all the tools in a list.
    Arguments { tools: JsonText, notation: Notation },
}

impl Source {
    /// The name of the parameter that the grammar comes from.
    pub(crate) fn field(&self) -> &'static str {
        match &self.kind {
            SourceKind::Answer { grammar, .. } => grammar.field(),
            SourceKind::Arguments { .. } => "tools",
        }
    }

    /// The size of that parameter's text.
    #[cfg(feature = "guided")]
    pub(super) fn bytes(&self) -> usize {
        match &self.kind {
            SourceKind::Answer { grammar, .. } => grammar.bytes(),
            SourceKind::Arguments { tools, .. } => tools.as_str().len(),
        }
    }
}

/// Returns the text that chooses a tool at the start of the grammar of arguments. It is the tool's index among `count`,
/// with leading zeros so that all have the same length. No output holds it.
pub(crate) fn selector(tool: usize, count: usize) -> String {
    let width = count.saturating_sub(1).to_string().len();
    format!("{tool:0width$}")
}
