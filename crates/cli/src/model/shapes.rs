//! `tilehone shapes`.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;

use clap::{ArgGroup, Args, ValueEnum};
use serde_json::{Value, json};
use tilehone::coverage::{keys_to_tune, powers_of_two};
use tilehone_core::{Problem, Result};
use tilehone_models::{Role, Shape};
use tilehone_tables::Key;

use super::checkpoint::Checkpoint;
use super::server_log::Lookups;
use super::source::Source;
use super::{lists, notes};
use crate::Answer;
use crate::output::{self, Format, Rows};

const MOE_SIZES: [&str; 4] = ["model_dim", "inter_dim", "expert", "topk"];

#[derive(Args)]
#[command(group(ArgGroup::new("source").required(true).multiple(true)))]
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

/// A row of `--list`, with its operator.
type Listed = (Operator, Vec<Value>);

impl Shapes {
    pub fn run(self) -> Result<Answer> {
        match self.source.checkpoint()? {
            Some(checkpoint) if self.source.from_log.is_empty() => self.of_model(&checkpoint)?,
            checkpoint => self.of_log(self.source.lookups(checkpoint.as_ref())?)?,
        }
        Ok(Answer::Yes)
    }

    fn of_model(&self, checkpoint: &Checkpoint) -> Result<()> {
        let model = self.source.model(checkpoint)?;
        let mut overview = Rows::new(["layer", "shape", "runs_as", "weights", "count"]);
        let mut sizes = Vec::new();
        for layer in model.layers.iter().filter(|layer| layer.role == Role::Main || self.source.scope().all_layers) {
            let runs_as = match (layer.runs_as(), layer.weights.kernel_format()) {
                (Ok(Problem::Moe(moe)), _) => {
                    let (weights, activation) = (moe.weights.name(), moe.activation.name());
                    format!("{weights}, {:?} activations, {activation}", moe.activations).to_lowercase()
                }
                (Ok(_), Some(format)) => format.name().into(),
                _ => "not run".into(),
            };
            let cells = [layer.name.to_owned(), layer.shape.to_string(), runs_as, layer.weights.name()];
            overview.push(cells.map(Value::from).into_iter().chain([json!(layer.count)]));
            sizes.extend(match layer.shape {
                Shape::Gemm { n, k } => Some((Operator::Gemm, vec![json!(layer.name), json!(n), json!(k)])),
                Shape::Moe { model_dim, inter_dim, expert, topk } => {
                    Some((Operator::Moe, [model_dim, inter_dim, expert, topk].map(Value::from).into()))
                }
                Shape::Batched { .. } => None,
            });
        }
        self.print(&overview, sizes)?;
        notes::assumptions(&model);
        notes::layers_not_run(&model);
        notes::token_limit(&model, self.source.scope().all_layers);
        if let Some(place) = &self.output {
            let tuned = self.source.model_to_tune(checkpoint)?;
            lists::write_apart(place, keys_to_tune(&tuned, self.source.scope())?)?;
        }
        // Rounding down keeps "100%" for a model of which nothing is left.
        let percent = (model.share_of_bytes() * 1000.0).floor() / 10.0;
        let share = format!("tilehone runs {percent:.1}% of the weight bytes that one token reads");
        if self.format() == Format::Table && self.list.is_none() {
            return output::line(share);
        }
        output::note(share);
        Ok(())
    }

    fn of_log(&self, seen: Lookups) -> Result<()> {
        let mut overview = Rows::new(["family", "tokens", "shape", "lookup"]);
        let mut sizes = Vec::new();
        let mut refusals = BTreeSet::new();
        let lookup = |tuned: bool| json!(if tuned { "hit" } else { "miss" });
        for (key, &tuned) in &seen.keys {
            let (family, tokens) = (key.family().short_name(), Some(key.tokens()).filter(|&tokens| tokens > 0));
            overview.push([json!(family), json!(tokens), json!(key.describe_shape()), lookup(tuned)]);
            if key.family().is_moe() {
                sizes.push((Operator::Moe, MOE_SIZES.map(|column| json!(key.size(column))).into()));
            } else if key.family().key_columns()[0] == "M" {
                sizes.push((Operator::Gemm, vec![json!(family), json!(key.size("N")), json!(key.size("K"))]));
            }
            refusals.extend(key.problem().err().map(|reason| reason.to_string()));
        }
        for (&(inter_dim, expert), &tuned) in &seen.partial {
            let shape = format!("inter_dim={inter_dim} expert={expert}");
            overview.push([json!("fmoe"), Value::Null, json!(shape), lookup(tuned)]);
            sizes.push((Operator::Moe, vec![Value::Null, json!(inter_dim), json!(expert), Value::Null]));
        }
        self.print(&overview, sizes)?;
        for reason in refusals {
            output::note(format_args!("note: some shapes are for AITER alone: {reason}"));
        }
        if let Some(problem) = seen.incomplete() {
            output::note(format_args!("warning: {problem}, or they get no rows in a list"));
        }
        let Some(place) = &self.output else { return Ok(()) };
        let rows = |key: Key| match self.source.token_limit() {
            None if key.tokens() > 0 => vec![key],
            _ => powers_of_two(&key, self.source.scope().max_tokens).collect(),
        };
        lists::write_apart(place, seen.keys.into_keys().flat_map(rows).collect())
    }

    fn format(&self) -> Format {
        self.format.unwrap_or(if self.list.is_some() { Format::Csv } else { Format::Table })
    }

    fn print(&self, overview: &Rows, sizes: Vec<Listed>) -> Result<()> {
        let Some(wanted) = self.list else { return overview.print(self.format()) };
        let mut rows = if wanted == Operator::Gemm { Rows::new(["layer", "N", "K"]) } else { Rows::new(MOE_SIZES) };
        let mut seen = HashSet::new();
        for (_, cells) in
            sizes.into_iter().filter(|(operator, cells)| *operator == wanted && seen.insert(cells.clone()))
        {
            rows.push(cells);
        }
        rows.print(self.format())
    }
}
