//! Going back to where a banned string started.

use super::Sequence;

/// How a place in the output is drawn again.
#[derive(Clone, Debug, Default)]
pub(super) struct Retry {
    /// Its earlier noise helped to cause the rewind, so it would bias the new draw.
    pub(super) attempt: u32,
    /// They hold after the history with this fingerprint.
    pub(super) bans: Vec<u32>,
    pub(super) fingerprint: u64,
}

impl Sequence {
    /// The place of the token that has this byte of the output, or else of the next token.
    pub(super) fn place_of_byte(&self, byte: usize) -> usize {
        (0..self.journal.len())
            .rfind(|&place| self.journal.at(place).byte_len <= byte)
            .map_or(0, |before| before + 1)
    }

    /// Where the text that may yet be taken back starts, if a banned string could start at this byte.
    ///
    /// Going back there also brings back all that was possible then, so that stays held too.
    pub(super) fn held_from(&self, byte: usize) -> usize {
        self.place_of_byte(byte)
            .checked_sub(1)
            .map_or(0, |before| self.journal.at(before).open_from)
    }

    /// Drops the last `count` tokens, and bans the first of them, or else `refused`, in its place.
    pub(super) fn rewind(&mut self, count: usize, refused: u32) {
        let (end, attempt) = (self.output().len(), self.attempt());
        let place = end - count;
        let bans = match self.output().get(place) {
            Some(&first) => [self.bans_at(place), &[first]].concat(),
            None => [&self.vetoed[..], &[refused]].concat(),
        };
        self.retries.entry(end).or_default().attempt = attempt;
        for dropped in place..=end {
            let retry = self.retries.entry(dropped).or_default();
            *retry = Retry { attempt: retry.attempt + 1, ..Retry::default() };
        }
        let fingerprint = self.fingerprint_at(place);
        self.retries
            .entry(place)
            .and_modify(|retry| (retry.bans, retry.fingerprint) = (bans, fingerprint));
        self.truncate(place);
        self.start_position();
    }

    pub(super) fn bans_at(&self, place: usize) -> &[u32] {
        let holds = |retry: &&Retry| {
            place <= self.output().len() && retry.fingerprint == self.fingerprint_at(place)
        };
        self.retries.get(&place).filter(holds).map_or(&[], |retry| &retry.bans)
    }

    /// Takes up the attempt and the bans of the next place.
    #[inline(never)]
    pub(super) fn resume_retry(&mut self) {
        let place = self.output().len();
        self.vetoed = self.bans_at(place).to_vec();
        // Attempts past the counter's end start again.
        _ = self
            .key
            .set_attempt(self.retries.get(&place).map_or(0, |retry| retry.attempt % (1 << 24)));
    }
}
