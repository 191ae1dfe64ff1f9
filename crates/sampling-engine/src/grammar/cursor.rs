//! Moving a constraint to the end of whichever output it is asked about.
//!
//! A cursor remembers the tokens that its constraint has accepted. To answer a question, it finds
//! the prefix that those share with the output, rolls the constraint back to that prefix, and has
//! it accept the rest of the output. In an ordinary step that is at most one new token.

use std::sync::Arc;

use super::{Constraint, Lead, Origin, set_allowed};
use crate::BoxError;

/// The part of a sequence's output that an enforcer governs.
#[derive(Clone, Copy)]
pub(crate) struct Output<'a> {
    /// How the text of `tokens` begins.
    pub(crate) lead: Lead<'a>,
    pub(crate) tokens: &'a [u32],
    /// Given a count, returns the hash of the sequence's history up to the end of that many of
    /// `tokens`.
    pub(crate) fingerprint: &'a dyn Fn(usize) -> u64,
}

/// A constraint, with the tokens that it has accepted.
pub(super) struct Cursor {
    constraint: Box<dyn Constraint>,
    /// The bytes of the [`Lead::Bytes`] that the constraint started with. Empty for another lead.
    lead_bytes: Vec<u8>,
    /// Whether the constraint started with [`Lead::OpensText`].
    opens_text: bool,
    taken: Vec<u32>,
    checked: CheckedPrefix,
    /// The last mask that was made, so that asking for it again costs nothing.
    last_mask: Option<CachedMask>,
}

/// A prefix of a cursor's tokens that need not be compared again. Any output whose fingerprint at
/// `length` is `fingerprint` starts with that prefix.
#[derive(Clone, Copy, Default)]
struct CheckedPrefix {
    length: usize,
    fingerprint: u64,
}

#[derive(Clone)]
struct CachedMask {
    /// The number of the cursor's tokens that came before this mask.
    position: usize,
    words: Arc<Vec<u32>>,
}

impl Cursor {
    /// Makes a cursor on a new constraint from `origin`.
    pub(super) fn start(origin: &dyn Origin, lead: Lead<'_>) -> Result<Self, BoxError> {
        let lead_bytes = match lead {
            Lead::Bytes(bytes) => bytes.to_vec(),
            Lead::Plain | Lead::OpensText => Vec::new(),
        };
        Ok(Self {
            constraint: origin.start(lead)?,
            lead_bytes,
            opens_text: lead == Lead::OpensText,
            taken: Vec::new(),
            checked: CheckedPrefix::default(),
            last_mask: None,
        })
    }

    /// The lead that the constraint started with.
    fn lead(&self) -> Lead<'_> {
        if self.opens_text {
            Lead::OpensText
        } else if self.lead_bytes.is_empty() {
            Lead::Plain
        } else {
            Lead::Bytes(&self.lead_bytes)
        }
    }

    /// Returns an independent copy of the cursor and its constraint.
    pub(super) fn fork(&self) -> Self {
        Self {
            constraint: self.constraint.fork(),
            lead_bytes: self.lead_bytes.clone(),
            opens_text: self.opens_text,
            taken: self.taken.clone(),
            checked: self.checked,
            last_mask: self.last_mask.clone(),
        }
    }

    /// Returns the bitmask of the tokens that may follow `output`. Once the constraint has
    /// finished, the mask allows only `stop_tokens`.
    pub(super) fn mask(
        &mut self,
        origin: &dyn Origin,
        output: Output<'_>,
        vocab_size: usize,
        stop_tokens: &[u32],
    ) -> Result<Arc<Vec<u32>>, BoxError> {
        let shared = self.shared_prefix_len(origin, output)?;
        let position = output.tokens.len();
        if let Some(cached) = &self.last_mask
            && cached.position == position
            && shared == position
        {
            return Ok(cached.words.clone());
        }
        self.move_to(origin, output.tokens, shared)?;

        // The last mask's memory is reused. `make_mut` copies it only if a job still holds it.
        let mut mask = self.last_mask.take().map(|cached| cached.words).unwrap_or_default();
        let words = Arc::make_mut(&mut mask);
        words.clear();
        words.resize(vocab_size.div_ceil(32), 0);
        if self.constraint.is_finished() {
            for &token in stop_tokens {
                set_allowed(words, token, true);
            }
        } else {
            self.constraint.fill_mask(words)?;
        }
        self.last_mask = Some(CachedMask { position, words: mask.clone() });
        Ok(mask)
    }

    /// Whether the constraint has finished after `output` and then `next`. The call fails if the
    /// constraint refuses any of those tokens.
    pub(super) fn is_finished_by(
        &mut self,
        origin: &dyn Origin,
        output: Output<'_>,
        next: u32,
    ) -> Result<bool, BoxError> {
        let shared = self.shared_prefix_len(origin, output)?;
        // A token is asked about when it is sampled, and again when it is committed. The second
        // time, the cursor is already past it.
        let is_there_already = shared == output.tokens.len() && self.taken[shared..] == [next];
        if !is_there_already {
            self.move_to(origin, output.tokens, shared)?;
            self.take(next)?;
        }
        Ok(self.constraint.is_finished())
    }

    /// Returns how many of the taken tokens are also the start of `output`. If the output has
    /// another lead, the cursor first starts again.
    ///
    /// A fingerprint vouches for the prefix that the last call found, so an ordinary step compares
    /// only the last token.
    fn shared_prefix_len(
        &mut self,
        origin: &dyn Origin,
        output: Output<'_>,
    ) -> Result<usize, BoxError> {
        let Output { lead, tokens, fingerprint } = output;
        if lead != self.lead() {
            *self = Self::start(origin, lead)?;
        }
        let checked = self.checked;
        let still_holds =
            checked.length <= tokens.len() && fingerprint(checked.length) == checked.fingerprint;
        let known = if still_holds { checked.length } else { 0 };
        let pairs = self.taken[known..].iter().zip(&tokens[known..]);
        let shared = known + pairs.take_while(|(taken, token)| taken == token).count();
        self.checked = CheckedPrefix { length: shared, fingerprint: fingerprint(shared) };
        Ok(shared)
    }

    /// Brings the constraint to the end of `tokens`, whose first `shared` it has already taken. A
    /// constraint that cannot roll back is replaced by a new one from `origin`.
    fn move_to(
        &mut self,
        origin: &dyn Origin,
        tokens: &[u32],
        shared: usize,
    ) -> Result<(), BoxError> {
        if shared < self.taken.len() {
            if self.constraint.roll_back(self.taken.len() - shared).is_ok() {
                self.taken.truncate(shared);
                if self.last_mask.as_ref().is_some_and(|cached| cached.position > shared) {
                    self.last_mask = None;
                }
            } else {
                *self = Self::start(origin, self.lead())?;
            }
        }
        for &token in &tokens[self.taken.len()..] {
            self.take(token)?;
        }
        Ok(())
    }

    /// Has the constraint accept one token, and says in any error where the token was refused.
    fn take(&mut self, token: u32) -> Result<(), BoxError> {
        let accepted = if self.constraint.is_finished() {
            Err("the output is already complete".into())
        } else {
            self.constraint.accept(token)
        };
        if let Err(error) = accepted {
            let count = self.taken.len();
            return Err(format!("token {token} is refused after {count} token(s): {error}").into());
        }
        self.taken.push(token);
        Ok(())
    }
}
