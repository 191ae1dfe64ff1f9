//! A model with its tokenizer, chat template and default settings.

use std::sync::Arc;

use anyhow::{Context, Error, Result, bail, ensure};
use candle_core::{DType, Device};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use sampling_engine::openai::Prompt;
use sampling_engine::{
    Layer, Parsed, Sampler, SamplerBuilder, SamplingParams, TokenizerVocabulary, ToolFormat,
};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::chat::ChatTemplate;
use crate::flags::FloatType;
use crate::llama::Llama;
use crate::network::{Body, Network};
use crate::source::Source;

/// The limit on an output whose settings have none.
pub const DEFAULT_MAX_TOKENS: usize = 256;

/// Which model to run, and how.
#[derive(Clone, Debug, Args)]
pub struct ModelFlags {
    /// A Hugging Face name, a folder, or a GGUF file: on disk, or as owner/model/file.gguf
    #[arg(long, value_name = "ID|DIR|FILE", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Give the prompts to the model as they are, with no chat template
    #[arg(long)]
    raw: bool,
    /// The type to compute in
    #[arg(long, default_value = "f32")]
    dtype: FloatType,
    /// Run on the CPU even if candle was built for a GPU
    #[arg(long)]
    cpu: bool,
    /// How the model writes tool calls [default: as its chat template shows, or else hermes]
    #[arg(long, value_name = "NAME", value_parser = tool_format_parser())]
    tool_format: Option<ToolFormat>,
}

/// Takes the names of the built-in formats, and lists them in `--help`.
fn tool_format_parser() -> impl TypedValueParser<Value = ToolFormat> {
    PossibleValuesParser::new(ToolFormat::NAMES).try_map(|name| name.parse::<ToolFormat>())
}

impl ModelFlags {
    /// The same flags for another model.
    pub fn for_model(&self, model: &str) -> Self {
        Self { model: model.to_owned(), ..self.clone() }
    }
}

/// The GPU that the build is for, unless it is missing or the CPU is asked for.
pub fn device(is_cpu_forced: bool) -> Device {
    let opened = match is_cpu_forced {
        true => Ok(Device::Cpu),
        false if candle_core::utils::cuda_is_available() => Device::new_cuda(0),
        false => Device::metal_if_available(0),
    };
    opened.unwrap_or_else(|error| {
        eprintln!("warning: running on the CPU, as the GPU cannot be opened: {error}");
        Device::Cpu
    })
}

/// Everything needed to go from text to logits and back.
pub struct Model {
    /// The network.
    pub network: Network,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    /// The same tokenizer, for the sampler's text parameters.
    pub vocabulary: Arc<TokenizerVocabulary>,
    /// The settings that the model's files ask for.
    pub defaults: Layer,
    /// The number of tokens that have text. The logits may be padded past it.
    pub vocab_size: usize,
    /// As the flag gave it.
    pub name: String,
    /// The width of the logits.
    columns: usize,
    template: Option<ChatTemplate>,
    /// The format that `--tool-format` names, which wins over the template's.
    tool_format: Option<ToolFormat>,
}

impl Model {
    /// Loads the model, checking its architecture before fetching any weights.
    pub fn load(flags: &ModelFlags) -> Result<Self> {
        Self::load_with(flags, false)
    }

    /// As [`load`](Self::load). If it `wants_head`, a model on the CPU that can give its hidden states gets a
    /// [`Head`](sampling_engine::Head).
    pub fn load_with(flags: &ModelFlags, wants_head: bool) -> Result<Self> {
        let (device, dtype) = (device(flags.cpu), DType::from(flags.dtype));
        ensure!(
            !(device.is_cpu() && dtype == DType::BF16),
            "--dtype is bf16, but must be f32 or f16 on the CPU, where candle cannot multiply bf16 matrices"
        );
        let source = Source::open(&flags.model)?;
        let tokenizer_json = source.tokenizer_json()?;
        let tokenizer = tokenizer_of(&tokenizer_json)?;
        let template = if flags.raw { None } else { source.template()? };
        if template.is_none() && !flags.raw {
            eprintln!(
                "note: {} has no chat template, so prompts are used as they are",
                flags.model
            );
        }
        let last_id = tokenizer.get_vocab(true).into_values().max().unwrap_or(0);
        Ok(Self {
            vocab_size: source.columns.min(last_id as usize + 1),
            name: flags.model.clone(),
            columns: source.columns,
            tool_format: flags.tool_format.clone(),
            vocabulary: Arc::new(TokenizerVocabulary::from_json(tokenizer_json)?),
            defaults: source.defaults()?,
            network: source
                .network(dtype, &device, wants_head && device.is_cpu())
                .with_context(|| format!("cannot load {}", flags.model))?,
            tokenizer,
            template,
        })
    }

