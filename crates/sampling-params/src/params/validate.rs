//! The checks of a request's values that go beyond each one's range.

use std::collections::HashSet;

use super::plan::Filled;
use super::range::{self, MAX_TEXT_BREAKERS};
use crate::{ParamsError, SamplingParams, require};

impl SamplingParams {
    /// Checks every value against its range, and against the others.
    ///
    /// Parsing, building and making a sequence all do this. Token ids are checked when the
    /// sequence is made, as that takes the vocabulary size.
    ///
    /// # Errors
    ///
    /// The first value that is out of range, or the first two settings that exclude each other.
    pub fn validate(&self) -> Result<(), ParamsError> {
        self.validate_each()?;
        let Filled { dynatemp_min: min, dynatemp_max: max, .. } = self.filled();
        let (is_ordered, max) = (max == 0.0 || min <= max, format!("{max:?}"));
        require!(is_ordered, "dynatemp_max", max, "at least dynatemp_min, {min:?}, or 0 for off");
        self.validate_choosers()?;
        self.validate_timestamps()?;
        self.validate_group()
    }

    /// Refuses a request for more than one sequence.
    #[doc(hidden)]
    pub fn check_single(&self) -> Result<(), ParamsError> {
        let counts = [("beam_width", self.beam_width), ("best_of", self.best_of), ("n", self.n)];
        counts.into_iter().try_for_each(|(field, count)| match count {
            Some(value @ 2..) => Err(ParamsError::NeedsGroup { field, value }),
            _ => Ok(()),
        })
    }

    fn validate_choosers(&self) -> Result<(), ParamsError> {
        let choosers = [
            self.mirostat.filter(|&kind| kind > 0).map(|kind| format!("mirostat {kind}")),
            self.adaptive_target.map(|target| format!("adaptive_target {target}")),
            self.beams().map(|width| format!("beam_width {width}")),
            self.keyed_gumbel().map(|_| "watermark_config".to_owned()),
        ];
        let mut choosers = choosers.into_iter().flatten();
        choosers.next().zip(choosers.next()).map_or(Ok(()), |(first, second)| {
            Err(ParamsError::conflict(first, second, "only one of them can choose the token"))
        })
    }

    fn validate_timestamps(&self) -> Result<(), ParamsError> {
        if self.return_timestamps == Some(true) {
            let is_set = self.no_timestamps_token_id.is_some();
            require!(is_set, "no_timestamps_token_id", "not set", "set with return_timestamps");
            let stops: HashSet<&u32> = self.stop_token_ids.iter().flatten().collect();
            require!(
                stops.len() == 1,
                "the number of stop tokens (eos_token_id)",
                stops.len(),
                "1 with return_timestamps"
            );
        }
        Ok(())
    }

