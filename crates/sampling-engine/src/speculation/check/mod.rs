//! One sequence's way through its draft.
//!
//! It goes a token at a time, exactly as plain decoding would. A round of draws may answer for later
//! positions too, as their masks follow from the drafted tokens before them; those answers wait their turn.

mod block;

use sampling_ops::backend::{Drawn, Standing};
use sampling_params::{refuse, require};

use super::{Acceptance, Draft, Relaxed, Verdict};
use crate::batch::{Entry, Layout};
use crate::rules::needs::Need;
use crate::sequence::{CallInputs, Checkpoint, Draws, Moment, Outlook, Pick, Task};
use crate::{Logprobs, ParamsError, RowEdits, RowError, Sequence};

/// The widest row of a draft's probabilities, with its padding.
const MOST_COLUMNS: usize = 2 * sampling_params::range::MAX_VOCAB_SIZE;

pub(crate) struct Check<'a> {
    pub(crate) sequence: &'a mut Sequence,
    draft: &'a Draft,
    /// The batch's place for the row that predicts the first drafted token.
    first_place: usize,
    /// The same for the row after the negative prompt.
    unconditional_place: Option<usize>,
    /// Whether it is judged as a whole, apart from the rounds.
    is_block: bool,
    edits: OwnEdits<'a>,
    /// The sampler's.
    vocab_size: usize,
    start: Checkpoint,
    verdict: Verdict,
    error: Option<RowError>,
    state: State,
    /// For the coming round, from the current position on.
    outlooks: Vec<Outlook<'a>>,
    /// For each position, the answer to each [`Ask`] that has been made and not yet used.
    answers: Vec<[Option<Result<Drawn, RowError>>; 2]>,
}

/// Which of a call's edits are for a sequence's positions.
#[derive(Clone, Copy)]
pub(crate) struct OwnEdits<'a> {
    pub(crate) all: &'a [RowEdits<'a>],
    pub(crate) first: usize,
    /// 0 if one holds at every position.
    pub(crate) step: usize,
}

impl OwnEdits<'_> {
    fn index(self, at: usize) -> usize {
        self.first + self.step * at
    }
}

/// The results of a round, for one sequence.
pub(crate) struct Round {
    pub(crate) prompt_logprobs: Vec<(usize, Logprobs)>,
    pub(crate) draws: Draws,
}

enum State {
    /// The next drafted token is judged by the rule.
    Open,
    /// A token of rank 2 stands only if `left` more have rank 1.
    Probation {
        left: usize,
        accepted: usize,
        before: Checkpoint,
    },
    /// The next token is the model's own, and the last.
    Closing,
    Done,
}

/// What a position's row can be asked for.
#[derive(Clone, Copy, PartialEq)]
enum Ask {
    /// The model's token. Under the exact rules, the drafted one is accepted if it is that one.
    Draw,
    /// The drafted token's standing.
    Weigh,
}

impl<'a> Check<'a> {
    pub(crate) fn new(
        sequence: &'a mut Sequence,
        draft: &'a Draft,
        entry: &Entry,
        edits: OwnEdits<'a>,
        vocab_size: usize,
    ) -> Self {
        let error = check_lengths(draft, entry.draft_len)
            .and(check_needs(draft, sequence))
            .map_err(RowError::InvalidDraft)
            .err();
        let is_block = draft.acceptance == Acceptance::Block && entry.draws_from.is_some();
        let mut check = Self {
            state: if entry.draws_from.is_some() && error.is_none() && !is_block {
                State::Open
            } else {
                State::Done
            },
            start: sequence.checkpoint(),
            first_place: entry.draws_from.unwrap_or(0),
            unconditional_place: entry.unconditional_from,
            is_block,
            verdict: Verdict::default(),
            outlooks: Vec::new(),
            answers: vec![[None, None]; entry.draft_len + 1],
            sequence,
            draft,
            edits,
            vocab_size,
            error,
        };
        check.advance();
        check
    }

    pub(crate) fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// Its new tokens so far.
    pub(crate) fn tokens(&self) -> Result<Vec<u32>, RowError> {
        self.error
            .clone()
            .map_or(Ok(self.verdict.samples.iter().map(|sample| sample.token).collect()), Err)
    }

    /// If the check has failed, or the whole call has, the sequence goes back to where it started.
    pub(crate) fn finish(self, has_call_failed: bool) -> Result<Verdict, RowError> {
        if has_call_failed || self.error.is_some() {
            self.sequence.return_to(self.start);
        }
        self.error.map_or(Ok(self.verdict), Err)
    }

    pub(crate) fn abandon(&mut self, error: RowError) {
        (self.error, self.state) = (Some(error), State::Done);
    }

