//! One model's files on the Hugging Face Hub. `hf-hub` downloads them into the cache that the Hub's other clients use.

use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientBuilder, HFError, HFRepository, HFResult, RepoTypeModel};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tokio::runtime::Runtime;

#[cfg(all(test, not(feature = "offline")))]
mod tests;

/// How long a download can go without a byte, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const DEFAULT_PATIENCE_IN_SECONDS: u64 = 300;
const OFFLINE_HINT: &str = "HF_HUB_OFFLINE=1 runs a model from the cache";

/// What came of looking for a file.
#[derive(Debug, PartialEq)]
pub enum Lookup {
    /// The file is in the cache, at this path.
    Found(PathBuf),
    /// The model has no such file.
    Absent,
    /// The cache knows nothing of the file, and for this reason the Hub could not be asked.
    Unknown(String),
}

/// A model on the Hub.
pub struct Hub {
    repository: HFRepository<RepoTypeModel>,
    runtime: Runtime,
    /// The model's folder in the cache.
    folder: PathBuf,
    is_offline: bool,
    /// How long a download can go without a byte. `hf-hub` itself would wait for ever.
    patience: Duration,
}

impl Hub {
    /// Follows the Hub's own variables, most of which `hf-hub` reads by itself.
    pub fn from_env(owner: &str, model: &str) -> Result<Self> {
        check_has_client()?;
        Self::new(HFClientBuilder::new(), owner, model, |name| env::var(name).ok())
    }

    fn new(
        mut client: HFClientBuilder,
        owner: &str,
        model: &str,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        // `hf-hub` does not count an empty variable as unset. With an empty path, it would download into the working folder.
        for name in ["HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT"] {
            ensure!(
                variable(name).as_deref() != Some(""),
                "{name} is empty; unset it, or give it a value"
            );
        }
        // `hf-hub` would leave out a token that ends with a line break.
        if let Some(token) = variable("HF_TOKEN").filter(|token| token.trim() != token) {
            client = client.token(token.trim());
        }
        let seconds = match variable("HF_HUB_DOWNLOAD_TIMEOUT") {
            Some(text) => text.parse().ok().filter(|&seconds| seconds > 0).with_context(|| {
                format!("HF_HUB_DOWNLOAD_TIMEOUT is {text:?}; it must be a whole number of seconds, 1 or more")
            })?,
            None => DEFAULT_PATIENCE_IN_SECONDS,
        };
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();

        let client = client.build().context("cannot make the Hub's client; check HF_ENDPOINT")?;
        Ok(Self {
            repository: client.model(owner, model),
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            folder: client.cache_dir().join(format!("models--{owner}--{model}")),
            is_offline: ["1", "on", "yes", "true"].contains(&offline.as_str()),
            patience: Duration::from_secs(seconds),
        })
    }

    /// Looks in the cache, and only then on the Hub. The first file that is downloaded fixes the commit of all the others.
    pub fn fetch(&self, file: &str) -> Result<Lookup> {
        check_has_client()?;
        // A model's own index names its shards, and must not reach outside the cache.
        let is_inside =
            Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside, "{file:?} is not a path inside the model");

