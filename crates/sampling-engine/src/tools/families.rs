//! The built-in formats. Each is declared as a user would declare it.

use std::str::FromStr;

use sampling_params::ParamsError;

use super::chat_template;
use super::format::{BuiltIn, Source, ToolFormat};
use super::notation::ArgumentSyntax;

/// Defines a constant for each family, and the lists of them all.
macro_rules! families {
    ($($(#[$doc:meta])* $constant:ident = $name:literal, $declare:ident;)*) => {
        impl ToolFormat {
            $(
                $(#[$doc])*
                #[doc = concat!("\n\nIts name is `", $name, "`.")]
                pub const $constant: Self = Self(Source::BuiltIn(BuiltIn { name: $name, declare: $declare }));
            )*

            /// The names of the built-in formats, from which [`str::parse`] makes them.
            pub const NAMES: &[&str] = &[$($name),*];
        }

        /// The built-in formats, in the order of their names.
        const FORMATS: &[ToolFormat] = &[$(ToolFormat::$constant),*];
    };
}

families! {
    /// The format of Hermes 2 and 3, Qwen 2.5 and 3, and Granite 4: `<tool_call>{"name": "f", "arguments": {…}}</tool_call>`.
    HERMES = "hermes", hermes;
    /// The format of Llama 3.1 to 3.3, whose whole answer is `{"name": "f", "parameters": {…}}`.
    LLAMA_3 = "llama3", llama_3;
    /// The format of Mistral Nemo: `[TOOL_CALLS][{"name": "f", "arguments": {…}, "id": "a1b2c3d4e"}]`.
    MISTRAL = "mistral", mistral;
    /// The format of Mistral Small 3.2, Ministral 3 and Devstral: `[TOOL_CALLS]f[ARGS]{…}`.
    MISTRAL_ARGS = "mistral-args", mistral_args;
    /// The format of Qwen3-Coder, Qwen3.5 and Nemotron 3: `<tool_call><function=f><parameter=a>…`.
    QWEN_XML = "qwen-xml", qwen_xml;
    /// The format of GLM 4.5 to 5: `<tool_call>f<arg_key>a</arg_key><arg_value>…`.
    GLM = "glm", glm;
    /// The format of DeepSeek V3 and R1, whose arguments are in a fenced block of JSON.
    DEEPSEEK_V3 = "deepseek-v3", deepseek_v3;
    /// The format of DeepSeek V3.1, whose arguments follow a separating token.
    DEEPSEEK_V3_1 = "deepseek-v3.1", deepseek_v3_1;
    /// The format of Kimi K2, whose calls have ids such as `functions.f:0`.
    KIMI_K2 = "kimi-k2", kimi_k2;
    /// The format of Llama 4 and the small Llama 3.2, whose whole answer is a Python list: `[f(a=1), g(b='x')]`.
    PYTHONIC = "pythonic", pythonic;
    /// The format of Gemma 4: `<|tool_call>call:f{a:1}<tool_call|>`.
    GEMMA_4 = "gemma-4", gemma_4;
    /// The format of GPT-OSS, which has channels for its thinking, its answer and its calls. It also applies to a
    /// request without tools.
    HARMONY = "harmony", harmony;
}

impl FromStr for ToolFormat {
    type Err = ParamsError;

    fn from_str(name: &str) -> Result<Self, ParamsError> {
        match Self::NAMES.iter().position(|&known| known == name) {
            Some(at) => Ok(FORMATS[at].clone()),
            None => {
                let expected = format!("one of {}", Self::NAMES.join(", "));
                Err(ParamsError::invalid("tool_format", format!("{name:?}"), expected))
            }
        }
    }
}

impl ToolFormat {
    /// Tells a model's format from the source of its Jinja chat template. The result is `None` if the template writes no
    /// calls, or writes them in no built-in format.
    pub fn from_chat_template(source: &str) -> Option<Self> {
        chat_template::family_of(source)?.parse().ok()
    }
}

fn hermes() -> ToolFormat {
    ToolFormat::from_template(
        r#"<tool_call> { "name": "{name}", "arguments": {arguments} } </tool_call>"#,
    )
}

fn llama_3() -> ToolFormat {
    ToolFormat::from_template(r#"{ "name": "{name}", "parameters": {arguments} }"#)
        .or_template(r#"{ "name": "{name}", "arguments": {arguments} }"#)
        .or_template(r#"{ "type": "function", "name": "{name}", "parameters": {arguments} }"#)
        .or_enclosed_by("<|python_tag|>", "")
        .separated_by(";")
        .only_at_start()
}

fn mistral() -> ToolFormat {
    ToolFormat::from_template(r#"{ "name": "{name}", "arguments": {arguments} }"#)
        .or_template(
            r#"{ "name": "{name}", "arguments": {arguments} , "id": "{id}{word:9}{/id}" }"#,
        )
        .enclosed_by("[TOOL_CALLS] [", "]")
        .separated_by(",")
}

fn mistral_args() -> ToolFormat {
    ToolFormat::from_template("[TOOL_CALLS]{name}[ARGS] {arguments}")
        .or_template("[TOOL_CALLS]{name}[CALL_ID]{id}{word:9}{/id}[ARGS] {arguments}")
}

fn qwen_xml() -> ToolFormat {
    ToolFormat::from_template("<tool_call> <function={name}> {arguments} </function> </tool_call>")
        .with_arguments(ArgumentSyntax::qwen_xml())
}

fn glm() -> ToolFormat {
    ToolFormat::from_template("<tool_call> {name} {arguments} </tool_call>")
        .with_arguments(ArgumentSyntax::glm_xml())
}

fn deepseek_v3() -> ToolFormat {
    ToolFormat::from_template(
        "<｜tool▁call▁begin｜>{commit}function<｜tool▁sep｜>{name} ```json {arguments} ``` <｜tool▁call▁end｜>",
    )
    .enclosed_by("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
    // The templates of R1's distillations leave the closing out after a single call.
    .or_enclosed_by("<｜tool▁calls▁begin｜>", "")
}

fn deepseek_v3_1() -> ToolFormat {
    ToolFormat::from_template(
        "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜> {arguments} <｜tool▁call▁end｜>",
    )
    .enclosed_by("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
}

fn kimi_k2() -> ToolFormat {
    ToolFormat::from_template(
        "<|tool_call_begin|> {id}functions.{name}:{number}{/id} \
         <|tool_call_argument_begin|> {arguments} <|tool_call_end|>",
    )
    .enclosed_by("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
}

fn pythonic() -> ToolFormat {
    ToolFormat::from_template("{name}{arguments}")
        .with_arguments(ArgumentSyntax::PYTHON)
        .enclosed_by("[", "]")
        .or_enclosed_by("<|python_start|> [", "] <|python_end|>")
        .or_enclosed_by("<|python_tag|> [", "]")
        .separated_by(",")
        .only_at_start()
}

fn gemma_4() -> ToolFormat {
    ToolFormat::from_template("<|tool_call> call:{name} {arguments} <tool_call|>")
        .with_arguments(ArgumentSyntax::GEMMA)
}

fn harmony() -> ToolFormat {
    const RECIPIENT: &str = "to=functions.{commit}{name}";
    const NEXT_MESSAGE: &str = "<|end|><|start|>assistant";
    let mut calls = Vec::new();
    for channel in ["<|channel|>commentary", "<|channel|>analysis"] {
        for content_type in ["<|constrain|> json", "json", ""] {
            calls.push(format!("{channel} {RECIPIENT} {content_type} <|message|> {{arguments}}"));
            calls.push(format!("{RECIPIENT} {channel} {content_type} <|message|> {{arguments}}"));
        }
    }
    calls[1..]
        .iter()
        .fold(ToolFormat::from_template(&calls[0]), |format, call| format.or_template(call))
        // `<|call|>` is as a rule a stop token, but a server need not have made it one.
        .or_enclosed_by("", "<|call|>")
        .separated_by(NEXT_MESSAGE)
        .only_at_start()
        .with_thinking("<|channel|>analysis<|message|>", NEXT_MESSAGE)
        .with_answer_between(
            &[
                "<|channel|>final<|message|>",
                "<|channel|>final <|constrain|>json<|message|>",
                "<|channel|>final<|constrain|>json<|message|>",
                "<|channel|>commentary<|message|>",
            ],
            &[NEXT_MESSAGE, "<|start|>assistant", "<|return|>"],
        )
}
