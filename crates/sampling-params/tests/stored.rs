//! Stored parameters open whole. The files in `stored/` are what users hold: never edit them.

use sampling_params::{Dialect, SamplingParams, Seed, Stage};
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
