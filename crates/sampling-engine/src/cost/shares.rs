//! What each setting adds to the cost of a request. A setting that is off declares nothing.
//!
//! Each factor is the work or the bytes for one token or one entry. It has been measured with the CPU kernel on the worst
//! rows that we know of, and rounded up. `cargo bench --bench limits` prints the estimates beside what requests take.

use sampling_params::{SamplingParams, WatermarkingConfig};

use super::{Share, Workload, stages};

/// The work that is kept free for masks. It covers one mask that is at its budgets of both work and fuel.
const GRAMMAR_WORK: usize = 30_000_000;
/// The memory that the budgets let a grammar's lexer grow by, with some to spare.
const LEXER_BYTES: usize = 14 << 20;

/// A list of shares, each with the parameter that an error names.
type Shares = Vec<(&'static str, Share)>;

/// Returns the shares of all the request's settings.
pub(super) fn of(workload: &Workload<'_>) -> Shares {
    let stages::StageShares { mut shares, survivors } = stages::of(workload);
    shares.push(of_samples(workload));
    add_whole_row_settings(workload, &mut shares);
    add_lists(workload, &mut shares);
    add_words(workload, &mut shares);
    add_ngrams(workload, &mut shares);
    add_texts(workload, &mut shares);
    add_grammars(workload, &mut shares);
    add_watermarks(workload, survivors, &mut shares);
    add_reports(workload, survivors, &mut shares);
    shares
}

fn len_of<T>(list: &Option<Vec<T>>) -> usize {
    list.as_ref().map_or(0, Vec::len)
}

fn bytes_of(texts: &Option<Vec<String>>) -> usize {
    texts.iter().flatten().map(String::len).sum()
}

/// The plain draw, and what a sequence keeps of each token. A beam also lists its candidates.
fn of_samples(workload: &Workload<'_>) -> (&'static str, Share) {
    let (field, count) = workload.samples();
    let is_beam = workload.params.beams().is_some();
    let candidates = if is_beam { 2 * count + len_of(&workload.params.stop_token_ids) } else { 0 };
    let bytes_for_token = if workload.has_markup { 320 } else { 100 };
    let share = Share {
        row_work: workload.vocab_size() / if is_beam { 4 } else { 8 },
        sample_work: 5_000 + 120 * candidates,
        sample_bytes: bytes_for_token * workload.output_len() + 64 * candidates,
        // Each thread has room for a few numbers for each token of a row.
        request_bytes: 48 * workload.vocab_size() + 24 * workload.prompt.len(),
        ..Share::default()
    };
    (field, share)
}

fn add_whole_row_settings(workload: &Workload<'_>, shares: &mut Shares) {
    let params = workload.params;
    let vocab_size = workload.vocab_size();
    for (field, is_on, row_work) in [
        ("guidance_scale", params.filled().guidance_scale != 1.0, 2 * vocab_size),
        ("remove_invalid_values", params.remove_invalid_values == Some(true), vocab_size / 4),
        ("return_timestamps", params.return_timestamps == Some(true), 3 * vocab_size),
        ("early_stop_window", params.filled().early_stop_window > 0, vocab_size / 4),
    ] {
        if is_on {
            shares.push((field, Share { row_work, ..Share::default() }));
        }
    }
}

/// The lists of ids and of biases. Each is given with the work on a row and on the calling thread, and the bytes, for one entry.
fn add_lists(workload: &Workload<'_>, shares: &mut Shares) {
    let params = workload.params;
    let bias_count = params.logit_bias.as_ref().map_or(0, |biases| biases.len());
    for (field, len, row_work, sample_work, bytes) in [
        ("logit_bias", bias_count, 7, 0, 130),
        ("allowed_token_ids", len_of(&params.allowed_token_ids), 3, 0, 60),
        ("banned_token_ids", len_of(&params.banned_token_ids), 3, 0, 70),
        ("begin_banned_token_ids", len_of(&params.begin_banned_token_ids), 0, 3, 60),
        ("stop_token_ids", len_of(&params.stop_token_ids), 0, 3, 70),
        ("dry_breaker_ids", len_of(&params.dry_breaker_ids), 0, 0, 60),
        ("xtc_spared_ids", len_of(&params.xtc_spared_ids), 0, 0, 60),
        ("encoder_input_ids", len_of(&params.encoder_input_ids), 0, 0, 60),
        ("negative_prompt_ids", len_of(&params.negative_prompt_ids), 0, 0, 60),
        ("negative_prompt", params.negative_prompt.as_ref().map_or(0, String::len), 0, 0, 16),
    ] {
        let share = Share {
            row_work: row_work * len,
            sample_work: sample_work * len,
            request_bytes: bytes * len,
            ..Share::default()
        };
        shares.push((field, share));
    }
    // A step that adds bans to long lists keeps them as a bitmask.
    let (field, _) = workload.samples();
    shares.push((field, Share { sample_bytes: workload.vocab_size() / 8, ..Share::default() }));
}

/// The words of several tokens. The history can complete all of them at once.
fn add_words(workload: &Workload<'_>, shares: &mut Shares) {
    let params = workload.params;
    let bans = |field: &'static str, word_count: usize, id_count: usize| {
        let share = Share {
            row_work: 2 * word_count,
            sample_work: 2 * (word_count + id_count),
            request_bytes: 140 * word_count + 50 * id_count,
            ..Share::default()
        };
        (field, share)
    };
    let id_count = params.bad_words_ids.iter().flatten().map(Vec::len).sum();
    shares.push(bans("bad_words_ids", len_of(&params.bad_words_ids), id_count));
    // Each text is encoded twice, and as a rule has a token for every few bytes.
    shares.push(bans("bad_words", 2 * len_of(&params.bad_words), bytes_of(&params.bad_words) / 2));

    let Some(words) = &params.sequence_bias else { return };
    let (field, mut share) =
        bans("sequence_bias", words.len(), words.iter().map(|(ids, _)| ids.len()).sum());
    share.request_bytes += 140 * words.len();
    // A bias is no ban, so a step that has one merges all its biases and bans into a list for each sample.
    if words.iter().any(|(ids, _)| ids.len() > 1) {
        let merged = words.len() + most_biased(params, workload);
        share.sample_work += 30 * merged;
        share.sample_bytes = 16 * merged.min(workload.vocab_size());
    }
    shares.push((field, share));
}

