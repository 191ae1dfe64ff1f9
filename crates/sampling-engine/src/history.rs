//! A sequence's tokens.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::Arc;

/// The prompt, which clones share, and then the output.
#[derive(Clone, Debug)]
pub(crate) struct History {
    pub(crate) prompt: Arc<[u32]>,
    pub(crate) output: Vec<u32>,
}

impl History {
    pub(crate) fn new(prompt: &[u32]) -> Self {
        Self { prompt: prompt.into(), output: Vec::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.prompt.len() + self.output.len()
    }

    pub(crate) fn at(&self, position: usize) -> u32 {
        match position.checked_sub(self.prompt.len()) {
            Some(offset) => self.output[offset],
            None => self.prompt[position],
        }
    }

    /// The tokens from `start` on. They are copied only if they span the prompt and the output.
    pub(crate) fn since(&self, start: usize) -> Cow<'_, [u32]> {
        match start.checked_sub(self.prompt.len()) {
            Some(offset) => Cow::Borrowed(self.output.get(offset..).unwrap_or_default()),
            None if self.output.is_empty() => Cow::Borrowed(&self.prompt[start..]),
            None => Cow::Owned([&self.prompt[start..], &self.output].concat()),
        }
    }

    /// Lends the last `count` tokens, or all if there are fewer, and allocates nothing for that.
    pub(crate) fn with_latest<T>(&self, count: usize, read: impl FnOnce(&[u32]) -> T) -> T {
        thread_local!(static JOINED: RefCell<Vec<u32>> = RefCell::default());
        let start = self.len().saturating_sub(count);
        if start >= self.prompt.len() || self.output.is_empty() {
            return read(&self.since(start));
        }
        JOINED.with_borrow_mut(|joined| {
            self.prompt[start..].clone_into(joined);
            joined.extend_from_slice(&self.output);
            read(joined)
        })
    }

    pub(crate) fn newest_first(&self) -> impl Iterator<Item = u32> {
        self.prompt.iter().chain(&self.output).rev().copied()
    }
}
