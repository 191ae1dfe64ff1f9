//! What one grammar may cost. It all counts work or bytes, and never time, so a failure repeats.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(not(feature = "guided"), allow(dead_code))]
pub(crate) struct Budget {
    /// The symbols in its rules.
    pub(crate) symbols: usize,
    /// The steps that completing one rule may take, as [estimated](super::weight) from the rules alone.
    pub(crate) completion_steps: u64,
    /// The parser's items after one token, and in one whole mask.
    pub(crate) row_items: usize,
    pub(crate) mask_items: usize,
    /// The lexer's fuel for one mask, with nothing cached. A million takes about a tenth of a second.
    pub(crate) mask_fuel: u64,
    /// The lexer's memory for the output and one mask.
    pub(crate) lexer_bytes: usize,
    /// The bytes and items of the whole output, which have to be read again for a new lexer.
    pub(crate) output_work: u64,
}

/// What the compiled grammars that are kept for later requests may add up to.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "guided"), allow(dead_code))]
pub(crate) struct CacheLimits {
    pub(crate) grammars: usize,
    pub(crate) bytes: usize,
}

impl Budget {
    /// The symbols and items are llguidance's own defaults.
    pub(crate) const DEFAULT: Self = Self {
        symbols: 500_000,
        completion_steps: 100_000_000,
        row_items: 2_000,
        mask_items: 50_000,
        mask_fuel: 1_000_000,
        lexer_bytes: 512 << 20,
        output_work: u64::MAX,
    };

    pub(crate) const UNTRUSTED: Self = Self {
        symbols: 100_000,
        completion_steps: 4_000_000,
        row_items: 400,
        mask_items: 6_000,
        mask_fuel: 150_000,
        lexer_bytes: 12 << 20,
        output_work: 400_000,
    };
}
