//! The tasks that a check asks a round for.

use super::{Ask, Check, RoundResults};
use crate::RowError;
use crate::batch::FittedBatch;
use crate::sequence::{CallInputs, Moment, Outlook, Pick, Task};
use crate::speculation::Acceptance;

impl<'a> Check<'a> {
    /// Works out the masks of every position that the check could reach, so that one round can answer for them all.
    /// To do so it runs the sequence through as much of the draft as the masks allow, and then takes it back.
    ///
    /// `width` is that of the model's logits, with their padding.
    pub(crate) fn look_ahead(&mut self, width: usize) {
        let could_accept = self.proposal().is_some() && self.draft.acceptance != Acceptance::Never;
        if self.is_done() || !could_accept {
            return;
        }
        let start = self.sequence.checkpoint();
        for position in self.verdict.accepted.. {
            let edits = self.edits.at(position);
            let inputs = CallInputs { vocab_size: self.vocab_size, width, edits };
            // An error only ends the look. A later round meets it again if the check gets this far.
            let Ok(outlook) = Outlook::of(self.sequence, inputs) else { break };
            let allowed_token = self.drafted(position).filter(|&token| outlook.allows(token));
            self.outlooks.push(outlook);
            let Some(token) = allowed_token else { break };
            if self.sequence.push(token).is_err() {
                break;
            }
        }
        self.sequence.return_to(start);
    }

    /// The check's tasks for the next round.
    pub(crate) fn tasks<'t>(&'t self, batch: &FittedBatch<'_>) -> impl Iterator<Item = Task<'t>> {
        self.asks().map(|(position, _, pick)| self.task(batch, position, pick))
    }

    /// Takes the results of the check's [`tasks`](Self::tasks), and goes through the draft as far as they allow.
    pub(crate) fn take_results(&mut self, results: Result<RoundResults, RowError>) {
        let results = match results {
            Ok(results) => results,
            Err(error) => return self.abandon(error),
        };
        self.verdict.prompt_logprobs.extend(results.prompt_logprobs);
        // The check has not changed since it gave its tasks, so it lists the same asks in the same order.
        let asks: Vec<(usize, Ask)> =
            self.asks().map(|(position, ask, _)| (position, ask)).collect();
        for ((position, ask), drawn) in asks.into_iter().zip(results.draws) {
            *self.answers[position].slot(ask) = Some(drawn);
        }
        self.outlooks.clear();
        self.advance();
    }

    /// The task that reads the row of a position, which must be the current one or have an outlook.
    pub(super) fn task<'t>(
        &'t self,
        batch: &FittedBatch<'_>,
        position: usize,
        pick: Pick<'t>,
    ) -> Task<'t> {
        let moment = match self.outlooks.get(position - self.verdict.accepted) {
            Some(outlook) => Moment::Drafted(outlook),
            None => Moment::Next,
        };
        Task {
            sequence: self.sequence,
            row: batch.row(self.first_place + position),
            unconditional: self.unconditional_place.map(|place| batch.row(place + position)),
            entry: self.edits.index(position),
            pick,
            moment,
        }
    }

    /// The position, the ask and the pick of each task of the next round.
    ///
    /// An ask that has no valid pick is left out. The check fails on it if it reaches that position.
    fn asks(&self) -> impl Iterator<Item = (usize, Ask, Pick<'a>)> {
        let current = self.verdict.accepted;
        let position_count = if self.is_done() { 0 } else { self.outlooks.len().max(1) };
        let positions = current..current + position_count;
        let possible =
            positions.flat_map(|position| [(position, Ask::Draw), (position, Ask::Weigh)]);
        let wanted = possible.filter(|&(position, ask)| self.wants(position, ask));
        wanted.filter_map(|(position, ask)| Some((position, ask, self.pick(position, ask).ok()?)))
    }

    /// Whether the next round should answer `ask` at a position. Without outlooks the check wants only the answer that
    /// it needs now. With them it wants every answer that it may come to need.
    fn wants(&self, position: usize, ask: Ask) -> bool {
        if self.outlooks.is_empty() {
            return ask == self.current_ask();
        }
        match ask {
            Ask::Weigh => self.weighs(position),
            // A rule that accepts every token needs the model's own token only where the outlooks end.
            Ask::Draw => {
                let is_last = position + 1 == self.verdict.accepted + self.outlooks.len();
                self.draft.acceptance != Acceptance::All || is_last
            }
        }
    }

    /// Whether the draft's rule judges a token at this position by its standing, and not by a draw.
    fn weighs(&self, position: usize) -> bool {
        matches!(self.draft.acceptance, Acceptance::Relaxed(_) | Acceptance::All)
            && self.drafted(position).is_some()
    }

    /// What the check must know about its current position in order to go on.
    pub(super) fn current_ask(&self) -> Ask {
        if self.proposal().is_some() && self.weighs(self.verdict.accepted) {
            Ask::Weigh
        } else {
            Ask::Draw
        }
    }

    /// How the task that answers `ask` at a position comes by its token. It fails if the draft's probabilities for
    /// that position have the wrong shape.
    pub(super) fn pick(&self, position: usize, ask: Ask) -> Result<Pick<'a>, RowError> {
        let drafted = self.draft.tokens.get(position).copied();
        if ask == Ask::Weigh
            && let Some(token) = drafted
        {
            return Ok(Pick::Weighed(token));
        }
        if !matches!(self.draft.acceptance, Acceptance::Rejection | Acceptance::Block) {
            return Ok(Pick::Draw);
        }
        let Some(token) = drafted else { return Ok(Pick::Residual) };
        let probabilities = match &self.draft.rows {
            Some(rows) => Some(rows[position].probabilities(self.vocab_size)?),
            None => None,
        };
        Ok(Pick::Rejection(token, probabilities))
    }
}
