//! Constraints on a sequence's output: the request's grammar, and the caller's own [`Constraint`].
//!
//! A sequence holds an enforcer ([`Enforcer`]) for each constraint. An enforcer is not told of tokens
//! as they come. It is asked a question about a whole output, and first moves its constraint to
//! the end of that output, by rolling back and accepting tokens. Discarded samples, rollbacks,
//! snapshots and a grammar that compiles late therefore need no code of their own.
//!
//! - `cursor` moves a constraint from one output to another.
//! - `compiler` compiles grammars on other threads and caches them. `parser` translates a `source` to
//!   Lark, with `rules` for GBNF and structural tags, and `values` for schemas. `lark` compiles that for
//!   llguidance, with `patterns` and `terminals` for its lexer. `index` translates the vocabulary.
//! - `matcher` is the constraint that runs a compiled grammar, on a lexer from `lexer`, with `masks`.
//!   `triggers` and `text_start` wrap a matcher whose text begins in a special way.
//! - `budget` says what a grammar may cost. `allowance` counts the cost of compiling, and `depth` and
//!   `weight` refuse costly rules. `walk` counts the cost of running, at the prices in `work`.

#[cfg(feature = "guided")]
mod allowance;
mod budget;
#[cfg(feature = "guided")]
mod compiler;
#[cfg(not(feature = "guided"))]
#[path = "absent.rs"]
mod compiler;
mod cursor;
#[cfg(feature = "guided")]
mod depth;
#[cfg(feature = "guided")]
mod index;
#[cfg(feature = "guided")]
mod lark;
#[cfg(feature = "guided")]
mod lexer;
#[cfg(feature = "guided")]
mod literals;
#[cfg(feature = "guided")]
mod masks;
#[cfg(feature = "guided")]
mod matcher;
#[cfg(feature = "guided")]
mod parser;
#[cfg(feature = "guided")]
mod patterns;
#[cfg(feature = "guided")]
mod rules;
mod source;
#[cfg(feature = "guided")]
mod terminals;
#[cfg(feature = "guided")]
mod text_start;
#[cfg(feature = "guided")]
mod triggers;
#[cfg(feature = "guided")]
mod values;
#[cfg(feature = "guided")]
mod walk;
#[cfg(feature = "guided")]
mod weight;
#[cfg(feature = "guided")]
mod work;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::BoxError;
use crate::callbacks::contained;
pub(crate) use budget::{Budget, CacheLimits};
pub(crate) use compiler::Compiler;
use cursor::Cursor;
pub(crate) use cursor::Output;
pub(crate) use source::{Source, SourceKind, selector};

/// A rule for which tokens may come next, such as a grammar. Give it to
/// [`Sequence::attach_constraint`](crate::Sequence::attach_constraint).
///
/// A constraint is never given a stop token that ends the sequence, but its mask has to allow the
/// stop tokens wherever the output may end. An error or a panic in a constraint fails that row,
/// and leaves the sequence unchanged.
pub trait Constraint: Send {
    /// Sets bit `id % 32` of word `id / 32` for each token that may come next, as llguidance and
    /// xgrammar do. `words` arrives as all zeros, and is just long enough to cover the vocabulary.
    ///
    /// # Errors
    ///
    /// Return an error if no mask can be made. The error fails the sequence's row.
    fn fill_mask(&mut self, words: &mut [u32]) -> Result<(), BoxError>;

    /// Advances the constraint by the next token of the output.
    ///
    /// # Errors
    ///
    /// Return an error if `token` may not come next.
    fn accept(&mut self, token: u32) -> Result<(), BoxError>;

    /// Forgets the last `tokens` tokens that were accepted.
    ///
    /// # Errors
    ///
    /// Return an error if the constraint cannot go back. The sequence then replaces it with a fork
    /// of the constraint as it was attached, and gives that fork the tokens that remain.
    fn roll_back(&mut self, tokens: usize) -> Result<(), BoxError>;

    /// Returns an independent copy of the constraint, in the same state.
    fn fork(&self) -> Box<dyn Constraint>;

    /// Whether the output is complete and nothing more can follow, in which case the sequence ends.
    fn is_finished(&self) -> bool;
}

