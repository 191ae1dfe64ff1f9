//! What the source of a chat template says about its model: how it writes tool calls and thinking.

const HARMONY: &str = "harmony";

/// Each family of tool calls, with signs that its templates all have. The first row that fits counts,
/// so a family comes before any other whose signs its templates can also have.
///
/// A row has enough signs to miss the families that merely share a marker with it, since a grammar
/// for the wrong family forces a model to write what it has never seen.
const FAMILIES: &[(&str, &[&str])] = &[
    (HARMONY, &["<|channel|>", "functions.", "<|message|>", "<|call|>"]),
    ("gemma-4", &["<|tool_call>call:", "<tool_call|>", "<|\"|>"]),
    ("kimi-k2", &["<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>"]),
    ("deepseek-v3", &["<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "```json"]),
    ("deepseek-v3.1", &["<｜tool▁call▁begin｜>", "<｜tool▁sep｜>"]),
    ("mistral-args", &["[TOOL_CALLS]", "[ARGS]"]),
    ("mistral", &["[TOOL_CALLS]", "[AVAILABLE_TOOLS]"]),
    ("qwen-xml", &["<tool_call>", "<function=", "<parameter="]),
    ("glm", &["<tool_call>", "<arg_key>", "<arg_value>"]),
    ("hermes", &["<tool_call>", "</tool_call>", "\"name\":", "\"arguments\":"]),
    // These two families have no marker, so their signs are from what the template tells the model.
    ("pythonic", &["[func_name1("]),
    ("llama3", &["{\"name\": function name, \"parameters\":", "<|eot"]),
];

/// Signs of the templates that fit a row of [`FAMILIES`], but whose models write something else.
const LOOKALIKES: &[&str] = &[
    // Apriel mentions Hermes' marker, but puts a list of calls after this one.
    "<tool_calls>",
    // LLM-jp's Harmony has a space after each special token.
    "llm-jp-harmony",
];

/// The markers that open and end thinking.
const THINKING_MARKERS: &[(&str, &str)] = &[
    ("<|channel>thought\n", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    // Last, because a template with markers of its own may also strip these from earlier turns.
    ("<think>", "</think>"),
];

/// The name of the family whose tool calls the template writes or asks for. `None` if it has no
/// calls, or has those of an unknown family.
pub(crate) fn family_of(template: &str) -> Option<&'static str> {
    if LOOKALIKES.iter().any(|sign| template.contains(sign)) {
        return None;
    }
    // Whether a quotation mark is escaped depends only on the kind of Jinja string that it is in.
    let template = template.replace("\\\"", "\"");
    let fits = |signs: &[&str]| signs.iter().all(|sign| template.contains(sign));
    FAMILIES.iter().find(|(_, signs)| fits(signs)).map(|&(family, _)| family)
}

/// The markers that open and end the model's thinking. `None` if the template has no known ones,
/// and for Harmony, whose thinking is a channel of its format.
pub(crate) fn thinking_markers_of(template: &str) -> Option<(&'static str, &'static str)> {
    if family_of(template) == Some(HARMONY) {
        return None;
    }
    // One marker is enough: some templates only open the thinking, and some only cut it from earlier turns.
    let fits = |(start, end): &(&str, &str)| template.contains(start) || template.contains(end);
    THINKING_MARKERS.iter().copied().find(fits)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HARMONY_CALL: &str =
        "to=functions.{{ f }}<|channel|>commentary<|message|>{{ a }}<|call|>";

    #[test]
    fn each_family_is_told_by_how_it_writes_a_call() {
        for (family, template) in [
            ("harmony", HARMONY_CALL),
            ("gemma-4", r#"<|tool_call>call:{{ f }}{k:<|"|>{{ v }}<|"|>}<tool_call|>"#),
            ("kimi-k2", "<|tool_calls_section_begin|>{{ id }}<|tool_call_argument_begin|>"),
            ("deepseek-v3", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f }}\n```json\n"),
            ("deepseek-v3.1", "<｜tool▁call▁begin｜>{{ f }}<｜tool▁sep｜>{{ a }}"),
            ("mistral-args", "[AVAILABLE_TOOLS]{{ t }}[TOOL_CALLS]{{ f }}[ARGS]{{ a }}"),
            ("mistral", "[AVAILABLE_TOOLS]{{ t }}[TOOL_CALLS]{{ calls | tojson }}"),
            ("qwen-xml", "<tool_call><function={{ f }}><parameter={{ k }}>"),
            ("glm", "<tool_call>{{ f }}<arg_key>{{ k }}</arg_key><arg_value>"),
            ("hermes", r#"<tool_call>{"name": "{{ f }}", "arguments": {{ a }}}</tool_call>"#),
            ("pythonic", "Answer with [func_name1(key=value)].<|eot|>"),
            ("llama3", r#"Write {"name": function name, "parameters": a map}.<|eot_id|>"#),
        ] {
            assert_eq!(family_of(template), Some(family), "{template}");
        }
    }

    #[test]
    fn a_sign_counts_with_its_quotation_marks_escaped() {
        let template = r#"{{ "<tool_call>{\"name\": f, \"arguments\": a}</tool_call>" }}"#;
        assert_eq!(family_of(template), Some("hermes"));
    }

    #[test]
    fn json_elsewhere_in_a_template_does_not_make_it_hermes() {
        let json = r#"{"name": "{{ f }}", "arguments": {{ schema }}}"#;
        let xml = "<tool_call><function={{ f }}><parameter={{ k }}></tool_call>";
        assert_eq!(family_of(&format!("{json}{xml}")), Some("qwen-xml"));
    }

    #[test]
    fn a_template_with_no_calls_or_with_unknown_ones_has_no_family() {
        for template in [
            "",
            "{% for m in messages %}{{ m.content }}<|eot_id|>{% endfor %}",
            "<seed:tool_call><function={{ f }}><parameter={{ k }}>",
            "<function={{ f }}>{{ a }}</function>",
            r#"Use <tool_call></tool_call>: <tool_calls>[{"name": f, "arguments": a}]"#,
            &format!("{{# llm-jp-harmony #}}{HARMONY_CALL}"),
            r#"<tool_call><invoke name="{{ f }}">{{ call["arguments"] }}</tool_call>"#,
            r#"<function_call>{"name": function name, "parameters": a map}"#,
            "<|tool_call_start|>[{{ f }}({{ k }}={{ v }})]<|tool_call_end|>",
            "<|start|>assistant to={{ f }}<|message|>",
        ] {
            assert_eq!(family_of(template), None, "{template}");
        }
    }

    #[test]
    fn either_thinking_marker_gives_both() {
        for &(start, end) in THINKING_MARKERS {
            let opens = format!("{{% if add_generation_prompt %}}{start}{{% endif %}}");
            assert_eq!(thinking_markers_of(&opens), Some((start, end)));
            let cuts = format!("{{{{ m.content.split('{end}') | last }}}}");
            assert_eq!(thinking_markers_of(&cuts), Some((start, end)));
        }
    }

    #[test]
    fn a_models_own_thinking_markers_come_before_the_usual_ones() {
        let template = "[THINK]{{ m.content.split('</think>') | first }}[/THINK]";
        assert_eq!(thinking_markers_of(template), Some(("[THINK]", "[/THINK]")));
    }

    #[test]
    fn harmony_and_models_that_do_not_think_have_no_markers() {
        assert_eq!(thinking_markers_of(&format!("{HARMONY_CALL}</think>")), None);
        assert_eq!(thinking_markers_of("I think that {{ m.thinking }}"), None);
    }
}
