//! How a model writes tool calls, and the grammar that makes it write valid ones.

use std::borrow::Cow;
use std::collections::HashSet;

use sampling_params::{Grammar, ParamsError, SamplingParams, ToolChoice, Warning, refuse, require};
use serde_json::{Value, json};

type Text = Cow<'static, str>;

/// The fixed texts around a model's tool calls. Give it to [`SamplerBuilder::tool_format`](crate::SamplerBuilder::tool_format).
///
/// The calls are the opening, and then each call with the separator between them, and then the closing. A call is
/// three texts with the function's name and its arguments, as JSON, between them. A special token in any of
/// these stands for itself.
///
/// ```
/// # use sampling_engine::ToolFormat;
/// let format = ToolFormat::new("<function=", ">", "</function>").separated_by("\n");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct ToolFormat {
    pub(crate) opening: Text,
    pub(crate) before_name: Text,
    pub(crate) after_name: Text,
    after_arguments: Text,
    separator: Text,
    closing: Text,
    /// How many bytes of the calls' start commit the model to them, unless it takes them all.
    trigger_len: Option<usize>,
    pub(crate) is_only_at_start: bool,
}

impl ToolFormat {
    /// That of Hermes 2 and 3, and of Qwen 2.5 and 3: `<tool_call>\n{"name": "f", "arguments": {…}}\n</tool_call>`.
    pub const HERMES: Self = Self::of(
        ["", "<tool_call>\n{\"name\": \"", "\", \"arguments\": ", "}\n</tool_call>", "\n", ""],
        "<tool_call>",
        false,
    );

    /// That of Llama 3.1 to 3.3, whose whole answer is `{"name": "f", "parameters": {…}}`.
    pub const LLAMA_3: Self =
        Self::of(["", "{\"name\": \"", "\", \"parameters\": ", "}", "; ", ""], "{\"name\"", true);

    /// That of Mistral Nemo: `[TOOL_CALLS][{"name": "f", "arguments": {…}}]`.
    pub const MISTRAL: Self = Self::of(
        ["[TOOL_CALLS][", "{\"name\": \"", "\", \"arguments\": ", "}", ", ", "]"],
        "[TOOL_CALLS]",
        false,
    );

    /// That of Ministral 3: `[TOOL_CALLS]f[ARGS]{…}`.
    pub const MISTRAL_ARGS: Self =
        Self::of(["", "[TOOL_CALLS]", "[ARGS]", "", "", ""], "[TOOL_CALLS]", false);

