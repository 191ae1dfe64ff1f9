//! One model's files on the Hugging Face Hub. `hf-hub` downloads them into the cache that the Hub's other clients use.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientBuilder, HFError, HFRepository, HFResult, RepoTypeModel};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tokio::runtime::Runtime;

#[cfg(test)]
mod tests;

/// How long a download can go without a byte, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const DEFAULT_PATIENCE_IN_SECONDS: u64 = 300;

/// What came of looking for a file.
#[derive(Debug, PartialEq)]
pub enum Lookup {
    /// It is in the cache, at this path.
    Found(PathBuf),
    /// The model has no such file.
    Absent,
    /// The cache knows nothing of it, and for this reason the Hub could not be asked.
    Unknown(String),
}

/// A model on the Hub.
pub struct Hub {
    repository: HFRepository<RepoTypeModel>,
    runtime: Runtime,
    /// The file in the cache that names the commit which was `main` when the model was first downloaded.
    commit_file: PathBuf,
    is_offline: bool,
    /// How long a download can go without a byte. `hf-hub` itself would wait for ever.
    patience: Duration,
}

impl Hub {
    /// Follows the Hub's own variables. `hf-hub` reads all but the two that are read here.
    pub fn from_env(owner: &str, model: &str) -> Result<Self> {
        let offline = env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        let seconds = match env::var("HF_HUB_DOWNLOAD_TIMEOUT") {
            Ok(text) => text.parse().ok().filter(|&seconds| seconds > 0).with_context(|| {
                format!("HF_HUB_DOWNLOAD_TIMEOUT is {text:?}; it must be a whole number of seconds, 1 or more")
            })?,
            Err(_) => DEFAULT_PATIENCE_IN_SECONDS,
        };
        Ok(Self {
            is_offline: ["1", "on", "yes", "true"].contains(&offline.as_str()),
            patience: Duration::from_secs(seconds),
            ..Self::new(HFClientBuilder::new(), owner, model)?
        })
    }

    fn new(client: HFClientBuilder, owner: &str, model: &str) -> Result<Self> {
        let client = client.build().context("cannot make the Hub's client; check HF_ENDPOINT")?;
        Ok(Self {
            repository: client.model(owner, model),
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            commit_file: client.cache_dir().join(format!("models--{owner}--{model}/refs/main")),
            is_offline: false,
            patience: Duration::from_secs(DEFAULT_PATIENCE_IN_SECONDS),
        })
    }

    /// Looks in the cache, and only then on the Hub. The first file that is downloaded fixes the commit of all the others.
    pub fn fetch(&self, file: &str) -> Result<Lookup> {
        // A model's own index names its shards, and must not reach outside the cache.
        let is_inside =
            Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside, "{file:?} is not a path inside the model");

        let cached = self.repository.download_file().filename(file).local_files_only(true);
        let answer = match self.runtime.block_on(cached.send()) {
            Err(HFError::LocalEntryNotFound { .. }) if self.is_offline => {
                return Ok(Lookup::Unknown("HF_HUB_OFFLINE is set".to_owned()));
            }
            Err(HFError::LocalEntryNotFound { .. }) => {
                self.runtime.block_on(self.download(file))?
            }
            answer => answer,
        };
        match answer {
            Ok(path) => Ok(Lookup::Found(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(Lookup::Absent),
            Err(HFError::Request { source, .. }) if source.is_connect() => {
                let cause = anyhow::Error::from(source).root_cause().to_string();
                Ok(Lookup::Unknown(format!("the Hub cannot be reached ({cause})")))
            }
            Err(HFError::AuthRequired { context } | HFError::Forbidden { context }) => bail!(
                "the Hub answered {}: check the name, and for a gated model set HF_TOKEN",
                context.status
            ),
            Err(HFError::RateLimited { context, .. } | HFError::Http { context }) => bail!(
                "the Hub answered {}; HF_HUB_OFFLINE=1 runs a model from the cache",
                context.status
            ),
            Err(error) => Err(error.into()),
        }
    }

    /// Returns `hf-hub`'s answer, or an error if the download stalled or brought something other than the file.
    async fn download(&self, file: &str) -> Result<HFResult<PathBuf>> {
        let commit = fs::read_to_string(&self.commit_file).ok();
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = ProgressBar::no_length().with_style(style);
        let request = self
            .repository
            .download_file()
            .filename(file)
            .maybe_revision(commit.as_deref().map(str::trim))
            .progress(Display { file: file.to_owned(), bar: bar.clone() });

        let mut download = std::pin::pin!(request.send());
        let answer = loop {
            let bytes = bar.position();
            if let Ok(answer) = tokio::time::timeout(self.patience, &mut download).await {
                break answer;
            }
            ensure!(bar.position() != bytes, "the Hub has sent nothing for {:?}", self.patience);
        };
        if let (Ok(path), Some(expected)) = (&answer, bar.length()) {
            discard_unless_whole(path, expected)?;
        }
        Ok(answer)
    }
}

/// `hf-hub` 1.0 does not look at the status of the answer that brings a file, so it would keep an error page in the
/// cache for ever, under the file's name.
fn discard_unless_whole(path: &Path, expected: u64) -> Result<()> {
    let found = fs::metadata(path)?.len();
    if found != expected {
        // The path is a link to the contents. `hf-hub` takes a link to nothing for a file that is not cached.
        fs::remove_file(fs::canonicalize(path)?)?;
        bail!("the Hub sent {found} bytes in place of the file's {expected}; try again");
    }
    Ok(())
}

/// Shows a download's progress on standard error.
struct Display {
    file: String,
    bar: ProgressBar,
}

impl ProgressHandler for Display {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            // A size of 0 stands for one that the Hub did not give.
            DownloadEvent::Start { total_bytes: 0, .. } => eprintln!("downloading {}", self.file),
            DownloadEvent::Start { total_bytes, .. } => {
                // The line is for logs, where the bar is not drawn.
                eprintln!("downloading {} ({})", self.file, HumanBytes(*total_bytes));
                self.bar.set_length(*total_bytes);
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.bar.set_position(file.bytes_completed));
            }
            // With one file at a time, this repeats that file's progress.
            DownloadEvent::AggregateProgress { .. } => {}
            DownloadEvent::Complete => self.bar.finish_and_clear(),
        }
    }
}
