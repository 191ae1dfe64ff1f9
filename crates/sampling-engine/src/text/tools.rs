//! How a model writes tool calls, and the grammar that makes it write valid ones.

use std::borrow::Cow;
use std::collections::HashSet;

use sampling_params::{Grammar, ParamsError, SamplingParams, ToolChoice, Warning, refuse, require};
use serde_json::{Value, json};

/// One of a format's fixed texts. It is borrowed in the formats that are constants.
type Text = Cow<'static, str>;

/// The fixed texts around a model's tool calls. Give it to [`SamplerBuilder::tool_format`](crate::SamplerBuilder::tool_format).
///
/// One call is written as `before_name`, the function's name, `after_name`, the arguments as JSON,
/// and `after_arguments`. The calls of one output have a separator between them, an opening before
/// the first and a closing after the last. Where one of these texts holds the text of a special
/// token, the model has to write that token.
///
/// ```
/// # use sampling_engine::ToolFormat;
/// let format = ToolFormat::new("<function=", ">", "</function>").separated_by("\n");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct ToolFormat {
    /// The text before the first call.
    pub(crate) opening: Text,
    pub(crate) before_name: Text,
    /// The text between a function's name and its arguments.
    pub(crate) after_name: Text,
    after_arguments: Text,
    /// The text between two calls.
    separator: Text,
    /// The text after the last call.
    closing: Text,
    /// The length in bytes of the *trigger*: the prefix of `opening` and `before_name` together that
    /// commits the model to a call once it has written it. `None` means all of both texts.
    trigger_len: Option<usize>,
    /// Whether the calls must be the whole answer, with no text before them.
    pub(crate) is_only_at_start: bool,
}

impl ToolFormat {
    /// The format of Hermes 2 and 3, and of Qwen 2.5 and 3: `<tool_call>\n{"name": "f", "arguments": {…}}\n</tool_call>`.
    pub const HERMES: Self = Self {
        opening: Cow::Borrowed(""),
        before_name: Cow::Borrowed("<tool_call>\n{\"name\": \""),
        after_name: Cow::Borrowed("\", \"arguments\": "),
        after_arguments: Cow::Borrowed("}\n</tool_call>"),
        separator: Cow::Borrowed("\n"),
        closing: Cow::Borrowed(""),
        trigger_len: Some("<tool_call>".len()),
        is_only_at_start: false,
    };

    /// The format of Llama 3.1 to 3.3, whose whole answer is `{"name": "f", "parameters": {…}}`.
    pub const LLAMA_3: Self = Self {
        opening: Cow::Borrowed(""),
        before_name: Cow::Borrowed("{\"name\": \""),
        after_name: Cow::Borrowed("\", \"parameters\": "),
        after_arguments: Cow::Borrowed("}"),
        separator: Cow::Borrowed("; "),
        closing: Cow::Borrowed(""),
        trigger_len: Some("{\"name\"".len()),
        is_only_at_start: true,
    };

    /// The format of Mistral Nemo: `[TOOL_CALLS][{"name": "f", "arguments": {…}}]`.
    pub const MISTRAL: Self = Self {
        opening: Cow::Borrowed("[TOOL_CALLS]["),
        before_name: Cow::Borrowed("{\"name\": \""),
        after_name: Cow::Borrowed("\", \"arguments\": "),
        after_arguments: Cow::Borrowed("}"),
        separator: Cow::Borrowed(", "),
        closing: Cow::Borrowed("]"),
        trigger_len: Some("[TOOL_CALLS]".len()),
        is_only_at_start: false,
    };

    /// The format of Ministral 3: `[TOOL_CALLS]f[ARGS]{…}`.
    pub const MISTRAL_ARGS: Self = Self {
        opening: Cow::Borrowed(""),
        before_name: Cow::Borrowed("[TOOL_CALLS]"),
        after_name: Cow::Borrowed("[ARGS]"),
        after_arguments: Cow::Borrowed(""),
        separator: Cow::Borrowed(""),
        closing: Cow::Borrowed(""),
        trigger_len: Some("[TOOL_CALLS]".len()),
        is_only_at_start: false,
    };

    /// Makes a format from the three texts of a call, with no separator, opening or closing. If
    /// `before_name` or `after_name` is empty, every request with tools is refused.
    pub fn new(
        before_name: impl Into<Text>,
        after_name: impl Into<Text>,
        after_arguments: impl Into<Text>,
    ) -> Self {
        Self {
            opening: Cow::Borrowed(""),
            before_name: before_name.into(),
            after_name: after_name.into(),
            after_arguments: after_arguments.into(),
            separator: Cow::Borrowed(""),
            closing: Cow::Borrowed(""),
            trigger_len: None,
            is_only_at_start: false,
        }
    }

    /// Sets the text between two calls.
    pub fn separated_by(self, separator: impl Into<Text>) -> Self {
        Self { separator: separator.into(), ..self }
    }

