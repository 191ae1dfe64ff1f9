//! Helpers that resolve layers of settings, with the top layer first, and check the result.

use sampling_params::Dialect::{self, Native};
use sampling_params::{Layer, Parsed, SamplingParams};
use serde_json::Value;

pub(crate) fn layered(layers: &[(Dialect, &str)]) -> Parsed {
    let layers = layers.iter().map(|&(dialect, text)| Layer::parse(text, dialect).unwrap());
    layers.reduce(|upper, lower| upper.over(&lower)).unwrap().resolve().unwrap()
}

/// Checks native fields, of which `null` ones must be unset, and that each warning holds its word.
#[track_caller]
pub(crate) fn check(layers: &[(Dialect, &str)], fields: Value, warnings: &[&str]) {
    let parsed = layered(layers);
    let native = serde_json::to_value(&parsed.params).unwrap();
    for (name, value) in fields.as_object().unwrap() {
        assert_eq!(&native[name], value, "{name}");
    }
    let said: Vec<String> = parsed.warnings.iter().map(ToString::to_string).collect();
    assert!(
        said.len() == warnings.len()
            && said.iter().zip(warnings).all(|(text, word)| text.contains(word)),
        "{said:?}"
    );
    assert_eq!(SamplingParams::parse(&native.to_string(), Native).unwrap().params, parsed.params);
}
