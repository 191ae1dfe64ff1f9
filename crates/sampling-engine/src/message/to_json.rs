//! Translating a call's arguments to JSON while they stream.

use serde_json::Value;

use crate::reading::Role;
use crate::schema::{Kinds, NodeId, Schema};
use crate::tools::notation::Notation;

/// Python's words for JSON's constants, which chat templates also write into tagged arguments.
const PYTHON_WORDS: [(&[u8], &[u8]); 3] =
    [(b"True", b"true"), (b"False", b"false"), (b"None", b"null")];

/// The state of translating one call's arguments. Each notation uses only some of the fields.
#[derive(Clone, Debug, Default)]
pub(super) struct ToJson {
    /// The bytes that cannot be written yet: a bare word, a key, or the start of a tagged value.
    held: Vec<u8>,
    /// Whether the last byte of a Python string was a backslash that escapes the next one.
    is_escaped: bool,
    /// Whether a tagged argument has begun, so that the object's brace has been written.
    has_member: bool,
    /// The nodes that the current tagged value may fit, and the kinds of their values.
    nodes: Vec<NodeId>,
    kinds: Kinds,
    /// Whether the current tagged value has had no byte yet.
    is_at_value_start: bool,
    /// Whether the current tagged value is known to be a string, whose opening quotation mark has been written.
    is_in_string: bool,
}

impl ToJson {
    /// Reads a span of arguments that have this `schema`, and appends to `json` what it makes certain.
    pub(super) fn read(
        &mut self,
        notation: &Notation,
        schema: &Schema,
        role: Role,
        bytes: &[u8],
        json: &mut Vec<u8>,
    ) {
        match (notation, role) {
            (Notation::Json, Role::Syntax | Role::Quote | Role::Quoted) => {
                json.extend_from_slice(bytes)
            }
            (_, Role::Syntax) => {
                for &byte in bytes {
                    self.syntax(byte, json);
                }
            }
            (_, Role::Quote) => json.push(b'"'),
            (Notation::Python, Role::Quoted) => {
                for &byte in bytes {
                    self.in_python_string(byte, json);
                }
            }
            (_, Role::Quoted) => push_escaped(bytes, json),
            (_, Role::Key) => self.held.extend_from_slice(bytes),
            (_, Role::ValueStart) => self.start_value(schema, json),
            (Notation::Tagged(tags), Role::Value) => self.value(bytes, tags.is_padded, json),
            (Notation::Tagged(tags), Role::ValueEnd) => {
                self.end_value(schema, tags.is_padded, json)
            }
            _ => {}
        }
    }

    /// Appends what is left to write once the arguments are complete.
    pub(super) fn finish(self, notation: &Notation, json: &mut Vec<u8>) {
        if matches!(notation, Notation::Tagged(_)) {
            json.extend_from_slice(if self.has_member { b"}" } else { b"{}" });
        }
    }

    /// Reads a byte of Python's or Gemma's arguments, outside any string.
    fn syntax(&mut self, byte: u8, json: &mut Vec<u8>) {
        let punctuation: &[u8] = match byte {
            b':' | b'=' => b": ",
            b',' => b", ",
            b'(' | b'{' => b"{",
            b')' | b'}' => b"}",
            b'[' => b"[",
            b']' => b"]",
            _ if byte.is_ascii_whitespace() && self.held.is_empty() => return,
            _ => return self.held.push(byte),
        };
        // Only the punctuation after a bare word tells whether it is a key.
        let word = self.held.trim_ascii_end();
        if matches!(byte, b':' | b'=') && !word.is_empty() {
            push_string(word, json);
        } else {
            json.extend_from_slice(as_json_word(word));
        }
        json.extend_from_slice(punctuation);
        self.held.clear();
    }

    fn in_python_string(&mut self, byte: u8, json: &mut Vec<u8>) {
        match (std::mem::take(&mut self.is_escaped), byte) {
            (false, b'\\') => self.is_escaped = true,
            (false, _) | (true, b'\'') => push_escaped(&[byte], json),
            // The two digits of `\xe9` follow as ordinary bytes.
            (true, b'x') => json.extend_from_slice(br"\u00"),
            (true, _) => json.extend_from_slice(&[b'\\', byte]),
        }
    }

