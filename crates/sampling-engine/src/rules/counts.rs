//! A window's token counts, kept up to date as tokens arrive.

use sampling_ops::backend::TokenCount;
use sampling_params::plan::Plan;

use crate::history::History;

/// The latest tokens of a history.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    length: usize,
    /// With a slope, the length of its newer half.
    recent: usize,
    /// Whether the frequency and presence penalties count tokens of the prompt.
    counts_prompt: bool,
    vocab_size: usize,
}

impl Window {
    pub(crate) fn of_penalties(plan: &Plan) -> Option<Self> {
        let vocab_size = plan.vocab_size;
        plan.penalties().map(|it| Self {
            length: it.window,
            recent: it.only_recent.map_or(0, |_| it.window / 2),
            counts_prompt: it.counts_prompt,
            vocab_size,
        })
    }

    pub(crate) fn whole(vocab_size: usize) -> Self {
        Self { length: usize::MAX, recent: 0, counts_prompt: true, vocab_size }
    }
}

/// One entry for each distinct token, by ascending id; empty if there is no window.
#[derive(Clone, Debug, Default)]
pub(crate) struct WindowCounts(Vec<TokenCount>);

impl WindowCounts {
    pub(crate) fn of(window: Option<Window>, history: &History) -> Self {
        let Some(window) = window else {
            return Self::default();
        };
        let start = history.len().saturating_sub(window.length);
        let mut tokens = Vec::from_iter(
            (start..history.len()).filter_map(|position| occurrence(window, history, position)),
        );
        tokens.sort_unstable();
        let count = |run: &[(u32, bool)]| TokenCount {
            id: run[0].0,
            seen: run.len() as u32,
            counted: run.iter().filter(|&&(_, is_counted)| is_counted).count() as u32,
            recent: 0,
        };
        let mut counts = Self(tokens.chunk_by(|a, b| a.0 == b.0).map(count).collect());
        (history.len().saturating_sub(window.recent)..history.len())
            .for_each(|at| counts.add_recent(history.at(at), 1));
        counts
    }

    pub(crate) fn as_slice(&self) -> &[TokenCount] {
        &self.0
    }

    /// Counts the token that ends `history`, and forgets the one that left the window.
    #[inline]
    pub(crate) fn slide(&mut self, window: Option<Window>, history: &History) {
        let (newest, expired) = window_ends(window, history);
        newest.into_iter().for_each(|token| self.add(token));
        self.slide_recent(window, history, 1);
        expired.into_iter().for_each(|token| self.remove(token));
    }

    /// Undoes [`Self::slide`], before the token is taken off `history`.
    pub(crate) fn slide_back(&mut self, window: Option<Window>, history: &History) {
        let (newest, expired) = window_ends(window, history);
        expired.into_iter().for_each(|token| self.add(token));
        self.slide_recent(window, history, -1);
        newest.into_iter().for_each(|token| self.remove(token));
    }

    /// Moves the newer half one token on, or back.
    #[inline]
    fn slide_recent(&mut self, window: Option<Window>, history: &History, direction: i32) {
        if let Some(Window { recent: recent @ 1.., .. }) = window {
            let newest = history.len() - 1;
            self.add_recent(history.at(newest), direction);
            newest
                .checked_sub(recent)
                .inspect(|&aged| self.add_recent(history.at(aged), -direction));
        }
    }

    fn add_recent(&mut self, id: u32, change: i32) {
        if let Ok(index) = self.find(id) {
            self.0[index].recent = self.0[index].recent.wrapping_add_signed(change);
        }
    }

    fn find(&self, id: u32) -> Result<usize, usize> {
        self.0.binary_search_by_key(&id, |count| count.id)
    }

    fn add(&mut self, (id, is_counted): Occurrence) {
        let index = self.find(id).unwrap_or_else(|index| {
            self.0.insert(index, TokenCount { id, seen: 0, counted: 0, recent: 0 });
            index
        });
        self.0[index].seen += 1;
        self.0[index].counted += u32::from(is_counted);
    }

    fn remove(&mut self, (id, is_counted): Occurrence) {
        let Ok(index) = self.find(id) else {
            unreachable!("a token leaves the window only after it has entered");
        };
        self.0[index].seen -= 1;
        self.0[index].counted -= u32::from(is_counted);
        if self.0[index].seen == 0 {
            self.0.remove(index);
        }
    }
}

/// A token, and whether the frequency and presence penalties count it.
type Occurrence = (u32, bool);

/// `None` for an id past the vocabulary.
fn occurrence(window: Window, history: &History, position: usize) -> Option<Occurrence> {
    let id = history.at(position);
    let is_counted = position >= history.prompt.len() || window.counts_prompt;
    ((id as usize) < window.vocab_size).then_some((id, is_counted))
}

/// The window's last token, and the one before its first.
#[inline]
fn window_ends(
    window: Option<Window>,
    history: &History,
) -> (Option<Occurrence>, Option<Occurrence>) {
    let Some(window) = window else {
        return (None, None);
    };
    let newest = history.len() - 1;
    let expired = newest.checked_sub(window.length);
    (occurrence(window, history, newest), expired.and_then(|at| occurrence(window, history, at)))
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
