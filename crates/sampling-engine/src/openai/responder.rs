//! From the steps of a request's groups to its response, or to the chunks of its stream.

use serde_json::{Value, json};

use super::choice::{Choice, Shared};
use super::echo::{Echo, ScoredPrompt};
use super::model::{ServedModel, now};
use super::prompt::Input;
use super::response::WrittenChoice;
use super::tally::LogprobTally;
use super::{ApiError, Endpoint, Request, Response};
use crate::{
    Completion, Group, GroupStep, ParamsError, RowError, SamplingParams, Sequence, Warning,
};

/// Writes the response to one request. It is made by [`Api::start`](super::Api::start).
///
/// Give it the result of every step of the request's groups, whether that comes from `step_groups`, `verify_groups` or
/// a `wait`. It only reads the groups, so they stay the scheduler's.
#[derive(Clone, Debug)]
pub struct Responder {
    /// The response's id, without the prefix for its endpoint.
    id: String,
    /// When the request was admitted, in seconds since 1970.
    created: u64,
    model: ServedModel,
    form: Form,
    /// The request's own key for its grammar, which is at fault if that grammar fails.
    grammar_key: Option<String>,
    warnings: Vec<Warning>,
    /// Whether anything has been returned to send. The first thing has the warnings.
    has_sent: bool,
    prompts: Vec<PromptAnswers>,
    usage: Usage,
    tally: LogprobTally,
}

/// What a request asks of its response.
#[derive(Clone, Copy, Debug)]
struct Form {
    endpoint: Endpoint,
    is_stream: bool,
    includes_usage: bool,
    echoes: bool,
    only_echoes: bool,
    has_logprobs: bool,
    /// Whether the request has vLLM's `prompt_logprobs`.
    lists_prompt_logprobs: bool,
}

/// The state of the answers to one prompt.
#[derive(Clone, Debug)]
struct PromptAnswers {
    prompt: ScoredPrompt,
    /// What stands before each completion. `None` until the model has read the whole prompt.
    echo: Option<Echo>,
    /// One for each of the request's `n`.
    choices: Vec<Choice>,
    /// The finished choices of a response that is no stream, until those of all the prompts are there.
    written: Vec<WrittenChoice>,
    is_finished: bool,
}

/// The tokens of the prompts that have been answered, and of their completions.
#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    reasoning_tokens: usize,
}

impl Responder {
    /// Starts the response to `request`, whose resolved settings are `params`, and which has these new `groups`.
    pub(super) fn new(
        model: &ServedModel,
        request: Request,
        params: &SamplingParams,
        groups: &[Group],
        grammar_key: Option<String>,
        warnings: Vec<Warning>,
    ) -> Result<Self, ParamsError> {
        let form = Form {
            endpoint: request.endpoint,
            is_stream: request.stream,
            includes_usage: request.includes_usage,
            echoes: request.body.echoes(),
            only_echoes: request.body.only_echoes(),
            has_logprobs: params.wants_logprobs(),
            lists_prompt_logprobs: request.body.settings.states("prompt_logprobs"),
        };
        let n = params.n.unwrap_or(1);
        let key = if form.lists_prompt_logprobs {
            "prompt_logprobs"
        } else {
            request.body.spellings().key_of("logprobs")
        };
        let mut tally = LogprobTally::new(key, params, model.vocab_size, model.max_held_logprobs);
        // Each choice of a completion repeats its prompt's logprobs.
        let repeats = if form.endpoint == Endpoint::Completions { n } else { 1 };
        let mut prompts = Vec::with_capacity(groups.len());
        for (input, first) in request.inputs.into_iter().zip(groups.iter().flat_map(Group::running))
        {
            let text = if let Input::Text(text) = input { Some(text) } else { None };
            tally.add(first.prompt().len().saturating_mul(repeats), 0)?;
            let first_index = prompts.len() * n;
            prompts.push(PromptAnswers {
                prompt: ScoredPrompt::new(first.prompt().to_vec(), text),
                echo: None,
                choices: (first_index..first_index + n).map(Choice::new).collect(),
                written: Vec::new(),
                is_finished: false,
            });
        }
        Ok(Self {
            id: format!("{:024x}", rand::random::<u128>() >> 32),
            created: now(),
            model: model.clone(),
            form,
            grammar_key,
            warnings,
            has_sent: false,
            prompts,
            usage: Usage::default(),
            tally,
        })
    }

