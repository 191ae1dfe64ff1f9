//! Running candle-transformers' own models, as they are, on many sequences.
//!
//! Such a model keeps one sequence's keys and values inside itself, cannot take tokens back, and gives a row only for the
//! last token that it is given. So each sequence gets a copy of the model, which shares the weights. A sequence that has
//! taken tokens back is read again from its start.
//!
//! [`floats`] loads the models for safetensors files, and [`quantized`] those for GGUF files.

pub mod floats;
pub mod quantized;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};

/// The most tokens that a model reads in one pass, which bounds the memory of its attention.
const LONGEST_PASS: usize = 1024;

/// One of candle-transformers' models, with the keys and values of one sequence.
trait Decoder: Send {
    /// Reads `[1, tokens]` ids that start at `position`. The result ends with the last token's row.
    fn read(&mut self, ids: &Tensor, position: usize) -> candle_core::Result<Tensor>;

    /// Returns a copy that shares the weights, if the model can be copied.
    fn copy(&self) -> Option<Box<dyn Decoder>>;
}

/// A model's `forward` function.
type Forward<M> = fn(&mut M, &Tensor, usize) -> candle_core::Result<Tensor>;

/// A model that can be cloned, with its `forward`.
#[derive(Clone)]
struct Cloned<M>(M, Forward<M>);

impl<M: Clone + Send + 'static> Decoder for Cloned<M> {
    fn read(&mut self, ids: &Tensor, position: usize) -> candle_core::Result<Tensor> {
        self.1(&mut self.0, ids, position)
    }

    fn copy(&self) -> Option<Box<dyn Decoder>> {
        Some(Box::new(self.clone()))
    }
}

/// What a model's code gets right, of the things that not all of them do.
#[derive(Clone, Copy)]
struct Abilities {
    /// The most tokens that its first pass can read.
    first_pass: usize,
    /// Whether a pass of several tokens can follow another. None can follow a pass of one token.
    has_later_passes: bool,
    /// Whether a copy that is made in the middle of a sequence can go on by itself. A cache that is written in place
    /// would be shared with the original.
    can_fork: bool,
}

impl Abilities {
    const ALL: Self = Self { first_pass: LONGEST_PASS, has_later_passes: true, can_fork: true };
}

/// A model, with the tokens that it has read.
struct Reader {
    decoder: Box<dyn Decoder>,
    tokens: Vec<u32>,
    /// The most tokens that its next pass can read.
    next_pass: usize,
}

/// A reader that several caches can hold, until one of them needs it to go on.
#[derive(Clone)]
struct SharedReader(Arc<Mutex<Reader>>);

impl SharedReader {
    fn new(reader: Reader) -> Self {
        Self(Arc::new(Mutex::new(reader)))
    }

    fn lock(&self) -> MutexGuard<'_, Reader> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a reader that starts where this one is, if its model can be copied.
    fn copy(&self) -> Option<Self> {
        let Reader { decoder, tokens, next_pass } = &*self.lock();
        let decoder = decoder.copy()?;
        Some(Self::new(Reader { decoder, tokens: tokens.clone(), next_pass: *next_pass }))
    }
}

/// One sequence's tokens. The model reads them only when a row is wanted, so that it gets a prompt in one piece.
#[derive(Clone, Default)]
pub struct Cache {
    tokens: Vec<u32>,
    reader: Option<SharedReader>,
}

impl Cache {
    /// How many tokens it has been given.
    pub fn tokens(&self) -> usize {
        self.tokens.len()
    }

    /// Forgets all but the first `tokens` tokens.
    pub fn truncate(&mut self, tokens: usize) {
        self.tokens.truncate(tokens);
    }
}

/// A model that can serve any number of sequences.
pub struct Stock {
    /// The reader that new sequences copy. If its model cannot be copied, they all take turns with this one.
    original: SharedReader,
    abilities: Abilities,
    /// A matrix with no rows, of the width and the dtype that the model's rows have.
    no_rows: Tensor,
}

impl Stock {
    /// `decoder` has read nothing yet, and gives rows of this `width` and `dtype`.
    fn new(
        decoder: Box<dyn Decoder>,
        abilities: Abilities,
        (width, dtype): (usize, DType),
        device: &Device,
    ) -> Result<Self> {
        let reader = Reader { decoder, tokens: Vec::new(), next_pass: abilities.first_pass };
        let no_rows = Tensor::zeros((1, width), dtype, device)?.narrow(0, 0, 0)?;
        Ok(Self { original: SharedReader::new(reader), abilities, no_rows })
    }

    /// Gives each cache its new tokens. It returns the rows of the `wanted` ones, which are counted across all the chunks.
    pub fn forward(&self, chunks: Vec<(&[u32], &mut Cache)>, wanted: &[u32]) -> Result<Tensor> {
        let wanted_set: BTreeSet<u32> = wanted.iter().copied().collect();
        let mut rows = HashMap::new();
        let mut index = 0;
        for (tokens, cache) in chunks {
            for &token in tokens {
                cache.tokens.push(token);
                if wanted_set.contains(&index) {
                    rows.insert(index, self.last_row(cache)?);
                }
                index += 1;
            }
        }
        if wanted.is_empty() {
            return Ok(self.no_rows.clone());
        }
        let rows: Option<Vec<&Tensor>> = wanted.iter().map(|index| rows.get(index)).collect();
        Ok(Tensor::stack(&rows.context("a wanted row is past the last token")?, 0)?)
    }

    /// Reads whatever the model has not read of `cache`, and returns the row of its last token.
    fn last_row(&self, cache: &mut Cache) -> Result<Tensor> {
        let reader = self.reader_for(cache);
        let reader = &mut *cache.reader.insert(reader).lock();
        loop {
            let position = reader.tokens.len();
            let unread = &cache.tokens[position..];
            let pass = &unread[..unread.len().min(reader.next_pass)];
            let ids = Tensor::new(pass, self.no_rows.device())?.unsqueeze(0)?;
            let rows = reader.decoder.read(&ids, position)?;
            reader.tokens.extend(pass);
            if pass.len() == 1 || !self.abilities.has_later_passes {
                reader.next_pass = 1;
            }
            if pass.len() == unread.len() {
                let rows = rows.reshape(((), self.no_rows.dim(1)?))?;
                return Ok(rows.get(rows.dim(0)? - 1)?);
            }
        }
    }

    /// Returns a reader that has read only tokens which come before the last one of `cache`.
    fn reader_for(&self, cache: &mut Cache) -> SharedReader {
        let earlier = &cache.tokens[..cache.tokens.len() - 1];
        if let Some(reader) = cache.reader.take()
            && earlier.starts_with(&reader.lock().tokens)
        {
            // Forks share a reader. If its model cannot fork, the first of them to go on keeps it, and the others start again.
            let needs_copy = self.abilities.can_fork && Arc::strong_count(&reader.0) > 1;
            return needs_copy.then(|| reader.copy()).flatten().unwrap_or(reader);
        }
        let reader = self.original.copy().unwrap_or_else(|| self.original.clone());
        let mut fresh = reader.lock();
        fresh.tokens.clear();
        fresh.next_pass = self.abilities.first_pass;
        drop(fresh);
        reader
    }
}

/// Tells the user that a model's file asks for a scaling of its rotary embedding, which candle-transformers leaves out.
fn warn_of_rope_scaling() {
    eprintln!(
        "warning: candle-transformers does not apply this model's rope scaling, so its answers differ from other engines'"
    );
}
