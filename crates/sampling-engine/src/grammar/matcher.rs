//! The [`Constraint`] that runs a compiled grammar on llguidance's parser.
//!
//! A matcher's true state is the list of tokens that it has taken. Its parser is only a cache of
//! that list: the parser is dropped after an error or when its lexer is spent, and is rebuilt by
//! replaying the tokens. So a matcher is unchanged by a call that fails, and can always roll back.
//! The module [`lexer`](super::lexer) explains when a lexer is spent.

use std::sync::{Arc, Mutex};

use llguidance::TokenParser;
use llguidance::earley::ParserStats;
use llguidance::earley::regexvec::LexerStats;
use llguidance::toktrie::{Recognizer, SimpleVob};

use super::index::Index;
use super::lexer::{Lexer, LexerSupply, Refueller};
use super::masks::{self, Place};
use super::parser::short_message;
use super::walk::{Meter, Walk};
use super::work::{self, RowPrice, Tally};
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
    pub(super) tally: Tally,
    pub(super) row_price: RowPrice,
    /// Whether the grammar has a range of ids that covers the index's tokens for single bytes.
    pub(super) takes_bytes_as_tokens: bool,
    /// The memory of each state of the lexer that llguidance leaves out of its own estimate.
    pub(super) unlisted_state_bytes: usize,
}

/// The bytes of a token from the offset `start` on.
#[derive(Clone, Copy)]
pub(super) struct TokenEnd {
    pub(super) id: u32,
    pub(super) start: u32,
}

