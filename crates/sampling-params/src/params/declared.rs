//! Every stage and every parameter, each declared once, and which settings exclude each other.

use std::collections::BTreeMap;
use std::convert::identity;

use super::field::{Field, read_nullable};
use super::json::{JsonSchema, JsonText};
use super::macros::{claims, parameters, stages};
use super::modes::{EarlyStopping, LogprobsMode, Seed, TopCount};
use super::range::{self, Range};
use super::repetition::RepetitionDetection;
use super::tools::ToolChoice;
use super::watermarks::{KeyedGumbel, WatermarkingConfig};
use crate::ParamsError;
use crate::document::value::Value;

stages! {
    /// The repetition, frequency and presence penalties lower the logits of tokens in the history.
    Penalties = "penalties",
    /// The "don't repeat yourself" penalty lowers the logits of tokens that would extend a repeat.
    Dry = "dry",
    /// The temperature, fixed or dynamic, divides the logits. Near zero it is greedy decoding.
    Temperature = "temperature",
    /// Top-nσ keeps the logits within some standard deviations of the highest.
    TopNSigma = "top_n_sigma",
    /// Top-h keeps the likeliest tokens up to a fraction of the entropy.
    TopH = "top_h",
    /// Top-k keeps a fixed number of the likeliest tokens.
    TopK = "top_k",
    /// Top-p, or nucleus sampling, keeps the likeliest tokens up to a total probability.
    TopP = "top_p",
    /// Top-a keeps the tokens above a multiple of the square of the highest probability.
    TopA = "top_a",
    /// Min-p keeps the tokens above a fraction of the highest probability.
    MinP = "min_p",
    /// Tail-free sampling cuts where the curve of the sorted probabilities flattens.
    Tfs = "tfs",
    /// The η cutoff keeps the tokens above a probability that falls as the entropy rises.
    EtaCutoff = "eta_cutoff",
    /// The ε cutoff keeps the tokens above a fixed probability.
    EpsilonCutoff = "epsilon_cutoff",
    /// Locally typical sampling keeps the tokens whose surprise is nearest to the entropy.
    TypicalP = "typical_p",
    /// Quadratic and cubic smoothing reshape each logit's distance from the highest.
    Smoothing = "smoothing",
    /// "Exclude top choices" sometimes removes the likeliest tokens.
    Xtc = "xtc",
}

