//! A list for what a sequence remembers of each token, which is cheap to clone however long it is.

use std::sync::Arc;

const CHUNK: usize = 64;

/// Clones share all but the last few items.
#[derive(Clone, Debug)]
pub(crate) struct Chunked<T> {
    full: Vec<Arc<[T]>>,
    /// Empty only if the whole list is.
    tail: Vec<T>,
}

impl<T> Default for Chunked<T> {
    fn default() -> Self {
        Self { full: Vec::new(), tail: Vec::new() }
    }
}

impl<T: Clone> Chunked<T> {
    pub(crate) fn len(&self) -> usize {
        self.full.len() * CHUNK + self.tail.len()
    }

    #[inline]
    pub(crate) fn push(&mut self, item: T) {
        if self.tail.len() == CHUNK {
            self.full.push(self.tail.drain(..).collect());
        }
        self.tail.push(item);
    }

    pub(crate) fn truncate(&mut self, length: usize) {
        let kept = length.saturating_sub(1) / CHUNK;
        if let Some(last) = self.full.get(kept) {
            last[..].clone_into(&mut self.tail);
            self.full.truncate(kept);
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

    /// `index` is inside the list.
    pub(crate) fn at(&self, index: usize) -> &T {
        &self.full.get(index / CHUNK).map_or(&self.tail[..], |chunk| chunk)[index % CHUNK]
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
        (0..200).for_each(|item| whole.push(item));
        for length in [0, 1, 63, 64, 65, 128, 199, 200, 300] {
            let (mut part, kept) = (whole.clone(), length.min(200));
            part.truncate(length);
            assert_eq!(part.last().copied(), kept.checked_sub(1));
            (0..70).for_each(|_| part.push(7));
            assert!(part.iter().copied().eq((0..kept).chain([7; 70])), "{length}");
        }
        assert!(whole.iter().copied().eq(0..200));
    }
}
