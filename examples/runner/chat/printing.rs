//! A template's values as text, byte for byte as Python's `str` and `json.dumps` write them.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

/// Python's `str`. minijinja's own differs in the exponents of floats, and in which characters
/// it escapes inside a list or a map.
pub(super) fn to_text(value: &Value) -> Result<String, Error> {
    Ok(match value.kind() {
        ValueKind::Number if !value.is_integer() => float(value.clone().try_into()?),
        ValueKind::Seq | ValueKind::Iterable if !value.is_tuple() => {
            let items: Result<Vec<_>, _> = value.try_iter()?.map(|item| repr(&item)).collect();
            format!("[{}]", items?.join(", "))
        }
        ValueKind::Map => {
            let entry = |key| Ok(format!("{}: {}", repr(&key)?, repr(&value.get_item(&key)?)?));
            let entries: Result<Vec<_>, Error> = value.try_iter()?.map(entry).collect();
            format!("{{{}}}", entries?.join(", "))
        }
        _ => value.to_string(),
    })
}

/// Python's `repr`.
fn repr(value: &Value) -> Result<String, Error> {
    let Some(text) = value.as_str() else { return to_text(value) };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = text.chars().map(|character| match (character, u32::from(character)) {
        ('\\' | '\n' | '\r' | '\t', _) => character.escape_default().to_string(),
        _ if character == quote => format!("\\{quote}"),
        _ if is_printable(character) => character.to_string(),
        (_, code @ ..=0xff) => format!("\\x{code:02x}"),
        (_, code @ ..=0xffff) => format!("\\u{code:04x}"),
        (_, code) => format!("\\U{code:08x}"),
    });
    Ok(format!("{quote}{}{quote}", escaped.collect::<String>()))
}

/// Rust and Python agree on what is printable, but Rust also escapes a combining mark that
/// starts a text. Hence the space before the character.
fn is_printable(character: char) -> bool {
    character.is_ascii_graphic() || format!(" {character}").escape_debug().count() == 2
}

/// Rust's `Debug` changes to an exponent where Python does, but Python gives the exponent a sign
/// and at least two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    match exponent.strip_prefix('-') {
        Some(exponent) => format!("{digits}e-{exponent:0>2}"),
        None => format!("{digits}e+{exponent:0>2}"),
    }
}

/// transformers' `tojson` filter, which is `json.dumps` with `ensure_ascii` off by default.
pub(super) fn to_json(
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name);
    let indent = match option("indent")? {
        Some(text) if text.kind() == ValueKind::String => Some(text.to_string()),
        Some(width) => Some(" ".repeat(width.try_into()?)),
        None => None,
    };
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(Error::new(ErrorKind::InvalidOperation, "expected two separators")),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let ensure_ascii = ensure_ascii.or(option("ensure_ascii")?).is_some_and(|on| on.is_true());
    let sort_keys = option("sort_keys")?.is_some_and(|on| on.is_true());
    options.assert_all_used()?;
    JsonStyle { ensure_ascii, sort_keys, indent, comma, colon }.value(value, 0)
}

struct JsonStyle {
    ensure_ascii: bool,
    sort_keys: bool,
    /// `None` keeps everything on one line.
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl JsonStyle {
    fn value(&self, value: &Value, depth: usize) -> Result<String, Error> {
        match value.kind() {
            ValueKind::None => Ok("null".to_owned()),
            ValueKind::Bool => Ok(value.is_true().to_string()),
            ValueKind::Number => to_text(value),
            ValueKind::String => Ok(self.string(&value.to_string())),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.value(&item, depth + 1));
                Ok(format!("[{}]", self.lay_out(items.collect::<Result<_, _>>()?, depth)))
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entries = keys.iter().map(|key| self.entry(key, value, depth + 1));
                Ok(format!("{{{}}}", self.lay_out(entries.collect::<Result<_, _>>()?, depth)))
            }
            kind => Err(Error::new(ErrorKind::InvalidOperation, format!("JSON has no {kind}"))),
        }
    }

    fn entry(&self, key: &Value, map: &Value, depth: usize) -> Result<String, Error> {
        let name = match key.as_str() {
            Some(name) => self.string(name),
            None => self.string(&self.value(key, depth)?),
        };
        Ok(format!("{name}{}{}", self.colon, self.value(&map.get_item(key)?, depth)?))
    }

    /// What stands between the brackets of a list or a map.
    fn lay_out(&self, items: Vec<String>, depth: usize) -> String {
        let Some(indent) = self.indent.as_ref().filter(|_| !items.is_empty()) else {
            return items.join(&self.comma);
        };
        let outer = format!("\n{}", indent.repeat(depth));
        let separator = format!("{}{outer}{indent}", self.comma);
        format!("{outer}{indent}{}{outer}", items.join(&separator))
    }

    fn string(&self, text: &str) -> String {
        let json = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return json;
        }
        let escaped = json.encode_utf16().map(|unit| match u8::try_from(unit) {
            Ok(byte @ ..=b'~') => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        });
        escaped.collect()
    }
}
