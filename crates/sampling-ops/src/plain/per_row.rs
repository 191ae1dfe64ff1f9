//! A filter's parameter, with a value for each row.

use std::marker::PhantomData;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use sampling_params::ParamsError;

use super::rows::check_device;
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

        impl $crate::plain::per_row::Sealed for $kind {}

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

/// One value of a parameter for each row, or one value for all rows.
///
/// The values are checked once, when it is made, and never change. It keeps them both on the device
/// and on the host, so that no filter has to read them back. Cloning shares both copies.
#[derive(Clone, Debug)]
pub struct PerRow<K: Kind> {
    pub(crate) values: Values,
    kind: PhantomData<K>,
}

/// The contents of a [`PerRow`] of any kind.
#[derive(Clone, Debug)]
pub(crate) struct Values {
    /// The kind's [name](Kind::NAME).
    pub(crate) name: &'static str,
    on_device: Tensor,
    pub(crate) on_host: Arc<[f32]>,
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
        let on_host = encoded.as_slice().into();
        let on_device = upload(encoded, values.len(), device)?;
        Ok(Values { name: K::NAME, on_device, on_host }.into_kind())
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
        self.values.check(logits)?;
        let column = self.values.on_device.unsqueeze(1)?;
        Ok(column.broadcast_as((logits.dim(0)?, 1))?.contiguous()?)
    }

    /// Whether `holds` is true of every value. A definition asks this to leave out the ops that no
    /// row needs.
    pub(super) fn all(&self, holds: impl Fn(f32) -> bool) -> bool {
        self.values.on_host.iter().all(|&value| holds(value))
    }
}

impl Values {
    /// Gives the values their type back. `K` must be the kind that they were made as.
    pub(crate) fn into_kind<K: Kind>(self) -> PerRow<K> {
        debug_assert_eq!(self.name, K::NAME);
        PerRow { values: self, kind: PhantomData }
    }

    /// Checks that the values fit the rows of the matrix `logits`, and are on its device.
    pub(crate) fn check(&self, logits: &Tensor) -> Result<(), Error> {
        let count = self.on_host.len();
        let rows = logits.dim(0)?;
        if count != 1 && count != rows {
            let expected = format!("[1] or [{rows}], to fit the logits");
            return Err(Error::shape(self.name, &[count], expected));
        }
        check_device(self.name, &self.on_device, logits)
    }

    /// Returns the value of one row of the logits that the values were [checked](Self::check) against.
    pub(crate) fn of_row(&self, row: usize) -> f32 {
        if let [only] = *self.on_host { only } else { self.on_host[row] }
    }
}
