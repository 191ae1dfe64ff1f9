//! A model's files, from a folder or the Hugging Face Hub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::de::DeserializeOwned;

/// Where a model's files come from.
pub struct ModelFiles {
    name: String,
    /// `None` if `name` is a folder.
    repository: Option<HFRepositorySync<RepoTypeModel>>,
}

impl ModelFiles {
    /// `name` is a folder if one exists, and otherwise a Hub name such as `owner/model`.
    pub fn open(name: &str) -> Result<Self> {
        let is_hub_part =
            |part: &str| part.starts_with(char::is_alphanumeric) && !part.contains('/');
        let repository = match name.split_once('/') {
            _ if Path::new(name).is_dir() => None,
            Some((owner, model)) if is_hub_part(owner) && is_hub_part(model) => {
                Some(HFClientSync::new()?.model(owner, model))
            }
            _ => bail!(
                "the model {name:?} is neither a folder nor a Hub name of the form owner/model"
            ),
        };
        Ok(Self { name: name.to_owned(), repository })
    }

    /// The local path of a file that must exist, downloaded if need be.
    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.fetch(file)?.with_context(|| format!("found no {file} in {}", self.name))
    }

    /// As [`require`](Self::require), but `None` if the model has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match self.fetch(file) {
            // The cache does not always record that a file is absent, and a cached model should
            // still run offline.
            Err(error) if matches!(error.downcast_ref(), Some(HFError::Request { .. })) => {
                eprintln!(
                    "warning: cannot reach the Hub; assuming that {} has no {file}",
                    self.name
                );
                Ok(None)
            }
            found => found,
        }
    }

    fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        let Some(repository) = &self.repository else {
            return Ok(Some(Path::new(&self.name).join(file)).filter(|path| path.is_file()));
        };
        let request = || repository.download_file().filename(file);
        let mut found = request().local_files_only(true).send();
        if matches!(found, Err(HFError::LocalEntryNotFound { .. })) {
            let bar = DownloadBar::new(file)?;
            found = request().progress(Progress::new(bar.clone())).send();
            bar.0.finish_and_clear();
        }
        match found {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(error) => {
                Err(error).with_context(|| format!("cannot download {file} of {}", self.name))
            }
        }
    }

    /// The text of `file`, if the model has it.
    pub fn text(&self, file: &str) -> Result<Option<String>> {
        self.find(file)?.as_deref().map(read_text).transpose()
    }

    /// The JSON in `file`, if the model has it.
    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        self.find(file)?.as_deref().map(read_json).transpose()
    }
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

#[derive(Clone)]
struct DownloadBar(ProgressBar);

impl DownloadBar {
    fn new(file: &str) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        Ok(Self(ProgressBar::hidden().with_style(style).with_message(file.to_owned())))
    }
}

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            _ => return,
        };
        // The line is for logs, where the bar is not drawn.
        if done < total && self.0.length().is_none() {
            eprintln!("downloading {} ({})", self.0.message(), HumanBytes(total));
            self.0.set_length(total);
            self.0.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.0.set_position(done);
    }
}
