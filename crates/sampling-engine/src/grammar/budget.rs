//! What one grammar may cost. Every limit counts work or bytes and never time, so that a request
//! that fails once fails in the same way again.

/// The limits on compiling and running one grammar.
///
/// llguidance's parser is an Earley parser. It keeps a *row* of *items* for each position, and an
/// item is a rule that has been matched in part. Its lexer counts its work as *fuel*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(not(feature = "guided"), allow(dead_code))]
pub(crate) struct Budget {
    /// The most steps that compiling may take, as the module `allowance` counts them.
    pub(crate) compile_steps: usize,
    /// The most fuel that compiling may spend on each of its passes over the terminals.
    pub(crate) compile_fuel: u64,
    /// The most steps that completing one rule may take, as the module `weight` estimates them from
    /// the rules alone.
    pub(crate) completion_steps: u64,
    /// The most items in one row of the parser.
    pub(crate) row_items: usize,
    /// The most items that the parser may make for one whole mask.
    pub(crate) mask_items: usize,
    /// The most fuel for one mask, on a lexer that has nothing cached. A million takes about a
    /// tenth of a second.
    pub(crate) mask_fuel: u64,
    /// The most work for one mask or one accepted token, as the module `walk` counts it.
    pub(crate) token_work: u64,
    /// The most memory that a lexer may add to its compiled size, for the output and one mask.
    pub(crate) lexer_bytes: usize,
    /// The most steps of the parser for the whole output, counted from its bytes and items. This
    /// bounds the cost of reading the output again for a new lexer.
    pub(crate) output_work: u64,
}

/// The limits on the compiled grammars that are kept for later requests.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "guided"), allow(dead_code))]
pub(crate) struct CacheLimits {
    /// The most grammars that are kept.
    pub(crate) grammars: usize,
    /// The most memory that the kept grammars may hold together, by estimate.
    pub(crate) bytes: usize,
}

impl Budget {
    /// The budget of a trusted request. Its limit on the items in a row is llguidance's default.
    pub(crate) const DEFAULT: Self = Self {
        compile_steps: 256 << 20,
        compile_fuel: 8_000_000,
        completion_steps: 100_000_000,
        row_items: 2_000,
        mask_items: 2_000_000,
        mask_fuel: 1_000_000,
        token_work: 600_000_000,
        lexer_bytes: 512 << 20,
        output_work: u64::MAX,
    };

    /// The budget under `untrusted_limits()`.
    pub(crate) const UNTRUSTED: Self = Self {
        compile_steps: 44 << 20,
        compile_fuel: 1_600_000,
        completion_steps: 4_000_000,
        row_items: 400,
        mask_items: 60_000,
        mask_fuel: 150_000,
        token_work: 12_000_000,
        lexer_bytes: 12 << 20,
        output_work: 400_000,
    };
}
