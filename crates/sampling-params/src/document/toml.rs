//! Reading TOML, within a limit on the memory that its parser takes.

use serde::de::DeserializeSeed;
use toml_parser::lexer::TokenKind;

use super::tree::DocumentBudget;
use super::value::Value;
use super::{line_at, syntax};
use crate::ParamsError;

/// The number of tables that a document can have, however short it is.
const BASE_TABLES: usize = 256;
/// A document can have one more table for each this many bytes of its length.
const BYTES_PER_TABLE: usize = 64;

pub(super) fn read(text: &str) -> Result<Value, ParamsError> {
    check_table_count(text).map_err(syntax("TOML"))?;
    // The parser's own `Display` quotes the faulty line, which can hold a watermark's key, so the
    // message gives only the line's number.
    let fault = |error: toml::de::Error| {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        syntax("TOML")(format!("{} at line {line}", error.message().trim_end()))
    };
    let parser = toml::Deserializer::parse(text).map_err(fault)?;
    DocumentBudget::of_document().tree().deserialize(parser).map_err(fault)
}

/// Refuses a document that has too many tables for its length.
///
/// Each table costs the parser kilobytes, two bytes of a dotted key are enough to make one, and the
/// parser has no limit of its own. So this check runs first, and streams over the lexer's tokens.
/// It counts a table for each dot in a key, each bracket that opens a header, and each inline table.
fn check_table_count(text: &str) -> Result<(), String> {
    let mut tables = 0;
    // This stack says, for each bracket that is open, whether keys can stand in it. They can in a
    // header or an inline table, and cannot in an array.
    let mut open_brackets = Vec::new();
    let mut is_in_key = true;
    for token in toml_parser::Source::new(text).lex() {
        match token.kind() {
            TokenKind::Dot if is_in_key => tables += 1,
            TokenKind::Equals => is_in_key = false,
            TokenKind::Newline if open_brackets.is_empty() => is_in_key = true,
            TokenKind::Comma => is_in_key = open_brackets.last() == Some(&true),
            kind @ (TokenKind::LeftCurlyBracket | TokenKind::LeftSquareBracket) => {
                is_in_key |= kind == TokenKind::LeftCurlyBracket;
                if is_in_key {
                    tables += 1;
                }
                open_brackets.push(is_in_key);
            }
            TokenKind::RightCurlyBracket | TokenKind::RightSquareBracket => {
                let is_unmatched = open_brackets.pop().is_none();
                is_in_key = is_unmatched;
            }
            _ => {}
        }
    }
    let limit = BASE_TABLES + text.len() / BYTES_PER_TABLE;
    if tables > limit {
        return Err(format!(
            "its tables go past the limit of {limit} for its length; write a large schema as JSON text"
        ));
    }
    Ok(())
}
