//! The [`Constraint`] that runs a compiled grammar on llguidance's parser.
//!
//! A matcher's true state is the list of tokens that it has taken. Its parser is only a cache of
//! that list: the parser is dropped after an error or when its lexer is spent, and is rebuilt by
//! replaying the tokens. So a matcher is unchanged by a call that fails, and can always roll back.
//! The module [`lexer`](super::lexer) explains when a lexer is spent.

use std::sync::{Arc, Mutex};

use llguidance::TokenParser;
use llguidance::earley::{BiasComputer, ParserRecognizer};
use llguidance::toktrie::{SimpleVob, TokTrie};

use super::index::Index;
use super::lexer::{Lexer, LexerSupply, Refueller};
use super::parser::short_message;
use super::{Budget, Constraint, locked};
use crate::BoxError;

/// A replay refuels the lexer after this many tokens, so that a long output does not run it dry.
const TOKENS_PER_REFUEL: usize = 64;

/// This many comparisons between parser items count as one step of [`Budget::output_work`].
const COMPARISONS_PER_STEP: usize = 16;

/// The error for a token that the grammar refuses.
const REFUSAL: &str = "the grammar does not allow it";

/// What the matchers of one request's samples share.
pub(super) struct MatcherContext {
    pub(super) lexers: LexerSupply,
    pub(super) index: Arc<Index>,
    pub(super) budget: Budget,
    /// The tokens that end the request's sequences.
    pub(super) stop_tokens: Arc<[u32]>,
}

/// A compiled grammar that has taken some tokens.
#[derive(Clone)]
pub(super) struct GrammarMatcher {
    context: Arc<MatcherContext>,
    /// A parser that has consumed all of `taken`. `None` means that the next piece of work has to
    /// make one by a replay.
    live: Option<LiveParser>,
    taken: Vec<TakenToken>,
    /// Whether the grammar is complete after `taken`, and allows nothing more.
    is_finished: bool,
}

/// A parser, with the lexer that it runs on.
#[derive(Clone)]
struct LiveParser {
    parser: TokenParser,
    lexer: Arc<Mutex<Lexer>>,
}

#[derive(Clone, Copy)]
struct TakenToken {
    /// The id in the [`Index`] that the parser consumed, which can be a twin or a single byte.
    id: u32,
    /// The parser's steps for the whole output, up to and including this token.
    total_work: u64,
}

/// What happened when a parser consumed one token.
struct Consumed {
    /// The spelling of the token that the grammar allowed.
    id: u32,
    /// Whether the token completed the grammar, with nothing more allowed.
    is_finished: bool,
    /// The parser's steps for this token alone.
    work: u64,
}

/// Whether the lexer's fuel for a piece of work counts towards [`Budget::mask_fuel`].
#[derive(Clone, Copy, PartialEq)]
enum FuelUse {
    Counted,
    Uncounted,
}

/// The end of one attempt at a piece of work, on one lexer.
enum LexerAttempt<T> {
    /// The lexer stayed within its budget, so the work's own result or error stands.
    Done(Result<T, String>),
    /// The lexer is spent, for the reason given. The work may still succeed on a fresh one.
    Spent(String),
}

impl GrammarMatcher {
    pub(super) fn new(context: Arc<MatcherContext>) -> Self {
        Self { context, live: None, taken: Vec::new(), is_finished: false }
    }

    pub(super) fn index(&self) -> Arc<Index> {
        self.context.index.clone()
    }

    /// The number of tokens taken. Each byte given to [`accept_bytes`](Self::accept_bytes) counts
    /// as one token.
    pub(super) fn taken_count(&self) -> usize {
        self.taken.len()
    }

