//! The caller's own rules for ending a sequence, which judge its output as a whole.

use crate::{FinishReason, Sequence};

/// A rule of your own for ending a sequence. Give it to [`Sequence::add_stopper`].
///
/// A stopper is also asked about tokens that are never committed, and it is not told of a rollback,
/// so it should judge by its argument alone. A panic in a stopper fails its sequence's row.
///
/// ```
/// # use sampling_engine::{FinishReason, Progress, Sampler, SamplingParams, Stopper};
/// struct Stutter;
///
/// impl Stopper for Stutter {
///     fn check(&self, progress: &Progress<'_>) -> Option<FinishReason> {
///         let is_third = progress.sequence().output().ends_with(&[progress.token(); 2]);
///         if is_third { Some(FinishReason::Custom("stutter".into())) } else { None }
///     }
/// }
///
/// let mut sequence = Sampler::new(4).sequence(&SamplingParams::default(), &[1])?;
/// sequence.add_stopper(Stutter);
/// for token in [3, 3, 3] {
///     sequence.push(token)?;
/// }
/// assert!(sequence.finish_reason().is_some());
/// # Ok::<(), sampling_engine::candle_core::Error>(())
/// ```
pub trait Stopper: Send + Sync {
    /// Returns the reason why the sequence ends with the new token, or `None` if it goes on.
    fn check(&self, progress: &Progress<'_>) -> Option<FinishReason>;

    /// Whether `check` calls [`Progress::probabilities`]. The default is true. Returning false saves
    /// a pass over the row of logits at each step.
    fn reads_probabilities(&self) -> bool {
        true
    }
}

/// A sequence, and the token that it is about to get.
#[derive(Debug)]
pub struct Progress<'a> {
    pub(crate) sequence: &'a Sequence,
    pub(crate) token: u32,
    /// The probability of `token`, as [`Self::probabilities`] describes it.
    pub(crate) probability: Option<f32>,
}

impl Progress<'_> {
    /// Returns the sequence, without the new token.
    pub fn sequence(&self) -> &Sequence {
        self.sequence
    }

    /// Returns the new token.
    pub fn token(&self) -> u32 {
        self.token
    }

    /// Iterates over the probabilities of the new token and of each earlier output token, newest
    /// first.
    ///
    /// A probability is taken after the masks, penalties and temperature, with no truncation. It is
    /// `None` for a token that was pushed, chosen by a beam search, or drawn while nothing read
    /// probabilities.
    pub fn probabilities(&self) -> impl Iterator<Item = Option<f32>> {
        std::iter::once(self.probability).chain(self.sequence.probabilities().rev())
    }
}
