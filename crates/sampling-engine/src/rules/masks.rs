//! The masks that depend on the history: bad words, n-grams, forced tokens and the minimum length.

use sampling_ops::backend::{TokenCount, continuations, is_allowed};
use sampling_params::plan::Plan;
use sampling_params::{ParamsError, SamplingParams};
use smallvec::SmallVec;

use super::needs::{Need, Setting, Switch};
use super::stops::StopRules;
use super::words::Words;
use crate::history::History;
use crate::vocabulary::TokenTable;

pub(super) const NGRAMS: Setting = Setting {
    name: "no_repeat_ngram_size",
    needs: &[Need::LastToken],
    switch: Switch::When(|request| request.params.no_repeat_ngram_size > Some(0)),
};

pub(super) const SOURCE_NGRAMS: Setting = Setting {
    name: "encoder_no_repeat_ngram_size",
    needs: &[Need::LastToken],
    switch: Switch::When(|request| request.params.encoder_no_repeat_ngram_size > Some(0)),
};

pub(super) const LONGER_WORDS: Setting = Setting {
    name: "a bad word or a sequence_bias of several tokens",
    needs: &[Need::LastToken],
    switch: Switch::When(|request| request.has_longer_words),
};

/// Biases by ascending id, of which a step as a rule has few.
pub(crate) type Biases = SmallVec<[(u32, f32); 16]>;

#[derive(Debug)]
pub(crate) struct MaskRules {
    words: Words,
    ngram_size: usize,
    source_ngram_size: usize,
    /// Unless it is the prompt.
    source: Option<Vec<u32>>,
    begin_banned: Vec<u32>,
    forced_first: Option<Forced>,
    forced_last: Option<Forced>,
    /// The tokens that end the thinking.
    marker: Vec<Forced>,
}

#[derive(Clone, Copy, Debug)]
struct Forced {
    token: u32,
    /// By a mask that holds at every step.
    is_forbidden: bool,
}

/// What one step's masks depend on besides the request and the history. All of it is valid.
pub(crate) struct Extras<'a> {
    /// The caller's and the grammars' together.
    pub(crate) bitmask: Option<&'a [u32]>,
    pub(crate) bias: &'a [(u32, f32)],
    /// Every token of the history, if none may come again.
    pub(crate) seen: &'a [TokenCount],
    pub(crate) vetoed: &'a [u32],
    /// Which token of the end of thinking is forced.
    pub(crate) marker_place: Option<usize>,
    /// Whether a grammar is asleep, so that stopping now would skip it.
    pub(crate) awaits_grammar: bool,
    /// How many tokens come first that are not in the history. No mask then depends on what they are.
    pub(crate) ahead: usize,
}

/// What one step adds to the plan's masks.
#[derive(Default)]
pub(crate) enum StepMasks {
    #[default]
    Nothing,
    /// `None` if a mask forbids the token.
    Forced(Option<u32>),
    /// These replace the plan's biases.
    Biases(Biases),
}

impl MaskRules {
    /// Words of one token hold at every step, so they join the biases of `plan`.
    pub(crate) fn new(
        params: &SamplingParams,
        table: Option<&TokenTable>,
        marker: &[u32],
        plan: &mut Plan,
    ) -> Result<Self, ParamsError> {
        let mut words = Words::new(params, table)?;
        let lone = words.lone.drain(..).filter(|&(id, _)| (id as usize) < plan.vocab_size);
        plan.bias = merge(&plan.bias, lone.collect()).into_vec();
        let forced = |token: u32| Forced {
            token,
            is_forbidden: params.always_banned().any(|id| id == token)
                || params.allowed_token_ids.as_ref().is_some_and(|ids| !ids.contains(&token)),
        };
        Ok(Self {
            words,
            source_ngram_size: params.filled().encoder_no_repeat_ngram_size,
            source: params.encoder_input_ids.clone(),
            ngram_size: params.filled().no_repeat_ngram_size,
            begin_banned: params.begin_banned_token_ids.clone().unwrap_or_default(),
            forced_first: params.forced_first_token_id.map(forced),
            forced_last: params.forced_last_token_id.map(forced),
            marker: marker.iter().copied().map(forced).collect(),
        })
    }

    fn has_ngrams(&self) -> bool {
        self.ngram_size > 0 || self.source_ngram_size > 0
    }

    pub(crate) fn has_longer_words(&self) -> bool {
        self.words.has_longer()
    }

    /// The tokens that the `encoder_` settings read.
    pub(crate) fn source<'a>(&'a self, prompt: &'a [u32]) -> &'a [u32] {
        self.source.as_deref().unwrap_or(prompt)
    }

    /// The output position at which the begin ban holds.
    fn beginning(&self) -> usize {
        usize::from(self.forced_first.is_some())
    }

