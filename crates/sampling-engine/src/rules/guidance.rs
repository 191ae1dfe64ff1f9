//! Classifier-free guidance, which contrasts a row with the model's logits after a negative prompt.

use sampling_ops::backend::{Effect, Primitive};
use sampling_params::{ParamsError, SamplingParams, require};

use super::needs::{EffectRule, Need, Setting, Switch, Upcoming};
use crate::vocabulary::TokenTable;

pub(super) const SETTING: Setting = Setting {
    name: "guidance_scale",
    needs: &[Need::LastToken, Need::SecondRow, Need::Primitive(Primitive::Guide)],
    switch: Switch::Effects(Guidance::compile),
};

struct Guidance {
    scale: f32,
}

impl Guidance {
    fn compile(params: &SamplingParams) -> Option<Box<dyn EffectRule>> {
        let scale = params.guidance_scale.filter(|&scale| scale != 1.0)?;
        Some(Box::new(Self { scale }))
    }
}

impl EffectRule for Guidance {
    fn add_effects(&self, _: &Upcoming<'_>, effects: &mut Vec<Effect>) {
        effects.push(Effect::Guide { scale: self.scale });
    }
}

/// What the model reads in place of the prompt, to give a sequence's [second row](Need::SecondRow).
#[derive(Debug)]
pub(crate) enum NegativePrompt {
    Given(Vec<u32>),
    /// The prompt's last token alone, which is transformers' default.
    LastOfPrompt,
}

impl NegativePrompt {
    pub(crate) fn new(
        params: &SamplingParams,
        table: Option<&TokenTable>,
        prompt_len: usize,
    ) -> Result<Self, ParamsError> {
        if let Some(text) = &params.negative_prompt {
            let table = table.ok_or_else(|| ParamsError::no_vocabulary("negative_prompt"))?;
            return Ok(Self::Given(table.encode("negative_prompt", text)?));
        }
        if let Some(ids) = &params.negative_prompt_ids {
            return Ok(Self::Given(ids.clone()));
        }
        require!(
            prompt_len > 0,
            "negative_prompt_ids",
            "not set",
            "set for a guidance_scale with an empty prompt"
        );
        Ok(Self::LastOfPrompt)
    }

    /// The negative prompt's tokens, for a sequence with this prompt.
    pub(crate) fn tokens<'a>(&'a self, prompt: &'a [u32]) -> &'a [u32] {
        match self {
            Self::Given(ids) => ids,
            Self::LastOfPrompt => last_token(prompt),
        }
    }
}

/// The prompt's last token, or nothing if it is empty.
pub(crate) fn last_token(prompt: &[u32]) -> &[u32] {
    &prompt[prompt.len().saturating_sub(1)..]
}
