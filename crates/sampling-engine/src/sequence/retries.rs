//! The bans and the attempts of the places that a sequence draws again, after a veto or a banned string.

use std::collections::{BTreeMap, HashSet};

use super::journal::Journal;

/// The noise has room for this many attempts at one position.
const ATTEMPTS: u32 = 1 << 24;

/// The part of a sequence that remembers discarded draws. A *place* is an index into the output.
#[derive(Clone, Debug, Default)]
pub(super) struct Retries {
    /// The tokens that are banned at the next place alone.
    vetoed: Vec<u32>,
    /// An entry for each place that a banned string has sent the sequence back over.
    by_place: BTreeMap<usize, Retry>,
    /// How many draws banned strings have discarded since the caller last cut the output.
    discarded: usize,
}

/// How one place is drawn again.
#[derive(Clone, Debug, Default)]
struct Retry {
    /// The attempt to draw with. The earlier noise helped to cause the rewind, so it would bias the new draw.
    attempt: u32,
    /// The tokens banned at this place. They apply only while the earlier tokens still hash to `fingerprint`.
    bans: Vec<u32>,
    fingerprint: u64,
}

impl Retries {
    /// The tokens that are banned at the next place.
    #[inline]
    pub(super) fn vetoed(&self) -> &[u32] {
        &self.vetoed
    }

    pub(super) fn veto(&mut self, token: u32) {
        self.vetoed.push(token);
    }

    pub(super) fn set_vetoed(&mut self, tokens: Vec<u32>) {
        self.vetoed = tokens;
    }

    pub(super) fn discarded(&self) -> usize {
        self.discarded
    }

    pub(super) fn set_discarded(&mut self, count: usize) {
        self.discarded = count;
    }

    /// Drops all that banned strings have left, for a sequence with this journal that now has other ones.
    pub(super) fn forget_rewinds(&mut self, journal: &Journal) {
        let bans: HashSet<u32> = self.bans_at(journal.len(), journal).iter().copied().collect();
        self.vetoed.retain(|token| !bans.contains(token));
        self.by_place.clear();
        self.discarded = 0;
    }

    /// Moves to the place after the tokens of `journal`, and returns the attempt that its draw starts with.
    #[inline]
    pub(super) fn move_to_end(&mut self, journal: &Journal) -> u32 {
        self.vetoed.clear();
        if self.by_place.is_empty() { 0 } else { self.resume(journal) }
    }

    #[inline(never)]
    fn resume(&mut self, journal: &Journal) -> u32 {
        let place = journal.len();
        self.vetoed = self.bans_at(place, journal).to_vec();
        self.attempt_at(place)
    }

    /// The attempt that the rewinds of banned strings have given to `place`.
    pub(super) fn attempt_at(&self, place: usize) -> u32 {
        self.by_place.get(&place).map_or(0, |retry| retry.attempt % ATTEMPTS)
    }

    /// Notes that `refused`, drawn after `output` at this `attempt`, sends the sequence back to `place`.
    ///
    /// The token at that place is banned there, and every place from there on takes its next attempt.
    pub(super) fn note_rewind(
        &mut self,
        place: usize,
        output: &[u32],
        refused: u32,
        attempt: u32,
        journal: &Journal,
    ) {
        let bans = match output.get(place) {
            Some(&first_dropped) => [self.bans_at(place, journal), &[first_dropped]].concat(),
            None => [self.vetoed(), &[refused]].concat(),
        };
        self.discarded = self.discarded.saturating_add(output.len() + 1 - place);
        // The caller may have set another attempt at the current place than the one noted for it.
        self.by_place.entry(output.len()).or_default().attempt = attempt;
        for dropped in place..=output.len() {
            let retry = self.by_place.entry(dropped).or_default();
            retry.attempt += 1;
            retry.bans.clear();
        }
        let retry = self.by_place.entry(place).or_default();
        retry.bans = bans;
        retry.fingerprint = journal.fingerprint_at(place);
    }

    /// Each place that is drawn again, with its attempt and the bans that still apply there.
    pub(super) fn places<'a>(
        &'a self,
        journal: &'a Journal,
    ) -> impl Iterator<Item = (usize, u32, &'a [u32])> {
        self.by_place
            .iter()
            .map(|(&place, retry)| (place, retry.attempt, self.bans_at(place, journal)))
    }

    /// Each place whose bans do not apply now, with the fingerprint after which they would, and the bans. A sequence that
    /// has been cut comes to such a place again if it draws the same tokens.
    pub(super) fn dormant_bans<'a>(
        &'a self,
        journal: &'a Journal,
    ) -> impl Iterator<Item = (usize, u64, &'a [u32])> {
        let dormant = self
            .by_place
            .iter()
            .filter(|&(&place, retry)| retry.bans != self.bans_at(place, journal));
        dormant.map(|(&place, retry)| (place, retry.fingerprint, &retry.bans[..]))
    }

    /// Brings back one of the [`dormant_bans`](Self::dormant_bans), after its place has been restored.
    pub(super) fn restore_dormant_bans(&mut self, place: usize, fingerprint: u64, bans: Vec<u32>) {
        let retry = self.by_place.entry(place).or_default();
        retry.fingerprint = fingerprint;
        retry.bans = bans;
    }

    /// Brings back one of the [`places`](Self::places) of a sequence with this journal.
    pub(super) fn restore_place(
        &mut self,
        place: usize,
        attempt: u32,
        bans: Vec<u32>,
        journal: &Journal,
    ) {
        let fingerprint = journal.fingerprint_at(place.min(journal.len()));
        self.by_place.insert(place, Retry { attempt, bans, fingerprint });
    }

    fn bans_at(&self, place: usize, journal: &Journal) -> &[u32] {
        match self.by_place.get(&place) {
            Some(retry)
                if place <= journal.len() && retry.fingerprint == journal.fingerprint_at(place) =>
            {
                &retry.bans
            }
            _ => &[],
        }
    }
}
