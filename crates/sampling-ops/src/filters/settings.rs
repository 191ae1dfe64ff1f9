//! The start of a chain that was built from requests. Each row becomes a step's own [`Job`], which is
//! lowered as a step lowers it.

use std::sync::Arc;

use candle_core::Tensor;
use sampling_params::plan::{Penalties, Plan, Step};
use sampling_params::{ParamsError, SamplingParams, range, refuse, require};

use crate::Error;
use crate::backends::tensor::filter_row;
use crate::noise::DrawKey;
use crate::plain::repeats::{Repeats, unbroken_continuations};
use crate::program::filter::{FilterOp, FilterProgram};
use crate::program::{Job, Masks, TokenCount, TokenSets};

/// The parameters that a chain runs.
#[rustfmt::skip]
const RUN: &[&str] = &[
    "remove_invalid_values", "allowed_token_ids", "banned_token_ids", "logit_bias", "ban_eos",
    "repetition_penalty", "frequency_penalty", "presence_penalty", "penalty_last_n", "penalize_prompt",
    "penalty_slope",
    "dry_multiplier", "dry_base", "dry_allowed_length", "dry_last_n", "dry_breaker_ids", "dry_sequence_breakers",
    "temperature", "dynatemp_min", "dynatemp_max", "dynatemp_exponent",
    "top_n_sigma", "top_h", "top_k", "top_p", "top_a", "min_p", "tfs", "tfs_over_survivors", "eta_cutoff",
    "epsilon_cutoff", "typical_p", "smoothing_factor", "smoothing_curve",
    "xtc_probability", "xtc_threshold", "xtc_spared_ids", "xtc_spares_ends",
    "min_keep", "order", "temperature_last",
];

/// The parameters that change no logit by themselves. Some, such as `mirostat_tau`, only adjust a setting
/// that a chain runs or refuses. A parameter that is in neither list is refused, so that a new one cannot
/// be ignored.
#[rustfmt::skip]
const WITHOUT_EFFECT: &[&str] = &[
    "negative_prompt", "negative_prompt_ids", "bad_words_in_output_only", "encoder_input_ids", "parallel_tool_calls",
    "closed_objects", "thinking_budget_message",
    "reasoning_start", "reasoning_end", "reasoning_end_token_ids", "no_timestamps_token_id", "max_initial_timestamp_index",
    "mirostat_tau", "mirostat_eta", "mirostat_renormalize", "adaptive_decay", "watermarking",
    "seed", "n", "best_of", "length_penalty", "early_stopping", "renormalize_logits",
    "stop_token_ids", "ignore_eos", "max_tokens", "max_total_tokens", "stop", "include_stop_str_in_output",
    "skip_special_tokens", "repetition_detection", "early_stop_window", "early_stop_threshold",
    "logprobs", "prompt_logprobs", "logprob_token_ids", "logprobs_mode", "temp_scaled_logprobs",
    "top_p_normalized_logprobs", "return_entropy", "return_sampling_mask",
];

/// A chain's requests and histories. There is one of either for all rows, or one for each.
#[derive(Clone)]
pub(super) struct Settings {
    vocab_size: usize,
    requests: Arc<[Request]>,
    histories: Arc<[History]>,
}

/// One request's compiled settings.
struct Request {
    plan: Plan,
    repairs: bool,
    sets: TokenSets,
    /// DRY's breakers, in ascending order.
    breakers: Vec<u32>,
}

#[derive(Default)]
struct History {
    /// The prompt, and then the output.
    tokens: Vec<u32>,
    prompt_len: usize,
}

/// One row's request, with what its penalties make of the row's history.
pub(super) struct RowSettings<'a> {
    request: &'a Request,
    counts: Vec<TokenCount>,
    repeats: Repeats,
}

impl Settings {
    pub(super) fn new(params: &[SamplingParams], vocab_size: usize) -> Result<Self, Error> {
        range::check_vocab_size(vocab_size)?;
        let histories = Arc::new([History::default()]);
        let mut settings = Self { vocab_size, requests: Arc::new([]), histories };
        settings.set_params(params)?;
        Ok(settings)
    }

    pub(super) fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    pub(super) fn set_params(&mut self, params: &[SamplingParams]) -> Result<(), Error> {
        let mut requests = Vec::with_capacity(params.len());
        for (index, own) in params.iter().enumerate() {
            let mut request = Request::new(own, self.vocab_size);
            if params.len() > 1
                && let Err(Error::Params(ParamsError::Invalid { field, .. })) = &mut request
            {
                *field = format!("params[{index}].{field}");
            }
            requests.push(request?);
        }
        self.requests = requests.into();
        Ok(())
    }

    pub(super) fn set_histories<'h>(
        &mut self,
        histories: impl Iterator<Item = (&'h [u32], &'h [u32])>,
    ) {
        let join = |(prompt, output): (&[u32], &[u32])| History {
            tokens: [prompt, output].concat(),
            prompt_len: prompt.len(),
        };
        self.histories = histories.map(join).collect();
    }

    /// Returns the settings of each of `rows` rows.
    pub(super) fn rows(&self, rows: usize) -> Result<Vec<RowSettings<'_>>, Error> {
        for (name, count) in [
            ("the number of requests", self.requests.len()),
            ("the number of histories", self.histories.len()),
        ] {
            require!(
                count == 1 || count == rows,
                name,
                count,
                "1, or one for each of the {rows} row(s)"
            );
        }
        let pairs = self.requests.iter().cycle().zip(self.histories.iter().cycle()).take(rows);
        Ok(pairs.map(|(request, history)| request.after(history)).collect())
    }

    /// Runs the settings on a matrix of logits as plain ops. Requests can differ in their stages, so each row
    /// runs by itself.
    pub(super) fn apply_plain(&self, logits: &Tensor) -> Result<Tensor, Error> {
        let mut filtered = Vec::new();
        for (row, settings) in self.rows(logits.dim(0)?)?.iter().enumerate() {
            filtered.push(filter_row(&logits.narrow(0, row, 1)?, &settings.job())?);
        }
        Ok(Tensor::cat(&filtered, 0)?)
    }
}