        if let Some(lookup) = self.in_cache(file)? {
            return Ok(lookup);
        }
        if self.is_offline {
            return Ok(Lookup::Unknown("HF_HUB_OFFLINE is set".to_owned()));
        }
        // A cache that cannot be written cannot be locked either, and the Hub can still say that a file is absent.
        let _lock = self.wait_for_other_downloads().ok();
        match self.in_cache(file)? {
            Some(lookup) => Ok(lookup),
            None => self.on_hub(file),
        }
    }

    /// What the cache knows of a file, if anything.
    fn in_cache(&self, file: &str) -> Result<Option<Lookup>> {
        let request = self.repository.download_file().filename(file).local_files_only(true);
        match self.runtime.block_on(request.send()) {
            Ok(path) => Ok(Some(Lookup::Found(path))),
            Err(HFError::EntryNotFound { .. }) => Ok(Some(Lookup::Absent)),
            Err(HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Waits until no other process of these programs is downloading the model, and returns a lock that keeps them out.
    ///
    /// `hf-hub`'s own lock is not enough. It gives up after ten seconds, and a process that gets it in time downloads
    /// the file a second time.
    fn wait_for_other_downloads(&self) -> io::Result<File> {
        let locks = self.folder.with_file_name(".locks");
        let locks = locks.join(self.folder.file_name().unwrap_or_default());
        fs::create_dir_all(&locks)?;
        let lock = File::create(locks.join("model.lock"))?;
        if lock.try_lock().is_err() {
            eprintln!("waiting for another program's download of the model");
            lock.lock()?;
        }
        Ok(lock)
    }

    /// The commit that was `main` when the model was first downloaded.
    fn commit(&self) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(text.trim().to_owned()).filter(|commit| !commit.is_empty())
    }

    /// Records that the model has no such file, as the Hub's clients do, so that the next run need not ask. `hf-hub`
    /// does that only if the answer names a commit, which a mirror's may not.
    fn record_absence(&self, file: &str) -> io::Result<()> {
        let Some(commit) = self.commit() else { return Ok(()) };
        let path = self.folder.join(".no_exist").join(commit).join(file);
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(path, "")
    }

    fn on_hub(&self, file: &str) -> Result<Lookup> {
        match self.runtime.block_on(self.download(file))? {
            Ok(path) => Ok(Lookup::Found(path)),
            Err(HFError::EntryNotFound { .. }) => {
                // If the record cannot be written, the next run only has to ask again.
                let _ = self.record_absence(file);
                Ok(Lookup::Absent)
            }
            Err(HFError::Request { source, .. }) => {
                let is_unreachable = source.is_connect();
                let cause = anyhow::Error::from(source).root_cause().to_string();
                ensure!(
                    is_unreachable,
                    "the connection to the Hub broke ({cause}); {OFFLINE_HINT}"
                );
                Ok(Lookup::Unknown(format!("the Hub cannot be reached ({cause})")))
            }
            Err(HFError::AuthRequired { context } | HFError::Forbidden { context }) => bail!(
                "the Hub answered {}: check the name, and for a gated model set HF_TOKEN",
                context.status
            ),
            Err(HFError::RateLimited { context, .. } | HFError::Http { context }) => {
                bail!("the Hub answered {}; {OFFLINE_HINT}", context.status)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Returns `hf-hub`'s answer, or an error if the download stalled or brought something other than the file.
    async fn download(&self, file: &str) -> Result<HFResult<PathBuf>> {
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = ProgressBar::no_length().with_style(style);
        let request = self
            .repository
            .download_file()
            .filename(file)
            .maybe_revision(self.commit())
            .progress(DownloadBar { file: file.to_owned(), bar: bar.clone() });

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

/// Fails in a build with the `offline` feature. Each way into `hf-hub` starts with this, so such a build links none of it.
#[inline(always)]
fn check_has_client() -> Result<()> {
    ensure!(!cfg!(feature = "offline"), "this build cannot use the Hub; give it a model's folder");
    Ok(())
}

/// `hf-hub` 1.0 does not look at the status of the answer that brings a file, so it would keep an error page in the
/// cache for ever, under the file's name.
fn discard_unless_whole(path: &Path, expected: u64) -> Result<()> {
    let found = fs::metadata(path)?.len();
    if found != expected {
        // The path is a link to the contents. `hf-hub` takes a link to nothing for a file that is not cached.
        fs::remove_file(fs::canonicalize(path)?)?;
        bail!(
            "the Hub sent {found} bytes in place of the file's {expected}, probably an error page; try again"
        );
    }
    Ok(())
}

/// Shows a download's progress on standard error.
struct DownloadBar {
    file: String,
    bar: ProgressBar,
}

impl ProgressHandler for DownloadBar {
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
            // Only one file is downloaded at a time, so the aggregate repeats that file's progress.
            DownloadEvent::AggregateProgress { .. } => {}
            DownloadEvent::Complete => self.bar.finish_and_clear(),
        }
    }
}
