//! The masks that depend on the history: bad words, n-grams, forced tokens and the minimum length.
//!
//! A request's [`Plan`] holds the masks and biases that are the same at every step. [`MaskRules`] works out what one
//! step adds to those, which is a forced token, a list of biases or a bitmask. A ban is a bias of −∞.

use sampling_ops::backend::{TokenCount, continuations, is_allowed};
use sampling_params::plan::Plan;
use sampling_params::{ParamsError, SamplingParams};
use smallvec::SmallVec;

use super::needs::{Need, Setting, Switch};
use super::stops::StopRules;
use super::words::{BAN, BiasedWords};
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

/// An id that no token has. No repeated run crosses it, so it keeps two texts apart in one search.
const SEPARATOR: u32 = u32::MAX;

/// An id with its bias takes as much memory as this many tokens do in a bitmask.
const BITS_IN_A_BIAS: usize = 64;

/// A list of token ids, each with a bias. A step usually has few, so a short list needs no allocation.
pub(crate) type Biases = SmallVec<[(u32, f32); 16]>;

/// The compiled form of a request's masks that change from step to step.
#[derive(Debug)]
pub(crate) struct MaskRules {
    /// The bad words and `sequence_bias` entries of more than one token.
    words: BiasedWords,
    /// The value of `no_repeat_ngram_size`, where 0 is off.
    ngram_size: usize,
    /// The value of `encoder_no_repeat_ngram_size`, where 0 is off.
    source_ngram_size: usize,
    /// The tokens that the `encoder_` settings read. `None` means the prompt.
    source: Option<Vec<u32>>,
    /// The tokens that are banned at the output's [first free place](Self::first_free_place).
    begin_banned: Vec<u32>,
    /// The token that must start the output.
    forced_first: Option<Forced>,
    /// The token that must take the last place that the length limits leave.
    forced_last: Option<Forced>,
    /// The tokens that are forced one by one to cut the thinking short.
    closing: Vec<Forced>,
}

/// A token that some step will force.
#[derive(Clone, Copy, Debug)]
struct Forced {
    token: u32,
    /// Whether a mask that holds at every step forbids the token. Forcing does not override such a mask.
    is_forbidden: bool,
}

impl Forced {
    fn new(token: u32, params: &SamplingParams) -> Self {
        let is_banned = params.always_banned().any(|id| id == token);
        let is_left_out =
            params.allowed_token_ids.as_ref().is_some_and(|ids| !ids.contains(&token));
        Self { token, is_forbidden: is_banned || is_left_out }
    }
}

/// What one step's masks depend on besides the request and the history. The caller's edits in it have been validated.
pub(crate) struct Extras<'a> {
    /// The tokens that the caller's bitmask, the grammars and the thinking budget all allow.
    pub(crate) bitmask: Option<&'a [u32]>,
    /// The caller's biases for this step.
    pub(crate) bias: &'a [(u32, f32)],
    /// Every token of the history if `no_repeat_ngram_size` is 1, and otherwise nothing.
    pub(crate) seen: &'a [TokenCount],
    /// The tokens that were taken back from this position because they led to a banned string.
    pub(crate) vetoed: &'a [u32],
    /// If the thinking is being cut short, the place of the next token among those that do it.
    pub(crate) closing_place: Option<usize>,
    /// Whether a grammar is waiting for the thinking to end, so that stopping now would skip it.
    pub(crate) awaits_grammar: bool,
    /// How many tokens precede this step that are not in the history yet. A sequence runs ahead only if none of its
    /// masks depends on what those tokens are.
    pub(crate) ahead: usize,
}

/// What one step adds to the plan's masks.
#[derive(Default)]
pub(crate) enum StepMasks {
    /// The plan's own masks and biases apply unchanged.
    #[default]
    Nothing,
    /// The step must take this token. `None` means that a mask forbids the forced token, so that none can be drawn.
    Forced(Option<u32>),
    /// The plan's biases merged with the step's own, by ascending id. The list takes the place of the plan's.
    Biases(Biases),
    /// The step only adds bans, and has them in this bitmask, which takes the place of [`Extras::bitmask`]. The plan's
    /// biases apply unchanged, so a request's samples do not each copy a long list of them.
    Bitmask(Vec<u32>),
}

