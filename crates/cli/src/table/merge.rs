//! `tilehone merge`.

use std::path::PathBuf;

use clap::Args;
use tilehone_core::{Error, Result};
use tilehone_tables::{Family, Sheet, Table, discover, merge, replace_file, shapes};

use super::{counted, protect};
use crate::{Answer, output};

#[derive(Args)]
pub struct Merge {
    /// Tables of one family, or shape lists. A folder stands for its tables of the family that OUT's name gives
    #[arg(value_name = "TABLE", required = true)]
    inputs: Vec<PathBuf>,
    /// The file to write
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

impl Merge {
    pub fn run(self) -> Result<Answer> {
        let wanted = Family::of_file(&self.output);
        let mut files = discover(&self.inputs)?;
        files.retain(|file| self.inputs.contains(file) || wanted.is_none() || Family::of_file(file) == wanted);
        protect(files.iter().map(PathBuf::as_path), &self.output)?;
        let sheets = files.iter().map(|file| Sheet::read(file)).collect::<Result<Vec<_>>>()?;
        let destination = self.output.display();

        if !sheets.is_empty() && sheets.iter().all(is_shape_list) {
            if let Some(family) = wanted {
                let problem = format!("its name makes it a table of {family}, but the inputs are shape lists");
                return Err(Error::Input(format!("{destination}: {problem}")));
            }
            replace_file(&self.output, &shapes::merge(&sheets)?)?;
            output::note(format_args!("wrote {destination} from {}", counted(sheets.len(), "shape list")));
            return Ok(Answer::Yes);
        }

        // A file whose name gives no family is of the family that another name gives.
        let named = files.iter().find_map(|file| Family::of_file(file)).or(wanted);
        let open = |sheet: Sheet| match Family::of_file(sheet.path()).or(named) {
            Some(family) => Table::new(sheet, family),
            None => Table::from_sheet(sheet, false),
        };
        let tables = sheets.into_iter().map(open).collect::<Result<Vec<_>>>()?;
        let merged = merge(&tables)?;
        if let Some((wanted, family)) = wanted.zip(named).filter(|(wanted, family)| wanted != family) {
            let problem = format!("its name makes it a table of {wanted}, but the rows are of {family}");
            return Err(Error::Input(format!("{destination}: {problem}")));
        }
        replace_file(&self.output, &merged.bytes)?;
        let (rows, tables) = (counted(merged.rows, "row"), counted(tables.len(), "table"));
        output::note(format_args!(
            "wrote {destination}: {rows} from {tables}, less {}",
            counted(merged.dropped, "duplicate")
        ));
        Ok(Answer::Yes)
    }
}

fn is_shape_list(sheet: &Sheet) -> bool {
    let results = ["kernelName", "kernelName1", "BV"];
    Family::of_file(sheet.path()).is_none() && results.iter().all(|column| sheet.column(column).is_none())
}
