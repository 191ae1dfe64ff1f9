//! Every stage and every parameter, each declared once, and which settings exclude each other.

use std::collections::BTreeMap;
use std::convert::identity;

use super::field::{Field, read_nullable};
use super::macros::{claims, parameters, stages};
use super::modes::{EarlyStopping, JsonSchema, LogprobsMode, Seed, TopCount};
use super::range::{self, Range};
use super::records::RepetitionDetection;
use super::tools::{JsonText, ToolChoice};
use super::watermarks::{KeyedGumbel, WatermarkingConfig};
use crate::ParamsError;
use crate::document::value::Value;

stages! {
    /// Repetition, frequency and presence penalties.
    Penalties = "penalties",
    /// The "don't repeat yourself" penalty.
    Dry = "dry",
    /// Temperature, fixed or dynamic, which is greedy decoding near zero.
    Temperature = "temperature",
    /// Top-nσ.
    TopNSigma = "top_n_sigma",
    /// Top-h.
    TopH = "top_h",
    /// Top-k.
    TopK = "top_k",
    /// Top-p, or nucleus sampling.
    TopP = "top_p",
    /// Top-a.
    TopA = "top_a",
    /// Min-p.
    MinP = "min_p",
    /// Tail-free sampling.
    Tfs = "tfs",
    /// The η cutoff.
    EtaCutoff = "eta_cutoff",
    /// The ε cutoff.
    EpsilonCutoff = "epsilon_cutoff",
    /// Locally typical sampling.
    TypicalP = "typical_p",
    /// Quadratic and cubic smoothing.
    Smoothing = "smoothing",
    /// "Exclude top choices".
    Xtc = "xtc",
}

