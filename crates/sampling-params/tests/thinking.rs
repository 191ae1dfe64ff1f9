//! The settings of the thinking, and the answer's own values.

mod common;

use common::{check, layered};
use sampling_params::Dialect::{self, Hf, Kobold, LlamaCpp, Native, OpenAi, Textgen};
use sampling_params::{ParamsError, SamplingParams, Stage};
use serde_json::json;

fn parse(text: &str) -> SamplingParams {
    SamplingParams::parse(text, Native).unwrap().params
}

fn error(text: &str) -> String {
    SamplingParams::parse(text, Native).unwrap_err().to_string()
}

fn answer_of(layers: &[(Dialect, &str)]) -> SamplingParams {
    layered(layers).params.for_answer().unwrap()
}

#[test]
fn parsing_gives_no_warning_of_a_missing_end_marker_as_a_sampler_can_have_one() {
    let text = "thinking_budget: 3\nthinking_budget_message: Enough.\nanswer_settings: {top_k: 2}";
    check(&[(Native, text)], json!({"thinking_budget_message": "Enough."}), &[]);
    check(&[(Native, "reasoning_start: <t>")], json!({}), &[]);
}

#[test]
fn an_empty_message_overrides_one_below() {
    let layers = [(Native, "thinking_budget_message: ''"), (Native, "thinking_budget_message: a")];
    check(&layers, json!({"thinking_budget_message": ""}), &[]);
    assert!(error("thinking_budget_message: 3").starts_with("thinking_budget_message is 3"));
}

#[test]
fn the_answer_has_its_own_values_over_the_requests() {
    for (request, answer) in [
        (
            "top_k: 5\ntop_p: 0.5\nseed: 1\nanswer_settings: {top_k: -1, top_p: null}",
            "top_k: 0\ntop_p: 0.5\nseed: 1",
        ),
        ("dynatemp_max: 2\nanswer_settings: {temperature: 0.2}", "temperature: 0.2"),
        ("temperature: 0\nanswer_settings: {dynatemp_max: 2}", "dynatemp_max: 2"),
        ("dynatemp_max: 2\nanswer_settings: {dynatemp_min: 1}", "dynatemp_max: 2\ndynatemp_min: 1"),
        ("temperature: 2\nanswer_settings: {dynatemp_max: 0}", "temperature: 2\ndynatemp_max: 0"),
    ] {
        assert_eq!(answer_of(&[(Native, request)]), parse(answer), "{request}");
    }
    assert_eq!(parse("top_k: 5").for_answer(), None);
    let layers = [(OpenAi, "answer_settings: {}"), (Native, "answer_settings: {top_k: 2}")];
    assert_eq!(layered(&layers).params.for_answer(), None);
}

#[test]
fn every_number_of_a_stage_is_read_and_stored() {
    let values = json!({
        "temperature": 0.5, "dynatemp_min": 0.5, "dynatemp_max": 1.5, "dynatemp_exponent": 2.0,
        "top_n_sigma": 1.0, "top_h": 0.4, "top_k": 3, "top_p": 0.9, "top_a": 0.1, "min_p": 0.1,
        "tfs": 0.9, "eta_cutoff": 0.01, "epsilon_cutoff": 0.02, "typical_p": 0.8,
        "smoothing_factor": 0.3, "smoothing_curve": 2.0, "xtc_probability": 0.5, "xtc_threshold": 0.2,
        "min_keep": 2, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.2,
        "dry_multiplier": 0.8, "dry_base": 1.5, "dry_allowed_length": 3,
    });
    let stored = json!({"answer_settings": values});
    let params = parse(&stored.to_string());
    assert_eq!(params.for_answer(), Some(parse(&values.to_string())));
    assert_eq!(serde_json::to_value(&params).unwrap(), stored);
    let bytes = postcard::to_allocvec(&params).unwrap();
    assert_eq!(postcard::from_bytes::<SamplingParams>(&bytes).unwrap(), params);
    assert_eq!(parse(&toml::to_string(&params).unwrap()), params);
}