    /// Visits the tokens that would repeat a run of the source.
    fn for_each_source_repeat(&self, history: &History, visit: impl FnMut(u32)) {
        let source = self.source(&history.prompt);
        match self.source_ngram_size {
            0 => {}
            1 => source.iter().copied().for_each(visit),
            size if size > source.len().min(history.len() + 1) => {}
            size => {
                // No run crosses an id that no token has.
                let joined =
                    history.with_latest(size - 1, |latest| [source, &[u32::MAX], latest].concat());
                continuations(&joined, size - 1).iter().map(|it| it.0).for_each(visit);
            }
        }
    }

    /// Whether the plan's own masks are sure to be all that the token after `history` has.
    #[inline]
    pub(crate) fn adds_nothing(
        &self,
        stops: &StopRules,
        history: &History,
        extras: &Extras<'_>,
    ) -> bool {
        let Extras { bias: [], vetoed: [], marker_place: None, awaits_grammar: false, .. } = extras
        else {
            return false;
        };
        let (output_len, position) =
            (history.output.len() + extras.ahead, history.len() + extras.ahead);
        let is_under_way =
            output_len > self.beginning() && !stops.is_too_short(output_len, position);
        is_under_way && !self.has_ngrams() && self.forced_last.is_none() && !self.words.has_longer()
    }

    /// The masks for the token after `history`.
    pub(crate) fn at(
        &self,
        plan: &Plan,
        stops: &StopRules,
        history: &History,
        extras: Extras<'_>,
    ) -> StepMasks {
        let Extras { bitmask, bias, seen, vetoed, marker_place, awaits_grammar, ahead } = extras;
        let (output_len, position) = (history.output.len() + ahead, history.len() + ahead);
        let begin_banned =
            if output_len == self.beginning() { self.begin_banned.as_slice() } else { &[] };

        let is_last = stops.limit_reached(output_len + 1, position + 1).is_some();
        let forced = (self.forced_last.filter(|_| is_last))
            .or(marker_place.map(|place| self.marker[place]))
            .or(self.forced_first.filter(|_| output_len == 0));
        if let Some(Forced { token, is_forbidden }) = forced {
            let is_masked = begin_banned.contains(&token)
                || vetoed.contains(&token)
                || !is_allowed(bitmask, token);
            return StepMasks::Forced((!is_forbidden && !is_masked).then_some(token));
        }

        let mut added = Biases::from_slice(bias);
        let mut add =
            |edit: (u32, f32)| added.extend(((edit.0 as usize) < plan.vocab_size).then_some(edit));
        self.words.in_history.for_each_after(history.newest_first(), &mut add);
        self.words.in_output.for_each_after(history.output.iter().rev().copied(), &mut add);
        let mut ban = |id: u32| add((id, f32::NEG_INFINITY));
        match self.ngram_size {
            0 => {}
            1 => seen.iter().for_each(|count| ban(count.id)),
            size => history
                .with_latest(usize::MAX, |all| continuations(all, size - 1))
                .iter()
                .for_each(|it| ban(it.0)),
        }
        self.for_each_source_repeat(history, &mut ban);
        vetoed.iter().chain(begin_banned).copied().for_each(&mut ban);
        // A finished grammar leaves nothing else to draw, so it wins over the minimum length.
        let must_stop =
            |words: &[u32]| set_bits(words, plan.vocab_size).all(|id| stops.is_stop_token(id));
        let is_early = awaits_grammar || stops.is_too_short(output_len, position);
        if is_early && !bitmask.is_some_and(must_stop) {
            stops.tokens().iter().copied().for_each(ban);
        }
        if added.is_empty() {
            StepMasks::Nothing
        } else {
            StepMasks::Biases(merge(&plan.bias, added))
        }
    }
}

fn set_bits(words: &[u32], vocab_size: usize) -> impl Iterator<Item = u32> {
    let words = words[..vocab_size.div_ceil(32)].iter().zip((0u32..).step_by(32));
    let ids = words.filter(|&(&word, _)| word != 0).flat_map(|(&word, first)| {
        (0..32).filter(move |bit| word >> bit & 1 == 1).map(move |bit| first + bit)
    });
    ids.filter(move |&id| (id as usize) < vocab_size)
}

/// One bias for each token, by ascending id.
fn merge(fixed: &[(u32, f32)], mut biases: Biases) -> Biases {
    biases.insert_from_slice(0, fixed);
    biases.sort_by_key(|&(id, _)| id);
    let total = |run: &[(u32, f32)]| match run.iter().map(|&(_, bias)| f64::from(bias)).sum() {
        f64::NEG_INFINITY => (run[0].0, f32::NEG_INFINITY),
        sum => (run[0].0, (sum as f32).clamp(f32::MIN, f32::MAX)),
    };
    biases.chunk_by(|a, b| a.0 == b.0).map(total).collect()
}
