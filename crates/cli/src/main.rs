//! The tilehone command.

use std::process::ExitCode;

fn main() -> ExitCode {
    tilehone_cli::run(std::env::args_os()).into()
}
