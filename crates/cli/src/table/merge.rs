//! `tilehone merge`.

use std::path::PathBuf;

use clap::Args;
use tilehone_core::Result;
use tilehone_tables::escape::shown;
use tilehone_tables::{Content, MergeOutcome, merge_files};

use crate::Answer;
use crate::output::{self, counted};

#[derive(Args)]
pub struct Merge {
    /// Tables of one family, or shape lists. A folder stands for its tables of the family that OUT's name gives
    #[arg(value_name = "TABLE", required = true)]
    inputs: Vec<PathBuf>,
    /// The file to write, which may be one of the inputs. If it would lose a row, it is kept as OUT.bak
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

impl Merge {
    pub fn run(self) -> Result<Answer> {
        let MergeOutcome { content, inputs, rows, dropped } = merge_files(&self.inputs, &self.output)?;
        let output = shown(&self.output);
        if content == Content::ShapeList {
            output::note(format_args!("wrote {output} from {}", counted(inputs, "shape list")));
        } else {
            let (rows, tables, dropped) =
                (counted(rows, "row"), counted(inputs, "table"), counted(dropped, "duplicate"));
            output::note(format_args!("wrote {output}: {rows} from {tables}, less {dropped}"));
        }
        Ok(Answer::Yes)
    }
}
