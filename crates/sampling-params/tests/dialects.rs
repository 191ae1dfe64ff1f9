//! Each engine's own spellings, defaults and order.

mod common;

use common::{check, layered};
use sampling_params::Dialect::{
    self, Aphrodite, Aphrodite06, Hf, Kobold, LlamaCpp, LmStudio, Native, Ollama, OpenAi, Textgen,
};
use sampling_params::SamplingParams;
use serde_json::json;

fn stages(dialect: Dialect, text: &str) -> String {
    let stages = layered(&[(dialect, text)]).params.stages();
    stages.iter().map(|stage| stage.name()).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_dialect_has_its_own_order() {
    let text = "temperature: 2\ntop_k: 5\ntop_p: 0.5\nmin_p: 0.1\ntypical_p: 0.5\ndo_sample: true";
    for (dialect, order) in [
        (Hf, "temperature top_k top_p min_p typical_p"),
        (OpenAi, "temperature min_p top_k top_p typical_p"),
        (Aphrodite, "temperature top_p top_k min_p typical_p"),
        (LlamaCpp, "top_k typical_p top_p min_p temperature"),
        (Ollama, "top_k typical_p top_p min_p temperature"),
        (Textgen, "temperature top_k top_p typical_p min_p"),
    ] {
        assert_eq!(stages(dialect, text), order, "{dialect}");
    }
}

#[test]
fn openai() {
    check(
        &[(
            OpenAi,
            r#"{"max_completion_tokens": 5, "logit_bias": {"1": -100, "2": -99}, "top_k": -1, "tfs": 0.5,
            "n": 1, "stop": [], "logprobs": false, "response_format": {"type": "text"}, "user": "a"}"#,
        )],
        json!({"max_tokens": 5, "logit_bias": {"1": "-inf", "2": -99.0}, "top_k": 0, "tfs": 0.5, "temperature": null}),
        &[],
    );
    check(
        &[(
            OpenAi,
            "max_completion_tokens: 5\nmax_tokens: 9\nn: 2\nlogits_processors: [x]\ntopk: 1",
        )],
        json!({"max_tokens": 5}),
        &["max_tokens has no effect", "logits_processors", "topk is not a known"],
    );
    check(
        &[(OpenAi, "stop_token_ids: [7]"), (Hf, "eos_token_id: 2")],
        json!({"stop_token_ids": [2, 7]}),
        &[],
    );
}

#[test]
fn aphrodite() {
    check(
        &[(
            Aphrodite,
            "eta_cutoff: 9\nepsilon_cutoff: 3\nnsigma: 2\nmirostat_mode: 2\ndry_range: 0\ncustom_token_bans: [4]\nskew: 1",
        )],
        json!({"eta_cutoff": 0.0009, "epsilon_cutoff": 0.0003, "top_n_sigma": 2.0, "mirostat": 2, "dry_last_n": null, "banned_token_ids": [4]}),
        &["nsigma is from a later version", "skew"],
    );
    let text =
        "temperature: 2\ntop_k: 5\nmin_p: 0.1\nsampler_priority: [2, TOP_P_TOP_K, temperature]";
    assert_eq!(stages(Aphrodite, text), "min_p top_k temperature");
}

