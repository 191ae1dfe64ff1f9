//! A request's `messages` or `prompt`.

use sampling_params::{refuse, require};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::ParamsError;

/// The most characters of a value that an error quotes.
const LONGEST_QUOTE: usize = 60;

/// A prompt for the server to turn into tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Prompt<'a> {
    /// A text to continue.
    Text(&'a str),
    /// A conversation for the model's chat template.
    Chat {
        /// The messages, in the form that templates expect. Each is a map with a `role` and with one text as its
        /// `content`, and the `arguments` of a past call are parsed if they are JSON.
        messages: &'a [Value],
        /// The request's list of tools.
        tools: Option<&'a Value>,
    },
}

/// One prompt, as the request has it.
#[derive(Clone, Debug)]
pub(super) enum Input {
    Text(String),
    Tokens(Vec<u32>),
    Messages(Vec<Value>),
}

impl Input {
    /// Reads a `prompt`, which is a text, a list of token ids, or a list of either.
    pub(super) fn read_prompts(prompt: &RawValue) -> Result<Vec<Self>, ParamsError> {
        let json = prompt.get();
        // A wrong guess fails at the first element, so a long prompt is still read only once.
        if let Ok(text) = serde_json::from_str(json) {
            Ok(vec![Self::Text(text)])
        } else if let Ok(tokens) = serde_json::from_str(json) {
            Ok(vec![Self::Tokens(tokens)])
        } else if let Ok(texts) = serde_json::from_str::<Vec<String>>(json) {
            Ok(texts.into_iter().map(Self::Text).collect())
        } else if let Ok(lists) = serde_json::from_str::<Vec<Vec<u32>>>(json) {
            Ok(lists.into_iter().map(Self::Tokens).collect())
        } else {
            refuse!(
                "prompt",
                quote(json),
                "a text in Unicode or a list of token ids, or a list of either"
            )
        }
    }

    /// Reads `messages`, and puts each in the form that chat templates expect.
    pub(super) fn read_messages(messages: &RawValue) -> Result<Self, ParamsError> {
        let mut messages: Vec<Value> = match serde_json::from_str(messages.get()) {
            Ok(messages) => messages,
            Err(error) => {
                refuse!("messages", quote(messages), "a list of messages ({})", quote(error))
            }
        };
        require!(!messages.is_empty(), "messages", "[]", "a list of at least one message");
        for (index, message) in messages.iter_mut().enumerate() {
            prepare_message(&format!("messages[{index}]"), message)?;
        }
        Ok(Self::Messages(messages))
    }

    /// How many bytes of text the prompt has for a tokenizer to read, apart from a template's own.
    pub(super) fn text_len(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Tokens(_) => 0,
            Self::Messages(messages) => messages
                .iter()
                .filter_map(|message| message["content"].as_str())
                .map(str::len)
                .sum(),
        }
    }
}

/// Checks the message at `path`, joins its content into one text, and parses the arguments of its calls.
fn prepare_message(path: &str, message: &mut Value) -> Result<(), ParamsError> {
    require!(message.is_object(), path, quote(&*message), "a map with a role and a content");
    let role = &message["role"];
    require!(role.is_string(), &format!("{path}.role"), quote(role), "a text, such as \"user\"");

    match &message["content"] {
        Value::String(_) => {}
        Value::Array(parts) => {
            message["content"] = joined(&format!("{path}.content"), parts)?.into()
        }
        // An assistant's turn can be only calls, or only thinking.
        Value::Null if role == "assistant" => message["content"] = "".into(),
        other => {
            refuse!(&format!("{path}.content"), quote(other), "a text, or a list of text parts")
        }
    }
    match message.get_mut("tool_calls") {
        None | Some(Value::Null) => {}
        Some(Value::Array(calls)) => {
            for call in calls {
                parse_arguments(call);
            }
        }
        Some(other) => refuse!(&format!("{path}.tool_calls"), quote(other), "a list of calls"),
    }
    Ok(())
}

/// Joins the texts of the `parts` of the content at `path`, with a line break between them as in vLLM.
fn joined(path: &str, parts: &[Value]) -> Result<String, ParamsError> {
    let mut texts = Vec::with_capacity(parts.len());
    for (index, part) in parts.iter().enumerate() {
        let Some(text) = part["text"].as_str() else {
            refuse!(
                &format!("{path}[{index}]"),
                quote(part),
                "a part with a text, as this server reads only text"
            )
        };
        texts.push(text);
    }
    Ok(texts.join("\n"))
}

/// Replaces the text of a call's arguments with the JSON that it holds. Any other text stays, because a length limit can
/// cut the model's own call short, and a client then sends that back in each later turn.
fn parse_arguments(call: &mut Value) {
    let Some(arguments) = call.pointer_mut("/function/arguments") else { return };
    let Some(text) = arguments.as_str() else { return };
    // Some clients send an empty text for a call with no arguments.
    if let Ok(parsed) = serde_json::from_str(if text.is_empty() { "{}" } else { text }) {
        *arguments = parsed;
    }
}

/// Returns the start of a value's text, for an error.
pub(super) fn quote(value: impl ToString) -> String {
    let text = value.to_string();
    match text.char_indices().nth(LONGEST_QUOTE) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