// A number has its range in braces, and then what applies to it of these:
// - `default X`: the value that counts when it is not set;
// - `switches S`: it is what turns stage S on;
// - `cuts S`: it is the one number of the truncation S, which is off at the default.
//
// `= argument => conversion` gives the builder's method a handier argument than the field's type.
parameters! {
    /// Classifier-free guidance: moves the logprobs this many times their distance from those after a
    /// negative prompt. Finite; 1 is off. The caller supplies that second row.
    guidance_scale: f32 { FINITE, default 1.0 },
    /// The negative prompt: at least one id. By default it is the prompt's last token.
    negative_prompt_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// As `negative_prompt_ids`, with the tokens of this text. Needs a vocabulary.
    negative_prompt: String = impl Into<String> => Into::into,
    /// Turns a logit of NaN into 0, and an infinite one into the nearest finite number.
    remove_invalid_values: bool,

    /// Only these tokens can be drawn. At least one id.
    allowed_token_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// These tokens are never drawn.
    banned_token_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// Added to the tokens' logits. Finite, or −∞ to ban.
    logit_bias: BTreeMap<u32, f32> = impl IntoIterator<Item = (u32, f32)> => BTreeMap::from_iter,
    /// Each bias is added to the last of its tokens, if the history ends with the others. Of equal
    /// lists, the last counts.
    sequence_bias: Vec<(Vec<u32>, f32)> = impl IntoIterator<Item = (Vec<u32>, f32)> => Vec::from_iter,
    /// Token sequences that are never completed. None of them is empty.
    bad_words_ids: Vec<Vec<u32>> = impl IntoIterator<Item = Vec<u32>> => Vec::from_iter,
    /// As `bad_words_ids`, for each text with and without a leading space. Needs a vocabulary.
    bad_words: Vec<String> = impl IntoIterator<Item = impl Into<String>> => texts,
    /// A word of `bad_words` that starts in the prompt is not banned.
    bad_words_in_output_only: bool,
    /// Texts that the output never holds, in any case and however they are tokenised. The sequence goes
    /// back to where one starts. Needs a vocabulary.
    banned_strings: Vec<String> = impl IntoIterator<Item = impl Into<String>> => texts,
    /// The source that the two `encoder_` settings read. By default it is the prompt.
    encoder_input_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// No run of this many tokens of the source is repeated. 0 is off.
    encoder_no_repeat_ngram_size: usize { COUNT, default 0 },
    /// No run of this many tokens occurs twice in the prompt and output. 0 is off.
    no_repeat_ngram_size: usize { COUNT, default 0 },
    /// These tokens cannot start the output or, with a forced first token, follow that.
    begin_banned_token_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// The output starts with this token.
    forced_first_token_id: u32,
    /// The token at the last position that `max_tokens` and `max_total_tokens` allow.
    forced_last_token_id: u32,

    /// The output is JSON that fits this schema; `{}` allows any JSON. This and the other grammars
    /// need a vocabulary and the engine's `guided` feature.
    json_schema: JsonSchema = impl Into<JsonSchema> => Into::into,
    /// The whole output matches this regular expression.
    regex: String = impl Into<String> => Into::into,
    /// The output is one of these texts.
    choice: Vec<String> = impl IntoIterator<Item = impl Into<String>> => texts,
    /// The output follows this grammar: GBNF, llguidance's form of Lark, or its JSON list of grammars.
    grammar: String = impl Into<String> => Into::into,
    /// The output follows this structural tag, in the form of vLLM or of xgrammar.
    structural_tag: JsonText = impl Into<JsonText> => Into::into,
    /// The output is free until one of these regular expressions matches. The grammar then applies
    /// from the start of its first group that is not empty, or else of the match.
    grammar_triggers: Vec<String> = impl IntoIterator<Item = impl Into<String>> => texts,
    /// The functions that the model can call, as OpenAI's list. The sampler needs the model's call format.
    tools: JsonText = impl Into<JsonText> => Into::into,
    /// Whether it must call one. By default it may.
    tool_choice: ToolChoice,
    /// Whether it can make several calls, as it can by default.
    parallel_tool_calls: bool,
    /// The text that opens the thinking, in the prompt or at the start of the output. Without it, the
    /// output always starts as thinking. Needs a vocabulary.
    reasoning_start: String = impl Into<String> => Into::into,
    /// The output starts with free thinking, which these tokens in a row end. The grammar applies
    /// to what follows them.
    reasoning_end_token_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// As `reasoning_end_token_ids`, for this text, whichever tokens spell it. Needs a vocabulary.
    reasoning_end: String = impl Into<String> => Into::into,
    /// After this many tokens of thinking, its end is forced.
    thinking_budget: usize { COUNT, default usize::MAX },

    /// Divides the positive logits and multiplies the negative logits of tokens in the prompt or
    /// output. Above 0; 1 is off.
    repetition_penalty: f32 { POSITIVE, default 1.0, switches Penalties },
    /// Subtracted from a token's logit for each time that it is in the output. 0 is off.
    frequency_penalty: f32 { FINITE, default 0.0, switches Penalties },
    /// Subtracted once from the logit of each token that is in the output. 0 is off.
    presence_penalty: f32 { FINITE, default 0.0, switches Penalties },
    /// The penalties see only this many of the latest tokens. 0 turns them off.
    penalty_last_n: usize { COUNT, default usize::MAX },
    /// The frequency and presence penalties count the prompt too.
    penalize_prompt: bool,
    /// Scales how far `repetition_penalty` is from 1, for tokens that are only in the older half of the
    /// window. 0 to 1; 1 is off.
    penalty_slope: f32 { UNIT, default 1.0 },
    /// Multiplies the positive logits and divides the negative logits of the source's tokens. Above 0; 1 is off.
    encoder_repetition_penalty: f32 { POSITIVE, default 1.0 },
    /// `(start, factor)`: at `n` tokens past the start, a stop token's logit rises by its size times
    /// factorⁿ − 1.
    exponential_decay_length_penalty: (usize, f32),

    /// Whisper's rules for timestamps. They need `no_timestamps_token_id` and one stop token.
    return_timestamps: bool,
    /// The token just before the timestamps.
    no_timestamps_token_id: u32,
    /// The latest timestamp that can start the output, counted from the first.
    max_initial_timestamp_index: usize { COUNT, default usize::MAX },

    /// The strength of DRY, the penalty for extending a repeat. At least 0, which is off.
    dry_multiplier: f32 { NON_NEGATIVE, default 0.0, switches Dry },
    /// DRY grows by this factor for each further token of a repeat. At least 0; 1.75 by default.
    dry_base: f32 { NON_NEGATIVE, default 1.75 },
    /// The shortest repeat that DRY penalises extending. At least 1; 2 by default.
    dry_allowed_length: usize { POSITIVE_COUNT, default 2 },
    /// DRY sees only this many of the latest tokens. 0 turns it off.
    dry_last_n: usize { COUNT, default usize::MAX },
    /// Tokens that a repeat cannot cross, and that DRY never penalises.
    dry_breaker_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// Every token that contains one of these texts is a breaker too. Needs a vocabulary.
    /// At most 256 texts; by default a newline, `:`, `"` and `*`.
    dry_sequence_breakers: Vec<String> = impl IntoIterator<Item = impl Into<String>> => texts,

    /// Divides the logits. At least 0; 1 is off, and below 0.00001 decoding is greedy.
    temperature: f32 { NON_NEGATIVE, default 1.0, switches Temperature },
    /// The dynamic temperature of a row with no entropy. From 0 to `dynatemp_max`.
    dynatemp_min: f32 { NON_NEGATIVE, default 0.0 },
    /// The dynamic temperature of a flat row. Above 0, it replaces `temperature`.
    dynatemp_max: f32 { NON_NEGATIVE, default 0.0, switches Temperature },
    /// Bends the way from `dynatemp_min` to `dynatemp_max`. At least 0; 1 by default.
    dynatemp_exponent: f32 { NON_NEGATIVE, default 1.0 },
    /// Keeps logits within this many standard deviations of the highest. At least 0, which is off.
    top_n_sigma: f32 { NON_NEGATIVE, default 0.0, cuts TopNSigma },
    /// Keeps the likeliest tokens up to this fraction of the entropy. 0 to 1; both ends are off.
    top_h: f32 { UNIT, default 0.0, cuts TopH },
    /// Keeps this many of the most likely tokens. 0 is off.
    top_k: usize { COUNT_OR_OFF, default 0, switches TopK },
    /// Keeps the fewest most likely tokens whose probabilities add up to this. 0 to 1; 1 is off.
    top_p: f32 { UNIT, default 1.0, cuts TopP },
    /// Keeps tokens with this times the square of the highest probability. At least 0, which is off.
    top_a: f32 { NON_NEGATIVE, default 0.0, cuts TopA },
    /// Keeps tokens with at least this fraction of the highest probability. 0 to 1; 0 is off.
    min_p: f32 { UNIT, default 0.0, cuts MinP },
    /// Tail-free sampling: keeps ranks up to this fraction of the curvature. 0 to 1; 1 is off.
    tfs: f32 { UNIT, default 1.0, cuts Tfs },
    /// KoboldCpp's form of `tfs`, which looks only at the survivors and as a rule keeps one fewer.
    tfs_over_survivors: bool,
    /// As `epsilon_cutoff`, with a threshold that falls as the entropy rises. 0 to 1; 0 is off.
    eta_cutoff: f32 { UNIT, default 0.0, cuts EtaCutoff },
    /// Keeps tokens with at least this probability. 0 to 1; 0 is off.
    epsilon_cutoff: f32 { UNIT, default 0.0, cuts EpsilonCutoff },
    /// Keeps the most typical tokens whose probabilities add up to this. 0 to 1; 1 is off.
    typical_p: f32 { UNIT, default 1.0, cuts TypicalP },
    /// Draws close rivals nearer to the highest logit, and pushes the rest away. At least 0, which
    /// is off.
    smoothing_factor: f32 { NON_NEGATIVE, default 0.0, switches Smoothing },
    /// The shape of the smoothing. From 1, which is quadratic and the default, to 10.
    smoothing_curve: f32 { CURVE, default 1.0 },
    /// How often XTC removes the top choices. 0 to 1; 0 is off.
    xtc_probability: f32 { UNIT, default 0.0, switches Xtc },
    /// The probability that makes a token a top choice. 0 to 1; 0.1 by default.
    xtc_threshold: f32 { UNIT, default 0.1 },
    /// XTC does nothing at a step where it would remove one of these tokens.
    xtc_spared_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// XTC spares the stop tokens too, and with a vocabulary the newline.
    xtc_spares_ends: bool,
    /// Every truncation but top-k keeps at least this many tokens. At least 1.
    min_keep: usize { POSITIVE_COUNT, default 1 },
    /// The stages to run, in order. Those left out do not run, but greedy decoding always does.
    order: Vec<Stage> = impl IntoIterator<Item = Stage> => Vec::from_iter,
    /// Moves temperature to the end of the order.
    temperature_last: bool,

    /// The version of mirostat, which holds the surprise near a target: 1 or 2. 0 is off.
    mirostat: u8 { MIROSTAT_VERSION, default 0 },
    /// Mirostat's target surprise, in bits. At least 0; 5 by default.
    mirostat_tau: f32 { NON_NEGATIVE, default 5.0 },
    /// Mirostat's learning rate. At least 0; 0.1 by default.
    mirostat_eta: f32 { NON_NEGATIVE, default 0.1 },
    /// Mirostat measures the surprise after its cut, and not before.
    mirostat_renormalize: bool,
    /// Turns on adaptive-p, which favours tokens with about this probability. 0 to 1.
    adaptive_target: f32 { UNIT },
    /// How long adaptive-p remembers its choices. 0 to 0.99; 0.9 by default.
    adaptive_decay: f32 { DECAY, default 0.9 },

    /// Marks the text with a green list or with SynthID, as transformers does on a CPU.
    watermarking_config: WatermarkingConfig = impl Into<WatermarkingConfig> => Into::into,
    /// Marks the text by drawing with keyed noise, as vLLM does.
    watermark_config: KeyedGumbel,
    /// False turns `watermark_config` off.
    watermarking: bool,

    /// Makes the draws repeatable. Without it, each sequence gets a random seed and reports it.
    seed: Seed = impl Into<Seed> => Into::into,

    /// The sequence ends with any of these tokens.
    stop_token_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// Stop tokens can be drawn, and do not end the sequence.
    ignore_eos: bool,
    /// Stop tokens are never drawn.
    ban_eos: bool,
    /// Stop tokens are not drawn until the output has this many tokens.
    min_tokens: usize { COUNT, default 0 },
    /// Stop tokens are not drawn until the prompt and output together have this many tokens.
    min_total_tokens: usize { COUNT, default 0 },
    /// The sequence ends when the output has this many tokens. At least 1.
    max_tokens: usize { POSITIVE_COUNT, default usize::MAX },
    /// The sequence ends when the prompt and output together have this many tokens.
    /// More than the prompt has.
    max_total_tokens: usize { POSITIVE_COUNT, default usize::MAX },
    /// The sequence ends when its output's text holds one of these. Needs a vocabulary.
    stop: Vec<String> = impl IntoIterator<Item = impl Into<String>> => texts,
    /// The text keeps the stop string that ended it.
    include_stop_str_in_output: bool,
    /// Special tokens have no text, unless they are part of a marker of thinking or of a tool call.
    skip_special_tokens: bool,
    /// The sequence ends when its output ends with copies of one pattern.
    repetition_detection: RepetitionDetection,
    /// The sequence ends as a loop after this many near-certain tokens in a row. 0 is off.
    early_stop_window: usize { COUNT, default 0 },
    /// The probability above which a token is near-certain. 0 to 1; 0.99 by default.
    early_stop_threshold: f32 { UNIT, default 0.99 },

    /// Each sample carries its token's logprob and rank, and this many of the likeliest tokens.
    logprobs: TopCount = impl Into<TopCount> => Into::into,
    /// As `logprobs`, for each token of the prompt but the first. These are always raw logprobs.
    prompt_logprobs: TopCount = impl Into<TopCount> => Into::into,
    /// Turns logprobs on, and adds the values of these tokens to them.
    logprob_token_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// Which values `logprobs` gives. By default the sampler's, which is raw logprobs.
    logprobs_mode: LogprobsMode,
    /// Raw logprobs are taken after dividing by `temperature`, unless decoding is greedy.
    temp_scaled_logprobs: bool,
    /// Raw logprobs are renormalised over their `top_p` nucleus, and are −∞ outside it.
    top_p_normalized_logprobs: bool,
    /// Each sample carries the entropy of the distribution that `logprobs_mode` names.
    return_entropy: bool,
    /// Each sample carries the tokens that it was drawn among.
    return_sampling_mask: bool,

    /// How many completions to return. At least 1.
    n: usize { POSITIVE_COUNT, default 1 },
    /// How many samples to draw, of which the `n` likeliest are returned. At least `n`.
    best_of: usize { POSITIVE_COUNT },
    /// Above 1, searches with this many beams in place of drawing. At least `n`.
    beam_width: usize { POSITIVE_COUNT },
    /// A beam's score is its logprob over its length to this power. Finite; 1 by default.
    length_penalty: f32 { FINITE, default 1.0 },
    /// When a beam search ends.
    early_stopping: EarlyStopping,
    /// A beam's logprobs are normalised again after the masks and penalties.
    renormalize_logits: bool,
}

