//! The commands that read tables and need no device.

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
