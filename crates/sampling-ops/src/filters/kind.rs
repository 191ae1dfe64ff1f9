//! What a [`PerRow`](super::PerRow) holds. A filter's signature says which kind it takes, so these
//! rarely need naming.

use sampling_params::{ParamsError, range};

mod sealed {
    pub trait Sealed {}
}

/// A parameter of a filter, with its valid range.
pub trait Kind: sealed::Sealed {
    /// The type of one row's value.
    type Value: Copy;

    /// The parameter's name in errors.
    const NAME: &'static str;

    /// Checks a value and converts it for the device.
    #[doc(hidden)]
    fn encode(value: Self::Value) -> Result<f32, ParamsError>;
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident($name:literal): $value:ty = $check:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $kind {}

        impl sealed::Sealed for $kind {}

        impl Kind for $kind {
            type Value = $value;
            const NAME: &'static str = $name;

            fn encode(value: $value) -> Result<f32, ParamsError> {
                $check($name, value).map(|()| value as f32)
            }
        }
    )*};
}

kinds! {
    /// Above 0; 1 is off.
    RepetitionPenalty("repetition_penalty"): f32 = |name, value| range::POSITIVE.check(name, value);
    /// Finite; 0 is off.
    FrequencyPenalty("frequency_penalty"): f32 = |name, value| range::FINITE.check(name, value);
    /// Finite; 0 is off.
    PresencePenalty("presence_penalty"): f32 = |name, value| range::FINITE.check(name, value);
    /// At least 0; 1 is off, and below 0.00001 is greedy.
    Temperature("temperature"): f32 = |name, value| range::NON_NEGATIVE.check(name, value);
    /// Any count; 0 is off.
    TopK("top_k"): usize = |_, _| Ok(());
    /// From 0 to 1; 1 is off.
    TopP("top_p"): f32 = |name, value| range::UNIT.check(name, value);
    /// From 0 to 1; 0 is off.
    MinP("min_p"): f32 = |name, value| range::UNIT.check(name, value);
    /// At least 0, which is off.
    DryMultiplier("dry_multiplier"): f32 = |name, value| range::NON_NEGATIVE.check(name, value);
    /// At least 1.
    DryBase("dry_base"): f32 = |name, value| range::AT_LEAST_ONE.check(name, value);
    /// At least 0.
    DynatempMin("dynatemp_min"): f32 = |name, value| range::NON_NEGATIVE.check(name, value);
    /// At least 0, which is off.
    DynatempMax("dynatemp_max"): f32 = |name, value| range::NON_NEGATIVE.check(name, value);
    /// At least 0.
    DynatempExponent("dynatemp_exponent"): f32 = |name, value| range::NON_NEGATIVE.check(name, value);
    /// At least 0, which is off.
    TopNSigma("top_n_sigma"): f32 = |name, value| range::NON_NEGATIVE.check(name, value);
    /// From 0 to 1; both ends are off.
    TopH("top_h"): f32 = |name, value| range::UNIT.check(name, value);
    /// At least 0, which is off.
    TopA("top_a"): f32 = |name, value| range::NON_NEGATIVE.check(name, value);
    /// From 0 to 1; 1 is off.
    Tfs("tfs"): f32 = |name, value| range::UNIT.check(name, value);
    /// From 0 to 1; 0 is off.
    EtaCutoff("eta_cutoff"): f32 = |name, value| range::UNIT.check(name, value);
    /// From 0 to 1; 0 is off.
    EpsilonCutoff("epsilon_cutoff"): f32 = |name, value| range::UNIT.check(name, value);
    /// From 0 to 1; 1 is off.
    TypicalP("typical_p"): f32 = |name, value| range::UNIT.check(name, value);
    /// At least 0, which is off.
    SmoothingFactor("smoothing_factor"): f32 = |name, value| range::NON_NEGATIVE.check(name, value);
    /// From 1 to 10.
    SmoothingCurve("smoothing_curve"): f32 = |name, value| range::CURVE.check(name, value);
    /// From 0 to 1; above 0.5 is off.
    XtcThreshold("xtc_threshold"): f32 = |name, value| range::UNIT.check(name, value);
    /// Finite, in bits.
    MirostatMu("mirostat_mu"): f32 = |name, value| range::FINITE.check(name, value);
    /// From 0 to 1.
    AdaptiveTarget("adaptive_target"): f32 = |name, value| range::UNIT.check(name, value);
    /// At least 1.
    DryAllowedLength("dry_allowed_length"): usize = range::check_positive_count;
    /// At least 1, which is off.
    MinKeep("min_keep"): usize = range::check_positive_count;
}
