//! Texts and classes of characters as llguidance's Lark writes them.

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

/// Quotes a text for Lark, whose strings are JSON's except that DEL must be escaped too.
pub(super) fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

/// Writes a class of characters as a regular expression.
pub(super) fn class_pattern(class: &ClassUnicode) -> String {
    let range_pattern = |range: &ClassUnicodeRange| {
        format!("\\x{{{:x}}}-\\x{{{:x}}}", u32::from(range.start()), u32::from(range.end()))
    };
    let ranges: String = class.iter().map(range_pattern).collect();
    if ranges.is_empty() {
        // `[]` is not valid, so the empty class is written as the complement of all characters.
        return "[^\\x{0}-\\x{10ffff}]".into();
    }
    format!("[{ranges}]")
}
