//! A job's whole program. It is handed over one primitive at a time, so making it allocates nothing.

use super::job::{Choice, Goal, Job, Listing, Masks, Trial, View};
use super::op::{Cut, Edits, Op, Precision, Slot};

impl<'a> Job<'a> {
    /// The masks, then the stages, then the choice of a token, and last the logprobs.
    #[inline]
    pub(crate) fn lower(&self, goal: Goal, emit: &mut impl FnMut(Op<'a>)) {
        self.lower_start(emit);
        let steps = &self.steps[..self.steps.len() - usize::from(self.is_greedy())];
        for place in 0..=steps.len() {
            for stage in self.custom.iter().filter(|stage| stage.place.min(steps.len()) == place) {
                emit(Op::Custom(stage));
                emit(Op::ResolveInfinities { needs_token: true });
            }
            steps.get(place).and_then(|step| self.op_of(step)).map(&mut *emit);
        }
        let processed = self.wants.listing.filter(|listing| listing.view == View::Processed);
        match (goal, self.is_greedy(), self.selector_op()) {
            (Goal::Token, false, None) => {
                self.lower_choice(emit);
                self.describe(processed, emit);
            }
            (Goal::Token, false, Some(selector)) => self.lower_selection(selector, processed, emit),
            (Goal::Token, true, selector) => {
                emit(self.given.map_or(Op::TakeFirst, Op::Take));
                self.describe(processed, emit);
                if selector.is_some() || self.trial.is_some() {
                    self.lower_after_greedy(emit);
                }
            }
            (Goal::Row, is_greedy, selector) => {
                let greedy = is_greedy.then_some(Op::Keep(Cut::Count, 1));
                return [greedy, selector, Some(Op::WriteRow)].into_iter().flatten().for_each(emit);
            }
        }
        if self.wants.raw_logprob || self.wants.untruncated_logprob || self.wants.listing.is_some()
        {
            self.lower_logprobs(emit);
        }
        if let Some(View::Raw { temperature, top_p }) = self.wants.entropy {
            emit(Op::Restart);
            rescale(temperature, top_p, emit);
            emit(Op::ReportEntropy);
        }
    }

    /// What it wants to know about the row that its token has just been chosen from.
    #[inline]
    fn describe(&self, listing: Option<Listing<'a>>, emit: &mut impl FnMut(Op<'a>)) {
        list(listing, emit);
        (self.wants.entropy == Some(View::Processed)).then(|| emit(Op::ReportEntropy));
        self.wants.survivors.then(|| emit(Op::ListSurvivors { only_token: self.is_greedy() }));
    }

    /// From the model's own logits through the masks.
    #[inline]
    fn lower_start(&self, emit: &mut impl FnMut(Op<'a>)) {
        emit(Op::Restart);
        if self.starts_normalized {
            emit(Op::ResolveInfinities { needs_token: false });
            emit(Op::Measure(Precision::Quick));
            emit(Op::Normalize);
        }
        self.lower_masks(emit);
        emit(Op::ResolveInfinities { needs_token: true });
    }

    #[inline]
    pub(crate) fn lower_masks(&self, emit: &mut impl FnMut(Op<'a>)) {
        match self.masks {
            Masks::Forced(token) => emit(Op::Force(token)),
            Masks::Edits { allowed, bitmask, bias } => {
                allowed.or(bitmask).inspect(|_| emit(Op::Mask(allowed, bitmask)));
                bias.first().inspect(|_| emit(Op::Edit(Edits::Biases(bias))));
            }
        }
    }

    /// The token, from the row that it is drawn from.
    #[inline]
    fn lower_choice(&self, emit: &mut impl FnMut(Op<'a>)) {
        emit(match self.trial {
            Some(Trial::Rejection(token, draft)) => Op::Reject(self.key, token, draft),
            _ => self.given.map_or(self.keyed.map_or(Op::Draw(self.key), Op::DrawKeyed), Op::Take),
        });
        if let Some(Trial::Standing) = self.trial {
            emit(Op::Stand);
        }
    }

    /// What a trial or a selector makes of a greedy row, whose one token is certain.
    #[inline(never)]
    fn lower_after_greedy(&self, emit: &mut impl FnMut(Op<'a>)) {
        emit(Op::Keep(Cut::Count, 1));
        self.trial.inspect(|_| self.lower_choice(emit));
        self.selector_op().inspect(|_| report(Precision::Exact, Slot::Learnt, emit));
    }

    /// A selector's cut and draw, and the probability that it learns from.
    #[inline(never)]
    fn lower_selection(
        &self,
        selector: Op<'a>,
        listing: Option<Listing<'a>>,
        emit: &mut impl FnMut(Op<'a>),
    ) {
        let learns_before_cut = matches!(self.choice, Choice::Mirostat { renormalize: false, .. });
        learns_before_cut.then(|| emit(Op::Measure(Precision::Exact)));
        emit(selector);
        self.lower_choice(emit);
        learns_before_cut.then(|| emit(Op::Report(Slot::Learnt)));
        self.describe(listing, emit);
        if let Op::Peak(_) = selector {
            emit(Op::UndoPeak);
        }
        (!learns_before_cut).then(|| report(Precision::Exact, Slot::Learnt, emit));
    }

    /// The logprobs that start again from the model's own logits.
    #[inline(never)]
    fn lower_logprobs(&self, emit: &mut impl FnMut(Op<'a>)) {
        if self.wants.untruncated_logprob {
            self.lower_start(emit);
            self.untruncated_ops().for_each(&mut *emit);
            report(Precision::Quick, Slot::Untruncated, emit);
        }
        if let Some(listing @ Listing { view: View::Raw { temperature, top_p }, .. }) =
            self.wants.listing
        {
            emit(Op::Restart);
            if listing.is_normalized {
                rescale(temperature, top_p, emit);
            }
            list(Some(listing), emit);
            // The listing has measured the very row that the raw logprob needs.
            if listing.is_normalized && listing.view == View::RAW {
                return emit(Op::Report(Slot::Raw));
            }
        }
        if self.wants.raw_logprob {
            emit(Op::Restart);
            emit(Op::ResolveInfinities { needs_token: false });
            report(Precision::Quick, Slot::Raw, emit);
        }
    }

    /// The stages that count towards the logprob before truncation.
    pub(crate) fn untruncated_ops(&self) -> impl Iterator<Item = Op<'a>> {
        let steps = self.steps.iter().filter(|step| step.precedes_truncation());
        steps.filter_map(|step| self.op_of(step))
    }
}

fn rescale<'a>(temperature: f32, top_p: f32, emit: &mut impl FnMut(Op<'a>)) {
    emit(Op::ResolveInfinities { needs_token: false });
    (temperature != 1.0).then(|| emit(Op::Divide(temperature)));
    (top_p < 1.0).then(|| emit(Op::Keep(Cut::Mass(top_p), 1)));
}

fn list<'a>(listing: Option<Listing<'a>>, emit: &mut impl FnMut(Op<'a>)) {
    if let Some(listing) = listing {
        emit(Op::Measure(if listing.is_normalized { Precision::Quick } else { Precision::None }));
        emit(Op::List(listing));
    }
}

fn report<'a>(precision: Precision, slot: Slot, emit: &mut impl FnMut(Op<'a>)) {
    emit(Op::Measure(precision));
    emit(Op::Report(slot));
}
