//! The projections of the layers that keep a state in place of a KV cache.

use tilehone_core::{BLOCK, Result};

use super::builder::Builder;
use super::linear::{Axis, Linear, Precision};
use crate::architecture::Family;
use crate::deployment::Engine;
use crate::quantization::{Kind, Tool};
use crate::scheme::{Scheme, Stored};

/// Adds the present decoder layer's recurrent mixer.
pub(super) fn add(builder: &mut Builder<'_>) -> Result<()> {
    match builder.family {
        Family::NemotronH => mamba(builder),
        Family::KimiK3 | Family::Glm5Next => kimi_delta_attention(builder),
        _ => gated_delta_net(builder),
    }
}

/// What a Nemotron-H layer holds: `M` for Mamba, `*` for attention, `-` for an MLP, or `E` for experts.
pub(super) fn hybrid_block(builder: &Builder<'_>) -> Result<char> {
    const PATTERN: &str = "hybrid_override_pattern";
    let fields = &builder.fields;
    let letter = match fields.item("layers_block_type")?.and_then(|kind| kind.as_str()) {
        Some("mamba" | "linear_attention") => Some('M'),
        Some("attention" | "full_attention") => Some('*'),
        Some("mlp") => Some('-'),
        Some("moe") => Some('E'),
        _ => fields.text(PATTERN)?.and_then(|pattern| pattern.chars().nth(fields.layer)),
    };
    let letter = letter.filter(|letter| "M*-E".contains(*letter));
    letter.ok_or_else(|| fields.error(PATTERN, format_args!("must give layer {} one of M, *, - and E", fields.layer)))
}

fn gated_delta_net(builder: &mut Builder<'_>) -> Result<()> {
    let (fields, hidden, ranks) = (&builder.fields, builder.hidden, builder.ranks.attention);
    let keys = builder.shard("linear_num_key_heads", ranks)?.times(fields.size("linear_key_head_dim")?);
    let heads = builder.shard("linear_num_value_heads", ranks)?;
    let values = heads.times(fields.size("linear_value_head_dim")?);
    let qkv = Axis { whole: 2 * keys.whole + values.whole, ..keys };
    // Qwen3-Next's checkpoints hold the fused weights.
    let (mut large, mut small) = if builder.family == Family::Qwen3Next {
        let qkvz = Axis { whole: qkv.whole + values.whole, ..qkv };
        (vec![("linear_attn.in_proj_qkvz", qkvz)], vec![("linear_attn.in_proj_ba", heads.times(2))])
    } else {
        // vLLM's kernels for AWQ and GPTQ need more outputs than a slice of these two would have.
        let is_whole = builder.deployment.engine == Engine::Vllm && builder.plug_in.tool == Some(Tool::Integer);
        let heads = if is_whole { heads.whole.into() } else { heads };
        (
            vec![("linear_attn.in_proj_qkv", qkv), ("linear_attn.in_proj_z", values)],
            vec![("linear_attn.in_proj_b", heads), ("linear_attn.in_proj_a", heads)],
        )
    };
    let is_16_bit =
        !builder.model.is_quantized && builder.served(Stored::UNQUANTIZED, Kind::Linear) == Stored::UNQUANTIZED;
    if builder.deployment.engine == Engine::Atom && is_16_bit {
        large.append(&mut small);
        builder.linear(Linear::fused("linear_attn.in_proj_qkvzba", &large, hidden))?;
    } else {
        let precision = if builder.fuses() { Precision::Small } else { Precision::Unquantized };
        builder.linear(Linear::fused("linear_attn.in_proj_qkvz", &large, hidden))?;
        builder.linear(Linear::fused("linear_attn.in_proj_ba", &small, hidden).with(precision))?;
    }
    builder.linear(Linear::new("linear_attn.out_proj", hidden, values))
}

/// Kimi's delta attention, which GLM-5.3 has too. The projections down to one head's size are not sharded.
fn kimi_delta_attention(builder: &mut Builder<'_>) -> Result<()> {
    const SETTINGS: &str = "linear_attn_config";
    let (fields, hidden) = (&builder.fields, builder.hidden);
    let size =
        |flat, nested| if fields.is_set(flat) { fields.size(flat) } else { fields.nested_size(SETTINGS, nested) };
    let head_dim = size("linear_head_dim", "head_dim")?;
    let heads = builder.cut(SETTINGS, size("linear_num_heads", "num_heads")?, builder.ranks.attention)?;
    let width = heads.times(head_dim);
    let has_full_gate = fields.get(SETTINGS).is_some_and(|settings| settings["use_full_rank_gate"] == true);
    if builder.family == Family::KimiK3 && !has_full_gate {
        return Err(fields.error(SETTINGS, "lacks `use_full_rank_gate`, without which Kimi K3's shapes are unknown"));
    }
    let mut parts = vec![
        ("linear_attn.q_proj", width),
        ("linear_attn.k_proj", width),
        ("linear_attn.v_proj", width),
        ("linear_attn.b_proj", heads),
        ("linear_attn.f_a_proj", head_dim.into()),
    ];
    let input = if has_full_gate {
        const NAME: &str = "linear_attn.in_proj_qkvgfab";
        parts.push(("linear_attn.g_proj", width));
        let module = builder.module(Kind::Linear, NAME, &[parts[0].0]);
        let has_blocks =
            builder.plug_in.tool == Some(Tool::ModelOpt) && builder.configured(NAME, &module)?.scheme == Scheme::Fp8;
        Linear { multiple: if has_blocks { BLOCK } else { 16 }, ..Linear::fused(NAME, &parts, hidden) }
    } else {
        parts.push(("linear_attn.g_a_proj", head_dim.into()));
        Linear::fused("linear_attn.in_proj_qkvbfg_a", &parts, hidden)
    };
    builder.linear(input)?;
    builder.linear(Linear::new("linear_attn.f_b_proj", width, head_dim))?;
    if !has_full_gate {
        builder.linear(Linear::new("linear_attn.g_b_proj", width, head_dim))?;
    }
    builder.linear(Linear::new("linear_attn.o_proj", hidden, width))
}

/// Mamba-2, whose one input projection gives the gate, the input, B, C and each head's step.
fn mamba(builder: &mut Builder<'_>) -> Result<()> {
    let (fields, hidden, ranks) = (&builder.fields, builder.hidden, builder.ranks.attention);
    let heads = builder.shard("mamba_num_heads", ranks)?;
    let width = heads.times(fields.size("mamba_head_dim")?);
    let states = builder.shard("n_groups", ranks)?.times(fields.size("ssm_state_size")?);
    let outputs = Axis { whole: 2 * width.whole + 2 * states.whole + heads.whole, ..heads };
    builder.linear(Linear::new("mamba.in_proj", outputs, hidden))?;
    builder.linear(Linear::new("mamba.out_proj", hidden, width))
}
