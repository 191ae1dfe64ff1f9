//! What comes before a prompt: the system message, the tools, and any earlier turns.

use anyhow::Result;
use runner::model::Model;
use sampling_engine::SamplingParams;
use serde_json::{Value, json};

pub struct Conversation {
    messages: Vec<Value>,
    tools: Option<Value>,
}

impl Conversation {
    /// Starts with `messages`. A `system` message takes the place of any that they have.
    pub fn new(
        system: Option<&str>,
        mut messages: Vec<Value>,
        params: &SamplingParams,
    ) -> Result<Self> {
        if let Some(text) = system {
            messages.retain(|message| message["role"] != "system");
            messages.insert(0, json!({"role": "system", "content": text}));
        }
        Ok(Self {
            messages,
            tools: params
                .tools
                .as_ref()
                .map(|tools| serde_json::from_str(tools.as_str()))
                .transpose()?,
        })
    }

    pub fn encode(&self, model: &Model, prompt: &str) -> Result<Vec<u32>> {
        if self.messages.is_empty() && !model.has_template() {
            return model.encode_text(prompt);
        }
        let messages =
            self.messages.iter().cloned().chain([json!({"role": "user", "content": prompt})]);
        model.encode_chat(&messages.collect(), self.tools.as_ref())
    }

    pub fn record(&mut self, prompt: &str, answer: &str) {
        self.messages.push(json!({"role": "user", "content": prompt}));
        self.messages.push(json!({"role": "assistant", "content": answer}));
    }
}
