//! A filter's table, read in place in its own dtype.

use candle_core::{CpuStorage, Result, Storage};
use fearless_simd::{Level, dispatch};

use crate::simd::{Source, nonzero};

/// The entries of a table, from the start of one of its rows on.
#[derive(Clone, Copy)]
pub(super) enum Entries<'a> {
    U8(&'a [u8]),
    U32(&'a [u32]),
    I64(&'a [i64]),
    Floats(Source<'a>),
}

impl<'a> Entries<'a> {
    /// Borrows a tensor's whole storage.
    pub(super) fn of(storage: &'a Storage) -> Result<Self> {
        Ok(match storage {
            Storage::Cpu(CpuStorage::U8(values)) => Self::U8(values),
            Storage::Cpu(CpuStorage::U32(values)) => Self::U32(values),
            Storage::Cpu(CpuStorage::I64(values)) => Self::I64(values),
            Storage::Cpu(CpuStorage::F32(values)) => Self::Floats(Source::F32(values)),
            Storage::Cpu(CpuStorage::BF16(values)) => Self::Floats(Source::Bf16(values)),
            Storage::Cpu(CpuStorage::F16(values)) => Self::Floats(Source::F16(values)),
            _ => candle_core::bail!("the CPU kernel cannot read this dtype or device"),
        })
    }

    /// Returns `length` entries from `start` on.
    pub(super) fn slice(self, start: usize, length: usize) -> Self {
        let range = start..start + length;
        match self {
            Self::U8(values) => Self::U8(&values[range]),
            Self::U32(values) => Self::U32(&values[range]),
            Self::I64(values) => Self::I64(&values[range]),
            Self::Floats(values) => Self::Floats(values.slice(range)),
        }
    }

    /// Returns the entries as logits. Their dtype must have been checked to be one of floats.
    pub(super) fn as_logits(self) -> Source<'a> {
        let Self::Floats(logits) = self else { unreachable!("the logits' dtype has been checked") };
        logits
    }

    /// Returns one entry as f32, which holds every token id exactly.
    pub(super) fn get(self, at: u32) -> f32 {
        match self {
            Self::U8(values) => values[at as usize].into(),
            Self::U32(values) => values[at as usize] as f32,
            Self::I64(values) => values[at as usize] as f32,
            Self::Floats(values) => values.get(at),
        }
    }

    /// Returns the token that an entry of a list of ids names, or `None` if it is outside the vocabulary.
    pub(super) fn token(self, at: usize, vocab_size: usize) -> Option<u32> {
        let id = match self {
            Self::U32(ids) => ids[at].into(),
            Self::I64(ids) => ids[at],
            _ => unreachable!("the ids' dtype has been checked"),
        };
        u32::try_from(id).ok().filter(|&id| (id as usize) < vocab_size)
    }

    /// Converts the entries to f32, into `output`, which must have the same length.
    pub(super) fn copy_to(self, level: Level, output: &mut [f32]) {
        #[inline(always)]
        fn convert<T: Copy>(values: &[T], output: &mut [f32], to_f32: impl Fn(T) -> f32) {
            for (output, &value) in output.iter_mut().zip(values) {
                *output = to_f32(value);
            }
        }
        match self {
            Self::U8(values) => dispatch!(level, _ => convert(values, output, f32::from)),
            Self::U32(values) => dispatch!(level, _ => convert(values, output, |it| it as f32)),
            Self::I64(values) => convert(values, output, |it| it as f32),
            Self::Floats(values) => values.copy_to(level, output),
        }
    }

    /// Sets `list` to the tokens whose entries are not 0, each with its entry. Returns false, with the
    /// list unfinished, as soon as it is longer than `limit`.
    pub(super) fn list_nonzero(
        self,
        level: Level,
        limit: usize,
        list: &mut Vec<(u32, f32)>,
    ) -> bool {
        list.clear();
        let mut visit = |id: usize| {
            list.push((id as u32, self.get(id as u32)));
            list.len() <= limit
        };
        match self {
            Self::U8(values) => nonzero::bytes(level, values, &mut visit),
            Self::U32(values) => nonzero::words(level, values, &mut visit),
            Self::Floats(Source::F32(values)) => nonzero::floats(level, values, &mut visit),
            // No table of a token's entries has another dtype.
            _ => false,
        }
    }
}
