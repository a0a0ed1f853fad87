//! Dense MLPs, shared experts and routed experts.

use serde_json::Value;
use tilehone_core::{ActivationFormat, BLOCK, Error, MX_GROUP, Result};

use super::builder::Builder;
use super::linear::{Axis, Linear, Precision};
use super::recurrent::hybrid_block;
use crate::architecture::Family;
use crate::config::whole;
use crate::deployment::Engine;
use crate::layer::{Experts, Gating, Layer, Role, Shape};
use crate::quantization::{Kind, Tool};
use crate::scheme::{Scheme, Stored};

/// The names of an MLP's layers: fused, gate, up and down.
type Names = [&'static str; 4];
const DENSE: Names = ["mlp.gate_up_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"];
const SHARED: Names = ["shared.gate_up_proj", "shared.gate_proj", "shared.up_proj", "shared.down_proj"];

const COUNT_FIELDS: [&str; 4] = ["n_routed_experts", "moe_num_experts", "num_experts", "num_local_experts"];
const TOPK_FIELDS: [&str; 5] =
    ["experts_per_token", "top_k_experts", "num_experts_per_token", "moe_top_k", "num_experts_per_tok"];
const WIDTH_FIELDS: [&str; 3] = ["moe_intermediate_size", "expert_intermediate_size", "intermediate_size"];
/// Fields that give the shared expert's width, where it is not a number of routed experts' widths.
const SHARED_FIELDS: [&str; 4] = [
    "shared_intermediate_size",
    "share_expert_dim",
    "moe_shared_expert_intermediate_size",
    "shared_expert_intermediate_size",
];

/// Adds the present decoder layer's dense MLP, if it has one.
pub(super) fn add_dense(builder: &mut Builder<'_>) -> Result<()> {
    let has_one = match builder.family {
        Family::NemotronH => hybrid_block(builder)? == '-',
        // Gemma's experts run beside the dense MLP.
        Family::Gemma4 => true,
        _ => !has_experts(builder)?,
    };
    if !has_one {
        return Ok(());
    }
    let fields = &builder.fields;
    // In these families, vLLM keeps the tokens split between ranks through the dense layers too.
    let is_whole = builder.ranks.sequence_parallel
        && (matches!(builder.family, Family::KimiK3 | Family::Glm5Next) || fields.is_set("index_n_heads"));
    let field = if builder.family == Family::Llama4 { "intermediate_size_mlp" } else { "intermediate_size" };
    let width = builder.shard(field, if is_whole { 1 } else { builder.ranks.mlp })?;
    let is_doubled = fields.flag("use_double_wide_mlp")? == Some(true)
        && fields.layer + fields.count("num_kv_shared_layers")? >= builder.depth;
    add_mlp(builder, DENSE, width.times(if is_doubled { 2 } else { 1 }))
}

fn add_mlp(builder: &mut Builder<'_>, [fused, gate, up, down]: Names, width: Axis) -> Result<()> {
    let hidden = builder.hidden;
    // Under data-parallel attention, SGLang gathers every group's tokens for an MLP that all its ranks share.
    let is_gathered = builder.deployment.engine == Engine::Sglang && width.slices > 1;
    let rows_per_token = if is_gathered { builder.ranks.replicas } else { 1 };
    let first = match builder.family {
        Family::NemotronH => Linear::new(up, width, hidden),
        _ => Linear::fused(fused, &[(gate, width), (up, width)], hidden),
    };
    builder.linear(Linear { rows_per_token, ..first })?;
    builder.linear(Linear { rows_per_token, ..Linear::new(down, hidden, width) })
}

fn has_experts(builder: &Builder<'_>) -> Result<bool> {
    let (fields, layer) = (&builder.fields, builder.fields.layer);
    if fields.count(fields.spelling(&COUNT_FIELDS))? == 0 || fields.flag("enable_moe_block")? == Some(false) {
        return Ok(false);
    }
    if builder.family == Family::NemotronH {
        return Ok(hybrid_block(builder)? == 'E');
    }
    let is_listed_as_dense = fields.lists_layer("mlp_only_layers")? || layer < fields.count("first_k_dense_replace")?;
    let step = fields.size_or(fields.spelling(&["interleave_moe_layer_step", "decoder_sparse_step"]), 1)?;
    if let Some(kind) = fields.item("mlp_layer_types")? {
        return Ok(kind != "dense");
    }
    if let Some(listed) = fields.text("moe_layers_enum")? {
        return Ok(listed.split(',').any(|number| number.trim().parse() == Ok(layer)));
    }
    if let Some(Value::Array(_)) = fields.get("moe_layer_freq") {
        return Ok(fields.item("moe_layer_freq")?.and_then(whole) != Some(0));
    }
    let period = fields.size_or("moe_layer_freq", 1)?;
    Ok(!is_listed_as_dense && layer.is_multiple_of(period) && (layer + 1).is_multiple_of(step))
}

/// Refuses settings for experts in a model that has none.
pub(super) fn check_flags(builder: &Builder<'_>) -> Result<()> {
    let (fields, deployment) = (&builder.fields, builder.deployment);
    if fields.is_set(fields.spelling(&COUNT_FIELDS)) {
        return Ok(());
    }
    let absent = "`n_routed_experts`, `num_experts` or `num_local_experts`";
    if fields.is_set("num_experts_per_tok") {
        return Err(fields.error("num_experts_per_tok", format_args!("is set, but there is no {absent}")));
    }
    let weights = deployment.weights.as_ref().filter(|scheme| !scheme.suits_linear_layers());
    let flags = [
        (deployment.ep > 1).then(|| "--ep".to_owned()),
        deployment.fuse_shared.then(|| "--fuse-shared".to_owned()),
        deployment.replicate_shared.then(|| "--replicate-shared".to_owned()),
        (deployment.pad_experts > 1).then(|| "--pad-experts".to_owned()),
        weights.map(|scheme| format!("--weights {}", scheme.name())),
        deployment.activations.filter(|&format| format != ActivationFormat::Fp8).map(|_| "--activations".to_owned()),
    ];
    match flags.into_iter().flatten().next() {
        Some(flag) => Err(Error::Input(format!("{flag} applies to experts, but the model has none: no {absent}"))),
        None => Ok(()),
    }
}

/// Adds the present decoder layer's router, shared experts and routed experts, if it has any.
pub(super) fn add_mixture(builder: &mut Builder<'_>) -> Result<()> {
    if !has_experts(builder)? {
        return Ok(());
    }
    let (fields, deployment, hidden) = (&builder.fields, builder.deployment, builder.hidden);
    let [count_field, topk_field, width_field] =
        [&COUNT_FIELDS[..], &TOPK_FIELDS, &WIDTH_FIELDS].map(|names| fields.spelling(names));
    let (count, topk, width) = (fields.size(count_field)?, fields.size(topk_field)?, fields.size(width_field)?);
    if topk > count {
        return Err(fields.error(topk_field, format_args!("is {topk}, but `{count_field}` is only {count}")));
    }
    // In a latent MoE, two projections around the experts give them smaller tokens.
    let latent = fields.count(fields.spelling(&["routed_expert_hidden_size", "moe_latent_size"]))?;
    let model_dim = if latent > 0 { latent } else { hidden };
    let gating = gating(builder)?;

    let (stored, width) = routed_weights(builder, model_dim, width)?;
    let router = builder.paths("router");
    let count = builder.weight(&router, &Scheme::Unquantized).map_or(count, |router| router.outputs);
    if !count.is_multiple_of(deployment.ep) {
        let problem = format_args!("is {count}, which --ep {} does not divide", deployment.ep);
        return Err(builder.fields.error(count_field, problem));
    }
    let fused_shared = add_shared(builder, width_field, &stored)?;
    if latent > 0 {
        builder.linear(Linear::new("latent.down_proj", latent, hidden))?;
        builder.linear(Linear::new("latent.up_proj", hidden, latent))?;
    }

    note_sglangs_dtype(builder);
    let (model_dim, inter_dim) = padded_sizes(builder, model_dim, (width_field, width), &stored.scheme)?;
    let shape =
        Shape::Moe { model_dim, inter_dim, expert: count / deployment.ep + fused_shared, topk: topk + fused_shared };
    let experts = Experts {
        gating,
        doweight_stage1: builder.family == Family::Llama4,
        activations: deployment.activations,
        fused_shared,
        is_parallel: deployment.ep > 1,
    };
    // A rank serves its share of the experts that each replica's token chooses.
    let visits = (topk * builder.ranks.replicas) as f64 / deployment.ep as f64 + fused_shared as f64;
    let matrices = if builder.family == Family::NemotronH { 2.0 } else { 3.0 };
    builder.push(Layer {
        name: "experts",
        shape,
        count: 1,
        role: Role::Main,
        bias: false,
        problem: builder.plug_in.experts_problem(shape, &stored, &experts)?,
        declined: builder.plug_in.declines(shape, &stored),
        experts: Some(experts),
        weights: stored.scheme,
        rows_per_token: builder.ranks.replicas,
        weights_per_token: visits * matrices * model_dim as f64 * inter_dim as f64,
        most_tokens: None,
        is_derived: false,
    });
    let configured_count = builder.fields.size(count_field)?;
    let router = Linear::new("router", configured_count, hidden).with(router_precision(builder)?);
    builder.linear(Linear { bypasses_sglangs_layers: follows_deepseek(builder), ..router })
}

/// Whether the model has one of DeepSeek's kinds of attention. Engines then treat its block of experts as DeepSeek's.
fn follows_deepseek(builder: &Builder<'_>) -> bool {
    builder.fields.is_set("kv_lora_rank") || builder.fields.is_set("o_lora_rank")
}

/// The tokens' type is part of the experts' key. Where a config names no 16-bit one, SGLang's default is not ours.
fn note_sglangs_dtype(builder: &mut Builder<'_>) {
    let dtype = builder.fields.dtype();
    let is_always_bf16 = matches!(builder.family, Family::GptOss | Family::Gemma4);
    if builder.deployment.engine == Engine::Sglang && !is_always_bf16 && dtype.is_none_or(|name| name == "float32") {
        builder.note("these experts are listed in bf16, but SGLang needs --dtype bfloat16 to run them so".into());
    }
}

fn router_precision(builder: &Builder<'_>) -> Result<Precision> {
    let architecture = &builder.architecture;
    let is_single = ["minimax", "step3p", "glm4moe"].into_iter().any(|stem| architecture.is(stem))
        || (architecture.is("mimov2") && builder.fields.text("moe_router_dtype")?.is_none_or(|name| name == "float32"));
    Ok(if is_single && builder.deployment.engine.is_server() { Precision::Single } else { Precision::Unquantized })
}

/// The format in which the routed experts are served, and an expert's whole width.
fn routed_weights(builder: &mut Builder<'_>, model_dim: usize, width: usize) -> Result<(Stored, usize)> {
    let parts = ["experts.0.down_proj", "experts.0.up_proj", "experts.0.gate_proj"];
    let parts = if builder.family == Family::NemotronH { &parts[..2] } else { &parts };
    let module = builder.module(Kind::Experts, "experts", parts);
    let configured = builder.configured("experts", &module)?;
    let stacked = builder.paths("experts.down_proj");
    let weights: Vec<_> =
        module.parts.iter().chain([&stacked]).map(|path| builder.weight(path, &configured.scheme)).collect();
    let Some(weight) = weights.into_iter().flatten().next() else {
        return Ok((builder.served(configured, Kind::Experts), width));
    };
    // Stacked experts are stored transposed in some checkpoints, so the size that is not a token's is the width.
    let found = if weight.outputs == model_dim { weight.inputs } else { weight.outputs };
    let is_conclusive = weight.outputs == model_dim || weight.inputs == model_dim;
    let width = builder.corrected("experts", "neurons", width.into(), if is_conclusive { found } else { width })?.whole;
    let found = Vec::from_iter(weight.scheme.map(|scheme| ("experts", scheme)));
    let stored = builder.reconciled("experts", configured, &found)?;
    Ok((builder.served(stored, Kind::Experts), width))
}

/// The `model_dim` and `inter_dim` of one rank's experts, as the engine pads them.
fn padded_sizes(
    builder: &Builder<'_>,
    model_dim: usize,
    (field, width): (&str, usize),
    scheme: &Scheme,
) -> Result<(usize, usize)> {
    /// vLLM widens the slices of Kimi K3's experts to this.
    const KIMI_LEAST_WIDTH: usize = 256;

    let (engine, slices) = (builder.deployment.engine, builder.ranks.expert);
    let mut inter_dim = builder.cut(field, width, slices)?.per_rank();
    if slices > 1 && engine == Engine::Vllm && builder.family == Family::KimiK3 {
        inter_dim = inter_dim.max(builder.fields.size_or("min_moe_intermediate_per_partition", KIMI_LEAST_WIDTH)?);
    }
    // MX weights are cut between groups, which leaves the last rank short and padded.
    if slices > 1 && matches!(scheme, Scheme::Mxfp4 | Scheme::Mxfp8) {
        inter_dim = inter_dim.next_multiple_of(MX_GROUP);
    }
    let multiple = match (builder.deployment.pad_experts, engine, scheme, builder.family) {
        (1, Engine::Atom, Scheme::Mxfp4, Family::DeepseekV4 | Family::KimiK3) => 128,
        (1, Engine::Atom, Scheme::Mxfp4, _) => 256,
        (asked, ..) => asked,
    };
    Ok((model_dim.next_multiple_of(multiple), inter_dim.next_multiple_of(multiple)))
}

/// Adds the shared experts as linear layers, or returns how many join the routed ones.
fn add_shared(builder: &mut Builder<'_>, routed_field: &'static str, routed: &Stored) -> Result<usize> {
    let (fields, deployment) = (&builder.fields, builder.deployment);
    let routed_width = fields.size(routed_field)?;
    let number = fields.count(fields.spelling(&["num_shared_experts", "n_shared_experts"]))?;
    let own_field = fields.spelling(&SHARED_FIELDS);
    let (field, width) = match (fields.count(own_field)?, builder.family) {
        (0, Family::Llama4) => (routed_field, routed_width),
        (0, _) => (routed_field, number * routed_width),
        (width, Family::NemotronH) => (own_field, number * width),
        (width, _) => (own_field, width),
    };
    if width == 0 && deployment.fuse_shared {
        let problem = "and `shared_expert_intermediate_size` are missing or 0, so --fuse-shared has nothing to fuse";
        return Err(fields.error("n_shared_experts", problem));
    }
    if width == 0 {
        return Ok(0);
    }
    if field == "shared_expert_intermediate_size" {
        let gate = Linear::new("shared.gate", 1, builder.hidden).with(Precision::Unquantized);
        builder.linear(Linear { bypasses_sglangs_layers: true, ..gate })?;
    }

    let module = builder.module(Kind::Linear, SHARED[3], &[]);
    let configured = builder.configured(SHARED[3], &module)?;
    let found = SHARED.map(|name| builder.weight(&builder.paths(name), &configured.scheme));
    let found = found.into_iter().flatten().find_map(|weight| weight.scheme);
    let shared = builder.served(found.map_or(configured, Stored::from), Kind::Linear).scheme;
    // ATOM fuses whenever it can. It cannot where the two kinds of expert take tokens of different sizes.
    let can_fuse = shared == routed.scheme && width.is_multiple_of(routed_width) && builder.family != Family::KimiK3;
    if deployment.fuse_shared || (deployment.engine == Engine::Atom && can_fuse && !deployment.replicate_shared) {
        if !builder.fuses() {
            return Err(Error::Input("transformers does not fuse shared experts; leave out --fuse-shared".into()));
        }
        if !width.is_multiple_of(routed_width) {
            let problem = format_args!("is {width}, but --fuse-shared needs a multiple of `{routed_field}`");
            return Err(builder.fields.error(field, problem));
        }
        if shared != routed.scheme && deployment.weights.is_none() {
            builder.note(format!("the shared expert is stored in {shared}; fusion needs it in {}", routed.scheme));
        }
        return Ok(width / routed_width);
    }
    if deployment.engine == Engine::Sglang && !deployment.replicate_shared {
        if deployment.ep > 1 {
            builder.note(
                "with DeepEP, SGLang does not shard the shared expert; --replicate-shared gives those shapes".into(),
            );
        } else if builder.fields.is_set("kv_lora_rank") {
            builder
                .note("SGLang may fuse this model's shared expert by default; --fuse-shared gives those shapes".into());
        }
    }
    let width = shared_width(builder, field, width, &shared)?;
    add_mlp(builder, SHARED, width)?;
    Ok(0)
}

/// How the engine shards and pads a shared expert that it runs as linear layers.
fn shared_width(builder: &Builder<'_>, field: &str, whole: usize, scheme: &Scheme) -> Result<Axis> {
    let (deployment, ranks, fields) = (builder.deployment, builder.ranks, &builder.fields);
    let is_vllm = deployment.engine == Engine::Vllm;
    // vLLM's older models, such as Qwen2-MoE and GLM-4.5, shard their shared experts in every layout.
    let follows_tokens = follows_deepseek(builder)
        || fields.is_set("linear_num_value_heads")
        || matches!(builder.family, Family::Llama4 | Family::NemotronH);
    let splits_a_group = builder.plug_in.tool == Some(Tool::Quark)
        && *scheme == Scheme::Mxfp4
        && fields.is_set("linear_num_value_heads")
        && !whole.is_multiple_of(ranks.mlp * MX_GROUP);
    if deployment.replicate_shared
        || (ranks.sequence_parallel && follows_tokens)
        || (is_vllm && deployment.ep > 1 && splits_a_group)
    {
        return Ok(whole.into());
    }
    // For DeepSeek-V4, vLLM gives each rank whole blocks, and fills the last ranks with zeros.
    match scheme {
        Scheme::Fp8 | Scheme::Fp8Block32 if is_vllm && ranks.mlp > 1 && fields.is_set("o_lora_rank") => {
            Ok(Axis { whole, slices: ranks.mlp, multiple: if *scheme == Scheme::Fp8 { BLOCK } else { MX_GROUP } })
        }
        _ => builder.cut(field, whole, ranks.mlp),
    }
}

fn gating(builder: &Builder<'_>) -> Result<Gating> {
    let fields = &builder.fields;
    // gpt-oss's config says "silu".
    if builder.family == Family::GptOss || fields.get("swiglu_alpha").is_some() {
        return Ok(Gating::Swiglu);
    }
    // Step caps the gate after its activation in some layers.
    if fields.list("swiglu_limits")?.get(fields.layer).and_then(Value::as_f64).is_some_and(|limit| limit != 0.0) {
        return Ok(Gating::Other("swiglustep".into()));
    }
    let name = fields.text(fields.spelling(&["mlp_hidden_act", "hidden_activation", "hidden_act"]))?;
    let name = name.unwrap_or("silu").to_ascii_lowercase();
    Ok(match name.as_str() {
        _ if builder.family == Family::NemotronH => Gating::Other(format!("{name} without a gate")),
        "silu" | "swish" => Gating::Silu,
        "gelu" => Gating::Gelu,
        "gelu_pytorch_tanh" | "gelu_tanh" | "gelu_new" => Gating::GeluTanh,
        "swigluoai" => Gating::Swiglu,
        "situ" => Gating::Situ,
        _ => Gating::Other(name),
    })
}