    /// Replaces the random part of the response's id, and of the ids that are made up for its calls.
    #[must_use]
    pub fn with_id(mut self, id: impl ToString) -> Self {
        self.id = id.to_string();
        self
    }

    /// Whether the response is a stream of chunks.
    pub fn is_stream(&self) -> bool {
        self.form.is_stream
    }

    /// What in the request has no effect. The response, or a stream's first chunk, lists these under `warnings`.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// Whether all of the response has been returned. A stream then ends with the event `[DONE]`.
    pub fn is_finished(&self) -> bool {
        self.prompts.iter().all(|answers| answers.is_finished)
    }

    /// Takes the result of one `step` of `group`, which is the request's group with the index `prompt`, and returns what
    /// there is to send now. For a stream, that is any number of chunks. Otherwise it is nothing until the last step,
    /// and then the whole response.
    ///
    /// A beam search, or `best_of` above `n`, has no chunks until its group has finished.
    ///
    /// # Errors
    ///
    /// An error ends the request. It means that the step has failed, that the response has grown past
    /// [`max_held_logprobs`](super::Api::max_held_logprobs), that a sequence has been truncated or given a new
    /// prompt after some of it was sent, or that the request has no such prompt.
    pub fn read(
        &mut self,
        prompt: usize,
        group: &Group,
        step: Result<GroupStep, RowError>,
    ) -> Result<Vec<Response>, ApiError> {
        let step = step.map_err(|error| self.explain(error))?;
        let count = self.prompts.len();
        let Some(answers) = self.prompts.get_mut(prompt) else {
            return Err(ApiError::new(
                500,
                format!("the prompt's index is {prompt}, but must be below {count}"),
            ));
        };
        if answers.is_finished {
            return Ok(Vec::new());
        }
        answers.prompt.add(step.prompt_logprobs);
        let streams_now = self.form.is_stream && group.can_stream();
        if !streams_now {
            // Which tokens a beam search or `best_of` will return is not known yet, so each choice counts as getting one.
            let new_tokens =
                if group.can_stream() { step.samples.len() } else { answers.choices.len() };
            let has_drawn = group.running().all(|sequence| !sequence.output().is_empty());
            self.tally.add(0, if has_drawn { new_tokens } else { 0 })?;
        }
        let has_news = streams_now && !step.samples.is_empty();
        if !has_news && !group.is_finished() {
            return Ok(Vec::new());
        }

        let shared = Shared {
            id: &self.id,
            vocabulary: &*self.model.table.vocabulary,
            has_logprobs: self.form.has_logprobs,
            only_echoes: self.form.only_echoes,
        };
        let choices = answers.write(group, self.form, shared)?;
        if group.is_finished() {
            answers.is_finished = true;
            self.usage.add(
                &answers.prompt,
                if self.form.only_echoes { &[] } else { group.completions() },
            );
        }
        if self.form.is_stream {
            return Ok(self.chunks(choices));
        }
        answers.written = choices;
        Ok(if self.is_finished() { vec![self.response()] } else { Vec::new() })
    }

    /// Converts the error of a step, and names the request's grammar if that has failed.
    fn explain(&self, error: RowError) -> ApiError {
        let param =
            self.grammar_key.clone().filter(|_| matches!(error, RowError::Constraint { .. }));
        ApiError { param, ..error.into() }
    }

