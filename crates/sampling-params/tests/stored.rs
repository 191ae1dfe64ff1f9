//! Stored parameters open whole. The files in `stored/` are what users hold: never edit them.

use sampling_params::{
    ContextScope, Dialect, EarlyStopping, GreenList, KeyedGumbel, LogprobsMode,
    RepetitionDetection, SamplingParams, Seed, Stage, SynthId, ToolChoice, TopCount,
};
use serde::{Deserialize, Serialize};

const EVERY_FIELD: &str = include_str!("stored/every-field.json");

fn every_field() -> SamplingParams {
    SamplingParams::builder()
        .allowed_token_ids([1, 2, 3])
        .banned_token_ids([2])
        .logit_bias([(1, -1.5), (3, f32::NEG_INFINITY)])
        .repetition_penalty(1.1)
        .frequency_penalty(0.2)
        .presence_penalty(-0.3)
        .penalty_last_n(64)
        .penalize_prompt(true)
        .temperature(0.8)
        .top_k(40)
        .top_p(0.95)
        .min_p(0.05)
        .min_keep(2)
        .order([Stage::TopK, Stage::Temperature, Stage::TopP, Stage::MinP, Stage::Penalties])
        .temperature_last(false)
        .seed(u64::MAX - 1)
        .stop_token_ids([0])
        .max_tokens(100)
        .max_total_tokens(2048)
        .build()
        .unwrap()
}

#[test]
fn stored_json_opens_whole() {
    assert_eq!(serde_json::from_str::<SamplingParams>(EVERY_FIELD).unwrap(), every_field());
    assert_eq!(SamplingParams::parse(EVERY_FIELD, Dialect::Native).unwrap().params, every_field());
}

#[test]
fn every_mask_stage_and_selector_opens_whole_and_is_written_back() {
    let stored = include_str!("stored/every-sampler.json");
    #[rustfmt::skip]
    let params = SamplingParams::builder()
        .bad_words_ids([vec![1], vec![2, 3]]).bad_words(["né"]).no_repeat_ngram_size(3)
        .begin_banned_token_ids([4]).forced_first_token_id(5).forced_last_token_id(6)
        .dry_multiplier(0.8).dry_base(1.5).dry_allowed_length(4).dry_last_n(512)
        .dry_breaker_ids([7]).dry_sequence_breakers(["\n", "\""])
        .dynatemp_min(0.5).dynatemp_max(1.25).dynatemp_exponent(2.0)
        .top_n_sigma(1.75).top_h(0.4).top_a(0.2).tfs(0.97).eta_cutoff(0.0009).epsilon_cutoff(0.0003)
        .typical_p(0.9).smoothing_factor(0.3).smoothing_curve(4.3)
        .xtc_probability(0.6).xtc_threshold(0.15)
        .mirostat(0).mirostat_tau(4.0).mirostat_eta(0.25).mirostat_renormalize(true)
        .adaptive_target(0.55).adaptive_decay(0.85)
        .ignore_eos(true).ban_eos(false).min_tokens(8).min_total_tokens(9)
        .build().unwrap();
    assert_eq!(serde_json::from_str::<SamplingParams>(stored).unwrap(), params);
    assert_eq!(
        serde_json::to_value(&params).unwrap(),
        serde_json::from_str::<serde_json::Value>(stored).unwrap()
    );
    assert_eq!(
        postcard::from_bytes::<SamplingParams>(&postcard::to_allocvec(&params).unwrap()).unwrap(),
        params
    );
    let toml = toml::to_string(&params).unwrap();
    assert_eq!(SamplingParams::parse(&toml, Dialect::Native).unwrap().params, params);
}

