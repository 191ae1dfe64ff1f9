//! Texts that an output must not hold, in any case.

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

/// In lower case, and ascending.
#[derive(Debug)]
pub(crate) struct BannedStrings(Vec<String>);

/// What the end of an output has of them, as places in its bytes.
#[derive(Default)]
pub(crate) struct Sighting {
    /// Where the earliest one starts that its newest bytes have completed.
    pub(crate) whole: Option<usize>,
    /// The earliest place where one could yet turn out to start.
    pub(crate) possible: Option<usize>,
}

impl BannedStrings {
    pub(crate) fn new(params: &SamplingParams, has_vocabulary: bool) -> Result<Self, ParamsError> {
        let mut texts = Vec::from_iter(
            params
                .banned_strings
                .iter()
                .flatten()
                .map(|text| String::from_iter(text.chars().flat_map(lower_case))),
        );
        if !texts.is_empty() && !has_vocabulary {
            return Err(ParamsError::no_vocabulary("banned_strings"));
        }
        texts.sort_unstable();
        Ok(Self(texts))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Looks at `bytes`, of which the last `new` have just come.
    pub(crate) fn look(&self, bytes: &[u8], new: usize) -> Sighting {
        let whole = whole_characters(bytes);
        // Each character in lower case, with where it starts and ends.
        let (mut characters, mut at) = (Vec::new(), 0);
        for chunk in bytes[..whole].utf8_chunks() {
            let invalid = (!chunk.invalid().is_empty())
                .then_some((char::REPLACEMENT_CHARACTER, chunk.invalid().len()));
            for (character, length) in
                chunk.valid().chars().map(|it| (it, it.len_utf8())).chain(invalid)
            {
                characters.extend(lower_case(character).map(|lower| (lower, at, at + length)));
                at += length;
            }
        }
        let mut sighting = Sighting::default();
        for first in 0..characters.len() {
            let (mut text, mut candidates) = (String::new(), &self.0[..]);
            for &(character, _, end) in &characters[first..] {
                text.push(character);
                candidates = &candidates[candidates.partition_point(|banned| *banned < text)..];
                candidates =
                    &candidates[..candidates.partition_point(|banned| banned.starts_with(&text))];
                match candidates.first() {
                    None => break,
                    Some(banned) if *banned == text && end + new > bytes.len() => {
                        return Sighting { whole: Some(characters[first].1), ..sighting };
                    }
                    Some(_) => {}
                }
            }
            sighting.possible =
                sighting.possible.or(candidates.first().map(|_| characters[first].1));
        }
        Sighting {
            possible: sighting.possible.or((whole < bytes.len()).then_some(whole)),
            ..sighting
        }
    }
}

/// Greek's final sigma is the same letter as the other.
fn lower_case(character: char) -> impl Iterator<Item = char> {
    character.to_lowercase().map(|lower| if lower == 'ς' { 'σ' } else { lower })
}
