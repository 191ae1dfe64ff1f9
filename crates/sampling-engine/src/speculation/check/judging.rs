//! Applying a draft's rule of acceptance to the answers that the rounds have given.

use sampling_ops::backend::{Drawn, Standing};

use super::{Ask, Check, CheckState};
use crate::RowError;
use crate::speculation::{Acceptance, Relaxed};

impl Check<'_> {
    /// Goes through the draft until the check is done, or needs an answer that it does not have.
    pub(super) fn advance(&mut self) {
        while !self.is_done() {
            let position = self.verdict.accepted;
            let ask = self.current_ask();
            let answer = self.answers[position].slot(ask).take();
            // An ask with no valid pick is never made, so its answer would never come.
            if let Err(error) = self.pick(position, ask) {
                self.fail(error);
                continue;
            }
            match answer {
                Some(Ok(drawn)) => self.use_answer(ask, drawn),
                Some(Err(error)) => self.fail(error),
                None => return,
            }
        }
    }

    /// Judges the answer for the current position, and commits its token unless the rule or a grammar refuses that.
    fn use_answer(&mut self, ask: Ask, drawn: Drawn) {
        if ask == Ask::Weigh
            && let Acceptance::Relaxed(rule) = self.draft.acceptance
            && !self.apply_relaxed_rule(drawn.standing, rule)
        {
            return;
        }
        let is_accepted = match ask {
            Ask::Weigh => true,
            // Under the other rules, a draw is the model's own token even if it equals the drafted one.
            Ask::Draw => {
                matches!(self.draft.acceptance, Acceptance::Match | Acceptance::Rejection)
                    && self.proposal() == Some(drawn.token)
            }
        };

        // `Acceptance::All` also takes a token that the masks or the stages have removed, which has no standing.
        let survives = ask == Ask::Draw || drawn.standing.is_some();
        let sample = if survives {
            self.sequence.sample_of(drawn)
        } else {
            self.sequence.sample_without_learning(drawn)
        };
        let sample = match sample {
            Ok(sample) => sample,
            Err(RowError::Constraint { .. }) if !survives => {
                // A grammar refuses the drafted token, so the model draws its own in that place.
                self.state = CheckState::Closing;
                return;
            }
            Err(error) => return self.fail(error),
        };

        let goes_on = is_accepted && sample.finish_reason.is_none();
        self.sequence.apply(&sample);
        self.verdict.samples.push(sample);
        if is_accepted {
            self.verdict.accepted += 1;
        }
        self.move_past_token(goes_on);
    }

    /// Sets the state after a token has been committed. `goes_on` says whether that token was an accepted one that
    /// left the sequence running.
    fn move_past_token(&mut self, goes_on: bool) {
        if goes_on {
            // A probation that has been passed ends the draft, and the model adds its own token.
            if matches!(self.state, CheckState::Probation { left: 0, .. }) {
                self.state = CheckState::Closing;
            }
        } else if matches!(self.state, CheckState::Probation { left: 1.., .. }) {
            // The sequence has ended before the probation could be passed.
            self.revoke_probation();
        } else {
            self.state = CheckState::Done;
        }
    }

    /// Returns whether the [relaxed rule](Relaxed) takes the drafted token, which has this `standing` unless it has
    /// been removed. If the rule does not, the check closes: at this position, or where its probation began.
    fn apply_relaxed_rule(&mut self, standing: Option<Standing>, rule: Relaxed) -> bool {
        let rank = standing.map(|standing| standing.rank.get() as usize);
        if let CheckState::Probation { left, .. } = &mut self.state {
            if rank == Some(1) {
                *left -= 1;
                return true;
            }
            self.revoke_probation();
            return false;
        }

        let top_p = self.sequence.params().filled().top_p;
        let is_in_nucleus =
            standing.is_some_and(|standing| top_p == 1.0 || standing.share_before < top_p);
        let is_candidate = rank.is_some_and(|rank| rank <= rule.max_candidate_len);
        if rank == Some(1) || (is_in_nucleus && is_candidate) {
            return true;
        }

        let drafted_after = self.draft.tokens.len() - self.verdict.accepted - 1;
        if rank == Some(2) && drafted_after >= rule.verify_window {
            self.state = CheckState::Probation {
                left: rule.verify_window,
                accepted: self.verdict.accepted,
                before: self.sequence.checkpoint(),
            };
            return true;
        }
        self.state = CheckState::Closing;
        false
    }

    /// Deals with a row that has failed at the current position.
    ///
    /// The tokens before that row stand, as they would in plain decoding, and if the fault lasts the next step reports
    /// it. So the check itself fails only if it has no token yet, or if no later step would see the fault: it is the
    /// draft's, or concerns a token that the caller has given.
    pub(super) fn fail(&mut self, error: RowError) {
        if let CheckState::Probation { left: 1.., accepted, .. } = self.state
            && accepted < self.verdict.accepted
        {
            // The row follows a token that is still on probation, so the failure only refuses that token.
            return self.revoke_probation();
        }
        let is_given = self.edits.at(self.verdict.accepted).token.is_some();
        if self.verdict.samples.is_empty() || is_given || matches!(error, RowError::InvalidDraft(_))
        {
            self.error = Some(error);
        }
        self.state = CheckState::Done;
    }

    /// Takes back the token on probation and those after it, so that the model draws its own token in that place.
    fn revoke_probation(&mut self) {
        let state = std::mem::replace(&mut self.state, CheckState::Closing);
        if let CheckState::Probation { accepted, before, .. } = state {
            self.sequence.return_to(before);
            self.verdict.samples.truncate(accepted);
            self.verdict.accepted = accepted;
        }
    }
}