#[test]
fn every_stop_logprob_and_group_setting_opens_whole_and_is_written_back() {
    let stored: serde_json::Value =
        serde_json::from_str(include_str!("stored/every-output.json")).unwrap();
    #[rustfmt::skip]
    let params = SamplingParams::builder()
        .stop(["\n\n", "é"]).include_stop_str_in_output(true).early_stop_window(50).early_stop_threshold(0.95)
        .logprobs(TopCount::All).prompt_logprobs(2).logprob_token_ids([4, 1])
        .logprobs_mode(LogprobsMode::RawLogits).temp_scaled_logprobs(true).top_p_normalized_logprobs(false)
        .n(2).best_of(1).beam_width(3).length_penalty(-0.5).early_stopping(EarlyStopping::Never)
        .build().unwrap();
    assert_eq!(SamplingParams::deserialize(&stored).unwrap(), params);
    assert_eq!(serde_json::to_value(&params).unwrap(), stored);
}

#[test]
fn every_grammar_opens_whole_and_is_written_back() {
    let all = [
        SamplingParams::builder()
            .json_schema(r#"{"type": "null"}"#)
            .reasoning_end("</think>")
            .thinking_budget(100),
        SamplingParams::builder().regex(r"\d+").reasoning_end_token_ids([4, 5]),
        SamplingParams::builder().choice(["yes", "no"]),
        SamplingParams::builder().grammar("start: \"a\"\n"),
    ];
    for (line, params) in include_str!("stored/every-grammar.jsonl").lines().zip(all) {
        let params = params.build().unwrap();
        assert_eq!(serde_json::from_str::<SamplingParams>(line).unwrap(), params);
        assert_eq!(serde_json::to_string(&params).unwrap(), line);
    }
}

/// The lines of `stored/3bb1141.jsonl`. They hold each parameter that release 3bb1141 added, each
/// variant of its new types, and a value other than the default in each field of those types.
fn added_in_3bb1141() -> Vec<SamplingParams> {
    let mut repetition = RepetitionDetection::new(8, 3);
    repetition.min_pattern_size = 2;

    let mut green_list = GreenList::new(u64::MAX - 2);
    green_list.greenlist_ratio = 0.3;
    green_list.bias = 1.1;
    green_list.context_width = 2;

    let mut synth_id = SynthId::new(5, [654, i64::MIN, i64::MAX]);
    synth_id.sampling_table_size = 4096;
    synth_id.sampling_table_seed = u64::MAX - 3;
    synth_id.context_history_size = 256;
    synth_id.skip_first_ngram_calls = true;

    let gumbel = |scope, history| {
        let mut config = KeyedGumbel::new(u64::MAX - 4);
        config.context_width = 3;
        config.deduplicate_contexts = scope;
        config.deduplicate_contexts_max_history = history;
        config
    };

    let new = SamplingParams::builder;
    let tools = r#"[{"type": "function", "function": {"name": "lamp"}}]"#;
    let tag = r#"{"format": {"type": "const_string", "value": "é"}}"#;
    let builders = [
        new()
            .guidance_scale(1.5)
            .negative_prompt_ids([3, 1])
            .remove_invalid_values(true)
            .sequence_bias([(vec![1, 2], -0.7), (vec![4], f32::NEG_INFINITY)])
            .bad_words_in_output_only(true)
            .banned_strings(["As an AI", "né"])
            .encoder_input_ids([5, 6, 5])
            .encoder_no_repeat_ngram_size(2)
            .encoder_repetition_penalty(1.2)
            .penalty_slope(0.4)
            .exponential_decay_length_penalty((15, 1.05))
            .tfs_over_survivors(true)
            .xtc_spared_ids([7, 2])
            .xtc_spares_ends(true),
        new()
            .negative_prompt("Be \"rude\".")
            .skip_special_tokens(true)
            .repetition_detection(repetition)
            .return_entropy(true)
            .return_sampling_mask(true)
            .renormalize_logits(true),
        new()
            .return_timestamps(true)
            .no_timestamps_token_id(50_363)
            .max_initial_timestamp_index(50)
            .stop_token_ids([50_257]),
        new().structural_tag(tag).reasoning_start("<think>").reasoning_end("</think>"),
        new().regex(r"<n>\d+").grammar_triggers(["<n>", r"^\s*(<)"]),
        new().tools(tools).tool_choice(ToolChoice::Auto).parallel_tool_calls(false),
        new().tools(tools).tool_choice(ToolChoice::Required),
        new().tools(tools).tool_choice(ToolChoice::None),
        new().tools(tools).tool_choice(ToolChoice::Function("lamp".into())),
        new().watermarking_config(green_list),
        new().watermarking_config(synth_id),
        new().watermark_config(gumbel(ContextScope::None, Some(100))).watermarking(false),
        new().watermark_config(gumbel(ContextScope::SingleTurn, Some(200))).watermarking(true),
        new().watermark_config(gumbel(ContextScope::All, None)),
    ];
    builders.into_iter().map(|builder| builder.build().unwrap()).collect()
}

#[test]
fn json_of_3bb1141_opens_whole_and_is_written_back() {
    let lines: Vec<&str> = include_str!("stored/3bb1141.jsonl").lines().collect();
    let built = added_in_3bb1141();
    assert_eq!(lines.len(), built.len());
    for (line, params) in lines.into_iter().zip(built) {
        assert_eq!(serde_json::from_str::<SamplingParams>(line).unwrap(), params);
        assert_eq!(SamplingParams::parse(line, Dialect::Native).unwrap().params, params);
        let stored: serde_json::Value = serde_json::from_str(line).unwrap();
        let written = serde_json::to_string(&params).unwrap();
        assert_eq!(serde_json::from_str::<serde_json::Value>(&written).unwrap(), stored);
    }
}

#[test]
fn postcard_of_3bb1141_opens_whole() {
    let stored = include_bytes!("stored/3bb1141.postcard");
    assert_eq!(postcard::from_bytes::<Vec<SamplingParams>>(stored).unwrap(), added_in_3bb1141());
}

#[test]
fn json_is_written_as_it_is_stored() {
    let stored: serde_json::Value = serde_json::from_str(EVERY_FIELD).unwrap();
    assert_eq!(serde_json::to_value(every_field()).unwrap(), stored);
}

#[test]
fn only_set_fields_are_written() {
    let params = SamplingParams::builder().top_p(1.0).seed(Seed::Random).build().unwrap();
    let json = serde_json::to_string(&params).unwrap();
    assert_eq!(json, r#"{"top_p":1.0,"seed":-1}"#);
    assert_eq!(serde_json::from_str::<SamplingParams>(&json).unwrap(), params);
}

#[test]
fn a_format_that_does_not_describe_itself_holds_json_text() {
    let stored = b"\x0c{\"top_k\":40}";
    let params = SamplingParams::builder().top_k(40).build().unwrap();
    assert_eq!(postcard::from_bytes::<SamplingParams>(stored).unwrap(), params);
    assert_eq!(postcard::to_allocvec(&params).unwrap(), stored);

    let bytes = postcard::to_allocvec(&every_field()).unwrap();
    assert_eq!(postcard::from_bytes::<SamplingParams>(&bytes).unwrap(), every_field());
}

#[test]
fn toml_round_trips() {
    let text = toml::to_string(&every_field()).unwrap();
    assert_eq!(SamplingParams::parse(&text, Dialect::Native).unwrap().params, every_field());
}

#[test]
fn parameters_flatten_into_a_request() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Request {
        prompt: String,
        #[serde(flatten)]
        params: SamplingParams,
    }
    let request = Request { prompt: "hi".into(), params: every_field() };
    let json = serde_json::to_string(&request).unwrap();
    assert_eq!(serde_json::from_str::<Request>(&json).unwrap(), request);
}

#[test]
fn a_ratio_with_every_digit_of_an_f64_is_read_back_exactly() {
    let mut green_list = sampling_params::GreenList::new(1);
    green_list.greenlist_ratio = 0.11357378103035815;
    let params = SamplingParams::builder().watermarking_config(green_list).build().unwrap();
    let stored = serde_json::to_string(&params).unwrap();
    assert_eq!(serde_json::from_str::<SamplingParams>(&stored).unwrap(), params);
}
