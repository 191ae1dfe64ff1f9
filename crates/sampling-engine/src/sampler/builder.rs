//! A sampler's options.

use std::sync::Arc;

use candle_core::Tensor;
use sampling_ops::backend::{Route, Router};

use crate::callbacks::Callback;
use crate::grammar::Compiler;
use crate::vocabulary::TokenTable;
use crate::{LogprobsMode, Sampler, SamplingPath, Sequence, ToolFormat, Vocabulary};

/// Builds a [`Sampler`] that differs from the default.
///
/// A request past one of the `max_` limits is refused when its sequence is made, by the
/// parameter's name.
#[derive(Clone, Debug)]
#[must_use]
pub struct SamplerBuilder(pub(super) Sampler);

/// A method for each of some fields of the policy, with that field's name.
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
    /// Chooses the path; the default is [`SamplingPath::Fused`].
    pub fn path(mut self, path: SamplingPath) -> Self {
        self.0.path = path;
        let is_strict = self.0.router.is_strict;
        self.strict_gpu(is_strict)
    }

    /// Makes it an error for [`SamplingPath::Fused`] to fall back from a GPU to the host.
    ///
    /// A GPU with no working kernel then fails the call with [`Error::Fallback`](crate::Error). A row with a setting
    /// that the kernel does not run fails alone with [`RowError::NotOnGpu`](crate::RowError), which names it, and a
    /// row with too many tokens for tail-free sampling fails with [`RowError::NeedsHost`](crate::RowError).
    /// Your own processors and stages still get their rows on the host.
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

    /// Lets requests use grammars and the other parameters that hold text, and gives samples
    /// their text. This reads every token once.
    pub fn vocabulary(mut self, vocabulary: impl Vocabulary + 'static) -> Self {
        let table = Arc::new(TokenTable::new(Box::new(vocabulary), self.0.vocab_size()));
        self.0.setup.compiler = Some(Arc::new(Compiler::new(table.clone(), self.0.vocab_size())));
        self.0.setup.table = Some(table);
        self
    }

    /// Tells it how the model writes tool calls, so that a request's `tools` become a grammar. That needs a
    /// vocabulary and the `guided` feature.
    pub fn tool_format(mut self, format: ToolFormat) -> Self {
        self.0.setup.tool_format = Some(Arc::new(format));
        self
    }

    /// The width of the model's logits with their padding, on which a green list depends. By default it is that of each
    /// call's logits, so set it if those are sharded, or [projected](Sampler::project) without the padding.
    pub fn padded_vocab_size(mut self, width: usize) -> Self {
        self.0.setup.padded_size = Some(width);
        self
    }

    /// Runs `processor` on every batch, before anything else and in the order added.
    ///
    /// It gets the logits as `[batch, vocab]` in f32, on their device, with a row for each sequence
    /// that draws. It returns new logits of that shape. Its error fails the whole call.
    pub fn batch_processor(
        mut self,
        processor: impl Fn(&Tensor, &[&Sequence]) -> candle_core::Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.0.processors.push(Callback(Arc::new(processor)));
        self
    }

    /// Sets every limit, and the budgets of grammars, for requests from strangers. They are above what real
    /// clients send, and bound what any one setting can cost the rest of a batch. A `max_` method that is
    /// called afterwards changes its own limit.
    pub fn untrusted_limits(mut self) -> Self {
        self.0.setup.policy = self.0.setup.policy.for_untrusted_requests();
        self
    }

    policy_setters! {
        /// Ends any sequence whose prompt and output have this many tokens, and refuses a prompt that
        /// leaves no room.
        context_length(tokens: usize),
        /// The mode of requests that name none and ask for no rescaling. Beams take only a raw mode.
        logprobs_mode(mode: LogprobsMode),
        /// Makes every request greedy after its masks and penalties, except a beam search.
        /// [`Sequence::warnings`] names the settings that this overrides.
        force_greedy(is_forced: bool),
        /// Limits `n`. The default is 1,024.
        max_n(limit: usize),
        /// Limits `best_of`. The default is 1,024.
        max_best_of(limit: usize),
        /// Limits `beam_width`. The default is 256.
        max_beam_width(limit: usize),
        /// Limits `logprobs`, `prompt_logprobs` and the length of `logprob_token_ids`. By default a
        /// request can list the whole vocabulary, which a public server should not allow.
        max_logprobs(limit: usize),
        /// Limits `top_k`, which can still be off. By default there is no limit.
        max_top_k(limit: usize),
        /// Limits the entries of each list of ids, of `logit_bias` and of `stop`, the ids in
        /// `bad_words_ids`, and the bytes in `bad_words`. The default is 2²⁰.
        max_list_len(limit: usize),
        /// Limits the bytes of a request's stop strings together, of its `grammar_triggers`, and of each marker of its
        /// thinking. Its `banned_strings` can have 16 times as many. The default is 16,384.
        max_stop_bytes(limit: usize),
        /// Limits the bytes of a schema, regex, grammar or list of choices. The default is 2²⁰.
        max_grammar_bytes(limit: usize),
        /// How many compiled grammars to keep for later requests. The default is 64.
        grammar_cache(grammars: usize),
        /// About how many bytes those may hold together. The default is 256 MiB.
        grammar_cache_bytes(bytes: usize),
        /// Limits the entries of `bad_words`, each of which has to be tokenised. By default only their bytes are limited.
        max_bad_words(limit: usize),
    }

    /// The sampler.
    pub fn build(self) -> Sampler {
        self.0
    }
}
