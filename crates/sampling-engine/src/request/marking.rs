//! The watermark that a sampler's operator puts on every request.
//!
//! It joins a request's parameters only while they are compiled. The parameters that a sequence shows and stores are
//! without it.

use sampling_params::{
    KeyedGumbel, ParamsError, SamplingParams, Warning, WatermarkingConfig, refuse, require,
};

/// The operator's watermark. The `Debug` of its settings leaves their keys out.
#[derive(Debug)]
pub(crate) enum Marking {
    /// A green list or SynthID, which changes the distribution before the draw.
    Steered(WatermarkingConfig),
    /// The keyed draw, which changes only the noise.
    Keyed(KeyedGumbel),
}

impl Marking {
    /// Takes the watermark that `settings` have, and ignores the rest of them.
    pub(crate) fn of(settings: &SamplingParams) -> Result<Self, ParamsError> {
        settings.validate()?;
        match (&settings.watermarking_config, settings.keyed_gumbel()) {
            (Some(config), _) => Ok(Self::Steered(config.clone())),
            (_, Some(config)) => Ok(Self::Keyed(config.clone())),
            _ if settings.watermark_config.is_some() => {
                refuse!("watermarking", false, "true or not set, for the sampler to mark with")
            }
            _ => refuse!(
                "watermarking_config",
                "not set",
                "set, or else watermark_config, to say what to mark with"
            ),
        }
    }

    /// Removes a request's own settings of watermarks from `params`, with a warning for each.
    pub(super) fn remove_own(params: &mut SamplingParams, warnings: &mut Vec<Warning>) {
        for (field, was_set) in [
            ("watermarking_config", params.watermarking_config.take().is_some()),
            ("watermark_config", params.watermark_config.take().is_some()),
            ("watermarking", params.watermarking.take() == Some(false)),
        ] {
            if was_set {
                warnings.push(Warning::no_effect(
                    field,
                    "this sampler's operator decides the watermark",
                ));
            }
        }
    }

    /// Returns `params` with the watermark in them. It refuses a request that could not carry the mark, or could read it.
    pub(super) fn added_to(&self, params: &SamplingParams) -> Result<SamplingParams, ParamsError> {
        const REASON: &str = "as this sampler marks every output";
        if let Some(width) = params.beams() {
            refuse!("beam_width", width, "1, {REASON}");
        }
        let mut marked = params.clone();
        match self {
            Self::Steered(config) => {
                // The processed row has the mark in it, so its values would show which tokens the key favours.
                let shows_row = params.wants_logprobs() || params.return_entropy == Some(true);
                let is_raw = params.logprobs_mode.unwrap_or_default().is_raw();
                require!(
                    is_raw || !shows_row,
                    "logprobs_mode",
                    "a processed one",
                    "raw_logprobs or raw_logits, {REASON}"
                );
                marked.watermarking_config = Some(config.clone());
            }
            Self::Keyed(config) => {
                marked.watermark_config = Some(config.clone());
            }
        }
        marked.validate()?;
        Ok(marked)
    }
}
