//! Parsing the JSON text of a schema or of a list of tools, within a limit on its memory.

use serde_json::Value;

/// The lists and maps that a document can have, however short it is.
const BASE_CONTAINERS: usize = 8192;
/// A document can have one more list or map for each this many bytes of its length.
const BYTES_PER_CONTAINER: usize = 8;

/// Parses `text`, unless it has too many lists and maps for its length. Each takes two bytes to write, and hundreds to
/// hold. serde_json limits the depth.
pub(crate) fn parse_document(text: &str) -> Result<Value, String> {
    let limit = BASE_CONTAINERS + text.len() / BYTES_PER_CONTAINER;
    if count_containers(text) > limit {
        return Err(format!("its lists and maps go past the limit of {limit} for its length"));
    }
    serde_json::from_str(text).map_err(|error| error.to_string())
}

fn count_containers(text: &str) -> usize {
    let mut count = 0;
    let mut is_in_string = false;
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            // The escaped byte is skipped, as it may be a quotation mark that does not end the string.
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}
