//! Where a row was read.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tilehone_core::Error;

use crate::escape::shown;

/// A line of a file. It prints as `path:line`.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Origin {
    /// The file, as it was named.
    pub path: Arc<Path>,
    /// The line, from 1.
    pub line: usize,
}

impl Origin {
    /// An error that points here.
    pub fn error(&self, problem: impl fmt::Display) -> Error {
        Error::Input(format!("{self}: {problem}"))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", shown(&self.path), self.line)
    }
}

/// An error about a whole file.
pub(crate) fn file_error(path: &Path, problem: impl fmt::Display) -> Error {
    Error::Input(format!("{}: {problem}", shown(path)))
}
