//! Stop strings, and how much of the output's text is safe to send.

use std::cmp::Reverse;

use memchr::memmem;
use sampling_params::{ParamsError, SamplingParams};

use super::whole_characters;

#[derive(Debug)]
pub(crate) struct StopStrings {
    /// Ascending, and none is empty.
    texts: Vec<String>,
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
        Ok(Self { texts, are_included: params.include_stop_str_in_output.unwrap_or(false) })
    }

    /// The stop string that ends in the last `new` bytes of `unsent`, and how many bytes come out.
    ///
    /// The one that ends first wins, and then the longest, so token borders make no difference.
    pub(crate) fn find(&self, unsent: &[u8], new: usize) -> Option<(&str, usize)> {
        let ends = self.texts.iter().filter_map(|text| {
            let from = (unsent.len() - new).saturating_sub(text.len() - 1);
            Some((from + memmem::find(&unsent[from..], text.as_bytes())? + text.len(), text))
        });
        let (end, text) = ends.min_by_key(|&(end, text)| (end, Reverse(text.len())))?;
        Some((text, if self.are_included { end } else { end - text.len() }))
    }

    /// How many bytes come before any possible start of a stop string, and any unfinished character.
    pub(crate) fn safe_len(&self, unsent: &[u8]) -> usize {
        let whole = whole_characters(unsent);
        (0..whole).find(|&start| self.could_grow_from(&unsent[start..])).unwrap_or(whole)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.texts.is_empty()
    }

    /// In bytes.
    pub(crate) fn longest(&self) -> usize {
        self.texts.iter().map(String::len).max().unwrap_or(0)
    }

    fn could_grow_from(&self, start: &[u8]) -> bool {
        let next = self.texts.partition_point(|text| text.as_bytes() <= start);
        self.texts.get(next).is_some_and(|text| text.as_bytes().starts_with(start))
    }
}
