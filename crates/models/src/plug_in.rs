//! What tilehone's kernels run, and which of those layers each engine's plug-in takes.
//!
//! A new weight format or a new plug-in changes this file and [`Scheme::kernel_format`], and no other in this crate.

use tilehone_core::{
    Activation, ActivationFormat, BLOCK, Dtype, Error, GemmProblem, MoeProblem, Problem, Result, WeightFormat,
    WeightLayout,
};

use crate::deployment::{Deployment, Engine};
use crate::layer::{Experts, Gating, Model, Shape};
use crate::quantization::Tool;
use crate::scheme::{Scheme, Stored};

/// The plug-ins read a 16-bit layer where the engine keeps it, so each of its rows must start on 16 bytes.
const HALF_ROW_MULTIPLE: usize = 8;

pub(crate) const MULTIPLIES_ITSELF: &str = "the model multiplies its weights itself";

/// A layer's problem, or why no kernel runs it.
type Outcome = std::result::Result<Problem, String>;

/// The plug-in of one engine, for one checkpoint.
pub(crate) struct PlugIn<'a> {
    pub deployment: &'a Deployment,
    /// The tool that quantised the checkpoint, if one did.
    pub tool: Option<Tool>,
    pub dtype: Dtype,
    pub layout: WeightLayout,
}

