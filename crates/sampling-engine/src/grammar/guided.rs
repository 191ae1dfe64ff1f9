//! A grammar as a [`Constraint`].
//!
//! llguidance's lexer is a cache that grows with every mask. All of a request's samples share one, and
//! what is cached costs no fuel, so whether a mask fits the budget could depend on who came before. It
//! must not. So the budget is for *all* the masks of a lexer: while those fit, any one of them would have
//! fitted alone. Once they do not, the work is done again on a new lexer that has seen only this output,
//! and only if it fails there has it failed.

use std::sync::{Arc, Mutex};

use llguidance::TokenParser;
use llguidance::earley::{BiasComputer, ParserRecognizer};
use llguidance::toktrie::{SimpleVob, TokEnv, TokTrie};

use super::index::Index;
use super::parser::message;
use super::{Budget, Constraint, locked};
use crate::BoxError;

/// A replay fills the lexer's fuel again after this many tokens.
const TOKENS_PER_FILL: usize = 64;

const REFUSAL: &str = "the grammar does not allow it";

/// What the samples of one request share.
pub(super) struct Family {
    /// In its first state. Its own lexer is only ever copied.
    compiled: Arc<Mutex<TokenParser>>,
    /// The one that a sample joins when it needs a lexer.
    latest: Mutex<Option<Arc<Mutex<Lexer>>>>,
    index: Arc<Index>,
    budget: Budget,
    stop_tokens: Arc<[u32]>,
}

struct Lexer {
    /// A parser on it, in its first state. A plain clone of a parser shares its lexer.
    first: TokenParser,
    /// What its masks have taken.
    fuel: u64,
    is_spent: bool,
}

#[derive(Clone)]
pub(super) struct Guided {
    family: Arc<Family>,
    /// It has taken `tokens`. It is made when needed, and dropped when it or its lexer is of no more use.
    parser: Option<(TokenParser, Arc<Mutex<Lexer>>)>,
    /// Each with the work of the output up to it.
    tokens: Vec<(u32, u64)>,
    is_finished: bool,
}

/// The result of some work, unless it has spent the lexer, and then why.
type Tried<T> = Result<Result<T, String>, String>;

impl Family {
    pub(super) fn new(
        compiled: Arc<Mutex<TokenParser>>,
        index: Arc<Index>,
        budget: Budget,
        stop_tokens: Arc<[u32]>,
    ) -> Self {
        Self { compiled, latest: Mutex::new(None), index, budget, stop_tokens }
    }

    fn new_lexer(&self) -> Arc<Mutex<Lexer>> {
        Arc::new(Mutex::new(Lexer {
            first: locked(&self.compiled).deep_clone(),
            fuel: 0,
            is_spent: false,
        }))
    }

    fn shared_lexer(&self) -> Arc<Mutex<Lexer>> {
        let mut latest = locked(&self.latest);
        latest.take_if(|lexer| locked(lexer).is_spent);
        latest.get_or_insert_with(|| self.new_lexer()).clone()
    }
}

impl Guided {
    pub(super) fn new(family: Arc<Family>) -> Self {
        Self { family, parser: None, tokens: Vec::new(), is_finished: false }
    }

    pub(super) fn index(&self) -> Arc<Index> {
        self.family.index.clone()
    }

    /// How many tokens it has taken, with one for each loose byte.
    pub(super) fn taken(&self) -> usize {
        self.tokens.len()
    }