impl MaskRules {
    /// Compiles the masks of `params`. `closing` is the tokens that cut the thinking short.
    ///
    /// A word of one token is biased at every step, so it is added to the biases of `plan` and is not kept here.
    pub(crate) fn new(
        params: &SamplingParams,
        table: Option<&TokenTable>,
        closing: &[u32],
        plan: &mut Plan,
    ) -> Result<Self, ParamsError> {
        let (words, mut single_tokens) = BiasedWords::compile(params, table)?;
        single_tokens.retain(|&(id, _)| (id as usize) < plan.vocab_size);
        plan.bias = merge(&plan.bias, Biases::from_vec(single_tokens)).into_vec();

        let filled = params.filled();
        let forced = |token: u32| Forced::new(token, params);
        Ok(Self {
            words,
            ngram_size: filled.no_repeat_ngram_size,
            source_ngram_size: filled.encoder_no_repeat_ngram_size,
            source: params.encoder_input_ids.clone(),
            begin_banned: params.begin_banned_token_ids.clone().unwrap_or_default(),
            forced_first: params.forced_first_token_id.map(forced),
            forced_last: params.forced_last_token_id.map(forced),
            closing: closing.iter().copied().map(forced).collect(),
        })
    }

    fn has_ngrams(&self) -> bool {
        self.ngram_size > 0 || self.source_ngram_size > 0
    }

    /// Whether a bad word or a `sequence_bias` entry has more than one token, and so depends on the history.
    pub(crate) fn has_longer_words(&self) -> bool {
        !self.words.is_empty()
    }

    /// Returns the tokens that the `encoder_` settings read, in a sequence with this prompt.
    pub(crate) fn source<'a>(&'a self, prompt: &'a [u32]) -> &'a [u32] {
        self.source.as_deref().unwrap_or(prompt)
    }

    /// Returns the place in the output at which `begin_banned_token_ids` applies: 1 if the first token is forced, and
    /// otherwise 0.
    fn first_free_place(&self) -> usize {
        usize::from(self.forced_first.is_some())
    }

    /// Whether [`Self::at`] is sure to add nothing for the token after `history`. This cheap test lets most steps skip
    /// that call.
    #[inline]
    pub(crate) fn adds_nothing(
        &self,
        stops: &StopRules,
        history: &History,
        extras: &Extras<'_>,
    ) -> bool {
        let has_extras = !extras.bias.is_empty()
            || !extras.vetoed.is_empty()
            || extras.closing_place.is_some()
            || extras.awaits_grammar;
        if has_extras {
            return false;
        }
        let output_len = history.output.len() + extras.ahead;
        let total_len = history.len() + extras.ahead;
        let is_under_way =
            output_len > self.first_free_place() && !stops.is_too_short(output_len, total_len);
        is_under_way && !self.has_ngrams() && self.forced_last.is_none() && self.words.is_empty()
    }

    /// Works out what the step that draws the token after `history` adds to the masks of `plan`.
    ///
    /// A forced token overrides the bad words, the n-grams, the biases and the minimum length. It is still subject to
    /// the masks that hold at every step, the bitmask, the vetoes and `begin_banned_token_ids`.
    pub(crate) fn at(
        &self,
        plan: &Plan,
        stops: &StopRules,
        history: &History,
        extras: Extras<'_>,
    ) -> StepMasks {
        let Extras { bitmask, bias, seen, vetoed, closing_place, awaits_grammar, ahead } = extras;
        let output_len = history.output.len() + ahead;
        let total_len = history.len() + ahead;
        let begin_banned =
            if output_len == self.first_free_place() { self.begin_banned.as_slice() } else { &[] };

        if let Some(forced) = self.forced_token(stops, output_len, total_len, closing_place) {
            let is_masked = forced.is_forbidden
                || begin_banned.contains(&forced.token)
                || vetoed.contains(&forced.token)
                || !is_allowed(bitmask, forced.token);
            return StepMasks::Forced(if is_masked { None } else { Some(forced.token) });
        }

        let mut added = Biases::from_slice(bias);
        let mut add = |id: u32, bias: f32| {
            // The history and the words can hold ids past the vocabulary, which have no logit.
            if (id as usize) < plan.vocab_size {
                added.push((id, bias));
            }
        };
        self.words.for_each_completion(history, &mut add);

        let mut ban = |id: u32| add(id, BAN);
        self.for_each_history_repeat(history, seen, &mut ban);
        self.for_each_source_repeat(history, &mut ban);
        for &id in vetoed.iter().chain(begin_banned) {
            ban(id);
        }
        // A finished grammar leaves nothing but stop tokens to draw, so it wins over the minimum length.
        let is_early = awaits_grammar || stops.is_too_short(output_len, total_len);
        if is_early && !allows_only_stops(bitmask, stops, plan.vocab_size) {
            for &id in stops.tokens() {
                ban(id);
            }
        }

        let merged_len = plan.bias.len() + added.len();
        let is_bitmask_smaller =
            merged_len > added.inline_size().max(plan.vocab_size / BITS_IN_A_BIAS);
        if added.is_empty() {
            StepMasks::Nothing
        } else if is_bitmask_smaller && added.iter().all(|&(_, bias)| bias == BAN) {
            StepMasks::Bitmask(without(bitmask, &added, plan.vocab_size))
        } else {
            StepMasks::Biases(merge(&plan.bias, added))
        }
    }

