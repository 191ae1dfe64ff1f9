//! Finding the few entries of a table that are not 0.
//!
//! Each function calls `visit` with the index of each such entry, in ascending order. It stops as
//! soon as `visit` returns false, and returns whether it reached the end.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::search::{WORD, set_bits};

/// Takes the index of an entry, and returns whether the search should go on.
type Visit<'a> = dyn FnMut(usize) -> bool + 'a;

/// Defines the search for one type of entry, whose native vector is `S::$vector`.
macro_rules! search_of {
    ($(#[$doc:meta])* $name:ident, $entry:ty, $vector:ident) => {
        $(#[$doc])*
        pub(crate) fn $name(level: Level, entries: &[$entry], visit: &mut Visit<'_>) -> bool {
            const ZERO: $entry = 0 as $entry;

            #[inline(always)]
            fn kernel<S: Simd>(simd: S, runs: &[[$entry; WORD]], visit: &mut Visit<'_>) -> bool {
                let lanes = S::$vector::LEN;
                for (number, run) in runs.iter().enumerate() {
                    // Each comparison sets bits of one word, so that a whole run takes one branch.
                    let mut zeros = 0;
                    for (index, chunk) in run.chunks_exact(lanes).enumerate() {
                        let is_zero = S::$vector::from_slice(simd, chunk).simd_eq(ZERO);
                        zeros |= is_zero.to_bitmask() << (index * lanes);
                    }
                    if !set_bits(!zeros).all(|bit| visit(number * WORD + bit)) {
                        return false;
                    }
                }
                true
            }

            let (runs, _) = entries.as_chunks();
            let mut rest = (runs.len() * WORD..entries.len()).filter(|&at| entries[at] != ZERO);
            dispatch!(level, simd => kernel(simd, runs, visit)) && rest.all(visit)
        }
    };
}

search_of!(
    /// Searches a mask.
    bytes, u8, u8s
);
search_of!(
    /// Searches a table of counts or lengths.
    words, u32, u32s
);
search_of!(
    /// Searches a table of biases.
    floats, f32, f32s
);

#[cfg(test)]
mod tests {
    use super::super::levels;
    use super::*;

    #[test]
    fn every_type_finds_each_entry_in_order_and_can_stop() {
        let wanted = [0, 7, 8, 63, 64, 130, 191, 192, 199];
        let mask: Vec<u8> = (0..200).map(|at| u8::from(wanted.contains(&at)) << (at % 8)).collect();
        let counts: Vec<u32> = mask.iter().map(|&entry| u32::from(entry) << 24).collect();
        let biases: Vec<f32> = mask.iter().map(|&entry| -f32::from(entry)).collect();
        for level in levels() {
            for most in [3, 9, 10] {
                let check = |search: &dyn Fn(&mut Visit<'_>) -> bool| {
                    let mut found = Vec::new();
                    let is_complete = search(&mut |at| {
                        found.push(at);
                        found.len() < most
                    });
                    assert_eq!((&found[..], is_complete), (&wanted[..most.min(9)], most == 10));
                };
                check(&|visit| bytes(level, &mask, visit));
                check(&|visit| words(level, &counts, visit));
                check(&|visit| floats(level, &biases, visit));
            }
        }
    }
}
