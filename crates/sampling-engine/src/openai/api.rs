//! Admitting a request: from its body to its groups.

use sampling_params::{Spellings, range, require};
use serde_json::{Value, json};

use super::model::{ServedModel, now};
use super::prompt::Input;
use super::{ApiError, Endpoint, Prompt, Request, Responder};
use crate::callbacks::contained;
use crate::{
    BoxError, Group, Layer, ParamsError, Parsed, Sampler, SamplingParams, Sequence, Warning,
};

/// No real text has more bytes than this for each of its tokens. A prompt with more than that for each token of the
/// context is refused unread, because a tokenizer takes about a hundred times a text's size in memory.
const MOST_BYTES_PER_TOKEN: usize = 32;

/// This many logprobs take about 200 MB while they are written. It allows 50,000 tokens with 20 alternatives each.
const DEFAULT_MAX_HELD_LOGPROBS: usize = 1 << 20;

/// One model behind OpenAI's API. It holds nothing of any request, so threads can share it.
#[derive(Clone, Debug)]
pub struct Api {
    sampler: Sampler,
    model: ServedModel,
    defaults: Layer,
    default_max_tokens: Option<usize>,
    /// When the API was made, in seconds since 1970.
    created: u64,
}

impl Api {
    /// Serves the model whose tokens `sampler` draws, under the name `model`.
    ///
    /// # Errors
    ///
    /// The sampler has no [vocabulary](crate::SamplerBuilder::vocabulary), so its tokens have no text.
    pub fn new(sampler: Sampler, model: impl Into<String>) -> Result<Self, ParamsError> {
        let table =
            sampler.setup().table.clone().ok_or(ParamsError::no_vocabulary("a response"))?;
        let model = ServedModel {
            name: model.into(),
            table,
            vocab_size: sampler.vocab_size(),
            max_held_logprobs: DEFAULT_MAX_HELD_LOGPROBS,
        };
        Ok(Self {
            sampler,
            model,
            defaults: Layer::default(),
            default_max_tokens: None,
            created: now(),
        })
    }

    /// Puts each request [over](Layer::over) these settings, such as those of the model's `generation_config.json`.
    #[must_use]
    pub fn defaults(mut self, defaults: Layer) -> Self {
        self.defaults = defaults;
        self
    }

    /// Limits an output to this many tokens, if neither its request nor the defaults limit its length. Without this,
    /// only the sampler's `context_length` does.
    #[must_use]
    pub fn default_max_tokens(mut self, max_tokens: usize) -> Self {
        self.default_max_tokens = Some(max_tokens);
        self
    }

    /// Limits the logprobs that a response has to hold at once, counting each token and each of its alternatives. The
    /// default is 2²⁰. A stream holds only those of its prompts, unless it is for a beam search or `best_of`.
    #[must_use]
    pub fn max_held_logprobs(mut self, limit: usize) -> Self {
        self.model.max_held_logprobs = limit;
        self
    }

    /// The sampler that steps the requests' groups.
    pub fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    /// The response of `/v1/models`.
    pub fn models(&self) -> Value {
        let model = json!({"id": self.model.name, "object": "model", "created": self.created, "owned_by": "local"});
        json!({"object": "list", "data": [model]})
    }

