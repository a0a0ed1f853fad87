//! The one error type.

/// A result whose failure is an [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong. Each message says what was found, what was needed and, where that helps, what to do.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An operand has the wrong size, type, alignment, contents or device.
    #[error("operand `{name}`: {problem}")]
    Operand {
        /// The operand, as the caller knows it.
        name: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// A file or setting cannot be used.
    #[error("{0}")]
    Input(String),
    /// tilehone does not run this problem, or this kernel does not serve it.
    #[error("{0}")]
    Unsupported(String),
    /// A device, driver or library is missing.
    #[error("{0}")]
    Unavailable(String),
    /// Strict mode is on, and the problem has no tuned row.
    #[error("{0}")]
    Untuned(String),
    /// A kernel did not compile cleanly.
    #[error("{0}")]
    Compile(String),
    /// The device has too little free memory.
    #[error("{0}")]
    OutOfMemory(String),
    /// The device refused a call or faulted. After a fault, only a new process can use it again.
    #[error("{0}")]
    Device(String),
}

impl Error {
    /// An [`Error::Operand`].
    pub fn operand(name: &'static str, problem: impl Into<String>) -> Self {
        Self::Operand { name, problem: problem.into() }
    }
}
