//! How far the triggers have read one sample's text, and the earlier positions that a rollback can return to.

use std::sync::Arc;

use regex_automata::nfa::thompson::NFA;

use super::threads::{Place, Settled, Stepper, Threads};

/// The readings of this many of the last tokens are all kept, because drafts and discarded samples roll those back.
const RECENT: usize = 16;

/// The most readings that one sample keeps.
const MOST_KEPT: usize = 256;

/// The threads after some whole tokens.
pub(super) struct Reading {
    /// The number of bytes that have been read.
    pub(super) length: usize,
    /// All of their places are [`Place::Listed`].
    pub(super) threads: Threads,
    /// The offsets in the text that those places refer to, in ascending order.
    pub(super) offsets: Vec<usize>,
    /// The work of reading the whole text so far.
    work: u64,
}

/// What comes of reading one token.
pub(super) enum Outcome {
    Asleep(Reading),
    /// A pattern has matched, and the grammar's text starts at this offset.
    Woken(usize),
}

impl Reading {
    /// Reads one token's `bytes`, which are not empty. A match at their end counts as if the text ended there.
    pub(super) fn read(&self, stepper: &mut Stepper<'_>, bytes: &[u8]) -> Result<Outcome, String> {
        let work_before = stepper.meter.total();
        let mut threads = self.threads.clone();
        for count in 0..=bytes.len() {
            let next = bytes.get(count).copied();
            match (stepper.settle(&threads, next)?, next) {
                (Settled::Matched(place), _) => {
                    return Ok(Outcome::Woken(self.offset(place, count)));
                }
                (Settled::Waiting(waiting), Some(byte)) => {
                    threads = stepper.read(&waiting, byte)?
                }
                (Settled::Waiting(_), None) => {}
            }
        }

        let offset = |&place: &Place| self.offset(place, bytes.len());
        let mut offsets: Vec<usize> = threads.places.iter().flatten().map(offset).collect();
        offsets.sort_unstable();
        offsets.dedup();
        for place in threads.places.iter_mut().flatten() {
            let own = offset(place);
            *place = Place::Listed(offsets.partition_point(|&other| other < own) as u32);
        }
        let work = self.work + (stepper.meter.total() - work_before);
        Ok(Outcome::Asleep(Self { length: self.length + bytes.len(), threads, offsets, work }))
    }

    /// The offset in the text of a thread's `place`, once `count` more bytes have been read.
    fn offset(&self, place: Place, count: usize) -> usize {
        match place {
            Place::Back(bytes) => self.length + count - bytes as usize,
            Place::Listed(index) => self.offsets[index as usize],
        }
    }
}

/// Some readings of one text, from the shortest, which has read nothing, to the latest.
#[derive(Clone)]
pub(super) struct Readings {
    kept: Vec<Arc<Reading>>,
    /// Apart from the recent ones, one reading is kept for each time this much work was done.
    spacing: u64,
}

impl Readings {
    pub(super) fn new(nfa: &NFA, spacing: u64) -> Self {
        let first =
            Reading { length: 0, threads: Threads::at_start(nfa), offsets: Vec::new(), work: 0 };
        Self { kept: vec![Arc::new(first)], spacing }
    }

    pub(super) fn latest(&self) -> &Arc<Reading> {
        &self.kept[self.kept.len() - 1]
    }

    /// Adds the reading of one more token. The call fails if the text has taken too much work to keep track of.
    pub(super) fn push(&mut self, reading: Reading) -> Result<(), String> {
        let limit = self.spacing.saturating_mul((MOST_KEPT - RECENT) as u64);
        if reading.work > limit {
            return Err(format!(
                "grammar_triggers are too complex: the output takes more than the limit of {limit} units of work"
            ));
        }
        self.kept.push(Arc::new(reading));
        if let Some(oldest_recent @ 1..) = self.kept.len().checked_sub(RECENT) {
            let stretch = |at: usize| self.kept[at].work / self.spacing;
            if stretch(oldest_recent) == stretch(oldest_recent - 1) {
                self.kept.remove(oldest_recent);
            }
        }
        Ok(())
    }

    /// Forgets the readings of more than `length` bytes.
    pub(super) fn truncate(&mut self, length: usize) {
        self.kept.truncate(self.kept.partition_point(|reading| reading.length <= length));
    }
}
