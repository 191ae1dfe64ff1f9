//! Ollama's Modelfiles.

use std::collections::HashMap;

use super::value::Value;
use super::{Format, content, syntax};
use crate::{ParamsError, require};

/// What an error calls this format.
pub(super) const SYNTAX: &str = "Modelfile syntax";

/// The words that can start a line of a Modelfile, in any letter case.
#[rustfmt::skip]
const INSTRUCTIONS: [&str; 11] = [
    "ADAPTER", "DRAFT", "FROM", "LICENSE", "MESSAGE", "PARAMETER", "PARSER", "RENDERER", "REQUIRES", "SYSTEM",
    "TEMPLATE",
];

/// Returns whether the line is a Modelfile instruction, and not a YAML or TOML key of the same
/// name.
pub(super) fn is_instruction(line: &str) -> bool {
    let (word, rest) = split_word(line);
    INSTRUCTIONS.contains(&word.to_ascii_uppercase().as_str()) && !rest.starts_with([':', '='])
}

/// What an Ollama Modelfile says besides its `PARAMETER` lines. None of it is about sampling, so a [`Layer`](crate::Layer)
/// leaves it to the runner.
///
/// ```
/// # use sampling_params::Modelfile;
/// let file = Modelfile::parse("FROM smollm2\nSYSTEM Be brief.\nPARAMETER top_k 20")?.unwrap();
/// assert_eq!(file.system.as_deref(), Some("Be brief."));
/// assert_eq!(file.other_instructions, ["FROM"]);
/// assert!(Modelfile::parse("top_k: 20")?.is_none());
/// # Ok::<(), sampling_params::ParamsError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Modelfile {
    /// The text of the last `SYSTEM` instruction.
    pub system: Option<String>,
    /// The role and the text of each `MESSAGE` instruction, in order.
    pub messages: Vec<(String, String)>,
    /// The other kinds of instruction that the file has, such as `TEMPLATE`.
    pub other_instructions: Vec<&'static str>,
}

impl Modelfile {
    /// Reads a settings document. It returns `None` if the document is no Modelfile.
    ///
    /// # Errors
    ///
    /// Fails if the document is too long, has an unknown instruction or role, or has a quote that is never closed.
    pub fn parse(text: &str) -> Result<Option<Self>, ParamsError> {
        let text = &content(text)?;
        if Format::of(text) != Format::Modelfile {
            return Ok(None);
        }
        let mut file = Self::default();
        for Instruction { word, name, argument, .. } in
            instructions(text).map_err(syntax(SYNTAX))?
        {
            match word {
                "SYSTEM" => file.system = Some(argument),
                "MESSAGE" => {
                    let role = name.to_ascii_lowercase();
                    let is_known = ["system", "user", "assistant"].contains(&role.as_str());
                    require!(
                        is_known,
                        "the role of a MESSAGE",
                        Value::Text(role),
                        "system, user or assistant"
                    );
                    file.messages.push((role, argument));
                }
                _ if word == "PARAMETER" || file.other_instructions.contains(&word) => {}
                _ => file.other_instructions.push(word),
            }
        }
        Ok(Some(file))
    }
}

/// One instruction of a Modelfile.
struct Instruction<'a> {
    /// One of [`INSTRUCTIONS`].
    word: &'static str,
    /// The name of a parameter, or the role of a message. Other instructions have none.
    name: &'a str,
    argument: String,
    line: usize,
}

fn instructions(text: &str) -> Result<Vec<Instruction<'_>>, String> {
    let mut instructions = Vec::new();
    let mut lines = text.lines().zip(1usize..);
    while let Some((text, line)) = lines.next() {
        let (typed, rest) = split_word(text);
        if typed.is_empty() || typed.starts_with('#') {
            continue;
        }
        let word = INSTRUCTIONS.into_iter().find(|word| word.eq_ignore_ascii_case(typed));
        let word = word.ok_or_else(|| {
            format!("unknown instruction {} at line {line}", Value::Text(typed.into()))
        })?;
        let has_name = matches!(word, "PARAMETER" | "MESSAGE");
        let (name, argument) = if has_name { split_word(rest) } else { ("", rest) };
        let argument = unquote(argument, lines.by_ref().map(|(text, _)| text))
            .ok_or_else(|| format!("a quote is never closed at line {line}"))?;
        instructions.push(Instruction { word, name, argument, line });
    }
    Ok(instructions)
}

/// Reads the `PARAMETER` lines into a map. All the `stop` lines form one list, and any other
/// parameter that is repeated takes its last value.
pub(super) fn read(text: &str) -> Result<Value, String> {
    let mut parameters: Vec<(Value, Value)> = Vec::new();
    // This maps each name to its index in `parameters`, so that a repeat needs no search.
    let mut places: HashMap<&str, usize> = HashMap::new();
    let mut stops = Vec::new();
    for Instruction { word, name, argument, line } in instructions(text)? {
        if word != "PARAMETER" {
            continue;
        }
        if argument.is_empty() {
            return Err(format!("PARAMETER {name} has no value at line {line}"));
        }
        if name == "stop" {
            stops.push(Value::Text(argument));
            continue;
        }
        let value = scalar(&argument);
        let place = *places.entry(name).or_insert(parameters.len());
        match parameters.get_mut(place) {
            None => parameters.push((Value::Text(name.to_owned()), value)),
            Some((_, earlier)) => *earlier = value,
        }
    }
    if !stops.is_empty() {
        parameters.push((Value::Text("stop".to_owned()), Value::List(stops)));
    }
    Ok(Value::Map(parameters))
}

/// Splits a line into its first word and the rest, both trimmed.
fn split_word(line: &str) -> (&str, &str) {
    let line = line.trim();
    let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    (word, rest.trim_start())
}

/// Returns an argument without its quotes. They may close on a later line, and the lines up to
/// there are consumed. Returns `None` if the quotes never close.
fn unquote<'a>(argument: &'a str, later_lines: impl Iterator<Item = &'a str>) -> Option<String> {
    let Some(quote) = ["\"\"\"", "\""].into_iter().find(|quote| argument.starts_with(quote)) else {
        return Some(argument.to_owned());
    };
    let mut text = String::new();
    for line in [&argument[quote.len()..]].into_iter().chain(later_lines) {
        // Only a comment may follow the closing quote; any other quote is part of the text.
        if let Some((before, after)) = line.rsplit_once(quote)
            && (after.trim().is_empty() || after.trim_start().starts_with('#'))
        {
            return Some(text + before);
        }
        text.extend([line, "\n"]);
    }
    None
}

/// Reads an argument as a number or a boolean, which a comment may follow, or else as text.
fn scalar(argument: &str) -> Value {
    let text = argument.split('#').next().unwrap_or_default().trim();
    if let Ok(integer) = text.parse() {
        Value::Integer(integer)
    } else if let Ok(float) = text.parse() {
        Value::Float(float)
    } else if let Ok(flag) = text.to_ascii_lowercase().parse() {
        Value::Bool(flag)
    } else {
        Value::Text(argument.to_owned())
    }
}
