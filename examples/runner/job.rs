//! A request to OpenAI's API as work for the [`Engine`](crate::serving::Engine). `serve` and `batch` both run these.

use anyhow::Result;
use sampling_engine::openai::{self, Api, ApiError, Responder, Response};

use crate::model::Model;
use crate::serving::Request;

/// Puts `model` behind OpenAI's API, with the limits for requests from strangers.
pub fn api_of(model: &Model, default_max_tokens: usize) -> Result<Api> {
    let mut builder = model.sampler().untrusted_limits();
    // A watermark in the model's files is the operator's, so no request may lift it.
    let defaults = model.defaults.clone().resolve()?.params;
    if defaults.watermarking_config.is_some() {
        builder = builder.watermark(&defaults)?;
    }
    let api = Api::new(builder.build(), &model.name)?;
    Ok(api.defaults(model.defaults.clone()).default_max_tokens(default_max_tokens))
}

/// A request that has been admitted.
pub struct Job {
    /// The writer of its response.
    pub responder: Responder,
    /// A group with its caches for each of its prompts.
    pub prompts: Vec<Request>,
}

impl Job {
    /// Tokenises the request's prompts and compiles its settings, which can take a while.
    pub fn start(api: &Api, model: &Model, request: openai::Request) -> Result<Self, ApiError> {
        let (responder, groups) = api.start(request, |prompt| Ok(model.encode_prompt(prompt)?))?;
        Ok(Self { responder, prompts: groups.into_iter().map(Request::of).collect() })
    }

    /// What there is to send since the engine's last step: chunks, the whole response, or nothing.
    pub fn news(&mut self) -> Result<Vec<Response>, ApiError> {
        let mut news = Vec::new();
        for (index, prompt) in self.prompts.iter_mut().enumerate() {
            if let Some(step) = prompt.last_step.take() {
                news.extend(self.responder.read(index, &prompt.group, step)?);
            }
        }
        Ok(news)
    }
}
