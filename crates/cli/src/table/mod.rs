//! The commands that read tables and need no device.

mod check;
mod diff;
mod lookup;
mod merge;
mod query_flags;
mod report;

use clap::Subcommand;
use tilehone_core::Result;

use crate::Answer;

#[derive(Subcommand)]
pub enum Command {
    /// Says which row serves a problem, on our devices or by AITER's rules on AMD's
    Lookup(lookup::Lookup),
    /// Finds broken, duplicate and doubtful rows in a folder of tables
    Check(check::Check),
    /// Lists the rows that were added, removed and changed, with their speed-ups
    Diff(diff::Diff),
    /// Joins tables of one family into one, or shape lists into one
    Merge(merge::Merge),
    /// Plots each shape's time and share of the hardware's limit, in one offline page
    Report(report::Report),
}

impl Command {
    pub fn run(self) -> Result<Answer> {
        match self {
            Self::Lookup(command) => command.run(),
            Self::Check(command) => command.run(),
            Self::Diff(command) => command.run(),
            Self::Merge(command) => command.run(),
            Self::Report(command) => command.run(),
        }
    }
}
