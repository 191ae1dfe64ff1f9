//! A model's files, from a folder or the Hugging Face Hub.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device, Tensor};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::hub::{Hub, Lookup};

/// Where a model's files come from.
pub struct ModelFiles {
    name: String,
    /// `None` if `name` is a folder.
    hub: Option<Hub>,
}

impl ModelFiles {
    /// `name` is a folder if one exists, and otherwise a Hub name such as `owner/model`.
    pub fn open(name: &str) -> Result<Self> {
        let hub = match name.split_once('/') {
            _ if Path::new(name).is_dir() => None,
            Some((owner, model)) if is_hub_part(owner) && is_hub_part(model) => {
                Some(Hub::from_env(owner, model)?)
            }
            _ => bail!(
                "the model {name:?} is neither a folder nor a Hub name of the form owner/model"
            ),
        };
        Ok(Self { name: name.to_owned(), hub })
    }

    /// Returns the files beside the one that `name` names, and that file's local path. `name` is a path if that file
    /// exists, and otherwise a Hub name with a file, such as `owner/model/file.gguf`.
    pub fn open_file(name: &str) -> Result<(Self, PathBuf)> {
        let path = Path::new(name);
        if path.is_file() {
            let folder = path.parent().unwrap_or(Path::new("")).display().to_string();
            return Ok((Self { name: folder, hub: None }, path.to_owned()));
        }
        match name.splitn(3, '/').collect::<Vec<_>>()[..] {
            [owner, model, file] if is_hub_part(owner) && is_hub_part(model) => {
                let files = Self::open(&format!("{owner}/{model}"))?;
                let path = files.require(file).with_context(|| {
                    format!("{name} is no file here, so it is taken for a Hub name")
                })?;
                Ok((files, path))
            }
            _ => bail!(
                "the model {name:?} is neither a file nor a Hub name of the form owner/model/file.gguf"
            ),
        }
    }

    /// The local path of a file that must exist, downloaded if need be.
    pub fn require(&self, file: &str) -> Result<PathBuf> {
        match self.fetch(file)? {
            Lookup::Found(path) => Ok(path),
            Lookup::Absent if self.hub.is_some() => bail!(
                "found no {file} in {}: check the name, or if the file is newer than your cached copy of the model, delete that copy",
                self.name
            ),
            Lookup::Absent => bail!("found no {file} in {}", self.name),
            Lookup::Unknown(reason) => bail!("{file} of {} is not cached, and {reason}", self.name),
        }
    }

    /// As [`require`](Self::require), but `None` if the model has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match self.fetch(file)? {
            Lookup::Found(path) => return Ok(Some(path)),
            Lookup::Absent => {}
            // Not every client records that a file is absent, and a cached model should still run.
            Lookup::Unknown(reason) => {
                eprintln!("warning: {reason}; assuming that {} has no {file}", self.name);
            }
        }
        Ok(None)
    }

    fn fetch(&self, file: &str) -> Result<Lookup> {
        let Some(hub) = &self.hub else {
            let path = Path::new(&self.name).join(file);
            return Ok(if path.is_file() { Lookup::Found(path) } else { Lookup::Absent });
        };
        hub.fetch(file).with_context(|| format!("cannot download {file} of {}", self.name))
    }

    /// The text of `file`, if the model has it.
    pub fn text(&self, file: &str) -> Result<Option<String>> {
        self.find(file)?.as_deref().map(read_text).transpose()
    }

    /// The JSON in `file`, if the model has it.
    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        self.find(file)?.as_deref().map(read_json).transpose()
    }

    /// The model's safetensors by their names, from one file or from shards.
    pub fn weights(&self, dtype: DType, device: &Device) -> Result<HashMap<String, Tensor>> {
        #[derive(Deserialize)]
        struct ShardIndex {
            weight_map: HashMap<String, String>,
        }

        let paths = match self.find("model.safetensors")? {
            Some(path) => vec![path],
            None => {
                let index: Option<ShardIndex> = self.json("model.safetensors.index.json")?;
                let index = index.context(
                    "the model has neither model.safetensors nor model.safetensors.index.json",
                )?;
                let shards: BTreeSet<String> = index.weight_map.into_values().collect();
                shards.iter().map(|shard| self.require(shard)).collect::<Result<_>>()?
            }
        };
        let mut weights = HashMap::new();
        for path in paths {
            let tensors = candle_core::safetensors::load(&path, device);
            for (name, tensor) in
                tensors.with_context(|| format!("cannot read {}", path.display()))?
            {
                weights.insert(name, tensor.to_dtype(dtype)?);
            }
        }
        Ok(weights)
    }
}

/// Whether a text could be the owner or the model in a Hub name.
fn is_hub_part(part: &str) -> bool {
    part.starts_with(char::is_alphanumeric) && !part.contains('/')
}

/// A file's text, without any byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The JSON in a file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("cannot read {}", path.display()))
}
