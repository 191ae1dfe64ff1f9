//! The second row of a sequence under classifier-free guidance.

use super::{Role, Sequence};

impl Sequence {
    /// With a `guidance_scale`, the model must also read the negative prompt and then the output, with a cache of
    /// their own. This is how many tokens that is.
    pub fn unconditional_position(&self) -> Option<usize> {
        self.guidance_scale().map(|_| self.negative_prompt().len() + self.output().len())
    }

    /// Those tokens, from `start` on.
    pub fn unconditional_tokens_from(&self, start: usize) -> Vec<u32> {
        let prompt = self.negative_prompt();
        let output = self.output().get(start.saturating_sub(prompt.len())..).unwrap_or_default();
        [prompt.get(start..).unwrap_or_default(), output].concat()
    }

    /// A draft is only a guess, and needs none.
    pub(crate) fn guidance_scale(&self) -> Option<f32> {
        self.params()
            .guidance_scale
            .filter(|&scale| scale != 1.0 && matches!(self.role, Role::Output))
    }

    fn negative_prompt(&self) -> &[u32] {
        self.request
            .negative_prompt
            .as_deref()
            .unwrap_or(&self.prompt()[self.prompt().len().saturating_sub(1)..])
    }
}