    /// Whether the grammar allows `bytes` as the next text.
    pub(super) fn allows_bytes(&mut self, bytes: &[u8]) -> Result<bool, String> {
        // llguidance reserves this byte for special tokens. It is never part of valid UTF-8.
        if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
            return Ok(false);
        }
        let index = &self.context.index;
        let tokens: Vec<u32> = bytes.iter().map(|&byte| index.byte_token(byte)).collect();
        let valid_count = self.run(FuelUse::Uncounted, |parser| {
            parser.validate_tokens_raw(&tokens).map_err(short_message)
        })?;
        Ok(valid_count == tokens.len())
    }

    /// Takes text that is not a whole token, one byte at a time. If any byte is refused, the
    /// matcher is left as it was.
    pub(super) fn accept_bytes(&mut self, bytes: &[u8]) -> Result<(), BoxError> {
        let count_before = self.taken_count();
        let index = self.index();
        for &byte in bytes {
            if let Err(error) = self.take(index.byte_token(byte)) {
                self.roll_back(self.taken_count() - count_before)?;
                return Err(error);
            }
        }
        Ok(())
    }

    /// Writes the mask of the next token to `words`. The bytes of the tokens come from `trie`, or
    /// from the parser's own trie if that is `None`.
    pub(super) fn mask(
        &mut self,
        words: &mut [u32],
        trie: Option<&TokTrie>,
    ) -> Result<(), BoxError> {
        let context = self.context.clone();
        let mask = self.run(FuelUse::Counted, |parser| {
            let mut mask = match trie {
                None => parser.compute_mask().map_err(short_message)?,
                Some(trie) => mask_from_trie(parser, trie)?,
            };
            allow_named_tokens(&mut mask, &context.index);
            decide_stop_tokens(&mut mask, parser, &context);
            Ok(mask)
        })?;
        words.copy_from_slice(&mask.as_slice()[..words.len()]);
        Ok(())
    }

    /// Takes any token of the [`Index`], including those past the model's vocabulary. After an
    /// error the matcher is as it was.
    fn take(&mut self, token: u32) -> Result<(), BoxError> {
        let index = self.index();
        let consumed = self.run(FuelUse::Uncounted, |parser| consume(parser, &index, token))?;
        let consumed = consumed.ok_or(REFUSAL)?;

        let earlier_work = self.taken.last().map_or(0, |last| last.total_work);
        let total_work = consumed.work.saturating_add(earlier_work);
        self.taken.push(TakenToken { id: consumed.id, total_work });
        self.is_finished = consumed.is_finished;

        let limit = self.context.budget.output_work;
        if total_work > limit {
            self.roll_back(1)?;
            return Err(format!(
                "the output takes more than the limit of {limit} steps of the grammar's parser"
            )
            .into());
        }
        Ok(())
    }

    /// Runs `work` on a parser that has consumed all the tokens taken so far. If that spends the
    /// lexer, `work` runs once more on a fresh lexer, which the other samples then share.
    fn run<T>(
        &mut self,
        fuel_use: FuelUse,
        work: impl Fn(&mut TokenParser) -> Result<T, String>,
    ) -> Result<T, String> {
        let usable = self.live.take().filter(|live| !locked(&live.lexer).is_spent);
        let (parser, lexer) = match usable {
            Some(live) => (Some(live.parser), live.lexer),
            None => (None, self.context.lexers.shared()),
        };
        if let LexerAttempt::Done(result) = self.attempt(&lexer, parser, fuel_use, &work) {
            return result;
        }

        // The spent lexer can be large, so it is released before another one grows.
        drop(lexer);
        let fresh = self.context.lexers.fresh();
        match self.attempt(&fresh, None, fuel_use, &work) {
            LexerAttempt::Done(result) => {
                self.context.lexers.share(fresh);
                result
            }
            LexerAttempt::Spent(reason) => Err(reason),
        }
    }

    /// Runs `work` once on `shared_lexer`, and charges the lexer for it. Without a `parser`, one is
    /// made by a replay. The parser becomes the live one only if the work succeeds.
    fn attempt<T>(
        &mut self,
        shared_lexer: &Arc<Mutex<Lexer>>,
        parser: Option<TokenParser>,
        fuel_use: FuelUse,
        work: &impl Fn(&mut TokenParser) -> Result<T, String>,
    ) -> LexerAttempt<T> {
        let Budget { mask_fuel, lexer_bytes, .. } = self.context.budget;
        let mut lexer = locked(shared_lexer);
        if lexer.is_spent {
            return LexerAttempt::Spent("its lexer has been used up".into());
        }
        // The lexer counts as spent until the checks below pass, so a panic leaves it spent.
        lexer.is_spent = true;

        let needs_replay = parser.is_none();
        let mut parser = parser.unwrap_or_else(|| lexer.initial_parser.clone());
        let replayed = if needs_replay { self.replay(&mut parser) } else { Ok(()) };
        let fuel_before = match fuel_use {
            FuelUse::Counted => Some(parser.parser.lexer_stats().total_fuel_spent),
            FuelUse::Uncounted => None,
        };
        let result = replayed.and_then(|()| work(&mut parser));

        let stats = parser.parser.lexer_stats();
        if let Some(fuel_before) = fuel_before {
            lexer.mask_fuel_used += (stats.total_fuel_spent - fuel_before) as u64;
        }
        if stats.error || lexer.mask_fuel_used > mask_fuel {
            return LexerAttempt::Spent(format!(
                "it is too complex: one token takes more than the limit of {mask_fuel} steps of its lexer"
            ));
        }
        if stats.num_bytes.saturating_sub(lexer.compiled_bytes) > lexer_bytes {
            return LexerAttempt::Spent(format!(
                "it is too complex: its lexer grows by more than the limit of {lexer_bytes} bytes"
            ));
        }
        lexer.is_spent = false;
        if result.is_ok() {
            self.live = Some(LiveParser { parser, lexer: shared_lexer.clone() });
        }
        LexerAttempt::Done(result)
    }

    /// Gives all the tokens taken so far to a parser that has consumed none.
    fn replay(&self, parser: &mut TokenParser) -> Result<(), String> {
        let refueller = Refueller::new(parser);
        for tokens in self.taken.chunks(TOKENS_PER_REFUEL) {
            refueller.refuel(parser);
            for token in tokens {
                parser.consume_token(token.id).map_err(short_message)?;
            }
        }
        refueller.refuel(parser);
        Ok(())
    }
}

