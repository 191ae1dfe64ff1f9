//! The connection between the ranks of a sharded vocabulary.
//!
//! A *rank* here is one process, and its *shard* is the range of tokens whose logits it holds. A
//! *round* is one all-gather, in which every rank sends the same number of u32 words to all the
//! others.

use std::ops::Range;

use candle_core::Device;
use sampling_params::{range, require};

use crate::{Error, Logits};

/// The one operation that sharded sampling needs from a communication library.
///
/// An implementation need not be `Send`. The `mpi` and `nccl` features each provide one.
pub trait Collective {
    /// Returns this process's number, counted from 0.
    fn rank(&self) -> usize;

    /// Returns the number of processes.
    fn ranks(&self) -> usize;

    /// Fills `all` with every rank's `own`, in the order of the ranks. Every rank calls it at the
    /// same point, with the same length, which is not 0.
    ///
    /// # Errors
    ///
    /// Return any error that the communication library reports. The sampler's call then fails with
    /// [`Error::Collective`].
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
    /// The number of all-gathers.
    pub rounds: u64,
    /// The number of bytes that came from other ranks.
    pub bytes_received: u64,
    /// The number of rows that had to be gathered whole.
    pub gathered_rows: u64,
}

/// A collective, and which tokens each of its ranks holds.
pub struct Wire<'a> {
    collective: Box<dyn Collective + 'a>,
    /// Each rank's tokens, in the order of the ranks. Columns past the vocabulary are left out, so
    /// a rank that holds only padding has an empty range.
    pub(super) shards: Vec<Range<usize>>,
    pub(super) vocab_size: usize,
    /// The first error that happened on this rank alone, and that has been [put
    /// off](Self::put_off).
    pub fault: Option<Error>,
    /// What this rank has exchanged since the wire was opened.
    pub traffic: Traffic,
}

/// The words that one rank sent in a round, which are consumed from the front.
#[derive(Clone, Copy)]
pub(super) struct Words<'a>(pub(super) &'a [u32]);

impl<'a> Words<'a> {
    /// Takes the next `count` words. All ranks agree on a round's layout, so there are always
    /// enough.
    pub(super) fn take(&mut self, count: usize) -> &'a [u32] {
        let (taken, rest) = self.0.split_at(count);
        self.0 = rest;
        taken
    }

    /// Takes the next word.
    pub(super) fn word(&mut self) -> u32 {
        self.take(1)[0]
    }

    /// Takes the next word, as the bits of an f32.
    pub(super) fn float(&mut self) -> f32 {
        f32::from_bits(self.word())
    }
}

/// What each rank announces in the first round.
struct Announcement {
    shard: Range<usize>,
    vocab_size: usize,
}

impl Announcement {
    /// Encodes the announcement. A number too large for a word saturates, and is refused later.
    fn to_words(&self) -> [u32; 3] {
        let numbers = [self.shard.start, self.shard.end, self.vocab_size];
        numbers.map(|number| u32::try_from(number).unwrap_or(u32::MAX))
    }

    fn from_words(words: &[u32]) -> Self {
        Self { shard: words[0] as usize..words[1] as usize, vocab_size: words[2] as usize }
    }
}

/// Whether the shards, taken in any order, cover `0..vocab_size` with no gap and no overlap.
fn hold_each_token_once(shards: &[Range<usize>], vocab_size: usize) -> bool {
    let mut sorted: Vec<&Range<usize>> =
        shards.iter().filter(|shard| shard.start < shard.end).collect();
    sorted.sort_by_key(|shard| shard.start);
    let mut end = 0;
    for shard in sorted {
        if shard.start != end {
            return false;
        }
        end = shard.end;
    }
    end == vocab_size
}

impl<'a> Wire<'a> {
    /// Tells the other ranks that this one holds the tokens `columns`, and learns which they hold.
    /// Every rank must call it, because it takes one round.
    ///
    /// # Errors
    ///
    /// - The collective fails, or its rank is not below its number of ranks.
    /// - The ranks have different vocabulary sizes, or the size is out of range.
    /// - The ranks' columns do not hold each token exactly once.
    pub fn open(
        collective: Box<dyn Collective + 'a>,
        columns: Range<usize>,
        vocab_size: usize,
    ) -> Result<Self, Error> {
        let rank = collective.rank();
        let ranks = collective.ranks();
        require!(rank < ranks, "the collective's rank", rank, "below its {ranks} rank(s)");
        let mut wire = Self {
            collective,
            shards: Vec::new(),
            vocab_size,
            fault: None,
            traffic: Traffic::default(),
        };

        let start = columns.start.min(vocab_size);
        let end = columns.end.clamp(start, vocab_size);
        let own = Announcement { shard: start..end, vocab_size };
        let round = wire.exchange(&own.to_words())?;
        let announced: Vec<_> = round.iter().map(|words| Announcement::from_words(words)).collect();

        // These checks come after the round, so that all ranks fail together and none is left waiting.
        let first_size = announced[0].vocab_size;
        if let Some(other) = announced.iter().find(|other| other.vocab_size != first_size) {
            let message = format!("vocabularies of {first_size} and {} tokens", other.vocab_size);
            return Err(Error::ranks_disagree(message));
        }
        range::check_vocab_size(vocab_size)?;
        wire.shards = announced.into_iter().map(|announcement| announcement.shard).collect();
        require!(
            hold_each_token_once(&wire.shards, vocab_size),
            "the ranks' columns",
            format!("{:?}", wire.shards),
            "ranges that hold each of the {vocab_size} tokens once"
        );
        Ok(wire)
    }

