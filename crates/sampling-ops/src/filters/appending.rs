//! The methods that append each filter to a [`Chain`].

use candle_core::Tensor;
use sampling_params::plan::Rule;

use super::chain::Chain;
use super::link::{Filter, Link, TableFilter};
use crate::plain::{GreenTokens, PerRow, SynthIdBits, TimestampRules, TokenBias, kind};

/// Each method appends the filter of its name, and takes that function's arguments after the logits.
/// The arguments are checked against the logits when the chain is applied.
impl Chain {
    /// Appends [`greedy`](super::greedy).
    pub fn greedy(self) -> Self {
        self.then(Link::new(Filter::Greedy))
    }

    /// Appends [`top_k`](super::top_k).
    pub fn top_k(self, k: &PerRow<kind::TopK>) -> Self {
        self.then(Link::new(Filter::TopK).with(k))
    }

    /// Appends [`top_p`](super::top_p).
    pub fn top_p(
        self,
        mass: &PerRow<kind::TopP>,
        min_keep: Option<&PerRow<kind::MinKeep>>,
    ) -> Self {
        self.then(Link::new(Filter::Cut(Rule::TopP)).with(mass).at_least(min_keep))
    }

    /// Appends [`min_p`](super::min_p).
    pub fn min_p(
        self,
        ratio: &PerRow<kind::MinP>,
        min_keep: Option<&PerRow<kind::MinKeep>>,
    ) -> Self {
        self.then(Link::new(Filter::Cut(Rule::MinP)).with(ratio).at_least(min_keep))
    }

    /// Appends [`top_a`](super::top_a).
    pub fn top_a(self, a: &PerRow<kind::TopA>, min_keep: Option<&PerRow<kind::MinKeep>>) -> Self {
        self.then(Link::new(Filter::Cut(Rule::TopA)).with(a).at_least(min_keep))
    }

    /// Appends [`top_h`](super::top_h).
    pub fn top_h(self, h: &PerRow<kind::TopH>, min_keep: Option<&PerRow<kind::MinKeep>>) -> Self {
        self.then(Link::new(Filter::Cut(Rule::TopH)).with(h).at_least(min_keep))
    }

    /// Appends [`top_n_sigma`](super::top_n_sigma).
    pub fn top_n_sigma(
        self,
        n: &PerRow<kind::TopNSigma>,
        min_keep: Option<&PerRow<kind::MinKeep>>,
    ) -> Self {
        self.then(Link::new(Filter::Cut(Rule::TopNSigma)).with(n).at_least(min_keep))
    }

    /// Appends [`eta_cutoff`](super::eta_cutoff).
    pub fn eta_cutoff(
        self,
        eta: &PerRow<kind::EtaCutoff>,
        min_keep: Option<&PerRow<kind::MinKeep>>,
    ) -> Self {
        self.then(Link::new(Filter::Cut(Rule::EtaCutoff)).with(eta).at_least(min_keep))
    }

    /// Appends [`epsilon_cutoff`](super::epsilon_cutoff).
    pub fn epsilon_cutoff(
        self,
        epsilon: &PerRow<kind::EpsilonCutoff>,
        min_keep: Option<&PerRow<kind::MinKeep>>,
    ) -> Self {
        self.then(Link::new(Filter::Cut(Rule::EpsilonCutoff)).with(epsilon).at_least(min_keep))
    }

    /// Appends [`typical_p`](super::typical_p).
    pub fn typical_p(
        self,
        mass: &PerRow<kind::TypicalP>,
        min_keep: Option<&PerRow<kind::MinKeep>>,
    ) -> Self {
        self.then(Link::new(Filter::Cut(Rule::TypicalP)).with(mass).at_least(min_keep))
    }

    /// Appends [`tail_free`](super::tail_free).
    pub fn tail_free(
        self,
        tfs: &PerRow<kind::Tfs>,
        min_keep: Option<&PerRow<kind::MinKeep>>,
    ) -> Self {
        self.then(Link::new(Filter::Cut(Rule::Tfs)).with(tfs).at_least(min_keep))
    }

    /// Appends [`survivor_tail_free`](super::survivor_tail_free).
    pub fn survivor_tail_free(
        self,
        tfs: &PerRow<kind::Tfs>,
        min_keep: Option<&PerRow<kind::MinKeep>>,
    ) -> Self {
        self.then(Link::new(Filter::SurvivorTailFree).with(tfs).at_least(min_keep))
    }

    /// Appends [`xtc`](super::xtc).
    pub fn xtc(
        self,
        threshold: &PerRow<kind::XtcThreshold>,
        min_keep: Option<&PerRow<kind::MinKeep>>,
    ) -> Self {
        self.then(Link::new(Filter::Xtc { spared: None }).with(threshold).at_least(min_keep))
    }

    /// Appends [`xtc_sparing`](super::xtc_sparing).
    pub fn xtc_sparing(
        self,
        threshold: &PerRow<kind::XtcThreshold>,
        min_keep: Option<&PerRow<kind::MinKeep>>,
        spared: &Tensor,
    ) -> Self {
        self.then(
            Link::new(Filter::Xtc { spared: Some(spared.clone()) })
                .with(threshold)
                .at_least(min_keep),
        )
    }

    /// Appends [`mirostat_v1`](super::mirostat_v1).
    pub fn mirostat_v1(self, mu: &PerRow<kind::MirostatMu>) -> Self {
        self.then(Link::new(Filter::Mirostat { version: 1 }).with(mu))
    }

    /// Appends [`mirostat_v2`](super::mirostat_v2).
    pub fn mirostat_v2(self, mu: &PerRow<kind::MirostatMu>) -> Self {
        self.then(Link::new(Filter::Mirostat { version: 2 }).with(mu))
    }

