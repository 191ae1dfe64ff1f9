//! Downloads from the Hugging Face Hub, into the cache that its other clients use.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::Cache;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, RequestBuilder};

#[cfg(test)]
mod tests;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(15));
/// The Hub can be slow to start sending a large file.
const READ_PATIENCE: Option<Duration> = Some(Duration::from_secs(300));

/// What came of looking for a file.
#[derive(Debug, PartialEq)]
pub enum Lookup {
    /// It is in the cache, at this path.
    Found(PathBuf),
    /// The model has no such file.
    Absent,
    /// It is not in the cache, and for this reason the Hub could not be asked.
    Unknown(String),
}

/// A client of the Hub.
pub struct Hub {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    cache: Cache,
    is_offline: bool,
}

impl Hub {
    /// Follows the Hub's own variables, such as `HF_HOME`, `HF_TOKEN` and `HF_HUB_OFFLINE`.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let path = |name: &str| variable(name).map(PathBuf::from);
        let is_on = |name: &str| {
            variable(name)
                .is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase()))
        };
        let caches = path("XDG_CACHE_HOME").or(env::home_dir().map(|home| home.join(".cache")));
        let home = path("HF_HOME").or(caches.map(|caches| caches.join("huggingface")));
        let home = home.context("there is no home folder for the model cache; set HF_HOME")?;
        let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE"));
        let stored_token = fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token")));
        let token = variable("HF_TOKEN").or(stored_token.ok());

        #[allow(deprecated, reason = "the other provider takes minutes to build")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(PATIENCE)
            .timeout_per_read(READ_PATIENCE);
        Ok(Self {
            agent: config.build().into(),
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned()),
            token: token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            cache: Cache::new(cache.unwrap_or(home.join("hub"))),
            is_offline: is_on("HF_HUB_OFFLINE"),
        })
    }

    /// Looks in the cache, and only then on the Hub.
    pub fn fetch(&self, model: &str, file: &str) -> Result<Lookup> {
        // A model's own index names its shards, and must not reach outside the cache.
        let is_inside =
            Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside, "{file:?} is not a path inside the model");
        let cached = self.cache.model(model.to_owned());
        if let Some(path) = cached.get(file) {
            return Ok(Lookup::Found(path));
        }
        if self.is_offline {
            return Ok(Lookup::Unknown("HF_HUB_OFFLINE is set".to_owned()));
        }
        let address = self.address(&format!("/{model}/resolve/main/{file}"));
        let commit = match self.commit_of(&address) {
            Ok(Some(commit)) => commit,
            Ok(None) => bail!("the Hub named no commit for it"),
            Err(ureq::Error::StatusCode(404)) => return Ok(Lookup::Absent),
            Err(ureq::Error::StatusCode(status @ (401 | 403))) => bail!(
                "the Hub answered {status}: check the name, and for a gated model set HF_TOKEN"
            ),
            Err(error) => return Ok(Lookup::Unknown(format!("the Hub is unavailable ({error})"))),
        };
        let path = cached.pointer_path(&commit).join(file);
        self.download(&address, file, &path)?;
        cached.create_ref(&commit)?;
        Ok(Lookup::Found(path))
    }

    fn address(&self, path: &str) -> String {
        format!("{}{path}", self.endpoint.trim_end_matches('/'))
    }

    fn authorized(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {}", token.trim())),
            None => request,
        }
    }

    /// The commit is in a header of the Hub's own answer, which following it to the file would lose.
    fn commit_of(&self, address: &str) -> Result<Option<String>, ureq::Error> {
        let ask = |address: &str| {
            let request = self.authorized(self.agent.head(address));
            let response =
                request.config().max_redirects(0).timeout_global(PATIENCE).build().call()?;
            let header = |name: &str| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
            Ok::<_, ureq::Error>((header("x-repo-commit"), header("location")))
        };
        let commit = match ask(address)? {
            (None, Some(renamed)) if renamed.starts_with('/') => ask(&self.address(&renamed))?.0,
            (commit, _) => commit,
        };
        Ok(commit.filter(|commit| commit.chars().all(|digit| digit.is_ascii_hexdigit())))
    }

    /// The file appears at `path` only once it is whole.
    fn download(&self, address: &str, name: &str, path: &Path) -> Result<()> {
        let body = self.authorized(self.agent.get(address)).call()?.into_body();
        let bytes = body.content_length().unwrap_or(0);
        // The line is for logs, where the bar is not drawn.
        eprintln!("downloading {name} ({})", HumanBytes(bytes));
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = ProgressBar::new(bytes).with_style(style);

        let folder = path.parent().context("the cache has no folder")?;
        fs::create_dir_all(folder)?;
        let mut partial =
            tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
        io::copy(&mut bar.wrap_read(body.into_reader()), &mut partial)?;
        bar.finish_and_clear();
        partial.persist(path)?;
        Ok(())
    }
}
