//! Keeping a watermark's key out of the messages that quote a document.
//!
//! A slip can move a key anywhere. YAML reads `{key:42}` as one name, and adds a line that is
//! indented too far to the text before it. So a message cannot tell by the place whether it quotes a
//! key. But a key is always a number, so each function here hides the numbers that could be one.

/// What a message shows in place of a number.
pub(crate) const HIDDEN: &str = "<number>";

/// The words after which a number in a text could be a key. Any setting's name ends with one of the
/// first two, so they also catch a name that is misspelt.
const SIGNS_OF_A_KEY: [&str; 5] = [":", "=", "key", "seed", "watermark"];

/// The most digits that can end a word of a name, as in `memory_f16`.
const LONGEST_SUFFIX: usize = 2;

/// The longest number that is shown inside a text. This is enough for any token id.
const LONGEST_IN_TEXT: usize = 6;

/// Hides the numbers in a text that was given as a value. A text that is only a number stays,
/// because the fault is then its quotation marks.
pub(crate) fn in_text(text: &str) -> String {
    if text.parse::<f64>().is_ok() {
        return text.to_owned();
    }
    let first_sign = first_sign_of_a_key(text);
    hide_unless(text, |before, number| {
        before.len() <= first_sign && number.len() <= LONGEST_IN_TEXT
    })
}

/// Hides the numbers in a name that is unknown or repeated.
pub(crate) fn in_name(name: &str) -> String {
    let first_sign = first_sign_of_a_key(name);
    hide_unless(name, |before, number| {
        let is_in_word = before.ends_with(|last: char| last.is_alphabetic() || last == '_');
        let digits = number.bytes().take_while(u8::is_ascii_digit).count();
        let is_suffix = is_in_word && digits <= LONGEST_SUFFIX && !number.starts_with("0x");
        is_suffix && before.len() <= first_sign
    })
}

/// Hides the numbers in a parser's message, which can quote any part of its input. Positions, limits
/// and the names of Rust's types stay.
#[doc(hidden)]
pub fn in_message(message: &str) -> String {
    hide_unless(message, |before, number| {
        let is_type = [" u", " i", " f"].iter().any(|start| before.ends_with(start))
            && ["8", "32", "64", "128"].contains(&number);
        is_type || [" line ", " column ", " limit of "].iter().any(|word| before.ends_with(word))
    })
}

/// Hides every number.
pub(crate) fn everywhere(text: &str) -> String {
    hide_unless(text, |_, _| false)
}

/// Returns the offset of the first of [`SIGNS_OF_A_KEY`], or the text's length if it has none.
fn first_sign_of_a_key(text: &str) -> usize {
    let lowercase = text.to_ascii_lowercase();
    SIGNS_OF_A_KEY.iter().filter_map(|sign| lowercase.find(sign)).min().unwrap_or(text.len())
}

/// Replaces each number with [`HIDDEN`], unless `is_harmless` is true of the text before it and the
/// number. A number runs on through letters and underscores, to cover `0x2a` and `1_000`.
fn hide_unless(text: &str, is_harmless: impl Fn(&str, &str) -> bool) -> String {
    let mut shown = String::new();
    let mut rest = text;
    while let Some(start) = rest.find(|character: char| character.is_ascii_digit()) {
        shown += &rest[..start];
        rest = &rest[start..];
        let len = rest.bytes().take_while(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let (number, after) = rest.split_at(len.count());
        let before = &text[..text.len() - rest.len()];
        shown += if is_harmless(before, number) { number } else { HIDDEN };
        rest = after;
    }
    shown + rest
}