// Each row is `name: type`, which becomes a field, a key and a method of the builder.
//
// A number is followed by braces that hold its range, a constant of the `range` module, and then
// any of these clauses:
// - `default X` gives the value that counts when the parameter is not set.
// - `switches S` says that the parameter turns stage S on, so turning S off unsets it.
// - `cuts S` says that the parameter is the one number of the truncation S, which is off at the
//   default.
//
// A final `= argument => conversion` gives the builder's method a handier argument than the field's
// type.
parameters! {
    /// The scale of classifier-free guidance, which moves the logprobs to this many times their
    /// distance from the logprobs after a negative prompt. The caller supplies that second row. The
    /// scale must be finite, and 1 is off.
    guidance_scale: f32 { FINITE, default 1.0 },
    /// The tokens of the negative prompt for guidance. There must be at least one. By default the
    /// negative prompt is the prompt's last token.
    negative_prompt_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// The negative prompt for guidance, as text in place of `negative_prompt_ids`. It needs a
    /// vocabulary.
    negative_prompt: String = impl Into<String> => Into::into,
    /// Turns a logit of NaN into 0, and an infinite one into the nearest finite number.
    remove_invalid_values: bool,

    /// Only these tokens can be drawn. The list must have at least one id.
    allowed_token_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// These tokens are never drawn.
    banned_token_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// Each bias is added to its token's logit. A bias must be finite, or −∞ to ban the token.
    logit_bias: BTreeMap<u32, f32> = impl IntoIterator<Item = (u32, f32)> => BTreeMap::from_iter,
    /// Each bias is added to the last token of its list, if the history ends with the list's other
    /// tokens. If two entries have the same list, the later one counts.
    sequence_bias: Vec<(Vec<u32>, f32)> = impl IntoIterator<Item = (Vec<u32>, f32)> => Vec::from_iter,
    /// These token sequences are never completed. None of them may be empty.
    bad_words_ids: Vec<Vec<u32>> = impl IntoIterator<Item = Vec<u32>> => Vec::from_iter,
    /// The tokens of these texts, with and without a leading space, are never completed. The
    /// setting needs a vocabulary.
    bad_words: Vec<String> = impl IntoIterator<Item = impl Into<String>> => texts,
    /// A word of `bad_words` that starts in the prompt is not banned.
    bad_words_in_output_only: bool,
    /// The output never holds these texts, in any letter case and however they are tokenised. When
    /// one appears, the sequence goes back to where it starts. The setting needs a vocabulary.
    banned_strings: Vec<String> = impl IntoIterator<Item = impl Into<String>> => texts,
    /// The source that `encoder_no_repeat_ngram_size` and `encoder_repetition_penalty` read. By
    /// default it is the prompt.
    encoder_input_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// No run of this many tokens of the source is repeated. 0 is off.
    encoder_no_repeat_ngram_size: usize { COUNT, default 0 },
    /// No run of this many tokens occurs twice in the prompt and output. 0 is off.
    no_repeat_ngram_size: usize { COUNT, default 0 },
    /// These tokens cannot start the output or, with a forced first token, follow that.
    begin_banned_token_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// The output starts with this token.
    forced_first_token_id: u32,
    /// This token is forced at the last position that `max_tokens` and `max_total_tokens` allow.
    forced_last_token_id: u32,

    /// The output is JSON that fits this schema, and `{}` allows any JSON. This setting and the
    /// other grammars need a vocabulary and the engine's `guided` feature.
    json_schema: JsonSchema = impl Into<JsonSchema> => Into::into,
    /// In the JSON Schema of `json_schema` or of a tool, an object with `properties` has no others
    /// unless its `additionalProperties` allows them.
    closed_objects: bool,
    /// The whole output matches this regular expression.
    regex: String = impl Into<String> => Into::into,
    /// The output is one of these texts.
    choice: Vec<String> = impl IntoIterator<Item = impl Into<String>> => texts,
    /// The output follows this grammar, which is written in GBNF, in llguidance's form of Lark, or
    /// as llguidance's JSON list of grammars.
    grammar: String = impl Into<String> => Into::into,
    /// The output follows this structural tag, in the form of vLLM or of xgrammar.
    structural_tag: JsonText = impl Into<JsonText> => Into::into,
    /// The output is free until one of these regular expressions matches. The grammar then applies
    /// from the start of the first group of the match that is not empty, or else from the start of
    /// the match.
    grammar_triggers: Vec<String> = impl IntoIterator<Item = impl Into<String>> => texts,
    /// The functions that the model can call, as the list in OpenAI's requests. The sampler needs
    /// the model's call format.
    tools: JsonText = impl Into<JsonText> => Into::into,
    /// Says whether the model must, may or must not call one of the `tools`, and which of them. By
    /// default it may call any.
    tool_choice: ToolChoice,
    /// Says whether the model can call several tools in one output. By default it can.
    parallel_tool_calls: bool,
    /// The text that opens the model's thinking, in the prompt or at the start of the output. If an
    /// end of the thinking is set and this is not, the output always starts as thinking. The
    /// setting needs a vocabulary.
    reasoning_start: String = impl Into<String> => Into::into,
    /// The output starts with free thinking, which ends when these tokens occur in a row. The
    /// grammar applies to what follows them.
    reasoning_end_token_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// The text that ends the model's thinking, whichever tokens spell it. It takes the place of
    /// `reasoning_end_token_ids`, and needs a vocabulary.
    reasoning_end: String = impl Into<String> => Into::into,
    /// The end of the thinking is forced once the output has this many tokens of thinking. All of its
    /// thinking counts, in however many blocks.
    thinking_budget: usize { COUNT, default usize::MAX },
    /// This text is forced before the end marker when `thinking_budget` or `repetition_detection`
    /// cuts the thinking short. An empty text means none, and any other needs a vocabulary.
    thinking_budget_message: String = impl Into<String> => Into::into,
    /// The stages' numbers that are different in the answer than in the thinking.
    answer_settings: AnswerSettings = impl Into<AnswerSettings> => Into::into,

    /// Divides the positive logits and multiplies the negative logits of tokens in the prompt or
    /// output. It must be above 0, and 1 is off.
    repetition_penalty: f32 { POSITIVE, default 1.0, switches Penalties },
    /// This amount is subtracted from a token's logit for each time that the token is in the
    /// output. 0 is off.
    frequency_penalty: f32 { FINITE, default 0.0, switches Penalties },
    /// This amount is subtracted once from the logit of each token that is in the output. 0 is off.
    presence_penalty: f32 { FINITE, default 0.0, switches Penalties },
    /// The penalties see only this many of the latest tokens. 0 turns them off.
    penalty_last_n: usize { COUNT, default usize::MAX },
    /// The frequency and presence penalties count the prompt too.
    penalize_prompt: bool,
    /// Scales how far `repetition_penalty` is from 1, for tokens that are only in the older half of
    /// the window. The slope is from 0 to 1, and 1 is off.
    penalty_slope: f32 { UNIT, default 1.0 },
    /// Multiplies the positive logits and divides the negative logits of the tokens in
    /// `encoder_input_ids`, or else in the prompt. It must be above 0, and 1 is off.
    encoder_repetition_penalty: f32 { POSITIVE, default 1.0 },
    /// A pair `(start, factor)` that makes a long output likelier to end. At `n` tokens past the
    /// start, a stop token's logit rises by its magnitude times factorⁿ − 1.
    exponential_decay_length_penalty: (usize, f32),

    /// Turns on Whisper's rules for timestamps. They need `no_timestamps_token_id` and exactly one
    /// stop token.
    return_timestamps: bool,
    /// The id of Whisper's "no timestamps" token. Every id above it is a timestamp.
    no_timestamps_token_id: u32,
    /// The latest timestamp that can start the output, counted from the first timestamp token.
    max_initial_timestamp_index: usize { COUNT, default usize::MAX },

    /// The strength of DRY, the penalty for extending a repeat. It must be at least 0, and 0 is
    /// off.
    dry_multiplier: f32 { NON_NEGATIVE, default 0.0, switches Dry },
    /// DRY's penalty grows by this factor for each further token of a repeat. It must be at least
    /// 0, and is 1.75 by default.
    dry_base: f32 { NON_NEGATIVE, default 1.75 },
    /// DRY penalises extending a repeat that has at least this many tokens. The length must be at
    /// least 1, and is 2 by default.
    dry_allowed_length: usize { POSITIVE_COUNT, default 2 },
    /// DRY sees only this many of the latest tokens. 0 turns it off.
    dry_last_n: usize { COUNT, default usize::MAX },
    /// These tokens are DRY's breakers: a repeat cannot cross them, and DRY never penalises them.
    dry_breaker_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// Every token that contains one of these texts is a breaker for DRY, like those in
    /// `dry_breaker_ids`. The setting needs a vocabulary, and takes at most 256 texts. By default
    /// they are a newline, `:`, `"` and `*`.
    dry_sequence_breakers: Vec<String> = impl IntoIterator<Item = impl Into<String>> => texts,

    /// Divides the logits. It must be at least 0. A temperature of 1 is off, and below 0.00001
    /// decoding is greedy.
    temperature: f32 { NON_NEGATIVE, default 1.0, switches Temperature },
    /// The dynamic temperature of a row with no entropy. It is from 0 to `dynatemp_max`.
    dynatemp_min: f32 { NON_NEGATIVE, default 0.0 },
    /// The dynamic temperature of a flat row. Above 0, it turns the dynamic temperature on, which
    /// replaces `temperature`.
    dynatemp_max: f32 { NON_NEGATIVE, default 0.0, switches Temperature },
    /// The dynamic temperature goes from `dynatemp_min` to `dynatemp_max` with this power of the
    /// row's relative entropy. It must be at least 0, and is 1 by default.
    dynatemp_exponent: f32 { NON_NEGATIVE, default 1.0 },
    /// Keeps the logits within this many standard deviations of the highest. It must be at least 0,
    /// and 0 is off.
    top_n_sigma: f32 { NON_NEGATIVE, default 0.0, cuts TopNSigma },
    /// Keeps the likeliest tokens up to this fraction of the entropy. It is from 0 to 1, and both
    /// ends are off.
    top_h: f32 { UNIT, default 0.0, cuts TopH },
    /// Keeps this many of the most likely tokens. 0 is off.
    top_k: usize { COUNT_OR_OFF, default 0, switches TopK },
    /// Keeps the fewest most likely tokens whose probabilities add up to this. It is from 0 to 1,
    /// and 1 is off.
    top_p: f32 { UNIT, default 1.0, cuts TopP },
    /// Keeps the tokens whose probability is at least this times the square of the highest. It must
    /// be at least 0, and 0 is off.
    top_a: f32 { NON_NEGATIVE, default 0.0, cuts TopA },
    /// Keeps the tokens with at least this fraction of the highest probability. It is from 0 to 1,
    /// and 0 is off.
    min_p: f32 { UNIT, default 0.0, cuts MinP },
    /// Tail-free sampling keeps the ranks up to this fraction of the curvature of the sorted
    /// probabilities. It is from 0 to 1, and 1 is off.
    tfs: f32 { UNIT, default 1.0, cuts Tfs },
    /// Uses KoboldCpp's form of `tfs`, which looks only at the tokens that earlier stages have
    /// left, and as a rule keeps one fewer.
    tfs_over_survivors: bool,
    /// Keeps the tokens with a probability of at least min(η, √η · exp(−entropy)), where η is this
    /// value. It is from 0 to 1, and 0 is off.
    eta_cutoff: f32 { UNIT, default 0.0, cuts EtaCutoff },
    /// Keeps the tokens with at least this probability. It is from 0 to 1, and 0 is off.
    epsilon_cutoff: f32 { UNIT, default 0.0, cuts EpsilonCutoff },
    /// Keeps the most typical tokens whose probabilities add up to this. It is from 0 to 1, and 1
    /// is off.
    typical_p: f32 { UNIT, default 1.0, cuts TypicalP },
    /// The strength of smoothing, which draws close rivals nearer to the highest logit and pushes
    /// the rest away. It must be at least 0, and 0 is off.
    smoothing_factor: f32 { NON_NEGATIVE, default 0.0, switches Smoothing },
    /// The shape of the smoothing, from 1 to 10. The default is 1, which is quadratic.
    smoothing_curve: f32 { CURVE, default 1.0 },
    /// The share of the steps at which XTC removes the top choices. It is from 0 to 1, and 0 is
    /// off.
    xtc_probability: f32 { UNIT, default 0.0, switches Xtc },
    /// XTC counts a token with at least this probability as a top choice. It is from 0 to 1, and
    /// 0.1 by default.
    xtc_threshold: f32 { UNIT, default 0.1 },
    /// XTC does nothing at a step where it would remove one of these tokens.
    xtc_spared_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// XTC does nothing at a step where it would remove a stop token or, if there is a vocabulary,
    /// the newline.
    xtc_spares_ends: bool,
    /// Every truncation but top-k keeps at least this many tokens. It must be at least 1.
    min_keep: usize { POSITIVE_COUNT, default 1 },
    /// The stages to run, in order. A stage that is left out does not run, but greedy decoding
    /// always does.
    order: Vec<Stage> = impl IntoIterator<Item = Stage> => Vec::from_iter,
    /// Moves temperature to the end of the order.
    temperature_last: bool,

    /// The version of [mirostat](https://arxiv.org/abs/2007.14966), which holds the surprise near a
    /// target. The versions are 1 and 2, and 0 is off.
    mirostat: u8 { MIROSTAT_VERSION, default 0 },
    /// Mirostat's target surprise, in bits. It must be at least 0, and is 5 by default.
    mirostat_tau: f32 { NON_NEGATIVE, default 5.0 },
    /// Mirostat's learning rate. It must be at least 0, and is 0.1 by default.
    mirostat_eta: f32 { NON_NEGATIVE, default 0.1 },
    /// Mirostat measures the surprise after its cut, and not before.
    mirostat_renormalize: bool,
    /// Turns on adaptive-p, which favours tokens with about this probability. It is from 0 to 1.
    adaptive_target: f32 { UNIT },
    /// The weight that adaptive-p's past choices keep at each step. It is from 0 to 0.99, and 0.9
    /// by default.
    adaptive_decay: f32 { DECAY, default 0.9 },

    /// Marks the text with a green list or with SynthID, as transformers does on a CPU.
    watermarking_config: WatermarkingConfig = impl Into<WatermarkingConfig> => Into::into,
    /// Marks the text by drawing with keyed noise, as vLLM does.
    watermark_config: KeyedGumbel,
    /// Setting this to `false` turns `watermark_config` off.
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
    /// The sequence ends when the output has this many tokens. The limit must be at least 1.
    max_tokens: usize { POSITIVE_COUNT, default usize::MAX },
    /// The sequence ends when the prompt and output together have this many tokens. The limit must
    /// be above the prompt's length.
    max_total_tokens: usize { POSITIVE_COUNT, default usize::MAX },
    /// The sequence ends when its output's text holds one of these texts. The setting needs a
    /// vocabulary.
    stop: Vec<String> = impl IntoIterator<Item = impl Into<String>> => texts,
    /// The output's text keeps the stop string that ended it.
    include_stop_str_in_output: bool,
    /// Special tokens have no text, unless they are part of a marker of thinking or of a tool call.
    skip_special_tokens: bool,
    /// The sequence ends when its output ends with copies of one pattern. While the model thinks,
    /// the copies end only the thinking: its end marker is forced, and the answer follows.
    repetition_detection: RepetitionDetection,
    /// The sequence ends as a loop after this many near-certain tokens in a row. 0 is off.
    early_stop_window: usize { COUNT, default 0 },
    /// A token above this probability counts as near-certain for `early_stop_window`. It is from 0
    /// to 1, and 0.99 by default.
    early_stop_threshold: f32 { UNIT, default 0.99 },

    /// Each sample carries its token's logprob and rank, and this many of the likeliest tokens.
    logprobs: TopCount = impl Into<TopCount> => Into::into,
    /// Each token of the prompt but the first gets its logprob and rank, and this many of the
    /// likeliest tokens. These values are always raw logprobs.
    prompt_logprobs: TopCount = impl Into<TopCount> => Into::into,
    /// Each sample's logprobs also hold the values of these tokens. Listing any turns logprobs on.
    logprob_token_ids: Vec<u32> = impl IntoIterator<Item = u32> => Vec::from_iter,
    /// Chooses which values `logprobs` gives. By default the sampler's mode applies, which is raw
    /// logprobs unless the sampler was built with another.
    logprobs_mode: LogprobsMode,
    /// Raw logprobs are taken after dividing by `temperature`, unless decoding is greedy.
    temp_scaled_logprobs: bool,
    /// Raw logprobs are renormalised over their `top_p` nucleus, and are −∞ outside it.
    top_p_normalized_logprobs: bool,
    /// Each sample carries the entropy of the distribution that `logprobs_mode` names.
    return_entropy: bool,
    /// Each sample carries the tokens that it was drawn among.
    return_sampling_mask: bool,

    /// The number of completions to return. It must be at least 1.
    n: usize { POSITIVE_COUNT, default 1 },
    /// The number of samples to draw, of which the `n` likeliest are returned. It must be at least
    /// `n`.
    best_of: usize { POSITIVE_COUNT },
    /// Above 1, a search with this many beams takes the place of drawing. The search needs at least
    /// `n` beams.
    beam_width: usize { POSITIVE_COUNT },
    /// A beam's score is its logprob divided by its length to this power. The power must be finite,
    /// and is 1 by default.
    length_penalty: f32 { FINITE, default 1.0 },
    /// The rule for when a beam search ends.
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

/// Other values for the answer than for the thinking. A document writes them as a map of native
/// names.
///
/// Only the stages' numbers can differ: those of the temperature, the truncations, smoothing and XTC,
/// `min_keep`, the three penalties, `dry_multiplier`, `dry_base` and `dry_allowed_length`. Validation
/// refuses any other parameter. The answer takes whatever is not set here from the request.
///
/// ```
/// # use sampling_params::{Dialect, SamplingParams};
/// let cooler = SamplingParams::builder().temperature(0.2).build()?;
/// let built = SamplingParams::builder().top_p(0.9).answer_settings(cooler).build()?;
/// let text = r#"{"top_p": 0.9, "answer_settings": {"temperature": 0.2}}"#;
/// assert_eq!(SamplingParams::parse(text, Dialect::Native)?.params, built);
/// # Ok::<(), sampling_params::ParamsError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AnswerSettings(pub(super) Box<SamplingParams>);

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
    answer_settings: [NoBeams("all beams are scored by the same settings")],
        when |params| params.answer_values().is_some();
    return_entropy: [NoBeams(NO_DISTRIBUTION)], when |params| params.return_entropy == Some(true);
    return_sampling_mask: [NoBeams(NO_DISTRIBUTION)],
        when |params| params.return_sampling_mask == Some(true);
    // A `beam_width` below `n` has an error of its own, which takes precedence over this one.
    logprobs_mode: [NoBeams(NO_DISTRIBUTION)],
        when |params| params.wants_processed_logprobs() && params.beam_width >= params.n,
        shown by LogprobsMode::name;
}

/// Collects the argument of a builder's method that takes a list of texts.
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
    /// Validates the parameters and returns them.
    ///
    /// # Errors
    ///
    /// Fails if a value is out of range, two settings exclude each other, or `order` lists a stage
    /// twice. These are the checks of [`SamplingParams::validate`].
    pub fn build(self) -> Result<SamplingParams, ParamsError> {
        self.params.validate()?;
        Ok(self.params)
    }
}
