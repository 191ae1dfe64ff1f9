//! The output's bytes. They are not kept, as they follow from its tokens.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::Sequence;
use crate::stopping::whole_characters;

impl Sequence {
    /// The output's text as far as it is safe to send; empty if the sampler has no vocabulary.
    ///
    /// Until the sequence ends, a possible start of a stop string and an unfinished character are
    /// held back. The stop token is left out, and so is the stop string unless the request includes
    /// it. Bytes that are not UTF-8 become U+FFFD.
    pub fn text(&self) -> Cow<'_, str> {
        let is_cut_off = self.finish_reason.as_ref().is_some_and(crate::FinishReason::is_length);
        let end = self
            .journal
            .last()
            .map_or(0, |last| if is_cut_off { last.byte_len } else { last.released });
        String::from_utf8_lossy(&self.bytes_from(0)[..end]).into_owned().into()
    }

    /// The bytes that `token` adds to the text after these tokens of the output.
    #[inline]
    pub(super) fn spelling(&self, before: &[u32], token: u32) -> &[u8] {
        match &self.request.setup.table {
            _ if self.request.skips(token) => &[],
            Some(table) if self.opens_text && before.iter().all(|&id| self.request.skips(id)) => {
                table.opening_bytes_of(token)
            }
            _ => self.request.bytes_of(token),
        }
    }

    /// Those that a token added, known by how many they were, as the settings may have changed since.
    pub(super) fn spelling_of_length(&self, token: u32, length: usize) -> Option<&[u8]> {
        let opening =
            || self.request.setup.table.as_ref().map(|table| table.opening_bytes_of(token));
        let fits = |bytes: &&[u8]| bytes.len() == length;
        [&[], self.request.bytes_of(token)]
            .into_iter()
            .find(fits)
            .or_else(|| opening().filter(fits))
    }

    /// The output's bytes from this one on.
    #[inline(never)]
    pub(super) fn bytes_from(&self, start: usize) -> SmallVec<[u8; 64]> {
        let end_of =
            |tokens: usize| tokens.checked_sub(1).map_or(0, |last| self.journal.at(last).byte_len);
        let count = self.journal.len();
        let first = (0..=count).rev().find(|&tokens| end_of(tokens) <= start).unwrap_or(0);
        let mut bytes = SmallVec::new();
        for at in first..count {
            let own = self
                .spelling_of_length(self.output()[at], end_of(at + 1) - end_of(at))
                .unwrap_or_default();
            bytes
                .extend_from_slice(own.get(start.saturating_sub(end_of(at))..).unwrap_or_default());
        }
        bytes
    }

    /// Finds anew what is open at the output's end, once the limits or the stop strings may have changed.
    ///
    /// A character that a length limit cut in two went out as U+FFFD. If the sequence goes on, it is sent again whole.
    pub(super) fn settle_text(&mut self) {
        let Some(last) = self.journal.last().filter(|_| self.finish_reason.is_none()) else {
            return;
        };
        let start =
            last.byte_len.saturating_sub(self.request.stop_strings.longest() + char::MAX_LEN_UTF8);
        let tail = self.bytes_from(start);
        let (whole, safe) =
            (start + whole_characters(&tail), start + self.request.stop_strings.safe_len(&tail));
        if let Some(last) = self.journal.last_mut() {
            last.released = last.released.min(whole);
            last.open_from = last.released.min(safe);
        }
    }
}