    /// Runs the sequence through as much of its draft as could be accepted, and back.
    ///
    /// `width` is that of the model's logits, with their padding.
    pub(crate) fn look_ahead(&mut self, width: usize) {
        let could_accept = self.proposal().is_some() && self.draft.acceptance != Acceptance::Never;
        if self.is_done() || !could_accept {
            return;
        }
        let (start, vocab_size) = (self.sequence.checkpoint(), self.vocab_size);
        for at in self.verdict.accepted.. {
            let edits = self.edits.all.get(self.edits.index(at)).copied().unwrap_or_default();
            let Ok(outlook) = Outlook::of(self.sequence, CallInputs { vocab_size, width, edits })
            else {
                break;
            };
            let next = self.drafted(at).filter(|&token| outlook.allows(token));
            self.outlooks.push(outlook);
            if next.is_none_or(|token| self.sequence.push(token).is_err()) {
                break;
            }
        }
        self.sequence.return_to(start);
    }

    /// Its share of the next round.
    pub(crate) fn tasks<'t>(&'t self, layout: &Layout<'_>) -> impl Iterator<Item = Task<'t>> {
        self.asks().map(|(at, _, pick)| self.task(layout, at, pick))
    }

    fn task<'t>(&'t self, layout: &Layout<'_>, at: usize, pick: Pick<'t>) -> Task<'t> {
        Task {
            sequence: self.sequence,
            row: layout.row(self.first_place + at),
            unconditional: self.unconditional_place.map(|place| layout.row(place + at)),
            entry: self.edits.index(at),
            pick,
            moment: self
                .outlooks
                .get(at - self.verdict.accepted)
                .map_or(Moment::Next, Moment::Drafted),
        }
    }

    /// Takes the results of those tasks, and goes as far as they allow.
    pub(crate) fn take(&mut self, round: Result<Round, RowError>) {
        let Ok(round) = round.map_err(|error| self.abandon(error)) else { return };
        self.verdict.prompt_logprobs.extend(round.prompt_logprobs);
        let asks: Vec<(usize, Ask)> = self.asks().map(|(at, ask, _)| (at, ask)).collect();
        for ((at, ask), drawn) in asks.into_iter().zip(round.draws) {
            self.answers[at][ask as usize] = Some(drawn);
        }
        self.outlooks.clear();
        self.advance();
    }

    /// What is needed now, and with outlooks all that may come to be.
    fn asks(&self) -> impl Iterator<Item = (usize, Ask, Pick<'a>)> {
        let (now, ahead) = (self.verdict.accepted, self.outlooks.len());
        let positions = now..now + if self.is_done() { 0 } else { ahead.max(1) };
        let is_wanted = move |&(at, ask): &(usize, Ask)| match ask {
            _ if ahead == 0 => ask == self.need(),
            Ask::Weigh => self.weighs(at),
            Ask::Draw => self.draft.acceptance != Acceptance::All || at + 1 == now + ahead,
        };
        let asks = positions.flat_map(|at| [(at, Ask::Draw), (at, Ask::Weigh)]).filter(is_wanted);
        asks.filter_map(|(at, ask)| Some((at, ask, self.pick(at, ask).ok()?)))
    }

    /// The drafted token at a position, if there is one and it is in the vocabulary.
    fn drafted(&self, at: usize) -> Option<u32> {
        self.draft.tokens.get(at).copied().filter(|&token| (token as usize) < self.vocab_size)
    }

    fn proposal(&self) -> Option<u32> {
        self.drafted(self.verdict.accepted).filter(|_| !matches!(self.state, State::Closing))
    }

    fn weighs(&self, at: usize) -> bool {
        matches!(self.draft.acceptance, Acceptance::Relaxed(_) | Acceptance::All)
            && self.drafted(at).is_some()
    }

    fn need(&self) -> Ask {
        if self.proposal().is_some() && self.weighs(self.verdict.accepted) {
            Ask::Weigh
        } else {
            Ask::Draw
        }
    }

    fn pick(&self, at: usize, ask: Ask) -> Result<Pick<'a>, RowError> {
        Ok(match (ask, self.draft.acceptance, self.draft.tokens.get(at)) {
            (Ask::Weigh, _, Some(&token)) => Pick::Weighed(token),
            (_, Acceptance::Rejection | Acceptance::Block, None) => Pick::Residual,
            (_, Acceptance::Rejection | Acceptance::Block, Some(&token)) => {
                let (row, fewest) =
                    (self.draft.probabilities.as_ref().map(|rows| &rows[at]), self.vocab_size);
                let fits = |dims: &[usize]| matches!(*dims, [columns] if (fewest..=MOST_COLUMNS).contains(&columns));
                if let Some(row) = row.filter(|row| !fits(row.dims())) {
                    let expected = format!("[at least {fewest}, and at most {MOST_COLUMNS}]");
                    return Err(RowError::bad_draft_row(
                        format!("of shape {:?}", row.dims()),
                        expected,
                    ));
                }
                Pick::Rejection(token, row)
            }
            _ => Pick::Draw,
        })
    }

    fn advance(&mut self) {
        while !self.is_done() {
            let (at, ask) = (self.verdict.accepted, self.need());
            match (self.pick(at, ask), self.answers[at][ask as usize].take()) {
                (Err(error), _) | (_, Some(Err(error))) => self.fail(error),
                (_, Some(Ok(drawn))) => self.record(ask, drawn),
                (_, None) => return,
            }
        }
    }

    /// Whether the relaxed rule takes the drafted token. If not, the check closes, here or further back.
    fn admits(&mut self, standing: Option<Standing>, rule: Relaxed) -> bool {
        let (rank, top_p) =
            (standing.map(|it| it.rank.get() as usize), self.sequence.params().filled().top_p);
        let is_in_nucleus = standing.is_some_and(|it| top_p == 1.0 || it.share_before < top_p);
        let drafted_after = self.draft.tokens.len() - self.verdict.accepted - 1;
        match &mut self.state {
            State::Probation { left, .. } if rank == Some(1) => *left -= 1,
            State::Probation { .. } => self.retreat(),
            _ if rank == Some(1) || (is_in_nucleus && rank <= Some(rule.max_candidate_len)) => {}
            _ if rank == Some(2) && drafted_after >= rule.verify_window => {
                let (accepted, before) = (self.verdict.accepted, self.sequence.checkpoint());
                self.state = State::Probation { left: rule.verify_window, accepted, before };
            }
            _ => self.state = State::Closing,
        }
        !matches!(self.state, State::Closing)
    }

    /// Commits an answer for the current position.
    fn record(&mut self, ask: Ask, drawn: Drawn) {
        let is_accepted = match (ask, self.draft.acceptance) {
            (Ask::Weigh, Acceptance::Relaxed(rule)) if !self.admits(drawn.standing, rule) => return,
            (Ask::Weigh, _) => true,
            (_, Acceptance::Match | Acceptance::Rejection) => self.proposal() == Some(drawn.token),
            _ => false,
        };
        let survives = ask == Ask::Draw || drawn.standing.is_some();
        let sample = match survives {
            true => self.sequence.sample_of(drawn),
            false => self.sequence.sample_without_learning(drawn),
        };
        let sample = match sample {
            Ok(sample) => sample,
            Err(RowError::Constraint { .. }) if !survives => return self.state = State::Closing,
            Err(error) => return self.fail(error),
        };
        let goes_on = is_accepted && sample.finish_reason.is_none();
        self.sequence.apply(&sample);
        self.verdict.samples.push(sample);
        self.verdict.accepted += usize::from(is_accepted);
        match self.state {
            State::Probation { left: 1.., .. } if !goes_on => self.retreat(),
            _ if !goes_on => self.state = State::Done,
            State::Probation { left: 0, .. } => self.state = State::Closing,
            _ => {}
        }
    }

    /// The tokens before a failed row stand, as they would in plain decoding. If the fault lasts,
    /// the next step reports it. A faulty draft would never be seen again, so it fails the whole check.
    fn fail(&mut self, error: RowError) {
        if matches!(self.state, State::Probation { left: 1.., accepted, .. } if accepted < self.verdict.accepted)
        {
            return self.retreat();
        }
        if self.verdict.samples.is_empty() || matches!(error, RowError::InvalidDraft(_)) {
            self.error = Some(error);
        }
        self.state = State::Done;
    }

    fn retreat(&mut self) {
        if let State::Probation { accepted, before, .. } =
            std::mem::replace(&mut self.state, State::Closing)
        {
            self.sequence.return_to(before);
            self.verdict.samples.truncate(accepted);
            self.verdict.accepted = accepted;
        }
    }
}