    const fn of(texts: [&'static str; 6], trigger: &str, is_only_at_start: bool) -> Self {
        Self {
            opening: Cow::Borrowed(texts[0]),
            before_name: Cow::Borrowed(texts[1]),
            after_name: Cow::Borrowed(texts[2]),
            after_arguments: Cow::Borrowed(texts[3]),
            separator: Cow::Borrowed(texts[4]),
            closing: Cow::Borrowed(texts[5]),
            trigger_len: Some(trigger.len()),
            is_only_at_start,
        }
    }

    /// The three texts of a call. The first two must not be empty, or a request with tools is refused.
    pub fn new(
        before_name: impl Into<Text>,
        after_name: impl Into<Text>,
        after_arguments: impl Into<Text>,
    ) -> Self {
        let (before_name, after_name, after_arguments) =
            (before_name.into(), after_name.into(), after_arguments.into());
        Self {
            before_name,
            after_name,
            after_arguments,
            trigger_len: None,
            ..Self::of([""; 6], "", false)
        }
    }

    /// Sets the text between two calls.
    pub fn separated_by(self, separator: impl Into<Text>) -> Self {
        Self { separator: separator.into(), ..self }
    }

    /// Sets the texts before and after all the calls. The opening alone then commits the model to calling.
    pub fn enclosed_by(self, opening: impl Into<Text>, closing: impl Into<Text>) -> Self {
        let opening: Text = opening.into();
        Self {
            trigger_len: Some(opening.len()).filter(|&length| length > 0),
            opening,
            closing: closing.into(),
            ..self
        }
    }

    /// No text can come before the calls. This suits a format whose start could also be part of an answer.
    pub fn only_at_start(self) -> Self {
        Self { is_only_at_start: true, ..self }
    }

    pub(crate) fn texts(&self) -> [&str; 6] {
        [
            &self.opening,
            &self.before_name,
            &self.after_name,
            &self.after_arguments,
            &self.separator,
            &self.closing,
        ]
    }

    /// As xgrammar's structural tag. `schema` is that of an answer without calls.
    fn tag(
        &self,
        tools: &[(&str, Value)],
        params: &SamplingParams,
        schema: Option<Value>,
    ) -> Value {
        let start = format!("{}{}", self.opening, self.before_name);
        let (trigger, choice) = (
            &start[..self.trigger_len.unwrap_or(start.len())],
            params.tool_choice.clone().unwrap_or_default(),
        );
        let call = |(name, schema): &(&str, Value)| {
            let content = json!({"type": "json_schema", "json_schema": schema});
            json!({"begin": format!("{name}{}", self.after_name), "content": content, "end": self.after_arguments})
        };
        let calls = json!({
            "type": "tags_with_separator",
            "tags": Vec::from_iter(tools.iter().map(call)),
            "separator": format!("{}{}", self.separator, self.before_name),
            "at_least_one": true,
            "stop_after_first": params.parallel_tool_calls == Some(false) || matches!(choice, ToolChoice::Function(_)),
        });
        let tag = json!({"type": "tag", "begin": start, "content": calls, "end": self.closing});
        let or_else = |answer: Value| json!({"type": "or", "elements": [tag, answer]});
        let free = json!({"type": "any_text", if self.is_only_at_start { "excludes_at_start" } else { "excludes" }: trigger});
        match (choice, schema) {
            (ToolChoice::None, _) => free,
            (ToolChoice::Auto, Some(schema)) => {
                or_else(json!({"type": "json_schema", "json_schema": schema}))
            }
            (ToolChoice::Auto, None) if self.is_only_at_start => or_else(free),
            (ToolChoice::Auto, None) => {
                json!({"type": "triggered_tags", "triggers": [trigger], "tags": [tag], "stop_after_first": true})
            }
            // Models leave a blank line after their thinking.
            _ if params.reasoning_end.is_some() || params.reasoning_end_token_ids.is_some() => {
                json!({"type": "sequence", "elements": [{"type": "regex", "pattern": "\n{0,2}"}, tag]})
            }
            _ => tag,
        }
    }
}

/// The grammar of a request's tools, which replaces any other.
pub(crate) fn grammar(
    params: &SamplingParams,
    format: Option<&ToolFormat>,
    warnings: &mut Vec<Warning>,
) -> Result<Option<Grammar>, ParamsError> {
    let choice = params.tool_choice.as_ref().unwrap_or(&ToolChoice::Auto);
    let must_call = !matches!(choice, ToolChoice::Auto | ToolChoice::None);
    let Some(format) = format else {
        warnings.extend(must_call.then(|| {
            Warning::no_effect(
                "tool_choice",
                "the sampler has not been given the model's tool format",
            )
        }));
        return Ok(None);
    };
    let listed = serde_json::from_str(params.tools.as_ref().map_or("[]", |tools| tools.as_str()));
    let listed: Vec<Value> =
        listed.or_else(|error| refuse!("tools", "something else", "a list ({error})"))?;
    require!(
        !must_call || !listed.is_empty(),
        "tools",
        "empty",
        "at least one, as tool_choice demands a call"
    );
    let other = params.grammars().next();
    if listed.is_empty() || (*choice == ToolChoice::None && other.is_some()) {
        return Ok(None);
    }
    let is_readable = !format.before_name.is_empty() && !format.after_name.is_empty();
    require!(
        is_readable,
        "a text around the name in the sampler's tool format",
        "empty",
        "not empty"
    );

    let mut tools: Vec<(&str, Value)> =
        listed.iter().enumerate().map(|(at, tool)| function(at, tool)).collect::<Result<_, _>>()?;
    let mut names = HashSet::new();
    if let Some((name, _)) = tools.iter().find(|(name, _)| !names.insert(*name)) {
        return Err(ParamsError::repeated("tools", name));
    }
    if let ToolChoice::Function(name) = choice {
        tools.retain(|tool| tool.0 == name);
        require!(
            !tools.is_empty(),
            "the function in tool_choice",
            format!("{name:?}"),
            "one of the tools"
        );
    }
    let schema = match other {
        None => None,
        Some(other) if must_call => {
            warnings.push(Warning::no_effect(other.field(), "tool_choice demands a call"));
            None
        }
        Some(Grammar::Json(schema)) => serde_json::from_str(schema.as_str()).ok(),
        Some(other) => refuse!(
            other.field(),
            "set",
            "unset beside tools that the model may call; only json_schema can be set there"
        ),
    };
    Ok(Some(Grammar::Tools(json!({"format": format.tag(&tools, params, schema)}).to_string())))
}

/// A tool's name and the schema of its arguments. Chat has them under `function`, and the other APIs do not.
fn function(at: usize, tool: &Value) -> Result<(&str, Value), ParamsError> {
    let (kind, function) = (&tool["type"], tool.get("function").unwrap_or(tool));
    require!(
        kind.is_null() || kind == "function",
        &format!("tools[{at}].type"),
        kind,
        "function, as nothing else is supported"
    );
    let is_plain = |name: &&str| {
        !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || "_-.:/ ".contains(it))
    };
    let Some(name) = function["name"].as_str().filter(is_plain) else {
        refuse!(
            &format!("the name of tools[{at}]"),
            &function["name"],
            "a text of letters, digits, spaces and _-.:/"
        )
    };
    let mut schema = match &function["parameters"] {
        Value::Null => json!({"additionalProperties": false}),
        schema @ Value::Object(_) if schema.get("type").is_none_or(|kind| kind == "object") => {
            schema.clone()
        }
        _ => refuse!(
            &format!("the parameters of tools[{at}]"),
            "something else",
            "the JSON Schema of an object"
        ),
    };
    schema["type"] = json!("object");
    // This is how models write their calls, and it leaves no room for endless white space.
    if schema.get("x-guidance").is_none() {
        schema["x-guidance"] =
            json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
    }
    Ok((name, schema))
}
