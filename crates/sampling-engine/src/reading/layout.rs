//! All that a request says about the parts of its outputs.

use std::sync::Arc;

use sampling_params::ParamsError;

use super::compile::Builder;
use super::program::{Purpose, Step, StepId};
use crate::tools::format::Declaration;
use crate::tools::notation::Notation;
use crate::tools::offer::{Demand, Offer};
use crate::vocabulary::TokenTable;
use crate::vocabulary::marker::{Marker, Symbol};

/// How many bytes of white space can come before the marker that opens the thinking.
const MOST_SPACE_BEFORE_THINKING: usize = 4;

/// The markers of a request's thinking.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ThinkingMarkers {
    /// The text that opens the thinking. If it is empty, only a prompt can open it.
    pub(crate) start: String,
    /// The text that ends the thinking, whichever tokens spell it. It is empty if only `end_tokens` end it.
    pub(crate) end: String,
    /// The tokens that end the thinking, which are those of `end` if the request names none. If there are none, the request has no thinking.
    pub(crate) end_tokens: Vec<u32>,
}

/// What a [`Layout`] is made from.
pub(crate) struct Ingredients<'a> {
    pub(crate) table: Option<&'a Arc<TokenTable>>,
    pub(crate) thinking: &'a ThinkingMarkers,
    pub(crate) format: Option<&'a Declaration>,
    /// The request's tools. They need both a `table` and a `format`.
    pub(crate) offer: Option<Offer>,
    /// Whether the answer has to follow a grammar.
    pub(crate) has_grammar: bool,
    /// Whether the request has a token that ends it.
    pub(crate) can_stop: bool,
}

/// The compiled form of a request's markers and calls. Nothing in it changes as tokens arrive.
#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) table: Option<Arc<TokenTable>>,
    pub(super) steps: Vec<Step>,
    /// The ways to open the thinking at the start of an answer.
    pub(super) thinking_starts: Vec<StepId>,
    /// The end of the thinking as text. It is empty if only `end_tokens` end it.
    pub(super) end_text: Marker,
    pub(super) end_tokens: Marker,
    /// The markers around an answer that can come at its start.
    pub(super) answer_markers: Vec<(StepId, Purpose)>,
    /// The markup that can begin anywhere in free text.
    pub(super) markup_in_text: Vec<MarkupInText>,
    pub(crate) calls: Option<Calls>,
    pub(super) has_grammar: bool,
    pub(super) can_stop: bool,
    /// The tokens that the steps take whole, in ascending order.
    pub(super) whole_tokens: Vec<u32>,
    /// The tokens that hold the whole of `end_text`.
    pub(crate) tokens_ending_thinking: Vec<u32>,
}

/// A piece of markup that can begin anywhere in free text.
#[derive(Debug)]
pub(super) struct MarkupInText {
    pub(super) first_symbol: Symbol,
    pub(super) step: StepId,
    pub(super) purpose: Purpose,
}

/// The compiled form of a request's calls.
#[derive(Debug)]
pub(crate) struct Calls {
    pub(crate) offer: Offer,
    pub(crate) notation: Notation,
    pub(crate) are_masked: bool,
    pub(super) are_only_at_start: bool,
    /// The first step of the white space before the calls.
    pub(super) start: StepId,
    /// The step of the white space after them.
    pub(super) trail: StepId,
    /// The tokens that are each the whole first marker of a call. They end open thinking.
    pub(super) opening_tokens: Vec<u32>,
    /// The tokens that the notation's markers take whole.
    pub(crate) notation_tokens: Vec<u32>,
    /// The tokens that hold the first text of a call, and so can commit the model in the middle of free text.
    pub(crate) tokens_starting_calls: Vec<u32>,
    /// The tokens that hold the last byte of the arguments' end with more after it.
    pub(crate) tokens_past_arguments: Vec<u32>,
}

impl Layout {
    /// Compiles a request's layout. The result is `None` if all of any output is the answer.
    pub(crate) fn new(ingredients: Ingredients<'_>) -> Result<Option<Self>, ParamsError> {
        let Ingredients { table, thinking, format, offer, has_grammar, can_stop } = ingredients;
        let mut layout = Self {
            table: table.cloned(),
            steps: Vec::new(),
            thinking_starts: Vec::new(),
            end_text: Marker::of_bytes(&thinking.end),
            end_tokens: Marker::of_tokens(&thinking.end_tokens, table.map(|table| &**table)),
            answer_markers: Vec::new(),
            markup_in_text: Vec::new(),
            calls: None,
            has_grammar,
            can_stop,
            whole_tokens: Vec::new(),
            tokens_ending_thinking: Vec::new(),
        };
        let mut builder = Builder::default();
        if let Some(table) = table {
            if layout.has_thinking() {
                layout.add_thinking(&mut builder, thinking, table);
            }
            if let Some(format) = format {
                layout.add_answer_markers(&mut builder, format, table);
                if let Some(offer) = offer {
                    layout.add_calls(&mut builder, format, offer, table)?;
                }
            }
        }
        layout.steps = builder.steps;
        for step in &layout.steps {
            if let Step::Take(Symbol::Token(id)) = *step {
                layout.whole_tokens.push(id);
            }
        }
        layout.whole_tokens.extend(layout.calls.iter().flat_map(|calls| &calls.notation_tokens));
        layout.whole_tokens.sort_unstable();
        layout.whole_tokens.dedup();

        let has_parts = layout.has_thinking() || !layout.steps.is_empty();
        Ok(has_parts.then_some(layout))
    }