/// The most entries that the settings other than `sequence_bias` can put into the biases of one step.
fn most_biased(params: &SamplingParams, workload: &Workload<'_>) -> usize {
    let filled = params.filled();
    let has_ngrams = filled.no_repeat_ngram_size > 0 || filled.encoder_no_repeat_ngram_size > 0;
    let of_ngrams =
        if has_ngrams { workload.history_len() + len_of(&params.encoder_input_ids) } else { 0 };
    let of_words = len_of(&params.bad_words_ids) + 2 * len_of(&params.bad_words);
    let of_lists = len_of(&params.stop_token_ids) + len_of(&params.begin_banned_token_ids);
    workload.plans[0].bias.len() + of_ngrams + of_words + of_lists
}

fn add_ngrams(workload: &Workload<'_>, shares: &mut Shares) {
    let params = workload.params;
    let search = |len: usize| Share { row_work: len, sample_work: 7 * len, ..Share::default() };
    match params.filled().no_repeat_ngram_size {
        0 => {}
        1 => {
            let count = workload.distinct_count();
            shares.push((
                "no_repeat_ngram_size",
                Share { sample_bytes: 32 * count, ..search(count) },
            ));
        }
        _ => shares.push(("no_repeat_ngram_size", search(workload.history_len()))),
    }
    if params.filled().encoder_no_repeat_ngram_size > 0 {
        let source_len = params.encoder_input_ids.as_ref().map_or(workload.prompt.len(), Vec::len);
        shares.push(("encoder_no_repeat_ngram_size", search(source_len)));
    }
}

