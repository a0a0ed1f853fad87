//! One run of the tuner, from shape lists to tables.

mod destination;
mod pending;
mod request;
mod save;

use std::collections::HashMap;
use std::path::Path;

use tilehone_core::{Error, Problem, Result, Target};
use tilehone_tables::{Family, Origin, Tables};

use self::destination::{Destination, table_name};
use self::pending::Pending;
use self::request::Catalogs;
pub use self::request::Request;
use self::save::Saver;
pub use self::save::{Change, RowResult, ShapeResult, Summary};
use crate::job::Settings;
use crate::scheduler::{Report, Scheduler, WorkerInfo};

/// News from a [`Tuning`].
#[derive(Debug)]
pub enum Progress<'a> {
    /// The work is known.
    Started {
        /// Shapes to tune.
        pending: usize,
        /// Shapes that need no tuning.
        present: usize,
    },
    /// This many of that many kernels are compiled.
    Compiled(usize, usize),
    /// A shape is finished, and its rows are saved.
    Done(&'a ShapeResult),
}

/// A run whose inputs have been read, and whose outputs are known to be writable.
pub struct Tuning<'a> {
    request: &'a Request,
    listed: Vec<(Problem, Origin)>,
    pending: Pending<'a>,
    saver: Saver<'a>,
    catalogs: Catalogs,
}

impl<'a> Tuning<'a> {
    /// Does all that can fail before a device is opened.
    pub fn prepare(request: &'a Request, catalogs: Catalogs) -> Result<Self> {
        let listed = request.shapes()?;
        let destination = request.output.as_deref().map(Destination::new).transpose()?;
        if destination.is_none() && request.saves() {
            return Err(Error::Input("tune needs -o, the table or folder that the rows go to".into()));
        }
        if let Some(destination @ Destination::File(file)) = &destination {
            check_one_family(file, &listed)?;
            if let Some((problem, _)) = listed.first().filter(|_| destination.is_hidden()) {
                let name = table_name(file, Family::of(problem));
                tracing::warn!("in a tables folder, {} is found only if named like {name}", file.display());
            }
        }
        let mut saver = Saver::new(request)?;
        if let Some(destination) = &destination {
            for (problem, origin) in &listed {
                saver.open(&destination.table_for(&origin.path, Family::of(problem)), Family::of(problem))?;
            }
        }
        let pending = Pending::new(request, &listed, destination, request.compare)?;
        Ok(Self { request, listed, pending, saver, catalogs })
    }

    /// Tunes the shapes that are pending on the scheduler's devices. An error from `progress` stops the run.
    pub fn run(
        mut self,
        scheduler: &mut dyn Scheduler,
        progress: &mut dyn FnMut(Progress<'_>) -> Result<()>,
    ) -> Result<Summary> {
        let (devices, settings) = (scheduler.devices(), &self.request.settings);
        check_libtypes(settings, &devices)?;
        let (mut jobs, mut places) = (Vec::new(), HashMap::new());
        for (problem, origin) in &self.listed {
            let Some((job, table)) = self.pending.job(*problem, origin, &devices, self.catalogs) else { continue };
            table.as_ref().map_or(Ok(()), |table| self.saver.open(table, Family::of(problem)))?;
            places.insert(*problem, (origin, table));
            jobs.push(job);
        }
        let present = self.listed.len() - jobs.len();
        progress(Progress::Started { pending: jobs.len(), present })?;
        scheduler.run(jobs, settings, &mut |report| match report {
            Report::Compiled(done, of) => progress(Progress::Compiled(done, of)),
            Report::Done(outcome) => {
                let ((origin, table), catalog) = (&places[&outcome.problem], (self.catalogs)(&outcome.device.target)?);
                let shape = self.saver.save(*outcome, origin, table.as_deref(), &self.pending.saved, catalog)?;
                progress(Progress::Done(&shape))
            }
        })?;
        Ok(Summary { present, ..self.saver.summary })
    }

    /// For AITER's `--run_config`: the tables that the operators would read, and a function that lists the shapes for
    /// which the output has no row on a target.
    pub fn unsaved(request: &'a Request) -> Result<(Tables, impl Fn(&Target) -> Vec<Problem>)> {
        let listed = request.shapes()?;
        let destination = request.output.as_deref().map(Destination::new).transpose()?;
        let Pending { saved, serving, .. } = Pending::new(request, &listed, destination, true)?;
        Ok((serving.unwrap_or_default(), move |target: &Target| {
            let problems = listed.iter().map(|&(problem, _)| problem);
            problems.filter(|problem| request.retune || saved.get(target, problem, false).is_none()).collect()
        }))
    }
}

fn check_one_family(table: &Path, listed: &[(Problem, Origin)]) -> Result<()> {
    let Some((first, _)) = listed.first() else { return Ok(()) };
    match listed.iter().find(|(problem, _)| Family::of(problem) != Family::of(first)) {
        Some((other, origin)) => Err(origin.error(format_args!(
            "this shape belongs in a table of {}, and those before it in one of {}; give -o a folder in place of {}",
            Family::of(other),
            Family::of(first),
            table.display()
        ))),
        None => Ok(()),
    }
}

fn check_libtypes(settings: &Settings, devices: &[WorkerInfo]) -> Result<()> {
    let is_idle = |device: &&WorkerInfo| !device.libtypes.iter().any(|libtype| settings.libtypes.contains(libtype));
    let Some(WorkerInfo { info, libtypes }) = devices.iter().find(is_idle) else { return Ok(()) };
    let names: Vec<&str> = libtypes.iter().map(|libtype| libtype.name()).collect();
    Err(Error::Unavailable(if names.is_empty() {
        format!("no libtype is available on {}; `tilehone doctor` says why", info.target)
    } else {
        format!("--libtype leaves no kernel: {} runs only {}", info.target, names.join(", "))
    }))
}
