//! The `PARAMETER` lines of an Ollama Modelfile.

use std::collections::HashMap;

use super::value::Value;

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

/// Reads the `PARAMETER` lines into a map. All the `stop` lines form one list, and any other
/// parameter that is repeated takes its last value.
pub(super) fn read(text: &str) -> Result<Value, String> {
    let mut parameters: Vec<(Value, Value)> = Vec::new();
    // This maps each name to its index in `parameters`, so that a repeat needs no search.
    let mut places: HashMap<&str, usize> = HashMap::new();
    let mut stops = Vec::new();
    let mut lines = text.lines().zip(1usize..);
    while let Some((line, number)) = lines.next() {
        let fault = |what: String| format!("{what} at line {number}");
        let (word, rest) = split_word(line);
        if word.is_empty() || word.starts_with('#') {
            continue;
        }
        let instruction = word.to_ascii_uppercase();
        if !INSTRUCTIONS.contains(&instruction.as_str()) {
            return Err(fault(format!("unknown instruction {}", Value::Text(word.into()))));
        }
        let has_name = matches!(instruction.as_str(), "PARAMETER" | "MESSAGE");
        let (name, argument) = if has_name { split_word(rest) } else { ("", rest) };
        // Every instruction's argument is unquoted, even one that is not used, so that the later
        // lines of a quoted template are not taken for instructions.
        let argument = unquote(argument, lines.by_ref().map(|(line, _)| line))
            .ok_or_else(|| fault("a quote is never closed".to_owned()))?;
        if instruction != "PARAMETER" {
            continue;
        }
        if argument.is_empty() {
            return Err(fault(format!("PARAMETER {name} has no value")));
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
