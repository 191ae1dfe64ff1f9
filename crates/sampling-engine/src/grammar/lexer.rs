//! Sharing one of llguidance's lexers between the samples of a request.
//!
//! llguidance's lexer is a cache of automaton states that grows with every mask, and it counts its
//! work as fuel. All of a request's samples share one lexer. What is already cached costs no fuel,
//! so whether a mask fits the budget could depend on which samples came before. It must not, or a
//! failure would not repeat.
//!
//! The budget for one mask is therefore applied to the sum of *all* the masks of a lexer. While
//! that sum fits, any one of the masks would have fitted alone. Once it does not, the lexer is
//! *spent*: the work is done again on a new lexer that has seen only the one output, and it has
//! failed only if it fails there too.

use std::sync::{Arc, Mutex};

use llguidance::TokenParser;
use llguidance::earley::{BiasComputer, ParserRecognizer};
use llguidance::toktrie::{SimpleVob, TokEnv, TokTrie};

use super::locked;
use super::walk::Visits;
use super::work::{self, Tally};

/// A lexer, with the account of what it has cost. Its mutex is held during all work on it.
pub(super) struct Lexer {
    /// A parser on this lexer that has taken no token. A plain clone of a parser shares its lexer,
    /// so cloning this one is how a sample joins the lexer.
    pub(super) initial_parser: TokenParser,
    /// The fuel that all the masks made on this lexer have used.
    pub(super) mask_fuel_used: u64,
    /// The lexer's size as it was compiled. That grows with the grammar, and not with any output.
    pub(super) compiled_bytes: usize,
    pub(super) visits: Visits,
    /// Whether the lexer has gone past its budget or seen a panic, and so must not be used again.
    pub(super) is_spent: bool,
}

/// The source of one request's lexers.
pub(super) struct LexerSupply {
    /// The compiled grammar's parser, which has taken no token. Other requests share it through
    /// the cache, so its lexer is only ever copied.
    compiled: Arc<Mutex<TokenParser>>,
    /// The lexer that a sample joins when it needs one. `None` until the first is needed.
    shared: Mutex<Option<Arc<Mutex<Lexer>>>>,
}

impl LexerSupply {
    pub(super) fn new(compiled: Arc<Mutex<TokenParser>>) -> Self {
        Self { compiled, shared: Mutex::new(None) }
    }

    /// Makes a lexer that no sample has used.
    pub(super) fn fresh(&self, tally: &Tally) -> Arc<Mutex<Lexer>> {
        let initial_parser = locked(&self.compiled).deep_clone();
        let compiled_bytes = initial_parser.parser.lexer_stats().num_bytes;
        tally.add(work::PER_COPIED_KIB * (compiled_bytes >> 10) as u64);
        Arc::new(Mutex::new(Lexer {
            initial_parser,
            mask_fuel_used: 0,
            compiled_bytes,
            visits: Visits::default(),
            is_spent: false,
        }))
    }

    /// Returns the lexer that the samples share, after replacing it if it is spent.
    pub(super) fn shared(&self, tally: &Tally) -> Arc<Mutex<Lexer>> {
        let mut shared = locked(&self.shared);
        if shared.as_ref().is_some_and(|lexer| locked(lexer).is_spent) {
            *shared = None;
        }
        shared.get_or_insert_with(|| self.fresh(tally)).clone()
    }

    /// Makes `lexer` the one that samples join from now on.
    pub(super) fn share(&self, lexer: Arc<Mutex<Lexer>>) {
        *locked(&self.shared) = Some(lexer);
    }
}

/// Gives a parser's lexer a full allowance of fuel. llguidance does that only when it makes a mask,
/// so the refueller has it make a mask that looks at no token.
pub(super) struct Refueller(TokEnv);

impl Refueller {
    pub(super) fn new(parser: &TokenParser) -> Self {
        Self(parser.token_env.clone())
    }

    pub(super) fn refuel(&self, parser: &mut TokenParser) {
        // llguidance does not cache a mask that follows a prefix, so passing one keeps this empty
        // mask from being served later as a real one.
        parser.parser.compute_bias(self, b" ");
    }
}

impl BiasComputer for Refueller {
    fn compute_bias(&self, _: &mut ParserRecognizer<'_>, _: &[u8]) -> SimpleVob {
        self.trie().alloc_token_set()
    }

    fn trie(&self) -> &TokTrie {
        self.0.tok_trie()
    }
}
