//! Drafting with no model, by copying from the history.

use sampling_params::range::check_positive_count;
use sampling_params::require;

use super::Draft;
use crate::{ParamsError, Sequence};

/// Drafts what followed the last time that the sequence ended as it does now. This pays when the output repeats
/// the prompt, as in editing a text.
///
/// ```
/// # use sampling_engine::speculation::NgramDrafter;
/// # use sampling_engine::{Sampler, SamplingParams};
/// let sequence = Sampler::new(9).sequence(&SamplingParams::default(), &[1, 2, 3, 4, 5, 1, 2])?;
/// assert_eq!(NgramDrafter::new(2, 4)?.draft(&sequence, 2).tokens(), [3, 4]);
/// # Ok::<(), sampling_engine::ParamsError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NgramDrafter {
    /// The fewest tokens of the sequence's ending that must match. It is at least 1.
    shortest: usize,
    /// The most tokens of the sequence's ending that are compared.
    longest: usize,
}

impl NgramDrafter {
    /// Makes a drafter that looks for an earlier copy of the sequence's last `prompt_lookup_min` to
    /// `prompt_lookup_max` tokens, and prefers the longest. [`NgramDrafter::default`] has 5 for both.
    ///
    /// # Errors
    ///
    /// `prompt_lookup_min` is 0, or is above `prompt_lookup_max`.
    pub fn new(prompt_lookup_min: usize, prompt_lookup_max: usize) -> Result<Self, ParamsError> {
        let shortest = prompt_lookup_min;
        let longest = prompt_lookup_max;
        check_positive_count("prompt_lookup_min", shortest)?;
        require!(
            shortest <= longest,
            "prompt_lookup_max",
            longest,
            "at least prompt_lookup_min, {shortest}"
        );
        Ok(Self { shortest, longest })
    }

    /// Drafts at most `tokens` tokens: those that followed the longest earlier copy of the sequence's ending, or the
    /// latest of equally long copies. The draft is empty if the ending has not occurred before.
    pub fn draft(&self, sequence: &Sequence, tokens: usize) -> Draft {
        let history = sequence.history();
        let end = sequence.position();
        let mut best_length = self.shortest - 1;
        // The draft is copied from this position on, so it is empty until a match is found.
        let mut copy_from = end;
        for next in (1..end).rev() {
            // The match is the run of tokens before `next` that equal those before the end.
            let length = (1..=self.longest.min(next))
                .take_while(|back| history.at(next - back) == history.at(end - back))
                .count();
            if length > best_length {
                best_length = length;
                copy_from = next;
            }
            if length == self.longest {
                break;
            }
        }
        Draft::new((copy_from..end).take(tokens).map(|position| history.at(position)))
    }
}

impl Default for NgramDrafter {
    fn default() -> Self {
        Self { shortest: 5, longest: 5 }
    }
}
