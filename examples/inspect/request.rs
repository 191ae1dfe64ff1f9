//! Reading one line of the input.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use runner::files::read_text;
use runner::logits_file;
use sampling_engine::{
    Dialect, Layer, Parsed, RowEdits, Sampler, SamplingParams, SamplingPath, Sequence, Warning,
    filters, watermark,
};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

const MAX_DRAWS: u32 = 1_000_000;

#[derive(Deserialize)]
struct Settings {
    dialect: Option<String>,
    /// Left as text, for the library to judge.
    params: Option<Box<RawValue>>,
    params_file: Option<PathBuf>,
    /// The layer under these.
    defaults: Option<Box<Settings>>,
}

#[derive(Deserialize)]
struct Line {
    prompt: Option<Vec<u32>>,
    output: Option<Vec<u32>>,
    logits: Option<Value>,
    guidance_logits: Option<Value>,
    /// For a watermark's detector.
    tokens: Option<Vec<u32>>,
    vocab_size: Option<usize>,
    draws: Option<u32>,
}

#[derive(Deserialize)]
struct StoredRow {
    file: PathBuf,
    #[serde(default)]
    row: usize,
}

pub struct Request {
    pub sampler: Sampler,
    pub parsed: Parsed,
    pub sequence: Sequence,
    /// One row, with any padding.
    pub logits: Tensor,
    pub guidance_logits: Option<Tensor>,
    pub draws: Option<u32>,
}

/// What a line asks for.
pub enum Question {
    Draw(Box<Request>),
    /// It needs no sampler, so this is its answer.
    Detection(Value),
}

impl Request {
    pub fn edits(&self) -> RowEdits<'_> {
        self.guidance_logits.iter().fold(RowEdits::default(), |edits, row| edits.unconditional(row))
    }

    pub fn warnings(&self) -> impl Iterator<Item = &Warning> {
        // The sampler here has no model's tool format. That is no fault of a request whose tools the model is free not
        // to call.
        let is_about_format =
            |warning: &&Warning| matches!(warning, Warning::NoEffect { key, .. } if key == "tools");
        let of_sampler = self.sequence.warnings().iter().filter(move |it| !is_about_format(it));
        self.parsed.warnings.iter().chain(of_sampler)
    }
}

/// A sequence that has already produced `output`.
pub fn replay(
    sampler: &Sampler,
    params: &SamplingParams,
    prompt: &[u32],
    output: &[u32],
) -> Result<Sequence> {
    let mut sequence = sampler.sequence(params, prompt)?;
    output.iter().try_for_each(|&token| sequence.push(token))?;
    Ok(sequence)
}

pub struct Loader {
    folder: PathBuf,
    path: SamplingPath,
    dtype: Option<DType>,
    device: Device,
    stored_logits: HashMap<PathBuf, Tensor>,
}

impl Loader {
    pub fn new(folder: &Path, path: SamplingPath, dtype: Option<DType>, device: Device) -> Self {
        Self { folder: folder.to_owned(), path, dtype, device, stored_logits: HashMap::new() }
    }

    /// The line's id, which is there even if the rest is wrong, and its request.
    pub fn read(&mut self, text: &str, line_number: usize) -> (Value, Result<Question>) {
        #[derive(Deserialize)]
        struct Named {
            id: Value,
        }

        let id = serde_json::from_str(text).map_or(Value::Null, |named: Named| named.id);
        (id, self.question(text, line_number))
    }

    fn question(&mut self, text: &str, line_number: usize) -> Result<Question> {
        let unread = || format!("line {line_number} is not a request");
        let line: Line = serde_json::from_str(text).with_context(unread)?;
        let parsed = self.layer(serde_json::from_str(text).with_context(unread)?)?.resolve()?;
        let Some(tokens) = &line.tokens else {
            return Ok(Question::Draw(self.request(line, parsed)?.into()));
        };
        let width = line.vocab_size.context("a line with tokens must have a vocab_size")?;
        let mut verdict =
            runner::answer::detection(&watermark::detect(&parsed.params, tokens, width)?);
        verdict["warnings"] = parsed.warnings.iter().map(ToString::to_string).collect();
        Ok(Question::Detection(verdict))
    }

