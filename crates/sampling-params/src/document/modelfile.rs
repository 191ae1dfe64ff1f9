//! The `PARAMETER` lines of an Ollama Modelfile.

use std::collections::HashMap;

use super::value::Value;

#[rustfmt::skip]
const INSTRUCTIONS: [&str; 11] = [
    "ADAPTER", "DRAFT", "FROM", "LICENSE", "MESSAGE", "PARAMETER", "PARSER", "RENDERER", "REQUIRES", "SYSTEM",
    "TEMPLATE",
];

/// Whether the line is an instruction, and not a key of that name.
pub(super) fn is_instruction(line: &str) -> bool {
    let (word, rest) = split_word(line);
    INSTRUCTIONS.contains(&word.to_ascii_uppercase().as_str()) && !rest.starts_with([':', '='])
}

/// The parameters as a map, with every `stop` in one list. Of any other, the last counts.
pub(super) fn read(text: &str) -> Result<Value, String> {
    let mut parameters: Vec<(Value, Value)> = Vec::new();
    let mut places: HashMap<&str, usize> = HashMap::new();
    let mut stops = Vec::new();
    let mut lines = text.lines().zip(1usize..);
    while let Some((line, number)) = lines.next() {
        let fault = |what: String| format!("{what} at line {number}");
        let (word, rest) = split_word(line);
        let instruction = word.to_ascii_uppercase();
        let (name, argument) = match instruction.as_str() {
            _ if word.is_empty() || word.starts_with('#') => continue,
            "PARAMETER" | "MESSAGE" => split_word(rest),
            known if INSTRUCTIONS.contains(&known) => ("", rest),
            _ => return Err(fault(format!("unknown instruction {}", Value::Text(word.into())))),
        };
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

fn split_word(line: &str) -> (&str, &str) {
    let line = line.trim();
    let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    (word, rest.trim_start())
}

/// An argument without its quotes, which may close on a later line. `None` if they never do.
fn unquote<'a>(argument: &'a str, later_lines: impl Iterator<Item = &'a str>) -> Option<String> {
    let Some(quote) = ["\"\"\"", "\""].into_iter().find(|quote| argument.starts_with(quote)) else {
        return Some(argument.to_owned());
    };
    let mut text = String::new();
    for line in [&argument[quote.len()..]].into_iter().chain(later_lines) {
        // Only a comment may follow the closing quote; any other quote is part of the text.
        let closes = |(_, after): &(&str, &str)| {
            after.trim().is_empty() || after.trim_start().starts_with('#')
        };
        if let Some((last, _)) = line.rsplit_once(quote).filter(closes) {
            return Some(text + last);
        }
        text.extend([line, "\n"]);
    }
    None
}

fn scalar(argument: &str) -> Value {
    let text = argument.split('#').next().unwrap_or_default().trim();
    let integer = text.parse().map(Value::Integer).ok();
    let float = || text.parse().map(Value::Float).ok();
    let flag = || text.to_ascii_lowercase().parse().map(Value::Bool).ok();
    integer.or_else(float).or_else(flag).unwrap_or_else(|| Value::Text(argument.to_owned()))
}