/// A text, and some tokens to try after it.
pub(super) struct Trial<'a> {
    pub(super) text: &'a [u8],
    pub(super) tokens: &'a [TokenEnd],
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

    pub(super) fn context(&self) -> &MatcherContext {
        &self.context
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
        let context = self.context.clone();
        self.run(FuelUse::Uncounted, |parser, meter| {
            let mut is_allowed = false;
            try_texts(parser, &context, meter, &[], [bytes], |verdict| is_allowed = verdict)?;
            Ok(is_allowed)
        })
    }

    /// Returns the tokens that the grammar refuses after the text of their trial. All the trials together have the
    /// budget of one mask, and each text is read only once.
    pub(super) fn refused_tokens(&mut self, trials: &[Trial<'_>]) -> Result<Vec<u32>, String> {
        let context = self.context.clone();
        let bytes_of = |end: &TokenEnd| &context.index.table.bytes_of(end.id)[end.start as usize..];
        self.run(FuelUse::Counted, |parser, meter| {
            Refueller::new(parser).refuel(parser);
            let mut refused = Vec::new();
            for Trial { text, tokens } in trials {
                let mut ids = tokens.iter().map(|end| end.id);
                try_texts(
                    parser,
                    &context,
                    meter,
                    text,
                    tokens.iter().map(bytes_of),
                    |is_allowed| {
                        refused.extend(ids.next().filter(|_| !is_allowed));
                    },
                )?;
            }
            Ok(refused)
        })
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

    /// Writes the mask of the next token to `words`.
    pub(super) fn mask(&mut self, words: &mut [u32], place: Place) -> Result<(), BoxError> {
        let context = self.context.clone();
        context.tally.add(work::PER_MASK_WORD * words.len() as u64);
        let mask = self.run(FuelUse::Counted, |parser, meter| {
            let mut mask = masks::allowed_tokens(parser, &context.index, place, meter)?;
            allow_named_tokens(&mut mask, &context.index);
            decide_stop_tokens(&mut mask, parser, &context, meter)?;
            Ok(mask)
        })?;
        words.copy_from_slice(&mask.as_slice()[..words.len()]);
        Ok(())
    }

    /// Takes any token of the [`Index`], including those past the model's vocabulary. After an
    /// error the matcher is as it was.
    fn take(&mut self, token: u32) -> Result<(), BoxError> {
        let index = self.index();
        let consumed =
            self.run(FuelUse::Uncounted, |parser, meter| consume(parser, &index, token, meter))?;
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
        work: impl Fn(&mut TokenParser, &mut Meter) -> Result<T, String>,
    ) -> Result<T, String> {
        let usable = self.live.take().filter(|live| !locked(&live.lexer).is_spent);
        let (parser, lexer) = match usable {
            Some(live) => (Some(live.parser), live.lexer),
            None => (None, self.context.lexers.shared(&self.context.tally)),
        };
        if let LexerAttempt::Done(result) = self.attempt(&lexer, parser, fuel_use, &work) {
            return result;
        }

        // The spent lexer can be large, so it is released before another one grows.
        drop(lexer);
        let fresh = self.context.lexers.fresh(&self.context.tally);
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
        work: &impl Fn(&mut TokenParser, &mut Meter) -> Result<T, String>,
    ) -> LexerAttempt<T> {
        let Budget { mask_fuel, lexer_bytes, token_work, .. } = self.context.budget;
        let mut lexer = locked(shared_lexer);
        if lexer.is_spent {
            return LexerAttempt::Spent("its lexer has been used up".into());
        }
        // The lexer counts as spent until the checks below pass, so a panic leaves it spent.
        lexer.is_spent = true;

        let needs_replay = parser.is_none();
        let mut parser = parser.unwrap_or_else(|| lexer.initial_parser.clone());
        let fuel_at_start = parser.parser.lexer_stats().total_fuel_spent;
        let mut fuel_before_work = fuel_at_start;
        let mut replayed = Ok(());
        if needs_replay {
            replayed = self.replay(&mut parser, lexer.compiled_bytes);
            fuel_before_work = parser.parser.lexer_stats().total_fuel_spent;
        }
        let mut meter = Meter::new(token_work);
        meter.row_price = self.context.row_price;
        meter.visits = std::mem::take(&mut lexer.visits);
        let result = replayed.and_then(|()| work(&mut parser, &mut meter));
        lexer.visits = std::mem::take(&mut meter.visits);

        let stats = parser.parser.lexer_stats();
        let fuel = (stats.total_fuel_spent - fuel_at_start) as u64;
        self.context.tally.add(work::PER_CALL + meter.total() + work::PER_FUEL * fuel);
        if fuel_use == FuelUse::Counted {
            lexer.mask_fuel_used += (stats.total_fuel_spent - fuel_before_work) as u64;
        }
        if stats.error || lexer.mask_fuel_used > mask_fuel {
            return LexerAttempt::Spent(format!(
                "it is too complex: one token takes more than the limit of {mask_fuel} steps of its lexer"
            ));
        }
        if self.growth(&stats, lexer.compiled_bytes) > lexer_bytes {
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

    /// The memory that a lexer has added to its `compiled_bytes`.
    fn growth(&self, stats: &LexerStats, compiled_bytes: usize) -> usize {
        let bytes = stats.num_bytes + stats.num_states * self.context.unlisted_state_bytes;
        bytes.saturating_sub(compiled_bytes)
    }

    /// Gives all the tokens taken so far to a parser that has consumed none. It stops early if the lexer is spent.
    fn replay(&self, parser: &mut TokenParser, compiled_bytes: usize) -> Result<(), String> {
        let refueller = Refueller::new(parser);
        for tokens in self.taken.chunks(TOKENS_PER_REFUEL) {
            if self.growth(&parser.parser.lexer_stats(), compiled_bytes)
                > self.context.budget.lexer_bytes
            {
                return Err("its lexer has been used up".into());
            }
            refueller.refuel(parser);
            let before = parser.parser_stats().clone();
            for token in tokens {
                parser.consume_token(token.id).map_err(short_message)?;
            }
            let parser_work = work_since(&before, parser, self.context.row_price);
            self.context.tally.add(work::PER_TAKEN_TOKEN * tokens.len() as u64 + parser_work);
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

/// The work of the rows that `parser` has made and the bytes that it has taken, since it had the counts `before`.
fn work_since(before: &ParserStats, parser: &TokenParser, row_price: RowPrice) -> u64 {
    let now = parser.parser_stats();
    let bytes = (now.definitive_bytes - before.definitive_bytes) as u64;
    work::PER_TRIED_BYTE * bytes
        + row_price.work(now.rows - before.rows, now.all_items - before.all_items)
}

/// Calls `verdict` for each of `texts`, with whether the grammar allows `start` and then that text.
fn try_texts<'t>(
    parser: &mut TokenParser,
    context: &MatcherContext,
    meter: &mut Meter,
    start: &[u8],
    texts: impl IntoIterator<Item = &'t [u8]>,
    mut verdict: impl FnMut(bool),
) -> Result<(), String> {
    if context.takes_bytes_as_tokens {
        // Only llguidance's check of whole tokens looks at ranges of ids, and it cannot go on from a text.
        for text in texts {
            let tokens: Vec<u32> =
                start.iter().chain(text).map(|&byte| context.index.byte_token(byte)).collect();
            meter.charge(work::PER_TAKEN_TOKEN * tokens.len() as u64);
            meter.check()?;
            let before = parser.parser_stats().clone();
            verdict(parser.validate_tokens_raw(&tokens).map_err(short_message)? == tokens.len());
            meter.charge(work_since(&before, parser, context.row_price));
        }
        return meter.check();
    }
    meter.charge(work::PER_TRIED_BYTE * start.len() as u64);
    with_walk(parser, meter, |walk| {
        let allows_start = walk.push_all(start) == start.len();
        for text in texts {
            verdict(allows_start && walk.allows(text));
        }
    })
}

/// Runs `work` on a walk from where `parser` is, and leaves the parser there. It fails if that exhausts `meter`.
fn with_walk(
    parser: &mut TokenParser,
    meter: &mut Meter,
    work: impl FnOnce(&mut Walk<'_, '_>),
) -> Result<(), String> {
    parser.parser.with_recognizer(|parser| {
        let mut walk = Walk::new(parser, meter);
        walk.trie_started("");
        work(&mut walk);
        walk.trie_finished();
    });
    meter.check()
}

/// Has the parser consume the first spelling of `token` that the grammar allows. Returns `None` if
/// the grammar allows no spelling.
fn consume(
    parser: &mut TokenParser,
    index: &Index,
    token: u32,
    meter: &mut Meter,
) -> Result<Option<Consumed>, String> {
    // llguidance looks at the size of a row only after the whole token. So a token of several bytes is first tried
    // under the meter, which is then charged as much again for taking it.
    let bytes = index.factory.tok_env().tok_trie().token(token);
    if bytes.len() > 1 {
        with_walk(parser, meter, |walk| _ = walk.push_all(bytes))?;
        meter.charge(meter.total());
        meter.check()?;
    }
    meter.charge(work::PER_TAKEN_TOKEN);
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
fn decide_stop_tokens(
    mask: &mut SimpleVob,
    parser: &mut TokenParser,
    context: &MatcherContext,
    meter: &mut Meter,
) -> Result<(), String> {
    let index = &context.index;
    let is_valid_already = parser.is_accepting();
    for &token in context.stop_tokens.iter() {
        // A grammar names a token by its twin, or by its own id if the token is special.
        let mut names =
            index.spellings(token).filter(|&id| id != token || index.table.is_special(id));
        let is_allowed = is_valid_already
            || (mask.is_allowed(token)
                && names.any(|id| is_valid_after(parser, id, meter))
                && !is_valid_after(parser, index.unnamed_token(), meter));
        mask.set(token as usize, is_allowed);
        meter.check()?;
    }
    Ok(())
}

/// Whether the output would be a whole match of the grammar after the token `id`.
fn is_valid_after(parser: &TokenParser, id: u32, meter: &mut Meter) -> bool {
    // A copy of the parser has all the bytes of the output, and a few words for each.
    meter.charge(4 * work::PER_TAKEN_TOKEN + 4 * parser.parser.get_bytes().len() as u64);
    let mut after = parser.clone();
    after.validate_token(id).is_ok_and(|is_valid| is_valid)
        && after.consume_token(id).is_ok()
        && after.is_accepting()
}

impl Constraint for GrammarMatcher {
    fn fill_mask(&mut self, words: &mut [u32]) -> Result<(), BoxError> {
        self.mask(words, Place::Within)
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
