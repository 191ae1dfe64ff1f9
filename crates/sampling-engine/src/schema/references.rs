//! Resolving `$ref`.

use std::cell::OnceCell;
use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// Finds the part of a document that a `$ref` names. Nothing outside the document is ever fetched.
pub(super) struct References<'a> {
    document: &'a Value,
    /// It is made for the first reference, as many documents have none.
    names: OnceCell<Names<'a>>,
}

/// What a document's `$id`s and `$anchor`s say.
#[derive(Default)]
struct Names<'a> {
    /// The subschemas that have an `$id` or an `$anchor`, by the last segment of that name.
    subschemas: HashMap<String, &'a Value>,
    /// The nearest subschema with an `$id` around each `$ref`, by the address of the reference.
    scopes: HashMap<*const Value, &'a Value>,
}

impl<'a> References<'a> {
    pub(super) fn new(document: &'a Value) -> Self {
        Self { document, names: OnceCell::new() }
    }

    pub(super) fn resolve(&self, reference: &Value) -> Option<&'a Value> {
        let names = self.names.get_or_init(|| Names::new(self.document));
        let text = reference.as_str()?;
        let (id, fragment) = text.split_once('#').unwrap_or((text, ""));
        let base = match id {
            "" => names.scopes.get(&std::ptr::from_ref(reference))?,
            _ => names.subschemas.get(last_segment(id))?,
        };
        if !fragment.is_empty() && !fragment.starts_with('/') {
            return names.subschemas.get(&format!("#{fragment}")).copied();
        }
        let pointer = percent_decode_str(fragment).decode_utf8().ok()?;
        // Some generators give a subschema an `$id`, and still point from the document's root inside it.
        base.pointer(&pointer).or_else(|| self.document.pointer(&pointer).filter(|_| id.is_empty()))
    }
}

impl<'a> Names<'a> {
    fn new(document: &'a Value) -> Self {
        let mut names = Self::default();
        let mut unvisited = vec![(document, document)];
        while let Some((value, mut scope)) = unvisited.pop() {
            if let Some(id) = value["$id"].as_str().or(value["id"].as_str()) {
                names.subschemas.insert(last_segment(id.trim_end_matches('#')).to_owned(), value);
            }
            if let Some(anchor) = value["$anchor"].as_str() {
                names.subschemas.insert(format!("#{anchor}"), value);
            }
            if value["$id"].as_str().is_some_and(|id| !id.is_empty() && !id.starts_with('#')) {
                scope = value;
            }
            if let Some(reference) = value.get("$ref") {
                names.scopes.insert(reference, scope);
            }
            match value {
                Value::Object(members) => unvisited.extend(members.values().map(|it| (it, scope))),
                Value::Array(items) => unvisited.extend(items.iter().map(|it| (it, scope))),
                _ => {}
            }
        }
        names
    }
}

/// The part of an address after its last slash, which is the same whether the address is absolute or relative.
fn last_segment(address: &str) -> &str {
    address.rsplit('/').next().unwrap_or(address)
}
