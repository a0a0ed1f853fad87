//! The tilehone command, as a library, so that the binary and the Python package share it.
//!
//! Results go to stdout, progress and warnings to stderr. The exit status is 0 if all is well, 1 if the answer is no
//! (findings, misses, mismatches), and 2 for bad usage or unreadable input.

mod device;
mod log;
mod model;
mod options;
mod output;
mod table;

use std::ffi::OsString;

use clap::{Parser, Subcommand};
use tilehone_core::Result;

/// Low-precision kernels for LLM inference, tuned to the model being served.
#[derive(Parser)]
#[command(name = "tilehone", bin_name = "tilehone", version)]
#[command(after_help = "Exit status: 0 fine; 1 findings, misses or mismatches; 2 bad usage or unreadable input.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Model(model::Command),
    #[command(flatten)]
    Device(Box<device::Command>),
    #[command(flatten)]
    Table(table::Command),
}

/// What a command that ran to its end found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Answer {
    /// All is well: exit status 0.
    Yes,
    /// There are findings, misses or mismatches: exit status 1.
    No,
}

impl From<bool> for Answer {
    fn from(fine: bool) -> Self {
        if fine { Self::Yes } else { Self::No }
    }
}

impl Command {
    fn run(self, launcher: &[OsString]) -> Result<Answer> {
        match self {
            Self::Model(command) => command.run(),
            Self::Device(command) => command.run(launcher),
            Self::Table(command) => command.run(),
        }
    }
}

/// Runs a command line, whose first item is the program's name, and returns the exit status.
pub fn run(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    run_as(&[std::env::current_exe().map_or_else(|_| "tilehone".into(), OsString::from)], args)
}

/// As [`run`], inside another program. `launcher` is the command line that starts tilehone again for a tuning's
/// workers, such as `python -m tilehone`.
pub fn run_as(launcher: &[OsString], args: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let mut args: Vec<OsString> = args.into_iter().map(Into::into).collect();
    device::respell(&mut args);
    let cli = match Cli::try_parse_from(args) {
        Ok(cli) => cli,
        Err(usage) => {
            // The only way to fail is a closed stream, and then there is nobody to tell.
            let _ = usage.print();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    log::to_stderr();
    match cli.command.run(launcher) {
        Ok(Answer::Yes) => 0,
        Ok(Answer::No) => 1,
        Err(error) => {
            output::note(format_args!("error: {error}"));
            2
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::{Arg, CommandFactory};

    #[test]
    fn no_two_flags_clash() {
        super::Cli::command().debug_assert();
    }

    /// Each spelling of an argument, with `=` if it takes a value, and each value that it lists or defaults to.
    fn facts(arg: &Arg) -> Vec<String> {
        let longs = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
        let shorts = arg.get_short().into_iter().chain(arg.get_all_short_aliases().unwrap_or_default());
        let mut names: Vec<_> = longs.map(|long| format!("--{long}")).collect();
        names.extend(shorts.map(|short| format!("-{short}")).chain(arg.get_index().map(|index| format!("#{index}"))));
        if !arg.get_action().takes_values() {
            return names;
        }
        let (first, values) = (&names[0], arg.get_possible_values());
        let listed = values.iter().flat_map(|value| value.get_name_and_aliases()).map(|name| format!("{first}={name}"));
        let defaults = arg.get_default_values().iter().map(|value| format!("{first}=[{}]", value.display()));
        names.iter().map(|name| format!("{name}=")).chain(listed).chain(defaults).collect()
    }

    #[test]
    fn every_released_flag_keeps_its_spellings_values_and_default() {
        let mut cli = super::Cli::command();
        cli.build();
        for line in include_str!("../tests/released/flags.txt").lines() {
            let (command, released) = line.split_once(": ").unwrap();
            let present: BTreeSet<_> = cli.find_subcommand(command).unwrap().get_arguments().flat_map(facts).collect();
            let lost: Vec<_> = released.split(' ').filter(|fact| !present.contains(*fact)).collect();
            assert!(lost.is_empty(), "{command} has lost {lost:?}");
        }
    }
}
