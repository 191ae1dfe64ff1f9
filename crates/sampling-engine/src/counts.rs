//! The penalty window's token counts, kept up to date as tokens arrive.

use sampling_ops::backend::TokenCount;
use sampling_params::plan::Plan;

/// One entry for each distinct token, by ascending id; empty if the plan has no penalties.
#[derive(Clone, Debug, Default)]
pub(crate) struct WindowCounts(Vec<TokenCount>);

impl WindowCounts {
    pub(crate) fn of_prompt(plan: &Plan, prompt: &[u32]) -> Self {
        let Some(penalties) = plan.penalties() else {
            return Self::default();
        };
        let mut window = prompt[prompt.len().saturating_sub(penalties.window)..].to_vec();
        window.retain(|&id| (id as usize) < plan.vocab_size);
        window.sort_unstable();
        let count = |run: &[u32]| TokenCount {
            id: run[0],
            seen: run.len() as u32,
            counted: if penalties.counts_prompt { run.len() as u32 } else { 0 },
        };
        Self(window.chunk_by(u32::eq).map(count).collect())
    }

    pub(crate) fn as_slice(&self) -> &[TokenCount] {
        &self.0
    }

    /// Counts the output token that ends `history`, and forgets the one that left the window.
    pub(crate) fn slide(&mut self, plan: &Plan, history: &[u32], prompt_len: usize) {
        let Some(penalties) = plan.penalties() else {
            return;
        };
        let newest = history.len() - 1;
        if (history[newest] as usize) < plan.vocab_size {
            self.add(history[newest]);
        }
        if let Some(expired) = newest.checked_sub(penalties.window) {
            self.remove(history[expired], penalties.counts_prompt || expired >= prompt_len);
        }
    }

    fn find(&self, id: u32) -> Result<usize, usize> {
        self.0.binary_search_by_key(&id, |count| count.id)
    }

    fn add(&mut self, id: u32) {
        let index = self.find(id).unwrap_or_else(|index| {
            self.0.insert(index, TokenCount { id, seen: 0, counted: 0 });
            index
        });
        self.0[index].seen += 1;
        self.0[index].counted += 1;
    }

    fn remove(&mut self, id: u32, was_counted: bool) {
        // Ids past the vocabulary were never added.
        let Ok(index) = self.find(id) else {
            return;
        };
        self.0[index].seen -= 1;
        self.0[index].counted -= u32::from(was_counted);
        if self.0[index].seen == 0 {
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
        let plan = Plan::compile(&params, 10).unwrap();
        let history: Vec<u32> = [7, 2, 99].repeat(40_000);
        let mut counts = WindowCounts::of_prompt(&plan, &history[..30_000]);
        for length in 30_001..=history.len() {
            counts.slide(&plan, &history[..length], 30_000);
        }
        assert_eq!(
            counts.as_slice(),
            [2, 7].map(|id| TokenCount { id, seen: 40_000, counted: 30_000 })
        );
    }
}
