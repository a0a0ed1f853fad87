//! `tilehone coverage`.

use std::fmt::Write;
use std::path::PathBuf;

use clap::{ArgGroup, Args};
use serde_json::json;
use tilehone::coverage::{self, Checked, Gap, Report};
use tilehone_core::{Error, Result};
use tilehone_tables::amd::Rules;
use tilehone_tables::is_amd;

use super::source::Source;
use super::{lists, notes};
use crate::Answer;
use crate::options::{DeviceOption, TablesOption, TargetOptions};
use crate::output::{self, Format, Rows};

#[derive(Args)]
#[command(group(ArgGroup::new("source").required(true).multiple(true)))]
pub struct Coverage {
    /// Check the shapes in this list or folder, in place of a model; may be repeated
    #[arg(short, long, value_name = "SHAPES", group = "source")]
    #[arg(conflicts_with_all = ["model", "from_log", "Serving", "misses_only"])]
    input: Vec<PathBuf>,
    /// Add the shapes whose tuning would close the gaps to the lists in this folder
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// How the gaps are printed
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// For an AMD target, the version of AITER's lookup: e404860 or later
    #[arg(long, value_name = "VERSION", default_value_t)]
    aiter_rules: Rules,
    #[command(flatten)]
    tables: TablesOption,
    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    device: DeviceOption,
    #[command(flatten)]
    source: Source,
}

impl Coverage {
    pub fn run(self) -> Result<Answer> {
        let checkpoint = self.source.checkpoint()?;
        let (target, kernels) = self.target.resolve(&self.device)?;
        let mut checker = coverage::Coverage::open(&target, &self.tables.tables)?.with_aiter_rules(self.aiter_rules);
        if let Some(kernels) = kernels {
            checker = checker.with_libtypes(kernels.libtypes);
        }

        let (report, noun, is_every_count) = match checkpoint {
            Some(checkpoint) if self.source.from_log.is_empty() => {
                let model = self.source.model_to_tune(&checkpoint)?;
                notes::assumptions(&model);
                if !is_amd(&target) {
                    notes::layers_not_run(&model);
                    notes::token_limit(&model, self.source.scope().all_layers);
                }
                (checker.check_model(&model, self.source.scope())?, "layers", true)
            }
            checkpoint => {
                let keys = if self.input.is_empty() {
                    let seen = self.source.lookups(checkpoint.as_ref())?;
                    seen.incomplete().map_or(Ok(()), |problem| Err(Error::Input(problem)))?;
                    seen.keys.into_keys().collect()
                } else {
                    coverage::read_lists(&self.input, self.source.preshuffle)?
                };
                let gives_no_count = !self.source.from_log.is_empty() && keys.iter().all(|key| key.tokens() == 0);
                let limit = self.source.token_limit();
                (checker.check_keys(keys, limit)?, "shapes", limit.is_some() || gives_no_count)
            }
        };

        report.notes.iter().for_each(|note| output::note(format_args!("note: {note}")));
        report.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
        let extent = match is_every_count {
            true => format!("at every M up to {}", self.source.scope().max_tokens),
            false => "at each listed M".into(),
        };
        let optional = if is_amd(&target) { "16-bit or batched layers" } else { "layers of other formats" };
        self.print(&report, optional, &format!("{noun} tuned {extent} on {target}"))?;
        match &self.output {
            Some(place) if is_amd(&target) => lists::write(place, &report.keys_to_tune)?,
            Some(place) => lists::write_apart(place, report.keys_to_tune.clone())?,
            None => {}
        }
        Ok(report.passes().into())
    }

    fn print(&self, report: &Report, optional_noun: &str, conclusion: &str) -> Result<()> {
        let (required, optional): (Vec<&Checked>, Vec<&Checked>) =
            report.shapes.iter().partition(|shape| shape.is_required);
        let tuned = |shapes: &[&Checked]| shapes.iter().filter(|shape| shape.gaps.is_empty()).count();
        let mut summary = String::new();
        if !optional.is_empty() {
            let (tuned, all) = (tuned(&optional), optional.len());
            let _ = writeln!(summary, "{tuned}/{all} {optional_noun} tuned; only --all-layers requires them");
        }
        let _ = write!(summary, "{}/{} {conclusion}", tuned(&required), required.len());
        if self.format == Format::Table {
            // Beside layers that do not count, the tuned ones are named too, so that each layer has its answer.
            let shown = report.shapes.iter().filter(|shape| !shape.gaps.is_empty() || !optional.is_empty());
            return output::line(shown.map(paragraph).collect::<String>() + &summary);
        }
        let mut rows = Rows::new(["layer", "shape", "from", "to", "step", "why"]);
        for Checked { name, shape, gaps, .. } in required {
            for Gap { from, to, step, why, .. } in gaps {
                rows.push([json!(name), json!(shape), json!(from), json!(to), json!(step), json!(why)]);
            }
        }
        rows.print(self.format)?;
        output::note(summary);
        Ok(())
    }
}

/// A shape and its gaps. One that is not required shows only its first few.
fn paragraph(checked: &Checked) -> String {
    const FEW: usize = 3;

    let (mark, most) = if checked.is_required { ("", usize::MAX) } else { (" (not required)", FEW) };
    let mut text = format!("{}{mark}: {}\n", checked.name, checked.shape);
    for Gap { from, to, step, why, .. } in checked.gaps.iter().take(most) {
        let range = if from == to { format!("M {from}") } else { format!("M {from} to {to}") };
        let _ = writeln!(text, "  {range}: {step}; {why}");
    }
    match checked.gaps.len() {
        0 => text + "  tuned\n",
        gaps if gaps > most => text + &format!("  and {} more, which --all-layers lists\n", gaps - most),
        _ => text,
    }
}