    pub(super) fn allows_bytes(&mut self, bytes: &[u8]) -> Result<bool, String> {
        let tokens: Vec<u32> =
            bytes.iter().map(|&byte| self.family.index.byte_token(byte)).collect();
        let is_text = !bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER);
        Ok(is_text
            && self.run(false, |parser| parser.validate_tokens_raw(&tokens).map_err(message))?
                == tokens.len())
    }

    /// After an error it is as it was.
    pub(super) fn accept_bytes(&mut self, bytes: &[u8]) -> Result<(), BoxError> {
        let (before, index) = (self.taken(), self.index());
        let taken = bytes.iter().try_for_each(|&byte| self.take(index.byte_token(byte)));
        taken.or_else(|error| self.roll_back(self.taken() - before).and(Err(error)))
    }

    /// The mask, with the tokens as the parser's own trie has them, or else as this one does.
    pub(super) fn mask(
        &mut self,
        words: &mut [u32],
        trie: Option<&TokTrie>,
    ) -> Result<(), BoxError> {
        let Family { index, stop_tokens, .. } = &*self.family.clone();
        let mask = self.run(true, |parser| {
            let mut mask = match trie {
                None => parser.compute_mask().map_err(message)?,
                Some(trie) => mask_with(parser, trie)?,
            };
            if !mask.is_allowed(index.twin(index.twinned.len())) {
                let named = index
                    .twinned
                    .iter()
                    .enumerate()
                    .filter(|&(at, _)| mask.is_allowed(index.twin(at)));
                Vec::from_iter(named).into_iter().for_each(|(_, &token)| mask.allow_token(token));
            }
            // A stop token ends only a whole output, which a grammar may end by naming it.
            let can_end = parser.is_accepting();
            for &token in stop_tokens.iter() {
                let ends_it = |id: u32| {
                    let mut after = parser.clone();
                    after.validate_token(id).is_ok_and(|is_valid| is_valid)
                        && after.consume_token(id).is_ok()
                        && after.is_accepting()
                };
                let mut names =
                    index.spellings(token).filter(|&id| id != token || index.table.is_special(id));
                mask.set(token as usize, can_end || (mask.is_allowed(token) && names.any(ends_it)));
            }
            Ok(mask)
        })?;
        words.copy_from_slice(&mask.as_slice()[..words.len()]);
        Ok(())
    }

    /// As [`Constraint::accept`], for any id of the index.
    fn take(&mut self, token: u32) -> Result<(), BoxError> {
        let (index, limit) = (self.index(), self.family.budget.output_work);
        let taken = self.run(false, |parser| {
            for token in index.spellings(token) {
                if parser.validate_token(token).map_err(message)? {
                    let before = parser.parser_stats().all_items;
                    parser.consume_token(token).map_err(message)?;
                    let (items, bytes) = (
                        parser.parser_stats().all_items - before,
                        parser.token_env.tok_trie().token_len(token),
                    );
                    // Each of a row's items is compared with the others.
                    let work = (bytes + items + items * items / 16) as u64;
                    return Ok(Some((token, parser.check_stop().map_err(message)?, work)));
                }
            }
            Ok(None)
        })?;
        let (token, is_finished, work) = taken.ok_or(REFUSAL)?;
        let work = work.saturating_add(self.tokens.last().map_or(0, |last| last.1));
        self.tokens.push((token, work));
        self.is_finished = is_finished;
        if work > limit {
            self.roll_back(1)?;
            return Err(format!(
                "the output takes more than the limit of {limit} steps of the grammar's parser"
            )
            .into());
        }
        Ok(())
    }

    fn run<T>(
        &mut self,
        is_mask: bool,
        work: impl Fn(&mut TokenParser) -> Result<T, String>,
    ) -> Result<T, String> {
        self.parser.take_if(|(_, lexer)| locked(lexer).is_spent);
        let (parser, lexer) = self.parser.take().unzip();
        let lexer = lexer.unwrap_or_else(|| self.family.shared_lexer());
        self.try_on(&lexer, parser, is_mask, &work).or_else(|_| {
            drop(lexer);
            let lexer = self.family.new_lexer();
            let result = self.try_on(&lexer, None, is_mask, &work)?;
            *locked(&self.family.latest) = Some(lexer);
            Ok::<_, String>(result)
        })?
    }

    fn try_on<T>(
        &mut self,
        shared: &Arc<Mutex<Lexer>>,
        parser: Option<TokenParser>,
        is_mask: bool,
        work: &impl Fn(&mut TokenParser) -> Result<T, String>,
    ) -> Tried<T> {
        let (mut lexer, Budget { mask_fuel, lexer_bytes, .. }) =
            (locked(shared), self.family.budget);
        // If the work panics, the lexer stays spent.
        if std::mem::replace(&mut lexer.is_spent, true) {
            return Err("its lexer has been used up".into());
        }
        let is_new = parser.is_none();
        let mut parser = parser.unwrap_or_else(|| lexer.first.clone());
        let replayed = if is_new { self.replay(&mut parser) } else { Ok(()) };
        let before = is_mask.then(|| parser.parser.lexer_stats().total_fuel_spent);
        let result = replayed.and_then(|()| work(&mut parser));

        let stats = parser.parser.lexer_stats();
        lexer.fuel += before.map_or(0, |before| (stats.total_fuel_spent - before) as u64);
        if stats.error || lexer.fuel > mask_fuel {
            return Err(format!(
                "it is too complex: one token takes more than the limit of {mask_fuel} steps of its lexer"
            ));
        }
        if stats.num_bytes > lexer_bytes {
            return Err(format!(
                "it is too complex: its lexer takes more than the limit of {lexer_bytes} bytes"
            ));
        }
        lexer.is_spent = false;
        self.parser = result.is_ok().then(|| (parser, shared.clone()));
        Ok(result)
    }

    fn replay(&self, parser: &mut TokenParser) -> Result<(), String> {
        let filler = Filler(parser.token_env.clone());
        for tokens in self.tokens.chunks(TOKENS_PER_FILL) {
            filler.fill(parser);
            tokens
                .iter()
                .try_for_each(|&(token, _)| parser.consume_token(token).map(drop))
                .map_err(message)?;
        }
        filler.fill(parser);
        Ok(())
    }
}

