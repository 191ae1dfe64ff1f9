//! A list that is cheap to clone even when it is long. A sequence keeps its record of each token
//! in one, because a beam search clones sequences often.

use std::sync::Arc;

/// The number of items in a full chunk.
const CHUNK: usize = 64;

/// A list stored as full chunks, which never change and which clones share, and then a short tail.
/// A clone copies the tail and one pointer for each chunk.
#[derive(Clone, Debug)]
pub(crate) struct Chunked<T> {
    /// The items before the tail, in chunks of exactly [`CHUNK`].
    full: Vec<Arc<[T]>>,
    /// The last items, at most [`CHUNK`] of them. The tail is empty only if the whole list is, so
    /// the last item is never shared and can be changed in place.
    tail: Vec<T>,
}

impl<T> Chunked<T> {
    pub(crate) const fn new() -> Self {
        Self { full: Vec::new(), tail: Vec::new() }
    }
}

impl<T> Default for Chunked<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Clone> Chunked<T> {
    pub(crate) fn len(&self) -> usize {
        self.full.len() * CHUNK + self.tail.len()
    }

    #[inline]
    pub(crate) fn push(&mut self, item: T) {
        if self.tail.len() == CHUNK {
            self.close_tail();
        }
        self.tail.push(item);
    }

    /// Makes the full tail a chunk, and leaves the tail empty for the item that is being pushed.
    #[cold]
    fn close_tail(&mut self) {
        self.full.push(self.tail.drain(..).collect());
    }

    /// Keeps the first `length` items. A list that is already no longer than that is unchanged.
    pub(crate) fn truncate(&mut self, length: usize) {
        // If the new last item is in a full chunk, a copy of that chunk becomes the tail.
        let last_chunk = length.saturating_sub(1) / CHUNK;
        if let Some(chunk) = self.full.get(last_chunk) {
            chunk[..].clone_into(&mut self.tail);
            self.full.truncate(last_chunk);
        }
        self.tail.truncate(length - self.full.len() * CHUNK);
    }

    #[inline]
    pub(crate) fn last(&self) -> Option<&T> {
        self.tail.last()
    }

    pub(crate) fn last_mut(&mut self) -> Option<&mut T> {
        self.tail.last_mut()
    }

    /// Returns the item at `index`, which must be less than the length. A larger index either
    /// panics or returns a wrong item.
    pub(crate) fn at(&self, index: usize) -> &T {
        let chunk: &[T] = match self.full.get(index / CHUNK) {
            Some(chunk) => chunk,
            None => &self.tail,
        };
        &chunk[index % CHUNK]
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = &T> + ExactSizeIterator {
        (0..self.len()).map(|index| self.at(index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_a_list_whose_clones_go_their_own_ways() {
        let mut whole = Chunked::default();
        for item in 0..200 {
            whole.push(item);
        }
        for length in [0, 1, 63, 64, 65, 128, 199, 200, 300] {
            let mut part = whole.clone();
            let kept = length.min(200);
            part.truncate(length);
            assert_eq!(part.last().copied(), kept.checked_sub(1));
            for _ in 0..70 {
                part.push(7);
            }
            assert!(part.iter().copied().eq((0..kept).chain([7; 70])), "{length}");
        }
        assert!(whole.iter().copied().eq(0..200));
    }
}