/// Refuses a draft, or its rule of acceptance, if a setting of the sequence has a need that it cannot meet.
fn check_needs(draft: &Draft, sequence: &Sequence) -> Result<(), ParamsError> {
    const RULE: &str = "the draft's acceptance";
    if !draft.tokens.is_empty()
        && let Some(setting) = sequence.setting_with(Need::Rewinds)
    {
        refuse!(
            "the draft's length",
            draft.tokens.len(),
            "0 with {setting}, which can take tokens back"
        );
    }
    if draft.acceptance != Acceptance::Match
        && let Some(setting) = sequence.setting_with(Need::OwnDraw)
    {
        refuse!(RULE, format!("{:?}", draft.acceptance), "Match with {setting}");
    }
    if draft.acceptance == Acceptance::Block
        && let Some(setting) = sequence.setting_with(Need::Coins)
    {
        refuse!(RULE, "Block", "another with {setting}");
    }
    Ok(())
}

fn check_lengths(draft: &Draft, pushed: usize) -> Result<(), ParamsError> {
    let rows = draft.probabilities.as_ref().map_or(pushed, Vec::len);
    for (field, length) in
        [("the draft's length", draft.tokens.len()), ("the draft's number of distributions", rows)]
    {
        require!(length == pushed, field, length, "{pushed}, the length that was pushed");
    }
    Ok(())
}
