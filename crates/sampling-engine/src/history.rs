//! A sequence's tokens.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::Arc;

/// A sequence's tokens: its prompt, and then its output. A *position* counts from the start of the prompt.
#[derive(Clone, Debug)]
pub(crate) struct History {
    /// The prompt never changes, so the clones of a history share it.
    pub(crate) prompt: Arc<[u32]>,
    pub(crate) output: Vec<u32>,
}

impl History {
    pub(crate) fn new(prompt: &[u32]) -> Self {
        Self { prompt: prompt.into(), output: Vec::new() }
    }

    /// Returns the number of tokens in the prompt and the output together.
    pub(crate) fn len(&self) -> usize {
        self.prompt.len() + self.output.len()
    }

    /// Returns the token at `position`, which must be less than the history's length.
    pub(crate) fn at(&self, position: usize) -> u32 {
        match position.checked_sub(self.prompt.len()) {
            Some(offset) => self.output[offset],
            None => self.prompt[position],
        }
    }

    /// Returns the tokens from position `start` on. They are copied only if they span the prompt and the output.
    pub(crate) fn since(&self, start: usize) -> Cow<'_, [u32]> {
        if let Some(offset) = start.checked_sub(self.prompt.len()) {
            Cow::Borrowed(self.output.get(offset..).unwrap_or_default())
        } else if self.output.is_empty() {
            Cow::Borrowed(&self.prompt[start..])
        } else {
            Cow::Owned([&self.prompt[start..], &self.output].concat())
        }
    }

    /// Calls `read` with the last `count` tokens as one slice, or with all of them if there are fewer.
    ///
    /// Tokens that span the prompt and the output are joined in a buffer that the thread keeps, so that a step does not
    /// allocate. `read` must not call this method again, because that buffer may be borrowed.
    pub(crate) fn with_latest<T>(&self, count: usize, read: impl FnOnce(&[u32]) -> T) -> T {
        thread_local!(static JOINED: RefCell<Vec<u32>> = RefCell::default());
        let start = self.len().saturating_sub(count);
        let is_contiguous = start >= self.prompt.len() || self.output.is_empty();
        if is_contiguous {
            return read(&self.since(start));
        }
        JOINED.with_borrow_mut(|joined| {
            self.prompt[start..].clone_into(joined);
            joined.extend_from_slice(&self.output);
            read(joined)
        })
    }

    /// Iterates backwards over the output, and then over the prompt.
    pub(crate) fn newest_first(&self) -> impl Iterator<Item = u32> {
        self.prompt.iter().chain(&self.output).rev().copied()
    }
}
