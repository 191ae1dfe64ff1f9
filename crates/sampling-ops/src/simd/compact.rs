//! Removing the tokens after a cut from a list, a vector at a time.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

/// The last token to keep. Tokens rank by descending logit, and by ascending id where logits tie.
#[derive(Clone, Copy)]
pub(crate) struct LastKept {
    pub(crate) id: u32,
    pub(crate) logit: f32,
}

/// How far [`keep_through`] got in a list.
#[derive(Default)]
pub(crate) struct Compacted {
    /// The number of tokens that were kept, which are now at the front of the list.
    pub(crate) kept: usize,
    /// The number of tokens that were examined. The tokens from this index on are untouched.
    pub(crate) seen: usize,
}

/// Moves the tokens that rank no later than `last` to the front of `ids` and `logits`, in order.
///
/// The loop stops after the last whole vector, and the caller deals with the remaining tokens.
pub(crate) fn keep_through(
    level: Level,
    ids: &mut [u32],
    logits: &mut [f32],
    last: LastKept,
) -> Compacted {
    #[inline(always)]
    fn kernel<S: Simd>(simd: S, ids: &mut [u32], logits: &mut [f32], last: LastKept) -> Compacted {
        let lanes = S::f32s::LEN;
        let mut kept = 0;
        let mut seen = 0;
        while seen + lanes <= ids.len() {
            let id = S::u32s::from_slice(simd, &ids[seen..][..lanes]);
            let logit = S::f32s::from_slice(simd, &logits[seen..][..lanes]);
            let stays =
                logit.simd_gt(last.logit) | (logit.simd_eq(last.logit) & id.simd_le(last.id));
            // Storing whole vectors overwrites no unread token, because `kept` is at most `seen`.
            id.compress(stays).store_slice(&mut ids[kept..][..lanes]);
            logit.compress(stays).store_slice(&mut logits[kept..][..lanes]);
            kept += stays.to_bitmask().count_ones() as usize;
            seen += lanes;
        }
        Compacted { kept, seen }
    }
    dispatch!(level, simd => kernel(simd, ids, logits, last))
}
