//! Holding and calling the caller's own code.

use std::any::Any;
use std::error::Error;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::BoxError;

/// A closure or a trait object of the caller's. Clones share it, and the wrapper has a `Debug`, so
/// a struct that holds one can derive both traits.
pub(crate) struct Callback<F: ?Sized>(pub(crate) Arc<F>);

impl<F: ?Sized> Clone for Callback<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: ?Sized> fmt::Debug for Callback<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a callback")
    }
}

/// Runs the caller's code, and turns a panic or an error into a message, so that a fault in
/// that code does not unwind through the sampler.
pub(crate) fn contained<T>(run: impl FnOnce() -> Result<T, BoxError>) -> Result<T, String> {
    match catch_unwind(AssertUnwindSafe(run)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(message_with_causes(&*error)),
        Err(payload) => Err(format!("it panicked: {}", panic_message(&*payload))),
    }
}

/// Joins the messages of an error and of all its sources.
fn message_with_causes(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    let messages: Vec<String> = chain.map(ToString::to_string).collect();
    messages.join(": ")
}

/// Returns the text that was given to `panic!`, which arrives as either a `String` or a `&str`.
fn panic_message(payload: &(dyn Any + Send)) -> &str {
    if let Some(text) = payload.downcast_ref::<String>() {
        text
    } else if let Some(text) = payload.downcast_ref::<&str>() {
        text
    } else {
        "no message"
    }
}
