//! A model's config by its Hugging Face name: from the local cache, or else from the hub.
//!
//! The download is curl's, which brings the machine's proxy and certificate settings with it.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use tilehone_core::{Error, Result};
use tilehone_tables::text;

/// `owner/name`, with an optional `@revision`.
#[derive(Debug, PartialEq, Eq)]
pub struct Name<'a> {
    repository: &'a str,
    revision: &'a str,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

impl<'a> Name<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, name) = repository.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ([owner, name, revision].into_iter().all(is_word) && !name.ends_with(".json"))
            .then_some(Self { repository, revision })
    }

    /// The config that the Hugging Face libraries have stored, if they have.
    pub fn cached(&self) -> Option<PathBuf> {
        let cache = variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")))?;
        let folder = cache.join(format!("models--{}", self.repository.replace('/', "--")));
        let commit =
            fs::read_to_string(folder.join("refs").join(self.revision)).unwrap_or_else(|_| self.revision.into());
        Some(folder.join("snapshots").join(commit.trim()).join("config.json")).filter(|path| path.is_file())
    }

    pub fn download(&self) -> Result<Vec<u8>> {
        let Self { repository, revision } = self;
        let failed = |why: &str| Error::Input(format!("{repository}: no such file or folder, and {why}"));
        if variable("HF_HUB_OFFLINE").is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase())) {
            return Err(failed("the Hugging Face cache lacks it while HF_HUB_OFFLINE is set"));
        }
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let url = format!("{}/{repository}/resolve/{revision}/config.json", endpoint.trim_end_matches('/'));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home()?.join("token")).ok());
        let fetch = || {
            let mut curl = Command::new("curl")
                .args([
                    "--disable",
                    "--silent",
                    "--show-error",
                    "--fail",
                    "--location",
                    "--globoff",
                    "--max-time",
                    "60",
                ])
                .args(["--proto", "=http,https", "--max-filesize", &text::MAX_FILE_BYTES.to_string()])
                // On its standard input, the token stays out of the process list.
                .args(["--header", "@-", "--url", &url])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()?;
            if let (Some(mut headers), Some(token)) = (curl.stdin.take(), &token) {
                writeln!(headers, "Authorization: Bearer {}", token.trim())?;
            }
            curl.wait_with_output()
        };
        let reply =
            fetch().map_err(|error| failed(&format!("curl, which would fetch {url}, does not run: {error}")))?;
        if reply.status.success() {
            return Ok(reply.stdout);
        }
        let reason = text::printable(String::from_utf8_lossy(&reply.stderr).trim());
        Err(failed(&format!("{url} cannot be fetched: {reason}\nhelp: a gated or private model needs HF_TOKEN")))
    }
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
