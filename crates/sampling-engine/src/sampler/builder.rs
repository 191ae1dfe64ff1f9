//! A sampler's options.

use std::sync::Arc;

use candle_core::Tensor;
use sampling_ops::backend::{Route, Router};

use crate::callbacks::Callback;
use crate::grammar::Compiler;
use crate::request::marking::Marking;
use crate::tools::chat_template::thinking_markers_of;
use crate::vocabulary::TokenTable;
use crate::{
    LogprobsMode, ParamsError, Sampler, SamplingParams, SamplingPath, Sequence, ToolFormat,
    Vocabulary,
};

/// Builds a [`Sampler`] that differs from the default.
///
/// A request past one of the `max_` limits is refused when its sequence is made, with an error that names the
/// parameter. The "Limits" section of `docs/serving.md` has each limit's default, and all that it applies to.
#[derive(Clone, Debug)]
#[must_use]
pub struct SamplerBuilder(pub(super) Sampler);

/// Defines a builder method for each listed field of the sampler's policy. The method has the field's name.
macro_rules! policy_setters {
    ($($(#[$doc:meta])* $field:ident($argument:ident: $type:ty),)*) => {$(
        $(#[$doc])*
        pub fn $field(mut self, $argument: $type) -> Self {
            self.0.setup.policy.$field = $argument;
            self
        }
    )*};
}

impl SamplerBuilder {
    /// Chooses how the sampler computes. The default is [`SamplingPath::Fused`].
    pub fn path(mut self, path: SamplingPath) -> Self {
        self.0.path = path;
        // The router depends on both the path and the strictness, and `strict_gpu` makes it anew.
        let is_strict = self.0.router.is_strict;
        self.strict_gpu(is_strict)
    }

    /// Makes it an error for [`SamplingPath::Fused`] to fall back from a GPU to the host.
    ///
    /// A GPU with no working kernel then fails the call with [`Error::Fallback`](crate::Error). A working kernel runs every
    /// setting. Your own processors and stages still get their rows on the host.
    pub fn strict_gpu(mut self, is_strict: bool) -> Self {
        let route = match self.0.path {
            SamplingPath::Fused => Route::Device,
            SamplingPath::Tensor => Route::Tensor,
            SamplingPath::Host => Route::Host,
            #[cfg(feature = "emulator")]
            SamplingPath::Emulated => Route::Emulator,
        };
        self.0.router = Arc::new(Router::new(route, is_strict));
        self
    }

    /// Gives the sampler a vocabulary, so that requests can use grammars and the other parameters that hold text, and
    /// samples have their text. This method reads every token once.
    pub fn vocabulary(mut self, vocabulary: impl Vocabulary + 'static) -> Self {
        let table = Arc::new(TokenTable::new(Box::new(vocabulary), self.0.vocab_size()));
        self.0.setup.compiler = Some(Arc::new(Compiler::new(table.clone(), self.0.vocab_size())));
        self.0.setup.table = Some(table);
        self
    }

    /// Tells the sampler how the model writes tool calls, so that it allows only valid calls of a request's `tools`, and
    /// finds them in the output. That needs a vocabulary, and the masks need the `guided` feature.
    pub fn tool_format(mut self, format: ToolFormat) -> Self {
        self.0.setup.tool_format = Some(Arc::new(format.into_declaration()));
        self
    }

    /// Tells the sampler the markers that open and end the model's thinking. They are the `reasoning_start` and the
    /// `reasoning_end` of each request that has no end marker of its own, and need a vocabulary. A tool format that has
    /// markers of its own keeps those.
    pub fn thinking_markers(mut self, start: impl Into<String>, end: impl Into<String>) -> Self {
        self.0.setup.thinking_markers = Some(Arc::new((start.into(), end.into())));
        self
    }

    /// Sets the [tool format](Self::tool_format) and the [thinking markers](Self::thinking_markers) that the source of
    /// the model's Jinja chat template shows. What it does not show stays as it is.
    pub fn chat_template(mut self, source: &str) -> Self {
        if let Some(format) = ToolFormat::from_chat_template(source) {
            self = self.tool_format(format);
        }
        match thinking_markers_of(source) {
            Some((start, end)) => self.thinking_markers(start, end),
            None => self,
        }
    }

    /// Sets the width of the model's logits with their padding, on which a green list depends. By default the width is
    /// that of each call's logits, so set it if those are sharded, or [projected](Sampler::project) without the
    /// padding.
    pub fn padded_vocab_size(mut self, width: usize) -> Self {
        self.0.setup.padded_size = Some(width);
        self
    }

    /// Marks every output with the watermark that `settings` have, which are also what
    /// [`watermark::detect`](crate::watermark::detect) takes. Their other parameters are not used.
    ///
    /// A request can neither change this mark nor see it. Its own watermark is dropped with a warning, and neither
    /// [`Sequence::params`] nor a snapshot holds the key. A beam search is refused, and so are processed logprobs under a
    /// green list or SynthID, and a selector under the keyed draw. A mark needs draws that have some choice, so an output
    /// at a very low temperature or with `top_k: 1` shows little or none of it.
    ///
    /// # Errors
    ///
    /// `settings` are invalid, or have no watermark.
    pub fn watermark(mut self, settings: &SamplingParams) -> Result<Self, ParamsError> {
        self.0.setup.marking = Some(Arc::new(Marking::of(settings)?));
        Ok(self)
    }

    /// Runs `processor` on every batch, in the order added. It comes after guidance, the repair of invalid values and a
    /// beam's log-softmax, and before everything else.
    ///
    /// The processor gets the logits as `[batch, vocab]` in f32, on their device, with a row for each sequence
    /// that draws. It must return logits of the same shape. If it returns an error, the whole call fails.
    pub fn batch_processor(
        mut self,
        processor: impl Fn(&Tensor, &[&Sequence]) -> candle_core::Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.0.processors.push(Callback(Arc::new(processor)));
        self
    }

    /// Sets every limit, and the budgets of grammars, for requests from strangers. The values are above what real
    /// clients send, and bound what a request can cost the rest of a batch. They are under "Limits" in
    /// `docs/serving.md`. A `max_` method that is called afterwards changes its own limit.
    pub fn untrusted_limits(mut self) -> Self {
        self.0.setup.policy = self.0.setup.policy.for_untrusted_requests();
        self
    }

    /// Limits the [work](crate::Cost::work) of one step of a request, over all its settings and samples. It also sets how
    /// much of that the masks of its grammars can take.
    /// The default is under "Limits" in `docs/serving.md`.
    pub fn max_step_work(mut self, limit: u64) -> Self {
        self.0.setup.policy.max_cost.work = limit;
        self
    }

    /// Limits the [memory](crate::Cost::bytes) of a request, over all its settings and samples.
    /// The default is under "Limits" in `docs/serving.md`.
    pub fn max_request_bytes(mut self, limit: u64) -> Self {
        self.0.setup.policy.max_cost.bytes = limit;
        self
    }

    policy_setters! {
        /// Ends any sequence whose prompt and output have this many tokens, and refuses a prompt that
        /// leaves no room.
        context_length(tokens: usize),
        /// Sets the `logprobs_mode` of requests that name none and ask for no rescaling. A beam search takes this mode
        /// only if it is a raw one.
        logprobs_mode(mode: LogprobsMode),
        /// Makes every request greedy after its masks and penalties, except a beam search.
        /// [`Sequence::warnings`] names the settings that this overrides.
        force_greedy(is_forced: bool),
        /// Limits `n`.
        /// The default is under "Limits" in `docs/serving.md`.
        max_n(limit: usize),
        /// Limits `best_of`.
        /// The default is under "Limits" in `docs/serving.md`.
        max_best_of(limit: usize),
        /// Limits `beam_width`.
        /// The default is under "Limits" in `docs/serving.md`.
        max_beam_width(limit: usize),
        /// Limits `logprobs`, `prompt_logprobs` and the length of `logprob_token_ids`. A public server should not let a
        /// request list the whole vocabulary.
        /// The default is under "Limits" in `docs/serving.md`.
        max_logprobs(limit: usize),
        /// Limits `top_k`. A request can still leave top-k off.
        /// The default is under "Limits" in `docs/serving.md`.
        max_top_k(limit: usize),
        /// Limits the size of each list in a request, such as a list of ids, `logit_bias`, `stop` or `bad_words`.
        /// The default is under "Limits" in `docs/serving.md`.
        max_list_len(limit: usize),
        /// Limits the bytes of a request's stop strings together, of its `grammar_triggers`, and of each marker of its
        /// thinking. The limit on its `banned_strings` is a multiple of this one.
        /// The default is under "Limits" in `docs/serving.md`.
        max_stop_bytes(limit: usize),
        /// Limits the bytes of a schema, regex, grammar or list of choices.
        /// The default is under "Limits" in `docs/serving.md`.
        max_grammar_bytes(limit: usize),
        /// Sets how many compiled grammars the sampler keeps for later requests.
        /// The default is under "Limits" in `docs/serving.md`.
        grammar_cache(grammars: usize),
        /// Sets about how many bytes the compiled grammars that the sampler keeps may hold together.
        /// The default is under "Limits" in `docs/serving.md`.
        grammar_cache_bytes(bytes: usize),
        /// Limits the entries of `bad_words`, each of which has to be tokenised.
        /// The default is under "Limits" in `docs/serving.md`.
        max_bad_words(limit: usize),
    }

    /// Returns the sampler, with the options that have been set.
    pub fn build(self) -> Sampler {
        self.0
    }
}
