//! The ranks of a sharded vocabulary, and rounds of words between them.

use std::ops::Range;

use sampling_params::ParamsError;

use crate::Error;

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
    /// The totals so far.
    pub traffic: Traffic,
}

/// One rank's words, read from the front.
#[derive(Clone, Copy)]
pub struct Words<'a>(&'a [u32]);

impl<'a> Words<'a> {
    /// The next `count`. Ranks agree on a round's layout, so they are there.
    pub fn take(&mut self, count: usize) -> &'a [u32] {
        let taken;
        (taken, self.0) = self.0.split_at(count);
        taken
    }

    /// The next one.
    pub fn word(&mut self) -> u32 {
        self.take(1)[0]
    }

    pub(super) fn float(&mut self) -> f32 {
        f32::from_bits(self.word())
    }
}

/// Every rank's words of one round.
pub struct Round {
    words: Vec<u32>,
    ranks: usize,
}

impl Round {
    /// A reader for each rank.
    pub fn readers(&self) -> Vec<Words<'_>> {
        let share = self.words.len() / self.ranks;
        (0..self.ranks).map(|rank| Words(&self.words[rank * share..][..share])).collect()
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
        if rank >= ranks {
            return Err(ParamsError::invalid(
                "the collective's rank",
                rank,
                format!("below its {ranks} rank(s)"),
            )
            .into());
        }
        let mut wire =
            Self { collective, shards: Vec::new(), vocab_size, traffic: Traffic::default() };
        let start = columns.start.min(vocab_size);
        let own = [start, columns.end.clamp(start, vocab_size), vocab_size]
            .map(|id| id.min(u32::MAX as usize) as u32);
        let round = wire.exchange(&own)?;
        let layouts: Vec<&[u32]> = round.readers().iter_mut().map(|words| words.take(3)).collect();
        if let Some(other) = layouts.iter().find(|layout| layout[2] != layouts[0][2]) {
            return Err(Error::ranks_disagree(format!(
                "vocabularies of {} and {} tokens",
                layouts[0][2], other[2]
            )));
        }
        sampling_params::range::check_vocab_size(vocab_size)?;
        wire.shards = layouts.iter().map(|layout| layout[0] as usize..layout[1] as usize).collect();

        let mut sorted: Vec<&Range<usize>> =
            wire.shards.iter().filter(|shard| shard.start < shard.end).collect();
        sorted.sort_by_key(|shard| shard.start);
        if sorted.iter().try_fold(0, |end, shard| (shard.start == end).then_some(shard.end))
            != Some(vocab_size)
        {
            let expected = format!("ranges that hold each of the {vocab_size} tokens once");
            return Err(ParamsError::invalid(
                "the ranks' columns",
                format!("{:?}", wire.shards),
                expected,
            )
            .into());
        }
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

    /// Every rank gives as many words. With none, nothing is sent.
    pub fn exchange(&mut self, own: &[u32]) -> Result<Round, Error> {
        let own: Vec<u8> = own.iter().flat_map(|word| word.to_le_bytes()).collect();
        let ranks = self.collective.ranks();
        let mut all = vec![0; own.len() * ranks];
        if !own.is_empty() {
            self.collective.all_gather(&own, &mut all).map_err(Error::Collective)?;
            self.traffic.rounds += 1;
            self.traffic.bytes_received += (all.len() - own.len()) as u64;
        }
        Ok(Round {
            words: all.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect(),
            ranks,
        })
    }

    /// The whole rows, one after the other, of which `own` has this rank's parts.
    pub fn gather(&mut self, own: &[&[f32]]) -> Result<Vec<f32>, Error> {
        let (widest, vocab_size) = (self.widest(), self.vocab_size);
        let padded = own.iter().flat_map(|part| {
            part.iter().map(|logit| logit.to_bits()).chain(std::iter::repeat(0)).take(widest)
        });
        let round = self.exchange(&padded.collect::<Vec<u32>>())?;
        self.traffic.gathered_rows += own.len() as u64;

        let mut rows = vec![0.0; own.len() * vocab_size];
        for (mut words, shard) in round.readers().into_iter().zip(&self.shards) {
            for row in rows.chunks_mut(vocab_size) {
                let part = row[shard.clone()].iter_mut().zip(words.take(widest));
                part.for_each(|(logit, &bits)| *logit = f32::from_bits(bits));
            }
        }
        Ok(rows)
    }
}
