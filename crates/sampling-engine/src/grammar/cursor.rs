//! A constraint, and the tokens that it has taken.

use std::sync::Arc;

use super::{Constraint, Lead, Origin, allow};
use crate::BoxError;

/// The tokens that a guide governs.
#[derive(Clone, Copy)]
pub(crate) struct Output<'a> {
    pub(crate) lead: Lead<'a>,
    pub(crate) tokens: &'a [u32],
    /// The fingerprint of the history that ends with so many of them.
    pub(crate) fingerprint: &'a dyn Fn(usize) -> u64,
}

pub(super) struct Cursor {
    constraint: Box<dyn Constraint>,
    /// The lead that it started with: its bytes, and whether it opens a text.
    lead: (Vec<u8>, bool),
    taken: Vec<u32>,
    /// How many of them are known to start any output with this fingerprint at that length.
    checked: (usize, u64),
    /// The latest mask, and how many of the tokens came before it.
    mask: Option<(usize, Arc<Vec<u32>>)>,
}

impl Cursor {
    pub(super) fn start(origin: &dyn Origin, lead: Lead<'_>) -> Result<Self, BoxError> {
        let bytes = if let Lead::Bytes(bytes) = lead { bytes.to_vec() } else { Vec::new() };
        let (constraint, lead) = (origin.start(lead)?, (bytes, lead == Lead::OpensText));
        Ok(Self { constraint, lead, taken: Vec::new(), checked: (0, 0), mask: None })
    }

    fn lead(&self) -> Lead<'_> {
        match (&self.lead.0[..], self.lead.1) {
            (_, true) => Lead::OpensText,
            ([], _) => Lead::Plain,
            (bytes, _) => Lead::Bytes(bytes),
        }
    }

    pub(super) fn fork(&self) -> Self {
        let (taken, mask) = (self.taken.clone(), self.mask.clone());
        Self {
            constraint: self.constraint.fork(),
            lead: self.lead.clone(),
            taken,
            checked: self.checked,
            mask,
        }
    }

    pub(super) fn mask(
        &mut self,
        origin: &dyn Origin,
        output: Output<'_>,
        vocab_size: usize,
        stop_tokens: &[u32],
    ) -> Result<Arc<Vec<u32>>, BoxError> {
        let (shared, length) = (self.shared_with(origin, output)?, output.tokens.len());
        if let Some((_, words)) = self.mask.as_ref().filter(|mask| [mask.0, shared] == [length; 2])
        {
            return Ok(words.clone());
        }
        self.move_to(origin, output.tokens, shared)?;
        // The last mask's memory serves again, unless a job still has it.
        let mut words = self.mask.take().map(|mask| mask.1).unwrap_or_default();
        let own = Arc::make_mut(&mut words);
        own.clear();
        own.resize(vocab_size.div_ceil(32), 0);
        if self.constraint.is_finished() {
            stop_tokens.iter().for_each(|&token| allow(own, token, true));
        } else {
            self.constraint.fill_mask(own)?;
        }
        Ok(self.mask.insert((length, words)).1.clone())
    }

    pub(super) fn is_finished_by(
        &mut self,
        origin: &dyn Origin,
        output: Output<'_>,
        next: u32,
    ) -> Result<bool, BoxError> {
        // A sample is asked about again when it is committed.
        let shared = self.shared_with(origin, output)?;
        if shared < output.tokens.len() || self.taken[shared..] != [next] {
            self.move_to(origin, output.tokens, shared)?;
            self.take(next)?;
        }
        Ok(self.constraint.is_finished())
    }

    /// How many of the tokens that it has taken start the output. As a rule only the last is compared.
    fn shared_with(
        &mut self,
        origin: &dyn Origin,
        Output { lead, tokens, fingerprint }: Output<'_>,
    ) -> Result<usize, BoxError> {
        if lead != self.lead() {
            *self = Self::start(origin, lead)?;
        }
        let (length, print) = self.checked;
        let known = if length <= tokens.len() && fingerprint(length) == print { length } else { 0 };
        let shared = known
            + self.taken[known..].iter().zip(&tokens[known..]).take_while(|(a, b)| a == b).count();
        self.checked = (shared, fingerprint(shared));
        Ok(shared)
    }

    fn move_to(
        &mut self,
        origin: &dyn Origin,
        tokens: &[u32],
        shared: usize,
    ) -> Result<(), BoxError> {
        if shared < self.taken.len() {
            if self.constraint.roll_back(self.taken.len() - shared).is_ok() {
                self.taken.truncate(shared);
                self.mask.take_if(|(length, _)| *length > shared);
            } else {
                *self = Self::start(origin, self.lead())?;
            }
        }
        tokens[self.taken.len()..].iter().try_for_each(|&token| self.take(token))
    }

    fn take(&mut self, token: u32) -> Result<(), BoxError> {
        let result = match self.constraint.is_finished() {
            true => Err("the output is already complete".into()),
            false => self.constraint.accept(token),
        };
        result.map_err(|error| {
            format!("token {token} is refused after {} token(s): {error}", self.taken.len())
        })?;
        self.taken.push(token);
        Ok(())
    }
}