impl PlugIn<'_> {
    pub fn linear_problem(&self, [batch, n, k]: [usize; 3], scheme: &Scheme) -> Outcome {
        let Some(weights) = scheme.kernel_format().and_then(|format| format.describe().linear) else {
            return Err(format!("stored in {scheme}; --weights fp8 takes it as FP8 blocks"));
        };
        let layout = if *scheme == Scheme::Fp8 && batch == 1 { self.layout } else { WeightLayout::Plain };
        validated(Problem::Gemm(GemmProblem { m: 1, n, k, layout, weights, batch }))
    }

    /// # Errors
    /// If the deployment names activations that these weights do not run with.
    pub fn experts_problem(&self, shape: Shape, stored: &Stored, experts: &Experts) -> Result<Outcome> {
        let format = stored.scheme.kernel_format().filter(|format| !format.activations().is_empty());
        let (Shape::Moe { model_dim, inter_dim, expert, topk }, Some(weights)) = (shape, format) else {
            return Ok(Err(format!("stored in {}; --weights names the format they are served in", stored.scheme)));
        };
        if let Some(setting) = stored.reordered_by {
            return Ok(Err(format!("{setting} reorders the columns of their groups")));
        }
        let known = weights.activations();
        match experts.activations.filter(|asked| !known.contains(asked)) {
            // A 16-bit checkpoint may stand for a quantised copy, which the activations are then meant for.
            Some(asked) if weights == WeightFormat::Unquantized => {
                return Ok(Err(format!("stored in 16 bits, which do not run with {} activations", asked.name())));
            }
            Some(_) => {
                let names = Vec::from_iter(known.iter().map(|format| format.name())).join(", ");
                let weights = stored.scheme.name().to_uppercase();
                return Err(Error::Input(format!("with {weights} experts, --activations must be one of: {names}")));
            }
            None => {}
        }
        let activation = match &experts.gating {
            Gating::Silu => Activation::Silu,
            Gating::Gelu => Activation::Gelu,
            Gating::Swiglu => Activation::Swiglu,
            Gating::GeluTanh => Activation::GeluTanh,
            Gating::Situ => Activation::Situv2,
            Gating::Other(name) => {
                let known = Activation::ALL.map(Activation::name).join(", ");
                return Ok(Err(format!("their activation is {name:?}, but the kernels have gated {known}")));
            }
        };
        let keeps_16_bits = self.deployment.engine.is_server() && weights == WeightFormat::Mxfp4 && stored.weight_only;
        let usual = if keeps_16_bits { ActivationFormat::Unquantized } else { known[0] };
        Ok(validated(Problem::Moe(MoeProblem {
            token: 1,
            model_dim,
            inter_dim,
            expert,
            topk,
            activation,
            dtype: self.dtype,
            activations: experts.activations.unwrap_or(usual),
            weights,
            doweight_stage1: experts.doweight_stage1,
        })))
    }

    /// The most tokens for which the plug-in takes a linear layer, if it leaves larger batches to the engine.
    pub fn most_tokens(&self, shape: Shape, scheme: &Scheme) -> Option<usize> {
        let is_limited = *scheme == Scheme::Unquantized || matches!(shape, Shape::Batched { .. });
        (self.deployment.engine.is_server() && is_limited).then_some(self.deployment.half_tokens)
    }

    /// Why the plug-in leaves a layer to the engine, although a kernel could run it.
    pub fn declines(&self, shape: Shape, stored: &Stored) -> Option<String> {
        let engine = self.deployment.engine;
        match engine {
            Engine::Atom => Some(format!("there is no plug-in for {engine}")),
            Engine::Transformers => self.transformers_declines(shape, stored),
            Engine::Vllm | Engine::Sglang => match shape {
                Shape::Moe { inter_dim, .. } => self.server_declines_experts(inter_dim, stored),
                Shape::Gemm { k, .. } | Shape::Batched { k, .. } => self.server_declines_linear(shape, k, stored),
            },
        }
    }

    /// Whether `--weights` gave the layer its format, in which case the checkpoint's tool plays no part.
    fn is_named(&self, stored: &Stored) -> bool {
        self.deployment.weights.as_ref() == Some(&stored.scheme)
    }

    fn transformers_declines(&self, shape: Shape, stored: &Stored) -> Option<String> {
        let reason = match shape {
            _ if matches!(self.tool, Some(Tool::Quark | Tool::Other)) => {
                "tilehone.transformers does not load checkpoints with this quant_method"
            }
            Shape::Batched { .. } => MULTIPLIES_ITSELF,
            _ if stored.scheme == Scheme::Unquantized && !self.is_named(stored) => Model::UNQUANTIZED,
            _ => return None,
        };
        Some(reason.into())
    }

    fn server_declines_linear(&self, shape: Shape, k: usize, stored: &Stored) -> Option<String> {
        let (engine, is_16_bit) = (self.deployment.engine, stored.scheme == Scheme::Unquantized);
        let multiple = if is_16_bit { HALF_ROW_MULTIPLE } else { BLOCK };
        Some(match shape {
            _ if self.most_tokens(shape, &stored.scheme) == Some(0) => "TILEHONE_BF16_TOKENS is 0".into(),
            _ if !is_16_bit && stored.weight_only => format!("{engine} runs these FP8 weights on 16-bit activations"),
            _ if !k.is_multiple_of(multiple) => format!("{engine}'s plug-in needs K to be a multiple of {multiple}"),
            Shape::Batched { .. } if engine == Engine::Sglang || !(is_16_bit || stored.scheme == Scheme::Fp8) => {
                MULTIPLIES_ITSELF.into()
            }
            _ => return None,
        })
    }

    fn server_declines_experts(&self, inter_dim: usize, stored: &Stored) -> Option<String> {
        let (engine, is_named) = (self.deployment.engine, self.is_named(stored));
        let is_integer_tool = matches!(self.tool, Some(Tool::CompressedTensors | Tool::Integer));
        Some(match stored.scheme {
            Scheme::Unquantized if !(is_named || self.deployment.half_experts) => {
                "unquantised experts are taken only with TILEHONE_BF16_EXPERTS=1".into()
            }
            Scheme::Fp8 | Scheme::Fp8Channel | Scheme::Fp8Tensor if stored.weight_only => {
                format!("{engine} runs these FP8 weights on 16-bit activations")
            }
            Scheme::Fp8 if !inter_dim.is_multiple_of(BLOCK) && !matches!(self.tool, None | Some(Tool::Fp8)) => {
                format!("{engine} cuts this checkpoint's experts only between blocks of 128")
            }
            Scheme::Int { .. } if !(is_named || (is_integer_tool && stored.weight_only)) => {
                "the plug-in takes INT4 only from compressed-tensors, AWQ and GPTQ, with 16-bit activations".into()
            }
            Scheme::Nvfp4 if !is_named && self.tool == Some(Tool::Quark) => {
                "the plug-in takes NVFP4 only from ModelOpt and compressed-tensors".into()
            }
            _ => return None,
        })
    }
}

fn validated(problem: Problem) -> Outcome {
    problem.validate().map(|()| problem).map_err(|error| error.to_string())
}
