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

    /// The output's bytes from this one on.
    #[inline(never)]
    pub(super) fn bytes_from(&self, start: usize) -> SmallVec<[u8; 64]> {
        let end_of =
            |tokens: usize| tokens.checked_sub(1).map_or(0, |last| self.journal.at(last).byte_len);
        let count = self.journal.len();
        let first = (0..=count).rev().find(|&tokens| end_of(tokens) <= start).unwrap_or(0);
        let mut bytes = SmallVec::new();
        // A stop token has no bytes in the output.
        for at in (first..count).filter(|&at| end_of(at + 1) > end_of(at)) {
            bytes.extend_from_slice(
                &self.request.bytes_of(self.output()[at])[start.saturating_sub(end_of(at))..],
            );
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
