//! The expected texts are those of `apply_chat_template` in transformers 5.27.1, with Jinja2 3.1.6.

use std::fs;

use super::*;

fn load(files: &[(&str, &str)]) -> Option<ChatTemplate> {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    ChatTemplate::load(&ModelFiles::open(folder.path().to_str().unwrap()).unwrap()).unwrap()
}

fn template(source: &str) -> ChatTemplate {
    load(&[("chat_template.jinja", source)]).unwrap()
}

fn greeting() -> Value {
    json!([{"role": "user", "content": "hi"}])
}

#[track_caller]
fn check(source: &str, expected: &str) {
    assert_eq!(template(source).render(&greeting(), None).unwrap(), expected);
}

#[test]
fn tojson_keeps_the_order_of_keys_and_escapes_only_what_json_must() {
    check(
        r#"{{ {'z': "it's <é> & 潮", 'a': [none, true, 2.0, 1e-7]} | tojson }}"#,
        r#"{"z": "it's <é> & 潮", "a": [null, true, 2.0, 1e-07]}"#,
    );
    check(r"{{ {1: 'a\nb', none: {} } | tojson }}", r#"{"1": "a\nb", "null": {}}"#);
}

#[test]
fn tojson_takes_the_options_of_pythons_dumps() {
    check(r"{{ 'é🌊\x7f' | tojson(ensure_ascii=true) }}", r#""\u00e9\ud83c\udf0a\u007f""#);
    check("{{ 'é' | tojson(ensure_ascii=False) }}", r#""é""#);
    check("{{ 'é' | tojson(2) }}", r#""\u00e9""#);
    check(
        "{{ {'z': [1, []], 'a': {} } | tojson(indent=2) }}",
        "{\n  \"z\": [\n    1,\n    []\n  ],\n  \"a\": {}\n}",
    );
    check("{{ [1, 2] | tojson(indent=0) }}", "[\n1,\n2\n]");
    check(r"{{ [1] | tojson(indent='\t') }}", "[\n\t1\n]");
    check("{{ [1, 2] | tojson(indent=none) }}", "[1, 2]");
    check(
        "{{ {'z': 1, 'a': {'y': 2, 'b': 3} } | tojson(sort_keys=true, separators=(',', ':')) }}",
        r#"{"a":{"b":3,"y":2},"z":1}"#,
    );
}

#[test]
fn values_are_printed_as_python_prints_them() {
    check(
        "{{ none }} {{ true }} {{ 2.0 }} {{ 0.0001 }} {{ 0.00001 }} {{ 1e16 | string }}",
        "None True 2.0 0.0001 1e-05 1e+16",
    );
    check(r#"{{ {'z': [none, 1e-7], 'a': "it's"} }}"#, r#"{'z': [None, 1e-07], 'a': "it's"}"#);
    check(r#"{{ ['\'"\\\n', 'é\u00a0\u200d'] | string }}"#, r#"['\'"\\\n', 'é\xa0\u200d']"#);
    check("{{ '%s %d' | format([1e-7], 2) }}", "[1e-07] 2");
    check("{{ [0, 1e-7][1:] }} {{ (1, 'a') }}", "[1e-07] (1, 'a')");
}

#[test]
fn types_are_tested_as_in_jinja2() {
    check(
        "{{ none is iterable }} {{ missing is iterable }} {{ 'a' is iterable }}",
        "False True True",
    );
    check(
        "{{ 'a' is sequence }} {{ {} is sequence }} {{ [1, 2][1:] is sequence }}",
        "True True True",
    );
    check("{{ 1 is sequence }} {{ none is sequence }}", "False False");
    check("{{ tools is none }} {{ documents is none }}", "True True");
}

#[test]
fn white_space_is_treated_as_in_jinja2() {
    check("a\n\n", "a\n");
    check("a\r\nb\rc", "a\nb\nc");
    check("  {% if true %}\na\n  {% endif %}\nb", "a\nb");
    check(r"{{ 'a\n\nb\n' | indent(2, first=true) }}", "  a\n\n  b\n");
}

#[test]
fn a_generation_block_writes_its_body_in_a_scope_of_its_own() {
    check(
        "a\n  {% generation %}\n{% set x = 1 %}{{ x }} {%- endgeneration -%} [{{ x }}]",
        "a\n1[]",
    );
    check("{%- generation %}{{ '{% generation %}' }}{% endgeneration %}", "{% generation %}");
}

#[test]
fn tools_keep_the_order_of_their_keys() {
    let tools =
        serde_json::from_str(r#"[{"name": "f", "arguments": {"z": 1, "a": null}}]"#).unwrap();
    let text = template("{{ tools | tojson }}").render(&greeting(), Some(&tools));
    assert_eq!(text.unwrap(), r#"[{"name": "f", "arguments": {"z": 1, "a": null}}]"#);
}

#[test]
fn a_message_loses_its_nulls_and_has_its_thinking_under_both_keys() {
    let messages = json!([{"role": "assistant", "content": null, "reasoning": "hm"}]);
    assert_eq!(
        template("{{ messages[0] }}").render(&messages, None).unwrap(),
        "{'thinking': 'hm', 'role': 'assistant', 'reasoning': 'hm', 'reasoning_content': 'hm'}"
    );
}

#[test]
fn templates_get_tokens_python_methods_and_the_date() {
    let source = "{{ bos_token }}{{ messages[0].content.upper() }}{{ eos_token }}{{ image_token }}\
        {{ add_bos_token }}{% if add_generation_prompt %}{{ strftime_now('%Y') | length }}{% endif %}";
    let mut config = json!({
        "add_bos_token": true,
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "extra_special_tokens": {"image_token": "<i>"},
        "chat_template": source,
    });
    let render = |config: &Value| {
        let tokens = ("special_tokens_map.json", r#"{"eos_token": "<old>"}"#);
        let template = load(&[("tokenizer_config.json", &config.to_string()), tokens]).unwrap();
        template.render(&greeting(), None).unwrap()
    };
    assert_eq!(render(&config), "<s>HI<old><i>4");
    config["added_tokens_decoder"] = json!({});
    assert_eq!(render(&config), "<s>HI</s><i>4");
}

#[test]
fn the_template_named_tool_use_is_for_conversations_with_tools() {
    let config = json!({"chat_template": [
        {"name": "tool_use", "template": "{{ tools }}"},
        {"name": "default", "template": "plain"},
    ]});
    let in_config = load(&[("tokenizer_config.json", &config.to_string())]);
    let in_files = load(&[
        ("chat_template.jinja", "plain"),
        ("additional_chat_templates/tool_use.jinja", "{{ tools }}"),
    ]);
    for template in [in_config.unwrap(), in_files.unwrap()] {
        assert_eq!(template.source(), "{{ tools }}");
        assert_eq!(template.render(&greeting(), None).unwrap(), "plain");
        assert_eq!(template.render(&greeting(), Some(&json!([]))).unwrap(), "[]");
    }
    assert_eq!(template("plain").source(), "plain");
}

#[test]
fn a_model_can_have_no_template() {
    assert!(load(&[("tokenizer_config.json", "{}")]).is_none());
}

/// transformers would drop the tools, so these texts are not its own.
#[test]
fn a_template_with_no_place_for_tools_gets_them_in_the_system_message() {
    let template = template("{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}");
    let render = |messages| template.render(&messages, Some(&json!([{}]))).unwrap();
    assert_eq!(render(greeting()), "system: You can call these tools: [{}];user: hi;");
    assert_eq!(
        render(json!([{"role": "system", "content": "Be brief."}])),
        "system: Be brief.\n\nYou can call these tools: [{}];"
    );
}

/// With the first two templates, transformers writes the call only if its caller changes the messages.
#[test]
fn each_kind_of_deepseeks_templates_writes_a_past_call() {
    let call = json!({"function": {"name": "tide", "arguments": {"port": "Oban", "days": 2}}});
    let messages = json!([{"role": "assistant", "content": "", "tool_calls": [call]}]);
    for (condition, arguments) in [
        ("m.content is string", "call.function.arguments"),
        ("m.content is none", "call.function.arguments"),
        ("true", "call.function.arguments | tojson"),
    ] {
        let source = "{% for m in messages if CONDITION %}{% for call in m.tool_calls %}\
            {{ '<｜tool▁call▁begin｜>' + ARGUMENTS }}{% endfor %}{% endfor %}";
        let source = source.replace("CONDITION", condition).replace("ARGUMENTS", arguments);
        assert_eq!(
            template(&source).render(&messages, None).unwrap(),
            r#"<｜tool▁call▁begin｜>{"port": "Oban", "days": 2}"#,
        );
    }
}

#[test]
fn errors_say_what_is_wrong_with_the_template() {
    for (source, reason) in [
        ("{{ raise_exception('no users') }}", "no users"),
        ("{% generation %}{% unknown %}", "unknown statement"),
        ("{{ missing | tojson }}", "JSON has no undefined"),
        ("{{ 1 | tojson(width=2) }}", "width"),
    ] {
        let error = format!("{:#}", template(source).render(&greeting(), None).unwrap_err());
        assert!(error.contains(reason), "{error}");
    }
}