/// Only making a mask gives a lexer its fuel, so this makes one that looks at no token.
struct Filler(TokEnv);

impl Filler {
    fn fill(&self, parser: &mut TokenParser) {
        // A mask after a prefix is not cached.
        parser.parser.compute_bias(self, b" ");
    }
}

impl BiasComputer for Filler {
    fn compute_bias(&self, _: &mut ParserRecognizer<'_>, _: &[u8]) -> SimpleVob {
        self.trie().alloc_token_set()
    }

    fn trie(&self) -> &TokTrie {
        self.0.tok_trie()
    }
}

/// Walks another trie than the parser's own.
struct Walker<'a>(&'a TokTrie);

impl BiasComputer for Walker<'_> {
    fn compute_bias(&self, parser: &mut ParserRecognizer<'_>, start: &[u8]) -> SimpleVob {
        let mut mask = self.0.alloc_token_set();
        self.0.add_bias(parser, &mut mask, start);
        mask
    }

    fn trie(&self) -> &TokTrie {
        self.0
    }
}

fn mask_with(parser: &mut TokenParser, trie: &TokTrie) -> Result<SimpleVob, String> {
    // The cached mask is not known by its trie.
    parser.invalidate_bias_cache();
    let mask = parser.parser.compute_bias(&Walker(trie), b"");
    parser.invalidate_bias_cache();
    parser.parser.get_error().map_or(Ok(mask), |error| Err(error.message()))
}

impl Constraint for Guided {
    fn fill_mask(&mut self, words: &mut [u32]) -> Result<(), BoxError> {
        self.mask(words, None)
    }

    /// After an error it is as it was.
    fn accept(&mut self, token: u32) -> Result<(), BoxError> {
        if token < self.family.index.vocab_size { self.take(token) } else { Err(REFUSAL.into()) }
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), BoxError> {
        self.tokens.truncate(self.tokens.len().saturating_sub(tokens));
        self.is_finished &= tokens == 0;
        self.parser.take_if(|(parser, lexer)| {
            // The cached mask is known by its depth, at which there can now be other tokens.
            parser.invalidate_bias_cache();
            let lexer = locked(lexer);
            lexer.is_spent || parser.rollback(tokens).is_err()
        });
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn is_finished(&self) -> bool {
        self.is_finished
    }
}
