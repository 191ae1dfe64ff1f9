//! Compiling grammars away from the decoding thread, and caching those that were used last.

use std::fmt;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use lru::LruCache;
use rayon::{ThreadPool, ThreadPoolBuilder};
use sampling_params::ParamsError;

use super::index::Index;
use super::lexer::LexerSupply;
use super::matcher::{GrammarMatcher, MatcherContext};
use super::parser::{self, CompiledGrammar};
use super::text_start::AtTextStart;
use super::triggers::{Triggered, Triggers};
use super::work::Tally;
use super::{Beginnings, Budget, CacheLimits, Constraint, Lead, Origin, Source, locked};
use crate::BoxError;
use crate::callbacks::contained;
use crate::vocabulary::TokenTable;

/// Grammars of up to this many bytes have a pool of their own, so that large ones cannot hold
/// them up.
const SMALL_BYTES: usize = 8 << 10;

/// The threads that compile small grammars. They may well outnumber the
/// cores, so that a quick grammar runs beside slow ones and not after them.
static SMALL_POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| pool(16));

/// The threads that compile the grammars of more than [`SMALL_BYTES`].
static LARGE_POOL: LazyLock<Option<ThreadPool>> = LazyLock::new(|| pool(4));

/// The stack of each compiling thread. Compiling recurses over a grammar, and even a small one can be nearly
/// as deep as the module `depth` allows. An unoptimised build then needs up to half of this stack. Only the
/// pages that a thread reaches take memory.
const STACK_BYTES: usize = 256 << 20;

/// Starts a pool for compiling, or returns `None` if the system refuses the threads. rayon's global
/// pool will not do, because all of its threads may be waiting for a grammar.
fn pool(threads: usize) -> Option<ThreadPool> {
    let builder = ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK_BYTES);
    builder.thread_name(|index| format!("grammar-{index}")).build().ok()
}

/// The result of compiling one grammar. It is unset until the compiling thread has finished.
type Compilation = OnceLock<Result<CompiledGrammar, String>>;

/// Compiles grammars for one vocabulary.
pub(crate) struct Compiler(Arc<CompilerState>);

/// What a compiler shares with its compiling threads and with its requests.
struct CompilerState {
    table: Arc<TokenTable>,
    vocab_size: usize,
    /// The vocabulary in llguidance's form. It is built for the first grammar, so a sampler that
    /// sees no grammar never pays for it.
    index: OnceLock<Result<Arc<Index>, String>>,
    /// The grammars that are kept for later requests, including those still compiling.
    cache: Mutex<LruCache<CacheKey, Arc<Compilation>>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct CacheKey {
    source: Source,
    /// The budget is part of the key because samplers from one builder share a compiler, and can
    /// have different budgets.
    budget: Budget,
}

/// The [`Origin`] of one request's grammar.
struct GrammarOrigin {
    compiler: Arc<CompilerState>,
    /// The request's `grammar_triggers`, if it has any.
    triggers: Option<Arc<Triggers>>,
    compilation: Arc<Compilation>,
    /// What the request's matchers share. It is made together with the first of them.
    context: OnceLock<Arc<MatcherContext>>,
    budget: Budget,
    stop_tokens: Arc<[u32]>,
}

impl Compiler {
    pub(crate) fn new(table: Arc<TokenTable>, vocab_size: usize) -> Self {
        Self(Arc::new(CompilerState {
            table,
            vocab_size,
            index: OnceLock::new(),
            cache: Mutex::new(LruCache::unbounded()),
        }))
    }

    /// Starts compiling `source` unless it is cached, and returns without waiting for it. Only
    /// invalid `triggers` are an error here. An invalid grammar fails when the origin is started.
    pub(crate) fn origin(
        &self,
        source: Source,
        triggers: Option<&[String]>,
        stop_tokens: &[u32],
        budget: Budget,
        limits: CacheLimits,
    ) -> Result<Arc<dyn Origin>, ParamsError> {
        let triggers = match triggers {
            Some(patterns) => Some(Arc::new(Triggers::new(patterns)?)),
            None => None,
        };
        let key = CacheKey { source, budget };
        let mut is_new = false;
        let new_compilation = || {
            is_new = true;
            Arc::default()
        };
        let compilation = locked(&self.0.cache).get_or_insert(key.clone(), new_compilation).clone();
        if is_new {
            self.0.trim_cache(limits);
            self.spawn(key, &compilation, limits);
        }
        Ok(Arc::new(GrammarOrigin {
            compiler: self.0.clone(),
            triggers,
            compilation,
            context: OnceLock::new(),
            budget,
            stop_tokens: stop_tokens.into(),
        }))
    }

