//! The commands that run or compile kernels.

mod backend;
mod bench;
mod columns;
mod doctor;
mod kernels;
mod progress;
mod tune;
mod verify;
mod warm;

use std::ffi::OsString;

use clap::Subcommand;
use tilehone_core::Result;
use tilehone_tune::Launcher;

use crate::Answer;
use crate::options::DeviceName;

#[derive(Subcommand)]
pub enum Command {
    /// Find each shape's fastest correct kernel, and save it to a table
    Tune(Box<tune::Tune>),
    /// Run every row of a table through the public operator, against the reference
    Verify(verify::Verify),
    /// Time the dispatched kernel beside the default and others
    Bench(bench::Bench),
    /// List the registry of kernels
    Kernels(kernels::Kernels),
    /// Compile the kernels that tables need into the cache; needs no GPU
    Warm(warm::Warm),
    /// Say what was found on this machine, and how to get what was not
    Doctor(doctor::Doctor),
    /// Serve `tune` on one device
    #[command(hide = true)]
    Worker { device: DeviceName },
    /// Serve `tune --ray` on one machine
    #[command(hide = true)]
    Node { device: DeviceName },
}

impl Command {
    /// `program` is the command line that starts tilehone again.
    pub fn run(self, program: &[OsString]) -> Result<Answer> {
        match self {
            Self::Tune(command) => command.run(program),
            Self::Verify(command) => command.run(),
            Self::Bench(command) => command.run(),
            Self::Kernels(command) => command.run(),
            Self::Warm(command) => command.run(),
            Self::Doctor(command) => command.run(),
            Self::Worker { device } => tilehone_tune::serve(|| backend::open(device)),
            Self::Node { device } => tilehone_tune::serve_batch(Launcher::new(program, device)),
        }
    }
}

/// Rewrites AITER's `-o2`, which would otherwise be read as `-o 2`.
pub fn respell(args: &mut [OsString]) {
    if args.get(1).is_some_and(|command| command == "tune") {
        for arg in args.iter_mut().take_while(|arg| *arg != "--") {
            let rest = arg.to_str().and_then(|arg| arg.strip_prefix("-o2"));
            if let Some(rest) = rest.filter(|rest| rest.is_empty() || rest.starts_with('=')) {
                *arg = format!("--profile_file{rest}").into();
            }
        }
    }
}