    /// The runner's own Llama, for a program that takes tokens back from its cache or divides its LM head.
    pub fn llama(&self) -> Result<&Llama> {
        match &self.network.body {
            Body::Llama(llama) => Ok(llama),
            Body::Stock(_) => {
                bail!("this program needs a Llama in safetensors files, which {} is not", self.name)
            }
        }
    }

    /// The start of a sampler with this model's vocabulary, context, tool format and thinking markers.
    pub fn sampler(&self) -> SamplerBuilder {
        let mut builder = Sampler::builder(self.vocab_size)
            .vocabulary(self.vocabulary.clone())
            .padded_vocab_size(self.columns)
            .context_length(self.network.context_length)
            .tool_format(ToolFormat::HERMES);
        if let Some(template) = &self.template {
            builder = builder.chat_template(template.source());
        }
        if let Some(format) = &self.tool_format {
            builder = builder.tool_format(format.clone());
        }
        builder
    }

    /// A request's settings over the model's, with a limit on its length if neither has one.
    pub fn resolve(&self, settings: Layer) -> Result<Parsed> {
        let settings = settings.over(&self.defaults);
        let parsed = settings.clone().resolve()?;
        if parsed.params.max_tokens.or(parsed.params.max_total_tokens).is_some() {
            return Ok(parsed);
        }
        let limit = SamplingParams::builder().max_tokens(DEFAULT_MAX_TOKENS).build()?;
        Ok(Layer::from(limit).over(&settings).resolve()?)
    }

    /// Whether it can be given messages.
    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// A user's message as tokens, inside the chat template if there is one.
    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        match self.template {
            Some(_) => self.encode_chat(&json!([{"role": "user", "content": prompt}]), None),
            None => self.encode_text(prompt),
        }
    }

    /// A list of messages as tokens, with the tools that the model may call.
    pub fn encode_chat(&self, messages: &Value, tools: Option<&Value>) -> Result<Vec<u32>> {
        let messages = messages.as_array().map_or(&[][..], Vec::as_slice);
        self.checked(self.encode_prompt(Prompt::Chat { messages, tools })?)
    }

    /// A text to continue, as tokens.
    pub fn encode_text(&self, text: &str) -> Result<Vec<u32>> {
        self.checked(self.encode_prompt(Prompt::Text(text))?)
    }

    /// A text or a conversation as tokens, however many they are.
    pub fn encode_prompt(&self, prompt: Prompt<'_>) -> Result<Vec<u32>> {
        let encoding = match prompt {
            Prompt::Text(text) => self.tokenizer.encode(text, true),
            Prompt::Chat { messages, tools } => {
                let template = self
                    .template
                    .as_ref()
                    .context("messages need a chat template, and none is in use")?;
                // The template writes the special tokens itself.
                self.tokenizer.encode(template.render(&messages.into(), tools)?, false)
            }
        };
        Ok(encoding.map_err(Error::from_boxed)?.get_ids().to_vec())
    }

    /// Refuses a prompt that the model cannot read.
    pub fn checked(&self, tokens: Vec<u32>) -> Result<Vec<u32>> {
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= self.vocab_size) {
            bail!("the prompt has token id {id}, but ids must be below {}", self.vocab_size);
        }
        let context = self.network.context_length;
        ensure!(
            (1..context).contains(&tokens.len()),
            "the prompt has {} tokens, but must have from 1 to {} for this model",
            tokens.len(),
            context.saturating_sub(1),
        );
        Ok(tokens)
    }
}

/// The tokenizer that a `tokenizer.json` describes, but without any padding or truncation.
pub fn tokenizer_of(json: &str) -> Result<Tokenizer> {
    let mut tokenizer = Tokenizer::from_bytes(json)
        .map_err(Error::from_boxed)
        .context("cannot load the tokenizer")?;
    // Some files keep the truncation and padding that they were trained with.
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
    Ok(tokenizer)
}
