//! The checks of a request's values that go beyond each one's range.

use std::collections::HashSet;

use super::declared::{CLAIMANTS, Claim, Claimant};
use super::plan::Filled;
use super::range::{self, MAX_TEXT_BREAKERS};
use crate::{ParamsError, SamplingParams, require};

impl SamplingParams {
    /// Checks every value against its range, and against the other values.
    ///
    /// Parsing, building and making a sequence all call this. Token ids are checked only when the
    /// sequence is made, because that check needs the vocabulary size.
    ///
    /// # Errors
    ///
    /// Returns the first fault that it finds: [`ParamsError::Invalid`] for a value that is out of
    /// range or does not fit another value, [`ParamsError::Conflict`] for two settings that
    /// exclude each other, or [`ParamsError::Repeated`] for a stage that `order` lists twice.
    pub fn validate(&self) -> Result<(), ParamsError> {
        self.validate_each()?;
        self.validate_dynamic_temperature()?;
        self.validate_sole_claim(Claim::ChoosesToken, "only one of them can choose the token")?;
        self.validate_timestamps()?;
        self.validate_group()?;
        self.validate_answer()
    }

    /// Runs the checks that a single layer must pass, whatever the other layers set.
    pub(crate) fn validate_each(&self) -> Result<(), ParamsError> {
        self.validate_ranges()?;
        for (&id, &bias) in self.logit_bias.iter().flatten() {
            range::check_bias(id, bias)?;
        }
        self.validate_grammar()?;
        self.validate_pairs()?;
        self.validate_negative_prompt()?;
        self.validate_sole_claim(Claim::Watermark, "a text can have only one watermark")?;
        self.validate_contents()?;
        self.validate_lists()?;
        self.validate_order()
    }

    /// Checks that the request is for a single sequence.
    ///
    /// # Errors
    ///
    /// Returns [`ParamsError::NeedsGroup`] if `beam_width`, `best_of` or `n` is above 1.
    #[doc(hidden)]
    pub fn check_single(&self) -> Result<(), ParamsError> {
        let counts = [("beam_width", self.beam_width), ("best_of", self.best_of), ("n", self.n)];
        for (field, count) in counts {
            if let Some(value @ 2..) = count {
                return Err(ParamsError::NeedsGroup { field, value });
            }
        }
        Ok(())
    }

    /// Returns the rows of the table of claims whose settings are on.
    fn active_claimants(&self) -> impl Iterator<Item = &'static Claimant> {
        CLAIMANTS.iter().filter(|setting| (setting.is_on)(self))
    }

    /// Refuses two settings that both make `claim`. The error gives `reason`.
    fn validate_sole_claim(&self, claim: Claim, reason: &'static str) -> Result<(), ParamsError> {
        let mut rivals = self.active_claimants().filter(|setting| setting.claims.contains(&claim));
        if let Some(first) = rivals.next()
            && let Some(second) = rivals.next()
        {
            return Err(ParamsError::conflict((first.label)(self), (second.label)(self), reason));
        }
        Ok(())
    }

    fn validate_dynamic_temperature(&self) -> Result<(), ParamsError> {
        let Filled { dynatemp_min: min, dynatemp_max: max, .. } = self.filled();
        require!(
            max == 0.0 || min <= max,
            "dynatemp_max",
            format!("{max:?}"),
            "at least dynatemp_min, {min:?}, or 0 for off"
        );
        Ok(())
    }

    /// Checks that Whisper's rules, if they are on, have the two tokens that they work with.
    fn validate_timestamps(&self) -> Result<(), ParamsError> {
        if self.return_timestamps == Some(true) {
            let is_set = self.no_timestamps_token_id.is_some();
            require!(is_set, "no_timestamps_token_id", "not set", "set with return_timestamps");
            let stops: HashSet<&u32> = self.stop_token_ids.iter().flatten().collect();
            require!(
                stops.len() == 1,
                "the number of different ids in stop_token_ids",
                stops.len(),
                "1 with return_timestamps; a model's files have them as eos_token_id"
            );
        }
        Ok(())
    }

    /// Checks that there are enough samples or beams for `n` completions, and that a beam search
    /// has no setting that it cannot go with.
    fn validate_group(&self) -> Result<(), ParamsError> {
        let n = self.filled().n;
        let Some(width) = self.beams() else {
            let best_of = self.best_of.unwrap_or(n);
            require!(best_of >= n, "best_of", best_of, "at least n, {n}");
            return Ok(());
        };
        for setting in self.active_claimants() {
            for &claim in setting.claims {
                if let Claim::NoBeams(reason) = claim {
                    let beams = format!("beam_width {width}");
                    return Err(ParamsError::conflict((setting.label)(self), beams, reason));
                }
            }
        }
        require!(width >= n, "beam_width", width, "at least n, {n}");
        Ok(())
    }

    /// Checks the parameters whose values are pairs, which have no declared range.
    fn validate_pairs(&self) -> Result<(), ParamsError> {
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
        Ok(())
    }

    fn validate_negative_prompt(&self) -> Result<(), ParamsError> {
        if let Some(ids) = &self.negative_prompt_ids {
            require!(!ids.is_empty(), "negative_prompt_ids", "[]", "at least one id");
        }
        if let Some(text) = &self.negative_prompt {
            require!(!text.is_empty(), "negative_prompt", "empty", "not empty, or unset");
        }
        if self.negative_prompt.is_some() && self.negative_prompt_ids.is_some() {
            let reason = "they are two forms of one setting";
            return Err(ParamsError::conflict("negative_prompt", "negative_prompt_ids", reason));
        }
        Ok(())
    }

    /// Refuses an empty list of allowed tokens, an empty entry in a list, and too many breakers.
    fn validate_lists(&self) -> Result<(), ParamsError> {
        if let Some(allowed) = &self.allowed_token_ids {
            require!(
                !allowed.is_empty(),
                "allowed_token_ids",
                "[]",
                "at least one id, or no token could be drawn"
            );
        }
        let has_empty_word = self.bad_words_ids.iter().flatten().any(Vec::is_empty);
        require!(!has_empty_word, "an entry in bad_words_ids", "[]", "at least one id");
        for (field, texts) in [
            ("an entry in bad_words", &self.bad_words),
            ("an entry in dry_sequence_breakers", &self.dry_sequence_breakers),
            ("an entry in stop", &self.stop),
            ("an entry in banned_strings", &self.banned_strings),
            ("an entry in grammar_triggers", &self.grammar_triggers),
            ("an entry in choice", &self.choice),
        ] {
            let has_empty_text = texts.iter().flatten().any(String::is_empty);
            require!(!has_empty_text, field, "\"\"", "at least one character");
        }
        let breakers = self.dry_sequence_breakers.as_ref().map_or(0, Vec::len);
        require!(
            breakers <= MAX_TEXT_BREAKERS,
            "dry_sequence_breakers",
            format_args!("a list of {breakers}"),
            "at most {MAX_TEXT_BREAKERS} texts"
        );
        Ok(())
    }

    /// Refuses a stage that `order` lists twice.
    fn validate_order(&self) -> Result<(), ParamsError> {
        let mut listed = HashSet::new();
        for stage in self.order.iter().flatten() {
            if !listed.insert(stage) {
                return Err(ParamsError::repeated("order", stage));
            }
        }
        Ok(())
    }
}