/// How the text that an enforcer governs begins.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Lead<'a> {
    /// The text begins with all the bytes of its first token.
    #[default]
    Plain,
    /// The text begins with these bytes, which come before its first whole token. They can be the
    /// rest of a token that ended a marker.
    Bytes(&'a [u8]),
    /// The first token also starts the whole decoded text, so the decoder may drop its leading
    /// space.
    OpensText,
}

/// Says whether a constrained text could begin with the bytes that it is given. It fails if the
/// grammar is past its budget.
pub(crate) type Beginnings<'a> = Box<dyn FnMut(&[u8]) -> Result<bool, String> + 'a>;

/// A source of constraints that have accepted no token yet: a compiled grammar, or the constraint
/// that the caller attached.
pub(crate) trait Origin: Send + Sync {
    /// Whether [`start`](Self::start) would return without waiting for a grammar to compile.
    fn is_ready(&self) -> bool;

    /// Makes a constraint for a text that begins as `lead` says. The call fails if the grammar is
    /// invalid, or if it refuses the lead's bytes.
    fn start(&self, lead: Lead<'_>) -> Result<Box<dyn Constraint>, BoxError>;

    /// Returns a test of whether the constrained text could begin with some bytes.
    fn beginnings(&self) -> Beginnings<'_> {
        Box::new(|bytes| Ok(self.start(Lead::Bytes(bytes)).is_ok()))
    }

    /// Whether this origin's constraints are unchanged by a call that fails, and can always roll
    /// back. Such a constraint is kept after an error, which saves replaying the output.
    fn survives_errors(&self) -> bool {
        false
    }

    /// See [`Enforcer::work_done`].
    fn work_done(&self) -> u64 {
        0
    }
}

/// The caller's constraint, in the state in which it was attached. It is only ever forked. The
/// mutex is there because a [`Constraint`] need not be `Sync`.
struct Attached(Mutex<Box<dyn Constraint>>);

impl Origin for Attached {
    fn is_ready(&self) -> bool {
        true
    }

    fn start(&self, _: Lead<'_>) -> Result<Box<dyn Constraint>, BoxError> {
        Ok(locked(&self.0).fork())
    }
}

/// Locks a mutex and ignores poisoning. That is sound because no panic leaves a value behind this
/// module's locks half changed and still in use.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An enforcer, which applies one constraint to one sequence. Its methods report an error or a
/// panic of the constraint as a message.
pub(crate) struct Enforcer {
    origin: Arc<dyn Origin>,
    /// The position in the output of the first token that the constraint applies to.
    pub(crate) start: usize,
    /// The way to the enforcer's cursor. It is behind a lock because making a mask changes a
    /// constraint, while sampling has only a shared borrow of the sequence.
    hold: Mutex<Hold>,
}

/// The place where a cursor is kept between questions. When the slot is empty, the next question
/// starts a new cursor from the origin.
type CursorSlot = Mutex<Option<Cursor>>;

/// How an enforcer holds the slot of its cursor.
#[derive(Clone)]
enum Hold {
    /// The slot is copied on first use. Clones of an enforcer share it until then, so a clone that
    /// is never stepped copies nothing, and neither does the last one to be stepped.
    Own(Arc<CursorSlot>),
    /// The slot belongs to another enforcer, and this one moves the cursor in it without a copy.
    /// The owner loses nothing, as every question first moves the cursor to its own output.
    Borrowed(Weak<CursorSlot>),
}

impl Enforcer {
    /// Makes an enforcer that applies from position `start` of the output.
    pub(crate) fn new(origin: Arc<dyn Origin>, start: usize) -> Self {
        Self { origin, start, hold: Mutex::new(Hold::Own(Arc::default())) }
    }

    /// Makes an enforcer for the caller's own constraint.
    pub(crate) fn attached(constraint: Box<dyn Constraint>, start: usize) -> Self {
        Self::new(Arc::new(Attached(Mutex::new(constraint))), start)
    }

    /// Whether the enforcer can answer without waiting for its grammar to compile.
    pub(crate) fn is_ready(&self) -> bool {
        self.origin.is_ready()
    }

    /// The work that the grammar has done so far for all the samples of the request, in units of roughly a nanosecond.
    /// It never falls, leaves out compiling, and is 0 for a caller's constraint.
    pub(crate) fn work_done(&self) -> u64 {
        self.origin.work_done()
    }

    /// Waits until the grammar has compiled, and fails if it is invalid.
    pub(crate) fn check(&self) -> Result<(), String> {
        self.with_cursor(|_| Ok(()))
    }

