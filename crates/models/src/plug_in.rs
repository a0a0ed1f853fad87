//! What tilehone's kernels run, and which of those layers each engine's plug-in takes.
//!
//! A new weight format or a new plug-in changes this file and [`Scheme::kernel_format`], and no other in this crate.

use tilehone_core::{
    Activation, ActivationFormat, BLOCK, Dtype, Error, GemmProblem, MoeProblem, Problem, Result, WeightFormat,
    WeightLayout,
};

use crate::deployment::Engine;
use crate::layer::{Experts, Gating, Shape};
use crate::quantization::Tool;
use crate::scheme::{Scheme, Stored};

/// A layer's problem, or why no kernel runs it.
type Outcome = std::result::Result<Problem, String>;

/// The plug-in of one engine, for one checkpoint.
pub(crate) struct PlugIn {
    pub engine: Engine,
    /// The tool that quantised the checkpoint, if one did.
    pub tool: Option<Tool>,
    pub dtype: Dtype,
    pub layout: WeightLayout,
}

impl PlugIn {
    pub fn linear_problem(&self, shape: Shape, scheme: &Scheme) -> Outcome {
        let Shape::Gemm { n, k } = shape else { return Err("is a batched GEMM".into()) };
        if *scheme != Scheme::Fp8 {
            return Err(format!("stored in {scheme}; --weights fp8 takes it as FP8 blocks"));
        }
        validated(Problem::Gemm(GemmProblem::fp8(1, n, k, self.layout)))
    }

    /// # Errors
    /// If the deployment names activations that these weights do not run with.
    pub fn experts_problem(&self, shape: Shape, stored: &Stored, experts: &Experts) -> Result<Outcome> {
        let (Shape::Moe { model_dim, inter_dim, expert, topk }, Some(weights)) = (shape, stored.scheme.kernel_format())
        else {
            return Ok(Err(format!("stored in {}; --weights names the format they are served in", stored.scheme)));
        };
        let known = weights.activations();
        if experts.activations.is_some_and(|asked| !known.contains(&asked)) {
            let names = format!("{known:?}").replace("Unquantized", "bf16").replace(['[', ']'], "").to_lowercase();
            let weights = stored.scheme.name().to_uppercase();
            return Err(Error::Input(format!("with {weights} experts, --activations must be one of: {names}")));
        }
        let activation = match &experts.gating {
            Gating::Silu => Activation::Silu,
            Gating::Gelu => Activation::Gelu,
            Gating::Swiglu => Activation::Swiglu,
            Gating::GeluTanh => return Ok(Err(lacks_activation("gelu_tanh"))),
            Gating::Situ => return Ok(Err(lacks_activation("situ"))),
            Gating::Other(name) => return Ok(Err(lacks_activation(name))),
        };
        let keeps_16_bits = self.engine == Engine::Vllm && weights == WeightFormat::Mxfp4 && stored.weight_only;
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

    /// Why the plug-in leaves a layer to the engine, although a kernel could run it.
    pub fn declines(&self, shape: Shape, stored: &Stored) -> Option<String> {
        let is_fp8 = stored.scheme == Scheme::Fp8;
        let reason = match (self.engine, shape) {
            (Engine::Sglang | Engine::Atom, _) => return Some(format!("there is no plug-in for {}", self.engine)),
            (Engine::Transformers, _) if !matches!(self.tool, None | Some(Tool::Fp8 | Tool::Mxfp4)) => {
                "tilehone.transformers loads only checkpoints whose quant_method is fp8 or mxfp4"
            }
            (Engine::Vllm, _) if is_fp8 && stored.weight_only => "vLLM runs these FP8 weights on 16-bit activations",
            (Engine::Vllm, Shape::Gemm { k, .. }) if !k.is_multiple_of(BLOCK) => {
                "vLLM's plug-in needs K to be a multiple of 128"
            }
            (Engine::Vllm, Shape::Moe { inter_dim, .. })
                if is_fp8 && !inter_dim.is_multiple_of(BLOCK) && !matches!(self.tool, None | Some(Tool::Fp8)) =>
            {
                "vLLM cuts this checkpoint's experts only between blocks of 128"
            }
            _ => return None,
        };
        Some(reason.into())
    }
}

fn lacks_activation(name: &str) -> String {
    format!("their activation is {name:?}, but the kernels have gated silu, gelu and swigluoai")
}

fn validated(problem: Problem) -> Outcome {
    problem.validate().map(|()| problem).map_err(|error| error.to_string())
}
