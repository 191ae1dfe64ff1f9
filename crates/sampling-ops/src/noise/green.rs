//! The green lists of Kirchenbauer et al., ["A Watermark for Large Language
//! Models"](https://arxiv.org/abs/2301.10226) (2023).
//!
//! A key and the last token seed a shuffle of the ids, and the first part of the shuffle is green. The generator and
//! the shuffle are those that torch uses on a CPU, so transformers' detector finds the same lists.

use std::cell::RefCell;

use rand_mt::Mt;
use sampling_params::GreenList;

thread_local! {
    /// The ids that are being shuffled, and the bitmask of the green ones. Both are as long as a row, so each thread
    /// keeps them from one list to the next.
    static BUFFERS: RefCell<(Vec<u32>, Vec<u32>)> = RefCell::default();
}

/// The tokens that are green at one position.
///
/// It holds only the seed, so that the costly shuffle is made by whichever thread runs the row. It has no `Debug`,
/// because the seed would give the key away.
#[derive(Clone, Copy)]
pub struct GreenSet {
    seed: u32,
    /// How many tokens are green.
    size: usize,
    /// How many ids are shuffled: the width of the model's logits, with their padding.
    width: usize,
}

impl GreenSet {
    /// The green tokens among `width` ids, at the position after the token `previous`.
    pub fn after(config: &GreenList, previous: u32, width: usize) -> Self {
        let product = u128::from(config.hashing_key) * u128::from(previous);
        Self {
            seed: (product % u128::from(u64::MAX)) as u32,
            size: (width as f64 * config.greenlist_ratio) as usize,
            width,
        }
    }

    /// Makes the shuffle, and lends a bitmask in which bit `id % 32` of word `id / 32` is set for a green token.
    pub fn with_bitmask<T>(self, read: impl FnOnce(&[u32]) -> T) -> T {
        BUFFERS.with_borrow_mut(|(ids, words)| {
            ids.clear();
            ids.extend(0..self.width as u32);
            words.clear();
            words.resize(self.width.div_ceil(32), 0);

            let mut generator = Mt::new(self.seed);
            for place in 0..self.size {
                let other = place + (generator.next_u32() % (self.width - place) as u32) as usize;
                let green = ids[other];
                // Nothing reads `ids[place]` again, so half of the swap is enough.
                ids[other] = ids[place];
                words[green as usize / 32] |= 1 << (green % 32);
            }
            read(words)
        })
    }

    /// Words that are equal for equal sets.
    pub(crate) fn words(self) -> [u32; 3] {
        [self.seed, self.size as u32, self.width as u32]
    }
}
