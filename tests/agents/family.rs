//! The markers of each family of models, and its calls as its chat template writes them.

use sampling_engine::{SamplerBuilder, ToolFormat};
use serde_json::Value;

use crate::Call;
use crate::model::{Model, Tokens};

#[derive(Clone, Copy)]
pub struct Family {
    pub name: &'static str,
    pub special: &'static [&'static str],
    /// The markers that are tokens, but not special ones.
    pub added: &'static [&'static str],
    /// The markers that open and end the thinking.
    pub thinking: (&'static str, &'static str),
    /// The texts before the first call, between two calls, and after the last.
    frame: [&'static str; 3],
    /// Writes a call from its function's name, its arguments and its number.
    call: fn(&str, &Value, usize) -> String,
}

const THINK: (&str, &str) = ("<think>", "</think>");
const DEEPSEEK_MARKERS: &[&str] = &[
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
];

pub const HERMES: Family = Family {
    name: "hermes",
    special: &[],
    added: &["<tool_call>", "</tool_call>"],
    thinking: THINK,
    frame: ["", "\n", ""],
    call: |name, arguments, _| {
        format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
    },
};

pub const LLAMA_3: Family = Family {
    name: "llama3",
    special: &["<|python_tag|>"],
    added: &[],
    thinking: THINK,
    frame: ["", "; ", ""],
    call: |name, arguments, _| format!(r#"{{"name": "{name}", "parameters": {arguments}}}"#),
};

pub const MISTRAL: Family = Family {
    name: "mistral",
    special: &["[TOOL_CALLS]"],
    added: &[],
    thinking: ("[THINK]", "[/THINK]"),
    frame: ["[TOOL_CALLS][", ", ", "]"],
    call: |name, arguments, number| {
        format!(r#"{{"name": "{name}", "arguments": {arguments}, "id": "Zq81mmT0{number}"}}"#)
    },
};

pub const MISTRAL_ARGS: Family = Family {
    name: "mistral-args",
    special: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
    added: &[],
    thinking: ("[THINK]", "[/THINK]"),
    frame: ["", "", ""],
    call: |name, arguments, number| {
        format!("[TOOL_CALLS]{name}[CALL_ID]Zq81mmT0{number}[ARGS]{arguments}")
    },
};

pub const QWEN_XML: Family = Family {
    name: "qwen-xml",
    call: |name, arguments, _| {
        let tags = members(arguments, "", |key, value| {
            format!("<parameter={key}>\n{}\n</parameter>\n", unquoted(value))
        });
        format!("<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>")
    },
    ..HERMES
};

pub const GLM: Family = Family {
    name: "glm",
    added: &[
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    ],
    call: |name, arguments, _| {
        let tags = members(arguments, "", |key, value| {
            format!("<arg_key>{key}</arg_key>\n<arg_value>{}</arg_value>\n", unquoted(value))
        });
        format!("<tool_call>{name}\n{tags}</tool_call>")
    },
    ..HERMES
};

const DEEPSEEK_V3: Family = Family {
    name: "deepseek-v3",
    special: &[],
    added: DEEPSEEK_MARKERS,
    thinking: THINK,
    frame: ["<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>"],
    call: |name, arguments, _| {
        format!(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>"
        )
    },
};

const DEEPSEEK_V3_1: Family = Family {
    name: "deepseek-v3.1",
    frame: ["<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"],
    call: |name, arguments, _| {
        format!("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>")
    },
    ..DEEPSEEK_V3
};

pub const KIMI_K2: Family = Family {
    name: "kimi-k2",
    special: &[],
    added: &[
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
    ],
    thinking: THINK,
    frame: ["<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"],
    call: |name, arguments, number| {
        format!(
            "<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
        )
    },
};

pub const PYTHONIC: Family = Family {
    name: "pythonic",
    special: &["<|python_start|>", "<|python_end|>"],
    added: &[],
    thinking: THINK,
    frame: ["[", ", ", "]"],
    call: |name, arguments, _| {
        let keywords = members(arguments, ", ", |key, value| format!("{key}={}", python(value)));
        format!("{name}({keywords})")
    },
};

const GEMMA_4: Family = Family {
    name: "gemma-4",
    special: &["<|tool_call>", "<tool_call|>", "<|\"|>", "<|channel>", "<channel|>"],
    added: &[],
    thinking: ("<|channel>thought\n", "<channel|>"),
    frame: ["", "", ""],
    call: |name, arguments, _| format!("<|tool_call>call:{name}{}<tool_call|>", gemma(arguments)),
};

pub const HARMONY: Family = Family {
    name: "harmony",
    special: &[
        "<|channel|>",
        "<|message|>",
        "<|constrain|>",
        "<|start|>",
        "<|end|>",
        "<|call|>",
        "<|return|>",
    ],
    added: &[],
    thinking: ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    frame: ["", "<|end|><|start|>assistant", "<|call|>"],
    call: |name, arguments, _| {
        format!("<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}")
    },
};

pub const FAMILIES: [Family; 12] = [
    HERMES,
    LLAMA_3,
    MISTRAL,
    MISTRAL_ARGS,
    QWEN_XML,
    GLM,
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    KIMI_K2,
    PYTHONIC,
    GEMMA_4,
    HARMONY,
];

impl Family {
    pub fn format(self) -> ToolFormat {
        self.name.parse().unwrap()
    }

    /// Whether calls are the whole answer, and can have no text before them.
    pub fn has_calls_alone(self) -> bool {
        [LLAMA_3.name, PYTHONIC.name, HARMONY.name].contains(&self.name)
    }

    pub fn tokens(self) -> Tokens {
        Tokens::new(self.special, &[self.added, &[THINK.0, THINK.1]].concat())
    }

    pub fn model(self) -> Model {
        self.model_with(self.tokens(), self.format())
    }

    pub fn model_with(self, tokens: Tokens, format: ToolFormat) -> Model {
        let set_up = |builder: SamplerBuilder| {
            let builder = builder.tool_format(format);
            // Harmony's thinking is a part of its format.
            match self.name {
                "harmony" => builder,
                _ => builder.thinking_markers(self.thinking.0, self.thinking.1),
            }
        };
        let mut model = Model::new(tokens, set_up);
        if self.name == HARMONY.name {
            let ids = model.tokens.ids("<|call|><|return|>");
            model.stop_tokens.extend(ids.into_iter().filter(|&id| model.tokens.is_marker(id)));
        }
        model
    }

    pub fn calls(self, calls: &[Call]) -> String {
        let [opening, separator, closing] = self.frame;
        let write =
            |(number, (name, arguments)): (usize, &Call)| (self.call)(name, arguments, number);
        let texts = Vec::from_iter(calls.iter().enumerate().map(write));
        format!("{opening}{}{closing}", texts.join(separator))
    }

    pub fn thought(self, text: &str) -> String {
        format!("{}{text}{}", self.thinking.0, self.thinking.1)
    }

    pub fn answer(self, text: &str) -> String {
        match self.name {
            "harmony" => format!("<|channel|>final<|message|>{text}<|return|>"),
            _ => text.into(),
        }
    }
}

fn members(object: &Value, separator: &str, write: impl Fn(&str, &Value) -> String) -> String {
    let members = object.as_object().unwrap().iter();
    Vec::from_iter(members.map(|(key, value)| write(key, value))).join(separator)
}

fn unquoted(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn python(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => {
            format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n"))
        }
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(python)).join(", ")),
        Value::Object(_) => {
            let pairs = members(value, ", ", |key, value| format!("'{key}': {}", python(value)));
            format!("{{{pairs}}}")
        }
    }
}

fn gemma(value: &Value) -> String {
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(gemma)).join(",")),
        Value::Object(_) => {
            format!("{{{}}}", members(value, ",", |key, value| format!("{key}:{}", gemma(value))))
        }
        _ => value.to_string(),
    }
}
