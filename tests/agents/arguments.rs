//! How a tool's schema holds its arguments, with and without `strict`.

use serde_json::{Value, json};

use crate::family::{FAMILIES, HERMES};
use crate::model::STOP;
use crate::{brew, calls_of, function, tea_tools, with_tea};

fn strict(mut tool: Value) -> Value {
    tool["function"]["strict"] = json!(true);
    tool
}

/// A tool whose one argument, `x`, has this schema.
fn taking(schema: &Value) -> Value {
    function("f", json!({"type": "object", "properties": {"x": schema}, "required": ["x"]}))
}

fn call_with(value: &str) -> String {
    format!(r#"<tool_call>{{"name": "f", "arguments": {{"x": {value}}}}}</tool_call>"#)
}

#[test]
fn arguments_come_in_any_order_unless_the_tool_is_strict() {
    let reversed = [("brew".to_owned(), json!({"leaf": "Assam", "cups": 2}))];
    for family in FAMILIES {
        let model = family.model();
        let loose = model.start(with_tea(json!({})));
        assert_eq!(calls_of(&model.message(&loose, &family.calls(&reversed))), reversed);

        let ordered = model.start(json!({"tools": [strict(tea_tools()[0].clone())]}));
        assert!(model.accepts(&ordered, &family.calls(&[brew()])), "{}", family.name);
        assert!(model.finds_no_call(&ordered, &family.calls(&reversed)), "{}", family.name);
    }
}

#[test]
fn no_argument_comes_twice() {
    let twice = [("brew".to_owned(), json!({"leaf": "Assam", "LEAF": "Ceylon"}))];
    for family in FAMILIES {
        let model = family.model();
        let start = model.start(with_tea(json!({})));
        let text = family.calls(&twice);
        assert!(model.accepts(&start, &text), "{text}");
        assert!(model.finds_no_call(&start, &text.replace("LEAF", "leaf")), "{text}");
    }
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_left_out_or_refuses_a_strict_tool() {
    let model = HERMES.model();
    // Each row has a value that fits, and one that breaks the rest of the schema.
    for (keyword, schema, fitting, breaking) in [
        (
            "uniqueItems",
            json!({"type": "array", "uniqueItems": true, "maxItems": 2}),
            "[1, 2]",
            "[1, 2, 3]",
        ),
        ("contains", json!({"type": "array", "contains": {"const": 1}}), "[1]", "1"),
        (
            "propertyNames",
            json!({"type": "object", "propertyNames": {"maxLength": 1}}),
            r#"{"a": 1}"#,
            "[]",
        ),
        ("not", json!({"type": "integer", "not": {"const": 3}}), "4", "4.5"),
        ("if", json!({"type": "integer", "if": {"minimum": 3}, "then": {"const": 4}}), "4", "null"),
        (
            "pattern",
            json!({"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 3}),
            r#""a-b""#,
            r#""abcd""#,
        ),
        ("pattern", json!({"type": "string", "pattern": r"\btea\b"}), r#""tea""#, "1"),
    ] {
        let start = model.start(json!({"tools": [taking(&schema)]}));
        let warnings = Vec::from_iter(start.warnings().iter().map(ToString::to_string));
        assert!(warnings.len() == 1 && warnings[0].contains(keyword), "{warnings:?}");
        assert_eq!(model.message(&start, &call_with(fitting)).tool_calls.len(), 1);
        assert!(!model.accepts(&start, &call_with(breaking)), "{schema}");

        let request = json!({"tools": [strict(taking(&schema))]});
        let error = model.try_start(STOP, request).unwrap_err().to_string();
        assert!(error.contains(keyword) && error.contains("\"f\""), "{error}");
    }
}

#[test]
fn ordinary_schemas_need_no_warning() {
    let model = HERMES.model();
    for (schema, value) in [
        (json!({"type": "string", "format": "file-path"}), r#""/tmp""#),
        (json!({"type": "string"}), r#""\u00e9 \ud83e\udd80 \/ \b\f\n\r\t\\\"""#),
        (json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX}), "-12"),
        (json!({"type": ["string", "null"], "default": null, "description": "A leaf."}), "null"),
        (json!({"type": "string", "nullable": true}), "null"),
        (json!({"type": "array", "uniqueItems": false}), "[1, 1]"),
    ] {
        for tool in [taking(&schema), strict(taking(&schema))] {
            let start = model.start(json!({"tools": [tool]}));
            assert_eq!(start.warnings(), []);
            let calls = model.message(&start, &call_with(value)).tool_calls;
            assert_eq!(calls[0].arguments, format!(r#"{{"x": {value}}}"#));
        }
    }
}

#[test]
fn no_schema_of_a_tool_that_is_not_strict_fails_the_request() {
    for family in FAMILIES {
        let model = family.model();
        for parameters in [
            json!(false),
            json!("object"),
            json!({"type": "string"}),
            json!({"type": "dict", "properties": {"x": {"type": "float"}}}),
            json!({"$ref": "#/$defs/missing"}),
            json!({"$ref": "#"}),
            json!({"properties": {"x": {"$ref": "other.json"}}, "required": ["x"]}),
            json!({"properties": {"x": {"enum": []}}, "required": ["x"]}),
            json!({"properties": {"x": {"type": "integer", "minimum": 3, "maximum": 1}}, "required": ["x"]}),
            json!({"properties": {"x": {"type": "string", "pattern": "("}}, "required": true}),
            json!({"properties": {"x": {"type": "string", "pattern": "^a$", "minLength": 2}}, "required": ["x"]}),
            json!({"properties": {"x": {"type": "string", "maxLength": 1_000_000_000}}}),
            json!({"properties": {"a b>=": {}, "": {}}, "required": ["a b>=", ""]}),
        ] {
            let tools = json!([function("odd", parameters.clone()), tea_tools()[0]]);
            let start = model.start(json!({"tools": tools}));
            let message = model.message(&start, &family.calls(&[brew()]));
            assert_eq!(calls_of(&message), [brew()], "{parameters}");

            let named = json!({"type": "function", "function": {"name": "odd"}});
            let mut sequence = model
                .start(json!({"tools": tools, "tool_choice": named, "max_tokens": 150, "seed": 1}));
            let mut logits = vec![0.0; model.sampler.vocab_size()];
            logits[..=usize::from(b' ')].fill(-20.0);
            logits[model.tokens.ids(family.thinking.0)[0] as usize] = -20.0;
            while sequence.finish_reason().is_none() {
                let stepped = model.step(&mut sequence, logits.clone());
                assert!(stepped.is_ok(), "{parameters} after {:?}: {stepped:?}", sequence.text());
            }
        }
    }
}

#[test]
fn options_for_writing_json_in_a_tool_give_a_warning() {
    let tool = function("f", json!({"x-guidance": {"whitespace_flexible": false}}));
    let start = HERMES.model().start(json!({"tools": [tool]}));
    assert!(start.warnings()[0].to_string().contains("x-guidance"));
}

#[test]
fn a_tool_that_is_no_function_is_left_alone_with_a_warning() {
    let model = HERMES.model();
    let start = model.start(json!({"tools": [{"type": "code_interpreter"}, tea_tools()[0]]}));
    assert!(start.warnings()[0].to_string().contains("code_interpreter"));
    assert_eq!(calls_of(&model.message(&start, &HERMES.calls(&[brew()]))), [brew()]);
}

#[test]
fn five_hundred_tools_can_be_offered_under_the_untrusted_limits() {
    let schema = &tea_tools()[0]["function"]["parameters"];
    let tool = |number: usize| {
        let mut schema = schema.clone();
        schema["properties"][format!("extra_{number}")] = json!({"enum": [number, "none"]});
        function(&format!("brew_{number}"), schema)
    };
    let call = [("brew_499".to_owned(), json!({"extra_499": 499, "leaf": "Assam"}))];
    for family in FAMILIES {
        let model = crate::model::Model::new(family.tokens(), |builder| {
            builder.tool_format(family.format()).untrusted_limits()
        });
        let start =
            model.start(json!({"tools": Value::from_iter((0..500).map(tool)), "max_tokens": 500}));
        assert_eq!(calls_of(&model.message(&start, &family.calls(&call))), call);
    }
}

#[test]
fn white_space_in_a_call_cannot_go_on_for_ever() {
    for family in FAMILIES {
        let model = family.model();
        let mut sequence = model.start(json!({"tools": [taking(&json!({"type": "array", "items": {"type": "integer"}}))], "tool_choice": "required"}));
        for id in model.tokens.ids(&family.calls(&[("f".into(), json!({"x": [1, 2]}))])) {
            let mut looping = sequence.clone();
            assert!(!model.draw(&mut looping, &[b'\n'.into(); 250]), "{:?}", sequence.text());
            assert!(model.draw(&mut sequence, &[id]));
        }
    }
}

#[test]
fn a_schema_is_found_under_each_apis_key() {
    let model = HERMES.model();
    for key in ["parameters", "input_schema", "inputSchema"] {
        let tool = json!({"name": "brew", key: tea_tools()[0]["function"]["parameters"]});
        assert!(model.accepts(&model.start(json!({"tools": [tool]})), &HERMES.calls(&[brew()])));
    }
}