/// The stop strings and the banned strings. A step looks again at the text that it holds back for them.
fn add_texts(workload: &Workload<'_>, shares: &mut Shares) {
    let params = workload.params;
    let longest =
        |texts: &Option<Vec<String>>| texts.iter().flatten().map(String::len).max().unwrap_or(0);
    let held = longest(&params.stop);
    let sample_work = 20 * len_of(&params.stop)
        + 2 * bytes_of(&params.stop)
        + 20 * held
        + held.saturating_mul(held) / 64;
    shares.push(("stop", Share { sample_work, ..Share::default() }));

    if len_of(&params.banned_strings) > 0 {
        let share = Share {
            sample_work: 20 * longest(&params.banned_strings),
            sample_bytes: 64 * workload.output_len(),
            request_bytes: 100 * bytes_of(&params.banned_strings),
            ..Share::default()
        };
        shares.push(("banned_strings", share));
    }
}

/// The grammar of the answer and that of the tools. Only one of them makes a sample's mask at any step.
fn add_grammars(workload: &Workload<'_>, shares: &mut Shares) {
    let params = workload.params;
    let tools = params.tools.as_ref().map(|tools| ("tools", tools.as_str().len()));
    let grammars = params.grammars().map(|grammar| (grammar.field(), grammar.bytes())).chain(tools);
    for (index, (field, len)) in grammars.enumerate() {
        let mut share = Share { request_bytes: LEXER_BYTES + 60 * len, ..Share::default() };
        if index == 0 {
            share.metered_work = GRAMMAR_WORK;
            share.row_work = workload.vocab_size() / 8;
            // Each mask decides for each stop token whether the output can end with it.
            share.sample_work = 150 * len_of(&params.stop_token_ids);
            share.sample_bytes = workload.vocab_size() / 4 + 100 * workload.output_len();
        }
        shares.push((field, share));
    }
}

fn add_watermarks(workload: &Workload<'_>, survivors: usize, shares: &mut Shares) {
    let params = workload.params;
    match &params.watermarking_config {
        Some(WatermarkingConfig::SynthId(config)) => {
            let contexts = config.context_history_size.min(workload.output_len());
            let share = Share {
                row_work: (6 + 6 * config.keys.len()) * survivors,
                sample_work: 2 * contexts * config.ngram_len,
                request_bytes: config.sampling_table_size / 8 + 48 * survivors,
                ..Share::default()
            };
            shares.push(("watermarking_config", share));
        }
        Some(_) => {
            // A green list is a shuffle of the whole vocabulary, however few tokens survive.
            let share = Share {
                row_work: 4 * workload.vocab_size(),
                sample_bytes: workload.vocab_size() / 8,
                ..Share::default()
            };
            shares.push(("watermarking_config", share));
        }
        None => {}
    }
    if let Some(config) = params.keyed_gumbel() {
        let contexts = config
            .deduplicate_contexts_max_history
            .unwrap_or(usize::MAX)
            .min(workload.history_len());
        let sample_work = contexts * (1 + config.context_width / 8);
        shares.push((
            "watermark_config",
            Share { row_work: 32 * survivors, sample_work, ..Share::default() },
        ));
    }
}

/// What a request wants to know about its tokens. A group keeps the logprobs of all of them.
fn add_reports(workload: &Workload<'_>, survivors: usize, shares: &mut Shares) {
    let params = workload.params;
    let vocab_size = workload.vocab_size();
    if params.wants_logprobs() || params.best_of.is_some() {
        let listed = params.logprobs.map_or(0, |top| top.within(vocab_size))
            + len_of(&params.logprob_token_ids);
        let for_nucleus =
            if params.top_p_normalized_logprobs == Some(true) { 2 * vocab_size } else { 0 };
        let share = Share {
            row_work: vocab_size / 4 + for_nucleus + 100 * listed,
            sample_bytes: (120 + 8 * listed) * workload.output_len(),
            ..Share::default()
        };
        shares.push(("logprobs", share));
    }
    if params.return_entropy == Some(true) {
        shares.push(("return_entropy", Share { row_work: vocab_size / 4, ..Share::default() }));
    }
    if params.return_sampling_mask == Some(true) {
        let share = Share { row_work: survivors, sample_bytes: 4 * survivors, ..Share::default() };
        shares.push(("return_sampling_mask", share));
    }
}
