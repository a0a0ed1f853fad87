//! `tilehone tune`.

mod flags;
mod report;
mod workers;

use std::ffi::OsString;
use std::time::Instant;

use tilehone_core::Result;
use tilehone_tune::verify::Subject;
use tilehone_tune::{Request, Tuning};

use self::flags::Devices;
pub use self::flags::Tune;
use self::report::Report;
use super::backend;
use super::progress::note_elapsed;
use super::verify::{self, Verify};
use crate::Answer;
use crate::options::{DeviceName, DeviceOption};
use crate::output;

impl Tune {
    pub fn run(self, program: &[OsString]) -> Result<Answer> {
        let (start, request) = (Instant::now(), self.request()?);
        for (flag, why) in self.idle_flags() {
            output::note(format_args!("note: {flag} changes nothing: {why}"));
        }
        match &self.run_config {
            Some(Some(table)) => {
                let (tables, device) = (vec![table.clone()], DeviceOption { device: self.one_device() });
                Verify { tables, preshuffle: self.preshuffle, time: true, device, format: self.format }.run()
            }
            Some(None) => self.check_unsaved_shapes(&request, start),
            None => {
                let (tuning, mut report) = (Tuning::prepare(&request, backend::catalog)?, Report::new(&self));
                let summary = tuning.run(&mut *workers::start(&self, program)?, &mut |progress| {
                    report.show(progress);
                    Ok(())
                })?;
                report.end_progress();
                note_elapsed(start);
                report.print(&summary)
            }
        }
    }

    fn one_device(&self) -> Option<DeviceName> {
        self.device.map(|devices| if let Devices::One(device) = devices { device } else { DeviceName::Cuda(0) })
    }

    /// `--run_config` without a table.
    fn check_unsaved_shapes(&self, request: &Request, start: Instant) -> Result<Answer> {
        let (serving, unsaved_on) = Tuning::unsaved(request)?;
        let device = backend::open_operators(self.one_device(), &serving)?;
        let subjects: Vec<_> = unsaved_on(&device.info().target).into_iter().map(Subject::shape).collect();
        if subjects.is_empty() {
            output::line("every shape has a row already; give --run_config the table to check those")?;
            return Ok(Answer::Yes);
        }
        verify::report(&device, &subjects, 0, self.format, start)
    }
}
