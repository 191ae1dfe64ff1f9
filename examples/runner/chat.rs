//! A model's chat template.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use crate::files::ModelFiles;

/// The Jinja template that turns messages into the text that a chat model was trained on.
pub struct ChatTemplate {
    source: String,
    /// `bos_token` and the like, which templates refer to.
    special_tokens: BTreeMap<String, Value>,
}

impl ChatTemplate {
    /// `None` if the model has no template, as is usual for base models.
    pub fn load(files: &ModelFiles) -> Result<Option<Self>> {
        let config: Value = files.json("tokenizer_config.json")?.unwrap_or_default();
        let source = files.text("chat_template.jinja")?.or_else(|| template_in(&config));
        Ok(source.map(|source| Self::new(source, &config)))
    }

    fn new(source: String, tokenizer_config: &Value) -> Self {
        let entries = tokenizer_config.as_object().into_iter().flatten();
        let special_tokens = entries
            .filter(|(name, token)| name.ends_with("_token") && !token.is_null())
            .map(|(name, token)| (name.clone(), token.get("content").unwrap_or(token).clone()));
        Self { source, special_tokens: special_tokens.collect() }
    }

    /// The text of a list of messages, followed by the start of the assistant's answer.
    /// A template that has no place for `tools` gets them in the system message.
    pub fn render(&self, messages: &Value, tools: Option<&Value>) -> Result<String> {
        // Templates are written for the environment that transformers sets up.
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(template_error(message))
        });
        environment.add_function("strftime_now", |format: String| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(template_error)
        });

        let mut variables = self.special_tokens.clone();
        let messages = match tools {
            Some(tools) if !self.source.contains("tools") => telling_of(tools, messages),
            _ => messages.clone(),
        };
        variables.insert("messages".to_owned(), messages);
        variables.extend(tools.map(|tools| ("tools".to_owned(), tools.clone())));
        variables.insert("add_generation_prompt".to_owned(), json!(true));
        let text = environment.render_str(&self.source, Serde(variables));
        text.context("cannot apply the model's chat template; --raw skips it")
    }
}

fn telling_of(tools: &Value, messages: &Value) -> Value {
    let mut messages = messages.as_array().cloned().unwrap_or_default();
    let mut text = format!("You can call these tools: {tools}");
    if messages.first().is_some_and(|first| first["role"] == "system") {
        text = format!("{}\n\n{text}", messages.remove(0)["content"].as_str().unwrap_or_default());
    }
    messages.insert(0, json!({"role": "system", "content": text}));
    messages.into()
}

/// The template is either text, or a list of named templates.
fn template_in(tokenizer_config: &Value) -> Option<String> {
    let template = match &tokenizer_config["chat_template"] {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
        template => template,
    };
    template.as_str().map(str::to_owned)
}

fn template_error(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn templates_get_tokens_python_methods_and_trimmed_blocks() {
        let source = "{{ bos_token }}\n  {% for m in messages %}\n{{ m.content.strip() }}{{ eos_token }}\
            {% endfor %}{% if add_generation_prompt %}{{ strftime_now('%Y') | length }}{% endif %}";
        let config = json!({
            "bos_token": {"content": "<s>"},
            "eos_token": "</s>",
            "chat_template": [{"name": "tools", "template": ""}, {"name": "default", "template": source}],
        });
        let template = ChatTemplate::new(template_in(&config).unwrap(), &config);
        assert_eq!(
            template.render(&json!([{"content": " a < b "}]), None).unwrap(),
            "<s>\na < b</s>4"
        );
    }

    #[test]
    fn a_templates_own_error_is_passed_on() {
        let template = ChatTemplate::new("{{ raise_exception('no users') }}".into(), &Value::Null);
        assert!(
            format!("{:#}", template.render(&json!([]), None).unwrap_err()).contains("no users")
        );
    }
}