impl LiveParser {
    /// Rolls the parser back, and returns whether it can still be used.
    fn roll_back(&mut self, tokens: usize) -> bool {
        // llguidance keys its cached mask by the row's number and the lexer's state, and different
        // tokens may now lead to the same key.
        self.parser.invalidate_bias_cache();
        let lexer = locked(&self.lexer);
        !lexer.is_spent && self.parser.rollback(tokens).is_ok()
    }
}

/// Has the parser consume the first spelling of `token` that the grammar allows. Returns `None` if
/// the grammar allows no spelling.
fn consume(
    parser: &mut TokenParser,
    index: &Index,
    token: u32,
) -> Result<Option<Consumed>, String> {
    for id in index.spellings(token) {
        if !parser.validate_token(id).map_err(short_message)? {
            continue;
        }
        // An open range of ids covers a twin without naming it, even if the range leaves out the token itself.
        if id != token && parser.validate_token(index.unnamed_token()).map_err(short_message)? {
            continue;
        }
        let items_before = parser.parser_stats().all_items;
        parser.consume_token(id).map_err(short_message)?;
        let items = parser.parser_stats().all_items - items_before;
        let bytes = parser.token_env.tok_trie().token_len(id);
        // The parser compares each new item with the others in its row, hence the square.
        let work = (bytes + items + items * items / COMPARISONS_PER_STEP) as u64;
        let is_finished = parser.check_stop().map_err(short_message)?;
        return Ok(Some(Consumed { id, is_finished, work }));
    }
    Ok(None)
}

/// Allows each token whose twin the mask allows, as the grammar has then named that token.
fn allow_named_tokens(mask: &mut SimpleVob, index: &Index) {
    // An open range of ids, such as "any token but this one", covers the twins without naming them.
    if mask.is_allowed(index.unnamed_token()) {
        return;
    }
    for (position, &token) in index.twinned.iter().enumerate() {
        if mask.is_allowed(index.twin(position)) {
            mask.allow_token(token);
        }
    }
}

/// Sets or clears each stop token in the mask.
///
/// A stop token ends the sequence, so it is allowed only where the output would be valid. That is
/// so if the output is valid already, or if the grammar names the stop token as its last symbol. A
/// last symbol such as "any token but this one" covers the stop token without naming it.
fn decide_stop_tokens(mask: &mut SimpleVob, parser: &mut TokenParser, context: &MatcherContext) {
    let index = &context.index;
    let is_valid_already = parser.is_accepting();
    for &token in context.stop_tokens.iter() {
        // A grammar names a token by its twin, or by its own id if the token is special.
        let mut names =
            index.spellings(token).filter(|&id| id != token || index.table.is_special(id));
        let is_allowed = is_valid_already
            || (mask.is_allowed(token)
                && names.any(|id| is_valid_after(parser, id))
                && !is_valid_after(parser, index.unnamed_token()));
        mask.set(token as usize, is_allowed);
    }
}

/// Whether the output would be a whole match of the grammar after the token `id`.
fn is_valid_after(parser: &TokenParser, id: u32) -> bool {
    let mut after = parser.clone();
    after.validate_token(id).is_ok_and(|is_valid| is_valid)
        && after.consume_token(id).is_ok()
        && after.is_accepting()
}

/// Has llguidance make a mask from a trie that is not the parser's own.
struct OtherTrie<'a>(&'a TokTrie);

impl BiasComputer for OtherTrie<'_> {
    fn compute_bias(&self, parser: &mut ParserRecognizer<'_>, start: &[u8]) -> SimpleVob {
        let mut mask = self.0.alloc_token_set();
        self.0.add_bias(parser, &mut mask, start);
        mask
    }

    fn trie(&self) -> &TokTrie {
        self.0
    }
}

/// Makes the mask of the next token, with the bytes that the tokens have in `trie`.
fn mask_from_trie(parser: &mut TokenParser, trie: &TokTrie) -> Result<SimpleVob, String> {
    // llguidance's cached mask does not record which trie it came from, so the cache is cleared
    // both before and after.
    parser.invalidate_bias_cache();
    let mask = parser.parser.compute_bias(&OtherTrie(trie), b"");
    parser.invalidate_bias_cache();
    match parser.parser.get_error() {
        Some(error) => Err(error.message()),
        None => Ok(mask),
    }
}

impl Constraint for GrammarMatcher {
    fn fill_mask(&mut self, words: &mut [u32]) -> Result<(), BoxError> {
        self.mask(words, None)
    }

    fn accept(&mut self, token: u32) -> Result<(), BoxError> {
        // The ids past the model's vocabulary mean something else in the index.
        if token >= self.context.index.vocab_size {
            return Err(REFUSAL.into());
        }
        self.take(token)
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), BoxError> {
        self.taken.truncate(self.taken.len().saturating_sub(tokens));
        if tokens > 0 {
            self.is_finished = false;
        }
        if let Some(live) = &mut self.live
            && !live.roll_back(tokens)
        {
            self.live = None;
        }
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn is_finished(&self) -> bool {
        self.is_finished
    }
}
