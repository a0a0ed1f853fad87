//! A model's files by its Hugging Face name: from the local cache, or else from the Hub.
//!
//! The environment's variables mean what they mean to `huggingface_hub`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use tilehone_core::{Error, Result};
use tilehone_models::Config;
use tilehone_tables::escape::printable;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(60);

/// `owner/name`, with an optional `@revision`.
#[derive(Debug, PartialEq, Eq)]
pub struct Name<'a> {
    repository: &'a str,
    revision: &'a str,
}

/// The first of these variables that is set and not empty, with its name.
fn variable(names: &[&'static str]) -> Option<(&'static str, String)> {
    names.iter().find_map(|&name| Some((name, env::var(name).ok().filter(|value| !value.is_empty())?)))
}

/// A variable's path, in which `~` and other variables are expanded.
fn path_variable(names: &[&'static str]) -> Option<PathBuf> {
    let (_, path) = variable(names)?;
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    Some(shellexpand::full_with_context_no_errors(&path, home, |name| env::var(name).ok()).as_ref().into())
}

/// The name of the first of these variables that is set, if it says yes.
fn switch(names: &[&'static str]) -> Option<&'static str> {
    variable(names).filter(|(_, on)| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase())).map(|(name, _)| name)
}

/// The variable that forbids downloads, if one does.
pub fn offline() -> Option<&'static str> {
    switch(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

fn home() -> Option<PathBuf> {
    let caches = || path_variable(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
    path_variable(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

fn token() -> Option<String> {
    let stored = || fs::read_to_string(path_variable(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")))?).ok();
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).map(|(_, token)| token).or_else(stored)?;
    let token = token.trim().replace(['\r', '\n'], "");
    Some(token).filter(|token| !token.is_empty() && switch(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]).is_none())
}

impl<'a> Name<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, name) = repository.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ([owner, name].into_iter().chain(revision.split('/')).all(is_word) && !name.ends_with(".json"))
            .then_some(Self { repository, revision })
    }

    /// The revision's folder in one part of the cache: `snapshots` for its files, or `.no_exist` for those it lacks.
    fn cache_folder(&self, part: &str) -> Option<PathBuf> {
        let cache = path_variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(home()?.join("hub")))?;
        let folder = cache.join(format!("models--{}", self.repository.replace('/', "--")));
        let commit =
            fs::read_to_string(folder.join("refs").join(self.revision)).unwrap_or_else(|_| self.revision.into());
        Some(folder.join(part).join(commit.trim()))
    }

    /// The folder in which the Hugging Face libraries have stored the config, if they have.
    pub fn snapshot(&self) -> Option<PathBuf> {
        self.cache_folder("snapshots").filter(|folder| folder.join("config.json").is_file())
    }

    /// Whether those libraries have recorded that the revision has no such file.
    pub fn is_known_to_lack(&self, file: &str) -> bool {
        self.cache_folder(".no_exist").is_some_and(|folder| folder.join(file).exists())
    }

    /// A file's bytes, or nothing if the Hub answers that there is no such file. The error is a clause.
    pub fn download(&self, file: &str) -> Result<Option<Vec<u8>>> {
        let endpoint = variable(&["HF_ENDPOINT"]).map_or_else(|| "https://huggingface.co".into(), |(_, url)| url);
        let (repository, revision) = (self.repository, self.revision.replace('/', "%2F"));
        let url = format!("{}/{repository}/resolve/{revision}/{file}", endpoint.trim_end_matches('/'));
        let mut request = client().get(&url);
        if let Some(token) = token() {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let limit = Config::MAX_BYTES as u64;
        let reason =
            match request.call().and_then(|reply| reply.into_body().into_with_config().limit(limit).read_to_vec()) {
                Ok(bytes) => return Ok(Some(bytes)),
                Err(ureq::Error::StatusCode(404)) => return Ok(None),
                Err(ureq::Error::StatusCode(status @ (401 | 403))) => {
                    format!("the status is {status}\nhelp: check the name; a gated or private model needs HF_TOKEN")
                }
                Err(ureq::Error::BodyExceedsLimit(_)) => format!("the reply is over the limit of {} MB", limit >> 20),
                Err(error) => printable(&error.to_string()),
            };
        Err(Error::Input(format!("{} cannot be fetched: {reason}", printable(&url))))
    }
}

/// A client with the machine's proxy settings and certificates. The token follows no redirect to another host.
#[allow(deprecated, reason = "`ring` lacks post-quantum key exchange, but is far smaller and quicker to build")]
fn client() -> ureq::Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    ureq::Agent::config_builder()
        .tls_config(tls.build())
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_global(Some(TIMEOUT))
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .user_agent(concat!("tilehone/", env!("CARGO_PKG_VERSION")))
        .build()
        .into()
}

#[cfg(test)]
mod tests {
    use super::Name;

    #[test]
    fn paths_are_not_taken_for_names() {
        assert_eq!(Name::parse("Qwen/Qwen3.5-4B@v2"), Some(Name { repository: "Qwen/Qwen3.5-4B", revision: "v2" }));
        for path in ["GLM-5/", "./GLM-5", "../GLM-5", "/GLM-5", "a/b/c", "GLM-5/config.json", "GLM-5", "a/b@../c"] {
            assert_eq!(Name::parse(path), None, "{path}");
        }
    }
}
