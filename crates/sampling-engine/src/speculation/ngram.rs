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
    shortest: usize,
    longest: usize,
}

impl NgramDrafter {
    /// It looks for the longest ending with from `prompt_lookup_min` to `prompt_lookup_max` tokens. By default both are 5.
    ///
    /// # Errors
    ///
    /// The first is 0, or above the second.
    pub fn new(prompt_lookup_min: usize, prompt_lookup_max: usize) -> Result<Self, ParamsError> {
        let (shortest, longest) = (prompt_lookup_min, prompt_lookup_max);
        check_positive_count("prompt_lookup_min", shortest)?;
        require!(
            shortest <= longest,
            "prompt_lookup_max",
            longest,
            "at least prompt_lookup_min, {shortest}"
        );
        Ok(Self { shortest, longest })
    }

    /// At most `tokens` tokens, and none if that ending is new.
    pub fn draft(&self, sequence: &Sequence, tokens: usize) -> Draft {
        let (history, end) = (sequence.history(), sequence.position());
        let mut best = (self.shortest - 1, end);
        for next in (1..end).rev() {
            let length = (1..=self.longest.min(next))
                .take_while(|back| history.at(next - back) == history.at(end - back))
                .count();
            best = if length > best.0 { (length, next) } else { best };
            if length == self.longest {
                break;
            }
        }
        Draft::new((best.1..end).take(tokens).map(|position| history.at(position)))
    }
}

impl Default for NgramDrafter {
    fn default() -> Self {
        Self { shortest: 5, longest: 5 }
    }
}