    /// Makes a chunk of each of `choices`, and one with the usage if the stream has ended and asks for that.
    fn chunks(&mut self, choices: Vec<WrittenChoice>) -> Vec<Response> {
        let mut chunks: Vec<Response> =
            choices.into_iter().map(|choice| self.envelope(vec![choice])).collect();
        if self.form.includes_usage {
            for chunk in &mut chunks {
                chunk.usage = Some(Value::Null);
            }
            if self.is_finished() {
                let mut last = self.envelope(Vec::new());
                last.usage = Some(self.usage.to_json());
                chunks.push(last);
            }
        }
        chunks
    }

    /// The whole response, once every prompt's choices have been written.
    fn response(&mut self) -> Response {
        let choices =
            self.prompts.iter_mut().flat_map(|answers| answers.written.drain(..)).collect();
        let mut response = self.envelope(choices);
        response.usage = Some(self.usage.to_json());
        // vLLM has a chat's `prompt_logprobs` here, and a completion's in each choice.
        if self.form.lists_prompt_logprobs && self.form.endpoint == Endpoint::Chat {
            response.prompt_logprobs =
                self.prompts[0].prompt.to_vllm(&*self.model.table.vocabulary);
        }
        response
    }

    /// Puts the keys that a response and each chunk have around `choices`.
    fn envelope(&mut self, choices: Vec<WrittenChoice>) -> Response {
        let (prefix, object) = match (self.form.endpoint, self.form.is_stream) {
            (Endpoint::Chat, false) => ("chatcmpl", "chat.completion"),
            (Endpoint::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            (Endpoint::Completions, _) => ("cmpl", "text_completion"),
        };
        let warnings = if self.has_sent { &[][..] } else { &self.warnings };
        self.has_sent = true;
        Response {
            id: format!("{prefix}-{}", self.id),
            object,
            created: self.created,
            model: self.model.name.clone(),
            choices,
            usage: None,
            prompt_logprobs: None,
            warnings: warnings.iter().map(ToString::to_string).collect(),
        }
    }
}

impl PromptAnswers {
    /// Writes all that is new of each choice. The model has read the whole prompt by now.
    fn write(
        &mut self,
        group: &Group,
        form: Form,
        shared: Shared<'_>,
    ) -> Result<Vec<WrittenChoice>, ApiError> {
        let echo = self.echo.get_or_insert_with(|| {
            if form.echoes {
                self.prompt.echo(form.has_logprobs, shared.vocabulary)
            } else {
                Echo::default()
            }
        });
        let mut written = Vec::new();
        for (number, choice) in self.choices.iter_mut().enumerate() {
            let Some(sequence) = sequence_of_choice(group, number).filter(|_| !choice.is_finished)
            else {
                continue;
            };
            if !choice.is_start_of(sequence) {
                return Err(ApiError::new(
                    500,
                    "the sequence has lost tokens that its stream has already sent",
                ));
            }
            match form.endpoint {
                Endpoint::Chat if form.is_stream => {
                    written.extend(choice.next_deltas(sequence, shared))
                }
                Endpoint::Chat => written.push(choice.whole_message(sequence, shared)),
                Endpoint::Completions => written.extend(choice.next_text(sequence, echo, shared)),
            }
        }
        if form.lists_prompt_logprobs && form.endpoint == Endpoint::Completions {
            for choice in &mut written {
                choice.prompt_logprobs = self.prompt.to_vllm(shared.vocabulary);
            }
        }
        Ok(written)
    }
}

/// The sequence of the group's choice with this number. A beam search can have fewer than `n`.
fn sequence_of_choice(group: &Group, number: usize) -> Option<&Sequence> {
    if group.can_stream() {
        group.sample(number)
    } else {
        group.completions().get(number).map(Completion::sequence)
    }
}

impl Usage {
    /// Counts one prompt with its `completions`.
    fn add(&mut self, prompt: &ScoredPrompt, completions: &[Completion]) {
        self.prompt_tokens += prompt.token_count();
        for sequence in completions.iter().map(Completion::sequence) {
            self.completion_tokens += sequence.output().len();
            self.reasoning_tokens += sequence.thinking_tokens();
        }
    }

    fn to_json(self) -> Value {
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        })
    }
}
