//! What a request wants to know about its tokens, besides which they are.

use sampling_ops::backend::{Listing, View, Wants};
use sampling_params::{LogprobsMode, TopCount};

use super::Request;

impl Request {
    /// What the request wants to know about each output token of the answer, or else of the thinking.
    pub(crate) fn wants(&self, is_answer: bool) -> Wants<'_> {
        let params = &self.params;
        let listing = params.wants_logprobs().then(|| self.output_listing(is_answer));
        Wants {
            raw_logprob: listing.is_some() || self.is_ranked(),
            untruncated_logprob: self.stops.watches_for_loops() && !self.is_beam(),
            listing,
            entropy: (params.return_entropy == Some(true)).then(|| self.output_view(is_answer)),
            survivors: params.return_sampling_mask == Some(true),
            row: false,
        }
    }

    /// What the request wants to know about each prompt token, if anything.
    pub(crate) fn prompt_wants(&self) -> Option<Wants<'_>> {
        let listing = self.listing(View::RAW, true, Some(self.params.prompt_logprobs?));
        Some(Wants { listing: Some(listing), ..Wants::default() })
    }

    fn output_listing(&self, is_answer: bool) -> Listing<'_> {
        let mode = self.params.logprobs_mode.unwrap_or_default();
        let is_normalized =
            matches!(mode, LogprobsMode::RawLogprobs | LogprobsMode::ProcessedLogprobs);
        self.listing(self.output_view(is_answer), is_normalized, self.params.logprobs)
    }

    /// The form of the row that `logprobs_mode` names.
    fn output_view(&self, is_answer: bool) -> View {
        let (params, plan) = self.stages(is_answer);
        match params.logprobs_mode.unwrap_or_default() {
            LogprobsMode::RawLogprobs => {
                let is_scaled = params.temp_scaled_logprobs == Some(true);
                let is_cut = params.top_p_normalized_logprobs == Some(true);
                View::Raw {
                    temperature: if is_scaled { plan.temperature() } else { 1.0 },
                    top_p: if is_cut { params.filled().top_p } else { 1.0 },
                }
            }
            LogprobsMode::RawLogits => View::RAW,
            _ => View::Processed,
        }
    }

    fn listing(&self, view: View, is_normalized: bool, top: Option<TopCount>) -> Listing<'_> {
        let top = top.map_or(0, |top| top.within(self.plan.vocab_size));
        let named = self.params.logprob_token_ids.as_deref().unwrap_or_default();
        Listing { view, is_normalized, top, named }
    }
}