    /// Returns the token, if any, that is forced after an output and a whole sequence of these lengths. The forced last
    /// token wins over the end of the thinking, and that wins over the forced first token.
    fn forced_token(
        &self,
        stops: &StopRules,
        output_len: usize,
        total_len: usize,
        closing_place: Option<usize>,
    ) -> Option<Forced> {
        let is_last = stops.limit_reached(output_len + 1, total_len + 1).is_some();
        if is_last && self.forced_last.is_some() {
            self.forced_last
        } else if let Some(place) = closing_place {
            Some(self.closing[place])
        } else if output_len == 0 {
            self.forced_first
        } else {
            None
        }
    }

    /// Visits the tokens that would repeat a run of `ngram_size` tokens of the history. `seen` is [`Extras::seen`].
    fn for_each_history_repeat(
        &self,
        history: &History,
        seen: &[TokenCount],
        mut visit: impl FnMut(u32),
    ) {
        match self.ngram_size {
            0 => {}
            1 => {
                for count in seen {
                    visit(count.id);
                }
            }
            size => {
                let repeats = history.with_latest(usize::MAX, |all| continuations(all, size - 1));
                for &(id, _) in &repeats {
                    visit(id);
                }
            }
        }
    }

    /// Visits the tokens that would repeat a run of `source_ngram_size` tokens of the source.
    ///
    /// Such a token follows an occurrence in the source of the history's last `source_ngram_size - 1` tokens. Appending
    /// those tokens to the source turns this into the search for repeats within one text that [`continuations`] does.
    fn for_each_source_repeat(&self, history: &History, mut visit: impl FnMut(u32)) {
        let source = self.source(&history.prompt);
        let size = self.source_ngram_size;
        if size == 0 || size > source.len() || size > history.len() + 1 {
            return;
        }
        if size == 1 {
            for &id in source {
                visit(id);
            }
            return;
        }
        let joined =
            history.with_latest(size - 1, |latest| [source, &[SEPARATOR], latest].concat());
        for &(id, _) in &continuations(&joined, size - 1) {
            visit(id);
        }
    }
}

/// Whether there is a bitmask, and every token of the vocabulary that it allows is a stop token.
fn allows_only_stops(bitmask: Option<&[u32]>, stops: &StopRules, vocab_size: usize) -> bool {
    let Some(words) = bitmask else { return false };
    for (index, &word) in words[..vocab_size.div_ceil(32)].iter().enumerate() {
        let mut unvisited_bits = word;
        while unvisited_bits != 0 {
            let id = index * 32 + unvisited_bits.trailing_zeros() as usize;
            if id < vocab_size && !stops.is_stop_token(id as u32) {
                return false;
            }
            // This clears the lowest set bit.
            unvisited_bits &= unvisited_bits - 1;
        }
    }
    true
}

/// Returns a copy of `bitmask` in which the tokens of `bans` are cleared. Without a bitmask, all the others are allowed.
fn without(bitmask: Option<&[u32]>, bans: &[(u32, f32)], vocab_size: usize) -> Vec<u32> {
    let word_count = vocab_size.div_ceil(32);
    let mut words =
        bitmask.map_or_else(|| vec![u32::MAX; word_count], |words| words[..word_count].to_vec());
    for &(id, _) in bans {
        words[id as usize / 32] &= !(1 << (id % 32));
    }
    words
}

/// Merges two lists of biases into one that has a single entry for each token, by ascending id.
fn merge(fixed: &[(u32, f32)], mut biases: Biases) -> Biases {
    biases.insert_from_slice(0, fixed);
    // The sort is stable, so a token's biases are added up in the order in which they were given.
    biases.sort_by_key(|&(id, _)| id);
    biases.chunk_by(|a, b| a.0 == b.0).map(total_bias).collect()
}

/// Adds up the entries of one token, of which there is at least one. The total is a ban only if an entry is, because a
/// sum of finite biases is kept finite.
fn total_bias(entries: &[(u32, f32)]) -> (u32, f32) {
    let (id, _) = entries[0];
    let sum: f64 = entries.iter().map(|&(_, bias)| f64::from(bias)).sum();
    let total = if sum == f64::NEG_INFINITY { BAN } else { (sum as f32).clamp(f32::MIN, f32::MAX) };
    (id, total)
}
