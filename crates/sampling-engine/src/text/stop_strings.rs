//! Stop strings, and how much of the output's text is safe to send.

use std::cmp::Reverse;

use memchr::memmem;
use sampling_params::{ParamsError, SamplingParams};

use super::whole_characters;

/// The compiled form of a request's `stop` strings.
#[derive(Debug)]
pub(crate) struct StopStrings {
    /// The distinct stop strings, in ascending order. None of them is empty.
    texts: Vec<String>,
    /// The length in bytes of the longest of them.
    longest: usize,
    /// Whether the output's text keeps the stop string that ended it.
    are_included: bool,
}

impl StopStrings {
    pub(crate) fn new(params: &SamplingParams, has_vocabulary: bool) -> Result<Self, ParamsError> {
        let mut texts = params.stop.clone().unwrap_or_default();
        if !texts.is_empty() && !has_vocabulary {
            return Err(ParamsError::no_vocabulary("stop"));
        }
        texts.sort_unstable();
        texts.dedup();
        let longest = texts.iter().map(String::len).max().unwrap_or(0);
        Ok(Self {
            texts,
            longest,
            are_included: params.include_stop_str_in_output.unwrap_or(false),
        })
    }

    /// Looks for a stop string that ends in the last `new_len` bytes of `unsent`. Returns that string, and how many
    /// bytes of `unsent` belong to the output's text.
    ///
    /// The string that ends first wins, and among those that end together the longest wins. The result therefore does
    /// not depend on how the text is split into tokens.
    pub(crate) fn find(&self, unsent: &[u8], new_len: usize) -> Option<(&str, usize)> {
        let matches = self.texts.iter().filter_map(|text| {
            // A match that starts any earlier would end before the new bytes.
            let search_from = (unsent.len() - new_len).saturating_sub(text.len() - 1);
            let offset = memmem::find(&unsent[search_from..], text.as_bytes())?;
            let end = search_from + offset + text.len();
            Some((end, text))
        });
        let (end, text) = matches.min_by_key(|&(end, text)| (end, Reverse(text.len())))?;
        let kept_len = if self.are_included { end } else { end - text.len() };
        Some((text, kept_len))
    }

    /// Returns how many bytes of `unsent` are safe to send. Those are the bytes before any end of it that could grow
    /// into a stop string, and before any unfinished character.
    pub(crate) fn safe_len(&self, unsent: &[u8]) -> usize {
        let whole_len = whole_characters(unsent);
        (unsent.len().saturating_sub(self.longest)..whole_len)
            .find(|&start| self.could_grow_from(&unsent[start..]))
            .unwrap_or(whole_len)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    /// Returns the length in bytes of the longest stop string, or 0 if there is none.
    pub(crate) fn longest(&self) -> usize {
        self.longest
    }

    /// Whether some stop string starts with `prefix` and is longer than it. Such strings sort directly after `prefix`,
    /// so only the first string that is greater has to be checked.
    fn could_grow_from(&self, prefix: &[u8]) -> bool {
        let next = self.texts.partition_point(|text| text.as_bytes() <= prefix);
        self.texts.get(next).is_some_and(|text| text.as_bytes().starts_with(prefix))
    }
}
