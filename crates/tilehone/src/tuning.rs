//! Tuning shape lists into tables.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use tilehone_core::{Error, Libtype, Place, Result};
use tilehone_tune::{InProcess, Launcher, Pool, Progress, Request, Scheduler, Tuning};

use crate::backends::{catalog_for, gpu_count, open_backend};
use crate::device::default_place;

/// How [`tune`] goes about it. Start from the default, and set the fields that should differ.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct TuneOptions {
    /// The device. The default is the first GPU, or every GPU if there is a `worker_command`, or else the CPU.
    pub place: Option<Place>,
    /// Whether shapes that have a row are tuned again. A row is replaced only if the gain is beyond noise.
    pub retune: bool,
    /// Whether GEMM shapes get a fallback row too, as MoE shapes always do.
    pub fallback: bool,
    /// Whether the GEMM shapes are of pre-shuffled weights.
    pub preshuffle: bool,
    /// The libtypes to choose among. The default is all of them.
    pub libtypes: Option<Vec<Libtype>>,
    /// The command line of the `tilehone` command, which then runs the candidates in worker processes, so that one which
    /// faults or hangs is survived. Without it they run in this process.
    pub worker_command: Option<Vec<OsString>>,
}

/// What [`tune`] did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TuneSummary {
    /// How many shapes had rows saved.
    pub saved: usize,
    /// How many shapes were tuned, and kept the rows that they had.
    pub unchanged: usize,
    /// How many shapes were passed over, since they had rows.
    pub present: usize,
    /// For each shape that got no row, its place in the list and the reason.
    pub failures: Vec<String>,
    /// The tables that were written.
    pub tables: Vec<PathBuf>,
}

/// Finds the fastest correct kernel for each shape in the lists at `shapes`, and saves it to `table`, as
/// `tilehone tune -i SHAPES -o TABLE` does. Each path may be a file or a folder.
///
/// Rows are saved as they are found, so a run that is cut short goes on where it stopped.
///
/// # Errors
/// If a list cannot be read, the table cannot be written, or no device can be used. A shape that merely has no correct
/// kernel is among the summary's `failures`.
pub fn tune(shapes: &[impl AsRef<Path>], table: impl AsRef<Path>, options: &TuneOptions) -> Result<TuneSummary> {
    tune_until(shapes, table.as_ref(), options, &mut || Ok(()))
}

/// As [`tune`], but `go_on` is asked at each step, and its error ends the run.
pub fn tune_until(
    shapes: &[impl AsRef<Path>],
    table: &Path,
    options: &TuneOptions,
    go_on: &mut dyn FnMut() -> Result<()>,
) -> Result<TuneSummary> {
    let mut request = Request {
        inputs: shapes.iter().map(|path| path.as_ref().to_owned()).collect(),
        output: Some(table.to_owned()),
        retune: options.retune,
        fallback: options.fallback,
        preshuffle: options.preshuffle,
        ..Request::default()
    };
    request.settings.libtypes = options.libtypes.clone().unwrap_or(request.settings.libtypes);
    let tuning = Tuning::prepare(&request, |target| {
        catalog_for(target).ok_or_else(|| Error::Input(format!("tilehone has no kernels for {target}")))
    })?;
    let mut failures = Vec::new();
    let summary = tuning.run(&mut *scheduler(options)?, &mut |progress| {
        if let Progress::Done(shape) = progress {
            shape.warnings().for_each(|warning| tracing::warn!("{warning}"));
            failures.extend(shape.failure());
        }
        go_on()
    })?;
    let (saved, unchanged, present) = (summary.saved, summary.unchanged, summary.present);
    Ok(TuneSummary { saved, unchanged, present, failures, tables: summary.written.into_iter().collect() })
}

fn scheduler(options: &TuneOptions) -> Result<Box<dyn Scheduler>> {
    let place = options.place.unwrap_or_else(default_place);
    let Some(program) = &options.worker_command else { return Ok(Box::new(InProcess(open_backend(place)?))) };
    let places = match (options.place, place) {
        (None, Place::Cuda(_)) => (0..gpu_count()).map(Place::Cuda).collect(),
        _ => vec![place],
    };
    let launchers: Vec<_> = places.into_iter().map(|place| Launcher::new(program, place)).collect();
    Ok(Box::new(Pool::start(&launchers)?))
}