    /// Queues the work that sets `compilation`. If the pool could not be started, the work runs on
    /// the calling thread.
    fn spawn(&self, key: CacheKey, compilation: &Arc<Compilation>, limits: CacheLimits) {
        let pool = if key.source.bytes() <= SMALL_BYTES { &SMALL_POOL } else { &LARGE_POOL };
        let state = self.0.clone();
        let compilation = Arc::downgrade(compilation);
        let work = move || {
            // While the work was queued, the grammar's requests and its cache entry may have gone.
            if let Some(compilation) = compilation.upgrade() {
                compilation.get_or_init(|| contained(|| Ok(state.compile(&key)?)));
                // The grammar's size is known only now.
                state.trim_cache(limits);
            }
        };
        match &**pool {
            Some(pool) => pool.spawn(work),
            None => work(),
        }
    }
}

impl CompilerState {
    fn index(&self) -> Result<&Arc<Index>, String> {
        let build = || Index::new(self.table.clone(), self.vocab_size).map(Arc::new);
        self.index.get_or_init(build).as_ref().map_err(String::clone)
    }

    fn compile(&self, key: &CacheKey) -> Result<CompiledGrammar, String> {
        parser::compile(self.index()?, &key.source, &key.budget)
            .map_err(|error| format!("{} is invalid: {error}", key.source.field()))
    }

    /// Evicts the grammars that were used longest ago, until the rest fit `limits`.
    fn trim_cache(&self, limits: CacheLimits) {
        let mut cache = locked(&self.cache);
        let mut evicted = Vec::new();
        let mut bytes: usize =
            cache.iter().map(|(key, compilation)| cached_bytes(key, compilation)).sum();
        while (cache.len() > limits.grammars || bytes > limits.bytes)
            && let Some((key, compilation)) = cache.pop_lru()
        {
            // The subtraction saturates because the grammar may have compiled since the sum.
            bytes = bytes.saturating_sub(cached_bytes(&key, &compilation));
            evicted.push(compilation);
        }
        // Freeing a large grammar is slow, so the lock is released first.
        drop(cache);
        drop(evicted);
    }
}

/// Estimates the memory of one cache entry: the grammar's text, and its parser if it has one.
fn cached_bytes(key: &CacheKey, compilation: &Compilation) -> usize {
    let parser_bytes = match compilation.get() {
        Some(Ok(compiled)) => compiled.bytes,
        Some(Err(_)) | None => 0,
    };
    key.source.bytes() + parser_bytes
}

impl GrammarOrigin {
    /// Waits for the grammar to compile, and makes a matcher that has taken no token.
    fn matcher(&self) -> Result<GrammarMatcher, BoxError> {
        let compiled = self.compilation.wait().as_ref().map_err(String::as_str)?;
        let index = self.compiler.index()?;
        let context = self.context.get_or_init(|| {
            Arc::new(MatcherContext {
                lexers: LexerSupply::new(compiled.parser.clone()),
                index: index.clone(),
                budget: self.budget,
                stop_tokens: self.stop_tokens.clone(),
                tally: Tally::default(),
                row_price: compiled.row_price,
                takes_bytes_as_tokens: compiled.takes_bytes_as_tokens,
                unlisted_state_bytes: compiled.unlisted_state_bytes,
            })
        });
        Ok(GrammarMatcher::new(context.clone()))
    }
}

impl Origin for GrammarOrigin {
    fn is_ready(&self) -> bool {
        self.compilation.get().is_some()
    }