    /// Writes the key of a tagged argument, which is in `held`.
    fn start_value(&mut self, schema: &Schema, json: &mut Vec<u8>) {
        json.extend_from_slice(if self.has_member { b", " } else { b"{" });
        push_string(&self.held, json);
        json.extend_from_slice(b": ");
        let nodes = schema.nodes_of_property(&String::from_utf8_lossy(&self.held));
        *self = Self {
            has_member: true,
            is_at_value_start: true,
            kinds: schema.kinds(&nodes),
            nodes,
            ..Self::default()
        };
    }

    /// Reads more of a tagged value. A string goes out as it comes, and any other value once it is whole.
    fn value(&mut self, mut bytes: &[u8], is_padded: bool, json: &mut Vec<u8>) {
        if !bytes.is_empty() && std::mem::take(&mut self.is_at_value_start) && is_padded {
            bytes = bytes.strip_prefix(b"\n").unwrap_or(bytes);
        }
        self.held.extend_from_slice(bytes);
        if !self.is_in_string && self.kinds.strings && !self.could_be_other_than_string() {
            self.is_in_string = true;
            json.push(b'"');
        }
        if self.is_in_string {
            // A line break is padding if it turns out to be the value's last byte.
            let kept = usize::from(is_padded && self.held.ends_with(b"\n"));
            push_escaped(self.held.drain(..self.held.len() - kept).as_slice(), json);
        }
    }

    /// Whether the tagged value that starts as `held` could still be something else than a string.
    fn could_be_other_than_string(&self) -> bool {
        let start = self.held.trim_ascii();
        let starts_word = |word: &[u8]| word.starts_with(start);
        match start.first() {
            None => self.kinds.containers || self.kinds.other_scalars,
            Some(b'[' | b'{') => self.kinds.containers,
            Some(b'-' | b'0'..=b'9') => self.kinds.other_scalars,
            Some(_) => {
                self.kinds.other_scalars
                    && PYTHON_WORDS
                        .iter()
                        .any(|(python, json)| starts_word(python) || starts_word(json))
            }
        }
    }

    fn end_value(&mut self, schema: &Schema, is_padded: bool, json: &mut Vec<u8>) {
        let held = std::mem::take(&mut self.held);
        if !self.is_in_string {
            let as_json = as_json_word(held.trim_ascii());
            let fits = |value: Value| {
                !value.is_string() && self.nodes.iter().any(|&node| schema.fits(node, &value))
            };
            if !self.kinds.strings || serde_json::from_slice(as_json).is_ok_and(fits) {
                return json.extend_from_slice(as_json);
            }
            json.push(b'"');
        }
        push_escaped(held.strip_suffix(b"\n").filter(|_| is_padded).unwrap_or(&held), json);
        json.push(b'"');
    }
}

/// Returns JSON's word for one of Python's constants, and any other word as it is.
fn as_json_word(word: &[u8]) -> &[u8] {
    PYTHON_WORDS.iter().find(|(python, _)| *python == word).map_or(word, |(_, json)| json)
}

fn push_string(text: &[u8], json: &mut Vec<u8>) {
    json.push(b'"');
    push_escaped(text, json);
    json.push(b'"');
}

/// Appends bytes to a JSON string. serde_json cannot do this, because they can end inside a character.
fn push_escaped(bytes: &[u8], json: &mut Vec<u8>) {
    for &byte in bytes {
        match byte {
            b'"' | b'\\' => json.extend_from_slice(&[b'\\', byte]),
            b'\n' => json.extend_from_slice(br"\n"),
            b'\r' => json.extend_from_slice(br"\r"),
            b'\t' => json.extend_from_slice(br"\t"),
            ..0x20 => json.extend_from_slice(format!(r"\u{byte:04x}").as_bytes()),
            _ => json.push(byte),
        }
    }
}
