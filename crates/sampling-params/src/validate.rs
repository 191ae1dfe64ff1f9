//! Checks of a request's values.

use std::collections::HashSet;

use crate::{ParamsError, SamplingParams, range};

impl SamplingParams {
    /// Checks every value against its range.
    ///
    /// Parsing, building and making a sequence all do this. Token ids are checked when the
    /// sequence is made, as that takes the vocabulary size.
    pub fn validate(&self) -> Result<(), ParamsError> {
        let numbers = [
            ("repetition_penalty", self.repetition_penalty, range::POSITIVE),
            ("frequency_penalty", self.frequency_penalty, range::FINITE),
            ("presence_penalty", self.presence_penalty, range::FINITE),
            ("temperature", self.temperature, range::NON_NEGATIVE),
            ("top_p", self.top_p, range::UNIT),
            ("min_p", self.min_p, range::UNIT),
        ];
        for (field, number, range) in numbers {
            number.map_or(Ok(()), |number| range.check(field, number))?;
        }
        let counts = [
            ("min_keep", self.min_keep),
            ("max_tokens", self.max_tokens),
            ("max_total_tokens", self.max_total_tokens),
        ];
        for (field, count) in counts {
            count.map_or(Ok(()), |count| range::check_positive_count(field, count))?;
        }
        for (&id, &bias) in self.logit_bias.iter().flatten() {
            range::check_bias(id, bias)?;
        }
        if self.allowed_token_ids.as_ref().is_some_and(Vec::is_empty) {
            let expected = "at least one id, or no token could be drawn";
            return Err(ParamsError::invalid("allowed_token_ids", "[]", expected));
        }
        let mut listed = HashSet::new();
        match self.order.iter().flatten().find(|&stage| !listed.insert(stage)) {
            Some(stage) => Err(ParamsError::repeated("order", stage)),
            None => Ok(()),
        }
    }

    pub(crate) fn validate_ids(&self, vocab_size: usize) -> Result<(), ParamsError> {
        let lists = [
            ("allowed_token_ids", &self.allowed_token_ids),
            ("banned_token_ids", &self.banned_token_ids),
            ("stop_token_ids", &self.stop_token_ids),
        ];
        for (field, ids) in lists {
            for &id in ids.iter().flatten() {
                range::check_token(field, id, vocab_size)?;
            }
        }
        for (&id, _) in self.logit_bias.iter().flatten() {
            range::check_token("logit_bias", id, vocab_size)?;
        }
        Ok(())
    }
}
