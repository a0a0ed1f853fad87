//! Our errors as Python's exceptions.

use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::{PyErr, create_exception};
use tilehone::Error;

create_exception!(tilehone, UntunedError, PyRuntimeError, "TILEHONE_STRICT is set, and a call has no tuned row.");

pub(crate) type Result<T> = std::result::Result<T, Exception>;

/// An [`Error`] on its way to Python.
pub(crate) struct Exception(Error);

impl From<Error> for Exception {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<Exception> for PyErr {
    fn from(Exception(error): Exception) -> Self {
        let message = error.to_string();
        match error {
            Error::Operand { .. } | Error::Input(_) | Error::Unsupported(_) => PyValueError::new_err(message),
            Error::Untuned(_) => UntunedError::new_err(message),
            Error::OutOfMemory(_) => PyMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        }
    }
}
