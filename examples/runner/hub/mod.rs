//! One model's files on the Hugging Face Hub. `hf-hub` downloads them into the cache that the Hub's other clients use.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::api::tokio::{Api, ApiBuilder, ApiError};
use hf_hub::{Cache, Repo, RepoType};
use indicatif::ProgressBar;
use reqwest::StatusCode;
use tokio_retry::RetryIf;

#[cfg(test)]
mod tests;

/// How long each new try waits, in milliseconds. A try resumes where the last one stopped.
const WAITS: [u64; 3] = [200, 1000, 4000];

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
    api: Api,
    model: String,
    /// The model's folder in the cache.
    folder: PathBuf,
    is_offline: bool,
    /// How long a download can go without a byte. `hf-hub` itself would wait for ever.
    patience: Duration,
}

impl Hub {
    /// Follows the Hub's own variables, such as `HF_HOME`, `HF_TOKEN` and `HF_HUB_OFFLINE`.
    pub fn from_env(model: &str) -> Result<Self> {
        Self::from_variables(model, |name| env::var(name).ok().filter(|value| !value.is_empty()))
    }

    /// `hf-hub` reads only two of the variables by itself.
    fn from_variables(model: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let path = |name: &str| variable(name).map(PathBuf::from);
        let is_on = |name: &str| {
            variable(name)
                .is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase()))
        };
        let caches = path("XDG_CACHE_HOME").or(env::home_dir().map(|home| home.join(".cache")));
        let home = path("HF_HOME").or(caches.map(|caches| caches.join("huggingface")));
        let home = home.context("there is no home folder for the model cache; set HF_HOME")?;
        let cache =
            path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or(home.join("hub"));
        let stored_token = fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token")));
        let token = variable("HF_TOKEN").or(stored_token.ok()).map(|token| token.trim().to_owned());

        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Ok(30), |seconds| seconds.parse());

        let mut api = ApiBuilder::from_cache(Cache::new(cache.clone()))
            .with_token(token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")));
        if let Some(endpoint) = variable("HF_ENDPOINT") {
            api = api.with_endpoint(endpoint.trim_end_matches('/').to_owned());
        }
        Ok(Self {
            api: api.build()?,
            model: model.to_owned(),
            folder: cache.join(Repo::model(model.to_owned()).folder_name()),
            is_offline: is_on("HF_HUB_OFFLINE"),
            patience: Duration::from_secs(
                seconds.context("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds")?,
            ),
        })
    }

    /// Looks in the cache, and only then on the Hub. The first file that is downloaded fixes the commit of all the others.
    pub fn fetch(&self, file: &str) -> Result<Lookup> {
        // A model's own index names its shards, and must not reach outside the cache.
        let is_inside =
            Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside, "{file:?} is not a path inside the model");
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok();
        let commit = commit.as_deref().map(str::trim);
        let cached =
            |kind: &str| commit.map(|commit| self.folder.join(kind).join(commit).join(file));
        // The Hub's clients record that a commit has no such file with an empty one in `.no_exist`.
        let absence = cached(".no_exist");
        if let Some(path) = cached("snapshots").filter(|path| path.exists()) {
            return Ok(Lookup::Found(path));
        } else if absence.as_ref().is_some_and(|path| path.exists()) {
            return Ok(Lookup::Absent);
        } else if self.is_offline {
            return Ok(Lookup::Unknown("HF_HUB_OFFLINE is set".to_owned()));
        }

        let error = match self.download(commit.unwrap_or("main"), file)? {
            Ok(path) => return Ok(Lookup::Found(path)),
            Err(ApiError::RequestError(error)) => error,
            Err(error) => return Err(error.into()),
        };
        match error.status() {
            Some(StatusCode::NOT_FOUND) => {
                if let Some(path) = absence {
                    // A cache that cannot be written only costs the same question next time.
                    let _ = path.parent().map(fs::create_dir_all);
                    let _ = fs::write(path, "");
                }
                Ok(Lookup::Absent)
            }
            Some(status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) => {
                bail!(
                    "the Hub answered {status}: check the name, and for a gated model set HF_TOKEN"
                )
            }
            Some(status) => {
                bail!("the Hub answered {status}; HF_HUB_OFFLINE=1 runs a model from the cache")
            }
            None if error.is_connect() => {
                Ok(Lookup::Unknown(format!("the Hub cannot be reached ({error})")))
            }
            None => Err(error.into()),
        }
    }

    /// The outer error is the program's own, and the inner one is the download's.
    fn download(&self, revision: &str, file: &str) -> Result<Result<PathBuf, ApiError>> {
        let repo = self.api.repo(Repo::with_revision(
            self.model.clone(),
            RepoType::Model,
            revision.to_owned(),
        ));
        let may_pass = |error: &ApiError| match error {
            ApiError::RequestError(error) => error.status().map_or(!error.is_connect(), |status| {
                status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error()
            }),
            _ => false,
        };
        let bar = ProgressBar::new(0);
        let attempt = || repo.download_with_progress(file, bar.clone());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async {
            let mut download =
                std::pin::pin!(RetryIf::start(WAITS.map(Duration::from_millis), attempt, may_pass));
            loop {
                let bytes = bar.position();
                if let Ok(result) = tokio::time::timeout(self.patience, &mut download).await {
                    return Ok(result);
                }
                ensure!(
                    bar.position() != bytes,
                    "the Hub has sent nothing for {:?}",
                    self.patience
                );
            }
        })
    }
}