    /// Appends [`allow_tokens`](super::allow_tokens).
    pub fn allow_tokens(self, mask: &Tensor) -> Self {
        self.then(Link::new(Filter::ByTable(TableFilter::Allow, mask.clone())))
    }

    /// Appends [`ban_tokens`](super::ban_tokens).
    pub fn ban_tokens(self, mask: &Tensor) -> Self {
        self.then(Link::new(Filter::ByTable(TableFilter::Ban, mask.clone())))
    }

    /// Appends [`logit_bias`](super::logit_bias).
    pub fn logit_bias(self, bias: &TokenBias) -> Self {
        self.then(Link::new(Filter::LogitBias(bias.clone())))
    }

    /// Appends [`repetition_penalty`](super::repetition_penalty).
    pub fn repetition_penalty(
        self,
        counts: &Tensor,
        penalty: &PerRow<kind::RepetitionPenalty>,
    ) -> Self {
        self.then(Link::new(Filter::ByTable(TableFilter::Repetition, counts.clone())).with(penalty))
    }

    /// Appends [`repetition_penalty_from_ids`](super::repetition_penalty_from_ids).
    pub fn repetition_penalty_from_ids(
        self,
        ids: &Tensor,
        penalty: &PerRow<kind::RepetitionPenalty>,
    ) -> Self {
        self.then(Link::new(Filter::RepetitionFromIds(ids.clone())).with(penalty))
    }

    /// Appends [`frequency_presence_penalty`](super::frequency_presence_penalty).
    pub fn frequency_presence_penalty(
        self,
        counts: &Tensor,
        frequency: &PerRow<kind::FrequencyPenalty>,
        presence: &PerRow<kind::PresencePenalty>,
    ) -> Self {
        self.then(
            Link::new(Filter::ByTable(TableFilter::Counts, counts.clone()))
                .with(frequency)
                .with(presence),
        )
    }

    /// Appends [`encoder_repetition_penalty`](super::encoder_repetition_penalty).
    pub fn encoder_repetition_penalty(
        self,
        counts: &Tensor,
        penalty: &PerRow<kind::EncoderRepetitionPenalty>,
    ) -> Self {
        self.then(Link::new(Filter::ByTable(TableFilter::Source, counts.clone())).with(penalty))
    }

    /// Appends [`dry`](super::dry).
    pub fn dry(
        self,
        lengths: &Tensor,
        multiplier: &PerRow<kind::DryMultiplier>,
        base: &PerRow<kind::DryBase>,
        allowed: &PerRow<kind::DryAllowedLength>,
    ) -> Self {
        self.then(
            Link::new(Filter::ByTable(TableFilter::Dry, lengths.clone()))
                .with(multiplier)
                .with(base)
                .with(allowed),
        )
    }

    /// Appends [`length_decay`](super::length_decay).
    pub fn length_decay(self, stop_mask: &Tensor, growth: &PerRow<kind::LengthGrowth>) -> Self {
        self.then(
            Link::new(Filter::ByTable(TableFilter::LengthDecay, stop_mask.clone())).with(growth),
        )
    }

    /// Appends [`timestamp_rules`](super::timestamp_rules).
    pub fn timestamp_rules(self, rules: &TimestampRules) -> Self {
        self.then(Link::new(Filter::timestamps(rules)))
    }

    /// Appends [`green_list`](super::green_list).
    pub fn green_list(self, green: &GreenTokens) -> Self {
        self.then(Link::new(Filter::GreenList(green.clone())))
    }

    /// Appends [`temperature`](super::temperature).
    pub fn temperature(self, temperature: &PerRow<kind::Temperature>) -> Self {
        self.then(Link::new(Filter::Temperature).with(temperature))
    }

    /// Appends [`dynamic_temperature`](super::dynamic_temperature).
    pub fn dynamic_temperature(
        self,
        min: &PerRow<kind::DynatempMin>,
        max: &PerRow<kind::DynatempMax>,
        exponent: &PerRow<kind::DynatempExponent>,
    ) -> Self {
        self.then(Link::new(Filter::DynamicTemperature).with(min).with(max).with(exponent))
    }

    /// Appends [`smoothing`](super::smoothing).
    pub fn smoothing(
        self,
        factor: &PerRow<kind::SmoothingFactor>,
        curve: &PerRow<kind::SmoothingCurve>,
    ) -> Self {
        self.then(Link::new(Filter::Smoothing).with(factor).with(curve))
    }

    /// Appends [`adaptive_p`](super::adaptive_p).
    pub fn adaptive_p(self, target: &PerRow<kind::AdaptiveTarget>) -> Self {
        self.then(Link::new(Filter::AdaptiveP).with(target))
    }

    /// Appends [`guidance`](super::guidance). It must be the chain's first filter.
    pub fn guidance(self, unconditional: &Tensor, scale: &PerRow<kind::GuidanceScale>) -> Self {
        self.then(Link::new(Filter::Guidance(unconditional.clone())).with(scale))
    }

    /// Appends [`synth_id`](super::synth_id). On a GPU it runs as plain ops, so the filters
    /// before it and those after it are two calls of the kernel.
    pub fn synth_id(self, bits: &SynthIdBits) -> Self {
        self.then(Link::new(Filter::SynthId(bits.clone())))
    }

    /// Appends [`remove_invalid_values`](super::remove_invalid_values). Only guidance can come before it.
    pub fn remove_invalid_values(self) -> Self {
        self.then(Link::new(Filter::RemoveInvalidValues))
    }

    /// Appends [`resolve_infinities`](super::resolve_infinities).
    pub fn resolve_infinities(self) -> Self {
        self.then(Link::new(Filter::ResolveInfinities))
    }
}
