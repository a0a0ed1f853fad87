//! The flags that `shapes` and `coverage` share, and the model that they name.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum, value_parser};
use tilehone_core::{ActivationFormat, Error, Result, WeightFormat, WeightLayout};
use tilehone_models::{Config, Deployment, Engine, Model};
use tilehone_tables::text;

use super::hub;
use crate::output;

const DEFAULT_MAX_TOKENS: usize = 32768;

#[derive(Args)]
pub struct Source {
    /// A config.json, a folder that holds one, or a Hugging Face name (owner/name[@revision])
    #[arg(group = "source")]
    model: Option<PathBuf>,
    /// Take the shapes from AITER's or tilehone's lines in a server's log; `-` is standard input; may be repeated
    #[arg(long, value_name = "FILE", group = "source", conflicts_with_all = ["Serving", "preshuffle"])]
    pub from_log: Vec<PathBuf>,
    /// Leave out the log's lookups that found a tuned row
    #[arg(long, requires = "from_log", conflicts_with = "model")]
    pub misses_only: bool,
    /// The most tokens in a batch [default: 32768 for a model; otherwise only the token counts that occur]
    #[arg(long, value_name = "M", value_parser = value_parser!(u32).range(1..=1 << 22))]
    max_tokens: Option<u32>,
    /// Linear layers use the pre-shuffled GEMM family
    #[arg(long)]
    pub preshuffle: bool,
    #[command(flatten, next_help_heading = "How the model is served")]
    serving: Serving,
}

#[derive(Args)]
struct Serving {
    /// Tensor-parallel degree
    #[arg(long, value_name = "N", default_value_t = 1)]
    tp: usize,
    /// Expert-parallel degree
    #[arg(long, value_name = "N", default_value_t = 1)]
    ep: usize,
    /// Run the shared expert as one more routed expert (257/9 for 256/8)
    #[arg(long)]
    fuse_shared: bool,
    /// The engine, which decides how layers are fused
    #[arg(long, value_enum, ignore_case = true, default_value_t = EngineName::Vllm)]
    engine: EngineName,
    /// The experts' format; fp8 applies to linear layers too [default: the config's, or fp8 if it has none]
    #[arg(long, value_enum, ignore_case = true)]
    weights: Option<Weights>,
    /// What the experts quantise tokens to [default: 8 bits]
    #[arg(long, value_enum, ignore_case = true)]
    activations: Option<Activations>,
    /// Round the experts' model_dim and inter_dim up to a multiple of N, as an engine that pads them does
    #[arg(long, value_name = "N", default_value_t = 1)]
    pad_experts: usize,
    /// Apply the rules for gated decoders to an architecture of no known family
    #[arg(long)]
    any_architecture: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum EngineName {
    Vllm,
    Sglang,
    Transformers,
}

#[derive(Clone, Copy, ValueEnum)]
enum Weights {
    Fp8,
    Mxfp4,
    Mxfp8,
}

#[derive(Clone, Copy, ValueEnum)]
enum Activations {
    Fp8,
    Mxfp8,
    Mxfp4,
    #[value(alias = "fp16")]
    Bf16,
}

impl Source {
    /// `--max-tokens`, if it was given.
    pub fn token_limit(&self) -> Option<usize> {
        self.max_tokens.map(|most| most as usize)
    }

    pub fn max_tokens(&self) -> usize {
        self.token_limit().unwrap_or(DEFAULT_MAX_TOKENS)
    }

    pub fn names_activations(&self) -> bool {
        self.serving.activations.is_some()
    }

    /// The model's layers, unless the shapes come from elsewhere.
    pub fn model(&self) -> Result<Option<Model>> {
        let Some(name) = &self.model else { return Ok(None) };
        let (path, text) = config_text(name)?;
        let model = Config::parse(&text).and_then(|config| config.layers(&self.deployment()));
        model.map(Some).map_err(|error| Error::Input(format!("{}: {error}", path.display())))
    }

    fn deployment(&self) -> Deployment {
        let Serving { tp, ep, fuse_shared, engine, weights, activations, pad_experts, any_architecture } = self.serving;
        Deployment {
            tp,
            ep,
            fuse_shared,
            pad_experts,
            any_architecture,
            engine: match engine {
                EngineName::Vllm => Engine::Vllm,
                EngineName::Sglang => Engine::Sglang,
                EngineName::Transformers => Engine::Transformers,
            },
            weights: weights.map(|weights| match weights {
                Weights::Fp8 => WeightFormat::Fp8,
                Weights::Mxfp4 => WeightFormat::Mxfp4,
                Weights::Mxfp8 => WeightFormat::Mxfp8,
            }),
            activations: activations.map(|activations| match activations {
                Activations::Fp8 => ActivationFormat::Fp8,
                Activations::Mxfp8 => ActivationFormat::Mxfp8,
                Activations::Mxfp4 => ActivationFormat::Mxfp4,
                Activations::Bf16 => ActivationFormat::Unquantized,
            }),
            layout: if self.preshuffle { WeightLayout::Preshuffled } else { WeightLayout::Plain },
        }
    }
}

/// The config's text, and what to call it in messages.
fn config_text(model: &Path) -> Result<(PathBuf, String)> {
    let is_local = model.exists() || model.parent().is_some_and(Path::is_dir);
    let path = match model.to_str().and_then(hub::Name::parse).filter(|_| !is_local) {
        None if model.is_dir() => model.join("config.json"),
        None => model.to_owned(),
        Some(name) => match name.cached() {
            Some(path) => path,
            None => return Ok((model.to_owned(), text::decode(model, name.download()?)?)),
        },
    };
    text::read(&path).map(|text| (path, text))
}

/// Prints the model's assumptions, and names each layer that tilehone does not run.
pub fn print_notes(model: &Model) {
    model.notes.iter().for_each(|note| output::note(format_args!("note: {note}")));
    let refused = model.layers.iter().filter_map(|layer| Some((layer.name, layer.problem.as_ref().err()?.as_str())));
    let mut by_reason: Vec<(&str, Vec<&str>)> = Vec::new();
    for (name, reason) in refused.chain(model.left_out.iter().copied()) {
        match by_reason.iter_mut().find(|(other, _)| *other == reason) {
            Some((_, names)) => names.push(name),
            None => by_reason.push((reason, vec![name])),
        }
    }
    for (reason, names) in by_reason {
        output::note(format_args!("note: not run by tilehone: {} ({reason})", names.join(", ")));
    }
}

/// Refuses a model that leaves nothing to tune or to check.
pub fn require_runnable(model: &Model) -> Result<()> {
    if model.layers.iter().any(|layer| layer.problem.is_ok()) {
        return Ok(());
    }
    Err(Error::Input("tilehone runs no layer of this model as it is stored; --weights names another format".into()))
}
