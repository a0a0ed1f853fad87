//! `tilehone bench`.

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use serde_json::Value;
use tilehone_core::{Error, Kernel, Problem, Result};
use tilehone_tables::{Tables, shapes};
use tilehone_tune::Timing;

use super::backend::open_operators;
use super::columns::{ProblemRows, count, decimal, geometric_mean};
use super::progress::{Progress, note_elapsed};
use crate::Answer;
use crate::options::{DeviceOption, TablesOption, WeightsOption};
use crate::output::{self, Format};

#[derive(Args)]
pub struct Bench {
    /// A shape list or a folder of them; may be repeated
    #[arg(short, long, alias = "untune_file", required = true, num_args = 1.., value_name = "SHAPES")]
    input: Vec<PathBuf>,
    /// Also time this kernel (FIRST+SECOND for a MoE); may be repeated
    #[arg(long, value_name = "NAME")]
    kernel: Vec<Kernel>,
    /// The GEMM shapes are of pre-shuffled weights
    #[arg(long)]
    preshuffle: bool,
    #[command(flatten)]
    weights: WeightsOption,
    #[command(flatten)]
    tables: TablesOption,
    #[command(flatten)]
    device: DeviceOption,
    /// How to print the rows
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

impl Bench {
    pub fn run(self) -> Result<Answer> {
        let start = Instant::now();
        let listed = shapes::read_problems_as(&self.input, self.preshuffle, self.weights.weights)?;
        let problems: Vec<Problem> = listed.iter().map(|&(problem, _)| problem).collect();
        let tables = Tables::load(&[])?.with(&self.tables.tables, self.preshuffle)?;
        let device = open_operators(self.device.device, &tables)?;
        let mut names = self.kernel.iter().flat_map(|kernel| std::iter::once(&kernel.name).chain(&kernel.name2));
        if let Some(name) = names.find(|name| device.backend().catalog().entry(name).is_none()) {
            return Err(Error::Input(format!("this device has no kernel `{name}`; `tilehone kernels` lists them")));
        }

        let progress = Progress::new(problems.len());
        let results =
            tilehone_tune::bench(&**device.backend(), &device, &problems, &self.kernel, &|| progress.advance())?;
        drop(progress);

        let mut rows = ProblemRows::new(&["role", "us", "default_us", "speedup", "limit_pct", "step", "kernel"]);
        let (mut gains, mut fine) = (Vec::new(), true);
        for ((problem, origin), result) in listed.into_iter().zip(results) {
            let mut fail = |error| {
                output::note(format_args!("error: {origin}: {problem}: {error}"));
                fine = false;
            };
            let Ok(race) = result.map_err(&mut fail) else { continue };
            let mut push = |role: &str, step: Value, Timing { kernel, gain }: &Timing| {
                let times = [decimal(gain.new_us, 2), decimal(gain.old_us, 2), decimal(gain.speedup, 3)];
                let rest = [decimal(100.0 * race.floor_us / gain.new_us, 1), step, kernel.to_string().into()];
                rows.push(problem, std::iter::once(role.into()).chain(times).chain(rest));
            };
            push("dispatched", race.step.name().into(), &race.dispatched);
            if race.default.kernel != race.dispatched.kernel {
                push("default", Value::Null, &race.default);
            }
            for named in &race.named {
                named.clone().map_or_else(&mut fail, |timing| push("named", Value::Null, &timing));
            }
            gains.push(race.dispatched.gain.speedup);
        }
        note_elapsed(start);
        let summary = geometric_mean(&gains).map_or_else(
            || "no shape was timed".into(),
            |gain| format!("{}: {gain:.3}x over the default (geometric mean)", count(gains.len(), "shape")),
        );
        rows.print(self.format, &summary)?;
        Ok(fine.into())
    }
}
