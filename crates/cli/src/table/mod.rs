//! The commands that read tables and need no device.

mod check;
mod diff;
mod git;
mod lookup;
mod merge;
mod query_flags;
mod report;

use std::fs;
use std::path::{Path, PathBuf};

use clap::Subcommand;
use tilehone_core::{Error, Result};
use tilehone_tables::{Table, discover};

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

/// The tables that a file or folder stands for.
fn read_tables(path: &Path) -> Result<Vec<Table>> {
    discover(&[path])?.iter().map(|file| Table::read(file)).collect()
}

/// Refuses an output that would replace one of the inputs.
fn protect<'a>(mut inputs: impl Iterator<Item = &'a Path>, output: &Path) -> Result<()> {
    let real = |path: &Path| -> Option<PathBuf> { fs::canonicalize(path).ok() };
    match real(output) {
        Some(output_file) if inputs.any(|input| real(input).as_ref() == Some(&output_file)) => Err(Error::Input(
            format!("{} is one of the inputs, which stay untouched; give another -o", output.display()),
        )),
        _ => Ok(()),
    }
}

/// `1 row`, `2 rows`.
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
