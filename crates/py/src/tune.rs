//! Tuning into a table.
#![allow(clippy::too_many_arguments, reason = "these are the keywords of the Python function")]

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use tilehone::{Error, TuneOptions};

use crate::error::Exception;

/// The fields of a [`tilehone::TuneSummary`], in their order.
type Summary = (usize, usize, usize, Vec<String>, Vec<PathBuf>);

#[pyfunction]
pub(crate) fn tune(
    py: Python<'_>,
    launcher: Vec<OsString>,
    shapes: Vec<PathBuf>,
    table: PathBuf,
    device: Option<&str>,
    retune: bool,
    fallback: bool,
    preshuffle: bool,
    libtypes: Option<Vec<String>>,
) -> PyResult<Summary> {
    let mut interruption = None;
    let outcome = py.detach(|| {
        tilehone::log_to_stderr()?;
        let mut options = TuneOptions::default();
        options.place = device.map(tilehone::parse_place).transpose()?;
        options.libtypes = libtypes.map(|names| names.iter().map(|name| name.parse()).collect()).transpose()?;
        (options.retune, options.fallback, options.preshuffle) = (retune, fallback, preshuffle);
        options.worker_command = Some(launcher);
        tilehone::tune_until(&shapes, &table, &options, &mut || {
            interruption = Python::attach(|py| py.check_signals()).err();
            interruption.as_ref().map_or(Ok(()), |_| Err(Error::Input("the tuning was interrupted".into())))
        })
    });
    let summary = outcome.map_err(|error| interruption.unwrap_or_else(|| Exception::from(error).into()))?;
    Ok((summary.saved, summary.unchanged, summary.present, summary.failures, summary.tables))
}
