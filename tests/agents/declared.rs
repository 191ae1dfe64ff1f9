//! Formats that a user declares.

use sampling_engine::{ArgumentSyntax, ToolFormat};
use serde_json::json;

use crate::model::{Model, STOP, Tokens};
use crate::{brew, calls_of, with_tea};

fn model_of(format: ToolFormat) -> Model {
    let tokens = Tokens::new(&["<|START_ACTION|>", "<|END_ACTION|>", "｜DSML｜"], &[]);
    Model::new(tokens, |builder| builder.tool_format(format))
}

#[test]
fn a_family_that_is_not_built_in_is_one_declaration() {
    let arguments = brew().1;
    let functionary = ToolFormat::new("<function=", ">", "</function>");
    let minimax = ToolFormat::from_template(r#"<invoke name="{name}"> {arguments} </invoke>"#)
        .with_arguments(ArgumentSyntax::tagged(r#"<parameter name="{key}">{value}</parameter>"#))
        .enclosed_by("<minimax:tool_call>", "</minimax:tool_call>");
    let command = ToolFormat::from_template(
        r#"{ "tool_call_id": "{id}{number}{/id}", "tool_name": "{name}", "parameters": {arguments} }"#,
    )
    .enclosed_by("<|START_ACTION|> [", "] <|END_ACTION|>")
    .separated_by(",");

    let deepseek = ToolFormat::from_template(
        r#"<｜DSML｜invoke name="{name}"> {arguments} </｜DSML｜invoke>"#,
    )
    .with_arguments(ArgumentSyntax::tagged(
        r#"<｜DSML｜parameter name="{key}" string="{word}">{value}</｜DSML｜parameter>"#,
    ))
    .enclosed_by("<｜DSML｜function_calls>", "</｜DSML｜function_calls>");

    for (format, text, id) in [
        (
            deepseek,
            "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"brew\">\n\
             <｜DSML｜parameter name=\"leaf\" string=\"true\">Assam</｜DSML｜parameter>\n\
             <｜DSML｜parameter name=\"cups\" string=\"false\">2</｜DSML｜parameter>\n\
             </｜DSML｜invoke>\n</｜DSML｜function_calls>"
                .into(),
            None,
        ),
        (functionary, format!("<function=brew>{arguments}</function>"), None),
        (
            minimax,
            "<minimax:tool_call>\n<invoke name=\"brew\">\n<parameter name=\"leaf\">Assam</parameter>\n\
             <parameter name=\"cups\">2</parameter>\n</invoke>\n</minimax:tool_call>"
                .into(),
            None,
        ),
        (
            command,
            format!(
                "<|START_ACTION|>[\n    {{\"tool_call_id\": \"0\", \"tool_name\": \"brew\", \"parameters\": {arguments}}}\n]<|END_ACTION|>"
            ),
            Some("0"),
        ),
    ] {
        let model = model_of(format);
        let start = model.start(with_tea(json!({})));
        let message = model.message(&start, &format!("At once.{text}"));
        assert_eq!((calls_of(&message), &*message.answer), (vec![brew()], "At once."));
        assert_eq!(message.tool_calls[0].id.as_deref(), id);
        assert!(!model.accepts(&start, &text.replace("brew", "boil")));
    }
}

#[test]
fn the_texts_of_a_format_made_with_new_are_exact() {
    let model = model_of(ToolFormat::new("call {name} ", " with ", ".").separated_by(" and "));
    let start = model.start(with_tea(json!({"tool_choice": "required"})));
    let call = "call {name} rest with {}.";
    assert_eq!(model.message(&start, &format!("{call} and {call}")).tool_calls.len(), 2);
    assert!(!model.accepts(&start, &call.replace(" with ", "with")));
}

#[test]
fn a_faulty_declaration_refuses_only_requests_with_tools() {
    let tagged = |template: &str| ArgumentSyntax::tagged(template);
    for (format, hint) in [
        (ToolFormat::from_template("<call>{arguments}{name}"), "{name} and then {arguments}"),
        (ToolFormat::from_template("{name}{arguments}"), "fixed text"),
        (ToolFormat::from_template("<call>{arguments}"), "with {name}"),
        (ToolFormat::GLM.with_arguments(tagged("<{key} {number}>{value};")), "no placeholder but"),
        (ToolFormat::new("", ">", "</function>"), "a text before"),
        (ToolFormat::HERMES.separated_by("{name}"), "outside its calls"),
        (ToolFormat::GLM.with_arguments(tagged("{key}{value}")), "{key} and {value}"),
        (ToolFormat::MISTRAL_ARGS.with_arguments(tagged("<{key}>{value};")), "follows tagged"),
    ] {
        let model = model_of(format);
        let error = model.try_start(STOP, with_tea(json!({}))).unwrap_err().to_string();
        assert!(error.contains("tool_format") && error.contains(hint), "{error}");
        assert!(model.accepts(&model.start(json!({})), "Tea."));
    }
}
