//! Reading the settings out of a request's body.

use sampling_params::{Dialect, SamplingParams};
use serde_json::json;

#[test]
fn a_body_reads_as_the_same_document_does() {
    for (dialect, body) in [
        (Dialect::Native, json!({"top_k": 3, "stop": ["x"], "prompt": "p"})),
        (
            Dialect::Hf,
            json!({"do_sample": true, "eos_token_id": [1], "num_beam_groups": 1, "odd": [1]}),
        ),
        (
            Dialect::OpenAi,
            json!({"n": 2, "logprobs": true, "top_logprobs": 2, "structured_outputs": {"regex": "a"}}),
        ),
        (Dialect::Aphrodite, json!({"eta_cutoff": 3, "sampler_priority": [5, 0, 10], "skew": 0})),
        (
            Dialect::LlamaCpp,
            json!({"samplers": "kt", "logit_bias": [[1, false]], "n_predict": 4, "odd": null}),
        ),
        (Dialect::Ollama, json!({"options": {"top_k": 3}, "format": "json", "messages": [{}]})),
        (
            Dialect::Textgen,
            json!({"temp": 0.5, "dry_multiplier": 0, "dry_base": 0, "banned_tokens": "[4]"}),
        ),
    ] {
        let whole = SamplingParams::parse(&body.to_string(), dialect).unwrap();
        assert_eq!(SamplingParams::parse_body(&body.to_string(), dialect).unwrap(), whole);
        assert_eq!(SamplingParams::from_body(&body, dialect).unwrap(), whole);
    }
}

#[test]
fn messages_count_towards_no_limit_and_settings_do() {
    let many = vec![0; 5 << 20];
    let parse = |key: &str| {
        SamplingParams::parse_body(&format!(r#"{{"{key}": {many:?}, "seed": 1}}"#), Dialect::OpenAi)
    };
    assert_eq!(parse("messages").unwrap().warnings, []);
    assert!(parse("stop_token_ids").is_err());
}

#[test]
fn only_one_json_object_is_a_body() {
    for text in ["[]", "top_k: 3", "{} {}", r#"{"messages": [}"#, r#"{"top_k": 1, "top_k": 2}"#] {
        assert!(SamplingParams::parse_body(text, Dialect::OpenAi).is_err(), "{text}");
    }
    assert!(SamplingParams::from_body(&json!("text"), Dialect::OpenAi).is_err());
}

#[test]
fn errors_and_warnings_quote_little() {
    let long = "q".repeat(100_000);
    for body in [json!({&long: 1}), json!({"order": [&long]}), json!({"logit_bias": {&long: 1}})] {
        let error = SamplingParams::from_body(&body, Dialect::Native).unwrap_err();
        assert!(error.to_string().len() < 2000);
    }
    let warnings = SamplingParams::from_body(&json!({&long: 1}), Dialect::OpenAi).unwrap().warnings;
    assert!(warnings.len() == 1 && warnings[0].to_string().len() < 2000);
}