    fn layer(&self, settings: Settings) -> Result<Layer> {
        let dialect: Dialect =
            settings.dialect.as_deref().map(str::parse).transpose()?.unwrap_or_default();
        let text = match (settings.params, settings.params_file) {
            (Some(_), Some(_)) => bail!("give params or params_file, not both"),
            (Some(params), None) => params.get().to_owned(),
            (None, Some(file)) => read_text(&self.folder.join(file))?,
            (None, None) => String::new(),
        };
        let layer = Layer::parse(&text, dialect)?;
        match settings.defaults {
            Some(defaults) => Ok(layer.over(&self.layer(*defaults).context("in defaults")?)),
            None => Ok(layer),
        }
    }

    fn request(&mut self, line: Line, mut parsed: Parsed) -> Result<Request> {
        // One draw is shown, and these do not change it: it is the first sample's, and has no text.
        (parsed.params.n, parsed.params.best_of, parsed.params.stop) = (None, None, None);
        if let Some(width @ 2..) = parsed.params.beam_width {
            bail!("beam_width is {width}, but must be 1 here, as a beam search draws nothing");
        }
        let draws = line.draws.unwrap_or(0);
        ensure!(draws <= MAX_DRAWS, "draws is {draws}, but must be at most {MAX_DRAWS}");

        let logits = self.row(line.logits.context("missing field `logits`")?)?;
        let guidance_logits = line
            .guidance_logits
            .map(|row| self.row(row))
            .transpose()
            .context("in guidance_logits")?;
        let vocab_size = line.vocab_size.unwrap_or(logits.elem_count());
        // A wrong width or dtype would otherwise fail the whole call, and not this request alone.
        filters::drop_padding(&logits, vocab_size)?;

        let sampler = Sampler::builder(vocab_size).path(self.path).build();
        let (prompt, output) = (line.prompt.unwrap_or_default(), line.output.unwrap_or_default());
        let sequence = replay(&sampler, &parsed.params, &prompt, &output)?;
        Ok(Request { sampler, parsed, sequence, logits, guidance_logits, draws: line.draws })
    }

    fn row(&mut self, logits: Value) -> Result<Tensor> {
        let logits = self.logits(logits)?;
        let logits = logits.to_dtype(self.dtype.unwrap_or(logits.dtype()))?;
        // Uploading a view would copy every row of its file.
        // A GPU cannot hold an empty row, which the sampler will refuse by name.
        let device = if logits.elem_count() == 0 { &Device::Cpu } else { &self.device };
        Ok(logits.force_contiguous()?.to_device(device)?)
    }

    fn logits(&mut self, logits: Value) -> Result<Tensor> {
        if let Value::Array(values) = &logits {
            let values: Vec<f32> = values.iter().map(logit).collect::<Result<_>>()?;
            return Ok(Tensor::new(values, &Device::Cpu)?);
        }
        let stored = StoredRow::deserialize(logits)
            .context(r#"logits must be a list, or {"file": …, "row": …}"#)?;
        let matrix = match self.stored_logits.entry(self.folder.join(stored.file)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let matrix = logits_file::read(new.key())?;
                new.insert(matrix)
            }
        };
        let rows = matrix.dim(0)?;
        ensure!(stored.row < rows, "row is {}, but must be below {rows}", stored.row);
        Ok(matrix.get(stored.row)?)
    }
}

fn logit(value: &Value) -> Result<f32> {
    let number = match value {
        Value::String(text) => text.parse().ok(),
        _ => value.as_f64(),
    };
    let number = number.with_context(|| {
        format!(r#"a logit is {value}, but must be a number, "inf", "-inf" or "nan""#)
    })?;
    Ok(number as f32)
}
