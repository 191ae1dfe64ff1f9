//! A filter's parameter, on the device.

use std::marker::PhantomData;

use candle_core::{Device, Tensor};
use sampling_params::ParamsError;

use crate::Error;
use crate::device::upload;

/// Keeps other crates from implementing [`Kind`].
pub trait Sealed {}

/// A parameter of a filter, with its valid range.
pub trait Kind: Sealed {
    /// The type of one row's value.
    type Value: Copy;

    /// The parameter's name in errors.
    const NAME: &'static str;

    /// Checks a value and converts it for the device.
    #[doc(hidden)]
    fn encode(value: Self::Value) -> Result<f32, ParamsError>;
}

/// Declares kinds. `Name(parameter): type;` has the range of that sampling parameter, and
/// `Name(argument in RANGE): type;` is for a value that is no sampling parameter.
macro_rules! kinds {
    (@range $name:ident) => { sampling_params::RANGES.$name };
    (@range $name:ident $range:ident) => { sampling_params::range::$range };
    ($($(#[$doc:meta])* $kind:ident($name:ident $(in $range:ident)?): $value:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $kind {}

        impl $crate::filters::per_row::Sealed for $kind {}

        impl Kind for $kind {
            type Value = $value;
            const NAME: &'static str = stringify!($name);

            fn encode(value: $value) -> Result<f32, sampling_params::ParamsError> {
                kinds!(@range $name $($range)?).check_as(Self::NAME, value as f32, value)?;
                Ok(value as f32)
            }
        }
    )*};
}
pub(super) use kinds;

/// A tensor with one value of a parameter for each row, or one value for all rows.
///
/// The values are checked here, once, so that filters never have to read them back.
/// Cloning shares the tensor.
#[derive(Clone, Debug)]
pub struct PerRow<K: Kind> {
    values: Tensor,
    kind: PhantomData<K>,
}

impl<K: Kind> PerRow<K> {
    /// One value for each row. A single value applies to every row.
    ///
    /// # Errors
    ///
    /// A value is outside its [kind's](super::kind) range.
    pub fn new(values: &[K::Value], device: &Device) -> Result<Self, Error> {
        let encoded: Vec<f32> =
            values.iter().map(|&value| K::encode(value)).collect::<Result<_, _>>()?;
        Ok(Self { values: upload(encoded, values.len(), device)?, kind: PhantomData })
    }

    /// One value for every row.
    ///
    /// # Errors
    ///
    /// The value is outside its [kind's](super::kind) range.
    pub fn scalar(value: K::Value, device: &Device) -> Result<Self, Error> {
        Self::new(&[value], device)
    }

    /// The values as `[rows, 1]`, for the rows of `logits`.
    pub(super) fn column(&self, logits: &Tensor) -> Result<Tensor, Error> {
        let count = self.values.elem_count();
        let rows = logits.dim(0)?;
        if count != 1 && count != rows {
            return Err(Error::shape(
                K::NAME,
                &[count],
                format!("[1] or [{rows}], to fit the logits"),
            ));
        }
        Ok(self.values.unsqueeze(1)?.broadcast_as((rows, 1))?.contiguous()?)
    }
}
