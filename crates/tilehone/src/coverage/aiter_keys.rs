//! The table family and key under which AITER looks up a model's layer.

use tilehone_core::{ActivationFormat, Dtype, WeightLayout};
use tilehone_models::{Engine, Experts, Gating, Layer, Model, Scheme, Shape};
use tilehone_tables::{Family, Key};

const FP4: &str = "torch.float4_e2m1fn_x2";
const INT8: &str = "torch.int8";

/// The layer's key at one token on the AMD architecture `gfx`, or why AITER has no table for it.
///
/// `activations` are what MXFP4 experts quantise tokens to.
pub(super) fn key(model: &Model, layer: &Layer, gfx: &str, activations: ActivationFormat) -> Result<Key, String> {
    let dtype = if model.dtype == Dtype::F16 { "torch.float16" } else { "torch.bfloat16" };
    let fp8 = if gfx == "gfx942" { "torch.float8_e4m3fnuz" } else { "torch.float8_e4m3fn" };
    let lacks = || format!("AITER has no table for such a layer in {}", layer.weights);
    let (family, sizes, rest): (Family, Vec<usize>, Vec<&str>) = match (layer.shape, &layer.experts) {
        (Shape::Moe { model_dim, inter_dim, expert, topk }, Some(experts)) => {
            let tokens = match activations {
                ActivationFormat::Mxfp4 => FP4,
                ActivationFormat::Unquantized => dtype,
                _ => fp8,
            };
            let [tokens, weights, scales] = match layer.weights {
                Scheme::Unquantized => [dtype, dtype, "No"],
                Scheme::Fp8 => [fp8, fp8, "per_1x128"],
                Scheme::Fp8Channel => [fp8, fp8, "per_Token"],
                Scheme::Fp8Tensor => [fp8, fp8, "per_Tensor"],
                Scheme::Mxfp8 => [tokens, fp8, "per_1x32"],
                Scheme::Mxfp4 => [tokens, FP4, "per_1x32"],
                Scheme::Int { bits: 4, group: 32 } => [dtype, "torch.int4", "per_1x32"],
                Scheme::Int { bits: 8, group: 0 } => [INT8, INT8, "per_Token"],
                _ => return Err(lacks()),
            };
            let rest = vec![activation(experts)?, dtype, tokens, weights, scales, "1", flag(experts.doweight_stage1)];
            (Family::Fmoe, vec![1, model_dim, inter_dim, expert, topk], rest)
        }
        (Shape::Gemm { n, k }, _) => {
            let (is_shuffled, is_atom) = (model.layout == WeightLayout::Preshuffled, model.engine == Engine::Atom);
            let (family, rest) = match layer.weights {
                Scheme::Unquantized => (Family::Bf16, vec![flag(layer.bias), dtype, dtype, "0", "0"]),
                Scheme::Fp8 if is_shuffled => (Family::BlockscalePreshuffled, vec![]),
                Scheme::Fp8 => (Family::Blockscale, vec![]),
                // ATOM hands per-tensor weights, with their scales, to the operator for 16-bit weights.
                Scheme::Fp8Tensor if is_atom => (Family::Bf16, vec![flag(layer.bias), fp8, dtype, "1", "0"]),
                Scheme::Fp8Channel if is_shuffled => (Family::A8w8Preshuffled, vec![fp8]),
                Scheme::Fp8Channel | Scheme::Fp8Tensor => (Family::A8w8, vec![fp8]),
                Scheme::Int { bits: 8, group: 0 } => (Family::A8w8, vec![INT8]),
                Scheme::Mxfp4 if gfx != "gfx942" => (Family::A4w4, vec![]),
                _ => return Err(lacks()),
            };
            // ATOM pads the rows of shuffled per-channel weights.
            let n = if is_atom && family == Family::A8w8Preshuffled { n.next_multiple_of(128) } else { n };
            (family, vec![1, n, k], rest)
        }
        (Shape::Batched { batch, n, k }, _) => match layer.weights {
            Scheme::Fp8 if gfx != "gfx942" => (Family::MxscaleBatched, vec![batch, 1, n, k], vec![]),
            Scheme::Unquantized => (Family::Bf16Batched, vec![batch, 1, n, k], vec![]),
            _ => return Err(lacks()),
        },
        (Shape::Moe { .. }, None) => return Err(lacks()),
    };
    let cells = sizes.iter().map(usize::to_string).chain(rest.into_iter().map(String::from));
    Key::new(family, cells).map_err(|error| error.to_string())
}

fn activation(experts: &Experts) -> Result<&'static str, String> {
    match &experts.gating {
        Gating::Silu => Ok("Silu"),
        Gating::Gelu | Gating::GeluTanh => Ok("Gelu"),
        Gating::Swiglu => Ok("Swiglu"),
        Gating::Situ => Ok("Situv2"),
        Gating::Other(name) => Err(format!("AITER lacks the activation {name:?}")),
    }
}

const fn flag(is_set: bool) -> &'static str {
    if is_set { "1" } else { "0" }
}
