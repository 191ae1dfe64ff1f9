//! How far the search for banned strings has come after each token of an output.

use crate::chunked::Chunked;
use crate::request::Request;
use crate::rules::banned_strings::Search;
use crate::text::transcript::Transcript;

/// The part of a sequence that lets a step search only its new token's text. It stays empty unless the request has
/// banned strings.
#[derive(Clone, Debug, Default)]
pub(super) struct Watch {
    /// One for each output token, so that going back to a token is only a cut.
    searches: Chunked<Search>,
}

impl Watch {
    /// Searches the whole of `output`. A banned string that is already in it stays there.
    pub(super) fn new(request: &Request, output: &[u32], transcript: &Transcript) -> Self {
        let mut watch = Self::default();
        if let Some(banned_strings) = &request.banned_strings {
            let bytes = transcript.bytes_from(&request.speller, output, 0);
            for count in 1..=output.len() {
                let before = watch.latest();
                let unsettled = &bytes[before.start..transcript.after(count).byte_len];
                watch.push(banned_strings.search(before, unsettled).0);
            }
        }
        watch
    }

    pub(super) fn push(&mut self, search: Search) {
        self.searches.push(search);
    }

    pub(super) fn truncate(&mut self, output_len: usize) {
        self.searches.truncate(output_len);
    }

    pub(super) fn latest(&self) -> Search {
        self.searches.last().copied().unwrap_or_default()
    }
}