    /// Returns this rank's number.
    pub fn rank(&self) -> usize {
        self.collective.rank()
    }

    /// Returns the tokens that this rank holds.
    pub fn own(&self) -> Range<usize> {
        self.shards[self.rank()].clone()
    }

    /// Returns the number of tokens in the largest shard.
    pub(super) fn widest(&self) -> usize {
        self.shards.iter().map(Range::len).max().unwrap_or(0)
    }

    /// Keeps an error that happened on this rank alone, until the ranks next check that they agree.
    /// Only the first such error is kept.
    ///
    /// Returning the error at once would leave the other ranks waiting in a round. So this rank
    /// must go on taking part in the rounds, though the words that it sends no longer matter.
    pub fn put_off(&mut self, error: Error) {
        self.fault.get_or_insert(error);
    }

    /// Runs one round, and returns each rank's words in the order of the ranks. Every rank must
    /// give the same number of words. If that number is 0, nothing is sent.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Collective`] if the all-gather fails.
    pub fn exchange(&mut self, own: &[u32]) -> Result<Vec<Vec<u32>>, Error> {
        let words_per_rank = own.len();
        let own: Vec<u8> = own.iter().flat_map(|word| word.to_le_bytes()).collect();
        let ranks = self.collective.ranks();
        let mut all = vec![0; own.len() * ranks];
        if !own.is_empty() {
            self.collective.all_gather(&own, &mut all).map_err(Error::Collective)?;
            self.traffic.rounds += 1;
            self.traffic.bytes_received += (all.len() - own.len()) as u64;
        }
        let mut words = all.as_chunks().0.iter().copied().map(u32::from_le_bytes);
        Ok((0..ranks).map(|_| words.by_ref().take(words_per_rank).collect()).collect())
    }

    /// Gathers `rows` from all the ranks in one round, and returns them whole, one after the other.
    /// `logits` holds this rank's columns.
    ///
    /// # Errors
    ///
    /// Fails with [`Error::Collective`] if the all-gather fails. A failure to read this rank's own
    /// logits is not returned, but [put off](Self::put_off).
    pub fn gather(&mut self, logits: &Logits<'_>, rows: &[usize]) -> Result<Vec<f32>, Error> {
        let widest = self.widest();
        let vocab_size = self.vocab_size;
        // Every rank must send as many words, so each row is padded to the widest shard.
        let mut padded = vec![0; rows.len() * widest];
        for (words, row) in padded.chunks_mut(widest).zip(self.own_columns(logits, rows)) {
            for (word, logit) in words.iter_mut().zip(row) {
                *word = logit.to_bits();
            }
        }
        let round = self.exchange(&padded)?;
        self.traffic.gathered_rows += rows.len() as u64;

        let mut whole = vec![0.0; rows.len() * vocab_size];
        for (words, shard) in round.iter().zip(&self.shards) {
            for (row, part) in whole.chunks_mut(vocab_size).zip(words.chunks(widest)) {
                for (logit, &bits) in row[shard.clone()].iter_mut().zip(part) {
                    *logit = f32::from_bits(bits);
                }
            }
        }
        Ok(whole)
    }

    /// Copies this rank's columns of `rows` to the host. It returns no rows if the rank has no
    /// columns, or if the copy fails, in which case the error is put off.
    fn own_columns(&mut self, logits: &Logits<'_>, rows: &[usize]) -> Vec<Vec<f32>> {
        if logits.vocab_size() == 0 {
            return Vec::new();
        }
        match logits.gather(rows, &Device::Cpu).and_then(|own| own.to_vec2()) {
            Ok(own) => own,
            Err(error) => {
                self.put_off(error.into());
                Vec::new()
            }
        }
    }
}
