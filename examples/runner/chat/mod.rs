//! A model's chat template, which gives the same text as transformers' `apply_chat_template`.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::files::ModelFiles;
use crate::gguf::Gguf;

mod deepseek;
mod jinja;
mod printing;
#[cfg(test)]
mod tests;

/// The keys under which a message can have its thinking. The first one that it has counts.
const THINKING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// The Jinja template that turns messages into the text that a chat model was trained on.
pub struct ChatTemplate {
    default: String,
    /// Some models have a second template, for conversations with tools.
    tool_use: Option<String>,
    /// `bos_token` and the like, which templates refer to.
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// `None` if the model has no template, as is usual for base models.
    pub fn load(files: &ModelFiles) -> Result<Option<Self>> {
        let config: Value = files.json("tokenizer_config.json")?.unwrap_or_default();
        let (default, tool_use) = match files.text("chat_template.jinja")? {
            Some(default) => (default, files.text("additional_chat_templates/tool_use.jinja")?),
            None => match template_in(&config, "default") {
                Some(default) => (default, template_in(&config, "tool_use")),
                None => return Ok(None),
            },
        };
        let mut special_tokens = special_tokens_in(&config);
        // transformers takes a config without this key for an old one, whose tokens are elsewhere.
        if config.get("added_tokens_decoder").is_none() {
            let tokens: Value = files.json("special_tokens_map.json")?.unwrap_or_default();
            special_tokens.extend(special_tokens_in(&tokens));
        }
        Ok(Some(Self { default, tool_use, special_tokens }))
    }

    /// The template in a GGUF file, if it has one.
    pub fn in_gguf(file: &Gguf) -> Option<Self> {
        let roles = [
            ("bos_token", "bos"),
            ("eos_token", "eos"),
            ("pad_token", "padding"),
            ("unk_token", "unknown"),
        ];
        let token_of =
            |(name, role): (&str, &str)| Some((name.to_owned(), json!(file.named_token(role)?.1)));
        Some(Self {
            default: file.text("tokenizer.chat_template")?.to_owned(),
            tool_use: file.text("tokenizer.chat_template.tool_use").map(str::to_owned),
            special_tokens: roles.into_iter().filter_map(token_of).collect(),
        })
    }

    /// The Jinja source of the template that is used when there are tools.
    pub fn source(&self) -> &str {
        self.tool_use.as_ref().unwrap_or(&self.default)
    }

    /// The text of a list of messages, followed by the start of the assistant's answer.
    /// A template that has no place for `tools` gets them in the system message.
    pub fn render(&self, messages: &Value, tools: Option<&Value>) -> Result<String> {
        let source = if tools.is_some() { self.source() } else { &self.default };
        let mut messages: Vec<Value> =
            messages.as_array().into_iter().flatten().map(normalized).collect();
        if let Some(tools) = tools.filter(|_| !source.contains("tools")) {
            tell_of(tools, &mut messages);
        }
        let mut variables = Value::Object(self.special_tokens.clone());
        variables["messages"] = messages.into();
        // Templates tell a variable that is none from one that is undefined.
        variables["tools"] = json!(tools);
        variables["documents"] = Value::Null;
        variables["add_generation_prompt"] = json!(true);
        let text = if deepseek::has_calls(source, &variables) {
            deepseek::render(source, variables)
        } else {
            jinja::render(source, &variables)
        };
        text.context("cannot apply the model's chat template; --raw skips it")
    }
}

/// A message as transformers hands it to a template: without its nulls, and with any thinking
/// under both of the keys that templates read.
fn normalized(message: &Value) -> Value {
    let Some(mut message) = message.as_object().cloned() else { return message.clone() };
    message.retain(|_, value| !value.is_null());
    let Some(thinking) = THINKING_KEYS.iter().find_map(|&key| message.get(key)).cloned() else {
        return message.into();
    };
    let mut aliased = Map::from_iter([("thinking".to_owned(), thinking.clone())]);
    aliased.extend(message);
    aliased.insert("reasoning_content".to_owned(), thinking);
    aliased.into()
}

fn tell_of(tools: &Value, messages: &mut Vec<Value>) {
    let mut text = format!("You can call these tools: {tools}");
    if messages.first().is_some_and(|first| first["role"] == "system") {
        text = format!("{}\n\n{text}", messages.remove(0)["content"].as_str().unwrap_or_default());
    }
    messages.insert(0, json!({"role": "system", "content": text}));
}

/// A config has either a list of named templates, or the text of the default one.
fn template_in(tokenizer_config: &Value, name: &str) -> Option<String> {
    let template = match &tokenizer_config["chat_template"] {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == name)?["template"],
        template if name == "default" => template,
        _ => return None,
    };
    template.as_str().map(str::to_owned)
}

/// The named tokens of a config. Settings such as `add_bos_token` are left out, as they hold no text.
fn special_tokens_in(config: &Value) -> Map<String, Value> {
    let usual = config.as_object().into_iter().flatten();
    let extra = config["extra_special_tokens"].as_object().into_iter().flatten();
    let tokens = usual.filter(|(name, _)| name.ends_with("_token")).chain(extra);
    tokens
        .map(|(name, token)| (name.clone(), token.get("content").unwrap_or(token).clone()))
        .filter(|(_, text)| text.is_string())
        .collect()
}