/// Something that a setting claims while it is on, and that rules out some other settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Claim {
    /// The setting chooses the token in place of the plain draw. A request can have only one such
    /// setting.
    ChoosesToken,
    /// The setting is a watermark. A request can have only one, and a layer that sets one replaces
    /// any that the layers below it set.
    Watermark,
    /// The setting cannot go with a beam search. The text is the reason that the error gives.
    NoBeams(&'static str),
}

const NO_DISTRIBUTION: &str = "a beam search draws from no distribution";

// Each row gives a parameter, its claims, and the condition under which it is on. An error names
// the parameter, and with `shown by` its value too, so a setting that holds a key must not have
// that. Where several rows conflict, the error is about the earliest ones.
claims! {
    mirostat: [ChoosesToken], when |params| params.mirostat > Some(0), shown by identity;
    adaptive_target: [ChoosesToken], when |params| params.adaptive_target.is_some(), shown by identity;
    beam_width: [ChoosesToken], when |params| params.beams().is_some(), shown by identity;
    best_of: [NoBeams("a beam search draws no samples to choose among")],
        when |params| params.best_of > Some(1), shown by identity;
    watermarking_config: [Watermark, NoBeams("a watermark needs a draw")],
        when |params| params.watermarking_config.is_some();
    watermark_config: [Watermark, ChoosesToken], when |params| params.keyed_gumbel().is_some();
    banned_strings: [NoBeams("beams cannot go back")],
        when |params| params.banned_strings.as_ref().is_some_and(|texts| !texts.is_empty());
    return_entropy: [NoBeams(NO_DISTRIBUTION)], when |params| params.return_entropy == Some(true);
    return_sampling_mask: [NoBeams(NO_DISTRIBUTION)],
        when |params| params.return_sampling_mask == Some(true);
    // A `beam_width` below `n` has an error of its own, which takes precedence over this one.
    logprobs_mode: [NoBeams(NO_DISTRIBUTION)],
        when |params| params.wants_processed_logprobs() && params.beam_width >= params.n,
        shown by LogprobsMode::name;
}

fn texts(texts: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    texts.into_iter().map(Into::into).collect()
}

impl SamplingParams {
    /// Starts from parameters that are all unset.
    ///
    /// ```
    /// # use sampling_params::SamplingParams;
    /// let params = SamplingParams::builder().temperature(0.8).top_k(40).seed(7).build()?;
    /// assert_eq!(params.top_k, Some(40));
    /// # Ok::<(), sampling_params::ParamsError>(())
    /// ```
    pub fn builder() -> ParamsBuilder {
        ParamsBuilder::default()
    }
}

/// Builds validated [`SamplingParams`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ParamsBuilder {
    params: SamplingParams,
}

impl ParamsBuilder {
    /// The parameters.
    ///
    /// # Errors
    ///
    /// As [`SamplingParams::validate`].
    pub fn build(self) -> Result<SamplingParams, ParamsError> {
        self.params.validate()?;
        Ok(self.params)
    }
}
