//! The commands that start from a model.

use clap::Subcommand;
use tilehone_core::Result;

use crate::Answer;

#[derive(Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self) -> Result<Answer> {
        match self {}
    }
}
