//! How often each token occurs in a window over the latest tokens of a history.
//!
//! The counts are built once from the whole window. After that, each new token changes only a few entries: those of
//! the token that enters the window, the token that leaves it, and the token that leaves its newer half.

use sampling_ops::backend::TokenCount;
use sampling_params::plan::Plan;

use crate::history::History;

/// Which of a history's latest tokens are counted, and how.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    /// The most tokens that the window holds.
    length: usize,
    /// The length of the window's newer half, which `penalty_slope` treats separately. It is 0 without a slope.
    recent_length: usize,
    /// Whether the frequency and presence penalties count tokens of the prompt.
    counts_prompt: bool,
    /// An id at or past this size takes up a place in the window, but is not counted.
    vocab_size: usize,
}

/// One token of the vocabulary at one position of a history.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Occurrence {
    id: u32,
    /// Whether the frequency and presence penalties count this occurrence.
    is_counted: bool,
}

impl Window {
    /// Returns the window of the plan's repetition, frequency and presence penalties, or `None` if it has none.
    pub(crate) fn of_penalties(plan: &Plan) -> Option<Self> {
        let penalties = plan.penalties()?;
        let has_slope = penalties.only_recent.is_some();
        Some(Self {
            length: penalties.window,
            recent_length: if has_slope { penalties.window / 2 } else { 0 },
            counts_prompt: penalties.counts_prompt,
            vocab_size: plan.vocab_size,
        })
    }

    pub(crate) fn has_newer_half(self) -> bool {
        self.recent_length > 0
    }

    /// Returns a window that holds the whole history, however long that grows.
    pub(crate) fn whole(vocab_size: usize) -> Self {
        Self { length: usize::MAX, recent_length: 0, counts_prompt: true, vocab_size }
    }

    /// Returns the occurrence at `position` of `history`, or `None` if the id there is past the vocabulary.
    fn occurrence(self, history: &History, position: usize) -> Option<Occurrence> {
        let id = history.at(position);
        if id as usize >= self.vocab_size {
            return None;
        }
        let is_counted = position >= history.prompt.len() || self.counts_prompt;
        Some(Occurrence { id, is_counted })
    }

    /// Returns the occurrence that the last token of `history` has pushed out of the window, if there is one.
    #[inline]
    fn expired(self, history: &History) -> Option<Occurrence> {
        let position = (history.len() - 1).checked_sub(self.length)?;
        self.occurrence(history, position)
    }
}

/// The counts of a [`Window`], with one entry for each distinct token, by ascending id.
///
/// The methods take the window as an `Option`. With `None` they do nothing, and the counts stay empty.
#[derive(Clone, Debug, Default)]
pub(crate) struct WindowCounts(Vec<TokenCount>);

impl WindowCounts {
    /// Counts the tokens of `history` that are in `window`.
    pub(crate) fn of(window: Option<Window>, history: &History) -> Self {
        let Some(window) = window else {
            return Self::default();
        };
        let start = history.len().saturating_sub(window.length);
        let mut occurrences: Vec<Occurrence> = (start..history.len())
            .filter_map(|position| window.occurrence(history, position))
            .collect();
        occurrences.sort_unstable();

        let count_run = |run: &[Occurrence]| TokenCount {
            id: run[0].id,
            seen: run.len() as u32,
            counted: run.iter().filter(|occurrence| occurrence.is_counted).count() as u32,
            recent: 0,
        };
        let mut counts = Self(occurrences.chunk_by(|a, b| a.id == b.id).map(count_run).collect());

        let recent_start = history.len().saturating_sub(window.recent_length);
        for position in recent_start..history.len() {
            counts.add_recent(history.at(position), 1);
        }
        counts
    }

    pub(crate) fn as_slice(&self) -> &[TokenCount] {
        &self.0
    }

    /// Counts the token that has just been added to `history`, and forgets the one that has left the window.
    #[inline]
    pub(crate) fn slide(&mut self, window: Option<Window>, history: &History) {
        let Some(window) = window else { return };
        if let Some(newest) = window.occurrence(history, history.len() - 1) {
            self.add(newest);
        }
        self.slide_recent(window, history, 1);
        if let Some(expired) = window.expired(history) {
            self.remove(expired);
        }
    }

    /// Undoes [`Self::slide`]. Call it before the last token is taken off `history`.
    pub(crate) fn slide_back(&mut self, window: Option<Window>, history: &History) {
        let Some(window) = window else { return };
        if let Some(expired) = window.expired(history) {
            self.add(expired);
        }
        self.slide_recent(window, history, -1);
        if let Some(newest) = window.occurrence(history, history.len() - 1) {
            self.remove(newest);
        }
    }

    /// Moves the window's newer half onto the last token of `history` if `direction` is 1, and back off it if
    /// `direction` is −1. Callers add an entry before this and remove one after it, so that both ends have an entry.
    #[inline]
    fn slide_recent(&mut self, window: Window, history: &History, direction: i32) {
        if window.recent_length == 0 {
            return;
        }
        let newest = history.len() - 1;
        self.add_recent(history.at(newest), direction);
        if let Some(aged) = newest.checked_sub(window.recent_length) {
            self.add_recent(history.at(aged), -direction);
        }
    }

    /// Changes a token's count in the window's newer half. An id past the vocabulary has no entry, and is ignored.
    fn add_recent(&mut self, id: u32, change: i32) {
        if let Ok(index) = self.find(id) {
            let count = &mut self.0[index];
            count.recent = count.recent.wrapping_add_signed(change);
        }
    }

    /// Returns the index of a token's entry or, as the error, the index at which that entry would go.
    fn find(&self, id: u32) -> Result<usize, usize> {
        self.0.binary_search_by_key(&id, |count| count.id)
    }

    fn add(&mut self, Occurrence { id, is_counted }: Occurrence) {
        let index = match self.find(id) {
            Ok(index) => index,
            Err(index) => {
                self.0.insert(index, TokenCount { id, seen: 0, counted: 0, recent: 0 });
                index
            }
        };
        let count = &mut self.0[index];
        count.seen += 1;
        count.counted += u32::from(is_counted);
    }

    fn remove(&mut self, Occurrence { id, is_counted }: Occurrence) {
        let Ok(index) = self.find(id) else {
            unreachable!("a token leaves the window only after it has entered");
        };
        let count = &mut self.0[index];
        count.seen -= 1;
        count.counted -= u32::from(is_counted);
        if count.seen == 0 {
            self.0.remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use sampling_params::SamplingParams;

    use super::*;

    #[test]
    fn a_long_history_needs_one_entry_for_each_distinct_token() {
        let params = SamplingParams::builder().presence_penalty(1.0).build().unwrap();
        let window = Window::of_penalties(&Plan::compile(&params, 10).unwrap());
        let mut history = History::new(&[7, 2, 99].repeat(10_000));
        let mut counts = WindowCounts::of(window, &history);
        for token in [7, 2, 99].repeat(30_000) {
            history.output.push(token);
            counts.slide(window, &history);
        }
        assert_eq!(
            counts.as_slice(),
            [2, 7].map(|id| TokenCount { id, seen: 40_000, counted: 30_000, recent: 0 })
        );
    }
}
