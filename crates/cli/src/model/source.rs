//! The flags that `shapes` and `coverage` share, and the model that they name.

use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use tilehone::coverage::{DEFAULT_MAX_TOKENS, Scope};
use tilehone_core::{ActivationFormat, Error, Result, WeightFormat, WeightLayout};
use tilehone_models::{Deployment, Engine, Model, Scheme};
use tilehone_tables::escape::quoted;

use super::checkpoint::Checkpoint;
use super::server_log::{self, Lookups};
use crate::options::weight_format;
use crate::output;

#[derive(Args)]
pub struct Source {
    /// A config.json, a folder that holds one, or a Hugging Face name (owner/name[@revision])
    #[arg(group = "source")]
    model: Option<PathBuf>,
    /// Take the shapes from the lookups in a server's log, plain or gzipped; `-` is standard input; may be repeated
    #[arg(long, value_name = "FILE", group = "source", conflicts_with_all = ["Serving", "preshuffle"])]
    pub from_log: Vec<PathBuf>,
    /// Leave out the log's lookups that found a tuned row
    #[arg(long, requires = "from_log")]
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
    /// Data-parallel degree: replicas of the --tp ranks in vLLM and ATOM, or groups among them in SGLang
    #[arg(long, value_name = "N")]
    dp: Option<usize>,
    /// Expert-parallel degree
    #[arg(long, value_name = "N", default_value_t = 1)]
    ep: usize,
    /// Run the shared expert as one more routed expert (257/9 for 256/8)
    #[arg(long)]
    fuse_shared: bool,
    /// Each rank holds the whole shared expert, as in SGLang with DeepEP
    #[arg(long, conflicts_with = "fuse_shared")]
    replicate_shared: bool,
    /// The engine, which decides how layers are fused and sharded
    #[arg(long, value_enum, ignore_case = true, default_value_t = EngineName::Vllm)]
    engine: EngineName,
    /// The experts' format; fp8, fp8_channel and bf16 apply to linear layers too, and fp8_32x32 only to those [default: the checkpoint's]
    #[arg(long, value_parser = weight_format(), ignore_case = true)]
    weights: Option<WeightFormat>,
    /// What the experts quantise tokens to [default: the engine's choice]
    #[arg(long, value_enum, ignore_case = true)]
    activations: Option<Activations>,
    /// Round the experts' model_dim and inter_dim up to a multiple of N, as an engine that pads them does
    #[arg(long, value_name = "N", default_value_t = 1)]
    pad_experts: usize,
    /// Also list and require 16-bit and batched linear layers, routers and the output layer
    #[arg(long)]
    all_layers: bool,
    /// Apply the rules for gated decoders to an architecture of no known family
    #[arg(long)]
    any_architecture: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum EngineName {
    Vllm,
    Sglang,
    Atom,
    Transformers,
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

    pub fn scope(&self) -> Scope {
        Scope { max_tokens: self.token_limit().unwrap_or(DEFAULT_MAX_TOKENS), all_layers: self.serving.all_layers }
    }

    /// The model's files, if a model is named.
    pub fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        self.model.as_deref().map(Checkpoint::open).transpose()
    }

    /// The layers as the engine has them.
    pub fn model(&self, checkpoint: &Checkpoint) -> Result<Model> {
        checkpoint.layers(&self.deployment()?)
    }

    /// The layers that lists and checks are of. For those, a 16-bit checkpoint stands for its copy in FP8.
    pub fn model_to_tune(&self, checkpoint: &Checkpoint) -> Result<Model> {
        let deployment = Deployment { assume_fp8: !self.serving.all_layers, ..self.deployment()? };
        let model = checkpoint.layers(&deployment)?;
        let quantizes_on_loading = deployment.engine == Engine::Transformers;
        if deployment.assume_fp8 && !model.is_quantized && deployment.weights.is_none() && !quantizes_on_loading {
            output::note(
                "note: the checkpoint is not quantised, so these are the shapes of a copy in FP8 blocks; \
                 --weights bf16 takes it as it is stored",
            );
        }
        Ok(model)
    }

    /// What the logs show, with the sizes that they leave out taken from `checkpoint`.
    pub fn lookups(&self, checkpoint: Option<&Checkpoint>) -> Result<Lookups> {
        let deployment = Deployment { assume_fp8: true, any_architecture: true, ..Deployment::default() };
        let model = checkpoint.map(|checkpoint| checkpoint.layers(&deployment)).transpose()?;
        server_log::read(&self.from_log, self.misses_only, model.as_ref())
    }

    fn deployment(&self) -> Result<Deployment> {
        let Serving { tp, dp, ep, fuse_shared, replicate_shared, engine, weights, activations, .. } = self.serving;
        Ok(Deployment {
            tp,
            dp,
            ep,
            fuse_shared,
            replicate_shared,
            pad_experts: self.serving.pad_experts,
            any_architecture: self.serving.any_architecture,
            assume_fp8: false,
            engine: match engine {
                EngineName::Vllm => Engine::Vllm,
                EngineName::Sglang => Engine::Sglang,
                EngineName::Atom => Engine::Atom,
                EngineName::Transformers => Engine::Transformers,
            },
            weights: weights.map(Scheme::from),
            half_tokens: half_tokens()?,
            half_experts: half_experts()?,
            activations: activations.map(|activations| match activations {
                Activations::Fp8 => ActivationFormat::Fp8,
                Activations::Mxfp8 => ActivationFormat::Mxfp8,
                Activations::Mxfp4 => ActivationFormat::Mxfp4,
                Activations::Bf16 => ActivationFormat::Unquantized,
            }),
            layout: if self.preshuffle { WeightLayout::Preshuffled } else { WeightLayout::Plain },
        })
    }
}

/// One of the plug-ins' variables, as they read it.
fn setting<T>(variable: &str, values: &str, read: impl Fn(&str) -> Option<T>) -> Result<T> {
    let text = std::env::var_os(variable).unwrap_or_default().to_string_lossy().into_owned();
    let refuse = || Error::Input(format!("{variable} is {}, but must be {values}", quoted(&text)));
    read(&text.to_lowercase().replace(' ', "")).ok_or_else(refuse)
}

fn half_tokens() -> Result<usize> {
    let read = |text: &str| if text.is_empty() { Some(Deployment::default().half_tokens) } else { text.parse().ok() };
    setting("TILEHONE_BF16_TOKENS", "a count of tokens, or 0", read)
}

fn half_experts() -> Result<bool> {
    setting("TILEHONE_BF16_EXPERTS", "1 or 0", |text| match text {
        "" | "0" | "false" | "no" | "off" => Some(false),
        "1" | "true" | "yes" | "on" => Some(true),
        _ => None,
    })
}
