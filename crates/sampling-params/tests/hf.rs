//! The transformers dialect, alone and as a model's defaults.

use sampling_params::{Dialect, Layer, Parsed, SamplingParams, Seed, Stage, Warning};

fn hf(text: &str) -> Layer {
    Layer::parse(text, Dialect::Hf).unwrap()
}

fn native(text: &str) -> Layer {
    Layer::parse(text, Dialect::Native).unwrap()
}

fn resolve(layer: Layer) -> Parsed {
    layer.resolve().unwrap()
}

#[test]
fn names_and_defaults_are_mapped() {
    let Parsed { params, warnings, .. } = resolve(hf(
        r#"{"do_sample": true, "eos_token_id": 2, "max_new_tokens": 9, "suppress_tokens": [4],
            "sequence_bias": [[[5], -2.0]], "pad_token_id": 0, "transformers_version": "4.44.2"}"#,
    ));
    assert_eq!(warnings, []);
    assert_eq!(params.stages(), [Stage::TopK]);
    assert_eq!(params.top_k, Some(50));
    assert_eq!(params.stop_token_ids, Some(vec![2]));
    assert_eq!(params.max_tokens, Some(9));
    assert_eq!(params.banned_token_ids, Some(vec![4]));
    assert_eq!(params.logit_bias, Some([(5, -2.0)].into()));
    assert_eq!(resolve(hf("eos_token_id: [2, 3]")).params.stop_token_ids, Some(vec![2, 3]));
}

#[test]
fn decoding_is_greedy_without_do_sample() {
    let parsed = resolve(hf(
        r#"{"temperature": 0.6, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2}"#,
    ));
    assert_eq!(parsed.params.temperature, Some(0.0));
    assert_eq!(parsed.params.stages(), [Stage::Penalties, Stage::Temperature]);
    assert_eq!(
        parsed.warnings,
        ["temperature", "top_p"].map(|key| Warning::NeedsDoSample(key.into()))
    );
}

#[test]
fn keys_without_effect_warn_only_when_switched_on() {
    let off = r#"{"penalty_alpha": 0, "guidance_scale": 1.0, "force_words_ids": [], "token_healing": false}"#;
    assert_eq!(resolve(hf(off)).warnings, []);
    let on = r#"{"penalty_alpha": 0.6, "topk": 3, "sequence_bias": [[[1, 2], 1]]}"#;
    assert_eq!(
        resolve(hf(on)).warnings,
        [Warning::Unsupported("penalty_alpha".into()), Warning::UnknownKey("topk".into()),]
    );
}

#[test]
fn errors_use_the_dialects_own_key() {
    for (text, start) in [
        ("max_new_tokens: 0", "max_new_tokens is 0"),
        ("max_length: -5", "max_length is -5"),
        ("eos_token_id: end", "a token id in eos_token_id is \"end\""),
        ("do_sample: 1", "do_sample is 1"),
        ("sequence_bias: [3]", "a pair in sequence_bias is 3"),
        ("temperature: -1", "temperature is -1"),
    ] {
        let message = SamplingParams::parse(text, Dialect::Hf).unwrap_err().to_string();
        assert!(message.starts_with(start), "{message}");
    }
}

#[test]
fn max_length_gives_way_to_max_new_tokens() {
    let limits = |layer| {
        let params = resolve(layer).params;
        (params.max_tokens, params.max_total_tokens)
    };
    assert_eq!(limits(hf("max_length: 20")), (None, Some(20)));
    assert_eq!(limits(hf("max_length: 20\nmax_new_tokens: 90")), (Some(90), None));
    assert_eq!(limits(native("max_tokens: 90").over(&hf("max_length: 20"))), (Some(90), None));
}

#[test]
fn a_native_temperature_turns_sampling_on() {
    let model = hf("do_sample: false\ntop_p: 0.9");
    let parsed = resolve(native("temperature: 0.8").over(&model));
    assert_eq!(parsed.params.stages(), [Stage::Temperature, Stage::TopK, Stage::TopP]);
    assert_eq!(parsed.warnings, []);
    assert_eq!(resolve(native("seed: 1").over(&model)).params.temperature, Some(0.0));
}

#[test]
fn do_sample_is_layered_like_any_key() {
    let temperature = |request, model| resolve(hf(request).over(&hf(model))).params.temperature;
    assert_eq!(temperature("do_sample: true", "temperature: 0.6"), Some(0.6));
    assert_eq!(temperature("top_k: 5", "do_sample: true\ntemperature: 0.6"), Some(0.6));
    assert_eq!(temperature("do_sample: false", "do_sample: true\ntemperature: 0.6"), Some(0.0));
}

#[test]
fn a_neutral_value_overrides_and_null_does_not() {
    let defaults = native("top_k: 20\ntop_p: 0.5\nseed: 7");
    let params = resolve(native("top_k: -1\ntop_p: null\nseed: -1").over(&defaults)).params;
    assert_eq!(params.stages(), [Stage::TopP]);
    assert_eq!(params.seed, Some(Seed::Random));
}

#[test]
fn masks_are_mapped() {
    let params = resolve(hf(
        "begin_suppress_tokens: [1]\nforced_bos_token_id: 2\nforced_eos_token_id: [3]\nmin_length: 9",
    )).params;
    assert_eq!(params.begin_banned_token_ids, Some(vec![1]));
    assert_eq!((params.forced_first_token_id, params.forced_last_token_id), (Some(2), Some(3)));
    assert_eq!((params.min_tokens, params.min_total_tokens), (None, Some(9)));
    let params = resolve(hf("min_new_tokens: 2").over(&hf("min_length: 9"))).params;
    assert_eq!((params.min_tokens, params.min_total_tokens), (Some(2), None));
}

#[test]
fn a_lone_stop_token_is_no_bad_word() {
    let (words, model) = ("bad_words_ids: [[2], [2, 3], [4]]", hf("eos_token_id: 2"));
    assert_eq!(
        resolve(hf(words).over(&model)).params.bad_words_ids.unwrap(),
        [vec![2, 3], vec![4]]
    );
    assert_eq!(resolve(native(words).over(&model)).params.bad_words_ids.unwrap().len(), 3);
}

#[test]
fn a_request_can_turn_on_a_stage_that_transformers_lacks() {
    let parsed =
        resolve(native("xtc_probability: 1\ndry_multiplier: 1").over(&hf("do_sample: true")));
    assert_eq!(parsed.params.stages(), [Stage::Dry, Stage::TopK, Stage::Xtc]);
    assert_eq!(parsed.warnings, []);
}
