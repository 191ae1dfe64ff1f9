//! The masks that change from step to step.

use std::borrow::Cow;

use sampling_ops::backend::{Masks, continuations, is_allowed};
use sampling_params::plan::Plan;
use sampling_params::{ParamsError, SamplingParams};

use crate::bad_words::BadWords;
use crate::history::History;
use crate::stopping::StopRules;
use crate::vocabulary::lexicon::Lexicon;

#[derive(Debug)]
pub(crate) struct MaskRules {
    bad_words: BadWords,
    ngram_size: usize,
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
    pub(crate) bitmask: Option<Cow<'a, [u32]>>,
    pub(crate) bias: &'a [(u32, f32)],
    pub(crate) vetoed: &'a [u32],
    /// Which token of the end of thinking is forced.
    pub(crate) marker_place: Option<usize>,
    /// Whether a grammar is asleep, so that stopping now would skip it.
    pub(crate) awaits_grammar: bool,
}

/// One step's masks, which a job borrows.
pub(crate) enum StepMasks<'a> {
    Forced(Option<u32>),
    Edits {
        allowed: Option<&'a [u32]>,
        bitmask: Option<Cow<'a, [u32]>>,
        bias: Cow<'a, [(u32, f32)]>,
    },
}

impl StepMasks<'_> {
    pub(crate) fn borrow(&self) -> Masks<'_> {
        match self {
            Self::Forced(token) => Masks::Forced(*token),
            Self::Edits { allowed, bitmask, bias } => {
                Masks::Edits { allowed: *allowed, bitmask: bitmask.as_deref(), bias }
            }
        }
    }
}

impl MaskRules {
    pub(crate) fn new(
        params: &SamplingParams,
        lexicon: Option<&Lexicon>,
        marker: &[u32],
    ) -> Result<Self, ParamsError> {
        let forced = |token: u32| Forced {
            token,
            is_forbidden: params.always_banned().any(|id| id == token)
                || params.allowed_token_ids.as_ref().is_some_and(|ids| !ids.contains(&token)),
        };
        Ok(Self {
            bad_words: BadWords::new(params, lexicon)?,
            ngram_size: params.no_repeat_ngram_size.unwrap_or(0),
            begin_banned: params.begin_banned_token_ids.clone().unwrap_or_default(),
            forced_first: params.forced_first_token_id.map(forced),
            forced_last: params.forced_last_token_id.map(forced),
            marker: marker.iter().copied().map(forced).collect(),
        })
    }

    /// The masks for the token after `history`.
    pub(crate) fn at<'a>(
        &self,
        plan: &'a Plan,
        stops: &StopRules,
        history: &History,
        extras: Extras<'a>,
    ) -> StepMasks<'a> {
        let Extras { bitmask, bias, vetoed, marker_place, awaits_grammar } = extras;
        let output_len = history.output.len();
        let begin_banned = if output_len == 0 { self.begin_banned.as_slice() } else { &[] };

        let is_last = stops.limit_reached(output_len + 1, history.len() + 1).is_some();
        let forced = (self.forced_last.filter(|_| is_last))
            .or(marker_place.map(|place| self.marker[place]))
            .or(self.forced_first.filter(|_| output_len == 0));
        if let Some(Forced { token, is_forbidden }) = forced {
            let is_masked = begin_banned.contains(&token)
                || vetoed.contains(&token)
                || !is_allowed(bitmask.as_deref(), token);
            return StepMasks::Forced((!is_forbidden && !is_masked).then_some(token));
        }

        let mut bans = self.repeated_ngram_endings(history);
        bans.extend(self.bad_words.endings(history));
        bans.extend(vetoed);
        bans.retain(|&id| (id as usize) < plan.vocab_size);
        bans.extend(begin_banned);
        // A finished grammar leaves nothing else to draw, so it wins over the minimum length.
        let must_stop =
            |words: &[u32]| set_bits(words, plan.vocab_size).all(|id| stops.is_stop_token(id));
        let is_early = awaits_grammar || stops.is_too_short(output_len, history.len());
        if is_early && !bitmask.as_deref().is_some_and(must_stop) {
            bans.extend(stops.tokens());
        }
        StepMasks::Edits {
            allowed: plan.allowed.as_deref(),
            bitmask,
            bias: merge(&plan.bias, bias, &bans),
        }
    }

    fn repeated_ngram_endings(&self, history: &History) -> Vec<u32> {
        match self.ngram_size {
            0 => Vec::new(),
            1 => history.since(0).into_owned(),
            size => {
                continuations(&history.since(0), size - 1).into_iter().map(|(id, _)| id).collect()
            }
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

/// One bias for each token, by ascending id, as `fixed` already is.
fn merge<'a>(fixed: &'a [(u32, f32)], added: &[(u32, f32)], bans: &[u32]) -> Cow<'a, [(u32, f32)]> {
    if added.is_empty() && bans.is_empty() {
        return Cow::Borrowed(fixed);
    }
    let mut biases = [fixed, added].concat();
    biases.extend(bans.iter().map(|&id| (id, f32::NEG_INFINITY)));
    biases.sort_by_key(|&(id, _)| id);
    let total = |run: &[(u32, f32)]| {
        let sum: f64 = run.iter().map(|&(_, bias)| f64::from(bias)).sum();
        let bias = if sum.is_finite() {
            (sum as f32).clamp(f32::MIN, f32::MAX)
        } else {
            f32::NEG_INFINITY
        };
        (run[0].0, bias)
    };
    biases.chunk_by(|a, b| a.0 == b.0).map(total).collect()
}