    /// Waits until the grammar has compiled, and returns a test of how the constrained text could begin.
    pub(crate) fn beginnings(&self) -> Result<Beginnings<'_>, String> {
        self.check()?;
        let mut test = self.origin.beginnings();
        Ok(Box::new(move |bytes| contained(|| Ok(test(bytes)?))))
    }

    /// Returns the bitmask of the tokens that may follow `output`. Once the constraint has
    /// finished, the mask allows only `stop_tokens`.
    pub(crate) fn mask(
        &self,
        output: Output<'_>,
        vocab_size: usize,
        stop_tokens: &[u32],
    ) -> Result<Arc<Vec<u32>>, String> {
        self.with_cursor(|cursor| cursor.mask(&*self.origin, output, vocab_size, stop_tokens))
    }

    /// Whether the constraint has finished after `output` and then `next`. The call fails if the
    /// constraint refuses any of those tokens.
    pub(crate) fn is_finished_by(&self, output: Output<'_>, next: u32) -> Result<bool, String> {
        self.with_cursor(|cursor| cursor.is_finished_by(&*self.origin, output, next))
    }

    /// Whether the constraint has finished after only `bytes`, which are the rest of a token that ended a marker.
    pub(crate) fn is_finished_by_lead(&self, bytes: &[u8]) -> bool {
        let is_finished = || Ok(self.origin.start(Lead::Bytes(bytes))?.is_finished());
        !bytes.is_empty() && contained(is_finished) == Ok(true)
    }

    /// Runs `work` on the enforcer's cursor, and starts a cursor first if there is none.
    fn with_cursor<T>(
        &self,
        work: impl FnOnce(&mut Cursor) -> Result<T, BoxError>,
    ) -> Result<T, String> {
        let slot = self.slot();
        let mut slot = locked(&slot);
        // A constraint that fails or panics may be left in any state. The cursor is therefore
        // taken out of the slot, and put back only when its state is known to be good.
        let kept = slot.take();
        contained(|| {
            let mut cursor = match kept {
                Some(cursor) => cursor,
                None => Cursor::start(&*self.origin, Lead::Plain)?,
            };
            let result = work(&mut cursor);
            if result.is_ok() || self.origin.survives_errors() {
                *slot = Some(cursor);
            }
            result
        })
    }

    /// Returns a slot whose cursor this enforcer may move. The enforcer gets a new slot if it still
    /// shares its own with a clone, or if the owner of a borrowed one is gone.
    fn slot(&self) -> Arc<CursorSlot> {
        let mut hold = locked(&self.hold);
        let cursor = match &*hold {
            Hold::Own(slot) => {
                if Arc::strong_count(slot) == 1 {
                    return slot.clone();
                }
                // If the fork panics, the new slot is left empty and the origin is used instead.
                contained(|| Ok(locked(slot).as_ref().map(Cursor::fork))).unwrap_or(None)
            }
            Hold::Borrowed(slot) => match slot.upgrade() {
                Some(slot) => return slot,
                None => None,
            },
        };
        let slot = Arc::new(Mutex::new(cursor));
        *hold = Hold::Own(slot.clone());
        slot
    }

    /// Makes this enforcer, which is a fresh clone, move the original's cursor in place of copying
    /// it. That is cheaper for a clone that will go only a few tokens further.
    pub(crate) fn borrow_cursor(&mut self) {
        let hold = self.hold.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Hold::Own(slot) = hold {
            *hold = Hold::Borrowed(Arc::downgrade(slot));
        }
    }
}

impl Clone for Enforcer {
    fn clone(&self) -> Self {
        Self {
            origin: self.origin.clone(),
            start: self.start,
            hold: Mutex::new(locked(&self.hold).clone()),
        }
    }
}

impl fmt::Debug for Enforcer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Enforcer").field("start", &self.start).finish_non_exhaustive()
    }
}

impl fmt::Debug for dyn Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Origin").field("is_ready", &self.is_ready()).finish()
    }
}

/// Sets or clears the bit of `token` in a bitmask.
fn set_allowed(words: &mut [u32], token: u32, is_allowed: bool) {
    let word = &mut words[token as usize / 32];
    let bit = token % 32;
    *word = (*word & !(1 << bit)) | (u32::from(is_allowed) << bit);
}
