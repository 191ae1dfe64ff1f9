//! Long lists of tools: ordinary ones work, and the others are refused before they cost much.

use sampling_engine::{Dialect, SamplingParams};
use serde_json::{Value, json};

use crate::family::{FAMILIES, Family, HERMES};
use crate::function;
use crate::model::{Model, STOP};

fn untrusted(family: Family) -> Model {
    Model::new(family.tokens(), |builder| builder.tool_format(family.format()).untrusted_limits())
}

/// A tool with five arguments, whose names no other tool has.
fn ordinary_tool(number: usize) -> Value {
    let properties = json!({
        format!("query{number}"): {"type": "string"},
        format!("limit{number}"): {"type": "integer", "minimum": 1, "maximum": 100},
        format!("order{number}"): {"enum": ["newest", "oldest", format!("by{number}")]},
        format!("tags{number}"): {"type": "array", "items": {"type": "string"}},
        format!("exact{number}"): {"type": "boolean"},
    });
    let parameters = json!({"properties": properties, "required": [format!("query{number}")]});
    function(&format!("search{number}"), parameters)
}

#[test]
fn five_hundred_ordinary_tools_fit_the_untrusted_limits_in_every_format() {
    let tools = Value::from_iter((0..500).map(ordinary_tool));
    for family in FAMILIES {
        let model = untrusted(family);
        let start = model.start(json!({"tools": tools}));
        assert_eq!(start.warnings(), [], "{}", family.name);
        let text = family.calls(&[("search499".into(), json!({"query499": "tea"}))]);
        assert_eq!(model.message(&start, &text).tool_calls.len(), 1, "{}", family.name);
    }
}

#[test]
fn a_list_with_too_many_tools_is_refused_at_once() {
    let tools = Value::from_iter((0..4097).map(|number| json!({"name": number.to_string()})));
    let error = HERMES.model().try_start(STOP, json!({"tools": tools})).unwrap_err();
    assert_eq!(error.to_string(), "tools is a list of 4097, but must be a list of at most 4096");
}

#[test]
fn tools_whose_grammar_would_be_too_large_fail_without_compiling() {
    let tool = |number: usize| {
        let parameters = json!({"properties": {format!("a{number}"): {"format": "uri"}}});
        json!({"name": number.to_string(), "parameters": parameters})
    };
    let request = json!({"tools": Value::from_iter((0..3000).map(tool))});
    let params = SamplingParams::from_body(&request, Dialect::Native).unwrap().params;
    let sequence = untrusted(HERMES).sampler.sequence(&params, &[0]).unwrap();
    let error = sequence.wait_for_grammar().unwrap_err().to_string();
    assert!(error.contains("tools is invalid: it is too large"), "{error}");
}

#[test]
fn a_tool_that_is_not_strict_loses_a_schema_that_is_too_costly() {
    let parameters = json!({"properties": {"a": {"pattern": r"\p{L}".repeat(1000)}}});
    let start = HERMES.model().start(json!({"tools": [function("f", parameters)]}));
    assert!(start.warnings()[0].to_string().contains("limit on work"), "{:?}", start.warnings());
}
