//! The commands that start from a model.

mod checkpoint;
mod coverage;
mod hub;
mod lists;
mod notes;
mod server_log;
mod shapes;
mod source;

use clap::Subcommand;
use tilehone_core::Result;

use crate::Answer;

#[derive(Subcommand)]
pub enum Command {
    /// List the problems that a model or a server's log leads to, and write shape lists for `tune`
    Shapes(Box<shapes::Shapes>),
    /// Show that no layer falls back to an untuned kernel, at any token count
    Coverage(Box<coverage::Coverage>),
}

impl Command {
    pub fn run(self) -> Result<Answer> {
        match self {
            Self::Shapes(command) => command.run(),
            Self::Coverage(command) => command.run(),
        }
    }
}