    fn start(&self, lead: Lead<'_>) -> Result<Box<dyn Constraint>, BoxError> {
        let mut matcher = self.matcher()?;
        if let Some(triggers) = &self.triggers {
            let lead_bytes = match lead {
                Lead::Bytes(bytes) => bytes,
                Lead::Plain | Lead::OpensText => &[],
            };
            return Ok(Box::new(Triggered::new(triggers.clone(), matcher, lead_bytes)?));
        }
        match lead {
            Lead::Plain => Ok(Box::new(matcher)),
            Lead::Bytes(bytes) => {
                matcher.accept_bytes(bytes)?;
                Ok(Box::new(matcher))
            }
            Lead::OpensText => Ok(Box::new(AtTextStart::new(matcher))),
        }
    }

    fn beginnings(&self) -> Beginnings<'_> {
        // One matcher can try any number of texts, which is much quicker than starting one for each.
        match self.matcher() {
            Ok(mut matcher) if self.triggers.is_none() => {
                Box::new(move |bytes| matcher.allows_bytes(bytes))
            }
            _ => Box::new(|bytes| Ok(self.start(Lead::Bytes(bytes)).is_ok())),
        }
    }

    fn survives_errors(&self) -> bool {
        true
    }

    fn work_done(&self) -> u64 {
        self.context.get().map_or(0, |context| context.tally.total())
    }
}

impl fmt::Debug for Compiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compiler").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use sampling_params::Grammar;

    use super::*;
    use crate::Vocabulary;
    use crate::grammar::SourceKind;

    fn source(grammar: Grammar) -> Source {
        Source {
            kind: SourceKind::Answer { grammar, takes_leading_space: false },
            closes_objects: false,
        }
    }

    struct Letters;

    impl Vocabulary for Letters {
        fn token_bytes(&self, id: u32) -> Option<&[u8]> {
            b"abc".chunks(1).nth(id as usize)
        }

        fn encode(&self, _: &str) -> Result<Vec<u32>, BoxError> {
            Ok(Vec::new())
        }
    }

    /// CI's stage `floor` runs this unoptimised, where each level of recursion takes the most stack.
    #[test]
    fn the_deepest_grammars_fit_the_stacks_of_both_pools() {
        let marks = "?".repeat(200);
        // Each mark is two levels: a bracket and its repetition.
        let small: String = (0..24).map(|own| format!("r{own}::=r{}{marks}\n", own + 1)).collect();
        let small = Grammar::Rules(format!("root::=r0\n{small}r24::=\"a\""));
        let large: String = (0..9990).map(|own| format!("r{own}:r{}\n", own + 1)).collect();
        let large = Grammar::Rules(format!("start:r0\n{large}r9990:\"a\""));
        assert!(small.bytes() <= SMALL_BYTES && large.bytes() > SMALL_BYTES);

        let compiler = Compiler::new(Arc::new(TokenTable::new(Box::new(Letters), 3)), 3);
        let limits = CacheLimits { grammars: 2, bytes: 1 << 20 };
        for grammar in [small, large] {
            let origin =
                compiler.origin(source(grammar), None, &[], Budget::DEFAULT, limits).unwrap();
            origin.start(Lead::Plain).unwrap();
        }
    }

    #[test]
    fn the_cache_keeps_the_grammars_that_were_used_last() {
        let compiler = Compiler::new(Arc::new(TokenTable::new(Box::new(Letters), 3)), 3);
        let grammar = |text: &str| source(Grammar::Regex(text.to_owned()));
        let cached = |text: &str| {
            let key = CacheKey { source: grammar(text), budget: Budget::DEFAULT };
            locked(&compiler.0.cache).peek(&key).cloned()
        };
        let limits = CacheLimits { grammars: 2, bytes: 1 << 20 };
        let start = |text: &str| {
            let origin = compiler.origin(grammar(text), None, &[], Budget::DEFAULT, limits);
            assert!(origin.unwrap().start(Lead::Plain).is_ok());
        };

        start("a");
        let first = cached("a").unwrap();
        for text in ["b", "a", "c"] {
            start(text);
        }
        assert!(Arc::ptr_eq(&cached("a").unwrap(), &first));
        assert!(cached("b").is_none() && cached("c").is_some());
    }
}
