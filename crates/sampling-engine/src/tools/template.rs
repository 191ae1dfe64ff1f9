//! Reading the templates in which a format is declared. [`ToolFormat::from_template`](crate::ToolFormat::from_template)
//! has their syntax.

/// The most characters of a `{number}`, and of a `{word}` with no length.
const LONGEST_NUMBER: usize = 9;
pub(crate) const LONGEST_WORD: usize = 64;

/// One part of a template.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    /// Exactly this text, which is not empty.
    Text(String),
    /// Any white space, or none.
    Space,
    Run(Run),
    Name,
    Arguments,
    IdStart,
    IdEnd,
    Commit,
}

/// A run of digits, or of letters and digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    takes_letters: bool,
    pub(crate) fewest: usize,
    pub(crate) most: usize,
}

impl Run {
    pub(crate) fn takes(self, byte: u8) -> bool {
        byte.is_ascii_digit() || (self.takes_letters && byte.is_ascii_alphabetic())
    }
}

/// Reads a template. Braces that hold no placeholder are ordinary text, so every text is a template.
pub(super) fn parse(template: &str) -> Vec<Part> {
    let mut parts = Vec::new();
    let mut rest = template;
    while let Some(character) = rest.chars().next() {
        if let Some((part, after)) = split_placeholder(rest) {
            parts.push(part);
            rest = after;
            continue;
        }
        match (parts.last_mut(), character.is_ascii_whitespace()) {
            (Some(Part::Space), true) => {}
            (_, true) => parts.push(Part::Space),
            (Some(Part::Text(text)), false) => text.push(character),
            (_, false) => parts.push(Part::Text(character.into())),
        }
        rest = &rest[character.len_utf8()..];
    }
    parts
}

/// Returns the placeholder that `text` starts with, and the text after it.
fn split_placeholder(text: &str) -> Option<(Part, &str)> {
    let (name, rest) = text.strip_prefix('{')?.split_once('}')?;
    let part = match name {
        "name" => Part::Name,
        "arguments" => Part::Arguments,
        "id" => Part::IdStart,
        "/id" => Part::IdEnd,
        "commit" => Part::Commit,
        "number" => Part::Run(Run { takes_letters: false, fewest: 1, most: LONGEST_NUMBER }),
        "word" => Part::Run(Run { takes_letters: true, fewest: 1, most: LONGEST_WORD }),
        _ => {
            let length = name.strip_prefix("word:")?.parse().ok()?;
            Part::Run(Run { takes_letters: true, fewest: length, most: length })
        }
    };
    Some((part, rest))
}

/// Reads a template that can have white space on both sides.
pub(super) fn padded(template: &str) -> Vec<Part> {
    parse(&format!(" {template} "))
}

/// Returns the parts of a text that is no template.
pub(super) fn exact(text: &str) -> Vec<Part> {
    if text.is_empty() { Vec::new() } else { vec![Part::Text(text.into())] }
}

pub(super) fn trim_start(mut parts: Vec<Part>) -> Vec<Part> {
    if parts.first() == Some(&Part::Space) {
        parts.remove(0);
    }
    parts
}

pub(super) fn trim_end(mut parts: Vec<Part>) -> Vec<Part> {
    parts.pop_if(|last| *last == Part::Space);
    parts
}
