//! Checks of a request's values.

use std::collections::HashSet;

use crate::{ParamsError, SamplingParams, range};

impl SamplingParams {
    /// Checks every value against its range, and against the others.
    ///
    /// Parsing, building and making a sequence all do this. Token ids are checked when the
    /// sequence is made, as that takes the vocabulary size.
    pub fn validate(&self) -> Result<(), ParamsError> {
        self.validate_each()?;
        range::check_dynatemp(self.dynatemp_min.unwrap_or(0.0), self.dynatemp_max.unwrap_or(0.0))?;
        self.validate_choosers()?;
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
            self.mirostat
                .filter(|&version| version > 0)
                .map(|version| format!("mirostat {version}")),
            self.adaptive_target.map(|target| format!("adaptive_target {target}")),
            self.beams().map(|width| format!("beam_width {width}")),
        ];
        let mut choosers = choosers.into_iter().flatten();
        choosers.next().zip(choosers.next()).map_or(Ok(()), |(first, second)| {
            Err(ParamsError::Conflict {
                first,
                second,
                reason: "only one of them can choose the token",
            })
        })
    }

    fn validate_group(&self) -> Result<(), ParamsError> {
        let n = self.n.unwrap_or(1);
        let (field, kept_from) = match (self.beams(), self.best_of) {
            (Some(width), Some(count @ 2..)) => {
                return Err(ParamsError::Conflict {
                    first: format!("best_of {count}"),
                    second: format!("beam_width {width}"),
                    reason: "a beam search draws no samples to choose among",
                });
            }
            (Some(width), _) => ("beam_width", width),
            (None, count) => ("best_of", count.unwrap_or(n)),
        };
        if kept_from < n {
            return Err(ParamsError::invalid(field, kept_from, format!("at least n, {n}")));
        }
        match self.beams().zip(self.logprobs_mode) {
            Some((width, mode)) if !mode.is_raw() && self.wants_logprobs() => {
                Err(ParamsError::Conflict {
                    first: format!("logprobs_mode {}", mode.name()),
                    second: format!("beam_width {width}"),
                    reason: "a beam search draws from no distribution",
                })
            }
            _ => Ok(()),
        }
    }

    /// The checks that hold for one layer, whatever the others set.
    pub(crate) fn validate_each(&self) -> Result<(), ParamsError> {
        self.validate_numbers()?;
        self.validate_counts()?;
        self.validate_grammar()?;
        self.validate_lists()
    }

    fn validate_numbers(&self) -> Result<(), ParamsError> {
        let numbers = [
            ("repetition_penalty", self.repetition_penalty, range::POSITIVE),
            ("frequency_penalty", self.frequency_penalty, range::FINITE),
            ("presence_penalty", self.presence_penalty, range::FINITE),
            ("dry_multiplier", self.dry_multiplier, range::NON_NEGATIVE),
            ("dry_base", self.dry_base, range::AT_LEAST_ONE),
            ("temperature", self.temperature, range::NON_NEGATIVE),
            ("dynatemp_min", self.dynatemp_min, range::NON_NEGATIVE),
            ("dynatemp_max", self.dynatemp_max, range::NON_NEGATIVE),
            ("dynatemp_exponent", self.dynatemp_exponent, range::NON_NEGATIVE),
            ("top_n_sigma", self.top_n_sigma, range::NON_NEGATIVE),
            ("top_h", self.top_h, range::UNIT),
            ("top_p", self.top_p, range::UNIT),
            ("top_a", self.top_a, range::NON_NEGATIVE),
            ("min_p", self.min_p, range::UNIT),
            ("tfs", self.tfs, range::UNIT),
            ("eta_cutoff", self.eta_cutoff, range::UNIT),
            ("epsilon_cutoff", self.epsilon_cutoff, range::UNIT),
            ("typical_p", self.typical_p, range::UNIT),
            ("smoothing_factor", self.smoothing_factor, range::NON_NEGATIVE),
            ("smoothing_curve", self.smoothing_curve, range::CURVE),
            ("xtc_probability", self.xtc_probability, range::UNIT),
            ("xtc_threshold", self.xtc_threshold, range::UNIT),
            ("mirostat_tau", self.mirostat_tau, range::NON_NEGATIVE),
            ("mirostat_eta", self.mirostat_eta, range::NON_NEGATIVE),
            ("adaptive_target", self.adaptive_target, range::UNIT),
            ("adaptive_decay", self.adaptive_decay, range::DECAY),
            ("early_stop_threshold", self.early_stop_threshold, range::UNIT),
            ("length_penalty", self.length_penalty, range::FINITE),
        ];
        for (field, number, range) in numbers {
            number.map_or(Ok(()), |number| range.check(field, number))?;
        }
        self.logit_bias.iter().flatten().try_for_each(|(&id, &bias)| range::check_bias(id, bias))
    }

    fn validate_counts(&self) -> Result<(), ParamsError> {
        let counts = [
            ("dry_allowed_length", self.dry_allowed_length),
            ("min_keep", self.min_keep),
            ("max_tokens", self.max_tokens),
            ("max_total_tokens", self.max_total_tokens),
            ("n", self.n),
            ("best_of", self.best_of),
            ("beam_width", self.beam_width),
        ];
        for (field, count) in counts {
            count.map_or(Ok(()), |count| range::check_positive_count(field, count))?;
        }
        match self.mirostat {
            Some(version @ 3..) => {
                Err(ParamsError::invalid("mirostat", version, range::MIROSTAT_VERSION))
            }
            _ => Ok(()),
        }
    }

    fn validate_lists(&self) -> Result<(), ParamsError> {
        if self.allowed_token_ids.as_ref().is_some_and(Vec::is_empty) {
            let expected = "at least one id, or no token could be drawn";
            return Err(ParamsError::invalid("allowed_token_ids", "[]", expected));
        }
        if self.bad_words_ids.iter().flatten().any(Vec::is_empty) {
            return Err(ParamsError::invalid("an entry in bad_words_ids", "[]", "at least one id"));
        }
        for (field, texts) in [
            ("an entry in bad_words", &self.bad_words),
            ("an entry in dry_sequence_breakers", &self.dry_sequence_breakers),
            ("an entry in stop", &self.stop),
            ("an entry in choice", &self.choice),
        ] {
            if texts.iter().flatten().any(String::is_empty) {
                return Err(ParamsError::invalid(field, "\"\"", "at least one character"));
            }
        }
        let breakers = self.dry_sequence_breakers.as_ref().map_or(0, Vec::len);
        if breakers > range::MAX_TEXT_BREAKERS {
            return Err(ParamsError::invalid(
                "dry_sequence_breakers",
                format!("a list of {breakers}"),
                format!("at most {} texts", range::MAX_TEXT_BREAKERS),
            ));
        }
        let mut listed = HashSet::new();
        match self.order.iter().flatten().find(|&stage| !listed.insert(stage)) {
            Some(stage) => Err(ParamsError::repeated("order", stage)),
            None => Ok(()),
        }
    }

    pub(crate) fn validate_ids(&self, vocab_size: usize) -> Result<(), ParamsError> {
        let check = |field: &'static str, ids: &[u32]| {
            ids.iter().try_for_each(|&id| range::check_token(field, id, vocab_size))
        };
        for (field, ids) in [
            ("allowed_token_ids", &self.allowed_token_ids),
            ("banned_token_ids", &self.banned_token_ids),
            ("begin_banned_token_ids", &self.begin_banned_token_ids),
            ("dry_breaker_ids", &self.dry_breaker_ids),
            ("logprob_token_ids", &self.logprob_token_ids),
            ("reasoning_end_token_ids", &self.reasoning_end_token_ids),
            ("stop_token_ids", &self.stop_token_ids),
        ] {
            check(field, ids.as_deref().unwrap_or_default())?;
        }
        check("forced_first_token_id", self.forced_first_token_id.as_slice())?;
        check("forced_last_token_id", self.forced_last_token_id.as_slice())?;
        self.bad_words_ids.iter().flatten().try_for_each(|word| check("bad_words_ids", word))?;
        self.logit_bias.iter().flatten().try_for_each(|(&id, _)| check("logit_bias", &[id]))
    }
}
