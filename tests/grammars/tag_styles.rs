//! The keys of the `json_schema` format: its styles, `any_order` and `max_whitespace_cnt`.

use serde_json::{Value, json};

use crate::model::{Grammar, refusal, tagged};
use crate::tag_formats::{sequence, tag, text};

/// Each style with tags, and how it writes an argument. `STRING` says whether the value is a string.
const STYLES: [(&str, &str); 6] = [
    ("qwen_xml", "<parameter=KEY>VALUE</parameter>"),
    ("qwen_xml", "<parameter=KEY>\nVALUE\n</parameter>"),
    ("minimax_xml", r#"<parameter name="KEY">VALUE</parameter>"#),
    ("glm_xml", "<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>"),
    ("deepseek_xml", r#"<｜DSML｜parameter name="KEY" string="STRING">VALUE</｜DSML｜parameter>"#),
    (
        "deepseek_v4_1_xml",
        r#"<｜DSML｜ parameter name="KEY" string="STRING">VALUE</｜DSML｜ parameter>"#,
    ),
];

fn in_style(style: &str) -> Value {
    let properties = json!({
        "city": {"type": "string"},
        "days": {"type": "integer", "multipleOf": 7},
        "mode": {"enum": ["rail", "sea"]},
        "stops": {"type": "array", "items": {"type": "string"}},
    });
    let schema = json!({"type": "object", "properties": properties, "required": ["city"], "additionalProperties": false});
    json!({"type": "json_schema", "json_schema": schema, "style": style})
}

/// Writes arguments by a template of [`STYLES`], each on its own line.
fn written(template: &str, arguments: &[(&str, &str)]) -> String {
    let write = |&(key, value): &(&str, &str)| {
        let is_string = ["city", "mode"].contains(&key).to_string();
        template.replace("KEY", key).replace("STRING", &is_string).replace("VALUE", value)
    };
    arguments.iter().map(write).collect::<Vec<_>>().join("\n")
}

#[test]
fn tagged_arguments_have_bare_strings_and_other_values_in_json() {
    for (style, template) in STYLES {
        let city = ("city", "a \"b\" </c>\n<");
        Grammar::of_format(in_style(style))
            .allows(&[
                &written(template, &[("city", "")]),
                &written(
                    template,
                    &[city, ("days", "14"), ("mode", "sea"), ("stops", r#"["x", "y"]"#)],
                ),
            ])
            .refuses(&[
                "",
                &written(template, &[("days", "14")]),
                &written(template, &[city, city]),
                &written(template, &[city, ("days", "15")]),
                &written(template, &[city, ("mode", "\"sea\"")]),
                &written(template, &[city, ("stops", "[x]")]),
                &written(template, &[city, ("other", "1")]),
                &written(template, &[("days", "14"), city]),
            ]);
    }
}

#[test]
fn white_space_can_follow_the_last_argument_wherever_the_arguments_end() {
    for (style, template) in STYLES {
        let arguments = written(template, &[("city", "a"), ("days", "7")]);
        Grammar::of_format(in_style(style)).allows(&[&format!("\n{arguments}\n")]);
        for end in ["</f>", "\n</f>", "<|b|>"] {
            for format in [
                tag("<f>", in_style(style), end),
                sequence(&[text("<f>"), in_style(style), text(end)]),
            ] {
                Grammar::of_format(format)
                    .allows(&[&format!("<f>{arguments}{end}"), &format!("<f>\n{arguments}\n{end}")])
                    .refuses(&[&format!("<f>{end}"), &format!("<f>{arguments}")]);
            }
        }
    }
}

#[test]
fn deepseeks_tags_say_truly_whether_a_value_is_a_string() {
    let argument = |is_string: bool, value: &str| {
        STYLES[4]
            .1
            .replace("KEY", "a")
            .replace("STRING", &is_string.to_string())
            .replace("VALUE", value)
    };
    Grammar::of_format(json!({"type": "json_schema", "json_schema": {}, "style": "deepseek_xml"}))
        .allows(&[&argument(true, "[x"), &argument(false, "[1]")])
        .refuses(&[&argument(false, "x")]);
}

#[test]
fn qwen_xml_parameter_is_the_older_name_of_its_style() {
    let schema = &in_style("qwen_xml")["json_schema"];
    Grammar::of_format(json!({"type": "qwen_xml_parameter", "json_schema": schema}))
        .allows(&["<parameter=city>a</parameter>"])
        .refuses(&[r#"{"city":"a"}"#]);
}

#[test]
fn gemmas_style_has_bare_keys_and_its_own_quotation_mark() {
    Grammar::of_format(in_style("gemma"))
        .allows(&[r#"{city:<|"|>a "b"<|"|>,days:7,stops:[<|"|>x<|"|>]}"#])
        .refuses(&[r#"{city:"a"}"#, r#"{"city":<|"|>a<|"|>}"#, "{days:7}"]);
}

#[test]
fn any_order_still_wants_the_required_properties_and_each_only_once() {
    for (style, template) in STYLES {
        let mut format = in_style(style);
        format["any_order"] = true.into();
        let [city, days] = [("city", "a"), ("days", "7")];
        Grammar::of_format(format)
            .allows(&[&written(template, &[days, city]), &written(template, &[city, days])])
            .refuses(&[&written(template, &[days]), &written(template, &[days, city, days])]);
    }
}

#[test]
fn any_order_keeps_track_of_64_properties_and_refuses_more() {
    let key = |at: usize| format!("p{at}");
    let format = |count: usize| {
        let properties: Value = (0..count).map(|at| (key(at), json!({}))).collect();
        let schema = json!({"properties": properties, "minProperties": count, "additionalProperties": false});
        json!({"type": "json_schema", "json_schema": schema, "any_order": true})
    };
    let backwards =
        |count: usize| Value::from_iter((0..count).rev().map(|at| (key(at), 0))).to_string();
    Grammar::of_format(format(64)).allows(&[&backwards(64)]).refuses(&[&backwards(63)]);
    assert!(refusal(tagged(format(65))).contains("only 64"));
}

#[test]
fn max_whitespace_cnt_bounds_every_run_of_white_space() {
    for (style, templates) in [
        ("json", &["{_}", r#"{"a":[_]}"#, r#"{"a":_1}"#, r#"{"a":1_}"#][..]),
        (
            "qwen_xml",
            &[
                "_<parameter=a>1</parameter>",
                "<parameter=a>1_</parameter>",
                "<parameter=a>1</parameter>_",
            ],
        ),
    ] {
        for most in [0, 2] {
            let schema = json!({"additionalProperties": {"type": ["integer", "array"]}});
            let grammar = Grammar::of_format(
                json!({"type": "json_schema", "json_schema": schema, "style": style, "max_whitespace_cnt": most}),
            );
            for template in templates {
                grammar
                    .allows(&[&template.replace('_', &" ".repeat(most))])
                    .refuses(&[&template.replace('_', &" ".repeat(most + 1))]);
            }
        }
    }
}

#[test]
fn excludes_apply_to_keys_and_to_strings_without_a_pattern() {
    let schema = json!({"properties": {"code": {"type": "string", "pattern": "^[a-z]+$"}}, "additionalProperties": {"type": "string"}});
    for (style, template) in [
        ("json", r#"{"KEY":"VALUE"}"#),
        ("gemma", r#"{KEY:<|"|>VALUE<|"|>}"#),
        ("qwen_xml", "<parameter=KEY>VALUE</parameter>"),
    ] {
        let argument = |key: &str, value: &str| written(template, &[(key, value)]);
        Grammar::of_format(json!({"type": "json_schema", "json_schema": schema, "style": style, "excludes": ["no"]}))
            .allows(&[&argument("on", "n o"), &argument("code", "no")])
            .refuses(&[&argument("a", "snow"), &argument("snow", "a")]);
    }
}
