//! An output as text: its bytes, and how many of them are safe to send.

pub(crate) mod speller;
pub(crate) mod stop_strings;
pub(crate) mod transcript;

/// How many of `bytes` come before an unfinished UTF-8 character at their end. That is all of them if there is none.
pub(crate) fn whole_characters(bytes: &[u8]) -> usize {
    let tail = &bytes[bytes.len().saturating_sub(char::MAX_LEN_UTF8)..];
    let last_fault = tail.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(last_fault).is_err_and(|error| error.error_len().is_none());
    if is_unfinished { bytes.len() - last_fault.len() } else { bytes.len() }
}