#[test]
fn llama_cpp() {
    check(
        &[(LlamaCpp, "{}")],
        json!({"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "penalty_last_n": 64, "penalize_prompt": true, "mirostat_renormalize": true}),
        &[],
    );
    check(
        &[
            (
                LlamaCpp,
                "n_predict: -1\nrepeat_last_n: -1\ndry_penalty_last_n: 0\nseed: 4294967295\nmin_keep: 0\n\
            top_n_sigma: -1\ntemperature: -1\nignore_eos: true\nlogit_bias: [[1, false], [2, 1], [2, 0.5]]",
            ),
            (Native, "max_tokens: 5\npenalty_last_n: 9\nseed: 1\nmin_keep: 3\ntop_n_sigma: 2"),
        ],
        json!({"max_tokens": null, "penalty_last_n": null, "dry_last_n": 0, "seed": -1, "min_keep": 1, "top_n_sigma": 0.0,
            "temperature": 0.0, "ban_eos": true, "ignore_eos": null, "logit_bias": {"1": "-inf", "2": 1.5}}),
        &[],
    );
    check(
        &[(LlamaCpp, "logit_bias: {Hi: 1, '3': false}")],
        json!({"logit_bias": {"3": "-inf"}}),
        &["\"Hi\""],
    );
    check(
        &[(LlamaCpp, "dynatemp_range: 1"), (Native, "temperature: 0.5")],
        json!({"dynatemp_min": 0.0, "dynatemp_max": 1.5, "temperature": null}),
        &[],
    );
}

#[test]
fn llama_cpps_samplers_and_selectors() {
    for samplers in ["[temp, top-k]", "tk", "'temperature;top_k'"] {
        assert_eq!(stages(LlamaCpp, &format!("samplers: {samplers}")), "temperature top_k");
    }
    check(
        &[(LlamaCpp, "samplers: [top_k, infill]\nmin_p: 0.1")],
        json!({"top_p": null}),
        &["infill", "min_p"],
    );

    let mirostat = "mirostat: 2\nrepeat_penalty: 1.2\ndynatemp_range: 0.5\nsamplers: [top_k]";
    assert_eq!(stages(LlamaCpp, mirostat), "temperature");
    check(&[(LlamaCpp, mirostat)], json!({"temperature": 0.8}), &["dynatemp_range", "penalties"]);

    check(
        &[(LlamaCpp, "adaptive_target: 0.5\nsamplers: [min_p, adaptive_p]")],
        json!({"adaptive_target": 0.5}),
        &[],
    );
    check(&[(LlamaCpp, "adaptive_target: 0.5")], json!({"adaptive_target": null}), &["adaptive_p"]);
    check(
        &[(LlamaCpp, "adaptive_target: -1"), (Native, "adaptive_target: 0.5")],
        json!({"adaptive_target": null}),
        &[],
    );
}

#[test]
fn ollama() {
    check(
        &[(
            Ollama,
            r#"{"model": "m", "format": "", "options": {"num_predict": 7, "num_ctx": 9, "repeat_penalty": 1.5}}"#,
        )],
        json!({"max_tokens": 7, "repetition_penalty": 1.5, "top_p": 0.9, "min_p": 0.0, "top_k": 40}),
        &[],
    );
}

#[test]
fn textgen() {
    check(
        &[(
            Textgen,
            r#"{"temp": 2, "temperature": 2.0, "rep_pen_range": 0, "dry_penalty_last_n": 9, "presence_pen": 0.5,
            "min_temp": 0.5, "max_temp": 3, "dry_multiplier": 0, "dry_base": 0, "logit_bias": [{"text": "[1, 2]", "value": -1}],
            "banned_tokens": "[3, 4]\n\"no way\"\nword", "custom_token_bans": "5, 6", "grammar_string": "", "ban_eos_token": true}"#,
        )],
        json!({"temperature": 2.0, "penalty_last_n": null, "dry_last_n": 9, "presence_penalty": 0.5, "dynatemp_max": null,
            "logit_bias": {"1": -1.0, "2": -1.0}, "banned_token_ids": [5, 6, 3, 4], "bad_words": ["word"],
            "banned_strings": ["no way"],            "ban_eos": true, "penalize_prompt": true}),
        &[],
    );
    for breakers in [r#"'["\n", ":"]'"#, r#"'"\n", ":"'"#, r#"["\n", ":"]"#] {
        check(
            &[(Textgen, &format!("dry_sequence_breakers: {breakers}"))],
            json!({"dry_sequence_breakers": ["\n", ":"]}),
            &[],
        );
    }
    let preset = (Textgen, "dynatemp: true\nmin_temp: 0.5\nmax_temp: 3\ntemp: 2");
    check(&[preset], json!({"dynatemp_min": 0.5, "dynatemp_max": 3.0, "temperature": null}), &[]);
    check(
        &[(Textgen, "dynamic_temperature: false"), preset],
        json!({"dynatemp_max": null, "temperature": 2.0}),
        &[],
    );
    check(
        &[(Native, "dynatemp_max: 0"), preset],
        json!({"dynatemp_max": 0.0, "temperature": 2.0}),
        &[],
    );
}

#[test]
fn textgens_priority_moves_only_the_stages_that_it_names() {
    let text = "rep_pen: 1.1\ntemp: 2\ntop_k: 5\nmin_p: 0.1\nsampler_priority: ";
    for priority in
        ["[min_p, mirostat, temperature, dynamic_temperature]", "\"min_p\\ntemperature\""]
    {
        assert_eq!(
            stages(Textgen, &format!("{text}{priority}")),
            "penalties min_p top_k temperature"
        );
    }
}

#[test]
fn without_do_sample_only_the_penalties_run() {
    let text =
        "do_sample: false\nrep_pen: 1.1\ntemperature_last: true\ntypical_p: 0.2\nmirostat_mode: 2";
    assert_eq!(stages(Textgen, text), "penalties temperature");
    check(
        &[(Textgen, text)],
        json!({"temperature": 0.0, "mirostat": null}),
        &["typical_p", "mirostat"],
    );
}

#[test]
fn what_a_model_states_wins_over_what_a_requests_dialect_assumes() {
    let model = (Hf, "do_sample: true\ntemperature: 0.6\ntop_k: 20");
    check(
        &[(LlamaCpp, "top_p: 1"), model],
        json!({"temperature": 0.6, "top_k": 20, "top_p": 1.0, "min_p": 0.05}),
        &[],
    );
    check(&[(LlamaCpp, "{}"), (Hf, "{}")], json!({"temperature": 0.8, "top_k": 40}), &[]);
    check(&[(OpenAi, "{}"), (Hf, "{}")], json!({"temperature": null}), &[]);
}

#[test]
fn errors_name_the_key_as_it_was_written() {
    for (dialect, text, start) in [
        (OpenAi, "max_completion_tokens: 0", "max_completion_tokens is 0"),
        (Aphrodite, "nsigma: -1", "nsigma is -1.0"),
        (Aphrodite, "eta_cutoff: 20000", "eta_cutoff is 20000, but must be from 0 to 10000"),
        (Aphrodite, "sampler_priority: [14]", "an entry in sampler_priority is 14"),
        (LlamaCpp, "repeat_penalty: 0", "repeat_penalty is 0.0"),
        (
            LlamaCpp,
            "repeat_last_n: -2",
            "repeat_last_n is -2, but must be a number of tokens, or -1",
        ),
        (LlamaCpp, "n_predict: 0.5", "n_predict is 0.5"),
        (LlamaCpp, "temperature: -.inf", "temperature is -inf"),
        (LlamaCpp, "logit_bias: [[1, true]]", "logit_bias[1] is true"),
        (Ollama, "PARAMETER temperature 0,5", "temperature is \"0,5\""),
        (Textgen, "temp: 1\ntemperature: 2", "temperature 2 and temp 1 cannot both be set"),
        (Textgen, "mirostat_mode: 3", "mirostat_mode is 3"),
        (Textgen, "dry_multiplier: 1\ndry_base: -1", "dry_base is -1.0"),
        (Textgen, "dry_sequence_breakers: a, b", "dry_sequence_breakers is \"a, b\""),
        (Textgen, "dynatemp: true\nmin_temp: 2\nmax_temp: 1", "dynatemp_high is 1.0"),
    ] {
        let message = SamplingParams::parse(text, dialect).unwrap_err().to_string();
        assert!(message.starts_with(start), "{message}");
    }
}

#[test]
fn stop_strings_in_each_dialect() {
    for (dialect, text) in [
        (Native, "stop: [a, b]"),
        (OpenAi, "stop: [a, '', b]"),
        (Hf, "stop_strings: [a, b]"),
        (LlamaCpp, "stop: [a, b]"),
        (Ollama, "options: {stop: [a, b]}"),
        (Textgen, r#"{"custom_stopping_strings": "\"a\"", "stopping_strings": ["b"]}"#),
    ] {
        check(&[(dialect, text)], json!({"stop": ["a", "b"]}), &[]);
    }
    check(&[(OpenAi, "stop: a")], json!({"stop": ["a"]}), &[]);
    check(&[(Ollama, "FROM x"), (Native, "stop: a")], json!({"stop": ["a"]}), &[]);
}

#[test]
fn logprobs_in_each_dialect() {
    let below = (Native, "logprobs: 7");
    for (dialect, text, alone, layered) in [
        (OpenAi, "logprobs: true", json!(0), json!(7)),
        (OpenAi, "logprobs: true\ntop_logprobs: 3", json!(3), json!(3)),
        (OpenAi, "logprobs: false\ntop_logprobs: 0", json!(null), json!(null)),
        (OpenAi, "logprobs: 0", json!(0), json!(0)),
        (Aphrodite, "logprobs: -1", json!(-1), json!(-1)),
        (LlamaCpp, "n_probs: 4", json!(4), json!(4)),
        (LlamaCpp, "n_probs: 0", json!(null), json!(null)),
        (Ollama, "logprobs: true\ntop_logprobs: 2", json!(2), json!(2)),
    ] {
        check(&[(dialect, text)], json!({"logprobs": alone}), &[]);
        check(&[(dialect, text), below], json!({"logprobs": layered}), &[]);
    }
    check(&[below, (OpenAi, "logprobs: false")], json!({"logprobs": 7}), &[]);
    check(
        &[(OpenAi, "logprobs: false\ntop_logprobs: 3")],
        json!({"logprobs": null}),
        &["top_logprobs has no effect"],
    );
    check(
        &[(LlamaCpp, "n_probs: 1\npost_sampling_probs: true")],
        json!({"logprobs_mode": "processed_logprobs"}),
        &[],
    );
    check(
        &[(Native, "logprobs_mode: raw_logits\ntemp_scaled_logprobs: true")],
        json!({}),
        &["temp_scaled_logprobs has no effect"],
    );
}

#[test]
fn beams_in_each_dialect() {
    let hf = "do_sample: true\nnum_beams: 4\nnum_return_sequences: 2\nearly_stopping: never\nlength_penalty: 2";
    let fields = json!({"beam_width": 4, "n": 2, "early_stopping": "never", "length_penalty": 2.0, "top_k": null});
    check(&[(Hf, hf)], fields, &[]);
    check(
        &[(Textgen, "num_beams: 3\ntop_p: 0.5")],
        json!({"beam_width": 3}),
        &["top_p has no effect: a beam search"],
    );
    check(&[(OpenAi, "use_beam_search: true\nn: 3")], json!({"beam_width": 3, "n": 3}), &[]);
    check(
        &[(OpenAi, "use_beam_search: true\nbest_of: 5")],
        json!({"beam_width": 5, "best_of": null}),
        &[],
    );
    check(
        &[(OpenAi, "use_beam_search: true")],
        json!({"beam_width": null}),
        &["use_beam_search has no effect"],
    );
}

#[test]
fn a_request_for_several_sequences_must_add_up() {
    for (dialect, text, message) in [
        (Native, "n: 0", "n is 0, but must be a whole number, at least 1"),
        (Hf, "num_return_sequences: -1", "num_return_sequences is -1"),
        (Native, "n: 3\nbest_of: 2", "best_of is 2, but must be at least n, 3"),
        (Native, "n: 3\nbeam_width: 2", "beam_width is 2, but must be at least n, 3"),
        (Native, "best_of: 3\nbeam_width: 2", "best_of 3 and beam_width 2 cannot both be set"),
        (Native, "mirostat: 2\nbeam_width: 2", "mirostat 2 and beam_width 2 cannot both be set"),
        (
            Native,
            "logprobs: 1\nlogprobs_mode: processed_logits\nbeam_width: 2",
            "logprobs_mode processed_logits and",
        ),
        (Native, "logprobs: -2", "logprobs is -2, but must be a whole number, at least 0, or -1"),
        (Native, "logprobs_mode: raw", "logprobs_mode is \"raw\", but must be one of raw_logprobs"),
        (Native, "early_stopping: 1", "early_stopping is 1, but must be true, false or \"never\""),
        (Native, "stop: ''", "an entry in stop is \"\""),
    ] {
        let error = SamplingParams::parse(text, dialect).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn grammars_in_each_dialect() {
    let (ordered, object) = (
        json!({"json_schema": r#"{"z":1,"a":2}"#}),
        json!({"json_schema": r#"{"type": "object"}"#}),
    );
    for (dialect, text, fields) in [
        (Native, "json_schema: {z: 1, a: 2}", &ordered),
        (
            OpenAi,
            "response_format: {type: json_schema, json_schema: {name: x, schema: {z: 1, a: 2}}}",
            &ordered,
        ),
        (OpenAi, "response_format: {type: json_object}", &object),
        (
            OpenAi,
            "structured_outputs: {json: {z: 1, a: 2}, regex: null, disable_fallback: false}",
            &ordered,
        ),
        (OpenAi, "structured_outputs: {json_object: true}", &object),
        (OpenAi, "structured_outputs: {choice: [a]}", &json!({"choice": ["a"]})),
        (OpenAi, "structured_outputs: {grammar: g}", &json!({"grammar": "g"})),
        (Aphrodite, "guided_regex: a+", &json!({"regex": "a+"})),
        (LlamaCpp, "json_schema: {}", &json!({"json_schema": "{}"})),
        (LlamaCpp, "response_format: {type: json_object, schema: {z: 1, a: 2}}", &ordered),
        (Ollama, "format: json", &object),
        (Ollama, "format: {z: 1, a: 2}", &ordered),
        (Textgen, "json_schema: {}", &json!({"json_schema": null})),
    ] {
        check(&[(dialect, text)], fields.clone(), &[]);
    }
    check(
        &[(Native, "regex: a"), (Native, "choice: [b]")],
        json!({"regex": "a", "choice": null}),
        &[],
    );
    check(&[(LlamaCpp, "grammar: 'root ::= x'")], json!({"grammar": "root ::= x"}), &[]);
    check(&[(OpenAi, "thinking_token_budget: 3")], json!({"thinking_budget": 3}), &[]);

    for (text, message) in [
        ("regex: a\nchoice: [b]", "choice"),
        ("regex: a\nresponse_format: {type: json_object}", "only one grammar"),
        ("response_format: {type: json}", "response_format.type is \"json\""),
        ("response_format: {type: json_schema}", "schema is missing"),
        ("guided_json: '{'", "guided_json is \"{\", but must be valid JSON"),
        ("structured_outputs: {choice: []}", "structured_outputs.choice is empty"),
    ] {
        let error = SamplingParams::parse(text, OpenAi).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn kobold() {
    let preset = r#"{"temp": 0.5, "rep_pen": 1.25, "rep_pen_range": 0, "rep_pen_slope": 0.5, "tfs": 0.5, "top_k": 0,
        "sampler_order": [6, 5, 3, 2], "genamt": 9, "max_length": 4096, "frequency_penalty": 1}"#;
    let native = json!({"temperature": 0.5, "repetition_penalty": 1.25, "penalty_last_n": 1, "tfs_over_survivors": true, "max_tokens": 9});
    check(&[(Kobold, preset)], native, &["frequency_penalty"]);
    assert_eq!(stages(Kobold, preset), "penalties temperature tfs top_p");
}

#[test]
fn lm_studio() {
    let old = r#"{"name": "x", "inference_params": {"temp": 0.5, "antiprompt": ["", "User:"], "input_prefix": "a"}}"#;
    check(
        &[(LmStudio, old)],
        json!({"temperature": 0.5, "stop": ["User:"], "repetition_penalty": 1.1}),
        &[],
    );
    let new = r#"{"operation": {"fields": [{"key": "llm.prediction.topKSampling", "value": 7},
        {"key": "llm.prediction.repeatPenalty", "value": {"checked": false, "value": 1.5}}]}}"#;
    assert_eq!(stages(LmStudio, new), "top_k top_p min_p temperature");
}

#[test]
fn later_aphrodite_scales_no_cutoff() {
    check(
        &[(Aphrodite06, "eta_cutoff: 0.25\nnsigma: 2")],
        json!({"eta_cutoff": 0.25, "top_n_sigma": 2.0}),
        &[],
    );
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    for (dialect, text) in [
        (Kobold, "{\n\"rep_pen\": 1.5,\n\"sampler_order\": [6, 5]\n}\n"),
        (LmStudio, "{\n\"inference_params\": {\"temp\": 0.5}\n}\n"),
        (Aphrodite06, "nsigma: 2\ntop_k: 3\n"),
    ] {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(layered(&[(dialect, &saved)]), layered(&[(dialect, text)]));
    }
}

#[test]
fn an_unknown_key_names_the_dialect_that_knows_it() {
    check(&[(Hf, "genamt: 9")], json!({}), &["kobold"]);
}

#[test]
fn ollama_ignores_a_setting_beside_its_options() {
    check(
        &[(Ollama, "top_k: 1\noptions: {top_k: 2}")],
        json!({"top_k": 2}),
        &["only inside options"],
    );
}

#[test]
fn vllm_and_aphrodite_skip_special_tokens_by_default() {
    for dialect in [OpenAi, Aphrodite, Aphrodite06] {
        check(&[(dialect, "{}")], json!({"skip_special_tokens": true}), &[]);
        let keeps = "skip_special_tokens: false";
        check(&[(dialect, keeps)], json!({"skip_special_tokens": false}), &[]);
        check(&[(dialect, "{}"), (Native, keeps)], json!({"skip_special_tokens": false}), &[]);
    }
    check(&[(LlamaCpp, "{}")], json!({"skip_special_tokens": null}), &[]);
}

#[test]
fn an_openai_seed_can_be_negative() {
    for (seed, native) in [
        (json!(-1), json!(-1)),
        (json!(-2), json!(u64::MAX - 1)),
        (json!(i64::MIN), json!(1u64 << 63)),
        (json!(7), json!(7)),
        (json!(u64::MAX), json!(u64::MAX)),
    ] {
        check(&[(OpenAi, &json!({"seed": seed}).to_string())], json!({"seed": native}), &[]);
    }
    for seed in ["-9223372036854775809", "18446744073709551616", "0.5"] {
        let error = SamplingParams::parse(&format!(r#"{{"seed": {seed}}}"#), OpenAi).unwrap_err();
        assert!(error.to_string().contains("from -9223372036854775808"), "{error}");
    }
    assert!(SamplingParams::parse("seed: -2", Native).is_err());
}

#[test]
fn llama_cpp_reads_the_limit_of_a_responses_request() {
    let body = json!({"input": "hi", "instructions": "Be brief.", "max_output_tokens": 4});
    let parsed = SamplingParams::from_body(&body, LlamaCpp).unwrap();
    assert_eq!((parsed.params.max_tokens, parsed.warnings), (Some(4), vec![]));
    for (text, limit, warning) in [
        ("max_output_tokens: 4\nmax_tokens: 9", 4, "max_tokens has no effect"),
        ("max_output_tokens: 4\nn_predict: 9", 9, "max_output_tokens has no effect"),
    ] {
        check(&[(LlamaCpp, text)], json!({"max_tokens": limit}), &[warning]);
    }
    check(&[(Ollama, "max_output_tokens: 4")], json!({"max_tokens": null}), &["Ollama ignores"]);
}

#[test]
fn llama_cpps_budget_has_tags_and_a_message() {
    let body = json!({"reasoning_budget_tokens": 4, "reasoning_budget_start_tag": "<t>",
        "reasoning_budget_end_tags": ["</t>"], "reasoning_budget_message": "Enough."});
    let parsed = SamplingParams::from_body(&body, LlamaCpp).unwrap();
    assert_eq!(parsed, layered(&[(LlamaCpp, &body.to_string())]));
    check(
        &[(LlamaCpp, &body.to_string())],
        json!({"thinking_budget": 4, "reasoning_start": "<t>", "reasoning_end": "</t>", "thinking_budget_message": "Enough."}),
        &[],
    );
    for (text, end, warnings) in [
        ("reasoning_budget_end_tag: a", json!("a"), &[][..]),
        ("reasoning_budget_end_tags: ['', a, a]", json!("a"), &[]),
        ("reasoning_budget_end_tags: [a, b, c]", json!("a"), &["each tag but the first"]),
        ("reasoning_budget_end_tags: [a]\nreasoning_budget_end_tag: a", json!("a"), &[]),
        (
            "reasoning_budget_end_tags: [a]\nreasoning_budget_end_tag: b",
            json!("a"),
            &["replaces it"],
        ),
        ("reasoning_budget_end_tags: []\nreasoning_budget_start_tag: ''", json!(null), &[]),
    ] {
        check(
            &[(LlamaCpp, text)],
            json!({"reasoning_end": end, "reasoning_start": null}),
            warnings,
        );
    }
    for key in
        ["reasoning_budget_start_tag", "reasoning_budget_end_tags", "reasoning_budget_message"]
    {
        let error = SamplingParams::parse(&format!("{key}: 3"), LlamaCpp).unwrap_err();
        assert!(error.to_string().starts_with(&format!("{key} is 3")), "{error}");
    }
}

#[test]
fn llama_cpps_response_format_wins_over_its_grammar() {
    let grammar =
        "grammar: 'root ::= x'\ngrammar_lazy: true\ngrammar_triggers: [{type: 1, value: x}]";
    for format in
        ["{type: json_schema, json_schema: {schema: {}}}", "{type: json_object, schema: {}}"]
    {
        check(
            &[(LlamaCpp, &format!("{grammar}\nresponse_format: {format}"))],
            json!({"json_schema": "{}", "grammar": null, "grammar_triggers": null}),
            &["grammar has no effect"],
        );
    }
    check(
        &[(
            LlamaCpp,
            &format!("{grammar}\nresponse_format: {{type: text}}\njson_schema: {{a: 1}}"),
        )],
        json!({"json_schema": null, "grammar": "root ::= x", "grammar_triggers": ["x"]}),
        &["json_schema has no effect"],
    );
}

#[test]
fn llama_cpp_and_the_programs_that_run_it_close_objects() {
    let schema = (Native, "json_schema: {type: object}");
    for dialect in [LlamaCpp, Ollama, LmStudio] {
        check(&[schema, (dialect, "{}")], json!({"closed_objects": true}), &[]);
        check(&[(dialect, "{}")], json!({"closed_objects": null}), &[]);
    }
    let tools = (LlamaCpp, "tools: [{type: function, function: {name: lamp}}]");
    check(&[tools], json!({"closed_objects": true}), &[]);
    check(&[tools, (Native, "closed_objects: false")], json!({"closed_objects": false}), &[]);
    check(&[schema, (OpenAi, "{}")], json!({"closed_objects": null}), &[]);
}

#[test]
fn sillytavern_has_two_lists_of_bans_and_a_switch() {
    let mut preset = json!({"banned_tokens": "[5]\r\n\" old oak\"\r\n\"\"\r\n\"[7]\"", "custom_token_bans": "1",
        "global_banned_tokens": "[9]\n\" old oak\"\nelm"});
    let all = json!({"banned_token_ids": [1, 5, 9], "banned_strings": [" old oak", "[7]"], "bad_words": ["elm"]});
    let none = json!({"banned_token_ids": [1], "banned_strings": null, "bad_words": null});
    for (sends, fields) in [(json!(null), all.clone()), (json!(true), all), (json!(false), none)] {
        preset["send_banned_tokens"] = sends;
        check(&[(Textgen, &preset.to_string())], fields, &[]);
    }
}
