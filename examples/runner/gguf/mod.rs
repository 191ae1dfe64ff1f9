//! GGUF files, which hold a model's quantised weights together with its sizes, its tokenizer and its chat template.

pub mod identity;
pub mod names;
#[cfg(test)]
mod tests;
pub mod tokenizer;
pub mod writing;

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::quantized::gguf_file::{Content, Value};

use identity::Extended;

/// The header of a GGUF file.
pub struct Gguf {
    path: PathBuf,
    content: Content,
}

impl Gguf {
    /// Reads the header, and checks that the file has all the tensors that it lists.
    pub fn open(path: &Path) -> Result<Self> {
        let content = Content::read(&mut BufReader::new(File::open(path)?))
            .context("it is no GGUF file, or has a type of weights that candle does not read")?;
        let file = Self { path: path.to_owned(), content };
        let parts = file.integer("split.count").unwrap_or(1);
        ensure!(parts <= 1, "it is one of {parts} parts, which must be merged into one file first");

        let ends = file.content.tensor_infos.values().map(|tensor| {
            let blocks = tensor.shape.elem_count() / tensor.ggml_dtype.block_size();
            tensor.offset.saturating_add((blocks * tensor.ggml_dtype.type_size()) as u64)
        });
        let needed = file.content.tensor_data_offset.saturating_add(ends.max().unwrap_or(0));
        let len = path.metadata()?.len();
        ensure!(
            len >= needed,
            "it is cut short: it has {len} bytes, but its tensors need {needed}"
        );
        Ok(file)
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the header once more, with a reader of the tensors. candle-transformers' models consume both.
    pub fn read_again(&self) -> Result<(Content, Extended)> {
        let content = Content::read(&mut BufReader::new(File::open(&self.path)?))?;
        Ok((content, Extended::new(File::open(&self.path)?)?))
    }

    /// The kind of model, such as `llama`.
    pub fn architecture(&self) -> Result<&str> {
        self.text("general.architecture").context("it has no general.architecture")
    }

    /// Whether the file has a tensor of this name.
    pub fn has_tensor(&self, name: &str) -> bool {
        self.content.tensor_infos.contains_key(name)
    }

    /// The name of the LM head's tensor. A model whose embeddings are tied has none of its own.
    pub fn head_name(&self) -> &'static str {
        if self.has_tensor(names::OUTPUT) { names::OUTPUT } else { names::EMBEDDING }
    }

    /// The width of the logits, and that of a hidden state.
    pub fn head_shape(&self) -> Result<(usize, usize)> {
        let head = self.content.tensor_infos.get(self.head_name());
        Ok(head.with_context(|| format!("it has no {}", names::EMBEDDING))?.shape.dims2()?)
    }

    /// One of the architecture's own sizes, such as `context_length`.
    pub fn size(&self, name: &str) -> Result<usize> {
        let key = format!("{}.{name}", self.architecture()?);
        let size = self.integer(&key).filter(|&size| size > 0);
        Ok(size.with_context(|| format!("its {key} is missing, or is no positive integer"))?
            as usize)
    }

    /// One of the architecture's own floats, such as `rope.freq_base`.
    pub fn float(&self, name: &str) -> Option<f32> {
        self.value(&format!("{}.{name}", self.architecture().ok()?))?.to_f32().ok()
    }

    /// The text under `key`.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.value(key)?.to_string().ok().map(String::as_str)
    }

    /// The number under `key`, if it is an integer that is not negative.
    pub fn integer(&self, key: &str) -> Option<u64> {
        integer_of(self.value(key)?)
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self.value(key)?.to_bool().ok()
    }

    /// The list under `key`, if `read` takes each of its items.
    fn list<'a, T>(&'a self, key: &str, read: impl Fn(&'a Value) -> Option<T>) -> Option<Vec<T>> {
        self.value(key)?.to_vec().ok()?.iter().map(read).collect()
    }

    fn value(&self, key: &str) -> Option<&Value> {
        self.content.metadata.get(key)
    }
}

/// Writers differ in which type of integer they use for a key.
fn integer_of(value: &Value) -> Option<u64> {
    value.to_u64().ok().or_else(|| value.to_i32().ok()?.try_into().ok())
}
