//! `tilehone coverage`.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use serde_json::json;
use tilehone_core::{Problem, Result, WeightFormat};
use tilehone_models::Model;
use tilehone_tables::{Key, shapes};

use super::gaps::{Demand, Judge, Tokens};
use super::source::{self, Source};
use super::{lists, server_log};
use crate::Answer;
use crate::options::{DeviceOption, TablesOption, TargetOptions};
use crate::output::{self, Format, Rows};

#[derive(Args)]
#[command(group(ArgGroup::new("source").required(true)))]
pub struct Coverage {
    /// Check the shapes in this list or folder, in place of a model; may be repeated
    #[arg(short, long, value_name = "SHAPES", group = "source", conflicts_with_all = ["Serving", "misses_only"])]
    input: Vec<PathBuf>,
    /// Add the shapes whose tuning would close the gaps to the lists in this folder
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// How the gaps are printed
    #[arg(long, value_enum, default_value_t)]
    format: Format,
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
        let model = self.source.model()?;
        let judge = Judge::open(&self.target, &self.device, &self.tables.tables)?;
        let (demands, noun) = match &model {
            Some(model) => (self.of_model(model, &judge)?, "layers"),
            None => (self.of_lists()?, "shapes"),
        };

        let mut rows = Rows::new(["layer", "shape", "from", "to", "step", "why"]);
        let mut page = String::new();
        let mut closing = Vec::new();
        let mut covered = 0;
        for demand in &demands {
            let (name, shape) = (&demand.name, demand.key.describe_shape());
            let gaps = judge.gaps(demand)?;
            if gaps.is_empty() {
                covered += 1;
            } else {
                page += &format!("{name}: {shape}\n");
            }
            for gap in &gaps {
                let (from, to) = (gap.from, gap.to);
                let range = if from == to { format!("M {from}") } else { format!("M {from} to {to}") };
                page += &format!("  {range}: {}; {}\n", gap.step, gap.why);
                rows.push([json!(name), json!(shape), json!(from), json!(to), json!(gap.step), json!(gap.why)]);
            }
            closing.extend(judge.closing(demand, &gaps));
        }

        let extent = match (&model, self.source.token_limit()) {
            (None, None) => "at each listed M".into(),
            _ => format!("at every M up to {}", self.source.max_tokens()),
        };
        let summary = format!("{covered}/{} {noun} tuned {extent} on {}", demands.len(), judge.target);
        if self.format == Format::Table {
            output::line(page + &summary)?;
        } else {
            rows.print(self.format)?;
            output::note(summary);
        }
        if let Some(place) = &self.output {
            lists::write(place, &closing)?;
        }
        Ok((covered == demands.len()).into())
    }

    fn of_model(&self, model: &Model, judge: &Judge) -> Result<Vec<Demand>> {
        source::print_notes(model);
        source::require_runnable(model)?;
        let most = self.source.max_tokens();
        let mut demands = Vec::new();
        for layer in &model.layers {
            let Ok(problem) = &layer.problem else { continue };
            let is_mxfp4 = matches!(problem, Problem::Moe(moe) if moe.weights == WeightFormat::Mxfp4);
            if is_mxfp4 && judge.is_amd() && !self.source.names_activations() {
                output::note(
                    "note: assuming 8-bit activations; unless the engine interleaves gate and up, AITER quantises to \
                     FP4 for MXFP4 experts, which --activations mxfp4 checks",
                );
            }
            let tokens = Tokens::Every {
                most: most.saturating_mul(layer.rows_per_token),
                top_row: layer.problems(most).last().map_or(most, Problem::tokens),
            };
            demands.push(Demand { name: layer.name.into(), key: judge.key(problem)?, tokens });
        }
        Ok(demands)
    }

    /// One demand for each shape of the lists or logs.
    fn of_lists(&self) -> Result<Vec<Demand>> {
        let mut keys: Vec<Key> = if self.input.is_empty() {
            server_log::read(&self.source.from_log, self.source.misses_only)?.into_iter().map(|(key, _)| key).collect()
        } else {
            let keys: Vec<Key> =
                shapes::read(&self.input, self.source.preshuffle)?.into_iter().map(|s| s.key).collect();
            if keys.is_empty() {
                return Err(tilehone_core::Error::Input(format!("{}: no shapes to check", self.input[0].display())));
            }
            keys
        };
        keys.sort();
        let demand = |keys: &[Key]| Demand {
            name: keys[0].family().short_name(),
            key: keys[0].clone(),
            tokens: match self.source.token_limit() {
                Some(most) => Tokens::Every { most, top_row: most.next_power_of_two() },
                None => Tokens::Listed(keys.iter().map(Key::tokens).collect()),
            },
        };
        Ok(keys.chunk_by(|a, b| a.with_tokens(b.tokens()) == *b).map(demand).collect())
    }
}