    pub(super) fn has_thinking(&self) -> bool {
        !self.end_tokens.is_empty()
    }

    /// Whether tokens are masked so that every call is valid.
    pub(crate) fn masks_calls(&self) -> bool {
        self.calls.as_ref().is_some_and(|calls| calls.are_masked)
    }

    /// Whether the masks leave the model no answer but calls.
    pub(crate) fn demands_calls(&self) -> bool {
        self.calls
            .as_ref()
            .is_some_and(|calls| calls.are_masked && calls.offer.demand == Demand::Required)
    }

    /// The tokens whose ids matter to a reading, and not only their bytes.
    pub(crate) fn marker_tokens(&self) -> impl Iterator<Item = u32> {
        let opening_calls = self.calls.iter().flat_map(|calls| &calls.opening_tokens);
        self.whole_tokens.iter().chain(opening_calls).copied().chain(self.end_tokens.tokens())
    }

    fn add_thinking(
        &mut self,
        builder: &mut Builder,
        thinking: &ThinkingMarkers,
        table: &TokenTable,
    ) {
        if !thinking.end.is_empty() {
            table.for_each_containing(&thinking.end, |id| self.tokens_ending_thinking.push(id));
        }
        if thinking.start.is_empty() {
            return;
        }
        // At the start of an answer, the marker counts however it is spelt. In the middle of one it has to start with a
        // token of its own, so that an answer can mention it.
        let mut spellings = vec![Marker::of_bytes(&thinking.start)];
        let with_tokens = match table.marker_token_starting(&thinking.start) {
            Some(id) if table.bytes_of(id) == thinking.start.as_bytes() => {
                Marker::of_tokens(&[id], Some(table))
            }
            _ => Marker::with_special_tokens(&thinking.start, table),
        };
        if with_tokens != spellings[0] {
            spellings.push(with_tokens);
        }
        for marker in &spellings {
            self.thinking_starts.push(builder.add([Step::Space(MOST_SPACE_BEFORE_THINKING)]));
            let step = builder.marker(marker);
            if let first_symbol @ Symbol::Token(_) = marker.symbols()[0] {
                self.markup_in_text.push(MarkupInText {
                    first_symbol,
                    step,
                    purpose: Purpose::OpensThinking,
                });
            }
        }
    }

    fn add_answer_markers(
        &mut self,
        builder: &mut Builder,
        format: &Declaration,
        table: &TokenTable,
    ) {
        for (texts, purpose) in [
            (&format.answer_openings, Purpose::OpensAnswer),
            (&format.answer_closings, Purpose::ClosesAnswer),
        ] {
            for text in texts.iter().filter(|text| !text.is_empty()) {
                let marker = Marker::with_special_tokens(text, table);
                let step = builder.marker(&marker);
                self.answer_markers.push((step, purpose));
                if purpose == Purpose::ClosesAnswer {
                    self.markup_in_text.push(MarkupInText {
                        first_symbol: marker.symbols()[0],
                        step,
                        purpose,
                    });
                }
            }
        }
    }

    fn add_calls(
        &mut self,
        builder: &mut Builder,
        format: &Declaration,
        offer: Offer,
        table: &TokenTable,
    ) -> Result<(), ParamsError> {
        let compiled = builder.calls(format, table).map_err(|expected| {
            ParamsError::invalid("tool_format", "a faulty declaration", expected)
        })?;
        let start = builder.add([Step::Blank, Step::Fork(compiled.starts)]);
        let trail = builder.add([Step::Blank, Step::Fork(Vec::new())]);

        let mut opening_tokens = Vec::new();
        let mut tokens_starting_calls = Vec::new();
        let mut first_texts = compiled.first_texts;
        first_texts.sort_unstable();
        first_texts.dedup();
        for text in &first_texts {
            let first_symbol = Marker::with_special_tokens(text, table).symbols()[0];
            self.markup_in_text.push(MarkupInText {
                first_symbol,
                step: start + 1,
                purpose: Purpose::Calls,
            });
            opening_tokens.extend(table.marker_token_starting(text));
            table.for_each_containing(text, |id| tokens_starting_calls.push(id));
        }
        self.calls = Some(Calls {
            offer,
            are_masked: !format.is_unmasked,
            are_only_at_start: format.is_only_at_start,
            start,
            trail,
            opening_tokens,
            notation_tokens: compiled
                .notation
                .markers()
                .into_iter()
                .flat_map(Marker::tokens)
                .collect(),
            tokens_starting_calls,
            tokens_past_arguments: tokens_past_arguments(&compiled.notation, table),
            notation: compiled.notation,
        });
        Ok(())
    }
}

fn tokens_past_arguments(notation: &Notation, table: &TokenTable) -> Vec<u32> {
    let last_byte = match notation {
        Notation::Json | Notation::Gemma { .. } => b'}',
        Notation::Python => b')',
        Notation::Tagged(tags) => match tags.closing.symbols().last() {
            Some(&Symbol::Byte(byte)) => byte,
            _ => return Vec::new(),
        },
    };
    let mut tokens = Vec::new();
    table.for_each_containing([last_byte], |id| {
        let bytes = table.bytes_of(id);
        if bytes[..bytes.len() - 1].contains(&last_byte) && !table.is_special(id) {
            tokens.push(id);
        }
    });
    tokens
}