    /// Sets the texts before and after all the calls. Writing the opening is then enough to commit
    /// the model to a call.
    pub fn enclosed_by(self, opening: impl Into<Text>, closing: impl Into<Text>) -> Self {
        let opening: Text = opening.into();
        let trigger_len = if opening.is_empty() { None } else { Some(opening.len()) };
        Self { opening, closing: closing.into(), trigger_len, ..self }
    }

    /// Allows calls only at the start of the answer, with no text before them. This suits a format
    /// whose start could also appear inside an ordinary answer.
    pub fn only_at_start(self) -> Self {
        Self { is_only_at_start: true, ..self }
    }

    /// All the fixed texts of the format.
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

    /// The text from the start of the calls up to the first function's name.
    pub(crate) fn start_of_calls(&self) -> String {
        format!("{}{}", self.opening, self.before_name)
    }

    /// Describes the whole answer as the `format` of one of xgrammar's structural tags. If the
    /// model is free not to call, `answer_schema` is the JSON Schema of its answer when it does not.
    fn answer_format(
        &self,
        tools: &[Tool<'_>],
        params: &SamplingParams,
        answer_schema: Option<Value>,
    ) -> Value {
        let choice = params.tool_choice.as_ref().unwrap_or(&ToolChoice::Auto);
        let start = self.start_of_calls();
        let trigger = &start[..self.trigger_len.unwrap_or(start.len())];

        let allows_one_call =
            params.parallel_tool_calls == Some(false) || matches!(choice, ToolChoice::Function(_));
        let content = self.list_of_calls(tools, allows_one_call);
        let calls = json!({"type": "tag", "begin": start, "content": content, "end": self.closing});
        let calls_or = |answer: Value| json!({"type": "or", "elements": [calls, answer]});

        let exclusion = if self.is_only_at_start { "excludes_at_start" } else { "excludes" };
        let text_without_calls = json!({"type": "any_text", exclusion: trigger});

        match (choice, answer_schema) {
            (ToolChoice::None, _) => text_without_calls,
            (ToolChoice::Auto, Some(schema)) => calls_or(json_format(&schema)),
            (ToolChoice::Auto, None) if self.is_only_at_start => calls_or(text_without_calls),
            (ToolChoice::Auto, None) => json!({
                "type": "triggered_tags",
                "triggers": [trigger],
                "tags": [calls],
                "stop_after_first": true,
            }),
            _ => required_calls(calls, params),
        }
    }

    /// Describes the calls from the first function's name to the end of the last call.
    ///
    /// The first call's `before_name` belongs to the tag around this list, as the trigger may reach
    /// into it. The `before_name` of each later call is therefore made a part of the separator.
    fn list_of_calls(&self, tools: &[Tool<'_>], allows_one_call: bool) -> Value {
        let call_of = |tool: &Tool<'_>| {
            json!({
                "begin": format!("{}{}", tool.name, self.after_name),
                "content": json_format(&tool.arguments_schema),
                "end": self.after_arguments,
            })
        };
        let calls: Vec<Value> = tools.iter().map(call_of).collect();
        json!({
            "type": "tags_with_separator",
            "tags": calls,
            "separator": format!("{}{}", self.separator, self.before_name),
            "at_least_one": true,
            "stop_after_first": allows_one_call,
        })
    }
}

/// The part of a structural tag that stands for JSON that fits `schema`.
fn json_format(schema: &Value) -> Value {
    json!({"type": "json_schema", "json_schema": schema})
}

/// Describes an answer that has to be `calls`. Models leave a blank line after their thinking, so a
/// request that can think may have up to two line breaks first.
fn required_calls(calls: Value, params: &SamplingParams) -> Value {
    let can_think = params.reasoning_end.is_some() || params.reasoning_end_token_ids.is_some();
    if !can_think {
        return calls;
    }
    let line_breaks = json!({"type": "regex", "pattern": "\n{0,2}"});
    json!({"type": "sequence", "elements": [line_breaks, calls]})
}

/// Returns the grammar of a request's tools, which replaces any other grammar of the request.
///
/// The result is `None` if the sampler has no tool format, if there are no tools, or if
/// `tool_choice` is `none` and the request has a grammar of its own.
pub(crate) fn grammar(
    params: &SamplingParams,
    format: Option<&ToolFormat>,
    warnings: &mut Vec<Warning>,
) -> Result<Option<Grammar>, ParamsError> {
    let choice = params.tool_choice.as_ref().unwrap_or(&ToolChoice::Auto);
    let must_call = !matches!(choice, ToolChoice::Auto | ToolChoice::None);
    let Some(format) = format else {
        if must_call {
            let reason = "the sampler has not been given the model's tool format";
            warnings.push(Warning::no_effect("tool_choice", reason));
        }
        return Ok(None);
    };

    let tools_json = params.tools.as_ref().map_or("[]", |tools| tools.as_str());
    let listed: Vec<Value> = match serde_json::from_str(tools_json) {
        Ok(listed) => listed,
        Err(error) => refuse!("tools", "something else", "a list ({error})"),
    };
    require!(
        !must_call || !listed.is_empty(),
        "tools",
        "empty",
        "at least one, as tool_choice demands a call"
    );
    let other_grammar = params.grammars().next();
    if listed.is_empty() || (*choice == ToolChoice::None && other_grammar.is_some()) {
        return Ok(None);
    }
    // A `MessageReader` finds a function's name by the texts on both sides of it.
    let is_readable = !format.before_name.is_empty() && !format.after_name.is_empty();
    require!(
        is_readable,
        "a text around the name in the sampler's tool format",
        "empty",
        "not empty"
    );

    let tools = callable_tools(&listed, choice)?;
    let answer_schema = match other_grammar {
        Some(other) => answer_schema(other, must_call, warnings)?,
        None => None,
    };
    let tag = json!({"format": format.answer_format(&tools, params, answer_schema)});
    Ok(Some(Grammar::Tools(tag.to_string())))
}

/// Checks all the `listed` tools, and returns those that `choice` lets the model call.
fn callable_tools<'a>(
    listed: &'a [Value],
    choice: &ToolChoice,
) -> Result<Vec<Tool<'a>>, ParamsError> {
    let mut tools = Vec::new();
    for (index, entry) in listed.iter().enumerate() {
        tools.push(Tool::read(index, entry)?);
    }
    let mut names = HashSet::new();
    for tool in &tools {
        if !names.insert(tool.name) {
            return Err(ParamsError::repeated("tools", tool.name));
        }
    }
    if let ToolChoice::Function(name) = choice {
        tools.retain(|tool| tool.name == name);
        require!(
            !tools.is_empty(),
            "the function in tool_choice",
            format!("{name:?}"),
            "one of the tools"
        );
    }
    Ok(tools)
}