#[test]
fn any_other_key_is_refused_with_the_allowed_ones() {
    for (key, inner) in [
        ("seed", "seed: 1"),
        ("penalty_last_n", "penalty_last_n: 4"),
        ("answer_settings", "answer_settings: {top_k: 1}"),
    ] {
        let read =
            SamplingParams::parse(&format!("answer_settings: {{{inner}}}"), Native).unwrap_err();
        let built = SamplingParams::builder().answer_settings(parse(inner)).build().unwrap_err();
        assert_eq!(read, built);
        let ParamsError::Invalid { field, value, expected, .. } = read else { panic!("{read}") };
        assert_eq!(field, "answer_settings");
        assert!(value.contains(key), "{value}");
        assert!(expected.contains("temperature") && expected.contains("dry_allowed_length"));
    }
}

#[test]
fn nesting_does_not_deepen() {
    let mut params = SamplingParams::default();
    for _ in 0..100_000 {
        let inner = std::mem::take(&mut params);
        params.answer_settings = Some(inner.into());
    }
    assert!(params.clone().validate().is_err());
}

#[test]
fn errors_name_the_answers_field() {
    for (text, start) in [
        ("answer_settings: {top_p: 2}", "answer_settings.top_p is 2.0, but must be from 0 to 1"),
        ("answer_settings: {top_k: many}", "answer_settings.top_k is \"many\""),
        ("answer_settings: 3", "answer_settings is not a map"),
        (
            r#"{"answer_settings": {"tfs": 1, "tfs": 1}}"#,
            "answer_settings has \"tfs\" more than once",
        ),
        (
            "dynatemp_min: 2\nanswer_settings: {dynatemp_max: 1}",
            "answer_settings.dynatemp_max is 1.0",
        ),
        ("beam_width: 2\nanswer_settings: {top_k: 1}", "answer_settings and beam_width 2 cannot"),
    ] {
        assert!(error(text).starts_with(start), "{}", error(text));
    }
    parse("beam_width: 2\nanswer_settings: {}");
}

#[test]
fn each_part_gives_its_warnings_once() {
    for (text, warnings) in [
        (
            "order: [top_k]\nmin_p: 0.1\nanswer_settings: {top_p: 0.5}",
            &["min_p is set", "top_p is set"][..],
        ),
        (
            "answer_settings: {temperature: 2, dynatemp_max: 3}",
            &["temperature has no effect: in the answer"],
        ),
        (
            "watermark_config: {key: 1}\ntemperature: 0\nanswer_settings: {temperature: 1}",
            &["in the thinking, a greedy"],
        ),
        (
            "watermark_config: {key: 1}\ntemperature: 0\nanswer_settings: {top_k: 1}",
            &["effect: a greedy"],
        ),
    ] {
        check(&[(Native, text)], json!({}), warnings);
    }
}

#[test]
fn greedy_decoding_leaves_the_answer_only_its_penalties() {
    let request = "answer_settings: {temperature: 0.5, top_p: 0.5, min_p: 0, presence_penalty: 1}";
    let mut params = parse(request);
    let unused = params.make_greedy(|_| false);
    assert_eq!(unused, ["answer_settings.temperature", "answer_settings.top_p"]);
    assert_eq!(params.for_answer(), Some(parse("temperature: 0\npresence_penalty: 1")));
    check(
        &[(Native, request), (Hf, "do_sample: false")],
        json!({"answer_settings": {"presence_penalty": 1.0}}),
        &["answer_settings.temperature has no effect", "answer_settings.top_p has no effect"],
    );
}

#[test]
fn the_stages_that_an_engines_mirostat_replaces_are_off_in_the_answer() {
    check(
        &[(Native, "answer_settings: {temperature: 0.5, top_k: 3}"), (LlamaCpp, "mirostat: 2")],
        json!({"answer_settings": {"temperature": 0.5}}),
        &["answer_settings.top_k has no effect: with mirostat"],
    );
}

#[test]
fn a_stage_that_only_the_answer_runs_follows_the_dialect() {
    let request = (Native, "answer_settings: {dry_multiplier: 1, xtc_probability: 1, tfs: 0.5}");
    assert_eq!(answer_of(&[request, (LlamaCpp, "{}")]).dry_last_n, Some(64));
    assert_eq!(answer_of(&[request, (Textgen, "{}")]).xtc_spares_ends, Some(true));
    assert_eq!(answer_of(&[request, (Kobold, "{}")]).tfs_over_survivors, Some(true));

    let preset = (Textgen, "temperature: 2\nsampler_priority: [min_p, temperature]");
    let answer = answer_of(&[(Native, "answer_settings: {min_p: 0.1}"), preset]);
    assert_eq!(answer.stages(), [Stage::MinP, Stage::Temperature]);
}