    fn validate_group(&self) -> Result<(), ParamsError> {
        let n = self.filled().n;
        let Some(width) = self.beams() else {
            let best_of = self.best_of.unwrap_or(n);
            require!(best_of >= n, "best_of", best_of, "at least n, {n}");
            return Ok(());
        };
        let conflict = |other: String, reason: &'static str| {
            Err(ParamsError::conflict(other, format!("beam_width {width}"), reason))
        };
        if let Some(count @ 2..) = self.best_of {
            let reason = "a beam search draws no samples to choose among";
            return conflict(format!("best_of {count}"), reason);
        }
        for (key, is_on, reason) in [
            ("watermarking_config", self.watermarking_config.is_some(), "a watermark needs a draw"),
            (
                "banned_strings",
                self.banned_strings.iter().flatten().next().is_some(),
                "beams cannot go back",
            ),
            (
                "return_entropy",
                self.return_entropy == Some(true),
                "a beam search draws from no distribution",
            ),
            (
                "return_sampling_mask",
                self.return_sampling_mask == Some(true),
                "a beam search draws from no distribution",
            ),
        ] {
            if is_on {
                return conflict(key.to_owned(), reason);
            }
        }
        require!(width >= n, "beam_width", width, "at least n, {n}");
        let processed = self.logprobs_mode.filter(|mode| !mode.is_raw() && self.wants_logprobs());
        let reason = "a beam search draws from no distribution";
        processed.map_or(Ok(()), |mode| conflict(format!("logprobs_mode {}", mode.name()), reason))
    }

    /// The checks that hold for one layer, whatever the others set.
    pub(crate) fn validate_each(&self) -> Result<(), ParamsError> {
        self.validate_ranges()?;
        self.logit_bias
            .iter()
            .flatten()
            .try_for_each(|(&id, &bias)| range::check_bias(id, bias))?;
        self.validate_grammar()?;
        self.validate_processors()?;
        self.validate_lists()
    }

    fn validate_processors(&self) -> Result<(), ParamsError> {
        for (ids, bias) in self.sequence_bias.iter().flatten() {
            require!(
                !ids.is_empty(),
                "the ids of an entry in sequence_bias",
                "[]",
                "at least one id"
            );
            range::BIAS.check("a bias in sequence_bias", *bias)?;
        }
        if let Some((_, factor)) = self.exponential_decay_length_penalty {
            range::POSITIVE.check("the factor of exponential_decay_length_penalty", factor)?;
        }
        let (text, ids) = (self.negative_prompt.as_ref(), self.negative_prompt_ids.as_ref());
        require!(
            ids.is_none_or(|ids| !ids.is_empty()),
            "negative_prompt_ids",
            "[]",
            "at least one id"
        );
        require!(
            text.is_none_or(|text| !text.is_empty()),
            "negative_prompt",
            "empty",
            "not empty, or unset"
        );
        if text.and(ids).is_some() {
            return Err(ParamsError::conflict(
                "negative_prompt",
                "negative_prompt_ids",
                "they are two forms of one setting",
            ));
        }
        if self.watermarking_config.is_some() && self.keyed_gumbel().is_some() {
            return Err(ParamsError::conflict(
                "watermarking_config",
                "watermark_config",
                "a text can have only one watermark",
            ));
        }
        self.watermarking_config.iter().try_for_each(|config| config.validate())?;
        self.watermark_config.iter().try_for_each(|config| config.validate())?;
        self.repetition_detection.iter().try_for_each(|rule| rule.validate())
    }

    fn validate_lists(&self) -> Result<(), ParamsError> {
        let allows_any = !self.allowed_token_ids.as_ref().is_some_and(Vec::is_empty);
        require!(
            allows_any,
            "allowed_token_ids",
            "[]",
            "at least one id, or no token could be drawn"
        );
        let is_whole = !self.bad_words_ids.iter().flatten().any(Vec::is_empty);
        require!(is_whole, "an entry in bad_words_ids", "[]", "at least one id");
        for (field, texts) in [
            ("an entry in bad_words", &self.bad_words),
            ("an entry in dry_sequence_breakers", &self.dry_sequence_breakers),
            ("an entry in stop", &self.stop),
            ("an entry in banned_strings", &self.banned_strings),
            ("an entry in grammar_triggers", &self.grammar_triggers),
            ("an entry in choice", &self.choice),
        ] {
            let is_whole = !texts.iter().flatten().any(String::is_empty);
            require!(is_whole, field, "\"\"", "at least one character");
        }
        let breakers = self.dry_sequence_breakers.as_ref().map_or(0, Vec::len);
        let (fits, list) = (breakers <= MAX_TEXT_BREAKERS, format_args!("a list of {breakers}"));
        require!(fits, "dry_sequence_breakers", list, "at most {MAX_TEXT_BREAKERS} texts");
        let mut listed = HashSet::new();
        let repeated = self.order.iter().flatten().find(|&stage| !listed.insert(stage));
        repeated.map_or(Ok(()), |stage| Err(ParamsError::repeated("order", stage)))
    }
}
