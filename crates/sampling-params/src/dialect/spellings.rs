//! The keys under which a document has given its parameters, so that an error can name what the user wrote.

use crate::ParamsError;

/// The native parameters that a document has given under other keys.
#[derive(Clone, Debug, Default)]
pub struct Spellings(Vec<(String, &'static str)>);

impl Spellings {
    /// Records that the native parameter `name` came from `key`.
    pub(crate) fn note(&mut self, name: &str, key: &'static str) {
        if name != key {
            self.0.push((name.to_owned(), key));
        }
    }

    /// The key under which the document has the native parameter `name`.
    pub fn key_of<'a>(&self, name: &'a str) -> &'a str {
        self.0.iter().find(|(native, _)| native == name).map_or(name, |(_, key)| key)
    }

    /// Returns `error` with the document's own key in place of the native name.
    pub fn in_error(&self, error: ParamsError) -> ParamsError {
        self.0.iter().fold(error, |error, (native, key)| error.renamed(native, key))
    }
}
