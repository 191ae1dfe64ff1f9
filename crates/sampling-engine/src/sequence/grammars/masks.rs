//! Making the mask of the next token, from the enforcers and from the verdicts on markup.

use super::asking::{SoFar, Stretch, failed};
use super::{Grammars, may_stop_with};
use crate::reading::{Piece, Point};
use crate::sequence::bitmask::{Allowed, Bitmask};
use crate::sequence::error::RowError;
use crate::sequence::outline::Outline;
use crate::sequence::verdicts::{Judge, Verdict};

impl Grammars {
    /// Has each enforcer that is awake make its next mask, which it keeps.
    pub(in crate::sequence) fn prepare_masks(&self, so_far: SoFar<'_>) -> Result<(), RowError> {
        self.work_left(so_far)?;
        let mut of_answer = self.of_answer.as_ref();
        let mut answer_start = Point::default();
        if let Some(outline) = so_far.outline {
            let reading = outline.reading();
            if reading.is_thinking() {
                return Ok(());
            }
            if let Some(((tool, start), enforcer)) =
                reading.arguments().zip(self.of_arguments.as_ref())
            {
                so_far.mask(enforcer, Stretch::Arguments(tool, start))?;
            }
            of_answer = of_answer.filter(|_| reading.takes_answer(&outline.layout));
            answer_start = reading.answer_start();
        }
        for enforcer in of_answer.into_iter().chain(&self.attached) {
            so_far.mask(enforcer, Stretch::Answer(answer_start))?;
        }
        Ok(())
    }

    /// The tokens that may come next. `None` allows all.
    #[inline(never)]
    pub(in crate::sequence) fn mask(&self, so_far: SoFar<'_>) -> Result<Option<Bitmask>, RowError> {
        let work_left = self.work_left(so_far)?;
        let mut allowed = Allowed::all(so_far.request.plan.vocab_size);
        let Some(outline) = so_far.outline else {
            for enforcer in self.of_answer.iter().chain(&self.attached) {
                allowed.narrow_to(so_far.mask(enforcer, Stretch::Answer(Point::default()))?);
            }
            return Ok(allowed.words);
        };
        let reading = outline.reading();
        // An invalid grammar need not wait for the place where it applies to be reported.
        for enforcer in
            self.of_settings().filter(|enforcer| enforcer.is_ready() || !reading.is_thinking())
        {
            enforcer.check().map_err(failed)?;
        }

        let meter = &so_far.request.meter;
        let mut judge = Judge::new(
            &outline.layout,
            reading,
            self.of_answer.as_ref(),
            self.of_arguments.as_ref(),
        );
        judge.limit_work(work_left, meter);
        let before_answer = match (reading.arguments(), &self.of_arguments) {
            (Some((tool, start)), Some(enforcer)) => {
                allowed.narrow_to(so_far.mask(enforcer, Stretch::Arguments(tool, start))?);
                judge_tokens_past_arguments(outline, &mut judge, &mut allowed).map(|()| Vec::new())
            }
            _ => self.mask_outside_arguments(so_far, outline, &mut judge, &mut allowed),
        };
        // Work that has failed counts too, or else each of the other samples would do it again.
        meter.add_markup_work(judge.own_work());
        let before_answer = before_answer?;
        if let Some(enforcer) = self.attached.as_ref().filter(|_| !reading.is_thinking()) {
            so_far.narrow_to_answer(&mut allowed, enforcer, reading, reading.is_undecided())?;
            for token in before_answer.into_iter().filter(|_| reading.is_undecided()) {
                allowed.set(token, true);
            }
        }
        Ok(allowed.words)
    }

    /// Narrows `allowed` to what the settings allow in the thinking, in the answer or in markup. Returns the tokens that
    /// are allowed because they could come before the answer.
    fn mask_outside_arguments(
        &self,
        so_far: SoFar<'_>,
        outline: &Outline,
        judge: &mut Judge<'_>,
        allowed: &mut Allowed,
    ) -> Result<Vec<u32>, RowError> {
        let layout = &*outline.layout;
        let reading = outline.reading();
        let is_in_answer = reading.takes_answer(layout);
        if let Some(enforcer) = self.of_answer.as_ref().filter(|_| is_in_answer) {
            so_far.narrow_to_answer(allowed, enforcer, reading, reading.is_in_markup())?;
        } else if self.masks_calls && !is_in_answer && !reading.is_thinking() {
            allowed.clear();
        }
        // A stop token ends the output, so it is never allowed for what its text could start.
        let stop_tokens = so_far.request.stops.ending_tokens();
        let may_stop = |&token: &u32| match self.of_answer {
            Some(_) if is_in_answer => allowed.has(token),
            _ => reading.is_thinking() || may_stop_with(layout, reading, token),
        };
        let stops_allowed: Vec<bool> = stop_tokens.iter().map(may_stop).collect();

        let mut before_answer = Vec::new();
        let mut apply = |token: u32, verdict: Verdict| {
            if verdict != Verdict::Plain {
                allowed.set(token, verdict != Verdict::Refused);
            }
            if verdict == Verdict::BeforeAnswer && !so_far.request.stops.ends_with(token) {
                before_answer.push(token);
            }
        };
        match self.in_plain_thinking.as_ref().filter(|_| reading.is_in_plain_thinking()) {
            Some(known) => {
                let verdicts = match known.get() {
                    Some(verdicts) => verdicts,
                    None => {
                        let verdicts = judge.all_verdicts().map_err(failed)?;
                        known.get_or_init(|| verdicts)
                    }
                };
                judge.charge_for_known(verdicts.len()).map_err(failed)?;
                for &(token, verdict) in verdicts {
                    apply(token, verdict);
                }
            }
            None => judge.for_each_token(apply).map_err(failed)?,
        }
        for (&token, is_allowed) in stop_tokens.iter().zip(stops_allowed) {
            allowed.set(token, is_allowed);
        }
        Ok(before_answer)
    }
}

/// Bans the tokens that would end the current arguments, and then go on with what the format does not allow.
fn judge_tokens_past_arguments(
    outline: &Outline,
    judge: &mut Judge<'_>,
    allowed: &mut Allowed,
) -> Result<(), RowError> {
    let layout = &*outline.layout;
    let (Some(calls), Some(table)) = (&layout.calls, &layout.table) else { return Ok(()) };
    let reading = outline.reading();
    for &token in &calls.tokens_past_arguments {
        let bytes = table.bytes_of(token);
        if allowed.has(token)
            && reading.leaves_arguments_within(layout, bytes)
            && judge.verdict(Piece { token: Some(token), bytes }).map_err(failed)?
                == Verdict::Refused
        {
            allowed.set(token, false);
        }
    }
    Ok(())
}