/// Decides what becomes of a grammar that is set beside tools. A JSON Schema is returned, to apply
/// to an answer without calls, and any other grammar is refused. If the model must call, there is
/// no such answer, so the grammar only gives a warning.
fn answer_schema(
    grammar: Grammar,
    must_call: bool,
    warnings: &mut Vec<Warning>,
) -> Result<Option<Value>, ParamsError> {
    if must_call {
        warnings.push(Warning::no_effect(grammar.field(), "tool_choice demands a call"));
        return Ok(None);
    }
    let Grammar::Json(schema) = &grammar else {
        refuse!(
            grammar.field(),
            "set",
            "unset beside tools that the model may call; only json_schema can be set there"
        )
    };
    Ok(serde_json::from_str(schema.as_str()).ok())
}

/// A function that the model can call.
struct Tool<'a> {
    name: &'a str,
    /// The JSON Schema of the function's arguments, which is always that of an object.
    arguments_schema: Value,
}

impl<'a> Tool<'a> {
    /// Reads the entry at `index` of a request's `tools`.
    fn read(index: usize, entry: &'a Value) -> Result<Self, ParamsError> {
        let kind = &entry["type"];
        require!(
            kind.is_null() || kind == "function",
            &format!("tools[{index}].type"),
            kind,
            "function, as nothing else is supported"
        );
        // OpenAI's chat API has the name and the parameters under `function`. The other APIs have
        // them in the entry itself.
        let function = entry.get("function").unwrap_or(entry);
        let Some(name) = function["name"].as_str().filter(|name| is_plain_name(name)) else {
            refuse!(
                &format!("the name of tools[{index}]"),
                &function["name"],
                "a text of letters, digits, spaces and _-.:/"
            )
        };
        let arguments_schema = arguments_schema(index, &function["parameters"])?;
        Ok(Self { name, arguments_schema })
    }
}

/// Whether a function's name can be written into a call as it is, with no escapes.
fn is_plain_name(name: &str) -> bool {
    let is_plain = |character: char| character.is_alphanumeric() || "_-.:/ ".contains(character);
    !name.is_empty() && name.chars().all(is_plain)
}

/// Completes the `parameters` of the tool at `index` to the schema that its arguments must fit. A
/// tool without parameters takes the empty object.
fn arguments_schema(index: usize, parameters: &Value) -> Result<Value, ParamsError> {
    let describes_object =
        parameters.is_object() && parameters.get("type").is_none_or(|kind| kind == "object");
    require!(
        parameters.is_null() || describes_object,
        &format!("the parameters of tools[{index}]"),
        "something else",
        "the JSON Schema of an object"
    );
    let mut schema = if parameters.is_null() {
        json!({"additionalProperties": false})
    } else {
        parameters.clone()
    };
    schema["type"] = json!("object");
    // `x-guidance` holds llguidance's options. These allow one space after a comma or a colon, as
    // models write their calls, and leave no room for endless white space.
    if schema.get("x-guidance").is_none() {
        schema["x-guidance"] =
            json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
    }
    Ok(schema)
}
