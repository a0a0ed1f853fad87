//! `tilehone tune`.

mod backlog;
mod destination;
mod farm;
mod flags;
mod ledger;

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;
use std::time::Instant;

use tilehone_core::{Error, Problem, Result};
use tilehone_tables::{Family, Origin, shapes};
use tilehone_tune::{Report, Settings, Station};

use self::backlog::Backlog;
use self::destination::{Destination, table_name};
use self::flags::Devices;
pub use self::flags::Tune;
use self::ledger::{Entry, Ledger};
use super::backend::Operator;
use super::columns::count;
use super::progress::note_elapsed;
use super::verify::{self, Verify};
use crate::Answer;
use crate::options::{DeviceName, DeviceOption};
use crate::output;

impl Tune {
    pub fn run(self, program: &[OsString]) -> Result<Answer> {
        let start = Instant::now();
        let settings = self.settings()?;
        for (flag, why) in self.idle_flags() {
            output::note(format_args!("note: {flag} changes nothing: {why}"));
        }
        if let Some(Some(table)) = &self.run_config {
            let (tables, device) = (vec![table.clone()], DeviceOption { device: self.one_device() });
            return Verify { tables, preshuffle: self.preshuffle, time: true, device, format: self.format }.run();
        }
        let listed = self.shapes()?;
        let destination = self.output.as_deref().map(Destination::new).transpose()?;
        if self.run_config.is_some() {
            return self.run_shapes(&listed, destination.as_ref(), start);
        }
        if destination.is_none() && (!self.compare || self.update_improved) {
            return Err(Error::Input("tune needs -o, the table or folder that the rows go to".into()));
        }
        if let Some(Destination::File(file)) = &destination {
            one_family(file, &listed)?;
            if let Some((problem, _)) = listed.first().filter(|_| destination.iter().any(Destination::is_hidden)) {
                let name = table_name(file, Family::of(problem));
                output::note(format_args!(
                    "warning: in a tables folder, {} is found only if named like {name}",
                    file.display()
                ));
            }
        }

        let mut ledger = Ledger::new(&self)?;
        let table_for = |(problem, origin): &(Problem, Origin)| {
            destination.as_ref().map(|destination| destination.table_for(&origin.path, Family::of(problem)))
        };
        for shape in &listed {
            table_for(shape).map_or(Ok(()), |table| ledger.open(&table, Family::of(&shape.0)))?;
        }
        let backlog = Backlog::new(&self, &listed, destination.as_ref())?;
        let mut farm = farm::start(&self, program)?;
        let stations = farm.stations();
        check_libtypes(&settings, &stations)?;

        let (mut jobs, mut entries) = (Vec::new(), HashMap::new());
        for shape @ (problem, origin) in &listed {
            let Some((job, row)) = backlog.job(*problem, &stations, &settings) else {
                continue;
            };
            let table = row.map(|row| row.origin.path.to_path_buf()).or_else(|| table_for(shape));
            table.as_ref().map_or(Ok(()), |table| ledger.open(table, Family::of(problem)))?;
            entries.insert(*problem, Entry { origin: origin.clone(), table });
            jobs.push(job);
        }
        let present = listed.len() - jobs.len();
        let hint = if present > 0 && !self.all { " (--all retunes them)" } else { "" };
        output::note(format_args!("{} to tune, {present} tuned already{hint}", count(jobs.len(), "shape")));

        ledger.begin(jobs.len());
        farm.run(jobs, &settings, &mut |report| match report {
            Report::Compiled(done, of) => {
                ledger.compiled(done, of);
                Ok(())
            }
            Report::Done(outcome) => ledger.record(&outcome, &entries[&outcome.problem], &backlog.saved),
        })?;
        drop(farm);
        ledger.end();
        note_elapsed(start);
        ledger.print(present)
    }

    fn one_device(&self) -> Option<DeviceName> {
        self.device.map(|devices| if let Devices::One(device) = devices { device } else { DeviceName::Cuda(0) })
    }

    fn shapes(&self) -> Result<Vec<(Problem, Origin)>> {
        if self.input.is_empty() {
            return Err(Error::Input("tune needs -i, a shape list or a folder of them".into()));
        }
        let name = self.output.as_deref().filter(|output| !output.is_dir()).and_then(Path::file_name);
        let names_preshuffled = name.is_some_and(|name| name.to_string_lossy().contains("bpreshuffle"));
        let mut listed = shapes::read_problems(&self.input, self.preshuffle || names_preshuffled)?;
        if self.last {
            listed.drain(..listed.len().saturating_sub(1));
        }
        if let Some((_, origin)) = listed.iter().find(|(problem, _)| problem.tokens() == 0) {
            return Err(origin.error("an empty batch runs no kernel, so there is nothing to tune"));
        }
        Ok(listed)
    }

    /// `--run_config` without a table.
    fn run_shapes(&self, listed: &[(Problem, Origin)], to: Option<&Destination>, start: Instant) -> Result<Answer> {
        let Backlog { saved, serving, .. } = Backlog::new(self, listed, to)?;
        let operator = Operator::open(self.one_device(), &serving.unwrap_or_default())?;
        let target = &operator.backend().info().target;
        let mut problems: Vec<Problem> = listed.iter().map(|&(problem, _)| problem).collect();
        problems.retain(|problem| self.all || saved.get(target, problem, false).is_none());
        if problems.is_empty() {
            output::line("every shape has a row already; give --run_config the table to check those")?;
            return Ok(Answer::Yes);
        }
        verify::run_shapes(&operator, &problems, self.format, start)
    }
}

fn one_family(table: &Path, listed: &[(Problem, Origin)]) -> Result<()> {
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

fn check_libtypes(settings: &Settings, stations: &[Station]) -> Result<()> {
    let is_idle = |station: &&Station| !station.libtypes.iter().any(|libtype| settings.libtypes.contains(libtype));
    let Some(Station { info, libtypes }) = stations.iter().find(is_idle) else { return Ok(()) };
    let names: Vec<&str> = libtypes.iter().map(|libtype| libtype.name()).collect();
    Err(Error::Unavailable(if names.is_empty() {
        format!("no libtype is available on {}; `tilehone doctor` says why", info.target)
    } else {
        format!("--libtype leaves no kernel: {} runs only {}", info.target, names.join(", "))
    }))
}
