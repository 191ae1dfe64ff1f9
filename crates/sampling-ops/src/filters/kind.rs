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
    /// At least 1, which is off.
    MinKeep("min_keep"): usize = range::check_positive_count;
}
