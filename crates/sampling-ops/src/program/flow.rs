//! Lowering a job to its whole program.
//!
//! The program is handed to `emit` one primitive at a time, so making it allocates nothing. Parts that few jobs have
//! are kept out of line, because a forward pass evicts this code and the common job should fetch little of it.

use super::effect::{Phase, Primitive};
use super::job::{Choice, Goal, Job, Listing, Masks, Trial, View};
use super::op::{Cut, Edits, Op, Precision, Slot};

impl<'a> Job<'a> {
    /// Emits the masks, then the stages, then the choice of a token, and last the logprobs.
    #[inline]
    pub(crate) fn lower(&self, goal: Goal, emit: &mut impl FnMut(Op<'a>)) {
        self.lower_start(emit);
        self.lower_stages(emit);
        if goal == Goal::Row {
            return self.lower_written_row(emit);
        }

        if self.is_greedy() {
            emit(self.given.map_or(Op::TakeFirst, Op::Take));
            self.describe_drawn_row(emit);
            if self.choice != Choice::Plain || self.trial.is_some() {
                self.lower_after_greedy(emit);
            }
        } else if let Some(selector) = self.selector_op() {
            self.lower_selection(selector, emit);
        } else {
            self.lower_choice(emit);
            self.describe_drawn_row(emit);
        }

        if self.wants.is_any() {
            self.lower_logprobs(emit);
        }
    }

    /// Emits the ops that take the model's logits to the row that the job would draw from, for a
    /// [filter](super::filter)'s program.
    pub(crate) fn lower_as_filter(&self, emit: &mut impl FnMut(Op<'a>)) {
        self.lower(Goal::Row, &mut |op| match op {
            Op::Restart | Op::WriteRow => {}
            Op::ResolveInfinities { .. } => emit(Op::ResolveInfinities { needs_token: false }),
            _ => emit(op),
        });
    }

    /// The first primitive of the job's program for which `supports` is false, if there is one.
    pub(crate) fn first_unsupported(
        &self,
        goal: Goal,
        supports: impl Fn(Primitive) -> bool,
    ) -> Option<Primitive> {
        let mut first = None;
        self.lower(goal, &mut |op| {
            if first.is_none() && !supports(op.primitive()) {
                first = Some(op.primitive());
            }
        });
        first
    }

    /// Emits the way from the model's own logits through the masks.
    #[inline]
    fn lower_start(&self, emit: &mut impl FnMut(Op<'a>)) {
        emit(Op::Restart);
        for effect in self.effects_in(Phase::Start) {
            emit(Op::Effect(effect));
        }
        if self.repairs {
            emit(Op::Repair);
        }
        if self.starts_normalized {
            emit(Op::ResolveInfinities { needs_token: false });
            emit(Op::Measure(Precision::Quick));
            emit(Op::Normalize);
        }
        self.lower_masks(emit);
        emit(Op::ResolveInfinities { needs_token: true });
    }

    /// Goes back to the row that raw logprobs describe: the model's own, repaired if the job asks for that.
    fn lower_raw_start(&self, emit: &mut impl FnMut(Op<'a>)) {
        emit(Op::Restart);
        if self.repairs {
            emit(Op::Repair);
        }
    }

    #[inline]
    pub(crate) fn lower_masks(&self, emit: &mut impl FnMut(Op<'a>)) {
        match self.masks {
            Masks::Forced(token) => emit(Op::Force(token)),
            Masks::Edits { allowed, bitmask, bias } => {
                if allowed.is_some() || bitmask.is_some() {
                    emit(Op::Mask(allowed, bitmask));
                }
                if !bias.is_empty() {
                    emit(Op::Edit(Edits::Biases(bias)));
                }
            }
        }
    }

    /// Emits every step but a greedy choice, with the effects and the caller's stages between them.
    #[inline]
    fn lower_stages(&self, emit: &mut impl FnMut(Op<'a>)) {
        let steps = self.steps_before_greedy();
        let has_insertions = !self.effects.is_empty() || !self.custom.is_empty();
        for place in 0..=steps.len() {
            if has_insertions {
                self.lower_insertions(place, emit);
            }
            if let Some(op) = steps.get(place).and_then(|step| self.op_of(step)) {
                emit(op);
            }
        }
    }

    /// Emits the effects and the caller's stages that come after the first `place` steps.
    ///
    /// Unlike a built-in stage, any of them can remove every token, so the row is checked after each.
    #[inline(never)]
    fn lower_insertions(&self, place: usize, emit: &mut impl FnMut(Op<'a>)) {
        let mut emit_checked = |op| {
            emit(op);
            emit(Op::ResolveInfinities { needs_token: true });
        };
        let last_place = self.steps_before_greedy().len();
        if place == self.leading_penalties() {
            for effect in self.effects_in(Phase::AfterPenalties) {
                emit_checked(Op::Effect(effect));
            }
        }
        for stage in self.custom {
            if stage.place.min(last_place) == place {
                emit_checked(Op::Custom(stage));
            }
        }
        if place == last_place {
            for effect in self.effects_in(Phase::AfterStages) {
                emit_checked(Op::Effect(effect));
            }
        }
    }

    /// Ends a program whose goal is the row that would be drawn from.
    fn lower_written_row(&self, emit: &mut impl FnMut(Op<'a>)) {
        if self.is_greedy() {
            emit(Op::Keep(Cut::Count, 1));
        }
        if let Some(selector) = self.selector_op() {
            emit(selector);
        }
        emit(Op::WriteRow);
    }

    /// Emits the choice of the token, from the row as it now stands.
    #[inline]
    fn lower_choice(&self, emit: &mut impl FnMut(Op<'a>)) {
        if let Some(trial @ (Trial::Rejection(..) | Trial::Residual(_))) = self.trial {
            emit(Op::Try(self.key, trial));
        } else if let Some(token) = self.given {
            emit(Op::Take(token));
        } else if let Some(effect) = self.effects_in(Phase::Draw).next() {
            emit(Op::Effect(effect));
        } else {
            emit(Op::Draw(self.key));
        }
        match self.trial {
            Some(Trial::Standing) => emit(Op::Stand),
            Some(trial @ Trial::Excess(_)) => emit(Op::Try(self.key, trial)),
            _ => {}
        }
    }

    /// Emits what the job wants to know about the row that its token has just been chosen from.
    #[inline]
    fn describe_drawn_row(&self, emit: &mut impl FnMut(Op<'a>)) {
        if let Some(listing @ Listing { view: View::Processed, .. }) = self.wants.listing {
            list(listing, emit);
        }
        if self.wants.entropy == Some(View::Processed) {
            emit(Op::ReportEntropy);
        }
        if self.wants.survivors {
            emit(Op::ListSurvivors { only_token: self.is_greedy() });
        }
        if self.wants.row {
            emit(Op::KeepRow { only_token: self.is_greedy() });
        }
    }

    /// Emits what a trial or a selector makes of a greedy row, whose one token is certain.
    #[inline(never)]
    fn lower_after_greedy(&self, emit: &mut impl FnMut(Op<'a>)) {
        emit(Op::Keep(Cut::Count, 1));
        if self.trial.is_some() {
            self.lower_choice(emit);
        }
        if self.choice != Choice::Plain {
            report(Precision::Exact, Slot::Learnt, emit);
        }
    }

    /// Emits a selector's cut and draw, and the probability that it learns from.
    #[inline(never)]
    fn lower_selection(&self, selector: Op<'a>, emit: &mut impl FnMut(Op<'a>)) {
        let learns_before_cut = matches!(self.choice, Choice::Mirostat { renormalize: false, .. });
        if learns_before_cut {
            emit(Op::Measure(Precision::Exact));
        }
        emit(selector);
        self.lower_choice(emit);
        if learns_before_cut {
            emit(Op::Report(Slot::Learnt));
        }
        self.describe_drawn_row(emit);
        if let Op::Peak(_) = selector {
            // Adaptive-p learns from the probability that the token had before the reshaping.
            emit(Op::UndoPeak);
        }
        if !learns_before_cut {
            report(Precision::Exact, Slot::Learnt, emit);
        }
    }

    /// Emits the figures that start again from the model's own logits, once the token is known.
    #[inline(never)]
    fn lower_logprobs(&self, emit: &mut impl FnMut(Op<'a>)) {
        if self.wants.untruncated_logprob {
            self.lower_start(emit);
            for op in self.untruncated_ops() {
                emit(op);
            }
            report(Precision::Quick, Slot::Untruncated, emit);
        }

        let mut lacks_raw_logprob = self.wants.raw_logprob;
        if let Some(listing) = self.wants.listing
            && let View::Raw { temperature, top_p } = listing.view
        {
            self.lower_raw_start(emit);
            if listing.is_normalized {
                rescale(temperature, top_p, emit);
            }
            list(listing, emit);
            if listing.is_normalized && listing.view == View::RAW {
                // The listing has measured the very row that the raw logprob needs.
                emit(Op::Report(Slot::Raw));
                lacks_raw_logprob = false;
            }
        }
        if lacks_raw_logprob {
            self.lower_raw_start(emit);
            emit(Op::ResolveInfinities { needs_token: false });
            report(Precision::Quick, Slot::Raw, emit);
        }

        if let Some(View::Raw { temperature, top_p }) = self.wants.entropy {
            self.lower_raw_start(emit);
            rescale(temperature, top_p, emit);
            emit(Op::ReportEntropy);
        }
    }

    /// The primitives of the stages that count towards the logprob before truncation.
    pub(crate) fn untruncated_ops(&self) -> impl Iterator<Item = Op<'a>> {
        let steps = self.steps.iter().filter(|step| step.precedes_truncation());
        steps.filter_map(|step| self.op_of(step))
    }
}

/// Emits the rescaling of a [raw view](View::Raw).
fn rescale<'a>(temperature: f32, top_p: f32, emit: &mut impl FnMut(Op<'a>)) {
    emit(Op::ResolveInfinities { needs_token: false });
    if temperature != 1.0 {
        emit(Op::Divide(temperature));
    }
    if top_p < 1.0 {
        emit(Op::Keep(Cut::Mass(top_p), 1));
    }
}

fn list<'a>(listing: Listing<'a>, emit: &mut impl FnMut(Op<'a>)) {
    let precision = if listing.is_normalized { Precision::Quick } else { Precision::None };
    emit(Op::Measure(precision));
    emit(Op::List(listing));
}

/// Emits a report of the token's logprob in the row as it now stands.
fn report<'a>(precision: Precision, slot: Slot, emit: &mut impl FnMut(Op<'a>)) {
    emit(Op::Measure(precision));
    emit(Op::Report(slot));
}
