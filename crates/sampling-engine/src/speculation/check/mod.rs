//! The verification of one sequence's draft.
//!
//! A [`Check`] goes through the draft a token at a time, and commits each token to the sequence exactly as plain
//! decoding would. It does no drawing of its own. The sampler runs *rounds*: in each, every check that is not done
//! gives its tasks, and then takes their results and goes as far as they allow.
//!
//! A *position* here is an index into the draft. The position after the last drafted token is for the model's own
//! token. A round can answer for later positions too, because their masks follow from the drafted tokens before them.
//! Those answers are kept until the check reaches them.
//!
//! [`validate`] refuses a draft that cannot be verified, [`asking`] makes a round's tasks, and [`judging`] applies the
//! rule of acceptance to their results. A draft for [`block`] verification is judged apart from the rounds.

mod asking;
mod block;
mod judging;
mod validate;

use sampling_ops::backend::Drawn;

use super::{Acceptance, Draft, Verdict};
use crate::batch::Entry;
use crate::sequence::{Checkpoint, Draws, Outlook};
use crate::{Logprobs, RowEdits, RowError, Sequence};
pub(crate) use validate::check_draft;

/// The state of one sequence's verification.
pub(crate) struct Check<'a> {
    /// The sequence, which has each token of `verdict` committed.
    pub(crate) sequence: &'a mut Sequence,
    draft: &'a Draft,
    /// The batch's place for the row that predicts the first drafted token. It means nothing for a prompt chunk.
    first_place: usize,
    /// The batch's place for the unconditional row of the first drafted token, if the sequence has guidance.
    unconditional_place: Option<usize>,
    /// Whether the draft is judged as a whole, after the rounds. Such a check counts as done during the rounds.
    is_block: bool,
    edits: OwnEdits<'a>,
    /// The sampler's vocabulary size.
    vocab_size: usize,
    /// Where the sequence stood before the check. It goes back there if the check fails.
    start: Checkpoint,
    /// The result so far. Its count of accepted tokens is also the current position.
    verdict: Verdict,
    /// The error that fails the whole check, if there has been one.
    error: Option<RowError>,
    state: CheckState,
    /// The masks and effects of each position of the coming round, from the current position on. It is empty unless
    /// the check has [looked ahead](Self::look_ahead).
    outlooks: Vec<Outlook<'a>>,
    /// The answers that have come and have not been used yet, for each position.
    answers: Vec<PositionAnswers>,
}

/// Which of a call's edits apply at each of a sequence's positions.
#[derive(Clone, Copy)]
pub(crate) struct OwnEdits<'a> {
    /// All of the call's edits. It is empty if the call has none.
    pub(crate) all: &'a [RowEdits<'a>],
    /// The index of the edits for the sequence's first position.
    pub(crate) first: usize,
    /// Whether each position has edits of its own. If not, those at `first` hold at every position.
    pub(crate) are_per_position: bool,
}

impl<'a> OwnEdits<'a> {
    /// The index among the call's edits of those for a position.
    pub(crate) fn index(self, position: usize) -> usize {
        if self.are_per_position { self.first + position } else { self.first }
    }

    fn at(self, position: usize) -> RowEdits<'a> {
        self.all.get(self.index(position)).copied().unwrap_or_default()
    }
}

/// What one round gives one check.
pub(crate) struct RoundResults {
    /// The scored prompt tokens, each paired with its position in the prompt. Only the first round has any.
    pub(crate) prompt_logprobs: Vec<(usize, Logprobs)>,
    /// A result for each of the check's [tasks](Check::tasks).
    pub(crate) draws: Draws,
}

/// What a check does at its current position.
enum CheckState {
    /// The next drafted token is judged by the draft's rule.
    Open,
    /// The relaxed rule has accepted a token of rank 2, which stands only if the tokens after it have rank 1.
    Probation {
        /// How many more drafted tokens must have rank 1.
        left: usize,
        /// How many tokens had been accepted before the token of rank 2.
        accepted: usize,
        /// Where the sequence stood before the token of rank 2.
        before: Checkpoint,
    },
    /// The next token is the model's own, and is the last.
    Closing,
    /// The check needs no more rounds.
    Done,
}

