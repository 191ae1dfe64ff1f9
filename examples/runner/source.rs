//! Where each part of a model comes from: safetensors files with their JSON, or one GGUF file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use sampling_engine::{Dialect, Layer};
use serde_json::{Value, json};

use crate::chat::ChatTemplate;
use crate::files::{ModelFiles, read_json, read_text};
use crate::gguf::Gguf;
use crate::llama::{self, Llama};
use crate::network::{Body, Network, Output};
use crate::stock::{floats, quantized};

/// A model whose architecture is one that the runner has.
pub struct Source {
    /// The model's folder or repository. For a GGUF file, these are the files beside it.
    files: ModelFiles,
    kind: Kind,
    /// The width of the logits.
    pub columns: usize,
    /// One id, a list of ids, or null.
    stop_tokens: Value,
}

enum Kind {
    Llama(Box<llama::Config>),
    Stock(floats::Config),
    Gguf(Gguf),
}

impl Source {
    /// Opens a folder, a Hub name, or a GGUF file in either. It downloads no safetensors.
    pub fn open(name: &str) -> Result<Self> {
        let path = Path::new(name);
        let is_gguf =
            path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
        // Ollama's GGUF files have no extension.
        if path.is_file() || is_gguf && !path.is_dir() {
            let (files, path) = ModelFiles::open_file(name)?;
            return Self::of_gguf(files, &path).with_context(|| format!("cannot run {name}"));
        }
        Self::of_safetensors(ModelFiles::open(name)?).with_context(|| format!("cannot run {name}"))
    }

    fn of_gguf(files: ModelFiles, path: &Path) -> Result<Self> {
        let file = Gguf::open(path)?;
        let (architecture, known) = (file.architecture()?, quantized::ARCHITECTURES);
        ensure!(
            known.contains(&architecture),
            "its architecture is {architecture:?}, but must be one of {known:?}"
        );
        // The models divide by these sizes.
        file.size("attention.head_count")?;
        file.size("attention.head_count_kv")?;
        let (columns, stop_tokens) = (file.head_shape()?.0, json!(file.stop_tokens()));
        Ok(Self { files, kind: Kind::Gguf(file), columns, stop_tokens })
    }

    fn of_safetensors(files: ModelFiles) -> Result<Self> {
        let path = files.require("config.json");
        let config: Value = read_json(&path.context(
            "a model needs a config.json, unless its name ends with that of a GGUF file",
        )?)?;
        let model_type = &config["model_type"];
        let known = [&["llama"][..], &floats::MODEL_TYPES].concat();
        ensure!(
            known.iter().any(|name| model_type == name),
            "its model_type is {model_type}, but must be one of {known:?}"
        );
        ensure!(
            config["quantization_config"].is_null(),
            "it is quantised, but only GGUF files can have quantised weights"
        );
        let columns =
            config["vocab_size"].as_u64().context("its config.json has no vocab_size")? as usize;
        let stop_tokens = config["eos_token_id"].clone();
        let kind = if model_type == "llama" {
            Kind::Llama(Box::new(llama::Config::new(config)?))
        } else {
            Kind::Stock(floats::Config::new(config)?)
        };
        Ok(Self { files, kind, columns, stop_tokens })
    }

    /// The contents of the model's `tokenizer.json`. A GGUF file's own tokenizer comes first.
    pub fn tokenizer_json(&self) -> Result<String> {
        let Kind::Gguf(file) = &self.kind else {
            return read_text(&self.files.require("tokenizer.json")?);
        };
        match file.tokenizer() {
            Ok(tokenizer) => Ok(tokenizer.to_string()),
            Err(why) => self.files.text("tokenizer.json")?.with_context(|| {
                format!("{} needs a tokenizer.json beside it, because {why}", file.path().display())
            }),
        }
    }

    /// The model's chat template, if it has one. A GGUF file's own comes first.
    pub fn template(&self) -> Result<Option<ChatTemplate>> {
        if let Kind::Gguf(file) = &self.kind
            && let Some(template) = ChatTemplate::in_gguf(file)
        {
            return Ok(Some(template));
        }
        ChatTemplate::load(&self.files)
    }

    /// `generation_config.json`, over the stop tokens in `config.json` or the GGUF file.
    pub fn defaults(&self) -> Result<Layer> {
        let stop_tokens = json!({"eos_token_id": self.stop_tokens}).to_string();
        let base = Layer::parse(&stop_tokens, Dialect::Hf).context("in the model's stop tokens")?;
        let text = self.files.text("generation_config.json")?.unwrap_or_default();
        Ok(Layer::parse(&text, Dialect::Hf)
            .context("in the model's generation_config.json")?
            .over(&base))
    }

    /// Loads the weights. If it `wants_head`, a model that can give its hidden states gets a [`Head`](sampling_engine::Head).
    pub fn network(self, dtype: DType, device: &Device, wants_head: bool) -> Result<Network> {
        match self.kind {
            Kind::Llama(config) => {
                let llama = Llama::new(&config, self.files.weights(dtype, device)?, dtype, device)?;
                Ok(Network {
                    output: Output::of(llama.head(), wants_head)?,
                    context_length: llama.context_length(),
                    body: Body::Llama(llama),
                    device: device.clone(),
                })
            }
            Kind::Stock(config) => {
                floats::load(&config, self.files.weights(dtype, device)?, dtype, device, wants_head)
            }
            Kind::Gguf(file) => {
                ensure!(
                    dtype == DType::F32,
                    "--dtype is {}, but must be f32 for a GGUF file",
                    dtype.as_str()
                );
                quantized::load(&file, device, wants_head)
            }
        }
    }
}
