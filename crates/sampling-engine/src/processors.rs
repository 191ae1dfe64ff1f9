//! The caller's own closures over the logits.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use candle_core::{DType, Tensor};

use crate::{BoxError, Error, RowError, Sequence};

pub(crate) type RowProcessor =
    dyn Fn(&[u32], &[u32], &mut [f32]) -> Result<(), BoxError> + Send + Sync;
pub(crate) type BatchProcessor =
    dyn Fn(&Tensor, &[&Sequence]) -> candle_core::Result<Tensor> + Send + Sync;

/// Closures, in the order in which they run.
pub(crate) struct Processors<F: ?Sized>(Vec<Arc<F>>);

impl<F: ?Sized> Processors<F> {
    pub(crate) fn new() -> Self {
        Self(Vec::new())
    }

    pub(crate) fn push(&mut self, processor: Arc<F>) {
        self.0.push(processor);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &F> {
        self.0.iter().map(|processor| &**processor)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<F: ?Sized> Clone for Processors<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: ?Sized> fmt::Debug for Processors<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} closure(s)", self.0.len())
    }
}

impl Processors<RowProcessor> {
    pub(crate) fn run(
        &self,
        prompt: &[u32],
        output: &[u32],
        row: &mut [f32],
    ) -> Result<(), RowError> {
        self.0.iter().try_for_each(|processor| {
            // The row is a copy that is dropped on failure, so nothing half-changed is seen again.
            contained(|| processor(prompt, output, row))
                .and_then(|result| result.map_err(|error| with_causes(&*error)))
                .map_err(|message| RowError::Processor { message })
        })
    }
}

/// Runs the caller's code, and turns a panic into a message.
pub(crate) fn contained<T>(run: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(run)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
        format!("it panicked: {}", text.unwrap_or("no message"))
    })
}

pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

impl Processors<BatchProcessor> {
    pub(crate) fn run(&self, logits: Tensor, sequences: &[&Sequence]) -> Result<Tensor, Error> {
        self.0.iter().try_fold(logits, |logits, processor| {
            let processed = processor(&logits, sequences)?;
            if processed.dims() != logits.dims() {
                let expected = format!("{:?}, as it was given", logits.dims());
                return Err(Error::shape("a batch processor's result", processed.dims(), expected));
            }
            Ok(processed.to_dtype(DType::F32)?)
        })
    }
}
