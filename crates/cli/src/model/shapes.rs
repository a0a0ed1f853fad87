//! `tilehone shapes`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::{ArgGroup, Args, ValueEnum};
use serde_json::json;
use tilehone_core::{Problem, Result};
use tilehone_models::{Model, Shape};
use tilehone_tables::Key;

use super::source::{self, Source};
use super::{lists, server_log};
use crate::Answer;
use crate::output::{self, Format, Rows};

const MOE_SIZES: [&str; 4] = ["model_dim", "inter_dim", "expert", "topk"];

#[derive(Args)]
#[command(group(ArgGroup::new("source").required(true)))]
pub struct Shapes {
    /// Add the shapes to the lists in this folder, with M at each power of two up to --max-tokens
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// Print only one operator's sizes, whatever the layers' precision
    #[arg(long, value_enum, value_name = "OPERATOR")]
    list: Option<Operator>,
    /// How rows are printed [default: csv with --list, otherwise table]
    #[arg(long, value_enum)]
    format: Option<Format>,
    #[command(flatten)]
    source: Source,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Operator {
    /// layer,N,K
    Gemm,
    /// model_dim,inter_dim,expert,topk
    Moe,
}

impl Shapes {
    pub fn run(self) -> Result<Answer> {
        match self.source.model()? {
            Some(model) => self.of_model(&model)?,
            None => self.of_log(server_log::read(&self.source.from_log, self.source.misses_only)?)?,
        }
        Ok(Answer::Yes)
    }

    fn of_model(&self, model: &Model) -> Result<()> {
        let mut overview = Rows::new(["layer", "shape", "runs_as"]);
        for layer in &model.layers {
            let runs_as = match &layer.problem {
                Ok(Problem::Gemm(_)) => "fp8".into(),
                Ok(Problem::Moe(moe)) => {
                    let (weights, activation) = (moe.weights, moe.activation);
                    format!("{weights:?}, {:?} activations, {activation:?}", moe.activations).to_lowercase()
                }
                Err(_) => "not run".into(),
            };
            overview.push([layer.name.to_owned(), layer.shape.to_string(), runs_as]);
        }
        self.print(&overview, model.layers.iter().map(|layer| (layer.name.to_owned(), layer.shape)))?;
        source::print_notes(model);
        let Some(place) = &self.output else { return Ok(()) };
        source::require_runnable(model)?;
        let problems = model.layers.iter().flat_map(|layer| layer.problems(self.source.max_tokens()));
        lists::write(place, &problems.map(|problem| Key::from(&problem)).collect::<Vec<_>>())
    }

    fn of_log(&self, seen: Vec<(Key, bool)>) -> Result<()> {
        let mut overview = Rows::new(["family", "tokens", "shape", "lookup"]);
        let mut sizes = Vec::new();
        let mut refusals = BTreeSet::new();
        for (key, tuned) in &seen {
            let family = key.family().short_name();
            let lookup = if *tuned { "hit" } else { "miss" };
            overview.push([json!(family), json!(key.tokens()), json!(key.describe_shape()), json!(lookup)]);
            let size = |column| key.size(column).unwrap_or(0);
            let [model_dim, inter_dim, expert, topk] = MOE_SIZES.map(size);
            let moe = Shape::Moe { model_dim, inter_dim, expert, topk };
            sizes.push((family, if key.family().is_moe() { moe } else { Shape::Gemm { n: size("N"), k: size("K") } }));
            refusals.extend(key.problem().err().map(|reason| reason.to_string()));
        }
        sizes.dedup();
        self.print(&overview, sizes.into_iter())?;
        refusals
            .iter()
            .for_each(|reason| output::note(format_args!("note: some shapes are for AITER alone: {reason}")));
        let Some(place) = &self.output else { return Ok(()) };
        let keys = seen.into_iter().map(|(key, _)| key);
        lists::write_apart(
            place,
            match self.source.token_limit() {
                Some(most) => keys.flat_map(|key| lists::powers_of_two(&key, most).collect::<Vec<_>>()).collect(),
                None => keys.collect(),
            },
        )
    }

    fn print(&self, overview: &Rows, shapes: impl Iterator<Item = (String, Shape)>) -> Result<()> {
        let Some(operator) = self.list else { return overview.print(self.format.unwrap_or_default()) };
        let mut rows = if operator == Operator::Gemm { Rows::new(["layer", "N", "K"]) } else { Rows::new(MOE_SIZES) };
        for (name, shape) in shapes {
            match (operator, shape) {
                (Operator::Gemm, Shape::Gemm { n, k }) => rows.push([json!(name), json!(n), json!(k)]),
                (Operator::Moe, Shape::Moe { model_dim, inter_dim, expert, topk }) => {
                    rows.push([model_dim, inter_dim, expert, topk]);
                }
                _ => {}
            }
        }
        rows.print(self.format.unwrap_or(Format::Csv))
    }
}
