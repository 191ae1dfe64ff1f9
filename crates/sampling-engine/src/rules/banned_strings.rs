//! Finding the texts that an output must not contain, whether in upper or lower case.
//!
//! This file only searches. The sequence holds back text that could start a banned string, and takes back the tokens of
//! one that is completed.

use sampling_params::{ParamsError, SamplingParams};

use super::needs::{Need, Setting, Switch};
use crate::text::whole_characters;

pub(super) const SETTING: Setting = Setting {
    name: "banned_strings",
    needs: &[Need::LastToken, Need::Rewinds],
    switch: Switch::When(|request| {
        request.params.banned_strings.as_ref().is_some_and(|texts| !texts.is_empty())
    }),
};

/// A request's banned strings, in lower case and in ascending order.
#[derive(Debug)]
pub(crate) struct BannedStrings(Vec<String>);

/// What a search for banned strings has found. Its places count bytes from the start of the searched text.
#[derive(Default)]
pub(crate) struct Sighting {
    /// The start of the earliest banned string that the newest bytes have completed.
    pub(crate) whole: Option<usize>,
    /// The earliest place where a banned string could yet turn out to start. The search ends at `whole`, so this is
    /// never a later place than that.
    pub(crate) possible: Option<usize>,
}

/// One character of a text in lower case.
struct LowerChar {
    character: char,
    /// The offset of the original character's first byte. A character whose lower case is several characters gives
    /// them all the same offsets.
    start: usize,
    /// The offset after the original character's last byte.
    end: usize,
}

/// How the text from one place on compares with the banned strings.
enum Resemblance {
    /// The text starts with a banned string that ends in the newest bytes.
    Whole,
    /// All of the text is the start of a banned string.
    Possible,
    /// The text has parted from every banned string.
    Unlike,
}

impl BannedStrings {
    pub(crate) fn new(params: &SamplingParams, has_vocabulary: bool) -> Result<Self, ParamsError> {
        let mut texts: Vec<String> = Vec::new();
        for text in params.banned_strings.iter().flatten() {
            texts.push(text.chars().flat_map(lower_case).collect());
        }
        if !texts.is_empty() && !has_vocabulary {
            return Err(ParamsError::no_vocabulary("banned_strings"));
        }
        texts.sort_unstable();
        Ok(Self(texts))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Searches `bytes`, of which the last `new_len` have just come. A banned string that ends before those is not
    /// reported as whole.
    pub(crate) fn look(&self, bytes: &[u8], new_len: usize) -> Sighting {
        let whole_len = whole_characters(bytes);
        let characters = lower_case_characters(&bytes[..whole_len]);
        let old_len = bytes.len().saturating_sub(new_len);

        let mut sighting = Sighting::default();
        for (index, first) in characters.iter().enumerate() {
            match self.compare(&characters[index..], old_len) {
                Resemblance::Whole => {
                    sighting.whole = Some(first.start);
                    return sighting;
                }
                Resemblance::Possible => {
                    sighting.possible.get_or_insert(first.start);
                }
                Resemblance::Unlike => {}
            }
        }
        // An unfinished character could turn out to be the first of a banned string.
        if sighting.possible.is_none() && whole_len < bytes.len() {
            sighting.possible = Some(whole_len);
        }
        sighting
    }

    /// Compares `characters`, which run to the end of the text, with the starts of the banned strings. The text's first
    /// `old_len` bytes are not new.
    ///
    /// The banned strings that start with the characters read so far are one stretch of the sorted list, and two binary
    /// searches narrow that stretch by each further character. A string that has been matched in full comes first in
    /// it.
    fn compare(&self, characters: &[LowerChar], old_len: usize) -> Resemblance {
        let mut prefix = String::new();
        let mut candidates = &self.0[..];
        for next in characters {
            prefix.push(next.character);
            let start = candidates.partition_point(|banned| *banned < prefix);
            candidates = &candidates[start..];
            let end = candidates.partition_point(|banned| banned.starts_with(&prefix));
            candidates = &candidates[..end];

            let Some(first) = candidates.first() else { return Resemblance::Unlike };
            if *first == prefix && next.end > old_len {
                return Resemblance::Whole;
            }
        }
        Resemblance::Possible
    }
}

/// Decodes `bytes` to characters in lower case. Each invalid sequence becomes one U+FFFD, as in a lossy conversion.
fn lower_case_characters(bytes: &[u8]) -> Vec<LowerChar> {
    let mut characters = Vec::new();
    let mut start = 0;
    let mut add = |original: char, byte_len: usize| {
        let end = start + byte_len;
        for character in lower_case(original) {
            characters.push(LowerChar { character, start, end });
        }
        start = end;
    };
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            add(character, character.len_utf8());
        }
        if !chunk.invalid().is_empty() {
            add(char::REPLACEMENT_CHARACTER, chunk.invalid().len());
        }
    }
    characters
}

/// Returns a character in lower case. Greek's final sigma becomes the ordinary one, because both have the same capital.
fn lower_case(character: char) -> impl Iterator<Item = char> {
    character.to_lowercase().map(|lower| if lower == 'ς' { 'σ' } else { lower })
}
