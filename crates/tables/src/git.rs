//! Reads files as they were at a git revision.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fmt};

/// Why git could not answer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Failure {
    /// The name fits several revisions, such as a branch and a tag.
    Ambiguous,
    /// Any other cause, in git's words.
    Other(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ambiguous => f.write_str("the name fits several revisions; give it in full, as in refs/heads/main"),
            Self::Other(reason) => f.write_str(&crate::escape::printable(reason)),
        }
    }
}

/// A repository, as git finds it from a folder.
#[derive(Debug, Clone)]
pub(crate) enum Repository {
    /// The one that a `git` command would use here.
    Current,
    /// The one that holds this folder.
    Around(PathBuf),
}

impl Repository {
    fn run(&self, arguments: &[&str], input: &str) -> Result<Vec<u8>, Failure> {
        let mut git = Command::new("git");
        if let Self::Around(folder) = self {
            git.arg("-C").arg(folder);
            // Git gives a hook in a linked worktree GIT_DIR alone. That makes it take any folder that it runs in for
            // the top of the work tree, and so find none of the folder's files.
            let absolute = |name| env::var_os(name).and_then(|path| std::path::absolute(path).ok());
            match absolute("GIT_DIR").zip(absolute("GIT_WORK_TREE")) {
                Some((repository, top)) => git.env("GIT_DIR", repository).env("GIT_WORK_TREE", top),
                None => git.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE"),
            };
        }
        git.env("LC_ALL", "C").args(["-c", "core.warnAmbiguousRefs=true"]).args(arguments);
        let failed = |error| Failure::Other(format!("cannot run git: {error}"));
        let mut child =
            git.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(failed)?;
        // If git leaves before it reads this one line, its exit status says why.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
        let output = child.wait_with_output().map_err(failed)?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        // For an ambiguous name git only prints a warning, and picks one.
        if complaint.contains("is ambiguous") {
            Err(Failure::Ambiguous)
        } else if output.status.success() {
            Ok(output.stdout)
        } else {
            Err(Failure::Other(complaint.trim().into()))
        }
    }

    pub fn exists(&self) -> bool {
        self.run(&["rev-parse", "--git-dir"], "").is_ok()
    }

    /// The files of the revision with this name.
    pub fn revision(self, name: &str) -> Result<Revision, Failure> {
        let tree = self.run(&["rev-parse", "--verify", "--end-of-options", &format!("{name}^{{tree}}")], "")?;
        Ok(Revision { repository: self, tree: String::from_utf8_lossy(&tree).trim().into() })
    }
}

/// A file or folder of a revision.
#[derive(Debug, Clone)]
pub(crate) struct Object {
    id: String,
    /// A file's size in bytes. A folder has none.
    pub size: Option<usize>,
}

#[derive(Debug, Clone)]
pub(crate) struct Revision {
    repository: Repository,
    tree: String,
}

impl Revision {
    /// What lies at `path`, behind any links. As in git, a path is from the top unless it starts with `./` or `../`.
    pub fn find(&self, path: &Path) -> Result<Option<Object>, Failure> {
        let request = format!("{}:{}\n", self.tree, path.to_string_lossy());
        let reply = self.repository.run(&["cat-file", "--batch-check", "--follow-symlinks"], &request)?;
        Ok(match String::from_utf8_lossy(&reply).split_whitespace().collect::<Vec<_>>()[..] {
            [id, "tree", _] => Some(Object { id: id.into(), size: None }),
            [id, "blob", size] => Some(Object { id: id.into(), size: size.parse().ok() }),
            _ => None,
        })
    }

    /// The names in a folder, in byte order, each with its object unless it is a link or a submodule.
    pub fn list(&self, folder: &Object) -> Result<Vec<(PathBuf, Option<Object>)>, Failure> {
        use std::os::unix::ffi::OsStrExt;

        let listing = self.repository.run(&["ls-tree", "--full-tree", "-z", "--long", &folder.id], "")?;
        let entry = |entry: &[u8]| {
            let (about, name) = entry.split_at(memchr::memchr(b'\t', entry)?);
            let object = match String::from_utf8_lossy(about).split_whitespace().collect::<Vec<_>>()[..] {
                ["100644" | "100755" | "040000", _, id, size] => {
                    Some(Object { id: id.into(), size: size.parse().ok() })
                }
                _ => None,
            };
            Some((OsStr::from_bytes(&name[1..]).into(), object))
        };
        Ok(listing.split(|&byte| byte == 0).filter_map(entry).collect())
    }

    pub fn read(&self, file: &Object) -> Result<Vec<u8>, Failure> {
        self.repository.run(&["cat-file", "blob", &file.id], "")
    }
}