/// What a position's row can be asked for.
#[derive(Clone, Copy, PartialEq)]
enum Ask {
    /// The row gives the model's token. Under `Match` and `Rejection`, the drafted token is accepted if it is that one.
    Draw,
    /// The row gives the drafted token's standing in the model's distribution.
    Weigh,
}

/// The unused answer to each [`Ask`] at one position.
#[derive(Clone, Default)]
struct PositionAnswers {
    drawn: Option<Result<Drawn, RowError>>,
    weighed: Option<Result<Drawn, RowError>>,
}

impl PositionAnswers {
    fn slot(&mut self, ask: Ask) -> &mut Option<Result<Drawn, RowError>> {
        match ask {
            Ask::Draw => &mut self.drawn,
            Ask::Weigh => &mut self.weighed,
        }
    }
}

impl<'a> Check<'a> {
    /// Starts to verify `draft`, which was pushed with `sequence` as the batch's `entry`.
    pub(crate) fn new(
        sequence: &'a mut Sequence,
        draft: &'a Draft,
        entry: &Entry,
        edits: OwnEdits<'a>,
        vocab_size: usize,
    ) -> Self {
        let error =
            check_draft(draft, sequence, entry.draft_len).map_err(RowError::InvalidDraft).err();
        // A prompt chunk that stops short of the sequence's end draws nothing.
        let draws = entry.draws_from.is_some();
        let is_block = draws && draft.acceptance == Acceptance::Block;
        let needs_rounds = draws && !is_block && error.is_none();
        let mut check = Self {
            state: if needs_rounds { CheckState::Open } else { CheckState::Done },
            start: sequence.checkpoint(),
            first_place: entry.draws_from.unwrap_or(0),
            unconditional_place: entry.unconditional_from,
            is_block,
            verdict: Verdict::default(),
            outlooks: Vec::new(),
            answers: vec![PositionAnswers::default(); entry.draft_len + 1],
            sequence,
            draft,
            edits,
            vocab_size,
            error,
        };
        // There are no answers yet, but this fails the check if the draft's first distribution has the wrong shape.
        check.advance();
        check
    }

    /// Whether the check needs no more rounds.
    pub(crate) fn is_done(&self) -> bool {
        matches!(self.state, CheckState::Done)
    }

    /// The number of the check's positions, which is one more than the drafted tokens that its batch has.
    pub(crate) fn positions(&self) -> usize {
        self.answers.len()
    }

    /// Whether the check's rule needs only one draw at each position, all of which one round can make.
    pub(crate) fn takes_one_round(&self) -> bool {
        matches!(
            self.draft.acceptance,
            Acceptance::Match | Acceptance::Rejection | Acceptance::Never
        )
    }

    /// The error that the check has failed with, if it has.
    pub(crate) fn error(&self) -> Option<&RowError> {
        self.error.as_ref()
    }

    /// The tokens that the check has committed so far, or the error that it has failed with.
    pub(crate) fn tokens(&self) -> Result<Vec<u32>, RowError> {
        match &self.error {
            Some(error) => Err(error.clone()),
            None => Ok(self.verdict.samples.iter().map(|sample| sample.token).collect()),
        }
    }

    /// Gives the check's result. If the check has failed, or the whole call has, the sequence goes back to where it
    /// started.
    pub(crate) fn finish(self, has_call_failed: bool) -> Result<Verdict, RowError> {
        if has_call_failed || self.error.is_some() {
            self.sequence.return_to(self.start);
        }
        match self.error {
            Some(error) => Err(error),
            None => Ok(self.verdict),
        }
    }

    /// Fails the whole check, so that [`finish`](Self::finish) takes back every token that it has committed.
    pub(crate) fn abandon(&mut self, error: RowError) {
        self.error = Some(error);
        self.state = CheckState::Done;
    }

    /// The drafted token at a position, if there is one and it is in the vocabulary.
    fn drafted(&self, position: usize) -> Option<u32> {
        self.draft.tokens.get(position).copied().filter(|&token| (token as usize) < self.vocab_size)
    }

    /// The drafted token that is to be judged next. `None` if the next token must be the model's own.
    fn proposal(&self) -> Option<u32> {
        if matches!(self.state, CheckState::Closing) {
            return None;
        }
        self.drafted(self.verdict.accepted)
    }
}