    /// Checks `request` against the sampler, and returns its responder and a group for each of its prompts. `encode`
    /// turns a text or a conversation into tokens.
    ///
    /// This call waits for the request's grammar to compile, so that a faulty one is refused before any response has
    /// begun. Make it on another thread than the one that runs the model.
    ///
    /// # Errors
    ///
    /// Each error has the status 400, and names the request's own key:
    ///
    /// - [`Sampler::group`] refuses the settings, or their grammar does not compile.
    /// - `encode` fails, or a prompt is empty, too long for the context, or has an id past the vocabulary.
    /// - The prompts together ask for more samples than the sampler's `max_n`.
    /// - The prompts' own logprobs are past [`max_held_logprobs`](Self::max_held_logprobs).
    /// - A request for a stream has `prompt_logprobs`.
    pub fn start(
        &self,
        request: Request,
        mut encode: impl FnMut(Prompt<'_>) -> Result<Vec<u32>, BoxError>,
    ) -> Result<(Responder, Vec<Group>), ApiError> {
        let spellings = request.body.spellings();
        let refusal = |error: ParamsError| ApiError::from(spellings.in_error(error));
        let Parsed { params, mut warnings, .. } = self.resolve(&request).map_err(refusal)?;

        let tools =
            params.tools.as_ref().and_then(|tools| serde_json::from_str(tools.as_str()).ok());
        let mut groups: Vec<Group> = Vec::with_capacity(request.inputs.len());
        for (index, input) in request.inputs.iter().enumerate() {
            let key = match request.inputs.len() {
                1 => request.endpoint.prompt_key().to_owned(),
                _ => format!("prompt[{index}]"),
            };
            let prompt = self.tokens_of(&key, input, tools.as_ref(), &mut encode)?;
            // The prompts share the compiled settings, so a list of them costs no more memory than `n` samples do.
            let sequence = match groups.first().and_then(|group| group.running().next()) {
                Some(first) => first.for_other_prompt(&prompt),
                None => Sequence::new(self.sampler.setup(), &params, &prompt),
            };
            groups.push(sequence.and_then(Group::new).map_err(refusal)?);
        }

        let grammar_key = grammar_key(&params, spellings);
        for first in groups.iter().take(1).flat_map(Group::running) {
            let of_grammar =
                |error| ApiError { param: grammar_key.clone(), ..ApiError::from(error) };
            first.wait_for_grammar().map_err(of_grammar)?;
            warnings.extend_from_slice(first.warnings());
        }
        Ok((Responder::new(&self.model, request, &params, &groups, grammar_key, warnings)?, groups))
    }

    /// The request's settings over the defaults, with all the warnings that need no compiling.
    fn resolve(&self, request: &Request) -> Result<Parsed, ParamsError> {
        let mut parsed = request.body.settings.clone().over(&self.defaults).resolve()?;
        let Parsed { params, warnings, .. } = &mut parsed;
        if params.max_tokens.is_none() && params.max_total_tokens.is_none() {
            params.max_tokens =
                self.default_max_tokens.map(|limit| limit.max(params.min_tokens.unwrap_or(0)));
        }
        // With only `logprob_token_ids`, the dialect has no count of logprobs to give an echoed prompt.
        if request.body.echoes() && params.wants_logprobs() {
            params.prompt_logprobs.get_or_insert(0.into());
        }
        require!(
            !(request.stream && request.body.settings.states("prompt_logprobs")),
            "prompt_logprobs",
            "set",
            "left out if stream is true; echo with logprobs can be streamed"
        );
        let prompts = request.inputs.len();
        let samples = params.beams().or(params.best_of).or(params.n).unwrap_or(1);
        let most_samples = self.sampler.setup().policy.max_n;
        require!(
            prompts == 1 || prompts.saturating_mul(samples) <= most_samples,
            "prompt",
            format_args!("a list of {prompts}, each with {samples} sample(s)"),
            "short enough for at most {most_samples} samples in all, this sampler's limit"
        );

        // The dialect leaves out the watermark of a model's files, which is no loss if the sampler has one itself.
        if self.sampler.setup().marking.is_some() {
            warnings.retain(|warning| !matches!(warning, Warning::NoEffect { key, .. } if key == "watermarking_config"));
        }
        warnings.extend(request.warnings());
        if request.model.as_ref().is_some_and(|name| *name != self.model.name) {
            warnings.push(Warning::no_effect(
                "model",
                format!("the only model here is {}", self.model.name),
            ));
        }
        for (key, value) in [
            ("return_entropy", params.return_entropy),
            ("return_sampling_mask", params.return_sampling_mask),
        ] {
            if value == Some(true) {
                warnings.push(Warning::no_effect(key, "OpenAI's responses have no place for it"));
            }
        }
        if request.endpoint == Endpoint::Completions && params.tools.is_some() {
            warnings.push(Warning::no_effect("reading tool calls", "a completion has only a text"));
        }
        Ok(parsed)
    }

    /// The tokens of one prompt, which the request has under `key`. It refuses any that the model could not read.
    fn tokens_of(
        &self,
        key: &str,
        input: &Input,
        tools: Option<&Value>,
        encode: &mut impl FnMut(Prompt<'_>) -> Result<Vec<u32>, BoxError>,
    ) -> Result<Vec<u32>, ApiError> {
        let context = self.sampler.setup().policy.context_length;
        let too_long = |length: String| {
            let message = format!(
                "{key} has {length}, but must have fewer tokens than the context length, {context}"
            );
            ApiError { code: Some("context_length_exceeded"), ..ApiError::of_param(key, message) }
        };
        if input.text_len() / MOST_BYTES_PER_TOKEN >= context {
            return Err(too_long(format!("{} bytes", input.text_len())));
        }
        let encoded = contained(|| match input {
            Input::Tokens(tokens) => Ok(tokens.clone()),
            Input::Text(text) => encode(Prompt::Text(text)),
            Input::Messages(messages) => encode(Prompt::Chat { messages, tools }),
        });
        let tokens = encoded.map_err(|message| ApiError::of_param(key, message))?;
        if tokens.len() >= context {
            return Err(too_long(format!("{} tokens", tokens.len())));
        }
        if tokens.is_empty() {
            return Err(ApiError::of_param(
                key,
                format!("{key} has 0 tokens, but must have at least 1"),
            ));
        }
        for &id in &tokens {
            range::check_token("the prompt", id, self.sampler.vocab_size())
                .map_err(|error| ApiError::of_param(key, error))?;
        }
        Ok(tokens)
    }
}

/// The request's own key for the setting that gives it a grammar, if it has one.
fn grammar_key(params: &SamplingParams, spellings: &Spellings) -> Option<String> {
    let of_tools = params.tools.as_ref().map(|_| "tools");
    let name = params.grammars().next().map(|grammar| grammar.field()).or(of_tools)?;
    Some(spellings.key_of(name).to_owned())
}
