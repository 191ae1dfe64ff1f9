//! The ranks of a sharded vocabulary, and rounds of words between them.

use std::ops::Range;

use candle_core::Device;
use sampling_params::{range, require};

use crate::{Error, Logits};

/// The one operation that sharded sampling needs from a communication library.
///
/// It need not be `Send`. The `mpi` and `nccl` features implement it.
pub trait Collective {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// How many processes there are.
    fn ranks(&self) -> usize;

    /// Fills `all` with every rank's `own`, in the order of the ranks. Every rank calls it at the
    /// same point, with the same length, which is not 0.
    ///
    /// # Errors
    ///
    /// Whatever the library reports. It fails the call with [`Error::Collective`].
    fn all_gather(
        &mut self,
        own: &[u8],
        all: &mut [u8],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>>;
}

/// What one rank has exchanged so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The all-gathers.
    pub rounds: u64,
    /// The bytes that came from other ranks.
    pub bytes_received: u64,
    /// The rows that had to be gathered whole.
    pub gathered_rows: u64,
}

/// A collective, and which tokens each of its ranks holds.
pub struct Wire<'a> {
    collective: Box<dyn Collective + 'a>,
    /// Without padding, so some may be empty.
    pub(super) shards: Vec<Range<usize>>,
    pub(super) vocab_size: usize,
    /// What has gone wrong on this rank alone, and has been [put off](Self::put_off).
    pub fault: Option<Error>,
    /// The totals so far.
    pub traffic: Traffic,
}

/// One rank's words, read from the front.
#[derive(Clone, Copy)]
pub(super) struct Words<'a>(pub(super) &'a [u32]);

impl<'a> Words<'a> {
    /// The next `count`. Ranks agree on a round's layout, so they are there.
    pub(super) fn take(&mut self, count: usize) -> &'a [u32] {
        let taken;
        (taken, self.0) = self.0.split_at(count);
        taken
    }

    pub(super) fn word(&mut self) -> u32 {
        self.take(1)[0]
    }

    pub(super) fn float(&mut self) -> f32 {
        f32::from_bits(self.word())
    }
}

impl<'a> Wire<'a> {
    /// Exchanges the layout, and checks that the ranks hold each token once.
    pub fn open(
        collective: Box<dyn Collective + 'a>,
        columns: Range<usize>,
        vocab_size: usize,
    ) -> Result<Self, Error> {
        let (rank, ranks) = (collective.rank(), collective.ranks());
        require!(rank < ranks, "the collective's rank", rank, "below its {ranks} rank(s)");
        let (shards, fault, traffic) = Default::default();
        let mut wire = Self { collective, shards, vocab_size, fault, traffic };
        let start = columns.start.min(vocab_size);
        let own = [start, columns.end.clamp(start, vocab_size), vocab_size];
        let layouts = wire.exchange(&own.map(|id| id.min(u32::MAX as usize) as u32))?;
        if let Some(other) = layouts.iter().find(|layout| layout[2] != layouts[0][2]) {
            let message = format!("vocabularies of {} and {} tokens", layouts[0][2], other[2]);
            return Err(Error::ranks_disagree(message));
        }
        range::check_vocab_size(vocab_size)?;
        wire.shards = layouts.iter().map(|layout| layout[0] as usize..layout[1] as usize).collect();

        let mut sorted: Vec<&Range<usize>> =
            wire.shards.iter().filter(|it| it.start < it.end).collect();
        sorted.sort_by_key(|shard| shard.start);
        let end = sorted.iter().try_fold(0, |end, shard| (shard.start == end).then_some(shard.end));
        let (field, shown) = ("the ranks' columns", format!("{:?}", wire.shards));
        require!(
            end == Some(vocab_size),
            field,
            shown,
            "ranges that hold each of the {vocab_size} tokens once"
        );
        Ok(wire)
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.collective.rank()
    }

    /// This rank's tokens.
    pub fn own(&self) -> Range<usize> {
        self.shards[self.rank()].clone()
    }

    pub(super) fn widest(&self) -> usize {
        self.shards.iter().map(Range::len).max().unwrap_or(0)
    }

    /// Keeps an error for when the ranks next compare notes. Until then this rank must go on with the
    /// rounds that the others are in, with whatever words.
    pub fn put_off(&mut self, error: Error) {
        self.fault.get_or_insert(error);
    }

    /// Each rank's words. Every rank gives as many. With none, nothing is sent.
    pub fn exchange(&mut self, own: &[u32]) -> Result<Vec<Vec<u32>>, Error> {
        let own: Vec<u8> = own.iter().flat_map(|word| word.to_le_bytes()).collect();
        let ranks = self.collective.ranks();
        let mut all = vec![0; own.len() * ranks];
        if !own.is_empty() {
            self.collective.all_gather(&own, &mut all).map_err(Error::Collective)?;
            self.traffic.rounds += 1;
            self.traffic.bytes_received += (all.len() - own.len()) as u64;
        }
        let mut words = all.as_chunks().0.iter().copied().map(u32::from_le_bytes);
        Ok((0..ranks).map(|_| words.by_ref().take(own.len() / 4).collect()).collect())
    }

    /// These rows, whole and one after the other. `logits` is this rank's columns.
    pub fn gather(&mut self, logits: &Logits<'_>, rows: &[usize]) -> Result<Vec<f32>, Error> {
        let (widest, vocab_size) = (self.widest(), self.vocab_size);
        let mut padded = vec![0; rows.len() * widest];
        if logits.vocab_size() > 0 {
            let own = logits.gather(rows, &Device::Cpu).and_then(|own| own.to_vec2::<f32>());
            let own = own.map_err(|error| self.put_off(error.into())).unwrap_or_default();
            for (words, row) in padded.chunks_mut(widest).zip(own) {
                words.iter_mut().zip(row).for_each(|(word, logit)| *word = logit.to_bits());
            }
        }
        let round = self.exchange(&padded)?;
        self.traffic.gathered_rows += rows.len() as u64;

        let mut whole = vec![0.0; rows.len() * vocab_size];
        for (words, shard) in round.iter().zip(&self.shards) {
            for (row, part) in whole.chunks_mut(vocab_size).zip(words.chunks(widest)) {
                let part = row[shard.clone()].iter_mut().zip(part);
                part.for_each(|(logit, &bits)| *logit = f32::from_bits(bits));
            }
        }
        Ok(whole)
    }
}