impl Request {
    fn new(params: &SamplingParams, vocab_size: usize) -> Result<Self, Error> {
        let plan = Plan::compile(params, vocab_size)?;
        check_runs_in_chain(params, &plan)?;
        let ascending = |ids: &Option<Vec<u32>>| {
            let mut ids = ids.clone().unwrap_or_default();
            ids.sort_unstable();
            ids.dedup();
            ids
        };
        Ok(Self {
            plan,
            repairs: params.remove_invalid_values == Some(true),
            sets: TokenSets { spared: ascending(&params.xtc_spared_ids), ..TokenSets::default() },
            breakers: ascending(&params.dry_breaker_ids),
        })
    }

    fn after(&self, history: &History) -> RowSettings<'_> {
        let vocab_size = self.plan.vocab_size;
        let counts = self.plan.penalties().map(|penalties| history.count(penalties, vocab_size));
        let mut repeats = Repeats::new();
        if let Some(dry) = self.plan.dry() {
            let window = &history.tokens[history.start_of_last(dry.window)..];
            let is_breaker = |id: u32| self.breakers.binary_search(&id).is_ok();
            repeats = unbroken_continuations(window, dry.allowed_length, is_breaker);
            repeats.retain(|&mut (id, _)| (id as usize) < vocab_size);
        }
        RowSettings { request: self, counts: counts.unwrap_or_default(), repeats }
    }
}

/// Refuses a request that changes its logits in a way that only a sampler can.
fn check_runs_in_chain(params: &SamplingParams, plan: &Plan) -> Result<(), Error> {
    let mut params = params.clone();
    // The search below takes any value but the default for on. These three parameters can be off at
    // other values too, so they are unset where they are off.
    params.beam_width = params.beams();
    params.watermark_config = params.keyed_gumbel().cloned();
    if params.tools.is_none() {
        params.tool_choice = None;
    }
    if let Some((name, value)) = params.first_on_outside(&[RUN, WITHOUT_EFFECT].concat()) {
        refuse!(&name, value, "off in a chain, as only a sampler can run it");
    }

    if plan.dry().is_some() {
        let texts = match &params.dry_sequence_breakers {
            Some(texts) if !texts.is_empty() => Some(format!("a list of {}", texts.len())),
            None if params.dry_breaker_ids.is_none() => {
                Some("unset, which means the default texts".to_owned())
            }
            _ => None,
        };
        if let Some(texts) = texts {
            refuse!(
                "dry_sequence_breakers",
                texts,
                "empty in a chain, which has no vocabulary; use dry_breaker_ids"
            );
        }
    }
    for step in &plan.steps {
        if let Step::Xtc { probability, .. } = *step {
            require!(
                probability == 1.0,
                "xtc_probability",
                probability,
                "0 or 1 in a chain, which has no noise"
            );
            let spares_ends = params.xtc_spares_ends == Some(true);
            require!(
                !spares_ends,
                "xtc_spares_ends",
                true,
                "false in a chain, which has no vocabulary; use xtc_spared_ids"
            );
        }
    }
    Ok(())
}

impl History {
    /// Returns the index at which the last `length` tokens start.
    fn start_of_last(&self, length: usize) -> usize {
        self.tokens.len().saturating_sub(length)
    }

    /// Counts the tokens in the window of `penalties`, by ascending id.
    fn count(&self, penalties: &Penalties, vocab_size: usize) -> Vec<TokenCount> {
        let counted_from = if penalties.counts_prompt { 0 } else { self.prompt_len };
        let recent_from = self.start_of_last(penalties.window / 2);
        let mut counts = Vec::new();
        for place in self.start_of_last(penalties.window)..self.tokens.len() {
            let id = self.tokens[place];
            if (id as usize) < vocab_size {
                let counted = u32::from(place >= counted_from);
                counts.push(TokenCount {
                    id,
                    seen: 1,
                    counted,
                    recent: u32::from(place >= recent_from),
                });
            }
        }
        counts.sort_unstable_by_key(|count| count.id);
        counts.dedup_by(|later, kept| {
            let is_same_token = later.id == kept.id;
            if is_same_token {
                kept.seen += later.seen;
                kept.counted += later.counted;
                kept.recent += later.recent;
            }
            is_same_token
        });
        counts
    }
}

impl RowSettings<'_> {
    /// Returns the job of a step with these settings. Nothing in it depends on its row or its noise.
    fn job(&self) -> Job<'_> {
        let Request { plan, repairs, sets, .. } = self.request;
        Job {
            repairs: *repairs,
            masks: Masks::Edits {
                allowed: plan.allowed.as_deref(),
                bitmask: None,
                bias: &plan.bias,
            },
            counts: &self.counts,
            repeats: &self.repeats,
            sets,
            ..Job::plain(0, &plan.steps, DrawKey::new(0, 0))
        }
    }

    /// Appends the row's ops to its program, which must be empty.
    pub(super) fn lower<'a>(&'a self, program: &mut FilterProgram<'a>) {
        self.job().lower_as_filter(&mut |op| program.push(FilterOp::Shared(op)));
    }
}
