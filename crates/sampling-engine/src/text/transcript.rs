//! How far an output's text has got after each token, and how much of it has been sent.
//!
//! The bytes themselves are not kept, because they follow from the tokens.

use smallvec::SmallVec;

use super::speller::Speller;
use super::stop_strings::StopStrings;
use super::whole_characters;
use crate::chunked::Chunked;

/// Some bytes of an output. The few that a step looks at need no allocation.
type Bytes = SmallVec<[u8; 64]>;

/// The state of the text after one token. Each field counts bytes from the start of the output.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Extent {
    /// How many bytes the output has.
    pub(crate) byte_len: usize,
    /// How many of them have been sent as text.
    pub(crate) released: usize,
    /// The earliest place where an unfinished stop string, banned string or character could start. It is before
    /// `released` only if a length limit let the text go, or if the stop strings have changed since.
    pub(crate) open_from: usize,
}

/// The part of a sequence that follows its text. Its methods take the request's `speller`, and the sequence's tokens
/// as `output`.
#[derive(Clone, Debug)]
pub(crate) struct Transcript {
    /// Whether the output is the start of a whole text, so that its first token may lose a space.
    opens_text: bool,
    /// One for each output token, so that going back to a token is only a cut.
    extents: Chunked<Extent>,
}

/// The end of a text that is not settled yet, with the bytes of a token that is about to be added.
pub(crate) struct OpenText {
    /// The state of the text before that token.
    before: Extent,
    /// The bytes from `before.open_from` on, the token's included.
    bytes: Bytes,
}

impl Transcript {
    /// The transcript of an empty output after `prompt`.
    pub(crate) fn new(speller: &Speller, prompt: &[u32]) -> Self {
        Self { opens_text: speller.opens_text_after(prompt), extents: Chunked::default() }
    }

    #[inline]
    pub(crate) fn push(&mut self, extent: Extent) {
        self.extents.push(extent);
    }

    pub(crate) fn truncate(&mut self, output_len: usize) {
        self.extents.truncate(output_len);
    }

    pub(crate) fn opens_text(&self) -> bool {
        self.opens_text
    }

    /// The state after the whole output.
    #[inline]
    pub(crate) fn latest(&self) -> Extent {
        self.extents.last().copied().unwrap_or_default()
    }

    /// The state after the first `count` tokens of the output.
    pub(crate) fn after(&self, count: usize) -> Extent {
        count.checked_sub(1).map_or_else(Extent::default, |last| *self.extents.at(last))
    }

    /// The place of the token that has this byte of the output. For a byte past the end, that is the next token's place.
    pub(crate) fn place_of_byte(&self, byte: usize) -> usize {
        (0..=self.extents.len()).rfind(|&count| self.after(count).byte_len <= byte).unwrap_or(0)
    }

    /// The bytes that `token`, which is at `place` in the output, has added to the text.
    pub(crate) fn bytes_of<'a>(&self, speller: &'a Speller, place: usize, token: u32) -> &'a [u8] {
        let length = self.after(place + 1).byte_len - self.after(place).byte_len;
        speller.spelling_of_length(token, length).unwrap_or_default()
    }

    /// The output's bytes from the one at `start` on.
    #[inline(never)]
    pub(crate) fn bytes_from(&self, speller: &Speller, output: &[u32], start: usize) -> Bytes {
        let mut bytes = Bytes::new();
        for (place, &token) in output.iter().enumerate().skip(self.place_of_byte(start)) {
            let token_start = self.after(place).byte_len;
            let spelling = self.bytes_of(speller, place, token);
            bytes.extend_from_slice(
                spelling.get(start.saturating_sub(token_start)..).unwrap_or_default(),
            );
        }
        bytes
    }

    /// The open end of the text once `token` has been added. `None` stands for a token with no text.
    #[inline]
    pub(crate) fn open_text(
        &self,
        speller: &Speller,
        output: &[u32],
        token: Option<u32>,
    ) -> OpenText {
        let before = self.latest();
        let mut bytes = Bytes::new();
        if before.open_from < before.byte_len {
            bytes = self.bytes_from(speller, output, before.open_from);
        }
        if let Some(token) = token {
            bytes.extend_from_slice(speller.spell(self.opens_text, output, token));
        }
        OpenText { before, bytes }
    }

    /// Works out which bytes are open at the end of a running sequence, whose limits or stop strings may be new.
    ///
    /// A character that a length limit cut in two went out as U+FFFD. It now counts as unsent, so it is sent again whole.
    pub(crate) fn reopen(&mut self, speller: &Speller, output: &[u32], stop_strings: &StopStrings) {
        let start =
            self.latest().byte_len.saturating_sub(stop_strings.longest() + char::MAX_LEN_UTF8);
        let tail = self.bytes_from(speller, output, start);
        if let Some(latest) = self.extents.last_mut() {
            latest.released = latest.released.min(start + whole_characters(&tail));
            latest.open_from = latest.released.min(start + stop_strings.safe_len(&tail));
        }
    }

    /// Makes the text from `byte` on count as open, whether or not it has been sent.
    pub(crate) fn keep_open_from(&mut self, byte: usize) {
        if let Some(latest) = self.extents.last_mut() {
            latest.open_from = latest.open_from.min(byte);
        }
    }

    /// Notes that all the text has been sent.
    pub(crate) fn release_all(&mut self) {
        if let Some(latest) = self.extents.last_mut() {
            latest.released = latest.byte_len;
        }
    }

    /// The first place from `place` on that the output can go back to without taking back text that has been sent.
    pub(crate) fn first_unsent_place(&self, place: usize) -> usize {
        let released = self.latest().released;
        (place..self.extents.len())
            .find(|&count| self.after(count).released >= released)
            .unwrap_or(self.extents.len())
    }
}

impl OpenText {
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Where its bytes start in the output's.
    pub(crate) fn start(&self) -> usize {
        self.before.open_from
    }

    /// How many bytes the output has with the new token.
    #[inline]
    pub(crate) fn end(&self) -> usize {
        self.before.open_from + self.bytes.len()
    }

    /// How many of its bytes are the new token's.
    pub(crate) fn new_len(&self) -> usize {
        self.end() - self.before.byte_len
    }

    #[inline]
    pub(crate) fn new_bytes(&self) -> &[u8] {
        &self.bytes[self.bytes.len() - self.new_len()..]
    }

    /// Settles the first `count` of its bytes. Returns the new state, and those of them that have not been sent yet.
    #[inline]
    pub(crate) fn close(&self, count: usize) -> (Extent, String) {
        let open_from = self.before.open_from + count;
        let extent = Extent {
            byte_len: self.end(),
            released: self.before.released.max(open_from),
            open_from,
        };
        let text = match self.bytes.get(self.before.released - self.before.open_from..count) {
            None | Some([]) => String::new(),
            Some(unsent) => String::from_utf8_lossy(unsent).into_owned(),
        };
        (extent, text)
    }
}
