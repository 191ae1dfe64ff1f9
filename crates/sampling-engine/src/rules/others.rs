//! The needs of the settings that have no compiled form among the rules.

use sampling_ops::backend::Primitive;
use sampling_params::plan::Step;

use super::needs::{Need, Setting, Switch};

pub(super) const REPAIR: Setting = Setting {
    name: "remove_invalid_values",
    needs: &[Need::Primitive(Primitive::Repair)],
    switch: Switch::When(|request| request.params.remove_invalid_values == Some(true)),
};

pub(super) const XTC_COINS: Setting = Setting {
    name: "an xtc_probability below 1",
    needs: &[Need::Coins],
    switch: Switch::When(|request| {
        let has_coin = |step: &Step| matches!(step, Step::Xtc { probability: ..1.0, .. });
        request.plans().flat_map(|plan| &plan.steps).any(has_coin)
    }),
};

pub(super) const ENTROPY: Setting = Setting {
    name: "return_entropy",
    needs: &[Need::Primitive(Primitive::ReportEntropy)],
    switch: Switch::When(|request| request.params.return_entropy == Some(true)),
};

pub(super) const SAMPLING_MASK: Setting = Setting {
    name: "return_sampling_mask",
    needs: &[Need::Primitive(Primitive::ListSurvivors)],
    switch: Switch::When(|request| request.params.return_sampling_mask == Some(true)),
};

pub(super) const BEAMS: Setting = Setting {
    name: "beam search",
    needs: &[Need::LastToken, Need::Rewinds, Need::Primitive(Primitive::Normalize)],
    switch: Switch::When(|request| request.params.beams().is_some()),
};

/// On while a sequence has a grammar in its settings, or a constraint of the caller's.
pub(crate) const GRAMMAR: Setting = Setting {
    name: "a grammar or constraint",
    needs: &[Need::LastToken],
    switch: Switch::Elsewhere,
};

/// On once the caller has added a processor or a stage to a sequence.
pub(crate) const CALLERS_CODE: Setting = Setting {
    name: "a processor or stage of the caller's",
    needs: &[Need::LastToken, Need::EachStep, Need::Primitive(Primitive::Custom)],
    switch: Switch::Elsewhere,
};

/// On for every sequence of a sampler that has a batch processor.
pub(crate) const BATCH_PROCESSOR: Setting = Setting {
    name: "a batch processor",
    needs: &[Need::LastToken, Need::EachStep, Need::WholeRow],
    switch: Switch::Elsewhere,
};
