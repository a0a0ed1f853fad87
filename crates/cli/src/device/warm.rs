//! `tilehone warm`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use tilehone_core::{Error, Result};
use tilehone_tables::{Row, Tables};
use tilehone_tune::compile_all;

use super::backend;
use super::columns::count;
use super::progress::{Progress, note_elapsed};
use crate::Answer;
use crate::options::{TablesOption, TargetOptions};
use crate::output;

#[derive(Args)]
#[command(mut_arg("gfx", |gfx| gfx.help("Only the rows of this target, such as sm90_h100 [default: every row]")))]
pub struct Warm {
    /// Tables, or folders of them [default: those that the operators would read]
    #[arg(value_name = "TABLE")]
    paths: Vec<PathBuf>,
    /// A GEMM table whose name gives no family is of pre-shuffled weights
    #[arg(long)]
    preshuffle: bool,
    #[command(flatten)]
    tables: TablesOption,
    #[command(flatten)]
    target: TargetOptions,
}

impl Warm {
    pub fn run(self) -> Result<Answer> {
        let start = Instant::now();
        let base = if self.paths.is_empty() { Tables::load(&[])? } else { Tables::default() };
        let tables = base.with(&[self.paths, self.tables.tables].concat(), self.preshuffle)?;
        let TargetOptions { gfx, cu_num } = &self.target;
        let wanted = |row: &&Row| {
            gfx.as_ref().is_none_or(|gfx| gfx.eq_ignore_ascii_case(&row.target.gfx))
                && cu_num.is_none_or(|cu_num| cu_num as usize == row.target.cu_num)
        };
        let mut rows: Vec<&Row> = tables.rows().filter(wanted).collect();
        let total = rows.len();
        if total == 0 {
            let target = gfx.as_ref().map_or("a device that tilehone runs on", String::as_str);
            output::note(format_args!("error: the tables have no row for {target}"));
            return Ok(Answer::No);
        }
        let mut seen = HashSet::new();
        rows.retain(|row| seen.insert((&row.target, row.problem.with_tokens(0), &row.kernel)));

        let progress = Progress::new(rows.len());
        let results = compile_all(&rows, |Row { target, problem, kernel, .. }| {
            let catalog = backend::catalog(target)?;
            let compiled = catalog.fits(target, problem, kernel).and_then(|()| catalog.warm(target, problem, kernel));
            progress.advance();
            compiled
        });
        drop(progress);
        let (mut compiled, mut errors) = (0, 0);
        for (row, result) in rows.iter().zip(results) {
            match result {
                Ok(kernels) => compiled += kernels,
                Err(error @ Error::Unavailable(_)) => return Err(error),
                Err(error) => {
                    output::note(format_args!("error: {}: {error}", row.origin));
                    errors += 1;
                }
            }
        }
        note_elapsed(start);
        output::line(format_args!("{}: {} compiled, {errors} errors", count(total, "row"), count(compiled, "kernel")))?;
        Ok((errors == 0).into())
    }
}
